"""Color filter arrays: their patterns, and their composition with other operators.

A pattern is a string with the color of each pixel of the repeating square, row by row: "RGGB" for a Bayer sensor, and
36 letters for X-Trans.
"""

import math

import torch
from deepinv.physics import Blur, BlurFFT, Denoising, Downsampling, Inpainting, LinearPhysics
from torch import Tensor

from ._physics import Mosaic, ValidConvolution, ValidDownsampling
from ._regions import build_mask_physics

_MASK_PHYSICS = (Denoising, Inpainting)
_CONVOLUTION_PHYSICS = (Blur, BlurFFT, Downsampling, ValidConvolution, ValidDownsampling)


def is_color_filter_pattern(pattern: object) -> bool:
    """Return whether `pattern` lists a square of the letters R, G and B, in either case, in which each occurs."""
    if not isinstance(pattern, str):
        return False
    return set(pattern.upper()) == set("RGB") and math.isqrt(len(pattern)) ** 2 == len(pattern)


def build_color_filter(pattern: str, name: str = "pattern") -> Mosaic:
    """Build the operator that samples RGB images through a color filter array.

    Args:
        pattern: The colors of the top left square of pixels, row by row.
        name: The name of the caller's parameter, for the error message.

    Returns:
        The operator, for images of any size.

    Raises:
        ValueError: `pattern` is not a square of R, G and B.
    """
    if not is_color_filter_pattern(pattern):
        raise ValueError(
            f"{name} is {pattern!r}: give the colors of the top left square of pixels row by row, such as 'RGGB', "
            "'BGGR', 'GRBG' or 'GBRG'."
        )
    period = math.isqrt(len(pattern))
    tile = [[float(letter == color) for letter in pattern.upper()] for color in "RGB"]
    return Mosaic(torch.tensor(tile).view(1, 3, period, period))


def build_color_mask(color_filter: Mosaic, values: Tensor) -> Tensor:
    """Return the boolean mask of the sampled colors, which broadcasts against `values` of shape (B, C, *spatial)."""
    mask = color_filter.build_mask(values.new_empty(values.shape[-2:], dtype=torch.bool))
    return mask if values.ndim == 4 else mask[:, :, None]


def get_sensor_mask(physics: LinearPhysics, y: Tensor) -> Tensor | None:
    """Find the pixels of a measurement that a color filter array could cover.

    Args:
        physics: The caller's operator.
        y: Its measurement in deepinv's layout.

    Returns:
        A boolean mask of the observed pixels, with the shape of `y`. None unless `y` is a real single-channel image or
        volume from a mask, a blur or a downsampling; a subclass may override `A`, and does not count.
    """
    if type(physics) not in (*_MASK_PHYSICS, *_CONVOLUTION_PHYSICS):
        return None
    if y.is_complex() or y.ndim not in (4, 5) or y.shape[1] != 1:
        return None
    if type(physics) in _CONVOLUTION_PHYSICS:
        return y.new_ones((), dtype=torch.bool).expand_as(y)
    mask = physics.mask
    # The conversion of the operator reports a mask that does not fit.
    if not isinstance(mask, Tensor) or mask.ndim > y.ndim:
        return None
    if any(length not in (1, expected) for length, expected in zip(mask.shape[::-1], y.shape[::-1], strict=False)):
        return None
    return mask.to(y.device).bool().expand_as(y)


def compose_color_filter(physics: LinearPhysics, y: Tensor, color_filter: Mosaic) -> tuple[LinearPhysics, Tensor]:
    """Express a measurement through a color filter array as one of RGB images.

    Args:
        physics: An operator for which `get_sensor_mask` returns a mask.
        y: The raw values, shape (B, 1, *spatial).
        color_filter: The filter array.

    Returns:
        The operator on RGB images, and its measurement of shape (B, 3, *spatial). The colors that were not sampled
        are outside the operator's mask if it has one, and otherwise NaN.
    """
    color_mask = build_color_mask(color_filter, y)
    if type(physics) in _MASK_PHYSICS:
        mask = (physics.mask.to(y.device) * color_mask).expand(-1, -1, *y.shape[2:])
        return build_mask_physics(mask), y.expand(-1, 3, *y.shape[2:])
    if not y.is_floating_point():
        y = y.to(torch.float64 if y.itemsize > 2 else torch.float32)
    return physics, y.where(color_mask, torch.nan)
