"""Input features of the noise network: statistics of an image's patches, relative to its own noise floor.

The order and scaling of the features are fixed by the trained weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import (
    Space,
    build_tukey_window,
    compute_power_spectrum,
    compute_windowed_power_response,
    crop_center,
    divide_or_zero,
)
from ._patch_grid import PatchGrid

PATCH_FEATURE_COUNT = 48
PLANE_FEATURE_COUNT = 25
_COLOR_FEATURE_COUNT = 10
_KERNEL_FEATURE_COUNT = 17
# In normalized units, where the variance of float32 rounding is a thousandth of this.
_MIN_VARIANCE = 1e-10
# The patch count feature is clipped to the largest count in the training data.
_MAX_TRAINING_PATCH_COUNT = 400
# Log power ratios are divided by this, to bring the features near unit scale.
_LOG_POWER_SCALE = 3
# Index of the highest frequency band in `PatchSpectra.rings`.
_HIGHEST_RING_INDEX = 3
# Pixel values that differ by less than this, in normalized units, count as equal.
_EQUALITY_TOLERANCE = 1e-6
# The same for the means of patches, so that rounding does not determine their order.
_RANK_TOLERANCE = 1e-5
# In pixels per axis. The kernel features of a smaller image are zero.
_MIN_SIZE_FOR_KERNEL_FEATURES = 16
# Boundaries of the frequency rings for the kernel features, in cycles per pixel.
_RING_EDGES = (0.04, 0.12, 0.22, 0.35, 0.71)
# The stopband is this fraction of each ring, where the kernel's response is lowest.
_STOPBAND_FRACTION = 0.15
# Shape (2, 3, 3). For each of three channels: its difference from the other two, and the difference between those.
_COLOR_DIFFERENCE_MATRICES = torch.stack(
    [(3 * torch.eye(3) - 1) / 6**0.5, (torch.eye(3).roll(1, 0) - torch.eye(3).roll(2, 0)) / 2**0.5]
)


class NoiseFeatures(NamedTuple):
    """Float32 features with one row for each plane, where a plane is one channel of an image.

    Attributes:
        patch_features: Features of each patch, shape (planes, patches, PATCH_FEATURE_COUNT). Log powers are relative to
            `reference_log_variance`.
        plane_features: Features of the whole plane, shape (planes, PLANE_FEATURE_COUNT).
        valid_mask: Boolean mask of the valid patches, shape (planes, patches).
        brightness: Mean of each patch, shape (planes, patches).
        rank: Fraction of the valid patches that are darker, shape (planes, patches).
        positions: Position of each patch, from 0 to 1 along each axis, shape (planes, patches, 2).
        reference_log_variance: Logarithm of the lower quartile, over the patches, of the highest band's power.
            Shape (planes, 1).
    """

    patch_features: Tensor
    plane_features: Tensor
    valid_mask: Tensor
    brightness: Tensor
    rank: Tensor
    positions: Tensor
    reference_log_variance: Tensor


def _normalize_power(power: Tensor, reference: Tensor) -> Tensor:
    """Return the clipped and scaled logarithm of `power`, relative to the log variance `reference`."""
    return ((power + _MIN_VARIANCE).log() - reference).clamp(-12, 18) / _LOG_POWER_SCALE


def _normalize_amplitude(amplitude: Tensor, reference: Tensor) -> Tensor:
    """Return a compressed ratio of a non-negative `amplitude` to the noise whose log variance is `reference`."""
    return (amplitude / (reference / 2).exp()).log1p() / 2


def _compute_reference(rings: Tensor, valid: Tensor) -> Tensor:
    """Compute the reference log variance from (planes, patches, 5) band powers, ignoring constant patches."""
    power = rings[..., _HIGHEST_RING_INDEX]
    power = torch.where(valid & (power > _MIN_VARIANCE), power, torch.nan)
    return power.nanquantile(0.25, 1, keepdim=True).nan_to_num(_MIN_VARIANCE).log()


def _compute_color_features(patches: Tensor, grid: PatchGrid, reference: Tensor) -> Tensor:
    """Return the (3, patches, 10) normalized band powers of the two color differences of each channel."""
    differences = (_COLOR_DIFFERENCE_MATRICES.to(patches) @ patches.flatten(1)).view(2, *patches.shape)
    rings = grid.compute_spectra(differences).rings
    return _normalize_power(torch.cat(rings.unbind(), dim=2), reference[..., None])


def _compute_brightness_rank(brightness: Tensor, valid: Tensor) -> Tensor:
    """Return the fraction of valid patches that are darker than each patch. Ties share their mean rank."""
    sorted_brightness = torch.where(valid, brightness, torch.inf).sort(1).values
    darker_count = torch.searchsorted(sorted_brightness, brightness - _RANK_TOLERANCE)
    darker_or_equal_count = torch.searchsorted(sorted_brightness, brightness + _RANK_TOLERANCE)
    return ((darker_count + darker_or_equal_count) / (2 * valid.sum(1, keepdim=True).clamp_min(1))).clamp_max(1)


def _compute_pixel_statistics(patches: Tensor, residual: Tensor, grid: PatchGrid) -> list[Tensor]:
    """Return six (planes, patches) features of the pixel values.

    They measure clipping at the minimum and at the maximum, runs of equal pixels, the skewness and kurtosis of the
    high-pass `residual`, and the number of observed pixels.
    """
    observed = grid.weights != 0
    pixel_count = observed.sum(2).clamp_min(1)
    is_used = observed & grid.valid[..., None]
    minimum = torch.where(is_used, patches, torch.inf).amin((1, 2), keepdim=True)
    maximum = torch.where(is_used, patches, -torch.inf).amax((1, 2), keepdim=True)

    def measure_clipping(level: Tensor) -> Tensor:
        is_clipped = ((patches - level).abs() < _EQUALITY_TOLERANCE) & observed
        return (is_clipped.sum(2) / pixel_count).sqrt() * 2

    is_repeated = (patches.diff().abs() < _EQUALITY_TOLERANCE) & observed[..., 1:] & observed[..., :-1]
    residual_variance = residual.square().sum(2, keepdim=True) / pixel_count[..., None]
    standardized = residual * (residual_variance + _MIN_VARIANCE).rsqrt()
    squares = standardized.square()
    skewness = (squares * standardized).sum(2) / pixel_count
    kurtosis = squares.square().sum(2) / pixel_count
    return [
        measure_clipping(minimum),
        measure_clipping(maximum),
        is_repeated.sum(2) / pixel_count * 2,
        skewness,
        (kurtosis / 3).clamp_min(0.1).log(),
        (pixel_count / 64).log().expand_as(skewness),
    ]


def _compute_kernel_features(image: Tensor, kernel: Tensor | None, reference: Tensor) -> Tensor:
    """Return (planes, 17) features that compare the spectrum of a blurred `image` with its `kernel`.

    They are the image's power and the kernel's power response, in the stopband of each of 4 frequency rings and in
    each whole ring, followed by a constant 1. All are zero if there is no kernel.
    """
    if kernel is None or min(image.shape[1:]) < _MIN_SIZE_FOR_KERNEL_FEATURES:
        return reference.new_zeros(len(image), _KERNEL_FEATURE_COUNT)
    crop = crop_center(image, kernel)
    window = build_tukey_window(crop)
    periodogram = compute_power_spectrum(crop, window).flatten(1)
    log_response = (compute_windowed_power_response(kernel.mean(0), window).flatten() + 1e-6).log()
    frequency = Space(1, tuple(window.shape)).compute_radial_frequency(window).flatten()
    ring_index = torch.bucketize(frequency, crop.new_tensor(_RING_EDGES))
    is_in_ring = ring_index == torch.arange(1, len(_RING_EDGES), device=image.device)[:, None]

    stride = len(log_response) // 2000 | 1
    sampled_response = torch.where(is_in_ring[:, ::stride], log_response[::stride], torch.nan)
    stopband_threshold = sampled_response.nanquantile(_STOPBAND_FRACTION, 1, keepdim=True)
    # The threshold is soft, because a symmetric kernel has the same response at many frequencies.
    stopband_weights = is_in_ring * (4 * (stopband_threshold - log_response)).sigmoid()
    band_weights = torch.cat([stopband_weights, is_in_ring])
    band_weights = (band_weights / band_weights.sum(1, keepdim=True)).T

    band_power = _normalize_power(((periodogram + _MIN_VARIANCE).log() @ band_weights).exp(), reference)
    band_response = (log_response @ band_weights).expand_as(band_power) / 5
    return torch.cat([band_power, band_response, torch.ones_like(reference)], dim=1)


def extract_noise_features(
    image: Tensor, grid: PatchGrid, kernel: Tensor | None, amplifies_noise: bool
) -> NoiseFeatures:
    """Compute the input of the noise network for one image.

    Args:
        image: In normalized units, shape (C, H, W).
        grid: The patches to analyze.
        kernel: Blur kernel of shape (C or 1, h, w), or None.
        amplifies_noise: Whether the reconstruction amplifies noise that the estimate misses, as deconvolution does.

    Returns:
        The features, with one plane for each channel.
    """
    plane_count = len(image)
    patches = grid.extract_patches(image)
    valid = grid.valid.expand(plane_count, -1)
    spectra = grid.compute_spectra(patches)
    reference = _compute_reference(spectra.rings, valid)

    # Color differences require all three channels at the same pixels.
    has_shared_mask = grid.is_fully_observed or len(grid.weights) == 1
    is_color = plane_count == 3 and has_shared_mask and bool(patches.diff(dim=0).any())
    if is_color:
        color_features = _compute_color_features(patches, grid, reference)
    else:
        color_features = patches.new_zeros(*valid.shape, _COLOR_FEATURE_COUNT)

    brightness = grid.compute_means(patches)
    min_brightness = torch.where(valid, brightness, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
    max_brightness = torch.where(valid, brightness, -torch.inf).amax(1, keepdim=True).nan_to_num(neginf=0)
    brightness_range = max_brightness - min_brightness
    relative_brightness = (brightness - min_brightness).relu()
    rank = _compute_brightness_rank(brightness, valid)
    scalar_features = [
        divide_or_zero(relative_brightness, brightness_range + 1e-4) * 2,
        rank * 2 - 1,
        _normalize_amplitude(relative_brightness, reference),
        *_compute_pixel_statistics(patches, spectra.residual, grid),
    ]
    patch_features = [
        _normalize_power(spectra.cells, reference[..., None]),
        _normalize_power(spectra.rings, reference[..., None]),
        color_features,
        torch.stack(scalar_features, dim=2),
    ]

    valid_count = valid.sum(1, keepdim=True).clamp(1, _MAX_TRAINING_PATCH_COUNT)
    distinct_pixel_fraction = min(1, image[0].numel() / (valid.shape[1] * grid.patch_size**2))
    settings = [is_color, amplifies_noise, grid.is_fully_observed, grid.patch_size / 16, distinct_pixel_fraction]
    plane_features = [
        reference / 4 + 2,
        valid_count.log() / 2 - 2,
        _normalize_amplitude(brightness_range, reference),
        reference.new_tensor(settings).expand(plane_count, -1),
        _compute_kernel_features(image, kernel, reference),
    ]
    return NoiseFeatures(
        patch_features=(torch.cat(patch_features, dim=2) * valid[..., None]).float(),
        plane_features=torch.cat(plane_features, dim=1).float(),
        valid_mask=valid,
        brightness=brightness.float(),
        rank=rank.float(),
        positions=grid.positions.expand(plane_count, -1, -1).float(),
        reference_log_variance=reference.float(),
    )
