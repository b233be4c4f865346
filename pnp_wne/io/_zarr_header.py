"""The metadata of a Zarr array, and of an OME-Zarr image (https://ngff.openmicroscopy.org, versions 0.4 and 0.5)."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ._grid import GridRefinement
from ._tiff_metadata import refine_ome_description

type Attributes = dict[str, Any]

ZARR_FORMATS = {"0.4": 2, "0.5": 3}
"""The version of Zarr that each writable version of OME-Zarr uses."""

OME_XML_PATH = "OME/METADATA.ome.xml"

# Version 0.5 moves these keys into one attribute, "ome", with a single version.
_OME_KEYS = ("multiscales", "omero", "plate", "well", "labels", "image-label", "bioformats2raw.layout", "series")
_VERSIONED_KEYS = ("multiscales", "plate", "well", "image-label")


def flatten_attributes(attributes: Mapping[str, Any]) -> Attributes:
    """Convert the attributes of a group to the layout of version 0.4, whichever version they have."""
    flattened = copy.deepcopy(dict(attributes))
    ome_attributes = flattened.pop("ome", {})
    return flattened | {key: value for key, value in ome_attributes.items() if key != "version"}


def nest_attributes(attributes: Attributes, version: str) -> Attributes:
    """Convert the result of `flatten_attributes` to the layout of `version`."""
    nested = copy.deepcopy(attributes)
    for key in nested.keys() & {*_VERSIONED_KEYS, "omero"}:
        for entry in nested[key] if key == "multiscales" else [nested[key]]:
            if version != "0.4":
                entry.pop("version", None)
            elif key in _VERSIONED_KEYS or "version" in entry:
                entry["version"] = version
    if version != "0.4" and (ome_attributes := {key: nested.pop(key) for key in _OME_KEYS if key in nested}):
        nested["ome"] = {"version": version, **ome_attributes}
    return nested


def read_transform(transformations: Sequence[Attributes], kind: str, ndim: int) -> tuple[float, ...]:
    """Return the "scale" or the "translation" in a list of coordinate transformations, or else the identity."""
    identity = [1.0 if kind == "scale" else 0.0] * ndim
    return tuple(map(float, next((entry[kind] for entry in transformations if kind in entry), identity)))


class PyramidLevel(NamedTuple):
    """A reduced resolution of an image.

    Attributes:
        factors: Its pixel size divided by that of the previous level, along each axis.
        shape: Its shape.
    """

    factors: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class OmeImage:
    """The coordinates of an OME-Zarr image, and its location in a store. Each sequence has one entry for each axis.

    Attributes:
        axes: The name, type and unit of each axis.
        scale: The pixel size at full resolution.
        translation: The position of the first pixel's center.
        levels: The pyramid of the input, or None to choose one.
        path: The path of its group within the store.
        group_attributes: The flattened attributes of that group and of those that describe the store, by path.
        labels_path: The directory of its label images, if it has any.
        ome_xml: The content of `OME_XML_PATH`, if the store has one.
    """

    axes: Sequence[Attributes]
    scale: tuple[float, ...]
    translation: tuple[float, ...]
    levels: tuple[PyramidLevel, ...] | None = None
    path: str = ""
    group_attributes: Mapping[str, Attributes] = field(default_factory=dict)
    labels_path: Path | None = None
    ome_xml: str = ""


@dataclass(frozen=True, kw_only=True)
class ZarrHeader:
    """The layout of a Zarr input.

    Attributes:
        zarr_format: The version of Zarr, 2 or 3.
        letters: The axis letters of the array, as it was read.
        chunks: The shape of a chunk.
        shards: The shape of a shard, if chunks share files.
        array_options: The `attributes` and `dimension_names` of a plain array.
        image: The metadata of an OME-Zarr image, or None for a plain array.
    """

    zarr_format: int
    letters: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    array_options: Attributes = field(default_factory=dict)
    image: OmeImage | None = None

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the header in which every point of the scene has the same coordinates on a finer grid."""
        if (image := self.image) is not None:
            scale = list(image.scale)
            translation = list(image.translation)
            for axis in map(self.letters.index, "YX"):
                translation[axis] = refinement.map_origin(translation[axis], scale[axis])
                scale[axis] = refinement.map_quantity(scale[axis], -1)
            ome_xml = image.ome_xml and refine_ome_description(image.ome_xml, refinement)
            image = replace(image, scale=tuple(scale), translation=tuple(translation), levels=None, ome_xml=ome_xml)
        return replace(self, image=image)
