"""Coarse-to-fine estimation of a kernel. The constants were tuned on simulated camera shake."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

from ..operators import compute_transfer_function, update_kernel
from ._edges import estimate_latent_image

# Ratio of the resolutions of successive pyramid levels.
_SCALE_STEP = 2**0.5
# Maximum kernel size at the coarsest level, in pixels.
_COARSEST_KERNEL_SIZE = 5
# Zeros around the kernel's support into which it can grow in one iteration, in pixels.
_SUPPORT_MARGIN = 2

# Each range is (initial, final). The value is annealed geometrically over this number of finest levels.
_ANNEALED_LEVEL_COUNT = 3
_RIDGE_WEIGHT_RANGE = (0.15, 0.01)
# Standard deviation that is added to the noise, to account for errors in the latent image.
_MODEL_ERROR_RANGE = (0.03, 0.001)

# The support is where the kernel, smoothed by a Gaussian of this many pixels, exceeds this fraction of its peak.
_SUPPORT_SMOOTHING_STD = 0.7
_SUPPORT_THRESHOLD = 0.022
# Connected components of the support with less than this fraction of the kernel's sum are removed.
_MIN_COMPONENT_MASS = 0.03


class PyramidSettings(NamedTuple):
    """The settings in which the runs of `fit_kernel_coarse_to_fine` differ.

    Attributes:
        l0_weight_range: The initial and the final cost of an edge pixel in the latent image.
        iterations_per_level: The number of alternations at each resolution.
    """

    l0_weight_range: tuple[float, float]
    iterations_per_level: int


ALL_EDGES = PyramidSettings(l0_weight_range=(0.004, 0.0006), iterations_per_level=10)
"""The settings that suit most photographs."""

STRONG_EDGES = PyramidSettings(l0_weight_range=(0.012, 0.001), iterations_per_level=6)
"""Settings for smooth and textured scenes, whose weak edges mislead the coarse levels."""


def _clean_kernel(kernel: Tensor, margin: int, max_size: int, zoom: float = 1) -> Tensor:
    """Remove a kernel's small entries and isolated components, then center, resample and normalize it.

    Args:
        kernel: Shape (h, w).
        margin: Number of pixels to keep around the support.
        max_size: Maximum height and width of the result, in pixels.
        zoom: Upsampling factor.

    Returns:
        A positive kernel of odd height and width, summing to 1.
    """
    values = kernel.double().numpy(force=True)
    smoothed = ndimage.gaussian_filter(values, _SUPPORT_SMOOTHING_STD, mode="constant")
    labels, component_count = ndimage.label(smoothed > _SUPPORT_THRESHOLD * smoothed.max(), np.ones((3, 3)))
    masses = np.append(0, ndimage.sum_labels(values, labels, range(1, component_count + 1)))
    is_retained = masses >= min(_MIN_COMPONENT_MASS, masses.max())
    values = values * is_retained[labels]

    support = np.argwhere(values > 0)
    center = np.rint((support.min(0) + support.max(0)) / 2)
    if zoom != 1:
        # The data does not determine the kernel's subpixel position. Resample with the centroid on a pixel: the
        # support's center jumps by a pixel when one small entry crosses the threshold, which the zoom makes fractional.
        centroid = np.array(ndimage.center_of_mass(values))
        center = centroid + np.rint((center - centroid) * zoom) / zoom

    support_radius = np.ceil(np.abs(support - center).max(0) * zoom)
    half_height, half_width = np.minimum(support_radius + margin, max_size // 2).astype(int)
    offsets = np.mgrid[-half_height : half_height + 1, -half_width : half_width + 1]
    coordinates = offsets / zoom + center[:, None, None]
    values = ndimage.map_coordinates(values, coordinates, order=1, mode="grid-constant") + 1e-12
    return torch.from_numpy(values / values.sum()).to(kernel)


def _interpolate_geometrically(value_range: tuple[float, float], progress: float) -> float:
    """Interpolate from the first value of `value_range` at `progress=0` to the second at `progress=1`."""
    initial, final = value_range
    return float(initial ** (1 - progress) * final**progress)


def _refine_kernel(y: Tensor, kernel: Tensor, sigma: float, progress: float, settings: PyramidSettings) -> Tensor:
    """Estimate the latent images of `y` (N, H, W), then refit the kernel, at annealing `progress` from 0 to 1."""
    l0_weight = _interpolate_geometrically(settings.l0_weight_range, progress)
    ridge_weight = _interpolate_geometrically(_RIDGE_WEIGHT_RANGE, progress)
    model_error = _interpolate_geometrically(_MODEL_ERROR_RANGE, progress)

    latent = estimate_latent_image(y, kernel, l0_weight)
    fft_shape = latent.shape[1:]
    predicted = irfft2(rfft2(latent) * compute_transfer_function(kernel, fft_shape), fft_shape)
    observed = (..., slice(y.shape[1]), slice(y.shape[2]))
    variance = sigma**2 + model_error**2
    return update_kernel(y, latent[observed], predicted[observed], kernel, variance, ridge_weight)


def _count_coarse_levels(max_size: int) -> int:
    """Count the downsampling steps that reduce a kernel of `max_size` pixels to the coarsest kernel size."""
    return max(0, math.ceil(math.log(max_size / _COARSEST_KERNEL_SIZE, _SCALE_STEP)))


def fit_kernel_coarse_to_fine(
    y: Tensor, max_size: int, sigma: float, initial_kernel: Tensor | None, settings: PyramidSettings
) -> Tensor:
    """Fit one kernel to image patches by alternating between the latent image and the kernel on an image pyramid.

    Args:
        y: Blurred patches in normalized units, shape (N, H, W).
        max_size: Maximum height and width of the kernel in pixels, odd. The support grows only as the data requires.
        sigma: Noise standard deviation in normalized units.
        initial_kernel: A kernel to refine at full resolution only, shape (h, w). `None` starts from an impulse at the
            coarsest level.
        settings: The regularization and the number of iterations.

    Returns:
        The kernel, of odd height and width, summing to 1.
    """
    if initial_kernel is None:
        coarsest_level = _count_coarse_levels(max_size)
        initial_kernel = y.new_ones(1, 1)
    else:
        coarsest_level = 0
    kernel = _clean_kernel(initial_kernel, _SUPPORT_MARGIN, max_size)

    # Level 0 has the full resolution. The expression `size | 1` rounds up to an odd integer.
    for level in range(coarsest_level, -1, -1):
        scale = _SCALE_STEP**-level
        level_y = y
        if level > 0:
            level_y = functional.interpolate(y[None], scale_factor=scale, mode="bicubic", antialias=True)[0]
        level_max_size = min(max_size, max(_COARSEST_KERNEL_SIZE, math.ceil(max_size * scale) | 1))

        for remaining_iterations in range(settings.iterations_per_level - 1, -1, -1):
            remaining_levels = level + remaining_iterations / settings.iterations_per_level
            progress = max(0, 1 - remaining_levels / _ANNEALED_LEVEL_COUNT)
            kernel = _refine_kernel(level_y, kernel, sigma * scale, progress, settings)
            if remaining_iterations > 0:
                kernel = _clean_kernel(kernel, _SUPPORT_MARGIN, level_max_size)

        if level > 0:
            next_max_size = min(max_size, math.ceil(level_max_size * _SCALE_STEP) | 1)
            kernel = _clean_kernel(kernel, _SUPPORT_MARGIN, next_max_size, zoom=_SCALE_STEP)
    return _clean_kernel(kernel, margin=0, max_size=max_size)
