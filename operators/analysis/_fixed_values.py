"""Entries that hold a fixed value and not a measurement: sentinels, blank regions, stuck lines and saturation.

On a GPU, each read of a tensor's value by the host stalls the queue. The detectors that branch on values work on one
plane, and each has a `screen_*` function that rules it out for a whole stack of planes without any read.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ._unexplained_pixels import subsample_planes

# The minimum or maximum is a sentinel if its gap to all other values exceeds this multiple of their range.
_SENTINEL_GAP_RATIO = 30
# A plane with at most this many distinct values is treated as synthetic graphics.
_MAX_GRAPHICS_VALUE_COUNT = 16
# A blank region is a union of constant squares of this size, in pixels.
BLANK_WINDOW_SIZE = 5
# The edge of a blank region is a step of at least this multiple of the adjacent gradient.
_MIN_STEP_TO_GRADIENT_RATIO = 3
# A line is noisy if a smaller fraction of it equals its median, or the value of the constant line beside it.
_MAX_NOISY_REPEAT_FRACTION = 0.4
# The maximum must occur this many times to be a saturation level.
_MIN_SATURATED_COUNT = 4


def compute_extrema(planes: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 1, 1) minima and maxima of (..., H, W) `planes` within `mask`; (inf, -inf) if it is empty."""
    minima = torch.where(mask, planes, torch.inf).amin((-2, -1), keepdim=True)
    maxima = torch.where(mask, planes, -torch.inf).amax((-2, -1), keepdim=True)
    return minima, maxima


def _count_per_plane(mask: Tensor) -> Tensor:
    """Return the (planes,) numbers of true entries in a (planes, H, W) `mask`."""
    return mask.sum((1, 2), dtype=torch.int32)


def _compute_inlier_interval(planes: Tensor, valid: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each plane's extrema strictly between `low` and `high`, and the gap that is allowed beyond them."""
    inner_low, inner_high = compute_extrema(planes, valid & (planes > low) & (planes < high))
    # With a sentinel among counts of 0 and 1, only one value lies between the extrema.
    width = torch.where(inner_high == inner_low, (inner_low - low).minimum(high - inner_high), inner_high - inner_low)
    return inner_low, inner_high, _SENTINEL_GAP_RATIO * width


def screen_sentinel_values(planes: Tensor, valid: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Select the planes for `detect_sentinel_values`. A sample usually suffices to show that there is no gap.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.
        low: Minimum of the valid pixels, shape (planes, 1, 1).
        high: Their maximum, shape (planes, 1, 1).

    Returns:
        A boolean for each plane, shape (planes,).
    """
    sample = subsample_planes(planes)
    inner_low, inner_high, max_gap = _compute_inlier_interval(sample, subsample_planes(valid), low, high)
    has_no_gap = (low >= inner_low - max_gap) & (high <= inner_high + max_gap)
    return ((low < high) & ~has_no_gap).flatten()


def detect_sentinel_values(plane: Tensor, valid: Tensor) -> Tensor:
    """Detect extreme values that stand for missing data, such as -3.4e38, or 65535 in a dim image.

    Args:
        plane: Data, shape (H, W).
        valid: Boolean mask of the pixels to consider, shape (H, W).

    Returns:
        A boolean mask, shape (H, W).
    """
    low, high = compute_extrema(plane, valid)
    inner_low, inner_high, max_gap = _compute_inlier_interval(plane, valid, low, high)
    if low >= inner_low - max_gap and high <= inner_high + max_gap:
        return torch.zeros_like(valid)
    if len(subsample_planes(plane)[subsample_planes(valid)].unique()) <= _MAX_GRAPHICS_VALUE_COUNT:
        # The few values of synthetic graphics can lie anywhere, so only a far larger gap counts.
        max_gap = max_gap * _SENTINEL_GAP_RATIO**2
    is_high = valid & (plane > inner_high + max_gap)
    # One bright pixel may be a star.
    is_high &= (is_high.sum() > 1) | (plane > inner_high + max_gap * _SENTINEL_GAP_RATIO**2)
    return (max_gap > 0) & (is_high | (valid & (plane < inner_low - max_gap)))


def _find_constant_region(has_value: Tensor, valid: Tensor) -> Tensor:
    """Return the (H, W) union of the square windows in which every valid pixel has the value."""
    fractions = functional.avg_pool2d(torch.stack([has_value, valid]).float(), BLANK_WINDOW_SIZE, 1)
    value_fraction, valid_fraction = fractions.chunk(2)
    is_constant_window = (value_fraction == valid_fraction) & (value_fraction > 0.1)
    padded = functional.pad(is_constant_window.float(), (BLANK_WINDOW_SIZE - 1,) * 4)
    return functional.max_pool2d(padded, BLANK_WINDOW_SIZE, 1)[0] > 0


def _has_step_edge(region: Tensor, value: float, surroundings: Tensor) -> bool:
    """Return whether the step out of a `region` of constant `value` far exceeds the gradient just outside it.

    `surroundings` is the (H, W) plane, with NaN at invalid pixels and at those equal to `value`.
    """
    steps = []
    gradients = []
    for quarter_turns in range(4):
        rows = surroundings.rot90(quarter_turns)
        is_inside = region.rot90(quarter_turns)
        is_edge = is_inside[:-2] & ~is_inside[1:-1]
        steps.append((rows[1:-1] - value)[is_edge])
        gradients.append((rows[2:] - rows[1:-1])[is_edge])
    median_step = torch.cat(steps).abs().nanmedian()
    median_gradient = torch.cat(gradients).abs().nanmedian()
    return bool(median_step > _MIN_STEP_TO_GRADIENT_RATIO * median_gradient > 0)


def screen_blank_regions(planes: Tensor, valid: Tensor, low: Tensor) -> Tensor:
    """Select the planes for `detect_blank_regions`: those with enough pixels at zero or at the minimum.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.
        low: Minimum of the valid pixels, shape (planes, 1, 1).

    Returns:
        A boolean for each plane, shape (planes,).
    """
    return _count_per_plane(valid & ((planes == 0) | (planes == low))) >= BLANK_WINDOW_SIZE**2


def detect_blank_regions(plane: Tensor, valid: Tensor) -> Tensor:
    """Detect regions that were filled with zero, or with the minimum, after acquisition.

    Such a region is constant, which noise would prevent, and ends in a step, which blur would prevent.

    Args:
        plane: Data, shape (H, W).
        valid: Boolean mask of the pixels to consider, shape (H, W).

    Returns:
        A boolean mask of all valid pixels that have the fill value of such a region, shape (H, W).
    """
    blank = torch.zeros_like(valid)
    minimum = torch.where(valid, plane, torch.inf).amin()
    for value in {0.0, float(minimum)}:
        has_value = (plane == value) & valid
        if has_value.sum() < BLANK_WINDOW_SIZE**2:
            continue
        region = _find_constant_region(has_value, valid)
        if _has_step_edge(region, value, torch.where(valid & ~has_value, plane, torch.nan)):
            blank |= has_value
    return blank


def _detect_stuck_rows(planes: Tensor, valid: Tensor) -> Tensor:
    """Return the (planes, H) mask of the constant rows of (planes, H, W) data that are next to a noisy row."""
    is_stuck = torch.where(valid, planes, torch.inf).amin(2) == torch.where(valid, planes, -torch.inf).amax(2)
    plane_indices, rows = is_stuck.nonzero(as_tuple=True)
    if len(rows) == 0:
        return is_stuck
    index = (plane_indices[:, None], (rows[:, None] + rows.new_tensor([-1, 0, 1])).clamp(0, planes.shape[1] - 1))
    lines = torch.where(valid[index], planes[index], torch.nan)
    counts = valid[index].sum(2)
    medians = lines.nanmedian(2, keepdim=True).values
    repeat_counts = ((lines == medians) | (lines == medians[:, 1:2])).sum(2)
    is_noisy = repeat_counts < _MAX_NOISY_REPEAT_FRACTION * counts
    # Sparse counts repeat one value, but do not lie entirely on one side of a working line.
    low, high = (bound[..., 0] for bound in compute_extrema(lines[:, :, None], valid[index][:, :, None]))
    is_separated = (low < high) & ((low > medians[:, 1:2]) | (high < medians[:, 1:2]))
    is_stuck[plane_indices, rows] = (is_noisy | is_separated[..., 0]).any(1) & (counts[:, 1] > BLANK_WINDOW_SIZE)
    return is_stuck


def detect_stuck_lines(planes: Tensor, valid: Tensor) -> Tensor:
    """Detect rows and columns that are constant, which the noise of an adjacent line would prevent.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.

    Returns:
        A boolean mask, shape (planes, H, W).
    """
    return valid & (_detect_stuck_rows(planes, valid)[:, :, None] | _detect_stuck_rows(planes.mT, valid.mT)[:, None])


def screen_saturation(planes: Tensor, valid: Tensor, high: Tensor) -> Tensor:
    """Select the planes for `detect_saturation`: those in which the maximum occurs several times.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.
        high: Maximum of the valid pixels, shape (planes, 1, 1).

    Returns:
        A boolean for each plane, shape (planes,).
    """
    return _count_per_plane(valid & (planes == high)) >= _MIN_SATURATED_COUNT


def detect_saturation(plane: Tensor, valid: Tensor) -> Tensor:
    """Detect clipping: the maximum is more than twice as frequent as all values in the top 1% of the range below it.

    Args:
        plane: Data, shape (H, W).
        valid: Boolean mask of the pixels to consider, shape (H, W).

    Returns:
        A boolean mask of the saturated pixels, shape (H, W).
    """
    low, high = compute_extrema(plane, valid)
    is_maximum = valid & (plane == high)
    maximum_count = is_maximum.sum()
    if maximum_count < _MIN_SATURATED_COUNT:
        return torch.zeros_like(valid)
    is_below_maximum = valid & ~is_maximum
    _, second_highest = compute_extrema(plane, is_below_maximum)
    # For coarsely quantized data, the interval is widened to include the second highest value.
    interval_start = second_highest.minimum(high - 0.01 * (high - low))
    interval_count = (is_below_maximum & (plane >= interval_start)).sum()
    return is_maximum & (maximum_count > 2 * interval_count) & (low < high)
