"""Objects that extend beyond the detector or the requested image."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core import divide_or_zero
from ._detector_errors import DetectorErrors
from ._filters import apply_mean_filter
from ._geometry import ScanGeometry

# A ray meets the object if its local mean exceeds this fraction of the peak, plus this multiple of its own error.
_MIN_OBJECT_LEVEL = 0.01
_SIGNIFICANCE_THRESHOLD = 4
# That mean is taken over this fraction of the views on each side.
_VIEW_RADIUS_FRACTION = 1 / 16
# In pixels: the blur and misalignment of an object's boundary that need no larger domain.
_BOUNDARY_TOLERANCE = 2
# The radius of the solver's domain for a truncated scan, relative to that of the field of view.
_EXTENSION_RANGE = (1.15, 1.5)
# The outer fraction of the field of view, to which the exterior is fitted.
_EDGE_FRACTION = 0.15
_MAX_EXTERIOR_RADIUS = 4
_TREND_COUNT = 3
# The fraction of the detector from which each view is extrapolated.
_SLOPE_FRACTION = 1 / 32
_MIN_SLOPE_COLUMN_COUNT = 3


def _compute_excess(errors: DetectorErrors, geometry: ScanGeometry) -> Tensor:
    """Average along the views, and subtract what the errors explain. Positive values indicate the object."""
    radius = round(_VIEW_RADIUS_FRACTION * len(geometry.angles))
    order = geometry.view_angles.argsort().to(errors.cleaned.device)
    means = apply_mean_filter(errors.cleaned[:, order].mT, radius).mT
    noise = errors.sigma.mean(1, keepdim=True) / math.sqrt(2 * radius + 1)
    error = noise.hypot(errors.gain_sigma)
    return means.abs() - _MIN_OBJECT_LEVEL * means.abs().amax((1, 2), keepdim=True) - _SIGNIFICANCE_THRESHOLD * error


def detect_truncation(errors: DetectorErrors, geometry: ScanGeometry) -> bool:
    """Test whether the object extends beyond either end of the detector, in any of the sinograms.

    Near the boundary of a smooth object, the square of the projection is linear in the offset. It is extrapolated, so
    that an object which just fills the field of view is not truncated.
    """
    excess = _compute_excess(errors, geometry)
    inset = min(_BOUNDARY_TOLERANCE, geometry.detector_count - 1)
    edges = excess[..., [0, -1]]
    return bool((math.sqrt(2) * edges > excess[..., [inset, -1 - inset]].relu()).any())


def _estimate_domain_radius(errors: DetectorErrors, geometry: ScanGeometry) -> float:
    """Find how far the extrapolated views of a truncated object reach, within `_EXTENSION_RANGE`."""
    min_radius, max_radius = (factor * geometry.field_radius for factor in _EXTENSION_RANGE)
    excess = _compute_excess(errors, geometry).relu()
    # An extrapolation that is forced to end within twice the range shows where it would have ended by itself.
    completed, wide = extrapolate_sinograms(excess, replace(geometry, support_radius=2 * max_radius))
    is_reached = (completed > 0).flatten(0, 1).any(0).cpu()
    reach = float((torch.arange(wide.detector_count) - wide.center).abs()[is_reached].max()) * wide.detector_pitch
    return min(max(reach, min_radius), max_radius)


def fit_domain(errors: DetectorErrors, geometry: ScanGeometry) -> ScanGeometry:
    """Choose the image on which to solve.

    Args:
        errors: The analysis of the sinograms.
        geometry: The scan of the requested image.

    Returns:
        The scan of an image with a margin, if the object needs one, and with the smallest support that holds it.
    """
    radius = geometry.field_radius
    if detect_truncation(errors, geometry):
        radius = max(
            _estimate_domain_radius(errors, geometry),
            min(geometry.support_radius, math.sqrt(2) * geometry.image_half_width),
        )
    else:
        directions = geometry.view_angles.sort().values[:, None] + geometry.fan_angles
        is_outside = geometry.ray_offsets.abs() > geometry.compute_shadow_radius(directions) + _BOUNDARY_TOLERANCE
        view_radius = round(_VIEW_RADIUS_FRACTION * len(geometry.angles))
        is_always_outside = apply_mean_filter((~is_outside).float().mT, view_radius).mT == 0
        if not ((_compute_excess(errors, geometry) > 0).any(0).cpu() & is_always_outside).any():
            return replace(geometry, support_radius=min(geometry.support_radius, radius + 1))
    margin = max(0, math.ceil(radius - geometry.image_half_width))
    return replace(geometry.add_margin(margin), support_radius=radius)


def estimate_exterior_projection(errors: DetectorErrors, domain: ScanGeometry) -> Tensor:
    """Estimate the line integrals of the matter outside the solver's domain, which would otherwise brighten its rim.

    A uniform disk, `p^2 = 4 mu^2 (rho^2 - s^2)`, is fitted to the mean projection near the ends of the detector (Hsieh
    et al., Medical Physics 2004).

    Args:
        errors: The analysis of the sinograms.
        domain: The result of `fit_domain`.

    Returns:
        The projection of the part of that disk outside the domain, shape (B, 1, detector).
    """
    means = errors.cleaned.mean(1, keepdim=True)
    field_radius = domain.field_radius
    squared_offsets = (domain.ray_offsets / field_radius).square().to(means)
    is_edge = squared_offsets >= (1 - _EDGE_FRACTION) ** 2
    squared_domain_radius = (domain.support_radius / field_radius) ** 2
    if not domain.is_truncated:
        return torch.zeros_like(means)
    level = means[..., is_edge].mean(-1, keepdim=True).relu()
    squares = divide_or_zero(means[..., is_edge], level).square()
    mean_offset = squared_offsets[is_edge].mean()
    deviations = squared_offsets[is_edge] - mean_offset
    decay = -divide_or_zero((squares * deviations).sum(-1, keepdim=True), deviations.square().sum())
    decay = decay.clamp_min(1 / _MAX_EXTERIOR_RADIUS**2)
    squared_radius = (mean_offset + 1 / decay).clamp_min(squared_domain_radius)
    chords = (squared_radius - squared_offsets).sqrt() - (squared_domain_radius - squared_offsets).sqrt()
    return level * decay.sqrt() * chords * (squared_radius > squared_domain_radius)


def _extrapolate_end(sinograms: Tensor, count: int) -> Tensor:
    """Continue `sinograms` (..., detector) by `count` columns, as a boundary that lies within them."""
    width = max(_MIN_SLOPE_COLUMN_COUNT, round(_SLOPE_FRACTION * sinograms.shape[-1]))
    ends = sinograms[..., -width:]
    unit = ends.abs().amax(-1, keepdim=True)
    squares = divide_or_zero(ends, unit).square()
    positions = torch.arange(1 - ends.shape[-1], 1).to(squares)
    deviations = positions - positions.mean()
    slope = (squares * deviations).sum(-1, keepdim=True) / deviations.square().sum()
    edge = (squares.mean(-1, keepdim=True) - slope * positions.mean()).relu()
    slope = slope.minimum(-edge / (count + 1))
    return (
        ends.mean(-1, keepdim=True).sign() * unit * (edge + slope * torch.arange(1, count + 1).to(edge)).relu().sqrt()
    )


def extrapolate_sinograms(sinograms: Tensor, domain: ScanGeometry) -> tuple[Tensor, ScanGeometry]:
    """Complete truncated views, by extrapolating their squares linearly.

    Args:
        sinograms: The line integrals within the domain, shape (..., views, detector).
        domain: The result of `fit_domain`.

    Returns:
        The views of a detector that covers the domain, and its scan.
    """
    half_width = domain.support_radius / domain.detector_pitch
    left_count = max(0, math.ceil(half_width - domain.center))
    right_count = max(0, math.ceil(half_width + domain.center - domain.detector_count + 1))
    left = _extrapolate_end(sinograms.flip(-1), left_count).flip(-1)
    completed = torch.cat([left, sinograms, _extrapolate_end(sinograms, right_count)], -1)
    return completed, replace(domain, detector_count=completed.shape[-1], center=domain.center + left_count)


def build_trend_basis(domain: ScanGeometry, like: Tensor) -> Tensor | None:
    """Return the polynomials (detector, K) in which a distant exterior appears in a view, or None if there is none."""
    if not _EXTENSION_RANGE[1] * domain.field_radius <= domain.support_radius < math.inf:
        return None
    polynomials = torch.linspace(-1, 1, domain.detector_count, dtype=torch.float64)[:, None] ** torch.arange(
        _TREND_COUNT
    )
    basis: Tensor = torch.linalg.qr(polynomials).Q.to(like)
    return basis
