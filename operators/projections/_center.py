"""Estimation of the center of rotation from the consistency of opposing views.

Let `P(theta, f)` be the Fourier transform of a projection about the true center. Then `P(theta + pi, f)` is the
conjugate of `P(theta, f)`, and `P` is smooth in `theta` on the scale `1 / (f radius)` (Rattey and Lindgren, IEEE TASSP
1981). So its real part is a smooth function of period pi, and its imaginary part one that changes sign after pi. The
estimate maximizes the likelihood of these two Gaussian processes. At the lowest frequencies this is the fit of a
sinusoid to the centers of mass, which works for any angles; at the highest it is the registration of opposing views.
"""

import math
from dataclasses import replace

import torch
from scipy import optimize
from torch import Tensor

from ..core import compute_peak, divide_or_zero
from ._detector_errors import DetectorErrors
from ._geometry import ScanGeometry

_MIN_VIEW_COUNT = 4
_MAX_VIEW_COUNT = 64
_MAX_FREQUENCY_COUNT = 512
# The correlation between opposing views is negligible beyond this value of `2 pi f radius gap`.
_MAX_CORRELATION_ARGUMENT = 6
_MIN_FREQUENCY_COUNT = 8
# Relative to the power at each frequency; it covers errors other than noise, such as a drift of the beam.
_MIN_NOISE_FRACTION = 1e-6
# The search range around the middle of the detector, as a fraction of its width. Only a full turn can image an object
# with the axis near an edge.
_MAX_OFFSET = 0.25
_MAX_OFFSET_FOR_FULL_TURN = 0.45
_WINDOW_STEP = 1 / 64
_TAPER_FRACTION = 0.3
# In detector columns.
_GRID_STEP = 0.25
_TOLERANCE = 0.01
_MIN_SIGNIFICANT_OFFSET = 0.1
# The nominal center is kept unless the estimate has a log-likelihood that is higher by this much.
_MIN_LOG_LIKELIHOOD_GAIN = 6
_FAN_ITERATION_COUNT = 3


def _compute_opposition_gaps(angles: Tensor) -> Tensor:
    """Compute the angle from each view to the nearest opposite of any view."""
    return ((angles[:, None] - angles).remainder(2 * math.pi) - math.pi).abs().amin(1)


def _select_views(angles: Tensor) -> Tensor:
    """Return the indices of the views whose directions, modulo pi, are nearest to those of an opposing pair."""
    gaps = _compute_opposition_gaps(angles)
    distances = (angles - angles[gaps.argmin()] + gaps.min() / 2).sin().abs()
    mirrored_distances = (angles - angles[gaps.argmin()] - gaps.min() / 2).sin().abs()
    return distances.minimum(mirrored_distances).argsort(stable=True)[:_MAX_VIEW_COUNT]


class _ConsistencyModel:
    """The negative log-likelihood of a center, for parallel views (B, views, detector) with a noise level `sigma`."""

    def __init__(self, sinograms: Tensor, angles: Tensor, sigma: float) -> None:
        views = _select_views(angles)
        angles = angles[views]
        self._sinograms = sinograms[:, views]
        self._detector_count = sinograms.shape[-1]
        # With frequencies `k / (2 detector_count)` and a radius of half the detector, `2 pi f radius` is `k pi / 2`.
        gap = max(float(_compute_opposition_gaps(angles).min()), math.pi / _MAX_FREQUENCY_COUNT**2)
        count = max(_MIN_FREQUENCY_COUNT, int(_MAX_CORRELATION_ARGUMENT / (gap * math.pi / 2)))
        self._indices = torch.arange(1, 1 + min(count, self._detector_count // 2, _MAX_FREQUENCY_COUNT))

        # The squared distance between two points of a circle in the Fourier plane is `2 f^2 (1 - cos)`.
        cosines = (angles[:, None] - angles).cos()
        decay = (self._indices * math.pi / 4).square()[:, None, None]
        adjacent = (decay * (cosines - 1)).clamp_min(-50).exp()
        opposing = (decay * (-cosines - 1)).clamp_min(-50).exp()
        power = self._transform(self._sinograms).abs().square().mean((1, 2))
        noise_fraction = divide_or_zero(power.new_tensor(sigma**2 * self._detector_count), power) + _MIN_NOISE_FRACTION
        nugget = noise_fraction[:, None, None] * torch.eye(len(angles))
        self._real_factor = torch.linalg.cholesky(adjacent + opposing + nugget)
        self._imaginary_factor = torch.linalg.cholesky(adjacent - opposing + nugget)

    def _transform(self, sinograms: Tensor) -> Tensor:
        """Return the spectra about column 0, shape (frequencies, views, B)."""
        spectra: Tensor = torch.fft.rfft(sinograms, 2 * self._detector_count)[..., self._indices].permute(2, 1, 0)
        return spectra

    def _build_window(self, center: float) -> Tensor:
        """Return a taper that is symmetric about `center`, so that opposing views are truncated alike."""
        half_width = min(center + 1, self._detector_count - center)
        distances = (torch.arange(self._detector_count, dtype=torch.float64) - center).abs() / half_width
        return (((1 - distances) / _TAPER_FRACTION).clamp(0, 1) * math.pi / 2).sin().square()

    def compute_costs(self, centers: Tensor, window_center: float | None) -> Tensor:
        """Evaluate each of `centers`, after applying the window about `window_center` if that is given."""
        sinograms = self._sinograms
        if window_center is not None:
            window = self._build_window(window_center)
            # The window itself is symmetric, so a constant level under it would confirm any center.
            sinograms = window * (sinograms - (window * sinograms).sum(-1, keepdim=True) / window.sum())
        parts = torch.view_as_real(self._transform(sinograms)).flatten(2)
        moments = []
        for factor in (self._real_factor, self._imaginary_factor):
            whitened = torch.linalg.solve_triangular(factor, parts, upper=False)
            spectra = torch.view_as_complex(whitened.unflatten(2, (-1, 2)).contiguous())
            moments.append((spectra.abs().square().sum((1, 2)), spectra.square().sum((1, 2))))
        (real_energy, real_square), (imaginary_energy, imaginary_square) = moments
        # For z = P exp(i phi): 2 Re(z)^2 = |P|^2 + Re(P^2 exp(2 i phi)), and 2 Im(z)^2 has the opposite sign.
        coherence = divide_or_zero(real_square - imaginary_square, real_energy + imaginary_energy)
        rotations = (2j * math.pi * centers[:, None] * self._indices / self._detector_count).exp()
        relative_energy = (1 + (coherence * rotations).real).clamp_min(torch.finfo(torch.float64).eps)
        # The zero-padding halves the number of independent frequencies.
        return relative_energy.log().sum(1) * sinograms[..., 0].numel() / 2

    def find_center(self, nominal_center: float, max_offset: float, is_truncated: bool) -> float:
        """Minimize the cost within `max_offset` columns of the middle, or keep `nominal_center` if it fits as well."""

        def compute_cost(center: float) -> float:
            return float(
                self.compute_costs(torch.tensor([center], dtype=torch.float64), center if is_truncated else None)
            )

        middle = (self._detector_count - 1) / 2
        centers = torch.arange(middle - max_offset, middle + max_offset, _GRID_STEP, dtype=torch.float64)
        radius = _GRID_STEP
        if is_truncated:
            groups = centers.split(math.ceil(_WINDOW_STEP * self._detector_count / _GRID_STEP))
            costs = torch.cat([self.compute_costs(group, float(group.mean())) for group in groups])
            radius = max(1.0, _WINDOW_STEP * self._detector_count / 2)
        else:
            costs = self.compute_costs(centers, None)
        start = float(centers[costs.argmin()])
        best = optimize.minimize_scalar(
            compute_cost, bounds=(start - radius, start + radius), method="bounded", options={"xatol": _TOLERANCE}
        )
        is_distinct = abs(best.x - nominal_center) > _MIN_SIGNIFICANT_OFFSET
        is_significant = compute_cost(nominal_center) - best.fun > _MIN_LOG_LIKELIHOOD_GAIN
        return float(best.x) if is_distinct and is_significant else nominal_center


def _interpolate_rows(values: Tensor, coordinates: Tensor, targets: Tensor) -> Tensor:
    """Interpolate `values` (B, rows, length), given at ascending `coordinates`, at `targets` (rows, outputs)."""
    upper = torch.searchsorted(coordinates, targets.contiguous()).clamp(1, len(coordinates) - 1)
    fraction = divide_or_zero(targets - coordinates[upper - 1], coordinates.diff()[upper - 1]).clamp(0, 1)
    upper = upper.expand(*values.shape[:2], -1)
    return values.gather(2, upper - 1).lerp(values.gather(2, upper), fraction)


def _rebin_to_parallel(sinograms: Tensor, geometry: ScanGeometry) -> tuple[Tensor, Tensor]:
    """Resample fan-beam views to the parallel views that they cover, and return these with their angles."""
    angles, order = geometry.view_angles.sort()
    fan_angles = geometry.fan_angles
    is_covered = (angles - fan_angles.max() >= angles[0]) & (angles - fan_angles.min() <= angles[-1])
    directions = angles[is_covered]
    columns = _interpolate_rows(sinograms[:, order].mT, angles, directions - fan_angles[:, None])
    uniform_offsets = replace(geometry, source_distance=math.inf).ray_offsets
    return _interpolate_rows(columns.mT, geometry.ray_offsets, uniform_offsets[None]), directions


def estimate_rotation_center(errors: DetectorErrors, geometry: ScanGeometry, is_truncated: bool) -> float:
    """Estimate the detector column onto which the rotation axis projects.

    Args:
        errors: The analysis of a few sinograms that share the axis.
        geometry: The scan, with the nominal center.
        is_truncated: The object extends beyond the detector.

    Returns:
        The estimate, or the nominal center unless the data contradicts it.
    """
    sinograms = errors.cleaned.cpu().double()
    peak = compute_peak(sinograms[None])[0]
    sinograms = divide_or_zero(sinograms, peak)
    sigma = float(divide_or_zero(errors.sigma.cpu().double(), peak).square().mean().sqrt())
    angles = geometry.view_angles
    has_opposing_views = _compute_opposition_gaps(angles).median() < math.pi / 16
    max_offset = geometry.detector_count * (_MAX_OFFSET_FOR_FULL_TURN if has_opposing_views else _MAX_OFFSET)

    center = geometry.center
    for _ in range(1 if geometry.is_parallel else _FAN_ITERATION_COUNT):
        views = sinograms
        if not geometry.is_parallel and len(geometry.angles) >= _MIN_VIEW_COUNT:
            views, angles = _rebin_to_parallel(sinograms, replace(geometry, center=center))
        if len(angles) < _MIN_VIEW_COUNT:
            break
        center = _ConsistencyModel(views, angles, sigma).find_center(geometry.center, max_offset, is_truncated)
    return center
