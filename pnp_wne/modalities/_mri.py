"""Magnetic resonance imaging with one or more coils, on any trajectory."""

import itertools
import math
from dataclasses import replace

import torch
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from .._doubts import Doubt
from ..operators import (
    MRI_PHYSICS,
    CartesianSense,
    CoilCovariance,
    ConjugateGradientSolver,
    FrameAxis,
    LinearOperator,
    NoiseEstimate,
    NormalizedProblem,
    SenseOperator,
    Space,
    WhiteNoise,
    attach_coil_covariance,
    compute_masked_rms,
    compute_peak,
    detect_missing_center,
    divide_or_zero,
    estimate_dynamic_kspace_noise,
    estimate_kspace_noise,
    generate_probe_noise,
    solve_conjugate_gradient,
    to_channels,
    to_complex,
)
from ..priors import FusionSettings, Prior
from ..samplers import ScheduleModel, gamma_for
from ._analysis import DoubtFlags, MeasurementAnalysis, ResidualAnalysis
from ._modality import Modality

# These counts bring validation results within 0.03 dB of those with an exact data step.
_CONJUGATE_GRADIENT_STEP_COUNT = 10
_REDUCED_CONJUGATE_GRADIENT_STEP_COUNT = 3
_UNFOLDING_RIDGE = 0.01
# The RMS error of the prior on measured frequencies of sharp images, in normalized units.
_PRIOR_ERROR = 0.02
# Means of three values at these distances combine to the mean of 9 adjacent frequencies.
_SPECTRUM_SMOOTHING_DISTANCES = (1, 3)
# Removing aliases takes more annealing steps at a higher acceleration, regardless of the number of coils.
_STEPS_PER_ACCELERATION_FACTOR = 2.9
_MAX_STEPS_FOR_ACCELERATION = 14
# With correct coil maps the misfit is at most this multiple of the noise plus this fraction of the signal.
_MAX_MISFIT_TO_NOISE_RATIO = 1.3
_MAX_RELATIVE_COIL_MAP_ERROR = 0.03
# The mean of the frames' normal operators has this relative norm if they have 80% of their samples in common.
_MAX_SHARED_SAMPLING_RATIO = 0.9
# The largest relative difference between the frames and their time average at which that is a useful initial image.
_MAX_RELATIVE_CHANGE = 0.3
# The next four were chosen on simulated cine.
_DYNAMIC_STEP_COUNT = 16
_SINGLE_COIL_DATA_WEIGHT = 4
_DYNAMIC_DUAL_DECAY = (0.97, 0.9)
_ALIAS_SCALE_VARIANCES = (1.0, 1 / 2, 1 / 4, 1 / 8)
# Relative to the largest entry of a covariance matrix.
_COVARIANCE_TOLERANCE = 1e-4


def _apply_wiener_gain(correction: Tensor, x: Tensor, space: Space) -> Tensor:
    """Filter `correction` by `P / (P + _PRIOR_ERROR^2)`, where `P` is the smoothed power spectrum of the image `x`."""
    power = torch.fft.fftn(to_complex(x.detach()), dim=space.axes, norm="ortho").abs().square()
    for axis, distance in itertools.product(space.axes, _SPECTRUM_SMOOTHING_DISTANCES):
        power = (power.roll(-distance, axis) + power + power.roll(distance, axis)) / 3
    spectrum = torch.fft.fftn(to_complex(correction), dim=space.axes)
    return to_channels(torch.fft.ifftn(spectrum * (power / (power + _PRIOR_ERROR**2)), dim=space.axes))


class MRI(Modality[SenseOperator]):
    """The SENSE model `y_c = sample(F(s_c x)) + noise` for each coil `c` with sensitivity `s_c`."""

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept Cartesian and non-Cartesian SENSE operators."""
        return isinstance(operator, SenseOperator)

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Use the zero-filled, coil-combined image, or unfold it by SENSE if its low frequencies are aliased.

        The normalization removes the smooth phase of this image, and an alias would put its own phase edges into `x`.
        """
        back_projection = self.operator.adjoint(y)
        if self.operator.coil_count == 1 or self.operator.samples_center_fully:
            return back_projection
        return solve_conjugate_gradient(
            lambda x: self.operator.normal(x).add(x, alpha=_UNFOLDING_RIDGE),
            back_projection,
            _CONJUGATE_GRADIENT_STEP_COUNT,
        ).x

    def bind_frame_axis(self, frame_axis: FrameAxis, y: Tensor) -> "MRI":
        """Select `DynamicMRI` if the frames resemble their time average, and sample different parts of k-space."""
        dynamic = DynamicMRI(self.operator, frame_axis=frame_axis)
        return dynamic if dynamic.can_share_samples(y.detach()) else replace(self, frame_axis=frame_axis)

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Estimate white noise from the periphery of k-space."""
        return NoiseEstimate(WhiteNoise(estimate_kspace_noise(self.operator, problem.y.detach() / contrast)))

    def get_measurement_size(self, y: Tensor) -> tuple[int, ...]:
        """Raise `ValueError`, because the axes of k-space are not spatial."""
        raise ValueError(
            "sigma is a CorrelatedNoise, which requires y to have spatial axes, but y is k-space: give a noise "
            "level or an operators.CoilCovariance as sigma, or omit it."
        )

    def build_iterative_solver(self) -> ConjugateGradientSolver:
        """Take fewer steps than for an arbitrary operator."""
        return ConjugateGradientSolver(
            self.operator,
            step_count=_CONJUGATE_GRADIENT_STEP_COUNT,
            reduced_step_count=_REDUCED_CONJUGATE_GRADIENT_STEP_COUNT,
        )

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Take at least a number of steps that is proportional to the acceleration factor."""
        minimum = (_STEPS_PER_ACCELERATION_FACTOR / self.operator.mean_eigenvalue).round()
        return step_count.maximum(minimum.clamp_max(_MAX_STEPS_FOR_ACCELERATION))

    def refine_image(self, x: Tensor, analysis: MeasurementAnalysis) -> Tensor:
        """Restore measured detail that the prior removed, by a further data step at the frequencies that have signal.

        The schedule was fitted to magnitude images, which are smoother than raw scans, and an estimated noise level
        includes the error of the coil maps. With a specified level, the step is scaled by the fraction of the
        residual's energy that the noise does not explain. Non-Cartesian scans gain nothing from it.
        """
        if self.operator.runs_on_host:
            return x
        sigma = analysis.precision.rms_sigma
        gamma = gamma_for(torch.full_like(sigma, _PRIOR_ERROR), self.get_assumed_sigma(analysis))
        refined, _ = self.build_fidelity(analysis).limit_inner_iterations().prox(x, gamma)
        correction = _apply_wiener_gain(refined - x, x, self.operator.space)
        if analysis.noise.is_estimated:
            return x + correction
        residual_rms = compute_masked_rms(analysis.problem.compute_residual(x).detach(), analysis.problem.valid_mask)
        return x + (1 - divide_or_zero(sigma, residual_rms).square()).relu() * correction

    def check_solution(self, analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> DoubtFlags:
        """Test that the coil maps explain the data, or that single-coil k-space has its center."""
        if self.operator.coil_count > 1:
            noise_allowance = _MAX_MISFIT_TO_NOISE_RATIO * analysis.precision.rms_sigma
            max_misfit = noise_allowance + _MAX_RELATIVE_COIL_MAP_ERROR * fit.signal_rms
            return {Doubt.COILS_DISAGREE: (fit.misfit > max_misfit).flatten()}
        if isinstance(self.operator, CartesianSense):
            return {Doubt.NO_CENTRE: detect_missing_center(self.operator)}
        return {}


class DynamicMRI(MRI):
    """A series of similar frames whose masks or trajectories differ, so that each supplies samples that others lack."""

    def _compute_relative_norms(self, image_count: int) -> Tensor:
        """Return the factor by which each frame's unit-norm operator scales its image, relative to their mean."""
        assert self.frame_axis is not None
        norms = self.operator.operator_norm.expand(image_count, -1, -1, -1)
        return norms / self.frame_axis.pool_frames(norms)

    def _fit_static_image(self, back_projection: Tensor, step_count: int = _CONJUGATE_GRADIENT_STEP_COUNT) -> Tensor:
        """Return the image that fits all frames of each sequence best, repeated for each frame."""
        assert self.frame_axis is not None
        pool_frames = self.frame_axis.pool_frames
        gains = self._compute_relative_norms(len(back_projection))
        static_image, _ = solve_conjugate_gradient(
            lambda x: pool_frames(gains * self.operator.normal(gains * x)),
            pool_frames(gains * back_projection),
            step_count,
        )
        return gains * static_image

    @torch.no_grad()
    def can_share_samples(self, y: Tensor) -> bool:
        """Test the assumptions of this class on the measurement `y`, which is in the caller's units."""
        assert self.frame_axis is not None
        like = self.operator.operator_norm
        y = divide_or_zero(y, self.frame_axis.pool_frames(compute_peak(y), torch.amax)).to(like)
        response = self.operator.normal(generate_probe_noise(self.operator.space.shape, y))
        if self.frame_axis.pool_frames(response).norm() > _MAX_SHARED_SAMPLING_RATIO * response.norm():
            return False
        back_projection = self.operator.adjoint(y)
        static_image = self._fit_static_image(back_projection, _REDUCED_CONJUGATE_GRADIENT_STEP_COUNT)
        residual = back_projection - self.operator.normal(static_image)
        return bool(residual.norm() < _MAX_RELATIVE_CHANGE * back_projection.norm())

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Take the samples that a frame lacks from the time average."""
        back_projection = self.operator.adjoint(y)
        static_image = self._fit_static_image(back_projection)
        return static_image + back_projection - self.operator.normal(static_image)

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """For one coil, use the smaller of the estimates from each frame and from the changes between frames."""
        if self.operator.coil_count > 1:
            return super().estimate_noise(problem, contrast)
        assert self.frame_axis is not None
        y = problem.y.detach() / contrast
        scale = divide_or_zero(problem.scale, self.frame_axis.pool_frames(problem.scale, torch.amax)).detach().to(y)
        unit = scale * self._compute_relative_norms(len(y))
        sigma = estimate_dynamic_kspace_noise(self.operator, unit * y, self.frame_axis, self._fit_static_image)
        return NoiseEstimate(WhiteNoise(estimate_kspace_noise(self.operator, y).fmin(sigma / unit)))

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Keep only the end of the fitted schedule, whose first steps would erase the detail of the initial image."""
        model = super().get_schedule_model(prior, method_name)
        knots = model.knots[:, -2:].clone()
        if self.operator.coil_count == 1:
            # The noise estimate of one coil includes motion.
            knots[1, :, 0] += math.log(_SINGLE_COIL_DATA_WEIGHT) / 2
        if method_name == "admm":
            knots[2] = 0
            knots[2, :, 0] = torch.tensor(_DYNAMIC_DUAL_DECAY).logit()
        return replace(model, knots=knots)

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Take a fixed number of steps, in which the shared samples spread through the sequence."""
        return torch.full_like(step_count, _DYNAMIC_STEP_COUNT)

    def get_fusion_settings(self) -> FusionSettings:
        """Treat the errors of the frames as independent aliases, which are stronger than noise at coarse scales."""
        return replace(super().get_fusion_settings(), scale_variances=_ALIAS_SCALE_VARIANCES, has_shared_noise=False)

    def check_solution(self, analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> DoubtFlags:
        """Report a missing center only if all frames lack it."""
        flags = dict(super().check_solution(analysis, fit))
        if Doubt.NO_CENTRE in flags and self.frame_axis is not None:
            flags[Doubt.NO_CENTRE] = self.frame_axis.pool_frames(flags[Doubt.NO_CENTRE], torch.all)
        return flags


def _get_coil_count(physics: LinearPhysics, y: Tensor | TensorList) -> int | None:
    """Return the number of coils in `y`, or None unless `physics` is a multi-coil MRI operator."""
    if isinstance(physics, MRI_PHYSICS) and hasattr(physics, "coil_maps") and isinstance(y, Tensor) and y.ndim > 3:
        return y.shape[2]
    return None


def declare_white_coil_noise(physics: LinearPhysics, y: Tensor | TensorList) -> LinearPhysics:
    """Prevent the estimation of a coil covariance, because the caller specified the noise of each entry.

    Args:
        physics: Any operator.
        y: Its measurement in deepinv's layout.

    Returns:
        A multi-coil operator with an identity covariance, unless it has one from a noise scan. Otherwise `physics`.
    """
    coil_count = _get_coil_count(physics, y)
    if coil_count is None or getattr(physics, "covariance", None) is not None:
        return physics
    return attach_coil_covariance(physics, torch.eye(coil_count))


def whiten_coil_noise(
    physics: LinearPhysics, y: Tensor | TensorList, noise: CoilCovariance
) -> tuple[LinearPhysics, WhiteNoise]:
    """Replace a coil covariance by an operator that whitens its data.

    Args:
        physics: A multi-coil MRI operator.
        y: Its measurement in deepinv's layout.
        noise: The covariance that the caller specified.

    Returns:
        The operator, and the noise that remains after whitening.

    Raises:
        ValueError: The covariance does not match the coils, or is not Hermitian positive semidefinite.
    """
    covariance = torch.as_tensor(noise.covariance).to("cpu", torch.complex128)
    coil_count = _get_coil_count(physics, y)
    if covariance.shape != (coil_count, coil_count):
        raise ValueError(
            f"sigma is a covariance of shape {tuple(covariance.shape)}: it requires MRI data with that many coils."
        )
    peak = covariance.abs().amax()
    is_valid = (
        0 < peak < torch.inf
        and (covariance / peak).allclose(covariance.mH / peak, atol=_COVARIANCE_TOLERANCE)
        and torch.linalg.eigvalsh(covariance)[0] >= -_COVARIANCE_TOLERANCE * peak
    )
    if not is_valid:
        raise ValueError("The covariance in sigma must be finite, Hermitian and positive semidefinite.")
    return attach_coil_covariance(physics, covariance), WhiteNoise(covariance.diagonal().real.mean().sqrt())
