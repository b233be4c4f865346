"""Readers for the three sources of training data: clean images, noisy pairs and noisy bursts."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..io import IMAGE_SUFFIXES, UNNAMED_AXES, list_files, open_stacks, read_pages

# The axes that can hold the exposures of a burst, in order of preference. ImageJ labels the frames of a plain
# stack as slices (Z). Channels are never exposures of one scene.
_BURST_AXES = f"T{UNNAMED_AXES}Z"
_MAX_LISTED_FILE_COUNT = 5


class RawScene(NamedTuple):
    """A scene as it is stored in the user's files.

    Attributes:
        name: The file name, for error messages.
        exposures: Arrays of shape (H, W) or (H, W, C), of any numeric type. They may be read lazily, so they must be
            consumed before the next scene is requested.
    """

    name: str
    exposures: Iterable[NDArray[Any]]


def _read_images(path: Path, dataset: str | None) -> Iterator[NDArray[Any]]:
    """Yield the pixels of each page of a file."""
    return (page.pixels for page in read_pages(path, dataset))


def read_clean_scenes(directory: Path, dataset: str | None) -> Iterator[RawScene]:
    """Read clean images.

    Args:
        directory: Contains the image files.
        dataset: The array to read from HDF5 or MATLAB files.

    Yields:
        A scene with one exposure for each page of each file.
    """
    for path in list_files(directory, IMAGE_SUFFIXES):
        for image in _read_images(path, dataset):
            yield RawScene(name=str(path), exposures=[image])


def read_paired_scenes(first_directory: Path, second_directory: Path, dataset: str | None) -> Iterator[RawScene]:
    """Read pairs of noisy exposures, matched by file name and page index.

    Args:
        first_directory: Contains the first exposure of each scene.
        second_directory: Contains the second exposure of each scene.
        dataset: The array to read from HDF5 or MATLAB files.

    Yields:
        A scene with two exposures for each pair of pages.

    Raises:
        ValueError: If a file name occurs in only one directory, or if two matched files differ in page count.
    """
    first_paths = {path.name: path for path in list_files(first_directory, IMAGE_SUFFIXES)}
    second_paths = {path.name: path for path in list_files(second_directory, IMAGE_SUFFIXES)}
    all_paths = first_paths | second_paths
    unmatched = sorted(str(all_paths[name]) for name in first_paths.keys() ^ second_paths.keys())
    if unmatched:
        raise ValueError(
            f"{len(unmatched)} files in pairs have no file of the same name in the other directory: "
            f"{', '.join(unmatched[:_MAX_LISTED_FILE_COUNT])}."
        )
    for name, first_path in first_paths.items():
        first_pages = _read_images(first_path, dataset)
        second_pages = _read_images(second_paths[name], dataset)
        for first, second in itertools.zip_longest(first_pages, second_pages):
            if first is None or second is None:
                raise ValueError(f"{first_path} and {second_paths[name]} have different numbers of pages.")
            yield RawScene(name=name, exposures=(first, second))


def read_burst_scenes(path: Path, dataset: str | None) -> Iterator[RawScene]:
    """Read bursts: stacks of noisy exposures of a static scene.

    Args:
        path: A stack (TIFF, HDF5 or `.npy`), or a directory of stacks.
        dataset: The array to read from HDF5 or MATLAB files.

    Yields:
        A scene for each time series. A hyperstack has one for each channel and slice.

    Raises:
        ValueError: If a stack has fewer than two exposures.
    """
    burst_paths = list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    for burst_path in burst_paths:
        with open_stacks(burst_path, dataset) as stacks:
            for stack in stacks:
                burst_axis = next((axis for axis in _BURST_AXES if axis in stack.axes), "")
                page_indices = stack.group_pages_along(burst_axis)
                if page_indices.shape[1] < 2:
                    raise ValueError(
                        f"{burst_path} has axes {stack.axes!r} and contains no time series, but a burst requires at "
                        "least two exposures of the same scene."
                    )
                for series in page_indices:
                    yield RawScene(name=str(burst_path), exposures=(stack.read_page(index).pixels for index in series))
