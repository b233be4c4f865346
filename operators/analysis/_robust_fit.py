"""Deconvolution with a robust data term, whose residual holds what no image can explain."""

import torch
from torch import Tensor
from torch.nn import functional

from ..core import Space, compute_power

_STEP_COUNT = 30
# ADMM penalty of the gradients relative to that of the data, divided by the weight of the total variation.
_GRADIENT_PENALTY = 0.3


def fit_robustly(
    y: Tensor,
    weights: Tensor,
    kernels: Tensor,
    *,
    smoothness: float,
    is_relative: bool,
    largest_scale: Tensor,
    smallest_scale: Tensor,
) -> Tensor:
    """Minimize `|weights (k * x - y)|_1 + smoothness |grad x|_1` with periodic boundaries, and return `k * x`.

    Both terms are proportional to the amplitude of a feature, so only its shape decides whether it is fitted (Chan and
    Esedoglu, SIAM J. Appl. Math. 2005). The blurred image of a point costs `4 smoothness` times its flux, and is fitted
    however bright it is. A feature that is sharper than the kernel needs an oscillating `x`, and stays in the residual.

    The solver is ADMM. Its soft threshold falls geometrically, so that features of every amplitude converge.

    Args:
        y: Finite data, shape (N, H, W).
        weights: 1 at the entries to fit and 0 elsewhere, with the shape of `y`.
        kernels: Blur kernels of unit sum, shape (N, h, w).
        smoothness: The weight of the total variation, below 0.25.
        is_relative: Weight the total variation at each pixel by the fraction of its flux that is measured, so that a
            source beyond the border is fitted too.
        largest_scale: The first threshold, shape (N, 1, 1).
        smallest_scale: The last threshold, shape (N, 1, 1).

    Returns:
        The fitted data, with the shape of `y`.
    """
    grid = Space(1, tuple(y.shape[1:]))
    padded_kernels = functional.pad(kernels, (0, y.shape[2] - kernels.shape[2], 0, y.shape[1] - kernels.shape[1]))
    transfer = grid.fft(padded_kernels.roll([-(length // 2) for length in kernels.shape[1:]], (1, 2)))
    laplacian = sum((2 * torch.sin(torch.pi * frequency)).square() for frequency in grid.compute_frequencies(y))
    gradient_penalty = _GRADIENT_PENALTY * smoothness
    inverse_normal = (compute_power(transfer) + gradient_penalty * laplacian).reciprocal()
    data_filter = inverse_normal * transfer.conj()
    gradient_filter = gradient_penalty * inverse_normal
    decay = (smallest_scale / largest_scale) ** (1 / (_STEP_COUNT - 1))

    coverage = grid.ifft(transfer.conj() * grid.fft(weights)).clamp(0, 1) if is_relative else 1
    x = y
    fitted = grid.ifft(transfer * grid.fft(y))
    threshold = largest_scale
    data_dual = torch.zeros_like(y)
    gradient_dual = y.new_zeros(2, *y.shape)
    for _ in range(_STEP_COUNT):
        data_target = fitted + data_dual
        data_dual = (data_target - y).clamp(-threshold, threshold) * weights
        gradient_target = torch.stack([x.roll(-1, 1), x.roll(-1, 2)]) - x + gradient_dual
        gradient_threshold = threshold / _GRADIENT_PENALTY * coverage
        gradient_dual = gradient_target.clamp(-gradient_threshold, gradient_threshold)
        vertical, horizontal = gradient_target.sub(gradient_dual, alpha=2)
        divergence = vertical.roll(1, 1) - vertical + horizontal.roll(1, 2) - horizontal
        spectrum = data_filter * grid.fft(data_target.sub(data_dual, alpha=2)) + gradient_filter * grid.fft(divergence)
        x = grid.ifft(spectrum)
        fitted = grid.ifft(transfer * spectrum)
        threshold = decay * threshold
        data_dual = decay * data_dual
        gradient_dual = decay * gradient_dual
    return fitted
