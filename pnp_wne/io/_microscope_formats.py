"""Read Zeiss CZI, Nikon ND2 and Leica LIF files plane by plane, each through its own library."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..operators import require_size
from ..runtime import require_extra
from ._grid import GridRefinement
from ._page import Page, PageMetadata
from ._stack import Stack
from ._suffixes import get_suffix
from ._units import to_micrometers, to_positive_tuple, to_seconds, to_spacing

# The axes of a stack. Along any other one, such as the stage position or the tile, each index is a separate image.
_STACK_AXES = ("T", "Z", "C")
_PAGE_AXES = ("Y", "X", "S")
_RGBA_SAMPLE_COUNT = 4

type _PlaneReader = Callable[[dict[str, int]], NDArray[Any]]
type _NamedStacks = list[tuple[str, Stack]]


@dataclass(frozen=True)
class _MicroscopeHeader:
    """Marks a stack as a measurement, and not a photograph. The vendor's own metadata is not kept."""

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return this header."""
        return self


def _build_stacks(name: str, sizes: Mapping[str, int], read_plane: _PlaneReader, **calibration: Any) -> _NamedStacks:
    """Build the stacks of one image.

    Args:
        name: The image's name.
        sizes: The length of each of its axes, by name.
        read_plane: Maps an index for each axis but those of a page to values of shape (H, W) or (H, W, S).
        **calibration: Fields of `Stack`.
    """
    require_size(sizes["Y"], sizes["X"])
    stack_sizes = {axis: sizes[axis] for axis in _STACK_AXES if axis in sizes}
    other_sizes = {axis: length for axis, length in sizes.items() if axis not in (*_STACK_AXES, *_PAGE_AXES)}
    shape = tuple(stack_sizes.values())

    def read_page(other_indices: tuple[int, ...], page_index: int) -> Page:
        indices = (*other_indices, *map(int, np.unravel_index(page_index, shape)))
        values = read_plane(dict(zip((*other_sizes, *stack_sizes), indices, strict=True)))
        # A color camera's fourth sample is padding.
        values = values[..., :3] if values.shape[2:] == (_RGBA_SAMPLE_COUNT,) else values
        return Page(np.array(values), metadata=PageMetadata(is_rgb=values.ndim == 3))

    template = Stack("".join(stack_sizes), shape, functools.partial(read_page, ()), header=_MicroscopeHeader())
    return [
        (name, replace(template, read_page=functools.partial(read_page, indices), **calibration))
        for indices in np.ndindex(*other_sizes.values())
    ]


def _to_names(names: Sequence[object], sizes: Mapping[str, int]) -> tuple[str, ...] | None:
    """Return `names` if there is one for each channel."""
    return tuple(map(str, names)) if len(names) == sizes.get("C", 1) and all(names) else None


def _read_czi_scene(name: str, scene: Any) -> _NamedStacks:
    """Describe one scene, whose tiles czifile stitches."""
    scales = scene.coord_scales
    channels = scene.channels
    return _build_stacks(
        name,
        scene.sizes,
        lambda indices: scene(
            **{axis: scene.start[scene.dims.index(axis)] + i for axis, i in indices.items()}
        ).asarray(),
        spacing=to_spacing([to_micrometers(scales.get(axis, np.nan), "m") for axis in "ZYX"]),
        time_step=scales.get("T"),
        channel_names=_to_names(list(channels), scene.sizes),
        wavelengths=to_positive_tuple([channel.get("EmissionWavelength") or 0 for channel in channels.values()]),
    )


@contextmanager
def _open_czi(path: Path) -> Iterator[_NamedStacks]:
    """Open each scene of a CZI file. Its name is its index."""
    with require_extra("formats", "A CZI file"):
        import czifile
    with czifile.CziFile(path) as file:
        yield [entry for index, scene in file.scenes.items() for entry in _read_czi_scene(str(index), scene)]


def _read_nd2_calibration(file: Any) -> dict[str, Any]:
    """Return the fields of `Stack` that the metadata of an ND2 file specifies."""
    channels = getattr(file.metadata, "channels", None) or []
    lengths = [np.nan]
    if channels:
        volume = channels[0].volume
        # An axis that is not calibrated has a length of 1.
        lengths = np.where(volume.axesCalibrated, volume.axesCalibration, np.nan)[::-1].tolist()
    periods = [loop.parameters.periodMs for loop in file.experiment if loop.type == "TimeLoop"]
    return {
        "spacing": to_spacing(lengths if "Z" in file.sizes else lengths[-2:]),
        "time_step": to_seconds(periods[0], "ms") if periods and periods[0] > 0 else None,
        "channel_names": _to_names([entry.channel.name for entry in channels], file.sizes),
        "wavelengths": to_positive_tuple([entry.channel.emissionLambdaNm or 0 for entry in channels]),
    }


@contextmanager
def _open_nd2(path: Path) -> Iterator[_NamedStacks]:
    """Open each stage position of an ND2 file. Its name is its index."""
    with require_extra("formats", "An ND2 file"):
        import nd2
    with nd2.ND2File(path) as file:
        loop_sizes = {axis: length for axis, length in file.sizes.items() if axis not in ("C", *_PAGE_AXES)}

        def read_plane(indices: dict[str, int]) -> NDArray[Any]:
            frame_index = np.ravel_multi_index([indices[axis] for axis in loop_sizes], tuple(loop_sizes.values()))
            # The frame is a view of a memory map, which must not outlive the file.
            frame = file.read_frame(frame_index)
            return np.array(frame[indices["C"]] if "C" in indices else frame)

        stacks = _build_stacks("", file.sizes, read_plane, **_read_nd2_calibration(file))
        yield [(str(index), stack) for index, (_, stack) in enumerate(stacks)]


def _read_lif_image(image: Any) -> _NamedStacks:
    """Describe one image, whose coordinates are in meters and seconds."""
    coordinates = image.coords
    steps = {axis: abs(float(np.diff(coordinates[axis])[0])) for axis in "TZYX" if axis in coordinates}
    frame_axes = [axis for axis in image.dims if axis != "S"][-2:]
    if frame_axes != ["Y", "X"]:
        raise ValueError(
            f"the image {image.path!r} has the axes {image.dims}: select an XY scan with dataset (--dataset)."
        )
    return _build_stacks(
        image.path,
        image.sizes,
        lambda indices: image.frame(**indices),
        spacing=to_spacing([to_micrometers(steps.get(axis, np.nan), "m") for axis in "ZYX"]),
        time_step=steps.get("T") or None,
        channel_names=_to_names(list(coordinates.get("C", ())), image.sizes),
    )


def _require_name(dataset: str | None, names: Sequence[str]) -> None:
    """Raise a `ValueError` unless the file has images, and `dataset` is None or one of their `names`."""
    if not names:
        raise ValueError("the file contains no image.")
    if dataset not in (None, *names):
        raise ValueError(f"dataset is {dataset!r}, but the file contains only {list(dict.fromkeys(names))}.")


@contextmanager
def _open_lif(path: Path, dataset: str | None) -> Iterator[_NamedStacks]:
    """Open the images of a LIF file, or only the one with the name `dataset`, since others may not be XY scans."""
    with require_extra("formats", "A LIF file"):
        import liffile
    with liffile.LifFile(path) as file:
        images = [image for image in file.images if not image.is_flim]
        _require_name(dataset, [image.path for image in images])
        yield [entry for image in images if dataset in (None, image.path) for entry in _read_lif_image(image)]


@contextmanager
def open_microscope_stacks(path: Path, dataset: str | None) -> Iterator[list[Stack]]:
    """Open a CZI, ND2 or LIF file.

    Args:
        path: The file.
        dataset: The index of one scene or stage position, or the name of one image of a LIF file; or None for all.

    Yields:
        One stack for each scene, position or image, with the axes TZC as far as it has them.

    Raises:
        ValueError: The file has no such image.
    """
    openers: dict[str, Callable[[Path], AbstractContextManager[_NamedStacks]]] = {
        ".czi": _open_czi,
        ".nd2": _open_nd2,
        ".lif": functools.partial(_open_lif, dataset=dataset),
    }
    with openers[get_suffix(path)](path) as named_stacks:
        _require_name(dataset, [name for name, _ in named_stacks])
        yield [stack for name, stack in named_stacks if dataset in (None, name)]
