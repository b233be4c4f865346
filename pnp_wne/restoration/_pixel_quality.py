"""Use the uncertainty and the bad pixels that a file stores with its image."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io import Stack
from ._results import FileWarning

# Some programs store masks that are nonzero for valid pixels, or flags that are informational.
_MAX_FLAGGED_FRACTION = 0.5


def read_bad_pixels(stack: Stack, page_indices: NDArray[np.intp]) -> NDArray[np.bool_] | None:
    """Return the pixels that the file flags, shape (pages, H, W), or None if it has no plausible mask."""
    if stack.read_bad_pixels is None:
        return None
    is_bad = np.stack([stack.read_bad_pixels(int(page_index)) for page_index in page_indices])
    if is_bad.mean() > _MAX_FLAGGED_FRACTION:
        message = f"the file's mask is ignored, because it flags more than {_MAX_FLAGGED_FRACTION:.0%} of the pixels."
        warnings.warn(message, FileWarning, stacklevel=1)
        return None
    return is_bad


def read_sigma(stack: Stack, page_indices: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[np.bool_]] | None:
    """Read the file's noise standard deviation.

    Returns:
        A positive, finite map of shape (pages, H, W), and the pixels that carry no information because their
        uncertainty is not finite. None if the file has no map, or a placeholder such as the zeros of a raw exposure.
    """
    if stack.read_sigma is None:
        return None
    sigma = np.stack([stack.read_sigma(int(page_index)).astype(np.float32) for page_index in page_indices])
    is_finite = np.isfinite(sigma)
    valid_values = sigma[is_finite & (sigma > 0)]
    if not valid_values.size:
        return None
    # A square root of the counts is zero where none were detected, but those pixels are not exact.
    sigma[sigma == 0] = valid_values.min()
    sigma[~is_finite] = np.median(valid_values)
    return sigma, ~is_finite
