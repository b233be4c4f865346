"""The noise that is equivalent to an error in a blur kernel, estimated from the signal in the kernel's stopband."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fft import fftfreq, rfftfreq
from torch.nn import functional

from ..core import (
    Space,
    apply_ramp,
    build_tukey_window,
    compute_power_spectrum,
    compute_windowed_power_response,
    crop_center,
    divide_or_zero,
)

# In pixels per axis. The spectrum of a smaller image is too coarse for the fit.
_MIN_IMAGE_SIZE = 64
# The fitted band, in cycles per pixel.
_MIN_FREQUENCY = 0.06
_MAX_FREQUENCY = 0.45
# Kernel errors matter most where the prior and the data have similar weights, at about this many cycles per pixel.
_CROSSOVER_FREQUENCY = 0.2
# The scene's spectrum has one amplitude per cell of a polar grid whose rings are half an octave wide.
_RING_COUNT = 6
_SECTOR_COUNT = 12
_CROSSOVER_RING_INDEX = 3
# Within a cell, the scene's power decays with this power of the frequency.
_SPECTRAL_EXPONENT = 2.5
_FIT_STEP_COUNT = 6
# Each step to the next larger leakage must increase the log likelihood by this much.
_LEAKAGE_STEP_PENALTY = 3.0
# A zero of the kernel has a response below this fraction of the geometric mean around it. The fit requires that the
# second fraction of the frequencies are zeros.
_MAX_ZERO_RESPONSE_RATIO = 0.3
_MIN_ZERO_FRACTION = 0.01
# Gradient energy counts as concentrated if its median is below this fraction of its mean.
_MAX_CONCENTRATED_MEDIAN_RATIO = 0.02


def _fit_stopband_leakage(
    periodogram: Tensor, power_response: Tensor, noise_variance: Tensor, frequency: Tensor, angle: Tensor
) -> Tensor:
    """Fit `periodogram = scene * (power_response + leakage) + noise_variance`, and return `scene * leakage`.

    All arguments are 1-D, with one entry per frequency sample. The scene's spectrum is
    fitted by maximum likelihood for each of 12 candidate leakages. The result is the posterior mean over the
    candidates, at the crossover frequency.
    """
    ring = ((frequency / _CROSSOVER_FREQUENCY).log2() * 2).round().long() + _CROSSOVER_RING_INDEX
    sector = (angle / torch.pi * _SECTOR_COUNT).long() % _SECTOR_COUNT
    cell_index = ring.clamp(0, _RING_COUNT - 1) * _SECTOR_COUNT + sector
    leakages = torch.cat([periodogram.new_zeros(1), torch.logspace(-5, -1.5, 11).to(periodogram)])
    templates = (power_response + leakages[:, None]) * (_CROSSOVER_FREQUENCY / frequency) ** _SPECTRAL_EXPONENT
    polar_shape = (len(leakages), _RING_COUNT, _SECTOR_COUNT)

    def sum_per_cell(values: Tensor) -> Tensor:
        return values.new_zeros(len(leakages), _RING_COUNT * _SECTOR_COUNT).index_add(1, cell_index, values)

    amplitudes = divide_or_zero(sum_per_cell(periodogram.expand_as(templates)), sum_per_cell(templates))
    for _ in range(_FIT_STEP_COUNT):
        model = amplitudes[:, cell_index] * templates + noise_variance
        weights = templates / model
        amplitudes = amplitudes * divide_or_zero(sum_per_cell(weights * periodogram / model), sum_per_cell(weights))

    model = amplitudes[:, cell_index] * templates + noise_variance
    negative_log_likelihood = (model.log() + periodogram / model).sum(1)
    log_likelihood_ratio = -(negative_log_likelihood - negative_log_likelihood.min())
    # The prior suppresses any leakage that the data does not clearly require.
    leakage_steps = torch.arange(len(leakages), device=periodogram.device)
    posterior = (log_likelihood_ratio / _LEAKAGE_STEP_PENALTY - leakage_steps).softmax(0)
    scene_power = amplitudes.view(polar_shape)[:, _CROSSOVER_RING_INDEX].median(1).values
    return posterior @ (leakages * scene_power)


def estimate_kernel_error_variance(
    image: Tensor,
    kernel: Tensor,
    periodic: bool,
    noise_variances: Tensor,
    noise_spectrum: Callable[[Sequence[int]], Tensor] | None,
    usable: Tensor,
) -> Tensor:
    """Estimate the variance that an error in `kernel` adds to the noise of a blurred image.

    Args:
        image: Blurred data in normalized units, shape (C, H, W).
        kernel: The specified kernel, shape (C or 1, h, w).
        periodic: Whether the blur has periodic boundaries, so that the whole image needs no window.
        noise_variances: Variance of the independent noise at each pixel, shape (C, H, W).
        noise_spectrum: Returns the power of correlated noise in the luminance for a size, and replaces those; or None.
        usable: 1 at the measured pixels and 0 at the interpolated ones, shape (C, H, W).

    Returns:
        A scalar variance. It is zero for a constant image, one of less than 64 pixels along an axis, and a kernel
        without zeros, such as a Gaussian, whose error cannot be told from the spectrum of the scene.
    """
    crop = crop_center(image, kernel).mean(0)
    size = crop.shape
    if min(size) < _MIN_IMAGE_SIZE:
        return image.new_zeros(())
    window = torch.ones_like(crop) if periodic and size == image.shape[1:] else build_tukey_window(crop)
    # Interpolated and saturated regions fill the zeros of the kernel as an error in it would, so the window omits them.
    is_linear = (usable > 0) & (image < image.amax((1, 2), keepdim=True))
    defect_density = 1 - crop_center(is_linear, kernel).all(0, keepdim=True).to(crop)
    for _ in range(2):
        defect_density = functional.avg_pool2d(defect_density, 11, 1, 5)
    window = window * apply_ramp(defect_density[0], 0.05, 0.01).square()
    if window.square().mean() < 0.1:
        return image.new_zeros(())
    window = window / window.square().mean().sqrt()
    periodogram = compute_power_spectrum(crop, window)
    power_response = compute_windowed_power_response(kernel.mean(0), window)
    # A few bright points may cause most of the shot noise, so their weight in the window matters.
    noise_variance = (crop_center(noise_variances, kernel) * window.square()).mean().clamp_min(1e-8) / len(image)

    row_frequency, column_frequency = torch.meshgrid(
        fftfreq(size[0], device=crop.device).to(crop), rfftfreq(size[1], device=crop.device).to(crop), indexing="ij"
    )
    frequency = row_frequency.hypot(column_frequency)
    angle = column_frequency.atan2(row_frequency)
    # The frequency axes hold the image borders and the straight lines of buildings, which follow no power law.
    is_off_axis = row_frequency.abs().minimum(column_frequency) > 1.5 / min(size)
    is_fitted = (frequency > _MIN_FREQUENCY) & (frequency < _MAX_FREQUENCY) & is_off_axis
    is_fitted[::2] = False
    log_response = (power_response + 1e-5).log()
    padded_response = functional.pad(log_response[None], [min(size) // 16] * 4, mode="reflect")
    smoothed_response = functional.avg_pool2d(padded_response, (1, min(size) // 16 * 2 + 1), 1)
    smoothed_response = functional.avg_pool2d(smoothed_response, (min(size) // 16 * 2 + 1, 1), 1)[0]
    is_zero = is_fitted & ((log_response - smoothed_response).exp() < _MAX_ZERO_RESPONSE_RATIO)
    if is_zero.sum() < _MIN_ZERO_FRACTION * is_fitted.sum():
        return image.new_zeros(())
    noise_power = noise_variance.expand_as(periodogram)
    if noise_spectrum is not None:
        noise_power = noise_spectrum(size)[:, : periodogram.shape[1]] / len(image)
    # Indexing with the mask itself would synchronize a GPU with the host once for each tensor.
    indices = is_fitted.nonzero(as_tuple=True)
    variance = _fit_stopband_leakage(
        periodogram[indices], power_response[indices], noise_power[indices], frequency[indices], angle[indices]
    )
    return torch.where(crop.amax() == crop.amin(), 0, variance)


def _compute_blurred_gradient_energy(image: Tensor, kernel: Tensor) -> Tensor:
    """Return the squared gradient of a (C, H, W) image's channel mean, blurred by `abs(kernel)`, as (1, H, W)."""
    _, height, width = image.shape
    _, kernel_height, kernel_width = kernel.shape
    energy = torch.stack(torch.gradient(image.mean(0))).square().sum(0)[None, None]
    weights = kernel.abs().mean(0)
    padded_space = Space(1, (height + kernel_height, width + kernel_width))
    blurred = padded_space.ifft(padded_space.fft(energy) * padded_space.fft(weights / weights.sum())).relu()
    top = kernel_height // 2
    left = kernel_width // 2
    return blurred[0, :, top : top + height, left : left + width]


def compute_kernel_error_map(image: Tensor, kernel: Tensor) -> Tensor:
    """Compute the spatial distribution of the variance that an error in `kernel` causes.

    The error in the data is the kernel's error convolved with the scene, so it is largest near strong gradients. In a
    photograph those are nearly everywhere. In a star field they surround a few bright sources.

    Args:
        image: Blurred data, shape (C, H, W).
        kernel: The specified kernel, shape (C or 1, h, w).

    Returns:
        A factor for the result of `estimate_kernel_error_variance`: shape (1, H, W) if the gradients are
        concentrated, and otherwise the scalar 1.
    """
    central_energy = _compute_blurred_gradient_energy(crop_center(image, kernel), kernel)
    mean_energy = central_energy.mean()
    if central_energy.median() < _MAX_CONCENTRATED_MEDIAN_RATIO * mean_energy:
        return _compute_blurred_gradient_energy(image, kernel) / mean_energy
    return image.new_ones(())
