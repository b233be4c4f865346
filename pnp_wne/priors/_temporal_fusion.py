"""Motion-compensated averaging of neighboring frames, weighted by their local mismatch.

Frame `t` becomes `(x_t + sum_j w_j u_j) / (1 + sum_j w_j)`, where `u_j` is frame `t + j` warped onto it. The weight
`w_j` falls from 1 to 0 where `u_j - x_t` has more energy than noise, at any of several spatial scales.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..operators import apply_ramp, divide_or_zero
from ._optical_flow import (
    blur_binomial,
    compose_flows,
    compute_overlap,
    estimate_flow,
    invert_flow,
    refine_flow,
    resize_images,
    shrink_images,
    warp_images,
)

FUSION_RADIUS = 4
"""The number of frames on each side of a frame that are averaged with it."""

WHITE_SCALE_VARIANCES = (1.0, 1 / 4, 1 / 16, 1 / 64)
"""The variance of the means of blocks of 1, 2, 4 and 8 pixels of white noise. The mismatch is tested at each scale."""

# A weight is 1 up to this ratio of local energy to noise variance, and falls exponentially above it.
_MAX_NOISE_ENERGY_RATIO = 1.1
# Where most weights nearby are low, the others pass by chance. A weight is scaled from 0 to 1 over this range of the
# mean weight in blocks of this many half-resolution pixels.
_CONTEXT_RANGE = (0.35, 0.85)
_CONTEXT_BLOCK_LENGTH = 8
# The same for the mean weight of the whole frame, which is low if the two frames show different scenes.
_SCENE_CUT_RANGE = (0.3, 0.5)
# A misalignment by this many pixels is no mismatch, as long as it causes at most this fraction of the noise variance.
_FLOW_TOLERANCE = 0.3
_MAX_TOLERANCE = 0.5
# The tolerance and the intensity fit use the means of blocks of this many pixels: the third scale.
_BLOCK_LENGTH = 4
# A larger change of contrast between two frames is a change of scene, and not bleaching or flicker.
_MAX_GAIN = 1.5
_GAIN_FIT_ITERATION_COUNT = 3
# A block that differs by this many standard deviations has a quarter of the weight in that fit.
_GAIN_FIT_OUTLIER_RATIO = 3
# Frames have independent noise if their difference has this fraction of the expected variance.
_MIN_INDEPENDENT_VARIANCE_RATIO = 0.85


@dataclass(frozen=True, kw_only=True)
class FusionSettings:
    """What `fuse_frames` assumes about the differences between frames.

    Attributes:
        scale_variances: The relative noise variance at each scale, like `WHITE_SCALE_VARIANCES`.
        fits_intensity: Compensate for a change of brightness and contrast of the whole frame.
        refines_flow: Correct each composed flow on its own pair of frames.
        has_shared_noise: Some noise may be common to the frames, so measure how much of it the mean can remove.
    """

    scale_variances: Sequence[Tensor | float] = WHITE_SCALE_VARIANCES
    fits_intensity: bool = True
    refines_flow: bool = True
    has_shared_noise: bool = True


class FusedFrames(NamedTuple):
    """The result of a fusion.

    Attributes:
        frames: The weighted means, with the shape of the input.
        relative_sigma: Their noise level divided by that of the input, at each pixel, with one channel.
    """

    frames: Tensor
    relative_sigma: Tensor


def _select_pairs(frames: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """Return views of the frames `t` and `t + offset` of contiguous (T, S, C, H, W) `frames`, each (N, C, H, W)."""
    earlier = frames[: -abs(offset)].flatten(0, 1)
    later = frames[abs(offset) :].flatten(0, 1)
    return (earlier, later) if offset > 0 else (later, earlier)


def _iterate_flows(frames: Tensor, mean_variance: Tensor, should_refine: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield each offset up to `FUSION_RADIUS` with its flow, composed from the flows between adjacent frames."""
    sequence_count = frames.shape[1]
    adjacent_flow = estimate_flow(*_select_pairs(frames, 1), torch.add(*_select_pairs(mean_variance, 1)))
    flow = adjacent_flow
    for offset in range(1, min(FUSION_RADIUS, len(frames) - 1) + 1):
        if offset > 1:
            flow = compose_flows(flow[:-sequence_count], adjacent_flow[(offset - 1) * sequence_count :])
        if should_refine:
            flow = refine_flow(*_select_pairs(frames, offset), torch.add(*_select_pairs(mean_variance, offset)), flow)
        yield offset, flow
        yield -offset, invert_flow(flow)


@torch.no_grad()
def _fit_gain_and_bias(reference: Tensor, warped: Tensor, variance: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor]:
    """Match the mean and contrast of `warped` to those of `reference`, with less weight on blocks that differ."""
    reference = shrink_images(reference, _BLOCK_LENGTH)
    warped = shrink_images(warped, _BLOCK_LENGTH)
    threshold = resize_images(variance, warped.shape[-2:]) * (_GAIN_FIT_OUTLIER_RATIO / _BLOCK_LENGTH) ** 2
    overlap = resize_images(overlap, warped.shape[-2:])
    gain = torch.ones_like(threshold[..., :1, :1])
    bias = (reference - warped).flatten(2).median(2).values[..., None, None]
    for _ in range(_GAIN_FIT_ITERATION_COUNT):
        squared_error = (gain * warped + bias - reference).square().mean(1, keepdim=True)
        weights = overlap * divide_or_zero(threshold, threshold + squared_error).square()
        weights = divide_or_zero(weights, weights.sum((2, 3), keepdim=True))
        reference_mean, warped_mean = ((weights * x).sum((2, 3), keepdim=True) for x in (reference, warped))
        reference_power = (weights * (reference - reference_mean).square()).sum((1, 2, 3), keepdim=True)
        warped_power = (weights * (warped - warped_mean).square()).sum((1, 2, 3), keepdim=True)
        gain = divide_or_zero(reference_power, warped_power).sqrt().clamp(1 / _MAX_GAIN, _MAX_GAIN)
        bias = reference_mean - gain * warped_mean
    return gain, bias


def _compute_tolerance(frames: Tensor, variance: Tensor, block_variance: Tensor | float) -> Tensor:
    """Return the mean square difference that a negligible error of the flow causes in each block of (N, C, H, W).

    Near an edge, the prior's own error is comparable to the noise, so a mismatch that is well below it does no harm.
    """
    blocks = functional.pad(shrink_images(frames, _BLOCK_LENGTH), [1] * 4, mode="replicate")
    row_differences = blocks[..., 2:, 1:-1] - blocks[..., :-2, 1:-1]
    column_differences = blocks[..., 1:-1, 2:] - blocks[..., 1:-1, :-2]
    energy = blur_binomial((row_differences.square() + column_differences.square()).mean(1, keepdim=True))
    variance = resize_images(variance, energy.shape[-2:])
    # Each of the two differences contains the noise of two blocks.
    squared_gradient = (energy - 4 * block_variance * variance).relu() / (2 * _BLOCK_LENGTH) ** 2
    return (_FLOW_TOLERANCE**2 * squared_gradient).minimum(_MAX_TOLERANCE * variance)


def _compute_match_weight(
    difference: Tensor, variance: Tensor, tolerance: Tensor, scale_variances: Sequence[Tensor | float]
) -> Tensor:
    """Return a weight from 0 to 1 at half resolution, given the expected `variance` of `difference` there."""
    excesses = []
    for scale_variance in scale_variances:
        energy = shrink_images(difference.square(), 2).mean(1, keepdim=True)
        variance = resize_images(variance, energy.shape[-2:])
        expected_energy = scale_variance * variance + resize_images(tolerance, energy.shape[-2:])
        ratio = divide_or_zero(blur_binomial(energy), blur_binomial(expected_energy))
        excesses.append((ratio - _MAX_NOISE_ENERGY_RATIO).relu())
        difference = shrink_images(difference, 2)
    total = excesses.pop()
    for excess in reversed(excesses):
        total = excess + resize_images(total, excess.shape[-2:])
    weight = (-total).exp()
    context = blur_binomial(shrink_images(weight, _CONTEXT_BLOCK_LENGTH))
    trust = apply_ramp(context, *_CONTEXT_RANGE) * apply_ramp(weight.mean((2, 3), keepdim=True), *_SCENE_CUT_RANGE)
    return weight * resize_images(trust, weight.shape[-2:])


def _estimate_independent_fraction(frames: Tensor, variance: Tensor) -> Tensor:
    """Estimate the fraction of each frame's noise variance that adjacent frames do not share, (T, S, 1, 1, 1).

    It is below 1 for a fixed pattern, for repeated frames, and for the errors that all frames inherit from an operator.
    """
    energy = frames.diff(dim=0).square().mean((2, 3, 4), keepdim=True)
    expected_energy = _MIN_INDEPENDENT_VARIANCE_RATIO * (variance[1:] + variance[:-1])
    fraction = divide_or_zero(energy, expected_energy).clamp_max(1)
    return (torch.cat([fraction[:1], fraction]) + torch.cat([fraction, fraction[-1:]])) / 2


def fuse_frames(frames: Tensor, variance: Tensor, settings: FusionSettings) -> FusedFrames:
    """Average each frame with its aligned neighbors. For gradients, the flow and the weights are constants.

    Args:
        frames: S noisy sequences of at least two frames, in common units, shape (T, S, C, H, W).
        variance: Their noise variance, shape (T, S, 1, 1, 1) or (T, S, 1, H, W).
        settings: The assumptions about their differences.

    Returns:
        The means, and the noise that remains in them.
    """
    frames = frames.contiguous()
    guide = frames.detach()
    sequence_shape = frames.shape[:2]
    size = frames.shape[-2:]
    half_size = shrink_images(guide[0], 2).shape[-2:]
    mean_variance = variance.detach().mean((3, 4), keepdim=True)
    variance = resize_images(variance.detach().flatten(0, 1), half_size)
    tolerance = _compute_tolerance(guide.flatten(0, 1), variance, settings.scale_variances[2])
    variance, tolerance = (torch.unflatten(values, 0, sequence_shape) for values in (variance, tolerance))

    weight_sum = torch.ones_like(variance)
    variance_sum = variance.clone()
    difference_sum = torch.zeros_like(frames)
    for offset, flow in _iterate_flows(guide, mean_variance, settings.refines_flow):
        reference, moved = _select_pairs(frames, offset)
        reference_variance, moved_variance = _select_pairs(variance, offset)
        reference_level, moved_level = _select_pairs(mean_variance, offset)
        warped = warp_images(moved, flow)
        warped_variance = warp_images(moved_variance, flow, "bilinear")
        overlap = compute_overlap(flow, half_size)
        if settings.fits_intensity:
            gain, bias = _fit_gain_and_bias(reference, warped, reference_variance + warped_variance, overlap)
            warped = bias.addcmul(gain, warped)
            warped_variance = gain.square() * warped_variance
            moved_level = gain.square() * moved_level
        difference = warped - reference
        weight = overlap * _compute_match_weight(
            difference.detach(),
            reference_variance + warped_variance,
            _select_pairs(tolerance, offset)[0],
            settings.scale_variances,
        )
        # Local variances depend on the counts, so weighting by them would favor the darker frame.
        weight = weight * divide_or_zero(reference_level, moved_level).clamp_max(1)
        _select_pairs(weight_sum, offset)[0].add_(weight)
        _select_pairs(variance_sum, offset)[0].addcmul_(weight.square(), warped_variance)
        _select_pairs(difference_sum, offset)[0].addcmul_(resize_images(weight, size), difference)

    def enlarge_maps(values: Tensor) -> Tensor:
        return torch.unflatten(resize_images(values.flatten(0, 1), size), 0, sequence_shape)

    removed_fraction = 1 - divide_or_zero(variance_sum / weight_sum.square(), variance)
    if settings.has_shared_noise:
        removed_fraction = removed_fraction * _estimate_independent_fraction(guide, mean_variance)
    return FusedFrames(
        frames=frames.addcdiv(difference_sum, enlarge_maps(weight_sum)),
        relative_sigma=enlarge_maps((1 - removed_fraction).sqrt()),
    )
