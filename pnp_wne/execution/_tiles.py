"""Partition of large images and volumes into overlapping tiles, which share one scale and one noise model."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from ..operators import (
    MAX_PIXEL_COUNT,
    NoiseModel,
    Space,
    can_crop_physics,
    crop_broadcastable,
    get_downsampling_factor,
    get_kernel_extent,
)
from ..planning import Problem, create_prior_loader, should_separate_channels
from ._merge import merge_noise_summaries
from ._sampling import TILE_ALIGNMENT, ImageStatistics, Sample, WindowReader, estimate_statistics, read_sample
from ._subproblem import Partition, Subproblem, Window

MAX_VOXELS_PER_TILE = 10_000_000

# The remaining constants are in voxels.
_TILE_OVERLAP = 24
_MAX_TILE_DEPTH = 160
# Smaller chunks are joined to this height and width, by the number of spatial axes, to limit the cost of the overlap.
_MIN_CHUNK_LENGTHS = {2: 512, 3: 256}

_ALL = slice(None)


class Tile(NamedTuple):
    """One tile, as windows with a slice for each spatial axis.

    Attributes:
        input_window: The region of the measurement that it reads, including the overlap.
        kept_window: The region of that input, and of its own image, that it keeps.
        output_window: The position of the kept region in the measurement.
    """

    input_window: Window
    kept_window: Window
    output_window: Window

    def intersect_window(self, window: Window) -> tuple[Window, Window]:
        """Return the intersection of `output_window` and `window`, relative to the former and to the latter."""
        spans = []
        for own, other in zip(self.output_window, window, strict=True):
            start = max(own.start, other.start)
            stop = min(own.stop, other.stop)
            spans.append((slice(start - own.start, stop - own.start), slice(start - other.start, stop - other.start)))
        own_window, other_window = zip(*spans, strict=True)
        return own_window, other_window


@dataclass(frozen=True, kw_only=True)
class TileGrid:
    """A sequence of tiles in C order, which are computed on demand. Their kept regions are the chunks of an array.

    Attributes:
        size: The spatial shape of the measurement.
        core_shape: The shape of a kept region. The last one along an axis may be shorter.
        overlap: The context that a tile reads beyond each side of that region.
    """

    size: tuple[int, ...]
    core_shape: tuple[int, ...]
    overlap: int = _TILE_OVERLAP

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return tuple(math.ceil(length / core) for length, core in zip(self.size, self.core_shape, strict=True))

    def __len__(self) -> int:
        """Return the number of tiles."""
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Tile]:
        """Yield the tiles in order."""
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Tile:
        """Return the tile with a non-negative `index`."""
        spans = []
        for position, length, core in zip(
            np.unravel_index(index, self.counts), self.size, self.core_shape, strict=True
        ):
            start = int(position) * core
            stop = min(start + core, length)
            source = slice(max(0, start - self.overlap), min(length, stop + self.overlap))
            spans.append((source, slice(start - source.start, stop - source.start), slice(start, stop)))
        return Tile(*zip(*spans, strict=True))

    def list_core_lengths(self) -> list[tuple[int, ...]]:
        """Return the lengths of the kept regions along each axis, in the form of a Dask array's `chunks`."""
        return [
            tuple(min(core, length - start) for start in range(0, length, core))
            for length, core in zip(self.size, self.core_shape, strict=True)
        ]

    def find_tiles(self, window: Window) -> list[int]:
        """Return the indices of the tiles whose kept regions intersect `window`, whose slices have explicit bounds."""
        ranges = [
            range(span.start // core, math.ceil(span.stop / core))
            for span, core in zip(window, self.core_shape, strict=True)
        ]
        return [int(np.ravel_multi_index(position, self.counts)) for position in itertools.product(*ranges)]


def _align_length(length: float) -> int:
    """Round up to a multiple of `TILE_ALIGNMENT`."""
    return TILE_ALIGNMENT * math.ceil(length / TILE_ALIGNMENT)


def compute_tiles(size: Sequence[int], channel_count: int = 1, chunk_shape: Sequence[int] | None = None) -> TileGrid:
    """Divide an image or a volume into tiles of at most about `MAX_VOXELS_PER_TILE` values.

    The depth is divided last, because a microscope's PSF is widest along it.

    Args:
        size: The (H, W) or (D, H, W) shape of the measurement.
        channel_count: Number of values of the image for each pixel of the measurement.
        chunk_shape: The height and width of the chunks of a Dask or Zarr array. They are the caller's units of parallel
            work, so the kept regions are no larger, unless the chunks are below `_MIN_CHUNK_LENGTHS`.

    Returns:
        The tiles; a single one if the image is small enough.
    """
    *depth, height, width = size
    max_voxel_count = MAX_VOXELS_PER_TILE // channel_count
    counts = [1] * len(size)
    if math.prod(size) > max_voxel_count:
        depth = [min(length, _MAX_TILE_DEPTH) for length in depth]
        max_area = max_voxel_count // math.prod(depth)
        square_length = math.isqrt(max_area)
        max_lengths = (*depth, max(square_length, max_area // width), max(square_length, max_area // height))
        for axis, (length, max_length) in enumerate(zip(size, max_lengths, strict=True)):
            max_length = max(max_length, 4 * _TILE_OVERLAP)
            if length > max_length:
                counts[axis] = math.ceil(length / (max_length - 2 * _TILE_OVERLAP))
    for axis, chunk_length in enumerate(chunk_shape or (), start=-2):
        counts[axis] = max(counts[axis], math.ceil(size[axis] / max(chunk_length, _MIN_CHUNK_LENGTHS[len(size)])))
    core_shape = [min(length, _align_length(length / count)) for length, count in zip(size, counts, strict=True)]
    return TileGrid(size=tuple(size), core_shape=tuple(core_shape))


def _refine_window(window: Window, factor: int) -> Window:
    """Convert a window of a measurement to that of an image whose height and width are `factor` times larger."""
    return (*window[:-2], *(slice(factor * span.start, factor * span.stop) for span in window[-2:]))


def _slice_measurement(y: Tensor, windows: Sequence[Window]) -> list[Tensor]:
    """Return views of a measurement that is in memory."""
    return [y[window] for window in windows]


@dataclass(frozen=True, kw_only=True)
class TiledProblem:
    """A problem whose subproblems are built on demand, so that its measurement need not fit into memory.

    Its images are the batch elements, with each channel as a separate image unless the prior takes all of them.

    Attributes:
        problem: The whole problem. The values of its `y` are not used.
        read_windows: Reads those values.
        tiles: The tiles of each image.
        group_size: The number of channels of one image.
    """

    problem: Problem
    read_windows: WindowReader
    tiles: TileGrid
    group_size: int

    @classmethod
    def from_problem(
        cls, problem: Problem, read_windows: WindowReader, chunk_shape: Sequence[int] | None = None
    ) -> Self:
        """Choose the tiles of a problem for whose operator `can_crop_physics` is true.

        Args:
            problem: The problem.
            read_windows: Reads its measurement.
            chunk_shape: As in `compute_tiles`.

        Returns:
            The tiled problem. No value has been read.
        """
        space = Space(problem.y.shape[1], tuple(problem.y.shape[2:]))
        specified_prior = None
        if problem.denoiser is not None:
            specified_prior = create_prior_loader(problem).load_prior(problem.denoiser, space)
        group_size = 1 if should_separate_channels(problem, space, specified_prior) else space.channels
        tiles = compute_tiles(space.size, group_size * get_downsampling_factor(problem.physics) ** 2, chunk_shape)
        if space.rank == 2:
            # Pixels within one kernel width of a border are less well determined. In a plane, excluding them is cheap.
            tiles = replace(tiles, overlap=_align_length(_TILE_OVERLAP + get_kernel_extent(problem.physics)))
        options = replace(problem.options, progress=False, spacing=None, scheduler=None)
        return cls(
            problem=replace(problem, options=options), read_windows=read_windows, tiles=tiles, group_size=group_size
        )

    @property
    def scale_factor(self) -> int:
        """The ratio of the image's height and width to the measurement's."""
        return get_downsampling_factor(self.problem.physics)

    def get_image_window(self, batch_index: int, group_index: int) -> Window:
        """Return the slices of the batch and channel axes that select one image."""
        first_channel = group_index * self.group_size
        return slice(batch_index, batch_index + 1), slice(first_channel, first_channel + self.group_size)

    def list_image_windows(self) -> list[Window]:
        """Return `get_image_window` for each image, in C order."""
        batch_size, channel_count = self.problem.y.shape[:2]
        return list(itertools.starmap(self.get_image_window, np.ndindex(batch_size, channel_count // self.group_size)))

    def read_sample(self, image_window: Window) -> Sample | None:
        """Sample one image for `estimate_statistics`; None for a single tile, which is analyzed when it is solved."""
        if len(self.tiles) == 1:
            return None
        return read_sample(
            self.problem.crop((*image_window, *[_ALL] * len(self.tiles.size))),
            lambda windows: self.read_windows([(*image_window, *window[2:]) for window in windows]),
        )

    def build_subproblem(self, image_window: Window, tile_index: int, statistics: ImageStatistics | None) -> Subproblem:
        """Read one tile of one image.

        Args:
            image_window: The result of `get_image_window`.
            tile_index: An index into `tiles`.
            statistics: The result of `estimate_statistics` for that image.

        Returns:
            The subproblem.

        Raises:
            ValueError: The operator observes no voxel of the tile.
        """
        tile = self.tiles[tile_index]
        window = (*image_window, *tile.input_window)
        # The initial image is on the grid of the result.
        start = self.problem.start
        if start is not None:
            start = crop_broadcastable(start, _refine_window(window, self.scale_factor))
        problem = replace(self.problem.crop(window), y=self.read_windows([window])[0], start=start)
        if statistics is not None:
            noise_model = problem.noise_model or statistics.get_noise_model(tile.input_window)
            problem = replace(
                problem, noise_model=noise_model, noise_estimate=statistics.noise_estimate, scale=statistics.scale
            )
        return Subproblem(
            problem=problem,
            source=_refine_window((_ALL, _ALL, *tile.kept_window), self.scale_factor),
            destination=_refine_window((*image_window, *tile.output_window), self.scale_factor),
            image_index=image_window[0].start,
            metric_window=(_ALL, _ALL, *tile.kept_window) if len(self.tiles) > 1 else None,
        )

    def merge_noise_models(self, statistics: Sequence[ImageStatistics | None]) -> NoiseModel | None:
        """Combine the `statistics` of all images to a model of the whole measurement, or return None if that fails."""
        if self.problem.noise_model is not None:
            return self.problem.noise_model
        available = [entry for entry in statistics if entry is not None]
        if len(available) < len(statistics):
            return None
        # A spectrum has the size of the image.
        if len(available) == 1 and available[0].mosaic is None and self.problem.y.numel() <= MAX_PIXEL_COUNT:
            whole_image = tuple(slice(0, length) for length in self.tiles.size)
            if (noise_model := available[0].get_noise_model(whole_image)) is not None:
                return noise_model
        return merge_noise_summaries([entry.noise_summary for entry in available], self.problem.y)


def partition_into_tiles(problem: Problem) -> Partition | None:
    """Divide a batch of large volumes that is in memory into tiles.

    Args:
        problem: The problem.

    Returns:
        The partition, with the tiles of each image in the order of `compute_tiles`. None unless the measurement has
        more than `MAX_VOXELS_PER_TILE` values and the operator can be restricted to a region.

    Raises:
        ValueError: The operator observes no voxel of a tile.
    """
    y = problem.y
    if not isinstance(y, Tensor) or y.ndim != 5 or y.numel() <= MAX_VOXELS_PER_TILE:
        return None
    if not can_crop_physics(problem.physics, problem.whole_domain):
        return None
    tiled = TiledProblem.from_problem(problem, functools.partial(_slice_measurement, y))
    image_windows = tiled.list_image_windows()
    statistics = [sample and estimate_statistics(sample) for sample in map(tiled.read_sample, image_windows)]
    subproblems = [
        tiled.build_subproblem(image_window, tile_index, image_statistics)
        for image_window, image_statistics in zip(image_windows, statistics, strict=True)
        for tile_index in range(len(tiled.tiles))
    ]
    return Partition(problem=problem, subproblems=subproblems, noise_model=tiled.merge_noise_models(statistics))
