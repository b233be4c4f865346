"""Read TIFF and BigTIFF files: as series where the file names its axes, and otherwise page by page."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ..operators import require_size
from ._color_filter import read_tiff_pattern
from ._geotiff import GDAL_NODATA_TAG, Georeference
from ._page import TEXT_TAG_CODES, Page, PageMetadata, Resolution, is_lookup_table
from ._stack import Stack
from ._tiff_exif import read_exif_directories
from ._tiff_metadata import TiffHeader, read_channel_names, read_spacing, read_time_step, read_wavelengths

# TIFF and BigTIFF, in both byte orders.
_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SINGLE_CHANNEL_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.CFA)


def is_tiff(path: Path) -> bool:
    """Return whether `path` is a TIFF file. This tests the content, because microscopes use many suffixes."""
    with path.open("rb") as file:
        return file.read(4) in _MAGIC_NUMBERS


def _read_page_metadata(tiff_page: tifffile.TiffPage) -> PageMetadata:
    """Collect the text tags, resolution and color interpretation of one page."""
    exif = read_exif_directories(tiff_page)
    for code in TEXT_TAG_CODES:
        if isinstance(text := tiff_page.tags.valueof(code), str):
            exif[code] = text
    # Any other flag means that the description holds structured metadata, and not a caption.
    if tiff_page.description and not tiff_page.flags - {"uniform"}:
        exif[ExifTags.Base.ImageDescription] = tiff_page.description
    resolution = None
    if "XResolution" in tiff_page.tags:
        x_resolution, y_resolution = tiff_page.get_resolution()
        resolution = Resolution(x=x_resolution, y=y_resolution, unit=int(tiff_page.resolutionunit))
    # The JPEG decoder converts YCbCr to RGB.
    is_jpeg = tiff_page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
    is_rgb = tiff_page.photometric == PHOTOMETRIC.RGB or (tiff_page.photometric == PHOTOMETRIC.YCBCR and is_jpeg)
    xmp = tiff_page.tags.valueof("XMP", b"")
    return PageMetadata(
        icc_profile=tiff_page.iccprofile,
        exif=exif,
        resolution=resolution,
        is_rgb=is_rgb,
        xmp=xmp.encode() if isinstance(xmp, str) else bytes(xmp),
        georeference=Georeference.from_page(tiff_page),
    )


def _apply_palette(indices: NDArray[Any], colormap: NDArray[Any], bit_depth: int) -> NDArray[Any]:
    """Look up `indices` in a 16-bit (3, N) `colormap`. The result has one channel if all its pixels are gray."""
    colors: NDArray[Any] = colormap.T.take(indices, axis=0)
    if bit_depth <= 8:
        colors = (colors >> 8).astype(np.uint8)
    return colors[..., 0] if (colors == colors[..., :1]).all() else colors


def _convert_to_intensities(values: NDArray[Any], photometric: int, bit_depth: int) -> NDArray[Any]:
    """Make zero black, and expand 2-bit and 4-bit samples to 8 bits."""
    # Only unsigned types have a range to invert. For others, MINISWHITE only specifies the display.
    if photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
        values = ~values if values.dtype == bool else 2**bit_depth - 1 - values
    if bit_depth in (2, 4):
        values = values * np.uint8(255 // (2**bit_depth - 1))
    return values


def _unpremultiply_alpha(values: NDArray[Any]) -> NDArray[Any]:
    """Divide the colors of an (H, W, C) image by its alpha, which is the last channel."""
    is_unsigned = values.dtype.kind == "u"
    max_alpha = np.iinfo(values.dtype).max if is_unsigned else 1
    alpha = values[..., -1:]
    colors = values[..., :-1] * (max_alpha / np.where(alpha > 0, alpha, max_alpha))
    if is_unsigned:
        colors = colors.round().clip(0, max_alpha)
    return np.concatenate([colors.astype(values.dtype), alpha], axis=-1)


def _decode_page(tiff_page: tifffile.TiffPage, values: NDArray[Any]) -> Page:
    """Interpret stored `values` according to the tags of `tiff_page`."""
    metadata = _read_page_metadata(tiff_page)
    photometric = tiff_page.photometric
    if photometric == PHOTOMETRIC.PALETTE:
        colormap = tiff_page.colormap
        if colormap is None:
            raise ValueError("the photometric interpretation is PALETTE, but the page has no color map.")
        if tiff_page.parent.is_imagej or is_lookup_table(colormap.T):
            metadata = replace(metadata, lookup_table=colormap)
        else:
            values = _apply_palette(values, colormap, tiff_page.bitspersample)
    elif photometric == PHOTOMETRIC.MINISWHITE and tiff_page.parent.is_imagej:
        # This is how ImageJ stores an inverting lookup table, which does not change the measured values.
        metadata = replace(metadata, is_inverted=True)
    elif metadata.is_rgb or photometric in _SINGLE_CHANNEL_PHOTOMETRICS:
        values = _convert_to_intensities(values, photometric, tiff_page.bitspersample)
    else:
        name = PHOTOMETRIC(photometric).name
        raise ValueError(f"the photometric interpretation {name} is not supported: save it as grayscale or RGB.")
    if tiff_page.axes == "SYX":
        values = np.moveaxis(values, 0, -1)
    extra_samples = tiff_page.extrasamples
    has_alpha = len(extra_samples) == 1 and extra_samples[0] != EXTRASAMPLE.UNSPECIFIED
    if has_alpha and extra_samples[0] == EXTRASAMPLE.ASSOCALPHA:
        values = _unpremultiply_alpha(values)
    # GeoTIFF's coordinates refer to the stored rows and columns.
    orientation = 1 if metadata.georeference else tiff_page.tags.valueof("Orientation", 1)
    page = Page.from_stored(values, has_alpha=has_alpha, orientation=orientation, metadata=metadata)
    nodata = tiff_page.tags.valueof(GDAL_NODATA_TAG)
    is_palette_expanded = photometric == PHOTOMETRIC.PALETTE and metadata.lookup_table is None
    if not nodata or is_palette_expanded:
        return page
    return page.mark_nodata(float(str(nodata).replace(",", ".")))


def _is_interleaved_composite(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Return whether the samples of each pixel are separate channels to ImageJ, whose RGB type has only 8 bits."""
    if series.kind != "imagej" or "S" not in series.axes or "C" in series.axes:
        return False
    return series.dtype != np.uint8 or (file.imagej_metadata or {}).get("mode") == "composite"


def _split_channels(stack: Stack, channel_count: int) -> Stack:
    """Turn the samples of each page of `stack` into an axis C."""
    read_interleaved_page = functools.lru_cache(maxsize=1)(stack.read_page)

    def read_page(page_index: int) -> Page:
        interleaved_index, channel_index = divmod(page_index, channel_count)
        page = read_interleaved_page(interleaved_index)
        metadata = replace(page.metadata, is_rgb=False, icc_profile=None)
        return replace(page, pixels=page.pixels_with_alpha[..., channel_index], alpha=None, metadata=metadata)

    return Stack(axes=f"{stack.axes}C", shape=(*stack.shape, channel_count), read_page=read_page)


def _open_series(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Stack:
    """Build the stack of one series, with its axes and calibration."""
    keyframe = series.keyframe
    require_size(keyframe.imagelength, keyframe.imagewidth)

    def read_page(page_index: int) -> Page:
        if series.is_truncated:
            # ImageJ indexes only the first page of a file above 4 GB. The other pages follow its data contiguously.
            assert series.dataoffset is not None
            offset = series.dataoffset + page_index * keyframe.nbytes
            values = file.filehandle.read_array(file.byteorder + series.dtype.char, keyframe.size, offset)
        elif series[page_index] is None:
            raise ValueError("it is missing. If the image consists of several files, keep them in one directory.")
        else:
            values = series.asarray(key=page_index)
        return _decode_page(keyframe, values.reshape(keyframe.shape))

    if series.axes.endswith(keyframe.axes):
        stack_ndim = len(series.axes) - len(keyframe.axes)
        stack = Stack(axes=series.axes[:stack_ndim], shape=series.shape[:stack_ndim], read_page=read_page)
    else:
        require_size(*series.shape)
        stack = Stack.from_array(series.asarray(), series.axes)
    if _is_interleaved_composite(file, series):
        stack = _split_channels(stack, keyframe.samplesperpixel)
    return replace(
        stack,
        time_step=read_time_step(file, series),
        spacing=read_spacing(file, series),
        wavelengths=read_wavelengths(file, series),
        channel_names=read_channel_names(file, series),
        header=TiffHeader.from_series(file, series),
        mosaic=read_tiff_pattern(keyframe),
    )


def _has_named_axes(series: tifffile.TiffPageSeries) -> bool:
    """Return whether the axes of `series` come from the file's metadata, and not from tifffile's guess."""
    if series.kind in ("generic", "uniform") or "Y" not in series.axes or "X" not in series.axes:
        return False
    return series.kind != "shaped" or len(series.axes) > 2


def _group_consecutive_pages(file: tifffile.TiffFile) -> Iterator[Stack]:
    """Yield a stack for each run of pages with the same layout, without reduced-resolution pages."""

    def get_layout(index: int) -> tuple[object, ...] | None:
        tiff_page = file.pages[index].aspage()
        require_size(tiff_page.imagelength, tiff_page.imagewidth)
        if tiff_page.is_reduced:
            return None
        return tiff_page.shape, tiff_page.dtype, tiff_page.photometric, tiff_page.tags.valueof("Orientation")

    def build_stack(indices: list[int]) -> Stack:
        def read_page(page_index: int) -> Page:
            tiff_page = file.pages[indices[page_index]].aspage()
            return _decode_page(tiff_page, tiff_page.asarray())

        mosaic = read_tiff_pattern(file.pages[indices[0]].aspage())
        return replace(Stack.from_reader(len(indices), read_page), mosaic=mosaic)

    for layout, indices in itertools.groupby(range(len(file.pages)), get_layout):
        if layout is not None:
            yield build_stack(list(indices))


def _list_complete_series(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the full-resolution series, or raise a `ValueError` for a truncation, which tifffile only logs."""
    # The offset that follows the last page is zero in a complete file.
    file.filehandle.seek(file.pages.next_page_offset or 0)
    is_page_list_intact = len(file.pages) > 0 and not any(file.filehandle.read(file.tiff.offsetsize))
    all_series = []
    if is_page_list_intact or file.is_scanimage:
        all_series = [series for series in file.series if not series.keyframe.is_reduced]
    declared_page_count = 0 if file.is_ome else (file.imagej_metadata or {}).get("images", 0)
    if not all_series or declared_page_count > sum(series.size // series.keyframe.size for series in all_series):
        raise ValueError("the list of pages is truncated. If the file is complete, save it again as BigTIFF.")
    return all_series


def read_tiff_stacks(file: tifffile.TiffFile) -> list[Stack]:
    """Return the stacks of `file`, which can be read while it is open.

    Raises:
        ValueError: The file is truncated, or a page exceeds the pixel limit.
    """
    all_series = _list_complete_series(file)
    if not all(map(_has_named_axes, all_series)):
        stacks = list(_group_consecutive_pages(file))
        # There are none if a camera stores a preview as the only page, and the image in a SubIFD of it.
        if stacks:
            return stacks
    return [_open_series(file, series) for series in all_series]


def list_ome_files(path: Path) -> list[Path]:
    """Return the files of the multi-file OME image that `path` belongs to, in page order; empty for any other TIFF."""
    with tifffile.TiffFile(path) as file:
        if not file.is_ome or not any(series.is_multifile for series in file.series):
            return []
        pages = (page for series in file.series for page in series if page is not None)
        return list(dict.fromkeys(Path(page.parent.filehandle.path) for page in pages))
