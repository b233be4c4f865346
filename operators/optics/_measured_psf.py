"""Preprocessing of point spread functions that are measured on a bead, in FFT order, or on another voxel grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ._beads import average_beads

type Kernel = NDArray[np.float64]

# In pixels. A smaller kernel has too little border for an estimate of its background.
_MIN_BEAD_IMAGE_SIZE = 7
# In standard deviations of the background noise: the least offset of the background, and the least height of the peak.
_MIN_BACKGROUND_OFFSET = 3
_MIN_PEAK_HEIGHT = 10
# The standard deviation of a Gaussian distribution over its median absolute deviation.
_MAD_TO_SIGMA = 1.4826
# Low-intensity entries are kept if they are significant after Gaussian smoothing with one of these widths, in pixels.
_SMOOTHING_WIDTHS = (0, 1, 2)
# In standard deviations of the smoothed noise.
_SIGNIFICANCE_THRESHOLD = 4
# Spacings that differ by less than this fraction are treated as equal.
_SPACING_TOLERANCE = 0.01


class _Background(NamedTuple):
    """The values on the border of a kernel.

    Attributes:
        level: Their median.
        sigma: The standard deviation of their noise.
        is_noisy: They are uncorrelated, as the noise of a camera is.
        is_measured: They show that the kernel is an image of beads, and not an exact one whose tails decay to zero.
    """

    level: float
    sigma: float
    is_noisy: bool
    is_measured: bool


def _is_in_fft_order(kernel: Kernel) -> bool:
    """Return whether the peak is the first entry, and decays similarly toward the second and last of each axis."""
    center = tuple(length // 2 for length in kernel.shape)
    if not kernel.flat[0] == kernel.max() > kernel[center]:
        return False
    has_positive_flanks = False
    for axis in range(kernel.ndim):
        line = np.moveaxis(kernel, axis, -1)[(0,) * (kernel.ndim - 1)]
        if len(line) <= 4:
            continue
        lower_flank, higher_flank = sorted(line[[1, -1]] - line[len(line) // 2])
        if lower_flank < higher_flank / 3:
            return False
        if lower_flank > 0:
            has_positive_flanks = True
    return has_positive_flanks


def _estimate_background(kernel: Kernel) -> _Background:
    """Estimate the background of an image from its border."""
    # Out-of-focus light reaches the first and last planes of a stack, so only its lateral faces are background.
    border_rows = kernel[..., [0, -1], :]
    border_columns = kernel[..., [0, -1]]
    border = np.concatenate([border_rows.ravel(), border_columns.ravel()])
    differences = np.concatenate([np.diff(border_rows).ravel(), np.diff(border_columns, axis=-2).ravel()])
    level = float(np.median(border))
    sigma = _MAD_TO_SIGMA * float(np.median(np.abs(border - level)))
    if sigma == 0:
        sigma = float(border.std())

    peak = kernel.max()
    has_offset = level > max(_MIN_BACKGROUND_OFFSET * sigma, 1e-4 * peak)
    # After background subtraction, the border is uncorrelated noise of both signs.
    is_noisy = differences.std() > border.std() and sigma > 1e-5 * peak
    is_subtracted = is_noisy and 0.2 < (border < 0).mean() < 0.8
    is_mostly_background = (np.abs(kernel - level) <= 3 * sigma + 1e-3 * (peak - level)).mean() > 0.5
    is_measured = (has_offset or is_subtracted) and is_mostly_background and peak - level > _MIN_PEAK_HEIGHT * sigma
    return _Background(level=level, sigma=sigma, is_noisy=bool(is_noisy), is_measured=bool(is_measured))


def _average_several_beads(kernel: Kernel, background: _Background) -> tuple[Kernel, int] | None:
    """Return the mean bead and the number of beads; None for one bead, or for an exact kernel with several peaks."""
    if background.is_measured or (background.is_noisy and (kernel == kernel.round()).all()):
        return average_beads(kernel - background.level, background.sigma, min_count=2)
    # Without a background, only a volume with more lobes than a double helix is taken for beads.
    return average_beads(kernel - background.level, background.sigma, min_count=3) if kernel.ndim == 3 else None


def _denoise_bead(bead: Kernel, sigma: float) -> Kernel:
    """Take each entry at the finest scale at which it is significant. Keep only the component with the peak."""
    impulse = np.zeros((17,) * bead.ndim)
    impulse[(8,) * bead.ndim] = 1
    kernel = np.zeros_like(bead)
    for width in reversed(_SMOOTHING_WIDTHS):
        smoothed = ndimage.gaussian_filter(bead, width, mode="constant")
        noise_gain = np.linalg.norm(ndimage.gaussian_filter(impulse, width))
        is_significant = smoothed > _SIGNIFICANCE_THRESHOLD * sigma * noise_gain
        if width < _SMOOTHING_WIDTHS[-1]:
            # The coarser scale has widened the core, so the entries next to significant ones are replaced too.
            is_significant = ndimage.binary_dilation(is_significant, iterations=2 + 2 * width)
        kernel = np.where(is_significant, smoothed, kernel)
    labels, _ = ndimage.label(kernel != 0)
    return np.where(labels == labels.flat[bead.argmax()], kernel, 0)


def _center_kernel(kernel: Kernel) -> Kernel:
    """Pad and crop `kernel` so that the centroid of its values above half maximum lies at index `length // 2`."""
    centroid = np.rint(ndimage.center_of_mass((kernel - kernel.max() / 2).clip(0))).astype(int)
    radii = np.abs(np.argwhere(kernel != 0) - centroid).max(0)
    padded = np.pad(kernel, [(radius, radius) for radius in radii])
    return padded[tuple(slice(start, start + 2 * radius + 1) for start, radius in zip(centroid, radii, strict=True))]


def preprocess_psf(kernel: Kernel) -> Kernel:
    """Convert a point spread function to a centered kernel with no background.

    A kernel in FFT order is shifted. A bead image has its background and noise removed, and is centered; several
    beads are averaged first. Any other kernel is returned unchanged.

    Args:
        kernel: Shape (h, w) or (d, h, w), in any units.

    Returns:
        The kernel, not normalized. For a bead image, the shape may differ from that of `kernel`.
    """
    if _is_in_fft_order(kernel):
        kernel = np.fft.fftshift(kernel)
    if min(kernel.shape[-2:]) < _MIN_BEAD_IMAGE_SIZE:
        return kernel
    background = _estimate_background(kernel)
    if (averaged := _average_several_beads(kernel, background)) is not None:
        bead, bead_count = averaged
        return _center_kernel(_denoise_bead(bead, background.sigma / math.sqrt(bead_count)))
    if not background.is_measured:
        return kernel
    return _center_kernel(_denoise_bead(kernel - background.level, background.sigma))


def _compute_cubic_weights(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Evaluate Keys' cubic interpolation kernel at a non-negative `distance`, in samples."""
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = -0.5 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, inner, outer) * (distance < 2)


def resample_kernel(kernel: Kernel, input_spacing: Sequence[float], output_spacing: Sequence[float]) -> Kernel:
    """Resample the last axes of a kernel to another voxel size, keeping its origin at index `length // 2`.

    Args:
        kernel: Shape (..., h, w) or (..., d, h, w).
        input_spacing: Voxel size of `kernel` along each of its last axes.
        output_spacing: Voxel size of the result along the same axes, in the same unit.

    Returns:
        The kernel, not normalized, with an odd length along each resampled axis.
    """
    ratios = np.divide(output_spacing, input_spacing)
    for axis, ratio in enumerate(ratios, start=-len(ratios)):
        length = kernel.shape[axis]
        if abs(ratio - 1) < _SPACING_TOLERANCE or length == 1:
            continue
        radius = math.ceil(length // 2 / ratio)
        output_positions = np.arange(-radius, radius + 1) * ratio
        distance = np.abs(output_positions[:, None] - (np.arange(length) - length // 2))
        # A larger pixel integrates the light over its width. Along Z, the camera samples a thin section instead.
        should_integrate = ratio > 1 and axis >= -2
        weights = (ratio / 2 + 0.5 - distance).clip(0, 1) if should_integrate else _compute_cubic_weights(distance)
        kernel = np.moveaxis(np.tensordot(weights, kernel, (1, axis)), 0, axis)
    return kernel
