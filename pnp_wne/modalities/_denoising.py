"""The identity operator."""

from typing import Literal

import torch
from torch import Tensor

from ..operators import LinearOperator, Masking, apply_ramp
from ..priors import NoiseType
from ._analysis import DoubtFlags, MeasurementAnalysis
from ._inpainting import Inpainting

# The camera prior's weight rises from 0 to 1 over this range of the probability that the noise is correlated.
_CAMERA_PRIOR_PROBABILITY_RANGE = (0.4, 0.6)


class Denoising(Inpainting):
    """The model `y = x + noise`.

    Unless the noise is a `CorrelatedNoise`, it is solved by one denoiser call, which sees interpolated values at
    outliers.
    """

    default_method = "hqs"
    allows_single_pass = True
    fits_interpolated_values = True

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept multiples of the identity."""
        return isinstance(operator, Masking) and operator.is_identity

    def check_input(self, y: Tensor) -> DoubtFlags:
        """Test nothing, because there is no mask that could be inverted."""
        return {}

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Use the measurement itself."""
        return self.operator.mask * y

    @property
    def _has_circulant_gram_matrix(self) -> bool:
        return True

    def get_default_method(self, analysis: MeasurementAnalysis) -> Literal["hqs", "admm"]:
        """Use ADMM for correlated noise in 2-D. Against HQS it gains 0.3 dB on photographs, and loses 2 on volumes."""
        if analysis.precision.correlation is not None and self.operator.space.rank == 2:
            return "admm"
        return self.default_method

    def get_noise_type_weights(self, analysis: MeasurementAnalysis) -> dict[NoiseType, Tensor]:
        """Use the Poisson prior for photon counts, and the camera prior for spatially correlated noise."""
        weights = self._get_poisson_weights(analysis)
        probability = analysis.noise.correlation_probability
        if isinstance(probability, torch.Tensor) and analysis.precision.correlation is None:
            weights["camera"] = apply_ramp(probability, *_CAMERA_PRIOR_PROBABILITY_RANGE)
        return weights
