"""Alignment and intensity checks for Noise2Noise, which requires exposures that differ only in their noise."""

import numpy as np
from scipy import ndimage
from skimage.registration import phase_cross_correlation
from skimage.transform import downscale_local_mean

from ..simulation import FloatArray

# Height and width of the central region that is compared, in pixels.
_MAX_CROP_SIZE = 512
# Intensities are compared as means over blocks of this height and width, which contain little noise.
_BLOCK_SIZE = 8
# A difference is significant if it exceeds what noise can cause by this fraction of the scene's contrast.
_RELATIVE_TOLERANCE = 0.05
# After the band-pass filter, about one pixel in this many is statistically independent.
_PIXELS_PER_INDEPENDENT_SAMPLE = 12


def _crop_grayscale_center(exposure: FloatArray) -> FloatArray:
    """Return the channel mean of the center of a (C, H, W) exposure, with a size that is a multiple of a block."""
    _, height, width = exposure.shape
    crop_height = min(_MAX_CROP_SIZE, height // _BLOCK_SIZE * _BLOCK_SIZE)
    crop_width = min(_MAX_CROP_SIZE, width // _BLOCK_SIZE * _BLOCK_SIZE)
    top = (height - crop_height) // 2
    left = (width - crop_width) // 2
    return np.asarray(exposure[:, top : top + crop_height, left : left + crop_width].mean(0))


def _apply_bandpass(image: FloatArray) -> FloatArray:
    """Suppress noise and slowly varying illumination with a difference of Gaussians."""
    return np.asarray(ndimage.gaussian_filter(image, 1) - ndimage.gaussian_filter(image, 6))


def _flatten_interior(image: FloatArray) -> FloatArray:
    """Return the central half of each axis as a vector. A circular shift of up to a quarter does not wrap into it."""
    row_margin = image.shape[0] // 4
    column_margin = image.shape[1] // 4
    return image[row_margin:-row_margin, column_margin:-column_margin].ravel()


def detect_displacement(reference: FloatArray, exposure: FloatArray) -> tuple[int, int] | None:
    """Detect a translation between two exposures by cross-correlation.

    Args:
        reference: Shape (C, H, W).
        exposure: Another exposure of the same scene, with the same shape.

    Returns:
        The shift in (rows, columns) that aligns `exposure` with `reference`, or None if no integer shift of up to a
        quarter of the compared region improves their correlation significantly.
    """
    fixed = _apply_bandpass(_crop_grayscale_center(reference))
    moving = _apply_bandpass(_crop_grayscale_center(exposure))
    peak = phase_cross_correlation(fixed, moving, normalization=None)[0]
    shift = (int(peak[0]), int(peak[1]))
    if max(abs(shift[0]), abs(shift[1])) > min(fixed.shape) // 4:
        return None
    fixed_interior = _flatten_interior(fixed)
    unshifted_distance = 1 - np.corrcoef(fixed_interior, _flatten_interior(moving))[0, 1]
    shifted_distance = 1 - np.corrcoef(fixed_interior, _flatten_interior(np.roll(moving, shift, (0, 1))))[0, 1]
    # Five standard errors of a correlation coefficient.
    noise_margin = 5 * (_PIXELS_PER_INDEPENDENT_SAMPLE / len(fixed_interior)) ** 0.5
    if shifted_distance < unshifted_distance * (1 - _RELATIVE_TOLERANCE - noise_margin):
        return shift
    return None


def match_exposure(reference: FloatArray, exposure: FloatArray) -> FloatArray:
    """Scale and shift an exposure to the mean and contrast of a reference, if they differ significantly.

    Args:
        reference: Shape (C, H, W).
        exposure: Another exposure of the same scene, with the same shape.

    Returns:
        The adjusted exposure, or `exposure` itself if noise can explain the difference.
    """
    reference_blocks = downscale_local_mean(_crop_grayscale_center(reference), _BLOCK_SIZE)
    blocks = downscale_local_mean(_crop_grayscale_center(exposure), _BLOCK_SIZE)
    difference = max(abs(reference_blocks.mean() - blocks.mean()), abs(reference_blocks.std() - blocks.std()))
    # Four standard errors of the mean difference.
    noise_margin = 4 * (reference_blocks - blocks).std() / reference_blocks.size**0.5
    if blocks.std() == 0 or difference <= _RELATIVE_TOLERANCE * reference_blocks.std() + noise_margin:
        return exposure
    return np.asarray((exposure - blocks.mean()) * (reference_blocks.std() / blocks.std()) + reference_blocks.mean())
