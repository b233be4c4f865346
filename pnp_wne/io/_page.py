"""One 2-D image, with the alpha channel and metadata that are carried from the input to the output."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ._geotiff import Georeference
from ._grid import GridRefinement
from ._photo_metadata import reset_xmp_orientation, transform_exif, transform_xmp

# Make, model, date, artist and copyright, which have the same tag codes in EXIF and TIFF.
TEXT_TAG_CODES = (271, 272, 306, 315, 33432)

# The values of the EXIF orientation tag that call for each operation, in the order of application.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_VERTICALLY_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)
_HORIZONTALLY_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)


def is_lookup_table(palette: NDArray[Any]) -> bool:
    """Return whether an (N, 3) palette displays intensities: 256 colors, not all gray, that increase monotonically."""
    if len(palette) != 256:
        return False
    increments = np.diff(palette.astype(int), axis=0)
    is_increasing = (increments >= 0).all() and increments.any(1).mean() > 0.5
    return bool(is_increasing and np.ptp(palette, axis=1).any())


class Resolution(NamedTuple):
    """Pixels per unit of length along each axis, and TIFF's code for that unit (2 is inch, 3 is centimeter)."""

    x: float
    y: float
    unit: int


@dataclass(frozen=True)
class PageMetadata:
    """The metadata that a file stores for one page.

    Attributes:
        icc_profile: The ICC color profile.
        exif: The EXIF tags.
        resolution: The pixel density.
        lookup_table: The 16-bit colors in which intensities are displayed, shape (3, 256).
        pillow_info: Pillow's `Image.info`, which holds the gamma, primaries and text chunks of a PNG.
        is_rgb: Whether the first three channels are RGB, however many channels there are.
        xmp: The XMP packet.
        georeference: The GeoTIFF tags.
        nodata: The stored value that marks an undefined pixel, if the file declares one. Such pixels are NaN in a page.
        is_inverted: Whether ImageJ displays the lowest value as white.
    """

    icc_profile: bytes | None = None
    exif: Image.Exif = field(default_factory=Image.Exif)
    resolution: Resolution | None = None
    lookup_table: NDArray[Any] | None = None
    pillow_info: dict[Any, Any] = field(default_factory=dict)
    is_rgb: bool = False
    xmp: bytes = b""
    georeference: Georeference | None = None
    nodata: float | None = None
    is_inverted: bool = False

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the metadata of the same scene on a finer grid."""
        resolution = self.resolution
        if resolution is not None:
            resolution = resolution._replace(x=resolution.x * refinement.factor, y=resolution.y * refinement.factor)
        return replace(
            self,
            resolution=resolution,
            exif=transform_exif(self.exif, factor=refinement.factor),
            xmp=transform_xmp(self.xmp, factor=refinement.factor),
            georeference=self.georeference and self.georeference.refine_grid(refinement),
        )

    def transpose_axes(self) -> Self:
        """Return the metadata of the image with its rows and columns exchanged."""
        resolution = self.resolution
        if resolution is not None:
            resolution = resolution._replace(x=resolution.y, y=resolution.x)
        return replace(
            self,
            resolution=resolution,
            exif=transform_exif(self.exif, transpose=True),
            xmp=transform_xmp(self.xmp, transpose=True),
        )


@dataclass(frozen=True)
class Page:
    """A 2-D image in display orientation.

    Attributes:
        pixels: The values without alpha, shape (H, W) or (H, W, C). Colors are not premultiplied by alpha.
        alpha: The opacity, shape (H, W), if the image has an alpha channel.
        metadata: What is copied to an output file.
        dtype: The type in which to store the page, if it differs from the type of `pixels`.
    """

    pixels: NDArray[Any]
    alpha: NDArray[Any] | None = None
    metadata: PageMetadata = field(default_factory=PageMetadata)
    dtype: np.dtype[Any] | None = None

    @classmethod
    def from_stored(cls, values: NDArray[Any], *, has_alpha: bool, orientation: int, metadata: PageMetadata) -> Self:
        """Build a page from the values in a file.

        The orientation is applied so that the pixels match a mask that was painted over them in an image viewer.

        Args:
            values: The decoded values, shape (H, W) or (H, W, C). Booleans become 0 and 255.
            has_alpha: Whether the last channel is alpha.
            orientation: The EXIF orientation, from 1 to 8.
            metadata: The metadata before the orientation is applied.

        Returns:
            The page, without a channel axis if it has a single channel.
        """
        metadata = replace(metadata, xmp=reset_xmp_orientation(metadata.xmp))
        if orientation in _TRANSPOSED_ORIENTATIONS:
            values = values.swapaxes(0, 1)
            metadata = metadata.transpose_axes()
        if orientation in _VERTICALLY_FLIPPED_ORIENTATIONS:
            values = values[::-1]
        if orientation in _HORIZONTALLY_FLIPPED_ORIENTATIONS:
            values = values[:, ::-1]
        if values.dtype == bool:
            values = values * np.uint8(255)
        pixels = values[..., :-1] if has_alpha else values
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        return cls(pixels=pixels, alpha=values[..., -1] if has_alpha else None, metadata=metadata)

    @property
    def pixels_with_alpha(self) -> NDArray[Any]:
        """The pixels, with alpha as a last channel if there is one."""
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        """The real type, in native byte order, in which an image format stores this page."""
        dtype = self.dtype or self.pixels.dtype
        return dtype.newbyteorder("=") if dtype.kind in "iuf" else np.dtype(np.float32)

    @property
    def stored_nodata(self) -> float | None:
        """The value that marks undefined pixels in `storage_dtype`: the declared one, or else the type's minimum."""
        nodata = self.metadata.nodata
        dtype = self.storage_dtype
        if nodata is None:
            return None
        if dtype.kind == "f":
            return nodata if abs(nodata) <= float(np.finfo(dtype).max) else np.nan
        limits = np.iinfo(dtype)
        return int(nodata) if float(nodata).is_integer() and limits.min <= nodata <= limits.max else limits.min

    def mark_nodata(self, nodata: float) -> Self:
        """Return this page in floating point, with NaN for the value `nodata`. Its `storage_dtype` is unchanged."""
        pixels = self.pixels.astype(np.result_type(self.pixels, np.float32))
        with np.errstate(over="ignore"):
            pixels[pixels == nodata] = np.nan
        return replace(self, pixels=pixels, metadata=replace(self.metadata, nodata=nodata), dtype=self.storage_dtype)

    def clear_nodata(self) -> Self:
        """Return this page without a declared marker for undefined pixels."""
        return replace(self, metadata=replace(self.metadata, nodata=None))

    def to_stored(self) -> NDArray[Any]:
        """Return the pixels and alpha, rounded and clipped to `storage_dtype`. Complex values become magnitudes.

        If the page declares a marker for undefined pixels, NaN becomes that marker, and no defined color does.
        """
        values = self.pixels_with_alpha
        if np.iscomplexobj(values):
            values = np.abs(values)
        dtype = self.storage_dtype
        nodata = self.stored_nodata
        if dtype.kind in "iu":
            values = np.rint(values, dtype=np.result_type(values, dtype, np.float32))
            values.clip(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max), out=values)
            if nodata is not None:
                colors = values if self.alpha is None else values[..., :-1]
                colors[colors == nodata] += 1 if nodata < np.iinfo(dtype).max else -1
        if nodata is not None:
            values = np.where(np.isnan(values), np.array(nodata, np.result_type(values, dtype)), values)
        values = values.astype(dtype, order="C")
        return values[..., 0] if values.shape[2:] == (1,) else values
