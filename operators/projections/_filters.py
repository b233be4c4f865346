"""Filters along the detector axis, which is the last axis of a sinogram."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..core import divide_or_zero

# The median absolute value of a standard normal variable.
NORMAL_MEDIAN_DEVIATION = 0.6745


def _extract_windows(values: Tensor, radius: int) -> Tensor:
    """Return a view (..., length, 2 radius + 1) of each entry's neighborhood, with the edge values repeated."""
    indices = torch.arange(-radius, values.shape[-1] + radius, device=values.device).clamp(0, values.shape[-1] - 1)
    return values.index_select(-1, indices).unfold(-1, 2 * radius + 1, 1)


def apply_median_filter(values: Tensor, radius: int) -> Tensor:
    """Compute the median of the `2 radius + 1` entries around each entry."""
    return _extract_windows(values, radius).median(-1).values


def apply_mean_filter(values: Tensor, radius: int) -> Tensor:
    """Compute the mean of the `2 radius + 1` entries around each entry."""
    return _extract_windows(values, radius).mean(-1)


def apply_maximum_filter(values: Tensor, radius: int) -> Tensor:
    """Compute the maximum of the `2 radius + 1` entries around each entry."""
    rows = values.reshape(-1, 1, values.shape[-1])
    return functional.max_pool1d(rows, 2 * radius + 1, 1, radius).view(values.shape)


def compute_unit_differences(values: Tensor, order: int, axis: int) -> Tensor:
    """Take finite differences that preserve the variance of white noise. The order is lowered for a short axis."""
    order = min(order, values.shape[axis] - 1)
    return values.diff(order, axis) / math.sqrt(math.comb(2 * order, order))


def estimate_robust_sigma(values: Tensor, first_axis: int) -> Tensor:
    """Estimate the scale of zero-mean normal values over all axes from `first_axis`, which become one of length 1.

    NaN entries are ignored, and the result is 0 if there is no other.
    """
    return values.flatten(first_axis).abs().nanmedian(-1, keepdim=True).values.nan_to_num() / NORMAL_MEDIAN_DEVIATION


def interpolate_gaps(values: Tensor, missing_mask: Tensor) -> Tensor:
    """Replace the entries in `missing_mask` by linear interpolation; a row with no valid entry becomes 0."""
    length = values.shape[-1]
    values = values.masked_fill(missing_mask, 0)
    positions = torch.arange(length, device=values.device).expand(values.shape)
    left = positions.masked_fill(missing_mask, -1).cummax(-1).values
    right = positions.masked_fill(missing_mask, length).flip(-1).cummin(-1).values.flip(-1)
    left = torch.where(left < 0, right, left).clamp_max(length - 1)
    right = torch.where(right == length, left, right)
    fraction = divide_or_zero((positions - left).to(values), (right - left).to(values))
    return values.gather(-1, left).lerp(values.gather(-1, right), fraction)
