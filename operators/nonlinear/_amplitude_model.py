"""The mean and the variance of noisy intensities after a square root."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..core import average_per_image, broadcast_per_image
from ..noise import NoiseModel, Precision
from ._nonlinear_problem import NonlinearProblem

# The noise floor is the intensity that equals its own noise level: one photon, or the read noise.
_NOISE_FLOOR_ITERATION_COUNT = 6
# In multiples of the noise floor: the offset under the square root (Anscombe, Biometrika 1948); the uncertainty of an
# intensity that the initial image predicts, which bounds its weight; and the smallest positive value of photon counts.
_ROOT_OFFSET = 3 / 8
_INTENSITY_UNCERTAINTY = 0.1
_MIN_COUNT_STEP = 0.3
# Relative to the mean intensity. It bounds the derivative of the square root for noiseless data.
_MIN_ROOT_OFFSET = 1e-6
# The approximate variance of the root may use at most this fraction of its mean square.
_MAX_VARIANCE_FRACTION = 0.5
# In standard deviations. A more distant clipping level has no effect.
_MAX_CLIPPING_DISTANCE = 8


@dataclass(frozen=True, kw_only=True)
class _RootTransform:
    """The function `sqrt(max(y, clipping_level) + offset)` of intensities `y` with the noise of `noise_model`.

    Attributes:
        noise_model: The noise, in normalized units.
        offset: A positive offset that broadcasts against `y`.
        clipping_level: At least `-offset`; broadcasts against `y`.
        is_clipped: Whether `y` can fall below `clipping_level`, shape (B, 1, ...). Photon counts cannot.
    """

    noise_model: NoiseModel
    offset: Tensor
    clipping_level: Tensor
    is_clipped: Tensor

    def compute_moments(self, intensity: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the result, from a censored Gaussian and the delta method."""
        sigma = self.noise_model.compute_sigma(intensity).maximum(_MIN_ROOT_OFFSET * self.offset)
        distance = ((intensity - self.clipping_level) / sigma).clamp_max(_MAX_CLIPPING_DISTANCE)
        distance = distance.where(self.is_clipped, _MAX_CLIPPING_DISTANCE)
        clipped_fraction = torch.special.ndtr(-distance)
        density = torch.exp(-distance.square() / 2) / math.sqrt(2 * math.pi)
        mean_square = intensity + self.offset + sigma * (density - distance * clipped_fraction)
        variance = ((1 - clipped_fraction) * sigma).square() / (4 * mean_square)
        variance = variance.minimum(_MAX_VARIANCE_FRACTION * mean_square)
        return (mean_square - variance).sqrt(), variance


@dataclass(frozen=True, kw_only=True)
class AmplitudeModel:
    """The measurement of phase retrieval after a square root, which nearly stabilizes the variance of shot noise.

    Least squares has far fewer local minima on amplitudes than on intensities (Yeh et al., Optics Express 2015). The
    model includes the bias of the root, and of the clipping of negative intensities by the detector or by the root.

    Attributes:
        problem: The problem on the intensities.
        transform: The square root.
        amplitude: The transformed measurement.
        precision: Its inverse variances, evaluated at the initial image.
    """

    problem: NonlinearProblem
    transform: _RootTransform
    amplitude: Tensor
    precision: Precision

    @classmethod
    def from_noise_model(cls, problem: NonlinearProblem, noise_model: NoiseModel) -> Self:
        """Propagate a model of the noise in the intensities, in normalized units, to the amplitudes.

        Raises:
            ValueError: The model has a black level, which the operator would have to add to the intensities.
        """
        if noise_model.shot_noise is not None and noise_model.shot_noise.offset.any():
            raise ValueError(
                "The offset in sigma is not 0, but phase retrieval has no black level: subtract it from y."
            )
        y = problem.y.detach()
        mean_intensity = average_per_image(y.relu())
        min_offset = _MIN_ROOT_OFFSET * mean_intensity
        noise_floor = mean_intensity
        for _ in range(_NOISE_FLOOR_ITERATION_COUNT):
            noise_floor = noise_model.compute_sigma(noise_floor)
        offset = _ROOT_OFFSET * noise_floor + min_offset

        min_value = broadcast_per_image(y.flatten(1).amin(1), y)
        min_magnitude = broadcast_per_image(y.abs().where(y != 0, torch.inf).flatten(1).amin(1), y)
        transform = _RootTransform(
            noise_model=noise_model,
            offset=offset,
            clipping_level=min_value.clamp_max(0).maximum(min_offset - offset),
            is_clipped=min_magnitude < _MIN_COUNT_STEP * average_per_image(noise_floor),
        )
        # Weights from the measured intensities would be correlated with their noise.
        intensity = problem.predict_measurement(problem.reference_image).detach()
        _, variance = transform.compute_moments(intensity + _INTENSITY_UNCERTAINTY * noise_floor)
        return cls(
            problem=problem,
            transform=transform,
            amplitude=(problem.y.maximum(transform.clipping_level) + offset).sqrt(),
            precision=Precision.from_sigma_map(variance.sqrt() * (noise_floor > 0), problem.valid_mask),
        )

    def predict_amplitude(self, x: Tensor) -> Tensor:
        """Compute the expected value of `amplitude` for normalized images (B, C, *spatial)."""
        return self.transform.compute_moments(self.problem.predict_measurement(x))[0]
