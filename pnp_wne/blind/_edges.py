"""Estimation of the latent image to which a kernel is fitted: piecewise constant, with only the strong edges."""

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from ..operators import compute_fast_length, compute_transfer_function

# Half-quadratic splitting multiplies its penalty by this factor in each iteration, and stops at the maximum.
_PENALTY_GROWTH = 2.0
_MAX_PENALTY = 300.0
# Number of iterations between updates of the unobserved data beyond the border.
_PADDING_UPDATE_INTERVAL = 2


def pad_periodic(y: Tensor, min_padding: int) -> Tensor:
    """Pad images at the bottom and right with a smooth transition to the opposite border, so that they are periodic.

    Args:
        y: Images, shape (N, H, W).
        min_padding: Minimum number of pixels to add on each axis. More are added to reach a fast FFT length.

    Returns:
        The padded images, with `y` at `[:, :H, :W]`.
    """
    for axis in (1, 2):
        length = y.shape[axis]
        padding = compute_fast_length(length + min_padding) - length
        phase = (torch.arange(padding, device=y.device) + 1) / (padding + 1) * torch.pi / 2
        weight = phase.sin().square()
        if axis == 1:
            weight = weight[:, None]
        first = y.narrow(axis, 0, 1)
        last = y.narrow(axis, length - 1, 1)
        y = torch.cat([y, last + (first - last) * weight], dim=axis)
    return y


def _compute_gradient_power(shape: torch.Size, device: torch.device) -> Tensor:
    """Compute the squared transfer function of the finite-difference gradient, on the `rfft2` grid of `shape`."""
    row_frequency = torch.fft.fftfreq(shape[0], device=device)[:, None]
    column_frequency = torch.fft.rfftfreq(shape[1], device=device)
    row_power: Tensor = (2 * (torch.pi * row_frequency).sin()).square()
    column_power: Tensor = (2 * (torch.pi * column_frequency).sin()).square()
    return row_power + column_power


def _backproject_strong_gradients(x: Tensor, squared_threshold: float) -> Tensor:
    """Compute `D' g` for images (N, H, W), where `g` is the periodic gradient `D x` after hard thresholding."""
    vertical = x.roll(-1, 1) - x
    horizontal = x.roll(-1, 2) - x
    is_edge = torch.addcmul(vertical.square(), horizontal, horizontal) >= squared_threshold
    vertical = vertical * is_edge
    horizontal = horizontal * is_edge
    return (vertical.roll(1, 1) - vertical).add_(horizontal.roll(1, 2)).sub_(horizontal)


def estimate_latent_image(y: Tensor, kernel: Tensor, l0_weight: float) -> Tensor:
    """Minimize `|k * x - y|^2 + l0_weight |grad x|_0` by half-quadratic splitting (Xu et al., CVPR 2013).

    The data beyond the border is unobserved, so it is periodically replaced by the prediction `k * x`.

    Args:
        y: Blurred images in normalized units, shape (N, H, W).
        kernel: The blur kernel `k`, shape (h, w).
        l0_weight: Cost of each pixel with a nonzero gradient.

    Returns:
        The estimate `x` on the domain of `pad_periodic`, whose corner `[:, :H, :W]` is aligned with `y`.
    """
    padded = pad_periodic(y, 2 * max(kernel.shape))
    fft_shape = padded.shape[1:]
    transfer_function = compute_transfer_function(kernel, fft_shape)
    kernel_power = transfer_function.abs().square()
    gradient_power = _compute_gradient_power(fft_shape, y.device)
    backprojected_data = transfer_function.conj() * rfft2(padded)

    x = padded
    penalty = 2 * l0_weight
    iteration = 0
    while penalty < _MAX_PENALTY:
        backprojected_gradients = _backproject_strong_gradients(x, l0_weight / penalty)
        numerator = rfft2(backprojected_gradients).mul_(penalty).add_(backprojected_data)
        spectrum = numerator.mul_((kernel_power + penalty * gradient_power).reciprocal_())
        x = irfft2(spectrum, fft_shape)
        penalty *= _PENALTY_GROWTH
        iteration += 1
        if iteration % _PADDING_UPDATE_INTERVAL == 0:
            padded = irfft2(spectrum * transfer_function, fft_shape)
            padded[:, : y.shape[1], : y.shape[2]] = y
            backprojected_data = transfer_function.conj() * rfft2(padded)
    return x
