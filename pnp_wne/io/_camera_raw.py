"""Read the mosaic and the color calibration of a camera raw file with rawpy, which is an optional dependency."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from skimage import color

from ._color_filter import orient_pattern
from ._errors import wrap_decoding_errors
from ._grid import GridRefinement
from ._page import Page, PageMetadata
from ._stack import Stack

if TYPE_CHECKING:
    import rawpy

CAMERA_RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef"),
    *(".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw"),
)

# The EXIF orientation for each value of LibRaw's `flip`.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)


@dataclass(frozen=True, kw_only=True)
class ColorCalibration:
    """The conversion of a sensor's values to colors. It is the `header` of the stack of a camera raw file.

    Attributes:
        black_level: The value without light.
        white_level: The value at saturation.
        white_balance: The gains of red, green and blue, the smallest of which is 1.
        color_matrix: Maps white-balanced sensor colors to linear sRGB, shape (3, 3).
    """

    black_level: float
    white_level: float
    white_balance: NDArray[np.float64]
    color_matrix: NDArray[np.float64]

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return this calibration, which does not depend on the grid."""
        return self

    def to_linear_srgb(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Convert sensor colors of shape (..., 3) to linear sRGB from 0 to 1."""
        gains = (self.white_balance / (self.white_level - self.black_level)).astype(np.float32)
        # The colors saturate at different intensities. Clipping them all at the lowest keeps highlights white.
        balanced = ((pixels.astype(np.float32) - self.black_level) * gains).clip(max=1)
        linear: NDArray[np.float32] = (balanced @ self.color_matrix.T.astype(np.float32)).clip(0, 1)
        return linear


def _read_color_matrix(raw: "rawpy.RawPy") -> NDArray[np.float64]:
    """Return the matrix from sensor colors to linear sRGB that maps white to white; the identity if there is none."""
    embedded = np.array(raw.color_matrix[:, :3], float)
    sensor_from_xyz = np.array(raw.rgb_xyz_matrix[:3], float)
    if not sensor_from_xyz.any():
        return embedded if embedded.any() else np.eye(3)
    sensor_from_srgb = sensor_from_xyz @ color.rgb2xyz(np.eye(3)).T
    return np.asarray(np.linalg.inv(sensor_from_srgb / sensor_from_srgb.sum(1, keepdims=True)), float)


def _read_white_balance(raw: "rawpy.RawPy") -> NDArray[np.float64]:
    """Return the gains with which the picture was taken, or else those for daylight, or else ones."""
    for gains in (raw.camera_whitebalance, raw.daylight_whitebalance):
        if min(gains[:3]) > 0:
            return np.array(gains[:3]) / min(gains[:3])
    return np.ones(3)


def _read_stack(raw: "rawpy.RawPy") -> Stack:
    """Return the visible area of the sensor in display orientation, with one black level for all colors."""
    if raw.raw_pattern is None or raw.raw_image.ndim != 2:
        raise ValueError("it is already demosaiced: convert it to TIFF with a raw converter.")
    period = len(raw.raw_pattern)
    color_indices = raw.raw_colors_visible
    stored_pattern = "".join(raw.color_desc.decode()[index] for index in color_indices[:period, :period].flat)
    orientation = _ORIENTATIONS[raw.sizes.flip % len(_ORIENTATIONS)]
    black_levels = np.array(raw.black_level_per_channel, np.uint16)
    black_level = black_levels.max()
    increments = (black_level - black_levels)[color_indices]
    pixels = np.minimum(raw.raw_image_visible, np.iinfo(np.uint16).max - increments) + increments
    page = Page.from_stored(pixels, has_alpha=False, orientation=orientation, metadata=PageMetadata())
    calibration = ColorCalibration(
        black_level=float(black_level),
        white_level=float(raw.white_level),
        white_balance=_read_white_balance(raw),
        color_matrix=_read_color_matrix(raw),
    )
    pattern = orient_pattern(stored_pattern, pixels.shape, orientation)
    return Stack(axes="", shape=(), read_page=lambda _: page, header=calibration, mosaic=pattern)


def read_camera_raw(path: Path) -> Stack:
    """Read a camera raw file.

    Returns:
        One uint16 page. The stack has the sensor's pattern as its `mosaic`, and a `ColorCalibration` as its `header`.

    Raises:
        ValueError: rawpy is not installed, or the file cannot be decoded.
    """
    try:
        import rawpy
    except ImportError as error:
        raise ValueError(f"{path} is a camera raw file, which requires rawpy: pip install 'pnp-wne[raw]'.") from error
    with wrap_decoding_errors(path), path.open("rb") as file, rawpy.imread(file) as raw:
        return _read_stack(raw)
