"""Windowed image statistics: local means and periodograms."""

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

from ._reductions import compute_power, divide_or_zero

# The central crop for testing a kernel spans at least this many pixels, and this many kernel lengths.
_MIN_CROP_LENGTH = 256
_MIN_CROP_TO_KERNEL_RATIO = 4
# Fraction of each axis that the Tukey window tapers.
_TAPER_FRACTION = 0.4


def compute_local_mean(x: Tensor, valid_mask: Tensor) -> Tensor:
    """Average the valid pixels around each pixel, with a triangular window that is five pixels wide.

    Args:
        x: Finite batch (B, C, H, W) or (B, C, D, H, W).
        valid_mask: Mask that broadcasts against `x`.

    Returns:
        The means, with the shape of `x`; 0 where the window contains no valid pixel.
    """
    pool = {2: functional.avg_pool2d, 3: functional.avg_pool3d}[x.ndim - 2]

    def apply_window(values: Tensor) -> Tensor:
        return pool(pool(values, kernel_size=3, stride=1, padding=1), kernel_size=3, stride=1, padding=1)

    weights = valid_mask.to(x).expand_as(x)
    return divide_or_zero(apply_window(weights * x), apply_window(weights))


def crop_center(image: Tensor, kernel: Tensor) -> Tensor:
    """Crop the central region of an image that suffices for testing a blur kernel against it.

    Args:
        image: Tensor (..., H, W).
        kernel: Tensor (..., h, w).

    Returns:
        A view of `image` with at most `max(256, 4 h, 4 w)` rows and columns.
    """
    length = max(_MIN_CROP_LENGTH, _MIN_CROP_TO_KERNEL_RATIO * max(kernel.shape[-2:]))
    top = max(0, (image.shape[-2] - length) // 2)
    left = max(0, (image.shape[-1] - length) // 2)
    return image[..., top : top + length, left : left + length]


def build_tukey_window(like: Tensor) -> Tensor:
    """Build a separable 2-D Tukey window with a mean square of 1.

    Args:
        like: Tensor (..., H, W) that determines the size, dtype and device.

    Returns:
        Window (H, W).
    """

    def build_profile(length: int) -> Tensor:
        positions = torch.linspace(-1, 1, length + 2, dtype=like.dtype, device=like.device)[1:-1]
        ramp = ((1 - positions.abs()) / _TAPER_FRACTION).clamp_max(1)
        return (ramp * torch.pi / 2).sin().square()

    window = torch.outer(build_profile(like.shape[-2]), build_profile(like.shape[-1]))
    return window / window.square().mean().sqrt()


def compute_power_spectrum(image: Tensor, window: Tensor) -> Tensor:
    """Compute the windowed periodogram of each plane, after subtracting its mean.

    Args:
        image: Real tensor (..., H, W).
        window: Window (H, W) with a mean square of 1.

    Returns:
        Half spectrum (..., H, W // 2 + 1). For white noise its expected value is the variance.
    """
    centered = image - image.mean((-2, -1), keepdim=True)
    return compute_power(rfft2(centered * window, norm="ortho"))


def compute_windowed_power_response(kernel: Tensor, window: Tensor) -> Tensor:
    """Compute the expected `compute_power_spectrum` of unit white noise that is filtered by a kernel.

    It differs from the squared transfer function by spectral leakage, which fills the zeros.

    Args:
        kernel: Tensor (..., h, w).
        window: Window (H, W) with a mean square of 1.

    Returns:
        Half spectrum (..., H, W // 2 + 1).
    """
    window_autocorrelation = irfft2(compute_power(rfft2(window, norm="ortho")), window.shape)
    kernel_autocorrelation = irfft2(compute_power(rfft2(kernel, window.shape)), window.shape)
    response: Tensor = rfft2(kernel_autocorrelation * window_autocorrelation).real.relu()
    return response
