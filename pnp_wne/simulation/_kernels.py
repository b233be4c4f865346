"""Blur kernels. Each sums to 1."""

import numpy as np
from scipy import ndimage, special

from ._types import FloatArray

# Number of time samples along the camera's path.
_PATH_SAMPLE_COUNT = 400
# Distance from the path to the kernel's border, in pixels.
_PATH_MARGIN = 1.5
# Full width at half maximum of (J1(r) / r)^2, in units of r.
_AIRY_FWHM = 3.233
# Radius of the Airy pattern's third dark ring, in units of its full width at half maximum.
_AIRY_THIRD_ZERO = 3.2


def _normalize_sum(kernel: FloatArray) -> FloatArray:
    """Scale `kernel` so that it sums to 1."""
    return kernel / float(kernel.sum())


def _compute_radius_grid(half_size: int) -> FloatArray:
    """Compute each pixel's distance from the center of a square of `2 * half_size + 1` pixels."""
    size = 2 * half_size + 1
    rows, columns = np.indices((size, size)) - half_size
    radius: FloatArray = np.hypot(rows, columns)
    return radius


def generate_motion_kernel(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a camera-shake kernel: a smooth random path of varying speed, convolved with a narrow Gaussian.

    Args:
        size: Height and width of the kernel in pixels.
        rng: Random number generator.

    Returns:
        The kernel, shape (size, size), summing to 1.
    """
    white_noise = rng.standard_normal((2, _PATH_SAMPLE_COUNT))
    velocity = ndimage.gaussian_filter1d(white_noise, rng.uniform(15, 70), axis=1)
    path = velocity.cumsum(1)
    centroid = path.mean(1, keepdims=True)
    bounding_box_center = (path.max(1, keepdims=True) + path.min(1, keepdims=True)) / 2
    path -= (centroid + bounding_box_center) / 2
    path = path * (size / 2 - _PATH_MARGIN) / np.abs(path).max() + size // 2

    # The Gaussian is separable, so its sum over the path is a matrix product.
    optical_std = rng.uniform(0.35, 0.75)
    offsets = np.arange(size)[:, None] - path[:, None]
    row_weights, column_weights = np.exp(-(offsets**2) / (2 * optical_std**2))
    return _normalize_sum(row_weights @ column_weights.T)


def build_gaussian_kernel(
    std: float, perpendicular_std: float | None = None, angle: float = 0.0, size: int | None = None
) -> FloatArray:
    """Build an isotropic or anisotropic Gaussian kernel.

    Args:
        std: Standard deviation in pixels along the first principal axis, which is horizontal at `angle=0`.
        perpendicular_std: Standard deviation in pixels along the second principal axis. Defaults to `std`.
        angle: Rotation of the principal axes, in radians.
        size: Height and width of the kernel in pixels. By default it extends to 3 standard deviations.

    Returns:
        The square kernel, summing to 1.
    """
    perpendicular_std = perpendicular_std or std
    size = size or 2 * int(3 * max(std, perpendicular_std) + 0.5) + 1
    rows, columns = np.indices((size, size)) - size // 2
    rotated = (columns + 1j * rows) * np.exp(1j * angle)
    squared_distance = (rotated.real / std) ** 2 + (rotated.imag / perpendicular_std) ** 2
    return _normalize_sum(np.exp(-squared_distance / 2))


def build_disk_kernel(radius: float) -> FloatArray:
    """Build a defocus kernel: a uniform disk with an anti-aliased edge.

    Args:
        radius: Radius of the disk in pixels.

    Returns:
        The square kernel, of odd size, summing to 1.
    """
    distance = _compute_radius_grid(int(radius + 1))
    return _normalize_sum(np.clip(radius + 0.5 - distance, 0, 1))


def build_airy_kernel(fwhm: float) -> FloatArray:
    """Build the Airy pattern `(J1(r) / r)^2` of a circular aperture, truncated at its third dark ring.

    Args:
        fwhm: Full width at half maximum in pixels.

    Returns:
        The square kernel, of odd size, summing to 1.
    """
    distance = _compute_radius_grid(int(_AIRY_THIRD_ZERO * fwhm + 1))
    # The offset avoids 0 / 0 at the center.
    radius = _AIRY_FWHM / fwhm * distance + 1e-9
    return _normalize_sum((special.j1(radius) / radius) ** 2)
