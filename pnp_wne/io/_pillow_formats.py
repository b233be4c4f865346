"""Read the formats that Pillow recognizes, and write PNG and JPEG.

A file that Pillow would decode with a loss of bit depth or of frames is rejected.
"""

import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageSequence, PngImagePlugin

from ..operators import require_size
from ._page import Page, PageMetadata, Resolution, is_lookup_table

# These formats have 8 bits per channel. Of several others, Pillow returns only the upper 8 bits.
_EIGHT_BIT_FORMATS = ("JPEG", "MPO", "BMP", "GIF", "WEBP", "TGA")
_JPEG_QUALITY = 95
_PNG_COMPRESSION_LEVEL = 3
# The signature and the IHDR chunk.
_PNG_HEADER_BYTES = 33
# The length, type and checksum fields around the data of a chunk.
_PNG_CHUNK_OVERHEAD_BYTES = 12
# gAMA and cHRM store integer multiples of 1e-5.
_PNG_FIXED_POINT_SCALE = 1e5
# TIFF's codes for resolution units.
_INCH = 2
_CENTIMETER = 3
_UNITS_PER_INCH = {_INCH: 1, _CENTIMETER: 2.54}
_PNG_XMP_KEY = "XML:com.adobe.xmp"
# The capacity of one JPEG segment, after its namespace.
_MAX_JPEG_XMP_BYTES = 65504


def _decode_frames(image: ImageFile.ImageFile, path: Path) -> Iterator[NDArray[Any]]:
    """Yield each frame at its full bit depth, with shape (H, W) or (H, W, C) and alpha last."""
    # The later frames of a camera's multi-picture JPEG are previews and depth maps.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "PNG":
        if frame_count > 1:
            raise ValueError(f"it is an animated PNG of {frame_count} frames: save them as a TIFF stack.")
        yield imagecodecs.png_decode(path.read_bytes())
    elif image.format == "PPM" and image.tile[0].codec_name == "raw":
        # Pillow's other Netpbm decoders rescale the values.
        yield np.asarray(image, np.uint16 if image.mode == "I" else None)
    elif image.format in _EIGHT_BIT_FORMATS:
        for frame in itertools.islice(ImageSequence.Iterator(image), frame_count):
            mode = "L" if frame.mode in ("1", "L", "LA") else "RGB"
            yield np.asarray(frame.convert(f"{mode}A" if frame.has_transparency_data else mode))
    else:
        raise ValueError(f"this variant of {image.format} cannot be decoded without loss: save it as TIFF.")


def _read_lookup_table(image: Image.Image) -> NDArray[Any] | None:
    """Return the palette as a 16-bit (3, 256) array if it displays intensities, and otherwise None."""
    if image.mode != "P" or image.has_transparency_data or getattr(image, "n_frames", 1) > 1:
        return None
    palette = np.reshape(image.getpalette() or [], (-1, 3)).astype(np.uint16)
    return 257 * palette.T if is_lookup_table(palette) else None


def _read_metadata(image: Image.Image) -> PageMetadata:
    """Collect the metadata that all frames of `image` share."""
    # A CMYK profile does not describe the RGB values that the image is converted to.
    icc_profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
    lookup_table = _read_lookup_table(image)
    # This comes before the other uses of `info`, because it loads the PNG chunks that follow the pixel data.
    exif = image.getexif()
    resolution = None
    dpi = image.info.get("dpi")
    if dpi and all(density > 0 for density in dpi):
        resolution = Resolution(x=float(dpi[0]), y=float(dpi[1]), unit=_INCH)
    return PageMetadata(
        icc_profile=icc_profile,
        exif=exif,
        resolution=resolution,
        lookup_table=lookup_table,
        xmp=image.info.get("xmp", b""),
        pillow_info={key: value for key, value in image.info.items() if not str(key).startswith("Raw profile")},
    )


def read_pillow_pages(path: Path) -> Iterator[Page]:
    """Yield each frame of `path` as a page.

    Raises:
        ValueError: The image exceeds the pixel limit, or cannot be decoded without loss.
    """
    with Image.open(path) as image:
        require_size(image.height, image.width)
        metadata = _read_metadata(image)
        orientation = metadata.exif.pop(ExifTags.Base.Orientation, 1)
        frames = _decode_frames(image, path) if metadata.lookup_table is None else [np.asarray(image)]
        for values in frames:
            has_alpha = values.shape[2:] in ((2,), (4,))
            yield Page.from_stored(values, has_alpha=has_alpha, orientation=orientation, metadata=metadata)


def _build_save_arguments(metadata: PageMetadata) -> dict[str, Any]:
    """Return the arguments of `Image.save` that PNG and JPEG share."""
    arguments: dict[str, Any] = {
        "icc_profile": metadata.icc_profile,
        "exif": metadata.exif.tobytes() if len(metadata.exif) else b"",
    }
    resolution = metadata.resolution
    if resolution is not None and resolution.unit in _UNITS_PER_INCH:
        units_per_inch = _UNITS_PER_INCH[resolution.unit]
        arguments["dpi"] = [density * units_per_inch for density in (resolution.x, resolution.y)]
    return arguments


def _to_pillow_image(values: NDArray[Any], lookup_table: NDArray[Any] | None) -> Image.Image:
    """Convert 8-bit `values`. A single channel gets `lookup_table` as its palette."""
    image = Image.fromarray(values)
    if lookup_table is not None and image.mode == "L":
        image.putpalette((lookup_table.T >> 8).astype(np.uint8).tobytes())
    return image


def _build_png_chunks(metadata: PageMetadata) -> PngImagePlugin.PngInfo:
    """Return the color space and text chunks of a PNG file."""
    pillow_info = metadata.pillow_info
    chunks = PngImagePlugin.PngInfo()
    for key, chunk_type in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
        if key in pillow_info:
            fixed_point_values = np.rint(_PNG_FIXED_POINT_SCALE * np.atleast_1d(pillow_info[key]))
            chunks.add(chunk_type, fixed_point_values.astype(">u4").tobytes())
    if "srgb" in pillow_info:
        chunks.add(b"sRGB", bytes([pillow_info["srgb"]]))
    for key, text in pillow_info.items():
        if isinstance(text, str) and key != _PNG_XMP_KEY:
            chunks.add_text(key, text)
    if metadata.xmp:
        chunks.add_itxt(_PNG_XMP_KEY, metadata.xmp)
    return chunks


def _copy_png_metadata(source: bytes, destination: bytes) -> bytes:
    """Return the PNG file `destination`, with the chunks that precede the pixel data in `source` inserted."""
    end = _PNG_HEADER_BYTES
    while source[end + 4 : end + 8] != b"IDAT":
        end += _PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(source[end : end + 4])
    return destination[:_PNG_HEADER_BYTES] + source[_PNG_HEADER_BYTES:end] + destination[_PNG_HEADER_BYTES:]


def encode_png(page: Page) -> bytes:
    """Encode `page` as an 8-bit or 16-bit PNG file."""
    values = page.to_stored()
    is_16_bit = values.dtype.itemsize > 1
    if is_16_bit:
        # Pillow cannot write 16-bit color. It encodes the metadata around one pixel, and libpng encodes the image.
        image = Image.fromarray(values[:1, :1].astype(np.uint8))
    else:
        image = _to_pillow_image(values, page.metadata.lookup_table)
    buffer = io.BytesIO()
    image.save(
        buffer,
        "PNG",
        compress_level=_PNG_COMPRESSION_LEVEL,
        pnginfo=_build_png_chunks(page.metadata),
        **_build_save_arguments(page.metadata),
    )
    if is_16_bit:
        return _copy_png_metadata(source=buffer.getvalue(), destination=bytes(imagecodecs.png_encode(values)))
    return buffer.getvalue()


def encode_jpeg(page: Page) -> bytes:
    """Encode `page` as a JPEG file without chroma subsampling."""
    image = _to_pillow_image(page.to_stored(), page.metadata.lookup_table)
    if image.mode == "P":
        image = image.convert("RGB")
    xmp = page.metadata.xmp
    if len(xmp) > _MAX_JPEG_XMP_BYTES:
        warnings.warn(f"JPEG cannot hold the {len(xmp)} bytes of XMP metadata: write a .png or .tif.", stacklevel=1)
        xmp = b""
    buffer = io.BytesIO()
    arguments = _build_save_arguments(page.metadata)
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0, xmp=xmp, **arguments)
    return buffer.getvalue()
