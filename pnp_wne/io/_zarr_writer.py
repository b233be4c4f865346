"""Write OME-Zarr block by block, so that the memory depends on the chunks and not on the size of the image.

Each level of the pyramid is the local mean of the previous one, which is read back from the store.
"""

import functools
import itertools
import math
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._page import Page
from ._stack import UNNAMED_AXES, Stack, get_page_axes
from ._tiff_metadata import build_ome_description
from ._zarr_header import OME_XML_PATH, ZARR_FORMATS, Attributes, OmeImage, PyramidLevel, ZarrHeader, nest_attributes
from ._zarr_reader import import_zarr

type Window = tuple[slice, ...]
type BlockTracker = Callable[[Iterable[Window], int], Iterable[Window]]
"""Wraps the windows of one array, given their number, for example in a progress bar."""

_DEFAULT_VERSION = "0.5"
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_VOLUME_CHUNK_LENGTHS = {"Z": 64, "Y": 128, "X": 128}
_PLANE_CHUNK_LENGTHS = {"Y": 1024, "X": 1024}
# In values. A block has at least one chunk or shard, so larger ones of an input are not kept.
_BLOCK_SIZE = 2**22
_MAX_FILE_SIZE = 2**26
# The pyramid ends once the height and width are at most this.
_MAX_TOP_LEVEL_LENGTH = 64
_RGB_CHANNELS = {"red": "FF0000", "green": "00FF00", "blue": "0000FF"}
_CHANNEL_COLORS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")


def _get_lengths(stack: Stack) -> dict[str, int]:
    """Return the length of each axis of `stack`, including those of a page."""
    page_shape = stack.read_prototype().pixels.shape
    return dict(zip(stack.axes + get_page_axes(len(page_shape)), (*stack.shape, *page_shape), strict=True))


def _map_to_ome_axes(stack: Stack) -> dict[str, str]:
    """Return the stack's letter for each of the axes TCZYX that it has, in that order, or raise a `ValueError`."""
    letters = stack.axes + get_page_axes(stack.read_prototype().pixels.ndim)
    # OME-Zarr has no unnamed axis, and time is the one that implies no geometry.
    ome_letters = letters.translate(str.maketrans(f"S{UNNAMED_AXES}", "CTT"))
    if len(set(ome_letters) & set(_AXIS_TYPES)) < len(letters):
        raise ValueError(f"OME-Zarr cannot hold the axes {letters}: name them T, C and Z with --axes, or write a .tif.")
    return {
        ome_letter: letters[ome_letters.index(ome_letter)] for ome_letter in _AXIS_TYPES if ome_letter in ome_letters
    }


def _is_plain_output(stack: Stack, path: Path, version: str | None) -> bool:
    """Return whether the input is an array without OME metadata, and the output is not asked to have any."""
    is_plain_input = isinstance(stack.header, ZarrHeader) and stack.header.image is None
    return is_plain_input and version is None and ".ome" not in map(str.lower, path.suffixes)


def require_zarr_writable(path: Path, stacks: Sequence[Stack], version: str | None) -> None:
    """Raise unless zarr is installed and a store at `path` can hold the axes of `stacks`."""
    import_zarr()
    for stack in stacks:
        if not (_is_plain_output(stack, path, version) or getattr(stack.header, "image", None)):
            _map_to_ome_axes(stack)


def _build_new_header(stack: Stack, image_path: str) -> ZarrHeader:
    """Choose the layout and the coordinates of a stack that was not read from OME-Zarr."""
    letters = _map_to_ome_axes(stack)
    steps = {letter: (length, "micrometer") for letter, length in zip("XYZ", (stack.spacing or ())[::-1], strict=False)}
    if stack.time_step is not None:
        steps["T"] = (stack.time_step, "second")
    axes = [
        {"name": letter.lower(), "type": _AXIS_TYPES[letter]} | ({"unit": steps[letter][1]} if letter in steps else {})
        for letter in letters
    ]
    image = OmeImage(
        axes=axes,
        scale=tuple(float(steps[letter][0]) if letter in steps else 1.0 for letter in letters),
        translation=(0.0,) * len(letters),
        path=image_path,
        group_attributes={"": {"bioformats2raw.layout": 3}} if image_path else {},
    )
    chunk_lengths = _VOLUME_CHUNK_LENGTHS if stack.get_length("Z") > 1 else _PLANE_CHUNK_LENGTHS
    return ZarrHeader(
        zarr_format=ZARR_FORMATS[_DEFAULT_VERSION],
        letters="".join(letters.values()),
        chunks=tuple(chunk_lengths.get(letter, 1) for letter in letters),
        shards=None,
        image=image,
    )


def _choose_pyramid(shape: Sequence[int], letters: str, image: OmeImage) -> list[PyramidLevel]:
    """Halve the height and width at each level, and the depth as soon as that makes the voxels more isotropic."""
    lengths = dict(zip(letters, shape, strict=True))
    scales = dict(zip(letters, image.scale, strict=True))
    levels = []
    while max(lengths["Y"], lengths["X"]) > _MAX_TOP_LEVEL_LENGTH:
        halves_depth = scales.get("Z", math.inf) < math.sqrt(2) * max(scales["Y"], scales["X"])
        halved_letters = "ZYX" if halves_depth else "YX"
        factors = {letter: 2 if letter in halved_letters and lengths[letter] > 1 else 1 for letter in letters}
        lengths = {letter: math.ceil(lengths[letter] / factors[letter]) for letter in letters}
        scales = {letter: scales[letter] * factors[letter] for letter in letters}
        levels.append(PyramidLevel(factors=tuple(factors.values()), shape=tuple(lengths.values())))
    return levels


def _grow_block(unit: Sequence[int], shape: Sequence[int], max_size: int) -> tuple[int, ...]:
    """Join blocks of shape `unit` along the last axes of an array of `shape`, up to `max_size` values."""
    block = list(unit)
    for axis in reversed(range(len(block))):
        block[axis] *= max(1, min(max_size // math.prod(block), math.ceil(shape[axis] / block[axis])))
    return tuple(block)


def _create_array(
    directory: Path, shape: Sequence[int], dtype: np.dtype[Any], header: ZarrHeader, **options: Any
) -> Any:
    """Create an empty array with the chunks and shards of `header`, as far as they fit."""
    chunks = [min(chunk, length) for chunk, length in zip(header.chunks, shape, strict=True)]
    while math.prod(chunks) > _MAX_FILE_SIZE:
        chunks[np.argmax(chunks)] = math.ceil(max(chunks) / 2)
    if header.zarr_format == ZARR_FORMATS["0.4"]:
        options["dimension_names"] = None
        options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    elif header.shards is not None:
        options["shards"] = _grow_block(chunks, np.minimum(header.shards, shape).tolist(), _MAX_FILE_SIZE)
    return import_zarr().create_array(
        directory, shape=tuple(shape), dtype=dtype, chunks=tuple(chunks), zarr_format=header.zarr_format, **options
    )


def _iterate_blocks(shape: Sequence[int], block: Sequence[int]) -> Iterator[Window]:
    """Yield the windows that divide an array of `shape`."""
    spans_by_axis = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, block, strict=True)
    ]
    return itertools.product(*spans_by_axis)


def _fill_array(
    array: Any, block: Sequence[int], read_block: Callable[[Window], NDArray[Any]], track: BlockTracker
) -> None:
    """Write every chunk once. `block` is a multiple of the shape of a chunk or shard, or spans its axis."""
    block_count = math.prod(math.ceil(length / step) for length, step in zip(array.shape, block, strict=True))
    for window in track(_iterate_blocks(array.shape, block), block_count):
        array[window] = read_block(window)


def _write_full_resolution(array: Any, stack: Stack, letters: str, track: BlockTracker) -> None:
    """Copy `stack` to an array whose axes are `letters`."""
    prototype = stack.read_prototype()
    stack_letters = stack.axes + get_page_axes(prototype.pixels.ndim)
    page_indices = np.arange(len(stack)).reshape(stack.shape)

    def read_block(window: Window) -> NDArray[Any]:
        spans = dict(zip(letters, window, strict=True))
        indices = np.asarray(page_indices[tuple(spans[letter] for letter in stack.axes)])
        pixels = stack.read_region(indices.ravel(), spans["Y"], spans["X"])
        if "S" in spans:
            pixels = pixels[..., spans["S"]]
        values = Page(pixels.ravel(), dtype=array.dtype).to_stored().reshape(*indices.shape, *pixels.shape[1:])
        return values.transpose([stack_letters.index(letter) for letter in letters])

    unit = array.shards or array.chunks
    if stack.region_reader is None:
        # Each read decodes whole pages.
        unit = [
            length if letter in "YXS" else step for letter, step, length in zip(letters, unit, array.shape, strict=True)
        ]
    _fill_array(array, _grow_block(unit, array.shape, _BLOCK_SIZE), read_block, track)


def _compute_local_means(source: Any, factors: Sequence[int], window: Window) -> NDArray[Any]:
    """Return `window` of the reduction of `source` by `factors`. A partial cell at an edge repeats its last value."""
    values = source[
        tuple(slice(factor * span.start, factor * span.stop) for factor, span in zip(factors, window, strict=True))
    ]
    values = np.pad(
        values, [(0, -length % factor) for length, factor in zip(values.shape, factors, strict=True)], "edge"
    )
    sums = np.zeros([span.stop - span.start for span in window], np.result_type(values, np.float32))
    for offsets in np.ndindex(*factors):
        sums += values[tuple(slice(offset, None, factor) for offset, factor in zip(offsets, factors, strict=True))]
    return Page(sums.ravel() / math.prod(factors), dtype=source.dtype).to_stored().reshape(sums.shape)


def _describe_level(index: int, image: OmeImage, factors: NDArray[np.intp]) -> Attributes:
    """Return the entry of `datasets` for a level whose pixels are `factors` times those of the image."""
    transformations = [{"type": "scale", "scale": (factors * image.scale).tolist()}]
    # A coordinate refers to the center of a pixel, which moves when pixels are merged.
    translation = image.translation + (factors - 1) / 2 * image.scale
    if translation.any():
        transformations.append({"type": "translation", "translation": translation.tolist()})
    return {"path": str(index), "coordinateTransformations": transformations}


def _describe_channels(stack: Stack, letters: str, top_level: Any) -> Attributes:
    """Return the "omero" attribute, with display ranges from the middle time point; nothing without channel names."""
    is_rgb = "S" in letters and top_level.shape[letters.index("S")] == len(_RGB_CHANNELS)
    colors = _RGB_CHANNELS if is_rgb else dict(zip(stack.channel_names or (), itertools.cycle(_CHANNEL_COLORS)))
    if not is_rgb and len(colors) != stack.get_length("C"):
        return {}
    channels = []
    for channel_index, (name, color) in enumerate(colors.items()):
        indices = {"C": channel_index, "S": channel_index, **dict.fromkeys("ZYX", slice(None))}
        values = top_level[
            tuple(indices.get(letter, length // 2) for letter, length in zip(letters, top_level.shape, strict=True))
        ]
        values = np.nan_to_num(values, posinf=0, neginf=0)
        start, end = (
            (0, np.iinfo(values.dtype).max) if is_rgb and values.dtype.kind == "u" else (values.min(), values.max())
        )
        limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else None
        window = {
            "min": limits.min if limits else start,
            "max": limits.max if limits else end,
            "start": start,
            "end": end,
        }
        channels.append(
            {
                "label": name,
                "color": color,
                "active": True,
                "window": {key: float(value) for key, value in window.items()},
            }
        )
    return {"omero": {"channels": channels}}


def _write_image(directory: Path, stack: Stack, header: ZarrHeader, track: BlockTracker) -> Attributes:
    """Write the arrays of one image, and return the flattened attributes of its group."""
    image = header.image
    assert image is not None
    letters = header.letters
    dtype = stack.read_prototype().storage_dtype
    shape = [_get_lengths(stack)[letter] for letter in letters]
    create_array = functools.partial(
        _create_array, dtype=dtype, header=header, dimension_names=[axis["name"] for axis in image.axes]
    )
    array = create_array(directory / "0", shape)
    _write_full_resolution(array, stack, letters, track)
    factors = np.ones(len(shape), np.intp)
    datasets = [_describe_level(0, image, factors)]
    for level in _choose_pyramid(shape, letters, image) if image.levels is None else image.levels:
        read_block = functools.partial(_compute_local_means, array, level.factors)
        array = create_array(directory / str(len(datasets)), level.shape)
        block = _grow_block(array.shards or array.chunks, level.shape, _BLOCK_SIZE // math.prod(level.factors))
        _fill_array(array, block, read_block, track)
        factors = factors * level.factors
        datasets.append(_describe_level(len(datasets), image, factors))

    attributes = image.group_attributes.get(image.path) or _describe_channels(stack, letters, array)
    multiscale = attributes.get("multiscales", [{"name": "image"}])[0]
    method = {"type": "mean", "metadata": {"description": "The local mean of the previous level."}}
    return attributes | {"multiscales": [multiscale | {"axes": list(image.axes), "datasets": datasets} | method]}


def _copy_labels(header: ZarrHeader, directory: Path, zarr_format: int) -> None:
    """Copy the label images of an input, if they are valid for the output."""
    if header.image is None or header.image.labels_path is None:
        return
    if header.image.levels is not None and header.zarr_format == zarr_format:
        shutil.copytree(header.image.labels_path, directory / "labels")
    else:
        warnings.warn("the label images are omitted, because the output has another grid or version.", stacklevel=1)


def write_zarr(
    directory: Path,
    path: Path,
    stacks: Sequence[Stack],
    version: str | None = None,
    track: BlockTracker = lambda windows, _: windows,
) -> None:
    """Write a Zarr store. Values are rounded and clipped to the `storage_dtype` of each stack.

    Args:
        directory: The empty destination.
        path: The name that it will have. An `.ome` among its suffixes selects OME-Zarr even for a plain Zarr input.
        stacks: The images, which `require_writable_metadata` has accepted.
        version: The version of OME-Zarr. By default it is that of the input, or else 0.5.
        track: Reports the progress.
    """
    first_header = stacks[0].header
    if _is_plain_output(stacks[0], path, version):
        assert isinstance(first_header, ZarrHeader)
        shape = [_get_lengths(stacks[0])[letter] for letter in first_header.letters]
        dtype = stacks[0].read_prototype().storage_dtype
        array = _create_array(directory, shape, dtype, first_header, **first_header.array_options)
        _write_full_resolution(array, stacks[0], first_header.letters, track)
        return
    if version is None:
        is_old_input = isinstance(first_header, ZarrHeader) and first_header.zarr_format == ZARR_FORMATS["0.4"]
        version = "0.4" if is_old_input else _DEFAULT_VERSION
    zarr_format = ZARR_FORMATS[version]

    group_attributes: dict[str, Attributes] = {}
    for stack_index, stack in enumerate(stacks):
        header = stack.header
        if not isinstance(header, ZarrHeader) or header.image is None:
            header = _build_new_header(stack, str(stack_index) if len(stacks) > 1 else "")
        image = header.image
        assert image is not None
        image_attributes = _write_image(directory / image.path, stack, replace(header, zarr_format=zarr_format), track)
        _copy_labels(header, directory / image.path, zarr_format)
        group_attributes = {**image.group_attributes, **group_attributes, image.path: image_attributes}
    zarr = import_zarr()
    for group_path, attributes in group_attributes.items():
        zarr.create_group(
            directory / group_path, zarr_format=zarr_format, attributes=nest_attributes(attributes, version)
        )
    if image is not None and image.ome_xml:
        dtypes = [stack.read_prototype().storage_dtype for stack in stacks]
        (directory / OME_XML_PATH).parent.mkdir(exist_ok=True)
        (directory / OME_XML_PATH).write_bytes(build_ome_description(image.ome_xml, None, dtypes))
