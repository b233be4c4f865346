"""The level of the noise that an image had before it was compressed."""

import torch
from torch import Tensor
from torch.nn import functional

from ._jpeg import BLOCK_SIZE, JpegOperator

_FLAT_BLOCK_FRACTION = 0.15
_MIN_FLAT_BLOCK_COUNT = 8
# Coefficients whose two frequency indices have a smaller sum hold the gradients of even a flat block.
_MIN_FREQUENCY_SUM = 3
# Blocks whose mean is this close to black or white, as a fraction of the peak, have lost their noise by clipping.
_CLIPPING_MARGIN = 0.02
# Magnitudes are clamped to this many steps, which bounds the influence of an edge.
_MAX_INDEX = 8
# The candidate levels, as fractions of the peak.
_LEVELS = torch.logspace(-3.3, -0.5, 256)


def _estimate_image_noise(indices: Tensor, steps: Tensor) -> Tensor:
    """Estimate the noise of one luma plane from `indices` (rows, columns, 8, 8) and `steps` in units of the peak."""
    frequencies = torch.arange(BLOCK_SIZE, device=indices.device)
    frequency_sums = frequencies + frequencies[:, None]
    is_measured = (frequency_sums >= _MIN_FREQUENCY_SUM) & (frequency_sums % 2 == 1)
    is_ranked = (frequency_sums > 0) & ~is_measured
    magnitudes = indices.abs().clamp_max(_MAX_INDEX)

    # Blocks are ranked by other coefficients than those that are measured, so the selection does not bias the level.
    activity = magnitudes[..., is_ranked].sum(-1).to(steps)[None]
    activity = functional.avg_pool2d(activity, 3, stride=1, padding=1, count_include_pad=False)[0] + activity[0]
    is_unclipped = (indices[..., 0, 0] * steps[0, 0] / BLOCK_SIZE).abs() < 1 / 2 - _CLIPPING_MARGIN
    block_count = round(_FLAT_BLOCK_FRACTION * int(is_unclipped.sum()))
    if block_count < _MIN_FLAT_BLOCK_COUNT:
        return steps.new_zeros(())
    flat_blocks = activity[is_unclipped].argsort(stable=True)[:block_count]
    observed = magnitudes[is_unclipped][flat_blocks][:, is_measured].sum() / block_count

    # E min(|round(n / step)|, m) is the sum over j <= m of P(|n| > (j - 1/2) step).
    levels = _LEVELS.to(steps)
    boundaries = (torch.arange(_MAX_INDEX).to(steps) + 1 / 2)[:, None] * steps[is_measured]
    expected = 2 * torch.special.ndtr(-boundaries / levels[:, None, None]).sum((1, 2))
    level: Tensor = torch.where(expected < observed, levels, 0).max()
    return level


def estimate_jpeg_noise(operator: JpegOperator) -> Tensor:
    """Find the white noise whose quantized coefficients would be as large as those of the flattest luma blocks.

    Args:
        operator: The operator, which holds the quantized coefficients.

    Returns:
        The standard deviation in each channel, in the caller's units, shape (B, 1, 1, 1). It is 0 if the quantization
        has removed the noise, and too high if the whole image is textured.
    """
    steps = (operator.steps[0] / operator.peak).to(operator.operator_norm)
    levels = torch.stack([_estimate_image_noise(indices, steps) for indices in operator.indices[0]])
    luma_gain = operator.transform.compute_noise_gains(operator.space.channels)[0]
    return levels.view(-1, 1, 1, 1) * (operator.peak / luma_gain)
