"""The operator of a CT scan, calibrated from its measurement."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core import ChannelSplit, Space, compute_peak, divide_or_zero, dot
from ..linear import LinearOperator
from ._center import estimate_rotation_center
from ._counts import convert_counts
from ._detector_errors import DetectorErrors, estimate_detector_errors, remove_circles
from ._geometry import ScanGeometry
from ._physics import Projection
from ._projector import get_projector
from ._solver import ProjectionSolver
from ._stripes import StripeModel
from ._truncation import (
    build_trend_basis,
    detect_truncation,
    estimate_exterior_projection,
    extrapolate_sinograms,
    fit_domain,
)

# The center of rotation is estimated from at most this many evenly spaced sinograms.
MAX_SINOGRAMS_FOR_CENTER = 5
# Rays through air are far more precise than the rest, and their full weight would slow conjugate gradients down.
_MAX_WEIGHT = 6.0
# The first eigenvector is nearly constant, so this multiple of its Rayleigh quotient bounds the norm.
_NORM_MARGIN = 1.03
_INITIAL_STEP_COUNT = 5
# The initial image is a Wiener estimate for detail of this contrast, relative to the attenuation of the object.
_INITIAL_DETAIL_CONTRAST = 0.15
# Its regularization for noiseless data, relative to `reference_eigenvalue`.
_MIN_INITIAL_REGULARIZATION = 0.2
_EXTRAPOLATION_WEIGHT = 0.5
# The pixels outside the support start from the mean of those beyond this fraction of its radius.
_RIM_RADIUS_FRACTION = 0.95


class ProjectionOperator(LinearOperator):
    """The projector on the domain that holds the object, with the errors of the detector.

    Args:
        physics: The scan, with its center of rotation.
        domain: The result of `fit_domain`.
        errors: The errors of the B * C sinograms.
        channel_count: The number C of channels.
        is_transposed: The data is (B, C, detector, views), as in deepinv, and not (B, C, views, detector).
        like: Supplies the device and the type.

    Attributes:
        support_mask: 1 at the pixels that the object may occupy and 0 elsewhere, shape (size, size).
        reference_eigenvalue: The eigenvalue of `A'A` at `1 / pi` cycles per pixel, if the views are dense. White noise
            of level `sigma` in the data gives about `sigma / sqrt(reference_eigenvalue)` in a back-projection.
    """

    def __init__(
        self,
        physics: Projection,
        domain: ScanGeometry,
        errors: DetectorErrors,
        *,
        channel_count: int,
        is_transposed: bool,
        like: Tensor,
    ) -> None:
        """Build the projector, and scale it to unit norm."""
        self.geometry = physics.geometry
        self.nonnegative = physics.nonnegative
        self.domain = domain
        self.errors = errors
        self.is_transposed = is_transposed
        self.space = Space(channel_count, (domain.size, domain.size))
        margin = (domain.size - self.geometry.size) // 2
        self.output_window = (slice(margin, margin + self.geometry.size),) * 2
        self.observed = like.new_ones(1, 1, 1, 1, dtype=torch.bool)
        self.channel_weights = like.new_ones(1, 1, 1, 1)

        distance = domain.compute_axis_distance().to(like.device)
        self.support_mask = (distance <= domain.support_radius).to(like)
        self._output_mask = distance <= self.geometry.support_radius
        self._projector = get_projector(domain, like.dtype, like.device)
        chord_lengths = self._projector.forward(self.support_mask[None])
        norm = _NORM_MARGIN * math.sqrt(float(chord_lengths.square().sum() / self.support_mask.sum()))
        self._gain = self.support_mask / norm
        self._flat_field = self.to_data_layout(physics.pixel_size * chord_lengths[None].double())
        self.operator_norm = like.new_full((1, 1, 1, 1), physics.pixel_size * norm)
        self.reference_eigenvalue = len(domain.angles) / domain.detector_pitch / norm**2

    def to_data_layout(self, values: Tensor) -> Tensor:
        """Convert (B, C, views, detector) to the layout of the data, or back."""
        return values.mT if self.is_transposed else values

    def split_sinograms(self, values: Tensor) -> Tensor:
        """Reshape a field of `errors` from (B * C, ...) to (B, C, ...)."""
        sinograms: Tensor = values.unflatten(0, (-1, self.space.channels))
        return sinograms

    def forward(self, x: Tensor) -> Tensor:
        """Project the part of `x` that lies within the support."""
        return self.to_data_layout(self.split_sinograms(self._projector.forward((x * self._gain).flatten(0, 1))))

    def adjoint(self, y: Tensor) -> Tensor:
        """Back-project `y` onto the support."""
        return self.split_sinograms(self._projector.adjoint(self.to_data_layout(y).flatten(0, 1))) * self._gain

    def split_channels(self, split: ChannelSplit) -> "ProjectionOperator":
        """Return the operator of one channel, with the errors of the distinct channels."""
        operator = copy.copy(self)
        operator.space = replace(self.space, channels=1)
        indices = self.split_sinograms(torch.arange(len(self.errors.sigma), device=self.errors.sigma.device))
        operator.errors = self.errors.select_sinograms(indices[:, : split.distinct_channel_count].flatten())
        return operator

    def restrict_to_support(self, x: Tensor) -> Tensor:
        """Set `x` to zero outside the object's support, and outside the circle that the caller requested."""
        return x * self.support_mask * self._output_mask

    @property
    def flat_field(self) -> Tensor:
        """The lengths of the rays within the support."""
        return self._flat_field

    @property
    def mean_eigenvalue(self) -> Tensor:
        """An estimate: the mean of `1 / (pi f)` over the frequencies is about 1."""
        return torch.full_like(self.operator_norm, min(1, self.reference_eigenvalue))

    @property
    def dc_energy_loss(self) -> Tensor:
        """The fraction of the directions that lies in a missing wedge."""
        gaps = self.domain.compute_direction_gaps()
        typical_gap = (math.pi - gaps.max()) / max(1, len(gaps) - 1)
        return torch.full_like(self.operator_norm, float(gaps.max() - 2 * typical_gap) / math.pi).relu()

    @property
    def sampled_fraction(self) -> float:
        """The number of distinct views divided by that which samples every frequency, `pi radius`; at most 1."""
        nyquist_gap = 1 / min(self.domain.field_radius, self.domain.image_half_width)
        return float(self.domain.compute_direction_gaps().clamp_max(nyquist_gap).sum()) / math.pi

    def compute_typical_sigma(self, sigma: Tensor) -> Tensor:
        """Average `sigma`, in the layout of the data, geometrically over the rays through the object; (B, 1, 1, 1)."""
        mass = self.to_data_layout(self.split_sinograms(self.errors.cleaned)).abs()
        mass = divide_or_zero(mass, mass.sum((1, 2, 3), keepdim=True)).to(sigma)
        return (mass * sigma.clamp_min(torch.finfo(sigma.dtype).tiny).log()).sum((1, 2, 3), keepdim=True).exp()

    @property
    def estimated_sigma(self) -> Tensor:
        """`DetectorErrors.sigma` in the layout of the data."""
        return self.to_data_layout(self.split_sinograms(self.errors.sigma))

    def build_solver(
        self, sigma: Tensor, valid_mask: Tensor, step_count: int, stripe_unit: Tensor | None
    ) -> ProjectionSolver:
        """Build the solver of the data step, whose `gamma` refers to noise of the level `compute_typical_sigma(sigma)`.

        Args:
            sigma: The standard deviation of the independent noise, in any unit; broadcasts against the data.
            valid_mask: True at the entries to fit; broadcasts likewise.
            step_count: Number of conjugate gradient steps in one call.
            stripe_unit: That level in the units of the residuals, shape (B, 1, 1, 1); or None to ignore stripes.

        Returns:
            The solver.
        """
        like = self.operator_norm
        estimated_sigma = self.estimated_sigma
        sigma = sigma.expand_as(estimated_sigma)
        relative_sigma = torch.where(sigma > 0, divide_or_zero(sigma, self.compute_typical_sigma(sigma)), 1)
        weights = self.to_data_layout(valid_mask / relative_sigma.square().clamp_min(1 / _MAX_WEIGHT)).to(like)
        stripe_model = None
        if stripe_unit is not None:
            offset_sigma = remove_circles(self.errors.stripes, self.domain.center).hypot(self.errors.gain_sigma)
            offset_sigma = divide_or_zero(
                self.split_sinograms(offset_sigma), self.compute_typical_sigma(estimated_sigma)
            )
            stripe_model = StripeModel.from_geometry(self.domain, offset_sigma.to(like), stripe_unit)

        # Where the views are too sparse to overlap in the Fourier plane, each has the eigenvalue of a single ray.
        frequency = self.space.compute_radial_frequency(like).clamp_min(0.3 / self.domain.size)
        coverage = (1 - self.dc_energy_loss).clamp_min(1 / len(self.domain.angles))
        dense = self.reference_eigenvalue / (math.pi * frequency * coverage)
        sparse = 1 / (len(self.domain.angles))
        return ProjectionSolver(
            operator=self,
            weights=weights,
            stripe_model=stripe_model,
            trend_basis=build_trend_basis(self.domain, like),
            is_transposed=self.is_transposed,
            normal_spectrum=dense.hypot(like.new_tensor(sparse)),
            support_mask=self.support_mask,
            step_count=step_count,
        )

    @property
    def exterior_projection(self) -> Tensor:
        """The result of `estimate_exterior_projection`, shape (B, C, 1, detector)."""
        return self.split_sinograms(estimate_exterior_projection(self.errors, self.domain))

    def _solve_completed_views(self, y: Tensor, solver: ProjectionSolver, gamma: Tensor) -> Tensor:
        """Call `solver` on truncated views `y` after their extrapolation, without which the rim would be wrong."""
        views = self.to_data_layout(y)
        line_integrals = self.split_sinograms(self.errors.cleaned) - self.exterior_projection
        line_integrals = divide_or_zero(line_integrals, compute_peak(line_integrals)).to(views)
        # Normalization has scaled the line integrals and subtracted those of a constant. A regression recovers both.
        chords = self.to_data_layout(self.constant_response).expand_as(views)
        centered = line_integrals - chords * dot(chords, line_integrals) / dot(chords, chords)
        scale = divide_or_zero(dot(centered, views), dot(centered, centered))
        constant = dot(chords, scale * line_integrals - views) / dot(chords, chords)

        completed, geometry = extrapolate_sinograms(scale.detach() * line_integrals, self.domain)
        wide_operator = copy.copy(self)
        wide_operator.is_transposed = False
        wide_operator._projector = get_projector(geometry, views.dtype, views.device)
        left_count = round(geometry.center - self.domain.center)
        padding = (left_count, geometry.detector_count - self.domain.detector_count - left_count)
        completed = completed - constant * wide_operator.forward(self.support_mask.expand(1, *self.space.shape))
        completed = completed.slice_scatter(views, 3, left_count, left_count + views.shape[3])
        weights = functional.pad(solver.weights, padding, value=_EXTRAPOLATION_WEIGHT)
        wide_solver = replace(solver, operator=wide_operator, weights=weights, trend_basis=None, is_transposed=False)
        return wide_solver.compute_correction(completed, gamma, 0, None)[0]

    def solve_tikhonov(self, y: Tensor) -> Tensor:
        """Compute a regularized, weighted least-squares image: a filtered back-projection for any set of rays.

        Args:
            y: The data minus that of a constant image, in any unit, with its missing entries interpolated.

        Returns:
            The image, shape (B, C, size, size).
        """
        sigma = self.estimated_sigma
        detail = _INITIAL_DETAIL_CONTRAST * compute_peak(self.split_sinograms(self.errors.cleaned)) / self.domain.size
        image_sigma = self.compute_typical_sigma(sigma) / math.sqrt(len(self.domain.angles))
        regularization = _MIN_INITIAL_REGULARIZATION + divide_or_zero(image_sigma, detail).square().to(y)
        gamma = 1 / (self.reference_eigenvalue * regularization)
        solver = self.build_solver(sigma, self.observed, _INITIAL_STEP_COUNT, None)
        if self.domain.is_truncated:
            image = self._solve_completed_views(y, solver, gamma)
        else:
            image, _ = solver.compute_correction(y, gamma, 0, None)

        # The pixels outside the support continue its rim, so that the prior sees no edge there.
        is_outer = self.domain.compute_axis_distance() > _RIM_RADIUS_FRACTION * self.domain.support_radius
        rim = self.support_mask * is_outer.to(image)
        return image + (1 - self.support_mask) * divide_or_zero((image * rim).sum((2, 3), keepdim=True), rim.sum())


def _analyze_sinograms(physics: Projection, y: Tensor) -> tuple[Tensor, DetectorErrors]:
    """Convert `y`, shape (B, C, views, detector), to line integrals (B * C, views, detector), and find their errors."""
    signal = None
    if physics.flat is not None and physics.dark is not None:
        y, signal = convert_counts(y, physics.flat.to(y), physics.dark.to(y))
        signal = signal.flatten(0, 1)
    sinograms = y.flatten(0, 1)
    return sinograms, estimate_detector_errors(sinograms, physics.geometry, signal)


def select_calibration_rows(row_count: int) -> Tensor:
    """Choose the indices of the detector rows from which the center of rotation of a volume is estimated."""
    count = min(row_count, MAX_SINOGRAMS_FOR_CENTER)
    return ((torch.arange(count) + 0.5) * row_count / count).long()


def _bind_center(physics: Projection, errors: DetectorErrors) -> Projection:
    """Estimate the center of rotation unless it is known."""
    if physics.has_known_center:
        return physics
    errors = errors.select_sinograms(select_calibration_rows(len(errors.sigma)).to(errors.sigma.device))
    is_truncated = detect_truncation(errors, physics.geometry)
    return physics.replace_center(estimate_rotation_center(errors, physics.geometry, is_truncated))


def calibrate_scan(physics: Projection, y: Tensor) -> Projection:
    """Estimate the center of rotation from a few rows, so that all slabs of a volume share it.

    Args:
        physics: The scan.
        y: Its measurement, shape (B, C, views, detector), of any real type.

    Returns:
        The scan with a known center.
    """
    if physics.has_known_center:
        return physics
    rows = select_calibration_rows(len(y))
    sample = torch.stack([y[row].double() for row in rows.tolist()])
    _, errors = _analyze_sinograms(physics.select_rows(rows), sample)
    return physics.replace_center(_bind_center(physics, errors).geometry.center)


def build_projection_operator(
    physics: Projection, y: Tensor, like: Tensor, *, is_transposed: bool = False
) -> tuple[ProjectionOperator, Tensor]:
    """Calibrate a scan from its measurement.

    Args:
        physics: The scan.
        y: Its floating-point measurement, shape (B, C, views, detector), on the device of `like`.
        like: Supplies the device and the type of the solver.
        is_transposed: The last two axes of `y`, and of the operator's data, are exchanged.

    Returns:
        The operator, and the line integrals of the matter within its domain, with NaN at outliers.
    """
    sinograms, errors = _analyze_sinograms(physics, y.mT if is_transposed else y)
    physics = _bind_center(physics, errors)
    domain = fit_domain(errors, physics.geometry)
    operator = ProjectionOperator(
        physics, domain, errors, channel_count=y.shape[1], is_transposed=is_transposed, like=like
    )
    offsets = estimate_exterior_projection(errors, domain) + remove_circles(errors.stripes, domain.center)
    offsets = offsets + errors.wide_stripes
    sinograms = (sinograms - offsets).masked_fill(errors.missing_mask, torch.nan)
    return operator, operator.to_data_layout(operator.split_sinograms(sinograms))
