"""Transfer the regions of interest (ROIs) of ImageJ and OME to a finer grid."""

import re
import struct
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np

from ..runtime import require_extra
from ._grid import CORNER_BASED_EDGE, ZERO_BASED_EDGE, GridRefinement

if TYPE_CHECKING:
    from roifile import ImagejRoi

_IMAGEJ_REGION_KEYS = ("ROI", "Overlays")
_IMAGEJ_AREA_FIELDS = ("left", "top", "right", "bottom", "xd", "yd", "widthd", "heightd")
_IMAGEJ_SIZE_FIELDS = ("stroke_width", "float_stroke_width", "text_size")
# ImageJ places the vertices of these types at pixel centers, and those of areas at pixel corners.
_IMAGEJ_CENTERED_TYPES = ("LINE", "POLYLINE", "FREELINE", "ANGLE", "POINT")
_FIRST_SUBPIXEL_VERSION = 222
# The number of coordinates after each operation of a `java.awt.geom.PathIterator`: move, line, two curves and close.
_PATH_COORDINATE_COUNTS = (2, 2, 4, 6, 0)
# The attributes of OME shapes that are positions or lengths in pixels; A02 and A12 are the shift of a `Transform`.
_OME_LENGTH_ATTRIBUTES = ("X", "Y", "X1", "Y1", "X2", "Y2", "Width", "Height", "RadiusX", "RadiusY", "A02", "A12")
_NUMBER_PATTERN = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"


def _warn_of_omitted_bitmaps() -> None:
    """Report that the output lacks the regions that are images themselves."""
    warnings.warn("the regions of interest that are bitmaps are omitted, because they have input pixels.", stacklevel=1)


def _refine_imagej_region(region: "ImagejRoi", refinement: GridRefinement) -> None:
    """Scale one region in place."""
    from roifile import ROI_OPTIONS

    factor = refinement.factor
    edge = ZERO_BASED_EDGE if region.roitype.name in _IMAGEJ_CENTERED_TYPES else CORNER_BASED_EDGE
    if region.integer_coordinates is not None:
        vertices = region.subpixel_coordinates
        if vertices is None:
            vertices = region.integer_coordinates + np.array([region.left, region.top], np.float32)
        region.subpixel_coordinates = (factor * vertices + refinement.map_coordinate(0, edge)).astype(np.float32)
        region.options |= ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        region.version = max(region.version, _FIRST_SUBPIXEL_VERSION)
        # roifile derives them from the subpixel coordinates.
        region.integer_coordinates = None
    for name in (*_IMAGEJ_AREA_FIELDS, *_IMAGEJ_SIZE_FIELDS):
        # For a point, `stroke_width` is the size of its marker.
        if region.roitype.name != "POINT" or name in _IMAGEJ_AREA_FIELDS:
            setattr(region, name, factor * getattr(region, name))
    for name in ("x1", "y1", "x2", "y2"):
        setattr(region, name, refinement.map_coordinate(getattr(region, name), edge))
    if region.roitype.name == "RECT":
        region.rounded_rect_arc_size *= factor
    elif region.subtype.name == "ROTATED_RECT":
        # This type stores its width as a float, in the bytes of three other fields.
        fields = (region.arrow_style_or_aspect_ratio, region.arrow_head_size, region.rounded_rect_arc_size)
        (width,) = struct.unpack(">f", struct.pack(">BBh", *fields))
        fields = struct.unpack(">BBh", struct.pack(">f", factor * width))
        region.arrow_style_or_aspect_ratio, region.arrow_head_size, region.rounded_rect_arc_size = fields
    if (path := region.multi_coordinates) is not None:
        path = region.multi_coordinates = path.copy()
        position = 0
        while position < len(path):
            coordinate_count = _PATH_COORDINATE_COUNTS[int(path[position])]
            path[position + 1 : position + 1 + coordinate_count] *= factor
            position += 1 + coordinate_count


def refine_imagej_regions(entries: Mapping[str, Any], refinement: GridRefinement) -> dict[str, Any]:
    """Return a copy of the metadata of an ImageJ file, with its selection and overlays on a finer grid."""
    refined = {key: value for key, value in entries.items() if key not in _IMAGEJ_REGION_KEYS}
    for key in entries.keys() - refined.keys():
        try:
            with require_extra("formats", "Rescaling them"):
                from roifile import ImagejRoi

            regions = list(
                map(ImagejRoi.frombytes, [entries[key]] if isinstance(entries[key], bytes) else entries[key])
            )
        except (ImportError, ValueError) as error:
            warnings.warn(f"the regions of interest are omitted. {error}", stacklevel=1)
            continue
        shapes = [region for region in regions if region.subtype.name != "IMAGE"]
        if len(shapes) < len(regions):
            _warn_of_omitted_bitmaps()
        for region in shapes:
            _refine_imagej_region(region, refinement)
        if shapes:
            refined[key] = shapes[0].tobytes() if key == "ROI" else [region.tobytes() for region in shapes]
    return refined


def refine_ome_regions(root: ElementTree.Element, refinement: GridRefinement) -> None:
    """Move the shapes of an OME description to a finer grid, in place. Their origin is the corner of the image."""

    def scale_number(match: re.Match[str]) -> str:
        return repr(refinement.map_coordinate(float(match[0]), CORNER_BASED_EDGE))

    for region in root.findall("{*}ROI"):
        if region.find(".//{*}Mask") is not None:
            _warn_of_omitted_bitmaps()
            root.remove(region)
            for image in root.findall("{*}Image"):
                for reference in image.findall("{*}ROIRef"):
                    if reference.get("ID") == region.get("ID"):
                        image.remove(reference)
        for element in region.iter():
            for name in element.attrib.keys() & {*_OME_LENGTH_ATTRIBUTES, "Points"}:
                element.set(name, re.sub(_NUMBER_PATTERN, scale_number, element.attrib[name]))
