"""A cheap prior for the part of a volume that lies far outside the field of view."""

import torch
from torch import Tensor

from ..samplers import Denoiser


def _apply_binomial_filter(x: Tensor) -> Tensor:
    """Convolve each spatial axis of (B, C, *spatial) images with [1, 2, 1] / 4, replicating the border."""
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        padded = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, length - 1, 1)], axis)
        x = (padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length)).add_(x, alpha=2).div_(4)
    return x


def restrict_to_window(denoiser: Denoiser, window: tuple[slice, ...]) -> Denoiser:
    """Apply a denoiser within a window, and a binomial filter elsewhere.

    With an unknown boundary, the unknowns extend beyond the measurement by the radius of the PSF, which for a
    widefield microscope is most of the volume. Distant voxels contribute only a smooth haze, so they need no network.

    Args:
        denoiser: The denoiser to wrap.
        window: One slice for each spatial axis.

    Returns:
        The wrapped denoiser.
    """
    index = (slice(None), slice(None), *window)

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        is_sigma_map = sigma[0].numel() > 1
        output = _apply_binomial_filter(x)
        output[index] = denoiser(x[index], sigma[index] if is_sigma_map else sigma)
        return output

    return denoise
