"""Find image files, and open one in any supported format."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from ._array_reader import build_array_stack, open_array
from ._bart import is_bart
from ._camera_raw import CAMERA_RAW_SUFFIXES, read_camera_raw
from ._dicom import has_multifile_series, read_dicom_stack
from ._errors import wrap_decoding_errors
from ._fits import open_fits_stacks
from ._jpeg import is_jpeg
from ._microscope_formats import open_microscope_stacks
from ._mrc import open_mrc_stack
from ._nifti import read_nifti_stack
from ._page import Page
from ._pillow_formats import read_pillow_pages
from ._stack import Stack
from ._suffixes import (
    ARRAY_SUFFIXES,
    DICOM_SUFFIXES,
    FITS_SUFFIXES,
    IMAGE_SUFFIXES,
    MICROSCOPE_SUFFIXES,
    MRC_SUFFIXES,
    ZARR_SUFFIX,
    get_suffix,
    is_nifti,
    is_zarr_output,
)
from ._tiff_reader import is_tiff, list_ome_files, read_tiff_stacks
from ._zarr_reader import is_zarr_store, read_zarr_stacks

# Formats whose files often have other suffixes, or none, by the offset and the content of their signatures.
_SIGNATURES = {(128, b"DICM"): ".dcm", (208, b"MAP "): ".mrc"}
_SIGNATURE_SEARCH_BYTES = 212


def identify_format(path: Path) -> str:
    """Return the suffix of the format of `path`, from its name or else its content; "" for an ordinary directory."""
    if path.is_dir():
        if is_zarr_store(path) or is_zarr_output(path):
            return ZARR_SUFFIX
        return ".dcm" if _list_dicom_series_files(path) else ""
    suffix = get_suffix(path)
    if suffix in IMAGE_SUFFIXES or path.name.upper() == "DICOMDIR":
        return suffix
    with suppress(OSError), path.open("rb") as file:
        header = file.read(_SIGNATURE_SEARCH_BYTES)
        for (offset, signature), signature_suffix in _SIGNATURES.items():
            if header.startswith(signature, offset):
                return signature_suffix
    return suffix


def is_collection(path: Path) -> bool:
    """Return whether `path` is a directory of separate inputs, and not one Zarr store or DICOM series."""
    return path.is_dir() and not identify_format(path)


def _list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are not hidden, sorted."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _list_dicom_series_files(directory: Path) -> list[Path]:
    """Return the DICOM files of `directory` if they are most of its images and some form a series, and else none."""
    try:
        formats = {path: identify_format(path) for path in _list_visible_entries(directory) if path.is_file()}
    except PermissionError:
        return []
    paths = [path for path, suffix in formats.items() if suffix in DICOM_SUFFIXES]
    image_count = sum(suffix in IMAGE_SUFFIXES for suffix in formats.values())
    return paths if 2 * len(paths) > image_count and has_multifile_series(paths) else []


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files in a directory that have given suffixes.

    Args:
        directory: The directory. Hidden files are ignored, and so are subdirectories that are not one image.
        suffixes: The accepted suffixes, in lower case and with their dots.

    Returns:
        The paths, sorted.

    Raises:
        ValueError: `directory` is not a directory, or contains no such file.
    """
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory.")
    matching_paths = [path for path in _list_visible_entries(directory) if identify_format(path) in suffixes]
    if not matching_paths:
        raise ValueError(f"{directory} contains no file ending in {', '.join(suffixes)}.")
    return matching_paths


def list_component_files(path: Path) -> list[Path]:
    """List the files that are read when `path` is opened.

    Returns:
        A BART file and its header; or the files of a multi-file OME image, in page order; or those of a DICOM series;
        or only `path`, which is a directory for a Zarr store.

    Raises:
        ValueError: `path` cannot be read.
    """
    if is_bart(path):
        return [path.with_suffix(".cfl"), path.with_suffix(".hdr")]
    if path.is_dir():
        return [path] if is_zarr_store(path) else _list_dicom_series_files(path) or [path]
    # These may start like a TIFF file.
    if identify_format(path) in (*CAMERA_RAW_SUFFIXES, *DICOM_SUFFIXES):
        return [path]
    with wrap_decoding_errors(path):
        ome_files = list_ome_files(path) if is_tiff(path) else []
    return ome_files or [path]


def _wrap_page_errors(stack: Stack, path: Path, first_page_index: int | None) -> Stack:
    """Make read errors name `path`, and the page number too unless `first_page_index` in the file is None."""

    def describe_source(page_index: int) -> Path | str:
        return path if first_page_index is None else f"page {first_page_index + page_index + 1} of {path}"

    def read_page(page_index: int) -> Page:
        with wrap_decoding_errors(describe_source(page_index)):
            return stack.read_page(page_index)

    def read_region(page_indices: NDArray[np.intp], rows: slice, columns: slice) -> NDArray[Any]:
        with wrap_decoding_errors(describe_source(int(page_indices[0])) if len(page_indices) == 1 else path):
            return stack.read_region(page_indices, rows, columns)

    reader = stack.region_reader
    return replace(stack, read_page=read_page if reader is None else replace(reader, read_region=read_region))


@contextmanager
def open_stacks(path: Path, dataset: str | None = None, axes: str | None = None) -> Iterator[list[Stack]]:
    """Open all the images in a file.

    Args:
        path: The file, or the directory of a Zarr store or a DICOM series.
        dataset: The name of an array in an HDF5, MATLAB or Zarr file, of an image in a microscope's file, or the
            number of a DICOM series.
        axes: One letter for each axis, such as "TZYX". By default the file's own axes are used, and an array is
            (H, W), or (H, W, C) with at most 4 channels, or a stack of those.

    Yields:
        One stack for each series, FITS HDU, or run of pages with one layout. They can be read until the context exits.

    Raises:
        ValueError: The file cannot be decoded, or `axes` does not match it.
    """
    suffix = identify_format(path)
    with ExitStack() as open_files:
        with wrap_decoding_errors(path):
            if suffix in ARRAY_SUFFIXES:
                values = open_files.enter_context(open_array(path, dataset))
                stacks = [build_array_stack(values, axes, is_matlab=suffix == ".mat")]
            elif suffix == ZARR_SUFFIX:
                stacks = read_zarr_stacks(path, dataset, axes)
            elif suffix in DICOM_SUFFIXES:
                stacks = [read_dicom_stack(list_component_files(path), dataset)]
            elif suffix in MRC_SUFFIXES:
                stacks = [open_files.enter_context(open_mrc_stack(path))]
            elif suffix in MICROSCOPE_SUFFIXES:
                stacks = open_files.enter_context(open_microscope_stacks(path, dataset))
            elif is_nifti(path):
                stacks = [read_nifti_stack(path)]
            elif suffix in CAMERA_RAW_SUFFIXES and suffix != ".dng":
                stacks = [read_camera_raw(path)]
            elif is_tiff(path):
                stacks = read_tiff_stacks(open_files.enter_context(tifffile.TiffFile(path)))
            elif suffix in FITS_SUFFIXES:
                stacks = open_files.enter_context(open_fits_stacks(path))
            else:
                stack = Stack.from_pages(list(read_pillow_pages(path)))
                stacks = [replace(stack, jpeg_path=path if is_jpeg(path) else None)]
            if axes is not None and suffix not in (*ARRAY_SUFFIXES, ZARR_SUFFIX):
                stacks = [stack.rename_axes(axes) for stack in stacks]
        page_counts = list(map(len, stacks))
        is_multipage = sum(page_counts) > 1
        yield [
            _wrap_page_errors(stack, path, sum(page_counts[:stack_index]) if is_multipage else None)
            for stack_index, stack in enumerate(stacks)
        ]


def read_pages(path: Path, dataset: str | None = None) -> Iterator[Page]:
    """Read the pages of all the images in a file, one at a time.

    Args:
        path: The file.
        dataset: The name of the array in an HDF5 or MATLAB file.

    Yields:
        Each page, in the file's order.

    Raises:
        ValueError: The file cannot be decoded.
    """
    with open_stacks(path, dataset) as stacks:
        for stack in stacks:
            yield from stack
