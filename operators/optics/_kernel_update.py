"""One step of blur kernel estimation, given a partial estimate of the scene.

The remainder of the scene is modeled as Gaussian texture: `y = k * (x + texture) + noise`. At each frequency the
residual then has the variance `T |K|^2 + N`, where `T` and `N` are the power spectra of the texture and the noise.
Both the power of the residual and its correlation with `x` therefore carry information about `K`.
"""

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

from ..core import (
    Space,
    build_tukey_window,
    compute_fast_length,
    compute_power,
    compute_windowed_power_response,
    divide_or_zero,
)

_ADMM_STEP_COUNT = 60
_TEXTURE_FIT_STEP_COUNT = 4
# The texture spectrum has one free factor per cell of a polar grid with logarithmically spaced rings.
_RING_COUNT = 7
_SECTOR_COUNT = 6
# Radius of the innermost ring, in cycles per pixel.
_MIN_FREQUENCY = 0.02
# Natural logarithm of the ratio between the radii of the outermost and the innermost ring.
_LOG_FREQUENCY_RANGE = 3.6
# Weight of the power law in each cell, in frequency samples. A cell that the blur suppresses keeps the power law.
_POWER_LAW_WEIGHT = 3
# Added to the kernel's power response, because its estimated zeros are too uncertain to determine the data weights.
_POWER_RESPONSE_FLOOR = 0.05


def compute_transfer_function(kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """Compute the transfer function of a periodic convolution.

    Args:
        kernel: Shape (h, w), with its origin at index `(h // 2, w // 2)`.
        size: Image size (H, W), at least (h, w).

    Returns:
        The complex half spectrum, shape (H, W // 2 + 1).
    """
    padded = functional.pad(kernel, (0, size[1] - kernel.shape[1], 0, size[0] - kernel.shape[0]))
    spectrum: Tensor = rfft2(padded.roll([-(length // 2) for length in kernel.shape], (0, 1)))
    return spectrum


def _crop_around_origin(values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Crop a periodic 2-D array to `size`, moving its origin from index 0 to index `length // 2`."""
    return values.roll([length // 2 for length in size], (0, 1))[: size[0], : size[1]]


def _compute_windowed_spectrum(images: Tensor, window: Tensor) -> Tensor:
    """Return the orthonormal half spectra of (N, H, W) `images`, after removing their means and applying `window`."""
    spectrum: Tensor = rfft2((images - images.mean((1, 2), keepdim=True)) * window, norm="ortho")
    return spectrum


def _fit_texture_spectrum(
    periodogram: Tensor, power_response: Tensor, noise_variance: float, size: tuple[int, ...]
) -> Tensor:
    """Fit `T` in `periodogram = T * power_response + noise_variance`, as a power law times a factor per polar cell."""
    space = Space(1, size)
    row_frequency, column_frequency = space.compute_frequencies(periodogram)
    radius = space.compute_radial_frequency(periodogram).clamp_min(_MIN_FREQUENCY)
    ring = ((radius / _MIN_FREQUENCY).log() / _LOG_FREQUENCY_RANGE * (_RING_COUNT - 1)).round().long()
    sector = (column_frequency.atan2(row_frequency) / torch.pi * _SECTOR_COUNT).round().long() % _SECTOR_COUNT
    cell_index = (ring * _SECTOR_COUNT + sector).flatten()

    def sum_per_cell(values: Tensor) -> Tensor:
        return values.new_zeros(_RING_COUNT * _SECTOR_COUNT).index_add_(0, cell_index, values.flatten())

    power_law = radius**-2
    texture = power_law * (periodogram / power_law).sum() / power_response.sum()
    for _ in range(_TEXTURE_FIT_STEP_COUNT):
        model = texture * power_response + noise_variance
        weight = texture * power_response / model
        numerator = sum_per_cell(weight * periodogram / model) + _POWER_LAW_WEIGHT
        denominator = sum_per_cell(weight) + _POWER_LAW_WEIGHT
        texture = texture * (numerator / denominator)[cell_index].view_as(periodogram)
    return texture


def _compute_score_and_information(
    y: Tensor, x: Tensor, blurred: Tensor, kernel: Tensor, noise_variance: float
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the log likelihood with respect to `K`, and its Fisher information, as half spectra."""
    size = tuple(y.shape[1:])
    window = build_tukey_window(y)
    scene_spectrum = _compute_windowed_spectrum(x, window)
    residual_spectrum = _compute_windowed_spectrum(y - blurred, window)
    periodogram = compute_power(residual_spectrum).mean(0)
    power_response = compute_windowed_power_response(kernel, window) + _POWER_RESPONSE_FLOOR
    texture = _fit_texture_spectrum(periodogram, power_response, noise_variance, size)
    precision = (texture * power_response + noise_variance).reciprocal()

    correlation_term = (scene_spectrum.conj() * residual_spectrum).mean(0)
    variance_term = (periodogram * precision - 1).clamp_max(4) * texture * compute_transfer_function(kernel, size)
    score = precision * (correlation_term + variance_term)
    information = precision * (compute_power(scene_spectrum).mean(0) + texture.square() * precision * power_response)
    return score, information


def _solve_non_negative_quadratic(
    hessian_spectrum: Tensor, right_hand_side: Tensor, initial_kernel: Tensor, fft_shape: tuple[int, ...]
) -> Tensor:
    """Minimize `k' H k / 2 - right_hand_side' k` by ADMM, over non-negative `k` with the shape of `initial_kernel`.

    `H` is circulant on a grid of `fft_shape`, with the eigenvalues `hessian_spectrum`.
    """
    height, width = initial_kernel.shape
    padding = (0, fft_shape[1] - width, 0, fft_shape[0] - height)
    support = functional.pad(torch.ones_like(initial_kernel), padding)
    right_hand_side = functional.pad(right_hand_side, padding)
    penalty = hessian_spectrum.median().maximum(0.1 * hessian_spectrum.mean())
    inverse_spectrum = (hessian_spectrum + penalty).reciprocal()

    kernel = functional.pad(initial_kernel, padding)
    dual = (right_hand_side - irfft2(rfft2(kernel) * hessian_spectrum, fft_shape)) * (1 - support) / penalty
    for _ in range(_ADMM_STEP_COUNT):
        unconstrained = irfft2(rfft2(right_hand_side + penalty * (kernel - dual)) * inverse_spectrum, fft_shape) + dual
        kernel = unconstrained.relu() * support
        dual = unconstrained - kernel
    return kernel[:height, :width]


def update_kernel(y: Tensor, x: Tensor, blurred: Tensor, kernel: Tensor, noise_variance: float, ridge: float) -> Tensor:
    """Take one step of Fisher scoring over non-negative kernels.

    Args:
        y: Blurred data, shape (N, H, W).
        x: Current estimate of the scene, shape (N, H, W).
        blurred: `x` convolved with `kernel`, shape (N, H, W).
        kernel: Current estimate of the kernel, shape (h, w).
        noise_variance: Variance of the white noise in `y`.
        ridge: Weight of a penalty on the squared norm of the kernel, as a fraction of the mean curvature. It widens a
            kernel that is still too narrow.

    Returns:
        The new kernel, shape (h, w), with a sum of 1; or `kernel` if the new one would be all zeros.
    """
    size = tuple(y.shape[1:])
    height, width = kernel.shape
    score, information = _compute_score_and_information(y, x, blurred, kernel, noise_variance)

    # The quadratic model needs only the lags that can separate two entries of the kernel.
    fft_shape = (min(compute_fast_length(2 * height), size[0]), min(compute_fast_length(2 * width), size[1]))
    centered_lags = _crop_around_origin(irfft2(information + 0j, size), fft_shape)
    hessian_spectrum = rfft2(centered_lags.roll([-(length // 2) for length in fft_shape], (0, 1))).real.relu()
    gradient = _crop_around_origin(irfft2(score, size), kernel.shape)
    right_hand_side = gradient + irfft2(rfft2(kernel, fft_shape) * hessian_spectrum, fft_shape)[:height, :width]
    hessian_spectrum = hessian_spectrum + ridge * hessian_spectrum.mean()

    updated = _solve_non_negative_quadratic(hessian_spectrum, right_hand_side, kernel, fft_shape)
    total = updated.sum()
    return torch.where(total > 0, divide_or_zero(updated, total), kernel)
