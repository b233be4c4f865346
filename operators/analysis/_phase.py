"""The low-frequency phase of a complex image."""

import torch
from torch import Tensor
from torch.fft import fftn, ifftn

from ..core import Space, broadcast_per_image, compute_peak, compute_power, to_complex

# Standard deviation of the Gaussian low-pass filter, in cycles per field of view.
_BANDWIDTH = 5.0
# Where there is no signal, this fraction of the brightest pixel sets the phase instead of rounding errors.
_REFERENCE_WEIGHT = 1e-3


def estimate_smooth_phase(x: Tensor, space: Space) -> Tensor:
    """Estimate the phase of `x` after a Gaussian low-pass filter, as in homodyne detection.

    The filter is centered on the echo, so it preserves the steep phase ramp that an off-center echo causes. See Noll
    et al., IEEE TMI 1991.

    Args:
        x: Complex images as pairs of real and imaginary channels, shape (B, 2 C, *spatial).
        space: The image space of `x`.

    Returns:
        Complex factors of magnitude 1, shape (B, C, *spatial).
    """
    # Dividing by the peak keeps the squares below from overflowing or underflowing.
    peak = compute_peak(x).clamp_min(torch.finfo(x.dtype).tiny)
    spectrum = fftn(to_complex(x), dim=space.axes)
    power = compute_power(spectrum / peak).sum(1, keepdim=True)
    for axis, frequency, length in zip(space.axes, space.compute_frequencies(x, half=False), space.size, strict=True):
        profile = power.sum([other_axis for other_axis in space.axes if other_axis != axis], keepdim=True)
        echo_frequency = frequency.flatten()[profile.argmax(axis, keepdim=True)]
        echo_frequency = torch.where(echo_frequency.abs() * length > _BANDWIDTH / 2, echo_frequency, 0)
        wrapped_offset = (frequency - echo_frequency + 0.5) % 1 - 0.5
        spectrum = spectrum * torch.exp(-(wrapped_offset * length / _BANDWIDTH).square() / 2)

    smoothed = ifftn(spectrum, dim=space.axes)
    brightest_index = compute_power(smoothed / peak).flatten(1).argmax(1, keepdim=True)
    brightest = broadcast_per_image(smoothed.flatten(1).gather(1, brightest_index), smoothed)
    angle = (smoothed + _REFERENCE_WEIGHT * brightest).angle()
    return torch.polar(torch.ones_like(angle), angle)
