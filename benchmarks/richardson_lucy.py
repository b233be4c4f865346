"""Richardson-Lucy deconvolution with an unknown boundary, stopped at the iterate that is closest to the truth.

The iteration is `x <- x A'(y / (A x + b)) / A'1`. Read noise is modeled as a background `b`, added to the data too,
with as many photons as its variance (Snyder et al., 1993).
"""

import numpy as np
import torch
from torch import Tensor

from pnp_wne import diagnostics, operators
from pnp_wne.simulation import FloatArray

# The search for the best iterate ends after about this many iterations without improvement.
_MAX_STALLED_ITERATIONS = 10
# Exclusive upper bound on the iteration count for a volume.
_MAX_VOLUME_ITERATIONS = 1500
# FFT lengths for a volume are rounded up to a multiple of this.
_FFT_LENGTH_DIVISOR = 8


def deconvolve_image(
    operator: operators.ValidConvolution, y: Tensor, read_std: float, truth: Tensor
) -> tuple[Tensor, int]:
    """Deconvolve an image.

    Args:
        operator: The blur, from `operators.blur`.
        y: The measurement in photons, shape (1, C, H, W).
        read_std: Standard deviation of the read noise, in photons.
        truth: The sharp image in photons, with the shape of `y`.

    Returns:
        The best iterate, cropped to the shape of `y`, and its iteration number.
    """
    counts = (y + read_std**2).relu()
    background = max(read_std**2, 1e-9)
    sensitivity = operator.A_adjoint(torch.ones_like(counts)).clamp_min(1e-4)
    x = torch.full_like(sensitivity, max(float(y.mean()), 1e-3))

    best_image = operator.crop(x)
    best_iteration = 0
    iteration = 0
    while iteration < best_iteration + _MAX_STALLED_ITERATIONS:
        ratio = counts / (operator.A(x).relu() + background)
        x = x * operator.A_adjoint(ratio).relu() / sensitivity
        iteration += 1
        image = operator.crop(x)
        if diagnostics.psnr(image, truth) > diagnostics.psnr(best_image, truth):
            best_image = image
            best_iteration = iteration
    return best_image, best_iteration


def _compute_transfer_function(psf: FloatArray, fft_shape: list[int]) -> Tensor:
    """Compute the `rfftn` of a centered PSF (Z, Y, X) that is zero-padded to `fft_shape`."""
    padding = [(0, fft_length - length) for fft_length, length in zip(fft_shape, psf.shape, strict=True)]
    shifts = [-(length // 2) for length in psf.shape]
    centered_at_origin = np.roll(np.pad(psf, padding), shifts, (0, 1, 2))
    transfer_function: Tensor = torch.fft.rfftn(torch.from_numpy(centered_at_origin).float())
    return transfer_function


def deconvolve_volume(psf: FloatArray, y: FloatArray, read_std: float, truth: FloatArray) -> tuple[FloatArray, int]:
    """Deconvolve a volume.

    Args:
        psf: The point spread function, with three odd lengths, summing to 1.
        y: The measurement in photons, shape (Z, Y, X).
        read_std: Standard deviation of the read noise, in photons.
        truth: The sharp volume in photons, with the shape of `y`.

    Returns:
        The best iterate, cropped to the shape of `y`, and its iteration number.
    """
    padded_shape = np.add(truth.shape, psf.shape)
    fft_shape = (np.ceil(padded_shape / _FFT_LENGTH_DIVISOR).astype(int) * _FFT_LENGTH_DIVISOR).tolist()
    observed = tuple(slice(length) for length in truth.shape)
    transfer_function = _compute_transfer_function(psf, fft_shape)
    adjoint_transfer_function = transfer_function.conj().resolve_conj()

    def apply_filter(x: Tensor, response: Tensor) -> Tensor:
        filtered: Tensor = torch.fft.irfftn(torch.fft.rfftn(x, fft_shape) * response, fft_shape).relu_()
        return filtered

    background = read_std**2
    counts = torch.from_numpy(y + background).float().relu()
    sensitivity = apply_filter(torch.ones_like(counts), adjoint_transfer_function).clamp_min(1e-3)
    x = torch.full(fft_shape, float(y.mean()))

    best_volume = y
    best_error = np.inf
    best_iteration = 0
    for iteration in range(1, _MAX_VOLUME_ITERATIONS):
        ratio = counts / (apply_filter(x, transfer_function)[observed] + background)
        x = x * apply_filter(ratio, adjoint_transfer_function) / sensitivity
        volume = x[observed].numpy()
        error = float(((volume - truth) ** 2).mean())
        if error < best_error:
            best_volume = volume.copy()
            best_error = error
            best_iteration = iteration
        elif iteration > best_iteration + _MAX_STALLED_ITERATIONS:
            break
    return best_volume, best_iteration
