"""Keep the EXIF and XMP properties that describe the pixel grid consistent with the pixels."""

import re
from collections.abc import MutableMapping, Sequence
from decimal import Decimal
from typing import Any

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

_TAGS = ExifTags.Base
# The horizontal and vertical properties that are proportional to the number of pixels along their axis.
_MAIN_TAG_PAIRS = ((_TAGS.ImageWidth, _TAGS.ImageLength), (_TAGS.XResolution, _TAGS.YResolution))
_EXIF_TAG_PAIRS = (
    (_TAGS.ExifImageWidth, _TAGS.ExifImageHeight),
    (_TAGS.FocalPlaneXResolution, _TAGS.FocalPlaneYResolution),
)
_XMP_PROPERTY_PAIRS = (
    (b"tiff:ImageWidth", b"tiff:ImageLength"),
    (b"tiff:XResolution", b"tiff:YResolution"),
    (b"exif:PixelXDimension", b"exif:PixelYDimension"),
    (b"exif:FocalPlaneXResolution", b"exif:FocalPlaneYResolution"),
)
_XMP_COUNTERPARTS = dict(_XMP_PROPERTY_PAIRS) | {vertical: horizontal for horizontal, vertical in _XMP_PROPERTY_PAIRS}
_XMP_NAME_PATTERN = b"|".join(_XMP_COUNTERPARTS)
# A property is an attribute or an element. This matches up to its integer value, or the numerator of its fraction.
_XMP_VALUE_PATTERN = rb"""((?:%b)(?:\s*=\s*["']|>)\s*)(\d+(?:\.\d+)?)"""


def transform_exif(exif: Image.Exif, *, factor: int = 1, transpose: bool = False) -> Image.Exif:
    """Return a copy of `exif` whose sizes and resolutions are multiplied by `factor`, and optionally transposed."""
    result = Image.Exif()
    if not len(exif):
        return result
    result.load(exif.tobytes())
    directories: list[tuple[MutableMapping[int, Any], Sequence[tuple[int, int]]]] = [(result, _MAIN_TAG_PAIRS)]
    if ExifTags.IFD.Exif in result:
        directories.append((result.get_ifd(ExifTags.IFD.Exif), _EXIF_TAG_PAIRS))
    for directory, tag_pairs in directories:
        for pair in tag_pairs:
            values = [directory.pop(tag, None) for tag in pair]
            for tag, value in zip(reversed(pair) if transpose else pair, values, strict=True):
                if isinstance(value, int):
                    directory[tag] = value * factor
                elif isinstance(value, IFDRational):
                    directory[tag] = IFDRational(float(value) * factor) if value.denominator else value
    return result


def transform_xmp(xmp: bytes, *, factor: int = 1, transpose: bool = False) -> bytes:
    """Return `xmp` with its sizes and resolutions multiplied by `factor`, and optionally transposed."""
    if transpose:
        xmp = re.sub(_XMP_NAME_PATTERN, lambda match: _XMP_COUNTERPARTS[match[0]], xmp)

    def scale_value(match: re.Match[bytes]) -> bytes:
        return match[1] + str(Decimal(match[2].decode()) * factor).encode()

    return re.sub(_XMP_VALUE_PATTERN % _XMP_NAME_PATTERN, scale_value, xmp)


def reset_xmp_orientation(xmp: bytes) -> bytes:
    """Mark the image as upright, so that a viewer does not apply its orientation a second time."""
    return re.sub(_XMP_VALUE_PATTERN % b"tiff:Orientation", rb"\g<1>1", xmp)
