"""The level of the noise that is independent between the views of a sinogram."""

import math

import torch
from torch import Tensor

from ..core import apply_ramp, divide_or_zero
from ._filters import apply_mean_filter, compute_unit_differences, estimate_robust_sigma

# Relative to the peak of the sinogram: the error of the projector, which no estimate should be below.
_MIN_RELATIVE_SIGMA = 1e-4
_MAX_SAMPLE_COUNT = 2**17
# Rays below this fraction of the peak miss the object, and are exactly zero in many simulations.
_MIN_OBJECT_LEVEL = 0.05
_LEVEL_BIN_COUNT = 6
# The logarithm of the ratio of the noise at the peak to that at zero. Texture alone causes the smallest ratios.
_SIGNIFICANT_LOG_RATIO_RANGE = (0.3, 0.6)
_MAX_LOG_RATIO = 4
# Second differences between views exceed sixth differences by these factors once the object dominates them.
_VIEW_CORRELATION_RANGE = (1.25, 1.1)
_MIN_VIEW_COUNT_FOR_CORRELATION = 48
_MAX_CORRELATION_FACTOR = 4


def _compute_differences(sinograms: Tensor) -> Tensor:
    """Remove smooth projections and stripes, and preserve the variance of white noise."""
    return compute_unit_differences(compute_unit_differences(sinograms, 5, -1), 2, -2)


def _crop_like(values: Tensor, differences: Tensor) -> Tensor:
    """Select the entries of `values` on which `differences` are centered."""
    view_count, detector_count = differences.shape[-2:]
    first_view = (values.shape[-2] - view_count) // 2
    first_column = (values.shape[-1] - detector_count) // 2
    return values[..., first_view : first_view + view_count, first_column : first_column + detector_count]


def _fit_noise_growth(differences: Tensor, levels: Tensor) -> Tensor:
    """Fit `b` in `sigma = a exp(b level)`, the law of photon noise after the logarithm, for one sinogram."""
    is_used = (levels > _MIN_OBJECT_LEVEL) & differences.isfinite()
    stride = 1 + int(is_used.sum()) // _MAX_SAMPLE_COUNT
    levels, order = levels[is_used][::stride].sort()
    bin_length = len(levels) // _LEVEL_BIN_COUNT
    if bin_length == 0:
        return levels.new_zeros(())
    used_count = bin_length * _LEVEL_BIN_COUNT
    sigmas = estimate_robust_sigma(differences[is_used][::stride][order[:used_count]].view(-1, bin_length), 1)
    bin_levels = levels[:used_count].view(-1, bin_length).mean(1)
    bin_levels = bin_levels - bin_levels.mean()
    growth = divide_or_zero(bin_levels @ sigmas[:, 0].clamp_min(_MIN_RELATIVE_SIGMA).log(), bin_levels @ bin_levels)
    return (growth * apply_ramp(growth, *_SIGNIFICANT_LOG_RATIO_RANGE)).clamp(0, _MAX_LOG_RATIO)


def _estimate_low_frequency_factor(sinograms: Tensor, sigma: Tensor) -> Tensor:
    """Measure by how much the noise at low detector frequencies exceeds `sigma`, as after a scintillator's blur.

    At those frequencies the object changes slowly from view to view, so a spectrum that is flat along the views is
    noise. The factor is 1 where it is not flat.
    """
    view_count, detector_count = sinograms.shape[-2:]
    if view_count < _MIN_VIEW_COUNT_FOR_CORRELATION:
        return sigma.new_ones(len(sigma), 1, 1)
    radius = max(1, math.ceil(detector_count / view_count / 2))
    # Two passes form a triangular filter, which reduces white noise by this factor.
    width = 2 * radius + 1
    filter_norm = math.sqrt((2 * width**2 + 1) / (3 * width**3))
    smoothed = apply_mean_filter(apply_mean_filter(sinograms, radius), radius) / filter_norm
    levels = []
    for order in (2, 6):
        differences = compute_unit_differences(smoothed, order, -2)
        levels.append(estimate_robust_sigma(differences / _crop_like(sigma, differences), 1))
    weight = apply_ramp(divide_or_zero(*levels), *_VIEW_CORRELATION_RANGE)
    return (1 + weight * (levels[1].clamp(1, _MAX_CORRELATION_FACTOR) - 1))[..., None]


def estimate_sinogram_sigma(sinograms: Tensor, smoothed: Tensor, profile: Tensor | None) -> Tensor:
    """Estimate the standard deviation of the white noise that affects a reconstruction as the true noise does.

    Args:
        sinograms: Line integrals (B, views, detector) with a peak of 1, in the order of their angles, and with NaN at
            missing entries.
        smoothed: A finite, less noisy version of them.
        profile: The standard deviation of each entry up to a factor, if the counts are known. Otherwise it is fitted.

    Returns:
        Positive values with the shape of `sinograms`.
    """
    differences = _compute_differences(sinograms)
    levels = _crop_like(smoothed, differences)
    if profile is None:
        growth = torch.stack([_fit_noise_growth(*pair) for pair in zip(differences, levels, strict=True)])
        profile = (growth[:, None, None] * smoothed.clamp(0, 1)).exp()
    normalized = differences / _crop_like(profile, differences)
    object_scale = estimate_robust_sigma(normalized.masked_fill(levels.abs() < _MIN_OBJECT_LEVEL, torch.nan), 1)
    scale = torch.where(object_scale > 0, object_scale, estimate_robust_sigma(normalized, 1))
    sigma = (scale[..., None] * profile).clamp_min(_MIN_RELATIVE_SIGMA)
    return sigma * _estimate_low_frequency_factor(sinograms, sigma)
