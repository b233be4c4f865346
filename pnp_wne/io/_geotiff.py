"""The TIFF tags that place an image on the Earth (OGC GeoTIFF 1.1), and GDAL's additions to them."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tifffile

from ._grid import CORNER_BASED_EDGE, ZERO_BASED_EDGE, GridRefinement

GDAL_NODATA_TAG = 42113

_PIXEL_SCALE_TAG = 33550
_TIEPOINT_TAG = 33922
_TRANSFORMATION_TAG = 34264
_KEY_DIRECTORY_TAG = 34735
_DOUBLE_PARAMETERS_TAG = 34736
_ASCII_PARAMETERS_TAG = 34737
_GDAL_METADATA_TAG = 42112
_RPC_TAG = 50844
# The type of each tag, as a format character of `struct`.
_TAG_TYPES = {
    _PIXEL_SCALE_TAG: "d",
    _TIEPOINT_TAG: "d",
    _TRANSFORMATION_TAG: "d",
    _KEY_DIRECTORY_TAG: "H",
    _DOUBLE_PARAMETERS_TAG: "d",
    _ASCII_PARAMETERS_TAG: "s",
    _GDAL_METADATA_TAG: "s",
    _RPC_TAG: "d",
}
# The entry of the key directory that sets GTRasterTypeGeoKey to RasterPixelIsPoint.
_PIXEL_IS_POINT_ENTRY = [1025, 0, 1, 2]
# The line and sample entries among the rational polynomial coefficients (RPC).
_RPC_OFFSETS = slice(2, 4)
_RPC_SCALES = slice(7, 9)
_STATISTICS_PATTERN = r'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>'


@dataclass(frozen=True)
class Georeference:
    """The values of a page's geographic tags, by tag code."""

    tags: dict[int, Any]

    @classmethod
    def from_page(cls, tiff_page: tifffile.TiffPage) -> Self | None:
        """Read the tags, except for GDAL's statistics of the input's values. Return None if there are none."""
        tags = {code: tiff_page.tags.valueof(code) for code in _TAG_TYPES if code in tiff_page.tags}
        if _GDAL_METADATA_TAG in tags:
            tags[_GDAL_METADATA_TAG] = re.sub(_STATISTICS_PATTERN, "", tags[_GDAL_METADATA_TAG])
        if _ASCII_PARAMETERS_TAG in tags:
            # The key directory holds offsets into this text, and tifffile strips its whitespace.
            tag = tiff_page.tags[_ASCII_PARAMETERS_TAG]
            tiff_page.parent.filehandle.seek(tag.valueoffset)
            tags[_ASCII_PARAMETERS_TAG] = tiff_page.parent.filehandle.read(tag.count)
        return cls(tags) if tags else None

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the tags that give the same ground positions on a finer grid."""
        key_entries = np.reshape(self.tags.get(_KEY_DIRECTORY_TAG, ()), -1).tolist()
        is_point = any(
            key_entries[start : start + 4] == _PIXEL_IS_POINT_ENTRY for start in range(4, len(key_entries), 4)
        )
        offset = refinement.map_coordinate(0, ZERO_BASED_EDGE if is_point else CORNER_BASED_EDGE)
        # This maps homogeneous raster coordinates (column, row, height, 1) from the old grid to the new one.
        old_to_new = np.diag([refinement.factor, refinement.factor, 1.0, 1.0])
        old_to_new[:2, 3] = offset

        tags = dict(self.tags)
        if _PIXEL_SCALE_TAG in tags:
            tags[_PIXEL_SCALE_TAG] = np.array(tags[_PIXEL_SCALE_TAG], float)
            tags[_PIXEL_SCALE_TAG][:2] /= refinement.factor
        if _TIEPOINT_TAG in tags:
            tiepoints = np.array(tags[_TIEPOINT_TAG], float).reshape(-1, 6)
            tiepoints[:, :2] = refinement.factor * tiepoints[:, :2] + offset
            tags[_TIEPOINT_TAG] = tiepoints
        if _TRANSFORMATION_TAG in tags:
            tags[_TRANSFORMATION_TAG] = np.reshape(tags[_TRANSFORMATION_TAG], (4, 4)) @ np.linalg.inv(old_to_new)
        if _RPC_TAG in tags:
            coefficients = np.array(tags[_RPC_TAG], float)
            coefficients[_RPC_OFFSETS] = [
                refinement.map_coordinate(value, ZERO_BASED_EDGE) for value in coefficients[_RPC_OFFSETS]
            ]
            coefficients[_RPC_SCALES] *= refinement.factor
            tags[_RPC_TAG] = coefficients
        return type(self)(tags)

    def to_extra_tags(self) -> list[tuple[int, str, int, object, bool]]:
        """Return the tags in the form of tifffile's `extratags`."""
        extra_tags: list[tuple[int, str, int, object, bool]] = []
        for code, value in self.tags.items():
            if _TAG_TYPES[code] == "s":
                extra_tags.append((code, "s", 0, value.encode() if isinstance(value, str) else value, True))
            else:
                numbers = np.ravel(value).tolist()
                extra_tags.append((code, _TAG_TYPES[code], len(numbers), numbers, True))
        return extra_tags
