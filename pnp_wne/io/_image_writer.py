"""Select the output format by suffix, and reject one that cannot hold the result."""

import gzip
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..runtime import open_atomic
from ._array_writer import MetricsRecord, write_hdf5, write_npy
from ._fits import encode_fits, require_fits_headers
from ._mrc import find_unsupported_mrc_feature, require_mrc_writable, write_mrc
from ._nifti import encode_nifti
from ._page import Page
from ._pillow_formats import encode_jpeg, encode_png
from ._stack import Stack
from ._suffixes import (
    FITS_SUFFIXES,
    HDF5_SUFFIXES,
    JPEG_SUFFIXES,
    MRC_SUFFIXES,
    TIFF_SUFFIXES,
    get_suffix,
    is_array_output,
    is_nifti,
    is_png_or_jpeg,
    is_zarr_output,
)
from ._tiff_writer import write_tiff
from ._zarr_writer import require_zarr_writable

_GZIP_COMPRESSION_LEVEL = 3


def _find_unsupported_feature(path: Path, pages: Sequence[Page], page_count: int) -> str | None:
    """Name the first feature of `pages` that the format of `path` cannot store, if there is one."""
    suffix = get_suffix(path)
    first_page = pages[0]
    if is_png_or_jpeg(path):
        is_jpeg = suffix in JPEG_SUFFIXES
        supported_dtypes = ("uint8",) if is_jpeg else ("uint8", "uint16")
        if page_count > 1:
            return f"{page_count} pages"
        if first_page.storage_dtype.name not in supported_dtypes:
            return f"{first_page.storage_dtype.name} values"
        if first_page.pixels.shape[2:] not in ((), (1,), (3,)):
            return f"{first_page.pixels.shape[2]} channels"
        if is_jpeg and first_page.alpha is not None:
            return "alpha"
    if is_zarr_output(path) and any(page.alpha is not None for page in pages):
        return "alpha"
    if suffix in MRC_SUFFIXES and (feature := find_unsupported_mrc_feature(pages)):
        return feature
    if (suffix in FITS_SUFFIXES or is_nifti(path)) and (first_page.pixels.ndim > 2 or first_page.alpha is not None):
        return "color or alpha"
    if (is_array_output(path) or is_nifti(path)) and len({page.pixels.shape for page in pages}) > 1:
        return "pages of different sizes"
    return None


def require_writable(path: Path, pages: Sequence[Page], page_count: int | None = None) -> None:
    """Check that a format can hold a result, before that result is computed.

    Args:
        path: The output file, whose suffix selects the format.
        pages: Pages with the shapes, types and alpha channels of the result.
        page_count: The total number of pages. By default it is `len(pages)`.

    Raises:
        ValueError: The suffix is unknown, or the format would lose pages, channels, alpha or bit depth.
    """
    has_suffix = get_suffix(path) in (*TIFF_SUFFIXES, *FITS_SUFFIXES, *MRC_SUFFIXES)
    if not (has_suffix or is_png_or_jpeg(path) or is_array_output(path) or is_nifti(path) or is_zarr_output(path)):
        raise ValueError(
            f"Cannot write {path}: the suffix must be .png, .jpg, .tif, .fits, .nii, .mrc, .zarr, .npy or .h5."
        )
    feature = _find_unsupported_feature(path, pages, page_count or len(pages))
    if feature is not None:
        raise ValueError(f"{path} cannot hold {feature}: write a .tif.")


def require_writable_metadata(path: Path, stacks: Sequence[Stack], ome_zarr_version: str | None = None) -> None:
    """Check that the headers of a result can be written, before that result is computed.

    Args:
        path: The output file, whose suffix selects the format.
        stacks: Stacks with the headers of the result.
        ome_zarr_version: As in `write_zarr`.

    Raises:
        ValueError: A world coordinate system cannot be transferred to the grid of the result, or the format
            lacks one of its axes.
    """
    if get_suffix(path) in FITS_SUFFIXES:
        require_fits_headers(stacks)
    elif is_zarr_output(path):
        require_zarr_writable(path, stacks, ome_zarr_version)
    elif get_suffix(path) in MRC_SUFFIXES:
        require_mrc_writable(stacks)


def write_stacks(file: BinaryIO, path: Path, stacks: Sequence[Stack], metrics: Sequence[MetricsRecord] = ()) -> None:
    """Write stacks to an open file.

    `.npy` and HDF5 store the values unchanged. The other formats round and clip them to each page's `storage_dtype`.

    Args:
        file: The destination, open for binary reading and writing.
        path: The name that the file will have, whose suffix selects the format.
        stacks: The images, which `require_writable` has accepted.
        metrics: One record for each page. Only HDF5 stores them.
    """
    suffix = get_suffix(path)
    if suffix in TIFF_SUFFIXES:
        write_tiff(file, path, stacks)
    elif suffix in FITS_SUFFIXES or is_nifti(path):
        content = encode_nifti(stacks) if is_nifti(path) else encode_fits(stacks, compress_tiles=suffix.endswith(".fz"))
        file.write(gzip.compress(content, _GZIP_COMPRESSION_LEVEL, mtime=0) if suffix.endswith(".gz") else content)
    elif suffix in MRC_SUFFIXES:
        write_mrc(file, stacks[0], compress=suffix.endswith(".gz"))
    elif suffix == ".npy":
        write_npy(file, stacks)
    elif suffix in HDF5_SUFFIXES:
        write_hdf5(file, stacks, metrics)
    elif suffix == ".png":
        file.write(encode_png(stacks[0].read_page(0)))
    else:
        file.write(encode_jpeg(stacks[0].read_page(0)))


def write_pages(path: Path, pages: Sequence[Page], dtypes: Sequence[np.dtype[Any]]) -> None:
    """Write pages to a file atomically.

    Args:
        path: The output file, whose suffix selects the format.
        pages: The images.
        dtypes: The type to which each page is rounded and clipped, except in `.npy` and HDF5 files.

    Raises:
        OSError: The file cannot be written. An existing file is then unchanged.
    """
    stacks = [Stack.from_pages([replace(page, dtype=dtype)]) for page, dtype in zip(pages, dtypes, strict=True)]
    with open_atomic(path) as file:
        write_stacks(file, path, stacks)
