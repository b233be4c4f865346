"""A first estimate of the errors of a sinogram: independent noise, stripes and outliers.

It uses the residuals of medians along the detector, which preserve edges, and removes only what the object cannot
explain. `ProjectionSolver` corrects it from the residual of each iterate.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ..core import apply_ramp, divide_or_zero
from ._filters import (
    NORMAL_MEDIAN_DEVIATION,
    apply_maximum_filter,
    apply_mean_filter,
    apply_median_filter,
    compute_unit_differences,
    estimate_robust_sigma,
    interpolate_gaps,
)
from ._geometry import ScanGeometry
from ._sinogram_noise import estimate_sinogram_sigma

# In detector columns; the widest zinger that is detected.
_OUTLIER_RADIUS = 4
# An outlier exceeds this multiple of the noise, plus this multiple of the sharpest detail in the adjacent views.
_OUTLIER_THRESHOLD = 6
_DETAIL_MARGIN = 3
# A fluctuating column varies by this multiple of its neighbors, and a stuck one by the inverse square of it.
_FAULTY_COLUMN_THRESHOLD = 3

# The widest stripe, as a fraction of the detector.
_STRIPE_RADIUS_FRACTION = 1 / 48
# A stripe is the median over this many groups of adjacent views, and exceeds this multiple of their scatter.
_VIEW_GROUP_COUNT = 15
_STRIPE_THRESHOLD_RANGE = (1.0, 2.0)
# It also exceeds this multiple of the ordinary gain errors.
_GAIN_THRESHOLD_RANGE = (2.0, 3.0)
# Faint, wide stripes need this many columns to be distinct from gain errors, which are at least this fraction of them.
_MIN_WIDE_STRIPE_RADIUS = 8
_WIDE_STRIPE_GAIN_RANGE = (0.15, 0.3)
_MIRROR_RATIO_RANGE = (0.5, 0.25)
# In fewer views, the detail of an object may stay in one column.
_MIN_VIEW_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class DetectorErrors:
    """The parameters of the model in this module's docstring, in the units of the sinograms.

    Attributes:
        sigma: Standard deviation of the independent noise, shape (B, views, detector).
        missing_mask: True at undefined entries, zingers and faulty columns, with the shape of `sigma`.
        stripes: The distinct offset of each column, shape (B, 1, detector). It may include circles in the object.
        wide_stripes: Further offsets, with that shape. They are so dense that a mirror image says nothing about them.
        gain_sigma: Standard deviation of the offset of an ordinary column, shape (B, 1, 1).
        cleaned: The sinograms without outliers and strong stripes, for estimates of the geometry.
    """

    sigma: Tensor
    missing_mask: Tensor
    stripes: Tensor
    wide_stripes: Tensor
    gain_sigma: Tensor
    cleaned: Tensor

    def select_sinograms(self, indices: Tensor) -> Self:
        """Return the errors of the sinograms with the given `indices`."""
        return replace(self, **{name: values[indices] for name, values in vars(self).items()})


def remove_circles(stripes: Tensor, center: float) -> Tensor:
    """Remove from column offsets (..., detector) what their mirror image about `center` shares.

    A circle around the axis also makes a stripe, but at equal distances on both sides of the center.
    """
    positions = 2 * center - torch.arange(stripes.shape[-1], device=stripes.device)
    is_inside = (positions > -1) & (positions < len(positions))
    shared = torch.zeros_like(stripes)
    for mirror in (positions.floor(), positions.ceil()):
        mirrored = stripes[..., mirror.long().clamp(0, len(positions) - 1)] * is_inside
        shared = shared.maximum(mirrored * stripes.sign())
    # Sampling gives the two sides different sizes, but a much smaller mirror image is a coincidence.
    return stripes * apply_ramp(divide_or_zero(shared, stripes.abs()), *_MIRROR_RATIO_RANGE)


def subtract_background(values: Tensor) -> Tensor:
    """Remove from `values` (..., detector) everything that is wider than a stripe, and all edges."""
    return values - apply_median_filter(values, max(_OUTLIER_RADIUS, round(_STRIPE_RADIUS_FRACTION * values.shape[-1])))


def _estimate_wide_stripes(means: Tensor, gain_sigma: Tensor) -> Tensor:
    """Find faint stripes of several columns in the mean view, which a median misses on a slope and a denoiser keeps.

    Only structure that is everywhere nearly as weak as the gain errors counts, so an accurate detector has none.
    """
    radius = round(_STRIPE_RADIUS_FRACTION * means.shape[-1])
    if radius < _MIN_WIDE_STRIPE_RADIUS:
        return torch.zeros_like(means)
    # Smoothing the remainder a second time keeps the curvature of the object out of it.
    residuals = apply_mean_filter(means, 1)
    for _ in range(2):
        residuals = residuals - apply_mean_filter(apply_mean_filter(residuals, radius), radius)
    amplitude = apply_mean_filter(residuals.square(), radius).sqrt()
    return residuals * apply_ramp(divide_or_zero(gain_sigma, amplitude), *_WIDE_STRIPE_GAIN_RANGE)


def _estimate_stripes(sinograms: Tensor) -> tuple[Tensor, Tensor]:
    """Return `DetectorErrors.stripes` and `DetectorErrors.gain_sigma`."""
    view_count = sinograms.shape[1]
    groups = functional.adaptive_avg_pool1d(sinograms.mT, min(view_count, _VIEW_GROUP_COUNT)).mT
    residuals = subtract_background(groups)
    stripes = residuals.median(1, keepdim=True).values
    scatter = (residuals - stripes).abs().median(1, keepdim=True).values / NORMAL_MEDIAN_DEVIATION
    weight = torch.where(scatter > 0, apply_ramp(divide_or_zero(stripes.abs(), scatter), *_STRIPE_THRESHOLD_RANGE), 1)

    # The noise and the object have the same roughness in the mean of all groups as in their alternating mean.
    roughness = compute_unit_differences(groups, 3, -1)
    signs = (-1) ** torch.arange(groups.shape[1], device=groups.device)[:, None]
    total_sigma = estimate_robust_sigma(roughness.mean(1), 1)
    other_sigma = estimate_robust_sigma((signs * (roughness - roughness.mean(1, keepdim=True))).mean(1), 1)
    gain_sigma = (total_sigma.square() - other_sigma.square()).relu().sqrt()[..., None]
    # The data step handles ordinary gain errors better than a median does.
    mean_offsets = math.sqrt(3) * apply_mean_filter(stripes, 1)
    significance = stripes.abs().maximum(mean_offsets.abs())
    weight = weight * torch.where(
        gain_sigma > 0, apply_ramp(divide_or_zero(significance, gain_sigma), *_GAIN_THRESHOLD_RANGE), 1
    )
    has_enough_views = view_count >= _MIN_VIEW_COUNT
    return has_enough_views * weight * stripes, has_enough_views * gain_sigma


def _detect_zingers(residuals: Tensor, sigma: Tensor, geometry: ScanGeometry) -> Tensor:
    """Flag excess counts that do not continue in the adjacent views, as the trace of a pore would."""
    if residuals.shape[1] < _MIN_VIEW_COUNT:
        return torch.zeros_like(residuals, dtype=torch.bool)
    view_step = float(geometry.view_angles.sort().values.diff().median())
    max_shift = min(math.ceil(view_step * geometry.detector_count / 2) + 1, geometry.detector_count)
    detail = apply_maximum_filter(-residuals, max_shift).relu()
    previous_detail = torch.cat([detail[:, 1:2], detail[:, :-1]], 1)
    next_detail = torch.cat([detail[:, 1:], detail[:, -2:-1]], 1)
    return -residuals > _OUTLIER_THRESHOLD * sigma + _DETAIL_MARGIN * previous_detail.minimum(next_detail)


def _detect_faulty_columns(sinograms: Tensor, sigma: Tensor) -> Tensor:
    """Flag columns that vary far more or far less between views than those on both sides, shape (B, 1, detector)."""
    levels = compute_unit_differences(sinograms, 2, 1).abs().median(1, keepdim=True).values / NORMAL_MEDIAN_DEVIATION
    noise_levels = sigma.median(1, keepdim=True).values
    # The neighbors on each side start at a distance of 2, so that a pair of faulty columns is detected too.
    columns = torch.arange(levels.shape[-1], device=levels.device)
    distances = torch.arange(2, _OUTLIER_RADIUS + 2, device=levels.device)
    neighbors = levels[..., (columns[:, None] + torch.cat([distances, -distances])).clamp(0, len(columns) - 1)]
    is_fluctuating = levels > _FAULTY_COLUMN_THRESHOLD * neighbors.amax(-1).maximum(noise_levels)
    side_levels = neighbors.unflatten(-1, (2, -1)).median(-1).values.amin(-1)
    is_stuck = _FAULTY_COLUMN_THRESHOLD**2 * levels < side_levels.minimum(noise_levels)
    is_faulty: Tensor = (is_fluctuating | is_stuck) & (sinograms.shape[1] >= _MIN_VIEW_COUNT)
    return is_faulty


def estimate_detector_errors(sinograms: Tensor, geometry: ScanGeometry, signal: Tensor | None) -> DetectorErrors:
    """Estimate the noise, the stripes and the outliers of each sinogram.

    Args:
        sinograms: Line integrals (B, views, detector), with NaN at missing entries.
        geometry: The scan. Its center is not used.
        signal: `LineIntegrals.signal`, if the counts are known.

    Returns:
        The estimates, which scale with `sinograms`.
    """
    order = geometry.view_angles.argsort(stable=True).to(sinograms.device)
    inverse_order = order.argsort()
    missing_mask = ~sinograms.isfinite()[:, order]
    filled = interpolate_gaps(sinograms.detach()[:, order], missing_mask)
    smoothed = apply_median_filter(filled, _OUTLIER_RADIUS)
    peak = smoothed.abs().amax((1, 2), keepdim=True)
    peak = torch.where(peak > 0, peak, filled.abs().amax((1, 2), keepdim=True))
    filled = divide_or_zero(filled, peak).float()
    smoothed = divide_or_zero(smoothed, peak).float()

    profile = None if signal is None else divide_or_zero(signal.amax(), signal[:, order]).clamp_min(1).sqrt().float()
    sigma = estimate_sinogram_sigma(filled.masked_fill(missing_mask, torch.nan), smoothed, profile)
    residuals = filled - smoothed
    missing_mask = missing_mask | _detect_zingers(residuals, sigma, geometry) | _detect_faulty_columns(filled, sigma)
    filled = interpolate_gaps(filled, missing_mask)
    stripes, gain_sigma = _estimate_stripes(filled)
    wide_stripes = _estimate_wide_stripes(filled.mean(1, keepdim=True) - stripes, gain_sigma)
    return DetectorErrors(
        sigma=peak * sigma[:, inverse_order],
        missing_mask=missing_mask[:, inverse_order],
        stripes=peak * stripes,
        wide_stripes=peak * wide_stripes,
        gain_sigma=peak * gain_sigma,
        cleaned=peak * (filled - stripes - wide_stripes)[:, inverse_order],
    )
