"""JPEG compression."""

import functools

from deepinv.physics import Physics
from deepinv.utils import TensorList
from torch import Tensor

from ..operators import (
    JpegCompression,
    JpegFidelity,
    JpegOperator,
    LinearOperator,
    NoiseEstimate,
    NormalizedProblem,
    WhiteNoise,
    average_per_image,
    estimate_jpeg_noise,
    estimate_quantization_error,
)
from ..priors import Prior
from ..samplers import ScheduleModel
from ._analysis import MeasurementAnalysis
from ._denoising import Denoising
from ._modality import Modality
from ._nonlinear_schedules import select_schedule_model

# The noise level that the estimator for images finds in a noiseless JPEG, in multiples of the quantization error.
_ARTIFACT_NOISE_RATIO = 1.5


class Jpeg(Modality[JpegOperator]):
    """The model `y = decode(encode(x + noise))`, in which the noise precedes the compression."""

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept the converted form of `JpegCompression`."""
        return isinstance(operator, JpegOperator)

    @classmethod
    def convert_physics(
        cls, physics: Physics, y: Tensor | TensorList, like: Tensor
    ) -> tuple[JpegOperator, Tensor] | None:
        """Recover the quantized coefficients from the decoded image."""
        if not isinstance(physics, JpegCompression):
            return None
        if not isinstance(y, Tensor) or y.is_complex():
            raise TypeError("y is complex or a TensorList, but the output of JPEG compression is one real image.")
        y = y.to(like)
        return JpegOperator(physics, y, like), y

    @property
    def supports_cuda_graph(self) -> bool:
        """False, because the data step copies its constant matrices from the host."""
        return False

    @functools.cached_property
    def _quantization_error(self) -> Tensor:
        """The expected RMS error of `y` in the caller's units, shape (B, 1, 1, 1)."""
        return estimate_quantization_error(self.operator)

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Use the decoded image."""
        return y

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Take the lower of two estimates, since each mistakes something else for noise.

        The estimator for images responds to the compression artifacts, whose level is subtracted. The estimator for
        the coefficients responds to texture. The result is the white noise that explains the noise of the luma.
        """
        operator = self.operator
        pixel_estimate = Denoising(operator).estimate_noise(problem, contrast)
        pixel_model = pixel_estimate.independent_model or pixel_estimate.model
        pixel_variance = average_per_image(pixel_model.compute_sigma(problem.y / contrast).square())
        artifact_sigma = _ARTIFACT_NOISE_RATIO * problem.normalize_sigma(self._quantization_error) / contrast
        luma_gain = operator.transform.compute_noise_gains(operator.space.channels)[0]
        pixel_sigma = (pixel_variance - artifact_sigma.square()).relu().sqrt() / luma_gain
        coefficient_sigma = problem.normalize_sigma(estimate_jpeg_noise(operator)) / contrast
        return NoiseEstimate(WhiteNoise(pixel_sigma.minimum(coefficient_sigma)))

    def get_assumed_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Combine the quantization error and the noise."""
        variance = analysis.problem.normalize_sigma(self._quantization_error).square()
        return (variance + analysis.precision.rms_sigma.square()).sqrt()

    def build_fidelity(self, analysis: MeasurementAnalysis) -> JpegFidelity:
        """Constrain each coefficient to its interval. Of the noise model, only the RMS level is used."""
        return JpegFidelity(
            problem=analysis.problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            operator=self.operator,
            sigma=self.get_assumed_sigma(analysis),
        )

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Use the schedule that was fitted for JPEG with this number of channels."""
        return select_schedule_model(f"jpeg {self.get_prior_domain()}", prior, method_name)
