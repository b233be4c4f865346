"""Images with a higher dynamic range than a photograph, in which bright sources dominate the contrast."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core import PHOTO_STD, apply_ramp, compute_local_mean, divide_or_zero

# Each pair is the range over which a criterion goes from false to true.
# Distance of a point source from the background, in standard deviations of the image.
_POINT_SOURCE_RANGE = (7, 11)
# Distance of most pixels from the background when an extended source dominates, in the same unit.
_EXTENDED_SOURCE_RANGE = (0.35, 0.15)
# Distance of the source from the background in noise standard deviations. This excludes single photons.
_SIGNAL_TO_NOISE_RANGE = (15, 30)

_BACKGROUND_SIGMA_QUANTILE = 0.3
_BACKGROUND_DISTANCE_QUANTILE = 0.68
_MAX_QUANTILE_SAMPLE_COUNT = 20_000
# An empty background is assigned the contrast at which its noise equals this typical level of a photograph.
_TYPICAL_SIGMA = 0.012
# float32 cannot resolve a smaller contrast.
_MIN_BACKGROUND_CONTRAST = 1e-3
# Largest amount by which noise lowers a local mean anywhere in an image, in noise standard deviations.
_MAX_NOISE_DIP = 1.2
# The lower bound lies this many times the depth of the darkest region below that region.
_LOWER_BOUND_MARGIN = 3


class DynamicRange(NamedTuple):
    """Statistics of the background of a high-dynamic-range image, in normalized units.

    Attributes:
        weight: Degree to which each image has bright sources, from 0 to 1, shape (B, 1, 1, 1).
        background: Median of each channel, shape (B, C, 1, 1).
        background_relative_sigma: Noise level of the background divided by the RMS level, shape (B, 1, 1, 1).
        background_contrast: Contrast of the background divided by that of the image, beyond what
            `background_relative_sigma` accounts for; at most 1, shape (B, 1, 1, 1).
    """

    weight: Tensor
    background: Tensor
    background_relative_sigma: Tensor
    background_contrast: Tensor


def _compute_channel_quantile(values: Tensor, quantile: float) -> Tensor:
    """Compute a quantile of each channel from a regular subsample, shape (B, C, 1, 1)."""
    flattened = values.detach().flatten(2)
    stride = flattened.shape[2] // _MAX_QUANTILE_SAMPLE_COUNT | 1
    subsample = flattened[..., ::stride]
    return subsample.kthvalue(int(quantile * subsample.shape[2]) + 1).values[..., None, None]


def estimate_dynamic_range(image: Tensor, rms_sigma: Tensor, relative_sigma: Tensor | None) -> DynamicRange | None:
    """Detect bright sources, and measure the contrast of the background around them.

    Args:
        image: An estimate of the real image in normalized units, shape (B, C, H, W).
        rms_sigma: RMS noise level of each image, shape (B, 1, 1, 1).
        relative_sigma: Map of the noise level divided by `rms_sigma`, or None for white noise.

    Returns:
        The statistics, or None if no image of the batch has bright sources.
    """
    image = image.detach()
    rms_sigma = rms_sigma.detach()
    image_axes = (1, 2, 3)
    background = _compute_channel_quantile(image, 0.5)
    distance = (image - background).abs()
    std = image.std(image_axes, correction=0, keepdim=True)
    max_distance = distance.amax(image_axes, keepdim=True)
    typical_distance = _compute_channel_quantile(distance, _BACKGROUND_DISTANCE_QUANTILE).amax(1, keepdim=True)

    point_weight = apply_ramp(divide_or_zero(max_distance, std), *_POINT_SOURCE_RANGE)
    extended_weight = apply_ramp(divide_or_zero(typical_distance, std), *_EXTENDED_SOURCE_RANGE)
    # At a higher noise level, an extended source hides no detail that the noise does not already hide.
    extended_weight = extended_weight * apply_ramp(rms_sigma, _TYPICAL_SIGMA, _TYPICAL_SIGMA / 2)
    significance = apply_ramp(max_distance / rms_sigma.clamp_min(1e-3), *_SIGNAL_TO_NOISE_RANGE)
    weight = point_weight.maximum(extended_weight) * significance
    if not weight.any():
        return None

    if relative_sigma is None:
        background_sigma = torch.ones_like(rms_sigma)
    else:
        background_sigma = _compute_channel_quantile(relative_sigma, _BACKGROUND_SIGMA_QUANTILE)
        background_sigma = background_sigma.clamp_min(1e-4).amax(1, keepdim=True)
    contrast = (typical_distance / (PHOTO_STD * background_sigma)).maximum(rms_sigma / _TYPICAL_SIGMA)
    return DynamicRange(
        weight=weight,
        background=background,
        background_relative_sigma=background_sigma,
        background_contrast=contrast.clamp(_MIN_BACKGROUND_CONTRAST, 1) ** weight,
    )


def compute_source_mask(image: Tensor, dynamic_range: DynamicRange) -> Tensor:
    """Segment the bright sources of an image.

    Args:
        image: The image in normalized units, shape (B, C, H, W).
        dynamic_range: Its statistics.

    Returns:
        A soft mask of shape (B, 1, H, W): 0 on the background, and up to 1 on the sources.
    """
    distance = (image.detach() - dynamic_range.background).abs().amax(1, keepdim=True)
    distance = compute_local_mean(distance, torch.ones_like(distance))
    relative_distance = distance / (PHOTO_STD * dynamic_range.background_contrast)
    return dynamic_range.weight * apply_ramp(relative_distance, *_POINT_SOURCE_RANGE)


def estimate_lower_bound(y: Tensor, valid_mask: Tensor, psf: Tensor, sigma: Tensor, weight: Tensor) -> Tensor:
    """Estimate a value that the unblurred measurement does not fall below.

    Deconvolution rings around a bright source with an amplitude far below any value of the data, and this bound
    suppresses that. A dip that noise cannot explain may be a single dark pixel, so the bound allows for all the depth
    that the blur could have hidden.

    Args:
        y: The blurred measurement in normalized units, shape (B, C, H, W).
        valid_mask: True at the entries to use; broadcasts against `y`.
        psf: The blur kernel, shape (B or 1, C or 1, h, w).
        sigma: The noise level; broadcasts against `y`.
        weight: `DynamicRange.weight`.

    Returns:
        The bound for each channel in the units of `y`, shape (B, C, 1, 1). It is not finite where `weight` is 0.
    """
    axes = (2, 3)
    kernel = functional.pad(psf.detach().abs(), [2] * 4)
    smoothed_kernel = compute_local_mean(kernel, torch.ones_like(kernel))
    point_attenuation = smoothed_kernel.amax(axes, keepdim=True) / kernel.sum(axes, keepdim=True)

    smoothed = compute_local_mean(y.detach(), valid_mask).where(valid_mask, torch.nan)
    background = smoothed.flatten(2).nanmedian(2).values[..., None, None]
    minimum = smoothed.nan_to_num(torch.inf).amin(axes, keepdim=True)
    significant_minimum = (smoothed + _MAX_NOISE_DIP * sigma.detach()).nan_to_num(torch.inf).amin(axes, keepdim=True)
    hidden_depth = (background - significant_minimum).relu() / point_attenuation
    return minimum - (_LOWER_BOUND_MARGIN * (background - minimum) + hidden_depth) / weight
