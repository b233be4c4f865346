"""Fourier transforms for simulating MRI data, independent of the operators under test.

They follow SigPy's conventions: centered, orthonormal on the Cartesian grid, and with non-Cartesian coordinates in
cycles per field of view, rows first.
"""

import math
from typing import Any

import finufft
import numpy as np
from numpy.typing import NDArray

from pnp_wne.simulation import FloatArray

type Array = NDArray[Any]
"""A real or complex array of any precision."""

_IMAGE_AXES = (-2, -1)
# Relative accuracy of the non-uniform transforms, far below the error of any reconstruction.
_NUFFT_TOLERANCE = 1e-7


def compute_fft(coil_images: Array) -> Array:
    """Transform coil images to Cartesian k-space.

    Args:
        coil_images: Complex, shape (coils, H, W).

    Returns:
        K-space of the same shape and dtype.
    """
    spectrum = np.fft.fftn(np.fft.ifftshift(coil_images, _IMAGE_AXES), axes=_IMAGE_AXES, norm="ortho")
    return np.fft.fftshift(spectrum, _IMAGE_AXES)


def compute_ifft(kspace: Array) -> Array:
    """Transform Cartesian k-space to coil images.

    Args:
        kspace: Complex, shape (coils, H, W).

    Returns:
        Coil images of the same shape and dtype.
    """
    coil_images = np.fft.ifftn(np.fft.ifftshift(kspace, _IMAGE_AXES), axes=_IMAGE_AXES, norm="ortho")
    return np.fft.fftshift(coil_images, _IMAGE_AXES)


def _convert_to_radians(trajectory: FloatArray, image_shape: tuple[int, ...]) -> FloatArray:
    """Convert coordinates (..., 2) to FINUFFT's radians per pixel, shape (2, samples)."""
    radians = 2 * np.pi * trajectory.reshape(-1, 2).astype(np.float64) / image_shape
    return np.ascontiguousarray(radians.T)


def compute_nufft(coil_images: Array, trajectory: FloatArray) -> Array:
    """Sample the Fourier transform of coil images on a non-Cartesian trajectory.

    Args:
        coil_images: Complex, shape (coils, H, W).
        trajectory: Coordinates, shape (..., 2).

    Returns:
        The samples in complex128, shape (coils, ...).
    """
    image_shape = coil_images.shape[1:]
    rows, columns = _convert_to_radians(trajectory, image_shape)
    images = np.ascontiguousarray(coil_images, np.complex128)
    samples: Array = finufft.nufft2d2(rows, columns, images, isign=-1, eps=_NUFFT_TOLERANCE, nthreads=1)
    return samples.reshape(len(coil_images), *trajectory.shape[:-1]) / math.sqrt(math.prod(image_shape))


def compute_adjoint_nufft(kspace: Array, trajectory: FloatArray, image_shape: tuple[int, int]) -> Array:
    """Apply the adjoint of `compute_nufft`. With density-compensated samples, this is the gridding reconstruction.

    Args:
        kspace: Complex samples, shape (coils, ...).
        trajectory: Their coordinates, shape (..., 2).
        image_shape: (H, W) in pixels.

    Returns:
        Coil images in complex128, shape (coils, H, W).
    """
    rows, columns = _convert_to_radians(trajectory, image_shape)
    samples = np.ascontiguousarray(kspace.reshape(len(kspace), -1), np.complex128)
    images: Array = finufft.nufft2d1(rows, columns, samples, image_shape, isign=1, eps=_NUFFT_TOLERANCE, nthreads=1)
    return images / math.sqrt(math.prod(image_shape))


def compute_root_sum_of_squares(coil_images: Array) -> Array:
    """Combine coil images into one magnitude image.

    Args:
        coil_images: Complex, shape (coils, H, W).

    Returns:
        The Euclidean norm over the coils, shape (H, W).
    """
    return np.asarray(np.linalg.norm(coil_images, axis=0))
