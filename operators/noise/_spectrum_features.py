"""Input features of the spectrum network: statistics of an image at each frequency of a coarse grid.

Noise has the same power in every patch, and an image does not. The features therefore describe how the power at one
frequency is distributed over the patches. Their order and scaling are fixed by the trained weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core import (
    build_tukey_window,
    compute_power_spectrum,
    compute_windowed_power_response,
    crop_center,
    divide_or_zero,
)

SPECTRUM_SIZE = 16
"""Height and width of a patch in pixels, and so of the frequency grid."""

# Patches are ordered by their power, and each group holds this leading fraction of them.
_GROUP_FRACTIONS = (0.05, 0.2, 0.5, 1.0)
# Along each axis. More patches, or more samples of a row, do not change the estimate.
_MAX_PATCH_COUNT = 16
_MAX_LINE_LENGTH = 256
# In normalized units, where the variance of float32 rounding is a thousandth of this.
_MIN_POWER = 1e-10


class SpectrumFeatures(NamedTuple):
    """Float32 features of a batch of images. Log powers are relative to `reference_log_variance`, and divided by 4.

    Attributes:
        frequency_features: Shape (B, frequencies, features), on the flattened grid of a real FFT of a patch. Features 0
            and 6 are the mean log power of the smoothest fifth of the patches, in the luminance and in the color
            differences. Feature 5 is the log mean power of all patches.
        line_features: Evidence of an offset in each row, and in each column; shape (B, 2, features).
        image_features: Shape (B, features).
        reference_log_variance: Shape (B, 1).
    """

    frequency_features: Tensor
    line_features: Tensor
    image_features: Tensor
    reference_log_variance: Tensor


def to_opponent_planes(image: Tensor) -> Tensor:
    """Rotate the channels of an image so that the first plane is their scaled mean.

    Args:
        image: Shape (C, H, W).

    Returns:
        The luminance, followed by two color differences if C is 3. Independent noise keeps its variance in each.
    """
    luminance: Tensor = image.sum(0, keepdim=True) / len(image) ** 0.5
    if len(image) != 3:
        return luminance
    red, green, blue = image.chunk(3)
    return torch.cat([luminance, (red - blue) / 2**0.5, (red - 2 * green + blue) / 6**0.5])


def _extract_patches(planes: Tensor) -> Tensor:
    """Return half-overlapping or evenly spread patches of (planes, H, W) data, as (planes, patches, size, size)."""
    for axis in (1, 2):
        span = planes.shape[axis] - SPECTRUM_SIZE
        # The odd stride keeps the patches from aligning with a mosaic or with JPEG blocks.
        planes = planes.unfold(axis, SPECTRUM_SIZE, max(min(7, span // 3), -(-span // (_MAX_PATCH_COUNT - 1))) | 1)
    return planes.flatten(1, 2)


def compute_patch_periodograms(planes: Tensor) -> Tensor:
    """Compute the Hann-windowed periodograms of the patches of an image.

    Args:
        planes: Shape (planes, H, W).

    Returns:
        Shape (planes, patches, frequencies). For white noise the expected value is the variance, except near zero
        frequency, because the mean of each patch is removed.
    """
    profile = torch.hann_window(SPECTRUM_SIZE + 2, periodic=False, dtype=planes.dtype, device=planes.device)[1:-1]
    window = torch.outer(profile, profile) / profile.square().mean()
    return compute_power_spectrum(_extract_patches(planes), window).flatten(2)


def _to_log(power: Tensor) -> Tensor:
    """Return the scaled logarithm of a power, which may be zero."""
    return (power + _MIN_POWER).log() / 4


def _compute_group_weights(log_power: Tensor, is_valid: Tensor) -> Tensor:
    """Return the (groups, patches) weights that average over each group, given (patches, frequencies) log powers."""
    ranks = torch.where(is_valid, log_power.mean(1), torch.inf).argsort().argsort()
    group_sizes = log_power.new_tensor(_GROUP_FRACTIONS)[:, None] * is_valid.sum().clamp_min(1)
    # The boundary of a group is soft, so that rounding errors cannot move a whole patch across it.
    weights = ((group_sizes - ranks) / (0.5 * group_sizes) + 0.5).clamp(0, 1) * (is_valid | ~is_valid.any())
    return weights / weights.sum(1, keepdim=True)


def _average_into_cells(values: Tensor, width: int) -> Tensor:
    """Average (N, H, width // 2 + 1) half spectra over the cells of the coarse grid, giving (N, frequencies)."""

    def build_assignment(frequencies: Tensor, cell_count: int) -> Tensor:
        cells = (frequencies * SPECTRUM_SIZE).round().long() % SPECTRUM_SIZE
        assignment = functional.one_hot(cells, cell_count).to(values)
        return assignment / assignment.sum(0)

    rows = build_assignment(torch.fft.fftfreq(values.shape[1], device=values.device), SPECTRUM_SIZE)
    columns = build_assignment(torch.fft.rfftfreq(width, device=values.device), SPECTRUM_SIZE // 2 + 1)
    return (rows.T @ values @ columns).flatten(1)


def _compute_stopband_features(luminance: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Resolve the zeros of an (h, w) `kernel`, which patches are too small for, in an (H, W) image.

    Return the log power of the image and the log response of the kernel, each (2, frequencies): first over each cell,
    then over the frequencies in it at which the response is lowest.
    """
    crop = crop_center(luminance, kernel)
    window = build_tukey_window(crop)
    log_power = _to_log(compute_power_spectrum(crop, window))
    response = compute_windowed_power_response(kernel, window) + 1e-6
    log_response = _to_log(response)
    weights = response.square().reciprocal()
    terms = torch.stack([log_power, log_response, weights * log_power, weights * log_response, weights])
    means = _average_into_cells(terms, crop.shape[1])
    stopband_means = means[2:4] / means[4]
    return torch.stack([means[0], stopband_means[0]]), torch.stack([means[1], stopband_means[1]])


def _compute_row_features(luminance: Tensor, observed: Tensor) -> Tensor:
    """Compare the mean vertical derivative in the left half of each row of an (H, W) image with that in the right.

    An offset of the row enters their sum and not their difference. Return 12 log powers: three quartiles over the
    rows, for the sum and the difference, for two orders of derivative. Smooth pixels dominate the means.
    """
    top = max(0, len(luminance) - _MAX_LINE_LENGTH) // 2
    index = (slice(top, top + _MAX_LINE_LENGTH), slice(None, None, luminance.shape[1] // _MAX_LINE_LENGTH | 1))
    second_derivative = luminance[index].diff(2, 0) / 6**0.5
    derivatives = torch.stack([second_derivative[1:-1], second_derivative.diff(2, 0) * (6 / 70) ** 0.5])
    energy = functional.avg_pool2d(derivatives.square(), 4, ceil_mode=True)
    energy = energy + energy.flatten(1).median(1).values[:, None, None] + _MIN_POWER
    height, width = derivatives.shape[1:]
    weights = energy.reciprocal().repeat_interleave(4, 1).repeat_interleave(4, 2)[:, :height, :width]
    weights = weights * observed[index][2:-2]
    left, right = (
        divide_or_zero(products.sum(2), half_weights.sum(2))
        for products, half_weights in zip((weights * derivatives).chunk(2, 2), weights.chunk(2, 2), strict=True)
    )
    powers = torch.stack([left + right, left - right]).square() / 4
    return _to_log(powers.quantile(powers.new_tensor([0.25, 0.5, 0.75]), 2)).flatten()


def extract_spectrum_features(
    image: Tensor, observed: Tensor, kernel: Tensor | None, amplifies_noise: bool, variances: Tensor
) -> SpectrumFeatures:
    """Compute the input of the spectrum network for one image.

    Args:
        image: In normalized units, with its unobserved pixels interpolated; shape (C, H, W), and larger than a patch.
        observed: 1 at the observed pixels and 0 elsewhere, with the shape of `image`.
        kernel: Blur kernel of shape (C or 1, h, w), or None.
        amplifies_noise: Whether the reconstruction amplifies noise that the estimate misses, as deconvolution does.
        variances: The variance of each pixel that was estimated for independent noise; broadcasts against `image`.

    Returns:
        The features, with a batch size of 1.
    """
    planes = to_opponent_planes(image.float())
    observed = observed.float().mean(0)
    periodograms = compute_patch_periodograms(torch.cat([planes, observed[None]]))
    power = periodograms[0]
    log_power = _to_log(power)
    observed_fractions = _extract_patches(observed[None])[0].mean((1, 2))
    is_valid = (observed_fractions >= 0.7 * observed_fractions.max()) & (power.median(1).values > 0)
    is_valid &= power.mean(1) > _MIN_POWER
    weights = _compute_group_weights(log_power, is_valid)
    group_log_power = weights @ log_power
    reference = group_log_power[1].mean()
    log_deviation = (weights[2:] @ (log_power - reference).square() - (group_log_power[2:] - reference).square()).relu()

    is_color = len(planes) == 3
    log_powers = [group_log_power[[1, 0, 2, 3]], _to_log(weights[[1, 3]] @ power)]
    log_powers.append(weights[[1, 3]] @ _to_log(periodograms[1:3].mean(0)) if is_color else group_log_power[[1, 3]])
    if kernel is None:
        log_powers.append(group_log_power[[3, 3]])
        log_response = torch.zeros_like(log_deviation)
    else:
        stopband_log_power, log_response = _compute_stopband_features(planes[0], kernel.float().mean(0))
        log_powers.append(stopband_log_power)
    mask_power = (weights[3:] @ periodograms[-1]).clamp_max(1) * 4
    frequency_features = [torch.cat(log_powers) - reference, 4 * log_deviation.sqrt() - 1.3, log_response, mask_power]

    line_features = torch.stack(
        [_compute_row_features(planes[0], observed), _compute_row_features(planes[0].T, observed.T)]
    )
    line_lengths = reference.new_tensor(image.shape[:0:-1]).clamp_max(_MAX_LINE_LENGTH)[:, None]
    sampled_variances = variances.float().expand_as(image).mean(0)[::5, ::5].flatten()
    variance_summary = torch.cat(
        [sampled_variances.mean(0, keepdim=True), sampled_variances.quantile(reference.new_tensor([0.05, 0.5]))]
    )
    settings = reference.new_tensor([is_color, amplifies_noise, kernel is not None])
    measures = [reference + 2, (weights[3] @ observed_fractions), (is_valid.sum() + 1).log() / 2 - 2]
    return SpectrumFeatures(
        frequency_features=torch.cat(frequency_features).T[None],
        line_features=torch.cat([line_features - reference, line_lengths.log() - 4.5], dim=1)[None],
        image_features=torch.cat([_to_log(variance_summary) - reference, settings, torch.stack(measures)])[None],
        reference_log_variance=4 * reference.view(1, 1),
    )
