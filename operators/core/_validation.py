"""Input validation, which runs before any iteration."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MAX_PIXEL_COUNT = 100_000_000


def require_size(*lengths: int) -> None:
    """Reject an image that is too large to solve.

    Args:
        *lengths: Length of each spatial axis.

    Raises:
        ValueError: If the image has more than `MAX_PIXEL_COUNT` pixels.
    """
    if math.prod(lengths) > MAX_PIXEL_COUNT:
        raise ValueError(
            f"An image of {' x '.join(map(str, lengths))} pixels exceeds the limit of {MAX_PIXEL_COUNT // 10**6} "
            "megapixels: split it into tiles."
        )


def validate_spacing(spacing: Sequence[float] | None, rank: int) -> tuple[float, ...] | None:
    """Validate the user's pixel pitch.

    Args:
        spacing: Pitch along each spatial axis, in any one unit, or None.
        rank: Number of spatial axes.

    Returns:
        `spacing` as a tuple of floats, or None if it is None.

    Raises:
        ValueError: If `spacing` does not consist of `rank` finite positive numbers.
    """
    if spacing is None:
        return None
    pitches = np.atleast_1d(np.asarray(spacing, float))
    if pitches.shape != (rank,) or not (np.isfinite(pitches) & (pitches > 0)).all():
        raise ValueError(f"spacing is {spacing!r}: pass {rank} positive numbers, for {', '.join('ZYX'[-rank:])}.")
    return tuple(pitches.tolist())


def require_images(y: Tensor) -> None:
    """Reject a measurement that is not a batch of images or volumes.

    Args:
        y: Measurement.

    Raises:
        ValueError: If `y` has fewer than four axes.
    """
    if y.ndim < 4:
        raise ValueError(
            f"y has shape {tuple(y.shape)}. A tensor must be (B, C, H, W); a NumPy array, (H, W) or (H, W, C)."
        )


def require_broadcastable(name: str, shape: tuple[int, ...], y_shape: tuple[int, ...], same_size: bool = True) -> None:
    """Reject an array that broadcasts against the data along any axis other than the batch and channel axes.

    Args:
        name: Name of the array in the error message.
        shape: Shape of the array.
        y_shape: Shape of the data, (B, C, *size).
        same_size: Whether the spatial sizes must be equal, as for a mask but not for a kernel.

    Raises:
        ValueError: If `shape` is not (B or 1, C or 1, *size).
    """
    is_broadcastable = all(length in (1, expected) for length, expected in zip(shape[:2], y_shape[:2], strict=True))
    has_wrong_size = same_size and tuple(shape[2:]) != tuple(y_shape[2:])
    if len(shape) != len(y_shape) or not is_broadcastable or has_wrong_size:
        size_requirement = "the same height and width, and " if same_size else ""
        raise ValueError(
            f"The {name} has shape {tuple(shape)} but the data has {tuple(y_shape)}, both as (B, C, H, W). "
            f"It must have {size_requirement}1 or the same number of images and of channels."
        )


def require_finite(name: str, values: Tensor) -> None:
    """Reject an array with non-finite entries.

    Args:
        name: Name of the array in the error message.
        values: The array.

    Raises:
        ValueError: If any entry is NaN or infinite.
    """
    if not values.isfinite().all():
        raise ValueError(f"The {name} holds NaN or infinite values: replace them.")


def require_signal(gain: Tensor, cause: str) -> None:
    """Reject a problem in which the operator measures nothing of some image.

    Args:
        gain: One value per image, or one for all, that is zero or False where nothing is measured.
        cause: Explanation for the error message, without a final period.

    Raises:
        ValueError: If any entry of `gain` is zero.
    """
    is_zero = (gain == 0).flatten()
    if is_zero.any():
        location = f" for image {is_zero.nonzero().flatten().tolist()} of the batch" if len(is_zero) > 1 else ""
        raise ValueError(f"Nothing is measured{location}: {cause}.")


def zero_unobserved(y: Tensor, observed: Tensor) -> Tensor:
    """Set the unobserved entries to zero by selection, so that their values, even NaN, have no effect.

    Args:
        y: Real measurement (B, ...).
        observed: Boolean mask that broadcasts against `y`.

    Returns:
        A finite copy of `y`.

    Raises:
        ValueError: If an observed entry is NaN or infinite.
    """
    y = torch.where(observed, y, 0)
    flattened = y.detach().flatten(1)
    is_invalid = ~(flattened.amax(1).isfinite() & flattened.amin(1).isfinite())
    if is_invalid.any():
        raise ValueError(
            f"y holds {int((~y.isfinite()).sum())} NaN or infinite values at observed entries, in image "
            f"{is_invalid.nonzero().flatten().tolist()} of the batch. Mask them as missing, or replace them."
        )
    return y
