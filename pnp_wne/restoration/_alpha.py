"""Restore images that have an alpha channel.

The color under a transparent pixel is arbitrary: editors leave black, white or the removed background there. It is
therefore treated as missing data, so that it affects neither the visible pixels nor the noise estimate.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

# A pixel's color also counts as hidden if a nearby pixel is this many times as opaque. Replacing that color changes
# the composite by at most 4 levels of 255, far less than it would leak into its neighbor.
_HIDDEN_OPACITY_RATIO = 64
# The height and width of that neighborhood, in pixels.
_NEIGHBORHOOD_SIZE = 7


def find_hidden_pixels(alpha: NDArray[Any]) -> NDArray[np.bool_]:
    """Return where an (H, W) `alpha` hides the color. If it is zero everywhere, it is taken to be unused."""
    opacity = alpha.astype(np.float32)
    if opacity.max() <= 0 or _HIDDEN_OPACITY_RATIO * opacity.min() > opacity.max():
        return np.zeros(alpha.shape, bool)
    return np.asarray(_HIDDEN_OPACITY_RATIO * opacity <= ndimage.maximum_filter(opacity, _NEIGHBORHOOD_SIZE))


def mark_missing(pixels: NDArray[Any], hidden_mask: NDArray[np.bool_] | None) -> NDArray[Any]:
    """Return `pixels` with NaN, which the solver treats as missing, in all channels where `hidden_mask` is true."""
    if hidden_mask is None:
        return pixels
    marked = pixels.astype(np.result_type(pixels, np.float32))
    marked[hidden_mask] = np.nan
    return marked


def _get_opaque_value(dtype: np.dtype[Any]) -> int:
    """Return the alpha of an opaque pixel: the maximum of an integer type, and otherwise 1."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def convert_alpha(alpha: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rescale `alpha` so that it has the same opacity when it is stored as `dtype`."""
    if _get_opaque_value(alpha.dtype) == _get_opaque_value(dtype):
        return alpha
    return np.asarray(alpha / _get_opaque_value(alpha.dtype) * _get_opaque_value(dtype))


def upscale_alpha(alpha: NDArray[Any], factor: int) -> NDArray[Any]:
    """Enlarge an (H, W) `alpha` by bicubic interpolation, within its range and in its type."""
    height, width = alpha.shape
    image = Image.fromarray(alpha.astype(np.float32)).resize(
        (factor * width, factor * height), Image.Resampling.BICUBIC
    )
    enlarged = np.asarray(image).clip(float(alpha.min()), float(alpha.max()))
    if alpha.dtype.kind != "f":
        enlarged = np.rint(enlarged)
    return np.asarray(enlarged, alpha.dtype)


def inpaint_alpha(alpha: NDArray[Any], observed_mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Give each missing pixel the alpha of the nearest observed one, so that an erased hole becomes visible again."""
    if not observed_mask.any():
        return alpha
    nearest_indices = ndimage.distance_transform_edt(~observed_mask, return_distances=False, return_indices=True)
    return np.asarray(alpha[tuple(nearest_indices)])
