"""Write stacks as TIFF, page by page, in the metadata convention of the input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags

from ._color_filter import build_pattern_tags
from ._geotiff import GDAL_NODATA_TAG
from ._page import TEXT_TAG_CODES, Page
from ._stack import UNNAMED_AXES, Stack, get_page_axes
from ._tiff_exif import append_exif_directories, build_placeholder_tags
from ._tiff_metadata import TiffHeader, build_ome_description

_OME_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
_IMAGEJ_DTYPES = ("uint8", "uint16", "int16", "float32")
# Half of classic TIFF's limit of 4 GB, which leaves room for alpha and metadata.
_MAX_CLASSIC_TIFF_BYTES = 2**31


def _get_header(stack: Stack) -> TiffHeader:
    """Return the TIFF metadata of `stack`, which is empty if it was not read from a TIFF series."""
    return stack.header if isinstance(stack.header, TiffHeader) else TiffHeader(kind="plain")


def _is_imagej_compatible(stack: Stack, first_page: Page) -> bool:
    """Return whether the ImageJ convention can represent the type, channels and axis order of `stack`."""
    dtype = first_page.storage_dtype
    has_supported_dtype = dtype.name in _IMAGEJ_DTYPES if first_page.pixels.ndim == 2 else dtype == np.uint8
    return has_supported_dtype and stack.axes == "".join(axis for axis in "TZC" if axis in stack.axes)


def _build_extra_tags(page: Page) -> list[tuple[int, str, int, object, bool]]:
    """Return the text, EXIF, XMP and geographic tags of `page`, in the form of tifffile's `extratags`."""
    metadata = page.metadata
    tags: list[tuple[int, str, int, object, bool]] = [
        (code, "s", 0, str(metadata.exif[code]).encode(), True) for code in TEXT_TAG_CODES if code in metadata.exif
    ]
    tags.extend(build_placeholder_tags(metadata.exif))
    if metadata.xmp:
        tags.append((ExifTags.Base.XMLPacket, "B", len(metadata.xmp), metadata.xmp, True))
    if metadata.georeference is not None:
        tags.extend(metadata.georeference.to_extra_tags())
    if page.stored_nodata is not None:
        tags.append((GDAL_NODATA_TAG, "s", 0, str(page.stored_nodata), False))
    return tags


def _build_page_arguments(page: Page) -> dict[str, Any]:
    """Return the arguments of `TiffWriter.write` that describe the channels, resolution and tags of `page`."""
    metadata = page.metadata
    channel_count = np.atleast_3d(page.pixels).shape[2]
    is_rgb = channel_count == 3 or (channel_count > 3 and metadata.is_rgb)
    extra_samples = ["unspecified"] * (channel_count - (3 if is_rgb else 1))
    if page.alpha is not None:
        extra_samples.append("unassalpha")
    arguments: dict[str, Any] = {
        "photometric": "rgb" if is_rgb else "minisblack",
        "extrasamples": extra_samples or None,
        "iccprofile": metadata.icc_profile,
        "extratags": _build_extra_tags(page),
    }
    if is_rgb or extra_samples:
        arguments["planarconfig"] = "contig"
    elif metadata.lookup_table is not None and page.storage_dtype == np.uint8:
        arguments["photometric"] = "palette"
        arguments["colormap"] = metadata.lookup_table
    if metadata.resolution is not None:
        arguments["resolution"] = (metadata.resolution.x, metadata.resolution.y)
        arguments["resolutionunit"] = metadata.resolution.unit
    return arguments


def _build_new_ome_metadata(stack: Stack, axes: str) -> dict[str, Any]:
    """Return the OME metadata of a stack that was not read from an OME file."""
    if len(stack.axes) == 1:
        # OME has no unnamed axis, and time is the one that implies no geometry.
        axes = axes.translate(str.maketrans(UNNAMED_AXES, "TT"))
    metadata: dict[str, Any] = {"axes": axes}
    for axis, length in zip("XYZ", reversed(stack.spacing or ()), strict=False):
        metadata[f"PhysicalSize{axis}"] = length
    if stack.time_step is not None:
        metadata["TimeIncrement"] = stack.time_step
    if stack.channel_names and len(stack.channel_names) == stack.get_length("C"):
        metadata["Channel"] = {"Name": list(stack.channel_names)}
    if stack.wavelengths and len(stack.wavelengths) == stack.get_length("C"):
        metadata.setdefault("Channel", {})["EmissionWavelength"] = list(stack.wavelengths)
    return metadata


def _needs_ome_description(stack: Stack) -> bool:
    """Return whether `stack` has a calibration from another format, which a TIFF file can hold only as OME."""
    is_calibrated = bool(stack.spacing or stack.time_step or stack.channel_names)
    has_ome_axes = len(stack.axes) == 1 or set(stack.axes) <= set("TZC")
    return is_calibrated and has_ome_axes and not (isinstance(stack.header, TiffHeader) or stack.storage_axes)


def _write_series(writer: tifffile.TiffWriter, stack: Stack, page_shape: tuple[int, ...], **arguments: Any) -> None:
    """Write one stack, streaming its pages unless its axes must be permuted."""
    if stack.storage_axes:
        values = stack.assemble_array([page.to_stored() for page in stack])
        writer.write(values, photometric="minisblack", metadata=arguments["metadata"])
    else:
        writer.write((page.to_stored() for page in stack), shape=(*stack.shape, *page_shape), **arguments)


def write_tiff(file: BinaryIO, path: Path, stacks: Sequence[Stack]) -> None:
    """Write each of `stacks` to `file` as a series. An `.ome` among the suffixes of `path` selects OME-TIFF."""
    first_pages = [stack.read_page(0) for stack in stacks]
    dtypes = [page.storage_dtype for page in first_pages]
    byte_count = sum(
        len(stack) * page.pixels.size * page.storage_dtype.itemsize
        for stack, page in zip(stacks, first_pages, strict=True)
    )
    header = _get_header(stacks[0])
    has_ome_suffix = ".ome" in [suffix.lower() for suffix in path.suffixes]
    has_ome_dtypes = all(dtype.name in _OME_DTYPES for dtype in dtypes)
    is_new_ome = header.kind != "ome" and (
        has_ome_suffix or (has_ome_dtypes and all(map(_needs_ome_description, stacks)))
    )
    is_imagej = header.kind == "imagej" and not is_new_ome and _is_imagej_compatible(stacks[0], first_pages[0])
    is_bigtiff = byte_count > _MAX_CLASSIC_TIFF_BYTES and not is_imagej
    with tifffile.TiffWriter(file, bigtiff=is_bigtiff, imagej=is_imagej, ome=is_new_ome) as writer:
        for stack, first_page in zip(stacks, first_pages, strict=True):
            arguments = _build_page_arguments(first_page)
            if stack.mosaic is not None:
                arguments["extratags"].extend(build_pattern_tags(stack.mosaic))
            # Other readers invert the values of such a page, and not only its display.
            if is_imagej and first_page.metadata.is_inverted and arguments["photometric"] == "minisblack":
                arguments["photometric"] = "miniswhite"
            page_shape = first_page.to_stored().shape
            axes = stack.storage_axes or stack.axes + get_page_axes(len(page_shape))
            metadata = None
            if header.kind == "ome":
                if stack is stacks[0]:
                    page_counts = list(map(len, stacks))
                    arguments["description"] = build_ome_description(header.ome_xml, page_counts, dtypes)
            elif is_new_ome:
                metadata = _build_new_ome_metadata(stack, axes)
            elif header.kind == "plain" and not stack.has_named_axes and len(stack.shape) < 2:
                caption = first_page.metadata.exif.get(ExifTags.Base.ImageDescription, "")
                arguments["description"] = str(caption).encode() or None
            else:
                metadata = dict(_get_header(stack).entries)
                if not is_imagej and header.kind != "shaped":
                    # The description is then JSON, which cannot hold ImageJ's arrays.
                    metadata = {key: value for key, value in metadata.items() if np.isscalar(value)}
                metadata["axes"] = axes
                lookup_table = first_page.metadata.lookup_table
                if is_imagej and lookup_table is not None and "colormap" not in arguments:
                    metadata.setdefault("LUTs", [(lookup_table >> 8).astype(np.uint8)])
            _write_series(writer, stack, page_shape, dtype=first_page.storage_dtype, metadata=metadata, **arguments)
    first_page_indices = np.cumsum([0, *map(len, stacks[:-1])]).tolist()
    append_exif_directories(
        file, {index: page.metadata.exif for index, page in zip(first_page_indices, first_pages, strict=True)}
    )
