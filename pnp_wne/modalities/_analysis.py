"""The records from which a modality takes its decisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._doubts import Doubt
from ..operators import DynamicRange, NoiseEstimate, NormalizedProblem, Precision

type DoubtFlags = Mapping[Doubt, Tensor]
"""For each doubt that was tested, a boolean tensor of shape (B,) that is true for the images that raise it."""


@dataclass(frozen=True, kw_only=True)
class NoiseWeighting:
    """How non-uniform noise is divided between the data term and the prior.

    Scaling both terms equally at each position leaves their balance unchanged. So where the measurement is aligned
    with the image, a weight on the data is equivalent to a factor on the denoiser's noise level.

    Attributes:
        data_weights: Weight of each entry in the data term, or None for uniform weights.
        sigma_profile: Factor on the denoiser's noise level at each pixel, shape (B, 1, *spatial); or None.
    """

    data_weights: Tensor | None = None
    sigma_profile: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class MeasurementAnalysis:
    """Everything that is derived from a measurement before the iteration, in normalized units.

    Attributes:
        problem: The normalized measurement, with its outliers and initial image.
        noise: The specified or estimated noise model.
        precision: The inverse covariance of that model on this measurement.
        weighting: Where that precision enters the iteration.
        dynamic_range: Statistics of bright sources, or None if there are none.
        is_annealed: The method follows a schedule of noise levels. The alternative is a sampler, which injects
            uniform noise and so supports neither a sigma profile nor range compression.
        input_doubts: Doubts that follow from the raw measurement alone.
    """

    problem: NormalizedProblem
    noise: NoiseEstimate
    precision: Precision
    weighting: NoiseWeighting
    dynamic_range: DynamicRange | None
    is_annealed: bool
    input_doubts: DoubtFlags = field(default_factory=dict)

    @property
    def background_contrast(self) -> Tensor:
        """`DynamicRange.background_contrast`, or 1 if there are no bright sources; shape (B, 1, ...)."""
        if self.dynamic_range is None:
            return torch.ones_like(self.precision.rms_sigma)
        return self.dynamic_range.background_contrast


@dataclass(frozen=True, kw_only=True)
class ResidualAnalysis:
    """How a reconstruction fits its measurement, in normalized units. Statistics have shape (B, 1, ...).

    Attributes:
        image: The reconstruction that is returned.
        misfit: RMS of `y - A image` over the usable entries.
        residual: `y - A x` for the denoiser's last output `x`. The final data step would hide a poor fit.
        whitened_rms: RMS of that residual after whitening.
        neighbor_covariance: Covariance of adjacent entries of the whitened residual.
        signal_rms: RMS of the measurement after subtracting that of a constant image.
    """

    image: Tensor
    misfit: Tensor
    residual: Tensor
    whitened_rms: Tensor
    neighbor_covariance: Tensor
    signal_rms: Tensor
