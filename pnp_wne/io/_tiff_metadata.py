"""The ImageJ and OME metadata of a TIFF file: voxel sizes, wavelengths, and the description of an output."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np
import tifffile

from ._grid import CORNER_BASED_EDGE, GridRefinement
from ._regions_of_interest import refine_imagej_regions, refine_ome_regions
from ._units import to_micrometers, to_positive_tuple, to_seconds, to_spacing

_NANOMETERS_PER_MICROMETER = 1e3
# tifffile derives these keys from the data that it writes, so they must not be copied.
_DERIVED_KEYS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "shape", "axes", "truncated")
# The OME names of the NumPy types whose names differ.
_OME_PIXEL_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TiffHeader:
    """The metadata of a TIFF series.

    Attributes:
        kind: tifffile's name for the convention, such as "ome", "imagej" or "shaped"; "plain" for none.
        entries: The key-value metadata of an ImageJ or shaped series.
        ome_xml: The description of an OME file.
    """

    kind: str
    entries: dict[str, Any] = field(default_factory=dict)
    ome_xml: str = ""

    @classmethod
    def from_series(cls, file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Self:
        """Read the metadata of one `series` of `file`."""
        if series.kind == "ome":
            return cls(kind="ome", ome_xml=file.ome_metadata or "")
        entries: dict[str, Any] = {}
        if series.kind == "imagej":
            entries = file.imagej_metadata or {}
        elif series.kind == "shaped" and file.shaped_metadata:
            entries = file.shaped_metadata[file.series.index(series)]
        return cls(kind=series.kind, entries={key: value for key, value in entries.items() if key not in _DERIVED_KEYS})

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the metadata of the same scene on a finer grid."""
        if self.kind == "ome":
            return replace(self, ome_xml=refine_ome_description(self.ome_xml, refinement))
        if self.kind != "imagej":
            return self
        entries = refine_imagej_regions(self.entries, refinement)
        for key in entries.keys() & {"xorigin", "yorigin"}:
            entries[key] = refinement.map_coordinate(entries[key], CORNER_BASED_EDGE)
        return replace(self, entries=entries)


def _find_pixels_elements(root: ElementTree.Element) -> list[ElementTree.Element]:
    """Return the `Pixels` element of each image in an OME description."""
    return root.findall("{*}Image/{*}Pixels")


def _find_series_element(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> ElementTree.Element:
    """Return the OME `Pixels` element that describes `series`."""
    root = ElementTree.fromstring(file.ome_metadata or "")
    return _find_pixels_elements(root)[file.series.index(series)]


def _read_ome_length(element: ElementTree.Element, attribute: str, default_unit: str) -> float:
    """Return a length attribute in micrometers, or NaN if it is missing or its unit is unknown."""
    unit = element.get(f"{attribute}Unit", default_unit)
    return to_micrometers(float(element.get(attribute, "nan")), unit)


def _read_imagej_spacing(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[float]:
    """Return the (Z, Y, X) voxel size of an ImageJ series in micrometers, with NaN for unknown lengths."""
    entries = file.imagej_metadata or {}
    x_resolution, y_resolution = series.keyframe.get_resolution()
    # ImageJ omits a spacing of 1, and ignores the sign.
    default_spacing = 1.0 if "Z" in series.axes else np.nan
    lengths_by_unit_key = {
        "zunit": abs(entries.get("spacing", default_spacing)),
        "yunit": 1 / (y_resolution or np.nan),
        "unit": 1 / (x_resolution or np.nan),
    }
    spacing = []
    for unit_key, length in lengths_by_unit_key.items():
        unit = entries.get(unit_key, entries.get("unit"))
        spacing.append(to_micrometers(length, unit))
    return spacing


def read_spacing(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[float, ...] | None:
    """Return the voxel size of `series` in micrometers: (Z, Y, X), or (Y, X), or None, as far as it is specified."""
    spacing: list[float] = []
    if series.kind == "ome":
        element = _find_series_element(file, series)
        spacing = [_read_ome_length(element, f"PhysicalSize{axis}", "um") for axis in "ZYX"]
    elif series.kind == "imagej":
        spacing = _read_imagej_spacing(file, series)
    return to_spacing(spacing)


def read_time_step(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> float | None:
    """Return the interval between the frames of `series` in seconds, if it is specified."""
    time_step = np.nan
    if series.kind == "ome":
        element = _find_series_element(file, series)
        time_step = to_seconds(float(element.get("TimeIncrement", "nan")), element.get("TimeIncrementUnit", "s"))
    elif series.kind == "imagej":
        entries = file.imagej_metadata or {}
        time_step = to_seconds(entries.get("finterval", np.nan), entries.get("tunit", "s"))
    return time_step if time_step > 0 else None


def read_wavelengths(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[float, ...] | None:
    """Return the emission wavelength of each channel of `series` in nanometers, or None if any is unspecified."""
    if series.kind != "ome":
        return None
    channels = _find_series_element(file, series).findall("{*}Channel")
    return to_positive_tuple(
        [_NANOMETERS_PER_MICROMETER * _read_ome_length(channel, "EmissionWavelength", "nm") for channel in channels]
    )


def read_channel_names(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[str, ...] | None:
    """Return the name of each channel of `series`, or None if any is unspecified."""
    channels = _find_series_element(file, series).findall("{*}Channel") if series.kind == "ome" else []
    names = tuple(channel.get("Name", "") for channel in channels)
    return names if names and all(names) else None


def refine_ome_description(ome_xml: str, refinement: GridRefinement) -> str:
    """Adapt the sizes, pixel sizes and regions of interest in an OME description to a finer grid."""
    root = ElementTree.fromstring(ome_xml)
    for element in _find_pixels_elements(root):
        for axis in "XY":
            element.set(f"Size{axis}", str(refinement.factor * int(element.attrib[f"Size{axis}"])))
            if (pixel_size := element.get(f"PhysicalSize{axis}")) is not None:
                element.set(f"PhysicalSize{axis}", repr(refinement.map_quantity(float(pixel_size), -1)))
    refine_ome_regions(root, refinement)
    return ElementTree.tostring(root, "unicode")


def build_ome_description(ome_xml: str, page_counts: Sequence[int] | None, dtypes: Sequence[np.dtype[Any]]) -> bytes:
    """Adapt an OME description to an output that stores the same images consecutively in one file.

    Args:
        ome_xml: The description of the input, which may span several files.
        page_counts: The number of pages of each image, or None if the output is not a TIFF file.
        dtypes: The type in which each image is stored.

    Returns:
        The description, encoded as UTF-8.

    Raises:
        ValueError: The description lists another number of images than `dtypes`.
    """
    root = ElementTree.fromstring(ome_xml)
    root.attrib.pop("UUID", None)
    namespace = root.tag.removesuffix("OME")
    elements = _find_pixels_elements(root)
    if len(elements) != len(dtypes):
        raise ValueError(f"The OME description lists {len(elements)} images, but the file has {len(dtypes)}.")
    for image_index, (element, dtype) in enumerate(zip(elements, dtypes, strict=True)):
        if page_counts is not None:
            for stale_element in element.findall("{*}TiffData"):
                element.remove(stale_element)
            location = {"IFD": str(sum(page_counts[:image_index])), "PlaneCount": str(page_counts[image_index])}
            element.insert(len(element.findall("{*}Channel")), ElementTree.Element(f"{namespace}TiffData", location))
        for attribute in ("BigEndian", "SignificantBits", "Interleaved"):
            element.attrib.pop(attribute, None)
        element.set("Type", _OME_PIXEL_TYPES.get(dtype.name, dtype.name))
    # Readers recognize the format by the closing tag `OME`, which must have no namespace prefix.
    for element in root.iter():
        element.tag = element.tag.removeprefix(namespace)
    if namespace:
        root.set("xmlns", namespace[1:-1])
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
