"""Separation of the bright sources in a blurred image from the scene around them."""

import torch
from torch import Tensor
from torch.nn import functional

from ..core import apply_ramp
from ..linear import LinearOperator

# Most of the data of a saturated source is only a bound, so its fit takes twice as many steps.
_STEP_COUNT = 60
# The ranges of brightness over which a peak becomes a source, and a pixel near it part of that source. The unit is
# about half the range of the scene.
_PEAK_RANGE = (15, 25)
_PIXEL_RANGE = (3, 6)


@torch.no_grad()
def fit_bright_sources(
    blur: LinearOperator, y: Tensor, valid_mask: Tensor, saturated_mask: Tensor | None, sigma: Tensor
) -> tuple[Tensor, Tensor]:
    """Deconvolve the sources that are far brighter than the rest of an image.

    A linear deconvolution rings around a source in proportion to its brightness, and a prior cannot remove rings that
    exceed the scene. Richardson-Lucy does not ring, because it keeps the image positive, and it converges fastest where
    the image is brightest. Its steps are extrapolated in the logarithm (Biggs and Andrews, Appl. Opt. 1997).

    Args:
        blur: A convolution with a non-negative kernel.
        y: Its measurement in normalized units, shape (B, C, H, W).
        valid_mask: True at the entries to use; broadcasts against `y`.
        saturated_mask: True at the entries that are only lower bounds, or None.
        sigma: The highest noise level in each image, shape (B, 1, ...).

    Returns:
        A non-negative image that is zero except at the sources, shape (B, *blur.space.shape); and the
        contrast of the scene around them, shape (B, C, 1, ...).
    """
    weights = valid_mask.to(y).expand_as(y)
    values = torch.where(valid_mask, y, torch.nan).flatten(2)
    sample = values[..., :: values.shape[2] // 20_000 | 1]
    low, median, high = sample.nanquantile(y.new_tensor([0.01, 0.5, 0.95]), dim=2).view(
        3, *y.shape[:2], *[1] * (y.ndim - 2)
    )
    # The iteration amplifies noise, so a source must also exceed that by far.
    unit = ((median - low).maximum((high - low) / 2) + 10 * sigma).clamp_min(torch.finfo(y.dtype).eps)
    # In these units the scene lies between 0.2 and a few units.
    counts = ((y - low) / unit + 0.2).clamp_min(0.1)
    coverage = blur.adjoint(weights)

    x = torch.ones_like(coverage)
    extrapolated = x
    for step in range(_STEP_COUNT if saturated_mask is None else 2 * _STEP_COUNT):
        ratio = counts / blur.forward(extrapolated).clamp_min(0.01)
        if saturated_mask is not None:
            ratio = torch.where(saturated_mask, ratio.clamp_min(1), ratio)
        # The constant damps the pixels beyond the border, which the data barely covers.
        factor = (blur.adjoint(weights * ratio) + 0.003) / (coverage + 0.003)
        previous = x
        x = (extrapolated * factor).clamp_min(0.01)
        extrapolated = x * (x / previous).clamp(0.5, 2) ** (step / (step + 3))
        if step == _STEP_COUNT // 6 and (x * coverage).amax() < _PIXEL_RANGE[1]:
            return torch.zeros_like(x), unit
    source_weight = apply_ramp(functional.max_pool2d(x * coverage, 5, 1, 2), *_PEAK_RANGE) * apply_ramp(
        x, *_PIXEL_RANGE
    )
    return unit * (x - 1) * source_weight, unit
