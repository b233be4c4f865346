"""Attenuation of bright sources before the denoiser, which is undone after it.

A network leaks a small fraction of each value, and of each noise level, across its receptive field. Next to a source
that is thousands of times the noise, that leakage erases dim sources and causes ringing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ..operators import DynamicRange
from ..samplers import Denoiser

# Largest ratios of an intensity, and of a noise level, to the background's noise level that pass unattenuated.
# Both were chosen on simulated star fields.
_MAX_INTENSITY_RATIO = 100
_MAX_SIGMA_RATIO = 6
# Relative to the background contrast. With a lower noise level the whole image would be attenuated.
_MIN_RELATIVE_SIGMA = 1e-3
# Sum of the weights of `_reduce_neighborhood` under addition.
_NEIGHBORHOOD_WEIGHT = 16**2


def _reduce_neighborhood(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce each 5 x 5 neighborhood of (B, C, H, W) images, by combining adjacent pixels four times per axis."""
    x = functional.pad(x, [2] * 4, mode="replicate")
    for axis in (2, 3):
        for _ in range(4):
            length = x.shape[axis] - 1
            x = combine(x.narrow(axis, 0, length), x.narrow(axis, 1, length))
    return x


@dataclass(frozen=True, kw_only=True)
class RangeCompression:
    """A smooth attenuation about the background level, which equals 1 except around bright sources.

    Attributes:
        background: Background level of each channel in normalized units, shape (B, C, 1, 1).
        sigma_profile: Factor on the noise level at each pixel; broadcasts against the image.
        sensitivity: `DynamicRange.weight` divided by the background's value of `sigma_profile`.
        min_sigma: Lower bound on the noise level from which the attenuation is computed.
    """

    background: Tensor
    sigma_profile: Tensor
    sensitivity: Tensor
    min_sigma: Tensor

    @classmethod
    def from_dynamic_range(cls, dynamic_range: DynamicRange, sigma_profile: Tensor | None) -> Self:
        """Build the compression for a batch.

        Args:
            dynamic_range: Statistics of the batch.
            sigma_profile: Factor on the noise level at each pixel, or None for white noise.

        Returns:
            The compression.
        """
        if sigma_profile is None:
            sigma_profile = torch.ones_like(dynamic_range.weight)
        return cls(
            background=dynamic_range.background,
            sigma_profile=sigma_profile,
            sensitivity=dynamic_range.weight / dynamic_range.background_relative_sigma,
            min_sigma=_MIN_RELATIVE_SIGMA * dynamic_range.background_contrast * sigma_profile,
        )

    def wrap_denoiser(self, denoiser: Denoiser) -> Denoiser:
        """Apply the attenuation around a denoiser.

        Args:
            denoiser: A denoiser that accepts a map of noise levels.

        Returns:
            A denoiser whose `sigma` argument already includes `sigma_profile`.
        """

        def denoise_compressed(x: Tensor, sigma: Tensor) -> Tensor:
            foreground = x - self.background
            with torch.no_grad():
                threshold = _MAX_INTENSITY_RATIO * sigma.maximum(self.min_sigma).clamp_min(1e-9)
                ratio = (foreground.abs().amax(1, keepdim=True) / threshold).clamp_min(1 / _MAX_SIGMA_RATIO)
                excess = _reduce_neighborhood(ratio * self.sigma_profile, torch.maximum) * self.sensitivity
                # The local geometric mean of sqrt(1 + excess^2).
                log_sum = _reduce_neighborhood(excess.square_().log1p_(), torch.add)
                attenuation = log_sum.div_(2 * _NEIGHBORHOOD_WEIGHT).exp_()
            return self.background.addcmul(attenuation, denoiser(foreground / attenuation, sigma / attenuation))

        return denoise_compressed
