"""The base class that holds every decision which depends on the kind of operator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import torch
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from ..operators import (
    ChannelSplit,
    CirculantMatrix,
    ClosedFormSolver,
    ConjugateGradientSolver,
    CorrelatedNoiseSolver,
    DataFidelity,
    DynamicRange,
    FrameAxis,
    LeastSquaresFidelity,
    LinearOperator,
    Measurement,
    NoiseEstimate,
    NoiseModel,
    NormalEquationFidelity,
    NormalizedProblem,
    Outliers,
    Precision,
    ProxSolver,
    WhiteNoise,
    broadcast_per_image,
    crop_to_measurement,
    detect_outliers,
    generate_probe_noise,
    normalize_measurement,
    slice_last_axes,
    solve_tikhonov,
    to_complex,
)
from ..priors import FusionSettings, NoiseType, Prior
from ..samplers import ScheduleModel, gamma_for
from ._analysis import DoubtFlags, MeasurementAnalysis, NoiseWeighting, ResidualAnalysis

# Upper bound on the passband RMS error of the last iterate, in normalized units. It limits the weight of the final
# data step to (error * contrast / sigma)^2; at low sigma the fitted weight is larger and amplifies noise.
_MAX_PASSBAND_ERROR = 0.013
# For |A| = 1 the data step's noise gain is at most sqrt(gamma) / 2, so gamma <= 4 never amplifies noise.
_MAX_NON_AMPLIFYING_GAMMA = 4


@dataclass(frozen=True)
class Modality[OperatorT: LinearOperator](ABC):
    """A kind of measurement, bound to one operator.

    The pipeline never inspects an operator; it calls these methods. Their defaults are valid for any linear operator,
    so a subclass implements `accepts_operator` and overrides only what it can do faster or better. Unless stated
    otherwise, tensors are in normalized units and the layout of `operator`.

    Attributes:
        operator: The unit-norm operator `A`.
        frame_axis: The position of time in the batch, or None if the images are independent.
        default_method: The method that `method="auto"` selects.
        min_sigma: Lowest noise level assumed if `A` is ill-conditioned, so that rounding errors are not amplified.
            The default is the quantization noise of an 8-bit photograph.
        allows_single_pass: HQS without a given schedule is one denoiser call on the data.
        fits_interpolated_values: The data term treats interpolated outliers as measured, instead of ignoring them.
    """

    operator: OperatorT
    frame_axis: FrameAxis | None = field(default=None, kw_only=True)

    default_method: ClassVar[Literal["hqs", "admm"]] = "admm"
    min_sigma: ClassVar[float] = 1e-3
    allows_single_pass: ClassVar[bool] = False
    fits_interpolated_values: ClassVar[bool] = False

    # Selection and layout

    @classmethod
    @abstractmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Test whether this modality handles an operator.

        Args:
            operator: The result of the conversion of the caller's physics.

        Returns:
            True to bind the operator to this modality.
        """

    @classmethod
    def convert_physics(
        cls, physics: LinearPhysics, y: Tensor | TensorList, like: Tensor
    ) -> tuple[LinearOperator, Tensor] | None:
        """Convert a deepinv physics to this modality's own operator class.

        The conversion must not merge or mix entries of `y`, because a noise map refers to them. If it reorders them,
        the operator must override `arrange_values` to match.

        Args:
            physics: The caller's operator.
            y: The measurement in deepinv's layout and the caller's units.
            like: An empty tensor with the device and floating-point type of the solver.

        Returns:
            The operator, and `y` in its layout as a floating-point tensor on that device. None leaves the conversion
            to other modalities, and finally to the built-in fast paths and probing.
        """
        return None

    def find_channel_split(self, y: Tensor) -> ChannelSplit | None:
        """Determine how the channels can be solved as independent images.

        Args:
            y: The measurement in the caller's units.

        Returns:
            The split, or None if there is one channel or the operator couples them.
        """
        weights = self.operator.channel_weights
        if weights is None or self.operator.space.channels == 1:
            return None
        has_shared_weights = bool((weights == weights[:, :1]).all())
        return ChannelSplit.from_measurement(torch.where(self.operator.observed, y, 0), has_shared_weights)

    def crop_image(self, physics: LinearPhysics, x: Tensor) -> Tensor:
        """Remove the unmeasured margin of an image.

        Args:
            physics: The caller's operator, from which `operator` was converted.
            x: Images of shape (B, C, *spatial).

        Returns:
            The region that the measurement covers.
        """
        window = self.operator.output_window
        return crop_to_measurement(physics, x) if window is None else slice_last_axes(x, window)

    def to_physics_dtype(self, x: Tensor) -> Tensor:
        """Convert an image to the type on which the caller's operator acts.

        Args:
            x: Images of shape (B, C, *spatial).

        Returns:
            `x`, or its channel pairs as complex numbers.
        """
        return to_complex(x) if self.operator.has_complex_dtype else x

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether the operator runs entirely on the device, and calls none of the caller's code."""
        return not (self.operator.is_generic or self.operator.runs_on_host)

    # Analysis of the measurement

    def detect_outliers(self, y: Tensor) -> Outliers | None:
        """Find the missing and saturated entries. By default, only non-finite values are missing.

        Args:
            y: The measurement in the caller's units.

        Returns:
            Their masks, or None if there are none.
        """
        return detect_outliers(y, self.operator.observed, is_image=False, psf=None)

    def check_input(self, y: Tensor) -> DoubtFlags:
        """Test the raw measurement for signs of a wrong operator, with no host reads.

        Args:
            y: The measurement in the caller's units, with its unobserved entries intact.

        Returns:
            The flags of the doubts that were tested; by default none.
        """
        return {}

    def interpolate_missing(self, y: Tensor, missing_mask: Tensor) -> Tensor:
        """Fill the missing entries, by default with the mean.

        Args:
            y: A measurement whose mean has been removed, in arbitrary units.
            missing_mask: True at the entries to fill, with the shape of `y`.

        Returns:
            The filled measurement.
        """
        return torch.where(missing_mask, 0, y)

    def build_passthrough_image(self, y: Tensor, passthrough_mask: Tensor) -> Tensor | None:
        """Map the entries that bypass the solver, such as blank regions, to the image domain.

        Args:
            y: The measurement in the caller's units.
            passthrough_mask: True at those entries, with the shape of `y`.

        Returns:
            An image in the caller's units with NaN at all other pixels. By default None, so nothing bypasses the
            solver.
        """
        return None

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Compute a first estimate, which also determines the normalization.

        Args:
            y: A measurement whose mean has been removed, in arbitrary units.

        Returns:
            An image of shape (B, C, *spatial) that scales with `y`. By default, a Tikhonov solution.
        """
        solver = self.build_iterative_solver()
        spectrum = self.operator.mean_eigenvalue if solver.normal_spectrum is None else solver.normal_spectrum
        return solve_tikhonov(
            self.operator, y, step_count=solver.step_count, normal_spectrum=spectrum, step_limits=solver.step_limits
        )

    def normalize_measurement(self, measurement: Measurement) -> NormalizedProblem:
        """Choose the units of the solver.

        Args:
            measurement: The data in the caller's units, with its outliers.

        Returns:
            By default, the problem in which `estimate_initial_image` has the mean and contrast of a photograph.
        """
        return normalize_measurement(self, measurement)

    @property
    def accepts_photon_noise(self) -> bool:
        """Whether the measurement can be a count of photons; by default, if the image is real."""
        return not self.operator.space.is_complex

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Estimate the noise model from the measurement.

        Args:
            problem: The normalized problem.
            contrast: The scale of the detail in which to look for noise; below 1 next to bright sources.

        Returns:
            The model of `problem.y / contrast`. By default an infinite upper bound, so that the level is estimated
            from the residual of trial solves.
        """
        bound = problem.y.new_full((len(problem.y),), torch.inf)
        return NoiseEstimate(WhiteNoise(broadcast_per_image(bound, problem.y)), is_upper_bound=True)

    def estimate_noiseless_measurement(self, problem: NormalizedProblem, noise_model: NoiseModel) -> Tensor:
        """Estimate the mean of the measurement, on which a signal-dependent noise model is evaluated.

        Args:
            problem: The normalized problem.
            noise_model: Its noise model.

        Returns:
            Values with the shape of `problem.y`; by default the measurement of the initial image.
        """
        mean = problem.y.detach() - problem.compute_residual(problem.initial_image).detach()
        shot_noise = noise_model.shot_noise
        if shot_noise is None:
            return mean
        return mean.maximum(shot_noise.offset + shot_noise.gain)

    def get_noise_weighting(self, noise_model: NoiseModel, precision: Precision) -> NoiseWeighting:
        """Decide where non-uniform noise enters an annealed iteration.

        Args:
            noise_model: Its noise model.
            precision: The inverse covariance of that model on the measurement.

        Returns:
            The weighting; by default, weights on the data alone.
        """
        return NoiseWeighting(data_weights=precision.weights)

    def estimate_dynamic_range(
        self, problem: NormalizedProblem, rms_sigma: Tensor, relative_sigma: Tensor | None
    ) -> DynamicRange | None:
        """Detect bright sources that dominate the contrast of the image.

        Args:
            problem: The normalized problem.
            rms_sigma: RMS noise level of each image, shape (B, 1, ...).
            relative_sigma: Map of the noise level divided by `rms_sigma`, or None for white noise.

        Returns:
            Their statistics, or None if there are none. The default is None.
        """
        return None

    def separate_bright_sources(
        self, problem: NormalizedProblem, dynamic_range: DynamicRange | None, precision: Precision
    ) -> NormalizedProblem:
        """Fit the sources that are too bright for the prior, before the iteration.

        Args:
            problem: The normalized problem.
            dynamic_range: The result of `estimate_dynamic_range`.
            precision: The inverse covariance of the noise.

        Returns:
            An equivalent problem that is easier to solve; by default `problem` itself.
        """
        return problem

    # Data term

    def compute_white_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Summarize the noise by one level, as the schedules were fitted for white noise.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            The RMS level, or `Precision.compute_passband_sigma` for correlated noise; shape (B, 1, ...).
        """
        if analysis.precision.correlation is None:
            return analysis.precision.rms_sigma
        return analysis.precision.compute_passband_sigma(self.approximate_gram_matrix(analysis.problem.y))

    def get_min_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Choose the level of the white errors that are assumed whatever the noise model says.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            Shape (B, 1, ...). By default `min_sigma` if the operator is ill-conditioned, and otherwise 0.
        """
        if self.operator.is_well_conditioned:
            return torch.zeros_like(analysis.precision.rms_sigma)
        return self.min_sigma * analysis.background_contrast

    def get_assumed_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Choose the noise level for which the schedule is evaluated.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            The larger of `compute_white_sigma` and `get_min_sigma`, shape (B, 1, ...).
        """
        return self.compute_white_sigma(analysis).clamp_min(self.get_min_sigma(analysis))

    def get_measurement_size(self, y: Tensor) -> tuple[int, ...]:
        """Return the lengths of the spatial axes of a measurement, along which its noise can be stationary.

        Args:
            y: The measurement.

        Returns:
            By default, the lengths of all axes after the batch and the channels.
        """
        return tuple(y.shape[2:])

    def approximate_gram_matrix(self, y: Tensor) -> CirculantMatrix:
        """Approximate `A A'` by a convolution over the spatial axes of a measurement.

        Args:
            y: The measurement, which supplies the shape, the type and the device.

        Returns:
            By default, the estimated covariance of the operator's response to white noise.
        """
        response = self.operator.forward(generate_probe_noise(self.operator.space.shape, y))
        return CirculantMatrix.from_samples(response.reshape(len(y), -1, *self.get_measurement_size(y)))

    @property
    def _has_circulant_gram_matrix(self) -> bool:
        """Whether `approximate_gram_matrix` is exact."""
        return False

    def compute_assumed_covariance(self, analysis: MeasurementAnalysis, sigma: Tensor) -> CirculantMatrix:
        """Choose the covariance with which the data step weights correlated noise.

        Args:
            analysis: The analysis of a measurement with correlated noise.
            sigma: The result of `get_assumed_sigma`.

        Returns:
            The covariance in units of `sigma^2`. By default that of the noise, with a lower bound at each frequency.
        """
        return analysis.precision.compute_relative_covariance(sigma, self.get_min_sigma(analysis))

    def build_correlated_noise_solver(self, analysis: MeasurementAnalysis, sigma: Tensor) -> CorrelatedNoiseSolver:
        """Build the linear solver of the data step for correlated noise, in place of `build_prox_solver`.

        Args:
            analysis: The analysis of a measurement with correlated noise.
            sigma: The result of `get_assumed_sigma`.

        Returns:
            The solver. It excludes interpolated entries, whose errors do not have the spectrum of the noise.
        """
        problem = analysis.problem
        return CorrelatedNoiseSolver(
            self.operator,
            covariance=self.compute_assumed_covariance(analysis, sigma),
            gram=self.approximate_gram_matrix(problem.y),
            usable_mask=problem.unsaturated_mask,
            sigma=sigma,
            is_circulant=self._has_circulant_gram_matrix and problem.outliers is None,
        )

    def get_black_level(self, analysis: MeasurementAnalysis) -> Tensor | None:
        """Derive a lower bound on the image from that of the noise model.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            The bound of each channel, shape (B, C, 1, ...), with `-inf` for none. The default is None.
        """
        return None

    def get_denoiser_lower_bound(self, analysis: MeasurementAnalysis, black_level: Tensor | None) -> Tensor | None:
        """Choose the bound to which the denoiser's output is clamped.

        Args:
            analysis: The analysis of the measurement.
            black_level: The result of `get_black_level`.

        Returns:
            The bound of each channel, or None; by default `black_level`.
        """
        return black_level

    def build_iterative_solver(self) -> ConjugateGradientSolver:
        """Configure conjugate gradients for the initial estimate and the data step.

        Returns:
            A solver with no weights.
        """
        return ConjugateGradientSolver(self.operator)

    def build_prox_solver(self, sigma: Tensor, weights: Tensor | None, excluded_mask: Tensor | None) -> ProxSolver:
        """Choose the linear solver of the data step.

        Args:
            sigma: The assumed noise level, which indicates how large `gamma` will be.
            weights: Weight of each entry, or None for uniform weights.
            excluded_mask: True at entries that have no weight, or None.

        Returns:
            A closed form if there is one, and otherwise conjugate gradients.
        """
        weights = self._combine_weights(sigma, weights, excluded_mask)
        if weights is None and self.operator.has_closed_form:
            return ClosedFormSolver(self.operator)
        return replace(self.build_iterative_solver(), weights=weights)

    def build_fidelity(self, analysis: MeasurementAnalysis) -> DataFidelity:
        """Build the data term that the iterative method uses.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            By default, weighted least squares with the solver of `build_prox_solver`.
        """
        problem = analysis.problem
        excluded_mask = None
        if problem.outliers is not None and not self.fits_interpolated_values:
            excluded_mask = problem.outliers.missing | problem.outliers.saturated
        sigma = self.get_assumed_sigma(analysis)
        if analysis.precision.correlation is None:
            solver = self.build_prox_solver(sigma, analysis.weighting.data_weights, excluded_mask)
        else:
            solver = self.build_correlated_noise_solver(analysis, sigma)
        black_level = self.get_black_level(analysis)
        has_fast_normal_operator = self.operator.has_fast_normal_operator
        if has_fast_normal_operator and isinstance(solver, ConjugateGradientSolver) and solver.weights is None:
            return NormalEquationFidelity(
                problem=problem,
                noise_model=analysis.noise.model,
                precision=analysis.precision,
                black_level=black_level,
                solver=solver,
                back_projection=self.operator.adjoint(problem.y),
            )
        return LeastSquaresFidelity(
            problem=problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            black_level=black_level,
            solver=solver,
        )

    @staticmethod
    def _combine_weights(like: Tensor, weights: Tensor | None, excluded_mask: Tensor | None) -> Tensor | None:
        """Set `weights` to zero where `excluded_mask` is true; the result has the type of `like`."""
        if excluded_mask is None:
            return weights
        included = (~excluded_mask).to(like)
        return included if weights is None else included * weights

    # Prior and schedule

    def get_default_method(self, analysis: MeasurementAnalysis) -> Literal["hqs", "admm"]:
        """Choose the method that `method="auto"` selects.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            By default, `default_method`.
        """
        return self.default_method

    def get_prior_domain(self) -> str:
        """Name the kind of image, which selects the default prior.

        Returns:
            A `PriorCard.domain`: by default "complex", "rgb" or "grey".
        """
        if self.operator.space.is_complex:
            return "complex"
        return "rgb" if self.operator.space.is_rgb else "grey"

    def get_noise_type_weights(self, analysis: MeasurementAnalysis) -> dict[NoiseType, Tensor]:
        """Weight the priors that are specialized to a type of noise.

        Args:
            analysis: The analysis of the measurement.

        Returns:
            For each `PriorCard.noise_type`, its weight from 0 to 1 in each image, shape (B, 1, ...). The Gaussian prior
            has the remaining weight. The default is empty.
        """
        return {}

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Select one of a prior's fitted schedules.

        Args:
            prior: The prior.
            method_name: "hqs" or "admm".

        Returns:
            The model from which the annealing schedule is evaluated.
        """
        return prior.get_schedule_model(method_name)

    def get_schedule_features(self) -> tuple[Tensor, Tensor]:
        """Describe the operator to the schedule model.

        Returns:
            The mean eigenvalue of `A'A` and the DC energy loss, each of shape (B or 1, 1, ...).
        """
        return self.operator.mean_eigenvalue, self.operator.dc_energy_loss

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Adapt the number of annealing steps to the operator.

        Args:
            step_count: The prior's fitted count, shape (B or 1, 1, ...).

        Returns:
            Integer-valued counts; by default `step_count`.
        """
        return step_count

    def limit_final_gamma(self, gamma: Tensor, analysis: MeasurementAnalysis) -> Tensor:
        """Bound the weight of the final data step, so that it does not amplify noise.

        Args:
            gamma: The fitted weight, shape (B, 1, ...).
            analysis: The analysis of the measurement.

        Returns:
            The weight to use, with the shape of `gamma`.
        """
        if self.operator.is_well_conditioned:
            return gamma
        max_gamma = gamma_for(_MAX_PASSBAND_ERROR * analysis.background_contrast, self.compute_white_sigma(analysis))
        return gamma.minimum(max_gamma.clamp_min(_MAX_NON_AMPLIFYING_GAMMA))

    @property
    def can_fuse_measurement(self) -> bool:
        """Whether `y` is an image that moves with the scene. If not, the iterates of a time series are fused."""
        return False

    def bind_frame_axis(self, frame_axis: FrameAxis, y: Tensor) -> "Modality[OperatorT]":
        """Declare the batch to be a time series.

        Args:
            frame_axis: The position of time in the batch.
            y: The measurement in the caller's units.

        Returns:
            The modality for that series; by default this one with `frame_axis` set.
        """
        return replace(self, frame_axis=frame_axis)

    def get_fusion_settings(self) -> FusionSettings:
        """Describe how the iterates of a time series differ, if its measurement cannot be fused.

        Returns:
            By default, settings for white errors.
        """
        return FusionSettings(fits_intensity=not self.operator.space.is_complex, refines_flow=False)

    def get_slicing_axes(self) -> tuple[int, ...]:
        """Choose how a volume is sliced for a 2-D denoiser.

        Returns:
            Axes of (B, C, D, H, W), which successive steps use in a cycle; by default all three.
        """
        return (2, 3, 4)

    def get_denoiser_window(self) -> tuple[slice, ...] | None:
        """Choose the region in which HQS and ADMM apply the denoiser. The rest of the image is only smoothed.

        Returns:
            One slice for each spatial axis, or by default None, for the whole image.
        """
        return None

    # Post-processing and validation

    def refine_image(self, x: Tensor, analysis: MeasurementAnalysis) -> Tensor:
        """Correct the systematic errors of a fitted schedule in its result.

        Args:
            x: Images of shape (B, C, *spatial).
            analysis: The analysis of the measurement.

        Returns:
            The corrected image; by default `x`.
        """
        return x

    def compute_neighbor_covariance(self, residual: Tensor, mask: Tensor) -> Tensor | None:
        """Measure the spatial structure of a residual, which noise does not have.

        Args:
            residual: The whitened residual; zero outside `mask`.
            mask: True at the entries that were fitted.

        Returns:
            The covariance of adjacent entries, shape (B, 1, ...). The default is None: the entries have no spatial
            order, and the result has no `misfit_map`.
        """
        return None

    def is_kernel_flipped(self, analysis: MeasurementAnalysis, index: int) -> bool:
        """Decide a `Doubt.FLIPPED_KERNEL` that `check_solution` only suspects. This may read values on the host.

        Args:
            analysis: The analysis of the measurement.
            index: The image's index in the solver's batch.

        Returns:
            Whether the doubt stands.
        """
        return True

    def check_solution(self, analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> DoubtFlags:
        """Test a reconstruction for failures that are specific to this modality, with no host reads.

        Args:
            analysis: The analysis of the measurement.
            fit: The reconstruction and its residual.

        Returns:
            The flags of the doubts that were tested.
        """
        return {}
