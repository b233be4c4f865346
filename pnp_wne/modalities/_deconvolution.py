"""Shift-invariant blur."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from .._doubts import Doubt
from .._hypotheses import is_kernel_flipped
from ..operators import (
    DynamicRange,
    LinearOperator,
    NormalizedProblem,
    Precision,
    compute_masked_rms,
    compute_neighbor_covariance,
    compute_peak,
    compute_roughness,
    detect_boundary_seam,
    detect_flipped_kernel,
    detect_understated_noise,
    estimate_lower_bound,
    fit_bright_sources,
    refine_point_sources,
)
from ..priors import NoiseType
from ._analysis import DoubtFlags, MeasurementAnalysis, ResidualAnalysis
from ._super_resolution import SuperResolution

# Quantizing a smooth image leaves contours, which deconvolution amplifies like white noise that is this much larger.
_QUANTIZATION_CONTOUR_GAIN = 2.3

# Relative to the peak of the kernel. Richardson-Lucy diverges with larger negative values.
_MAX_NEGATIVE_LOBE = 0.02
# A source is saturated if at least this fraction of its light falls on saturated entries. It covers the entries at
# which its light exceeds the second fraction of the scene's.
_MIN_SATURATED_FRACTION = 0.1
_MAX_SOURCE_TO_SCENE_RATIO = 0.3

# Smallest height and width at which each check of the input is informative.
_MIN_LENGTH_FOR_FLIP_CHECK = 32
_MIN_LENGTH_FOR_SEAM_CHECK = 16
_MIN_LENGTH_FOR_NOISE_CHECK = 8

# If the image absorbs the noise, the residual loses its low frequencies, so adjacent entries are anticorrelated.
# Correct results on validation images stay above this correlation, less the given number of standard errors.
_MIN_RESIDUAL_CORRELATION = -0.12
_STANDARD_ERROR_COUNT = 2
_MAX_RESIDUAL_TO_NOISE_RATIO = 1.5
# A smaller residual, in normalized units, cannot indicate harmful noise.
_NEGLIGIBLE_RESIDUAL_RMS = 0.01
# With amplified noise, a result that is this much rougher than the measurement is also less accurate than it.
_MAX_ROUGHNESS_RATIO = 1.7


class Deconvolution(SuperResolution):
    """The model `y = k * x + noise`."""

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept convolutions without subsampling."""
        return super().accepts_operator(operator) and operator.psf is not None

    def separate_bright_sources(
        self, problem: NormalizedProblem, dynamic_range: DynamicRange | None, precision: Precision
    ) -> NormalizedProblem:
        """Start with the bright sources already deconvolved, and take the saturated ones out of the problem.

        The shape of a saturated source is too uncertain to be subtracted to the level of the noise. The entries that
        it covers are therefore excluded, and the prior fills in the scene behind it.
        """
        saturated_mask = problem.saturated_mask
        if (dynamic_range is None and saturated_mask is None) or not self._has_real_image_data or problem.y.ndim != 4:
            return problem
        kernel = self._convolution.kernel
        if kernel.amin() < -_MAX_NEGATIVE_LOBE * kernel.amax():
            return problem
        sigma = precision.rms_sigma * (
            1 if precision.relative_sigma is None else compute_peak(precision.relative_sigma)
        )
        sources, contrast = fit_bright_sources(self.operator, problem.y, problem.valid_mask, saturated_mask, sigma)
        if not sources.any():
            return problem

        if saturated_mask is not None:
            saturated_fraction = self.operator.adjoint(saturated_mask.to(sources))
            is_clipped = functional.max_pool2d(saturated_fraction, 5, 1, 2) > _MIN_SATURATED_FRACTION
            data_range = problem.y.amax((2, 3), keepdim=True) - problem.y.amin((2, 3), keepdim=True)
            layer = (sources - data_range.detach()).relu() * is_clipped
            layer_data = self.operator.forward(layer)
            scene_level = contrast + self.operator.forward(sources * ~is_clipped)
            problem = problem.exclude_covered_entries(layer_data > _MAX_SOURCE_TO_SCENE_RATIO * scene_level)
            problem = replace(problem, y=problem.y - layer_data, source_layer=layer)
            sources = sources - layer
        source_data = self.operator.forward(sources)
        scene_data = problem.y - source_data
        if problem.outliers is not None:
            scene_data = self.interpolate_missing(scene_data, problem.outliers.missing)
        return replace(
            problem, y=scene_data + source_data, initial_image=self.estimate_initial_image(scene_data) + sources
        )

    def get_min_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Allow for quantization contours, unless one photon is at least one quantization step."""
        quantization_sigma = analysis.problem.quantization_sigma
        contour_sigma = _QUANTIZATION_CONTOUR_GAIN * quantization_sigma
        shot_noise = analysis.noise.model.shot_noise
        if shot_noise is not None:
            contour_sigma = torch.where(compute_peak(shot_noise.gain) < quantization_sigma, contour_sigma, 0)
        return super().get_min_sigma(analysis).maximum(contour_sigma)

    def get_denoiser_lower_bound(self, analysis: MeasurementAnalysis, black_level: Tensor | None) -> Tensor | None:
        """Where there is no black level, estimate a bound that suppresses ringing around bright sources."""
        if analysis.dynamic_range is None:
            return black_level
        problem = analysis.problem
        sigma = analysis.precision.rms_sigma
        if analysis.precision.relative_sigma is not None:
            sigma = sigma * analysis.precision.relative_sigma
        bound = estimate_lower_bound(
            problem.y, problem.valid_mask, self._convolution.kernel, sigma, analysis.dynamic_range.weight
        )
        bound = bound / self.operator.constant_response.detach().mean((2, 3), keepdim=True)
        bound = bound.where(bound.isfinite(), -torch.inf)
        return bound if black_level is None else black_level.where(black_level.isfinite(), bound)

    def get_noise_type_weights(self, analysis: MeasurementAnalysis) -> dict[NoiseType, Tensor]:
        """Use the Poisson prior for photon counts."""
        return self._get_poisson_weights(analysis)

    def refine_image(self, x: Tensor, analysis: MeasurementAnalysis) -> Tensor:
        """Fit bright point sources to the photon counts."""
        shot_noise = analysis.noise.model.shot_noise
        if shot_noise is None or not self.operator.has_image_domain_output:
            return x
        return refine_point_sources(x, analysis.problem, shot_noise, self.estimate_initial_image)

    def is_kernel_flipped(self, analysis: MeasurementAnalysis, index: int) -> bool:
        """Compare the prediction errors of both orientations, on the mean of the channels."""
        problem = analysis.problem
        is_valid = problem.unsaturated_mask.expand_as(problem.y)[index].any(0)
        kernels = self._convolution.kernel.mean(1).expand(len(problem.y), -1, -1)
        image = problem.y[index].mean(0).where(is_valid, torch.nan)
        return self.operator.has_image_domain_output and is_kernel_flipped(image, kernels[index])

    def check_solution(self, analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> DoubtFlags:
        """Test for amplified noise and, in 2-D, for a flipped kernel, too small a `sigma` and a wrong boundary."""
        flags = {}
        if analysis.is_annealed:
            flags[Doubt.SHARPENED_NOISE] = self._detect_noise_amplification(analysis, fit)
        if self.operator.space.rank != 2:
            return flags
        y = analysis.problem.y
        rms_sigma = analysis.precision.rms_sigma
        kernel = self._convolution.kernel
        length = min(y.shape[2:])
        if length >= _MIN_LENGTH_FOR_FLIP_CHECK:
            flags[Doubt.FLIPPED_KERNEL] = detect_flipped_kernel(y, kernel, rms_sigma)
        if length >= _MIN_LENGTH_FOR_NOISE_CHECK:
            flags[Doubt.SIGMA_TOO_SMALL] = detect_understated_noise(y, rms_sigma)
        if length >= _MIN_LENGTH_FOR_SEAM_CHECK and self._convolution.has_closed_form:
            flags[Doubt.NOT_PERIODIC] = detect_boundary_seam(y, kernel)
        return flags

    @staticmethod
    def _detect_noise_amplification(analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> Tensor:
        """Flag images that are much rougher than their data while their residual is unlike the noise, shape (B,)."""
        problem = analysis.problem
        covariance = fit.neighbor_covariance
        if analysis.precision.relative_sigma is not None:
            # Only the high-variance entries matter here, so the residual is not whitened.
            covariance = compute_neighbor_covariance(fit.residual, problem.unsaturated_mask)
        variance = compute_masked_rms(fit.residual, problem.unsaturated_mask).square()
        if analysis.precision.correlation is not None:
            variance = fit.whitened_rms.square()
        min_correlation = _MIN_RESIDUAL_CORRELATION - _STANDARD_ERROR_COUNT / fit.residual[0].numel() ** 0.5
        is_anticorrelated = covariance < min_correlation * variance
        is_too_large = fit.whitened_rms > _MAX_RESIDUAL_TO_NOISE_RATIO * analysis.precision.rms_sigma
        negligible_rms = _NEGLIGIBLE_RESIDUAL_RMS * analysis.precision.whitening_gain
        is_suspect = (is_anticorrelated | is_too_large) & (fit.whitened_rms > negligible_rms)
        is_rough = compute_roughness(fit.image) > _MAX_ROUGHNESS_RATIO * compute_roughness(problem.y)
        is_amplified: Tensor = is_suspect.flatten() & is_rough
        return is_amplified
