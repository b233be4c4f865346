"""What all modalities share whose measurement is itself an image."""

import torch
from torch import Tensor

from ..operators import (
    MIN_RELATIVE_SIGMA,
    DynamicRange,
    LinearOperator,
    NoiseEstimate,
    NoiseModel,
    NormalizedProblem,
    Outliers,
    Precision,
    WhiteNoise,
    broadcast_per_image,
    compute_local_mean,
    compute_neighbor_covariance,
    detect_outliers,
    divide_or_zero,
    estimate_batch_image_noise,
    estimate_batch_noise_floor,
    estimate_dynamic_range,
    fill_by_pyramid,
)
from ..priors import NoiseType
from ._analysis import MeasurementAnalysis, NoiseWeighting
from ._modality import Modality

_MIN_LENGTH_FOR_LOCAL_MEAN = 3


class ImageDomainModality[OperatorT: LinearOperator](Modality[OperatorT]):
    """A modality in which each entry of `y` shows the image near the same position.

    A kernel that removes the mean, such as a derivative, breaks this correspondence. The methods that rely on it then
    use the defaults of `Modality`.
    """

    @property
    def _has_real_image_data(self) -> bool:
        """Whether `y` resembles a real-valued image."""
        return self.operator.has_image_domain_output and not self.operator.space.is_complex

    @property
    def can_fuse_measurement(self) -> bool:
        """Whether `y` is a real image with no unobserved entries."""
        return self._has_real_image_data and bool(self.operator.observed.all())

    def detect_outliers(self, y: Tensor) -> Outliers | None:
        """Find non-finite, no-data, hot, dead, blank and saturated pixels."""
        return detect_outliers(y, self.operator.observed, is_image=self._has_real_image_data, psf=self.operator.psf)

    def interpolate_missing(self, y: Tensor, missing_mask: Tensor) -> Tensor:
        """Fill missing pixels from their neighbors."""
        if not self.operator.has_image_domain_output:
            return super().interpolate_missing(y, missing_mask)
        weights = (self.operator.observed & ~missing_mask).to(y)
        return torch.where(missing_mask, fill_by_pyramid(weights * y, weights), y)

    def _get_entry_gains(self, problem: NormalizedProblem) -> Tensor:
        """Return the factor by which each entry of `y` attenuates the image; zero where it is invalid."""
        return problem.valid_mask

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Estimate white, Poisson-Gaussian or spatially varying noise from patches of the measurement."""
        y = problem.remove_phase(problem.y).detach() / contrast
        gains = self._get_entry_gains(problem)
        if self.operator.space.is_complex:
            sigma = estimate_batch_noise_floor(y, gains).nan_to_num(posinf=0)
            return NoiseEstimate(WhiteNoise(broadcast_per_image(sigma, y)))
        return estimate_batch_image_noise(
            y,
            gains,
            self.operator.psf,
            is_periodic=self.operator.has_closed_form,
            has_camera_prior=self.allows_single_pass,
        )

    def estimate_noiseless_measurement(self, problem: NormalizedProblem, noise_model: NoiseModel) -> Tensor:
        """Use the local mean, because a single count is a poor estimate of its own variance."""
        if self.operator.has_image_domain_output and min(problem.y.shape[2:]) >= _MIN_LENGTH_FOR_LOCAL_MEAN:
            return compute_local_mean(problem.y.detach(), self.operator.observed)
        return super().estimate_noiseless_measurement(problem, noise_model)

    def _needs_data_weights(self, noise_model: NoiseModel) -> bool:
        """Return whether the data step could spread high-variance noise into regions of low variance."""
        # Signal-dependent noise follows the blurred image, so its variance has no edges to spread across.
        return not noise_model.is_signal_dependent

    def get_noise_weighting(self, noise_model: NoiseModel, precision: Precision) -> NoiseWeighting:
        """Prefer a sigma profile, which keeps the data step fast. Where weights are needed, use half of each."""
        weights = precision.weights
        if weights is None or precision.relative_sigma is None or not self.operator.has_image_domain_output:
            return super().get_noise_weighting(noise_model, precision)
        channel_profiles = self.estimate_initial_image(precision.relative_sigma * self.operator.constant_response)
        profile = channel_profiles.square().mean(1, keepdim=True).sqrt()
        if not self._needs_data_weights(noise_model):
            return NoiseWeighting(sigma_profile=profile)
        # The weights are bounded, and the profile accounts for the remainder.
        return NoiseWeighting(
            data_weights=weights.sqrt(), sigma_profile=profile * profile.clamp_min(MIN_RELATIVE_SIGMA).rsqrt()
        )

    def estimate_dynamic_range(
        self, problem: NormalizedProblem, rms_sigma: Tensor, relative_sigma: Tensor | None
    ) -> DynamicRange | None:
        """Detect bright sources in 2-D images. In volumes, thin lines would count as such and lose up to 3 dB."""
        if not self._has_real_image_data or self.operator.space.rank > 2:
            return None
        return estimate_dynamic_range(problem.initial_image, rms_sigma, relative_sigma)

    def get_black_level(self, analysis: MeasurementAnalysis) -> Tensor | None:
        """Return the brightest constant image whose measurement nowhere exceeds the noise model's lower bound."""
        bound = analysis.noise.model.get_lower_bound()
        if bound is None or not self._has_real_image_data:
            return None
        response = self.operator.constant_response.expand_as(analysis.problem.y)
        is_bounded = bound.isfinite()
        levels = torch.where(response > 0, divide_or_zero(bound.where(is_bounded, 0), response), torch.inf)
        return levels.where(is_bounded, -torch.inf).amin(self.operator.space.axes, keepdim=True)

    def _get_poisson_weights(self, analysis: MeasurementAnalysis) -> dict[NoiseType, Tensor]:
        """Give the Poisson prior a weight of 1 in the images that count photons, and 0 in the others."""
        shot_noise = analysis.noise.model.shot_noise
        if shot_noise is None or not self.operator.has_image_domain_output:
            return {}
        rms_sigma = analysis.precision.rms_sigma
        max_gain = (shot_noise.gain + torch.zeros_like(rms_sigma)).amax((1, *self.operator.space.axes), keepdim=True)
        return {"poisson": (max_gain > 0).to(rms_sigma)}

    def compute_neighbor_covariance(self, residual: Tensor, mask: Tensor) -> Tensor | None:
        """Compute the covariance of adjacent pixels."""
        return compute_neighbor_covariance(residual, mask) if self._has_real_image_data else None
