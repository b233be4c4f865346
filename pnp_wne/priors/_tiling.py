"""Denoising of a batch that is too large for one network call, in overlapping tiles."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import is_out_of_memory

type TileExtractor = Callable[[Tensor], Tensor]
"""Maps the batch, or a tensor that broadcasts against it, to the tiles of one call, concatenated on the batch axis."""

# Tiles start on the grid of the network's coarsest scale; otherwise they would be downsampled with different phases.
_TILE_ALIGNMENT = 8
# The smallest tile length without its halo, in pixels. Aligning the boundaries of a smaller one could leave it empty.
_MIN_CORE_LENGTH = 2 * _TILE_ALIGNMENT


@dataclass(frozen=True, kw_only=True)
class _TilingLimits:
    """The bounds on one denoiser call.

    Attributes:
        tile_length: The target length of a tile along each axis, including its halo.
        pixel_budget: The maximum number of pixels in a call that has more than one image or tile.
        batches_tiles: Whether tiles of equal shape at different positions can share a call.
    """

    tile_length: int
    pixel_budget: int
    batches_tiles: bool


# A CPU is fastest while the activations fit in its cache.
_CPU_LIMITS = _TilingLimits(tile_length=640, pixel_budget=512 * 256, batches_tiles=False)
# A GPU is fastest with large calls; with small ones it waits for each kernel launch.
_GPU_LIMITS = _TilingLimits(tile_length=2048, pixel_budget=2048 * 2048, batches_tiles=True)


class _Tile(NamedTuple):
    """One tile, as three tuples of a slice for each spatial axis; see `compute_tile_spans`."""

    source: tuple[slice, ...]
    core: tuple[slice, ...]
    destination: tuple[slice, ...]


class _TileBatch(NamedTuple):
    """The input of one denoiser call: the `tiles`, all of spatial shape `tile_shape`, of a range of images."""

    images: slice
    tiles: list[_Tile]
    tile_shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The length of the batch axis in the call."""
        image_count: int = self.images.stop - self.images.start
        return image_count * len(self.tiles)


def compute_tile_spans(length: int, tile_length: int, halo: int) -> list[tuple[slice, slice, slice]]:
    """Divide one axis into overlapping tiles of similar length, whose cores start at multiples of 8.

    Args:
        length: The length of the axis.
        tile_length: The target maximum length of a tile, including its halo. Alignment can add up to 7 to it.
        halo: The overlap beyond each end of a tile's core. It must be less than `tile_length / 2`.

    Returns:
        Three slices for each tile: the source, which selects the tile from the input; the core, which removes the halo
        from the tile; and the destination of the core in the output. The destinations partition the axis.
    """
    if length <= tile_length:
        whole_axis = slice(0, length)
        return [(whole_axis, whole_axis, whole_axis)]
    tile_count = math.ceil(length / (tile_length - 2 * halo))
    starts = [length * index // tile_count // _TILE_ALIGNMENT * _TILE_ALIGNMENT for index in range(tile_count)]
    spans = []
    for start, stop in itertools.pairwise([*starts, length]):
        source_start = max(0, start - halo)
        source = slice(source_start, stop + halo)
        core = slice(start - source_start, stop - source_start)
        spans.append((source, core, slice(start, stop)))
    return spans


def denoise_in_tiles(denoise_tiles: Callable[[TileExtractor], Tensor], x: Tensor, halo: int) -> Tensor:
    """Denoise a batch in as many calls as the device's limits require, and in smaller ones if memory runs out.

    Args:
        denoise_tiles: Given `extract_tiles`, returns `extract_tiles(x)` denoised.
        x: The noisy images, (B, C, *spatial).
        halo: The context, in pixels, that the denoiser needs beyond each edge of a tile's core.

    Returns:
        The denoised images, shaped like `x`.

    Raises:
        MemoryError, RuntimeError: Memory runs out even for a single tile of the minimum size.
    """
    limits = _CPU_LIMITS if x.device.type == "cpu" else _GPU_LIMITS
    if limits.tile_length < 4 * halo:
        limits = replace(limits, tile_length=4 * halo)
    while True:
        batches = _plan_tile_batches(x.shape, halo, limits)
        try:
            return _run_tile_batches(denoise_tiles, x, batches)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            reduced_limits = _reduce_limits(limits, batches, max(x.shape[2:]), halo)
            if reduced_limits is None:
                error.add_note(
                    f"The denoiser ran out of memory on the smallest tiles that a halo of {halo} pixels allows. "
                    'Free memory, or declare a smaller halo as `abilities = {"reach": ...}`.'
                )
                raise
            limits = reduced_limits


def _plan_tile_batches(shape: torch.Size, halo: int, limits: _TilingLimits) -> list[_TileBatch]:
    """Assign every tile of every image in a (B, C, *spatial) batch to a denoiser call."""
    image_count, _, *lengths = shape
    spans_by_axis = [compute_tile_spans(length, limits.tile_length, halo) for length in lengths]
    # The key is the tile shape, and also the position if tiles are not batched.
    tile_groups: dict[tuple[tuple[int, ...], int], list[_Tile]] = {}
    for position, spans in enumerate(itertools.product(*spans_by_axis)):
        source, core, destination = zip(*spans, strict=True)
        tile_shape = tuple(min(span.stop, length) - span.start for span, length in zip(source, lengths, strict=True))
        key = (tile_shape, 0 if limits.batches_tiles else position)
        tile_groups.setdefault(key, []).append(_Tile(source=source, core=core, destination=destination))

    max_tile_pixels = max(math.prod(tile_shape) for tile_shape, _ in tile_groups)
    images_per_call = max(1, limits.pixel_budget // max_tile_pixels)
    batches = []
    for start in range(0, image_count, images_per_call):
        stop = min(start + images_per_call, image_count)
        for (tile_shape, _), tiles in tile_groups.items():
            tiles_per_call = max(1, limits.pixel_budget // ((stop - start) * math.prod(tile_shape)))
            for call_tiles in itertools.batched(tiles, tiles_per_call):
                batches.append(_TileBatch(images=slice(start, stop), tiles=list(call_tiles), tile_shape=tile_shape))
    return batches


def _run_tile_batches(denoise_tiles: Callable[[TileExtractor], Tensor], x: Tensor, batches: list[_TileBatch]) -> Tensor:
    """Make one denoiser call for each batch, and assemble the cores of the tiles."""
    if len(batches) == 1 and len(batches[0].tiles) == 1:
        return denoise_tiles(lambda tensor: tensor)
    output = torch.empty_like(x)
    for batch in batches:
        denoised = denoise_tiles(partial(_extract_tiles, batch=batch, image_count=len(x)))
        for tile, denoised_tile in zip(batch.tiles, denoised.chunk(len(batch.tiles)), strict=True):
            output[batch.images, :, *tile.destination] = denoised_tile[:, :, *tile.core]
        # Release this output before the next call allocates its activations.
        del denoised, denoised_tile
    return output


def _extract_tiles(tensor: Tensor, batch: _TileBatch, image_count: int) -> Tensor:
    """Concatenate the tiles of `batch` from a (B, C, *spatial) tensor, or repeat the rows of a (B, 1, 1, 1) tensor."""
    images = tensor.expand(image_count, *tensor.shape[1:])[batch.images]
    is_spatial = math.prod(tensor.shape[2:]) > 1
    tiles = [images[:, :, *tile.source] if is_spatial else images for tile in batch.tiles]
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles)


def _reduce_limits(
    limits: _TilingLimits, failed_batches: list[_TileBatch], max_image_length: int, halo: int
) -> _TilingLimits | None:
    """Choose limits that need less memory than `failed_batches` did, or return None if there are none.

    The batch size is reduced first, because that does not change the result. Then the core of a tile is halved.
    """
    pixel_budget = max(batch.size * math.prod(batch.tile_shape) for batch in failed_batches) // 4
    if any(batch.size > 1 for batch in failed_batches):
        return replace(limits, pixel_budget=pixel_budget)
    core_length = min(limits.tile_length, max_image_length) - 2 * halo
    if core_length <= _MIN_CORE_LENGTH:
        return None
    tile_length = max(core_length // 2, _MIN_CORE_LENGTH) + 2 * halo
    return replace(limits, tile_length=tile_length, pixel_budget=pixel_budget)
