"""Open the images of an OME-Zarr store, or a plain Zarr array. No chunk is read until it is needed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..runtime import require_extra
from ._array_reader import build_array_stack, select_dataset
from ._stack import Stack, get_page_axes
from ._units import to_micrometers, to_seconds, to_spacing
from ._zarr_header import (
    OME_XML_PATH,
    Attributes,
    OmeImage,
    PyramidLevel,
    ZarrHeader,
    flatten_attributes,
    read_transform,
)

_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
# Before version 0.4 an axis was only a name, and before 0.3 there were always these five.
_AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


def import_zarr() -> Any:
    """Return the module `zarr`."""
    with require_extra("zarr", "A Zarr store"):
        import zarr
    return zarr


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is the directory of a Zarr group or array."""
    return any((path / name).is_file() for name in _METADATA_NAMES)


def get_dimension_letters(array: Any) -> str | None:
    """Return the axis letters in the dimension names of a Zarr array, if each is one letter, with Y and X."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
    letters = "".join(name or "" for name in names).upper()
    return letters if all(name and len(name) == 1 for name in names) and set("YX") <= set(letters) else None


def _walk_nodes(node: Any) -> Iterator[Any]:
    """Yield the groups and arrays at and below `node`, without entering an image."""
    yield node
    if hasattr(node, "members") and "multiscales" not in flatten_attributes(node.attrs):
        # The length comes first, so that "10" follows "9".
        for _, member in sorted(node.members(), key=lambda item: (len(item[0]), item[0])):
            yield from _walk_nodes(member)


def _assign_letters(axes: Sequence[Attributes]) -> str:
    """Return the letter of each axis of an image. An axis of a custom type indexes separate images."""
    space_names = [axis["name"].lower() for axis in axes if axis.get("type") == "space"]
    if len(space_names) not in (2, 3):
        raise ValueError(f"the image has the axes {list(axes)}; expected two or three of the type 'space'.")
    default_names = list("zyx"[-len(space_names) :])
    space_letters = iter(space_names if sorted(space_names) == sorted(default_names) else default_names)
    letters = [
        next(space_letters)
        if axis.get("type") == "space"
        else {"time": "t", "channel": "c"}.get(axis.get("type", ""), "i")
        for axis in axes
    ]
    return "".join(letters).upper()


def _read_pyramid(arrays: Sequence[Any], scales: Sequence[Sequence[float]]) -> tuple[PyramidLevel, ...] | None:
    """Describe the levels below the first of `arrays`; None unless each is an integer reduction of the previous one."""
    levels = []
    for (fine, coarse), (fine_scale, coarse_scale) in zip(
        itertools.pairwise(arrays), itertools.pairwise(scales), strict=True
    ):
        factors = np.rint(np.divide(coarse_scale, fine_scale)).astype(int).clip(1)
        if (np.abs(np.divide(fine.shape, factors) - coarse.shape) >= 1).any():
            return None
        levels.append(PyramidLevel(factors=tuple(factors.tolist()), shape=coarse.shape))
    return tuple(levels)


def _build_header(array: Any, letters: str, **fields: Any) -> ZarrHeader:
    """Describe the layout of `array`."""
    zarr_format = array.metadata.zarr_format
    return ZarrHeader(zarr_format=zarr_format, letters=letters, chunks=array.chunks, shards=array.shards, **fields)


def _read_image(group: Any, directory: Path, first_level: int, letters: str | None) -> Stack:
    """Open one level of the multiscale image `group`, whose files are in `directory`, as the root of a store."""
    attributes = flatten_attributes(group.attrs)
    multiscale = attributes["multiscales"][0]
    if "coordinateSystems" in multiscale:
        version = group.attrs.get("ome", {}).get("version")
        raise ValueError(f"it has OME-Zarr version {version}: convert it to version 0.5.")
    axes = [
        {"name": axis, "type": _AXIS_TYPES[axis]} if isinstance(axis, str) else axis
        for axis in multiscale.get("axes", _AXIS_TYPES)
    ]
    datasets = multiscale["datasets"][first_level:]
    # Some stores are published without all their reduced levels.
    arrays = [group[datasets[0]["path"]], *(group.get(dataset["path"]) for dataset in datasets[1:])]
    transformations = [dataset.get("coordinateTransformations", ()) for dataset in datasets]
    scales = [read_transform(entries, "scale", len(axes)) for entries in transformations]
    has_labels = "labels" in group and first_level == 0
    has_pyramid = all(array is not None for array in arrays) and (len(arrays) > 1 or has_labels)
    image = OmeImage(
        axes=axes,
        scale=scales[0],
        translation=read_transform(transformations[0], "translation", len(axes)),
        levels=_read_pyramid(arrays, scales) if has_pyramid else None,
        group_attributes={"": attributes},
        labels_path=directory / "labels" if has_labels else None,
    )
    letters = (letters or _assign_letters(axes)).upper()
    stack = build_array_stack(arrays[0], letters, is_chunked=True)

    shared_scale = read_transform(multiscale.get("coordinateTransformations", ()), "scale", len(axes))
    steps = {
        letter: (length, axis.get("unit"))
        for letter, length, axis in zip(letters, np.multiply(image.scale, shared_scale).tolist(), axes, strict=True)
    }
    time_step = to_seconds(*steps.get("T", (np.nan, None)))
    names = tuple(channel.get("label") for channel in attributes.get("omero", {}).get("channels", ()))
    return replace(
        stack,
        spacing=to_spacing([to_micrometers(*steps.get(letter, (np.nan, None))) for letter in "ZYX"]),
        time_step=time_step if time_step > 0 else None,
        channel_names=names if names and all(names) else None,
        header=_build_header(arrays[0], letters, image=image),
    )


def _read_collection(nodes: Sequence[Any], images: Sequence[Any], path: Path, letters: str | None) -> list[Stack]:
    """Open the `images` of a plate or a multi-image file, each with the groups among `nodes` that describe it."""
    attributes = {node.path: flatten_attributes(node.attrs) for node in nodes if hasattr(node, "members")}
    ome_xml = (path / OME_XML_PATH).read_text(encoding="utf-8") if (path / OME_XML_PATH).is_file() else ""
    stacks = []
    for group in images:
        stack = _read_image(group, path / group.path, 0, letters)
        assert isinstance(stack.header, ZarrHeader)
        assert stack.header.image is not None
        image = replace(stack.header.image, path=group.path, group_attributes=attributes, ome_xml=ome_xml)
        stacks.append(replace(stack, header=replace(stack.header, image=image)))
    return stacks


def _read_plain_array(array: Any, letters: str | None) -> Stack:
    """Open an array without OME metadata."""
    stack = build_array_stack(array, letters or get_dimension_letters(array), is_chunked=True)
    options = {"attributes": dict(array.attrs), "dimension_names": getattr(array.metadata, "dimension_names", None)}
    letters = stack.storage_axes or stack.axes + get_page_axes(stack.read_prototype().pixels.ndim)
    return replace(stack, header=_build_header(array, letters, array_options=options))


def read_zarr_stacks(path: Path, dataset: str | None, axes: str | None) -> list[Stack]:
    """Open a store.

    Args:
        path: Its directory.
        dataset: The path within it of an image, of one level of an image, or of an array. By default all images are
            opened at full resolution; without OME metadata, the store must hold only one array.
        axes: One letter for each axis, to override those of the metadata.

    Returns:
        One stack for each image.

    Raises:
        ValueError: The store has no such image or array, or an unsupported version.
    """
    if not is_zarr_store(path):
        raise ValueError("it has no zarr.json, .zgroup or .zarray, so it is not a complete Zarr store.")
    root = import_zarr().open(path.absolute(), mode="r")
    nodes = list(_walk_nodes(root))
    images = [node for node in nodes if hasattr(node, "members") and "multiscales" in flatten_attributes(node.attrs)]
    if images and dataset is None:
        return _read_collection(nodes, images, path.absolute(), axes)
    arrays = {node.path: node for node in nodes if not hasattr(node, "members")}
    dataset = dataset and dataset.strip("/")
    for group in images:
        datasets = flatten_attributes(group.attrs)["multiscales"][0]["datasets"]
        level_paths = [str(PurePosixPath(group.path, level["path"])) for level in datasets]
        if dataset in (group.path, *level_paths):
            first_level = level_paths.index(dataset) if dataset in level_paths else 0
            return [_read_image(group, path.absolute() / group.path, first_level, axes)]
        arrays.update(zip(level_paths, [group] * len(level_paths), strict=True))
    name = select_dataset({name: getattr(array, "shape", ()) for name, array in arrays.items()}, dataset, "")
    return [_read_plain_array(arrays[name], axes)]
