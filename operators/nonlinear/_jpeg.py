"""JPEG compression (ITU-T T.81, with the color space of JFIF) as a measurement operator."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import scipy.fft
import torch
from deepinv.physics import Physics
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..core import Space, as_tensor, pad_edges, require_finite, require_size
from ..linear import Masking

BLOCK_SIZE = 8
_MAX_LEVEL = 255
_LEVEL_SHIFT = 128
_DCT_MATRIX = torch.from_numpy(scipy.fft.dct(np.eye(BLOCK_SIZE), axis=0, norm="ortho"))
_RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], dtype=torch.float64
)
# In 8-bit levels. Rounding the pixels of a decoded image moves its coefficients by an RMS of 0.3.
_MAX_REQUANTIZATION_ERROR = 1.0
_MAX_REQUANTIZATION_ERROR_TO_CONTRAST_RATIO = 0.5


def _mix_channels(matrix: Tensor, x: Tensor) -> Tensor:
    """Multiply each pixel of an RGB or YCbCr batch by a 3 x 3 matrix. One channel is returned unchanged."""
    return x if x.shape[1] == 1 else torch.einsum("ij,bjhw->bihw", matrix.to(x), x)


def upsample_plane(plane: Tensor, factors: tuple[int, int]) -> Tensor:
    """Interpolate (B, 1, H, W) bilinearly, with a correction that makes this a right inverse of average pooling."""
    if factors == (1, 1):
        return plane
    smooth: Tensor = functional.interpolate(plane, scale_factor=factors, mode="bilinear")
    deficit = plane - functional.avg_pool2d(smooth, factors)
    return smooth + deficit.repeat_interleave(factors[0], 2).repeat_interleave(factors[1], 3)


def _transform_blocks(plane: Tensor) -> Tensor:
    """Compute the orthonormal DCT of the blocks of (B, 1, H, W), with shape (B, H / 8, W / 8, 8, 8)."""
    matrix = _DCT_MATRIX.to(plane)
    return matrix @ plane[:, 0].unfold(1, BLOCK_SIZE, BLOCK_SIZE).unfold(2, BLOCK_SIZE, BLOCK_SIZE) @ matrix.T


def _invert_blocks(coefficients: Tensor) -> Tensor:
    """Undo `_transform_blocks`."""
    matrix = _DCT_MATRIX.to(coefficients)
    return (matrix.T @ coefficients @ matrix).transpose(2, 3).flatten(3).flatten(1, 2)[:, None]


@dataclass(frozen=True)
class JpegTransform:
    """The linear part of JPEG: conversion to YCbCr, edge padding, chroma subsampling and the block DCT.

    Attributes:
        size: Height and width of the image.
        subsampling: Vertical and horizontal subsampling factor of the chroma components.
    """

    size: tuple[int, ...]
    subsampling: tuple[int, int]

    def get_factors(self, component_index: int) -> tuple[int, int]:
        """Return the subsampling factors of a component; index 0 is the luma."""
        return self.subsampling if component_index > 0 else (1, 1)

    def compute_coefficients(self, x: Tensor) -> list[Tensor]:
        """Transform a batch.

        Args:
            x: Grayscale or RGB images, shape (B, 1 or 3, *size).

        Returns:
            The coefficients of each component, shape (B, block rows, block columns, 8, 8).
        """
        components = []
        for index, plane in enumerate(_mix_channels(_RGB_TO_YCBCR, x).split(1, dim=1)):
            factors = self.get_factors(index)
            block_lengths = [BLOCK_SIZE * factor for factor in factors]
            padded_size = tuple(length + -length % unit for length, unit in zip(self.size, block_lengths, strict=True))
            if padded_size != self.size:
                plane = pad_edges(plane, Space(1, padded_size), (0, 0))
            components.append(_transform_blocks(functional.avg_pool2d(plane, factors)))
        return components

    def synthesize_image(self, components: Sequence[Tensor]) -> Tensor:
        """Invert `compute_coefficients`: exactly, as a right inverse, in the blocks that have no padding.

        Args:
            components: The coefficients of each component.

        Returns:
            Images of shape (B, 1 or 3, *size).
        """
        height, width = self.size
        planes = [
            upsample_plane(_invert_blocks(coefficients), self.get_factors(index))[..., :height, :width]
            for index, coefficients in enumerate(components)
        ]
        return _mix_channels(_RGB_TO_YCBCR.inverse(), torch.cat(planes, dim=1))

    def compute_noise_gains(self, component_count: int) -> list[float]:
        """Return the standard deviation of each component's coefficients under white noise of unit variance."""
        if component_count == 1:
            return [1.0]
        norms = _RGB_TO_YCBCR.norm(dim=1).tolist()
        return [norm / math.prod(self.get_factors(index)) ** 0.5 for index, norm in enumerate(norms)]


class JpegCompression(Physics):  # type: ignore[misc]
    """Compression followed by decompression without rounding or clipping. Build it with `jpeg` or `io.read_jpeg`.

    Args:
        tables: The quantization steps of Y, Cb and Cr, or of Y alone, in 8-bit levels; shape (3 or 1, 8, 8).
        subsampling: Vertical and horizontal subsampling factor of the chroma components.
        peak: The value of white in the images.
    """

    def __init__(self, tables: Tensor, subsampling: tuple[int, int], peak: float) -> None:
        """Store the parameters."""
        super().__init__()
        self.register_buffer("steps", tables.double() * (peak / _MAX_LEVEL))
        self.subsampling = subsampling
        self.peak = peak

    def get_steps(self, x: Tensor) -> Tensor:
        """Return the quantization steps of the components of `x` in its units, shape (C, 8, 8).

        Raises:
            ValueError: `x` is not a batch of real grayscale or RGB images for which there are tables.
        """
        channel_counts = sorted({1, len(self.steps)})
        if x.ndim != 4 or x.shape[1] not in channel_counts or x.is_complex():
            raise ValueError(
                f"this JPEG operator takes real images (B, C, H, W) with C in {channel_counts}, but received "
                f"{x.dtype} of shape {tuple(x.shape)}."
            )
        steps: Tensor = self.steps[: x.shape[1]].to(x)
        return steps

    def compute_indices(self, x: Tensor) -> list[Tensor]:
        """Divide the coefficients of images (B, C, H, W) by their steps; the encoder stores the nearest integers."""
        steps = self.get_steps(x)
        transform = JpegTransform(tuple(x.shape[2:]), self.subsampling)
        components = transform.compute_coefficients(x - self.peak * _LEVEL_SHIFT / _MAX_LEVEL)
        return [coefficients / step for coefficients, step in zip(components, steps, strict=True)]

    def decode_indices(self, indices: Sequence[Tensor], size: tuple[int, ...]) -> Tensor:
        """Decode quantized coefficients, in the form of `compute_indices`, to images of shape (B, C, *size)."""
        components = [values * step.to(values) for values, step in zip(indices, self.steps, strict=False)]
        image = JpegTransform(size, self.subsampling).synthesize_image(components)
        return image + self.peak * _LEVEL_SHIFT / _MAX_LEVEL

    def A(self, x: Tensor, **_: Any) -> Tensor:
        """Compress and decompress images of shape (B, 1 or 3, H, W)."""
        indices = self.compute_indices(x if x.is_floating_point() else x.float())
        return self.decode_indices([values.round() for values in indices], tuple(x.shape[2:]))


def _get_standard_tables(quality: int) -> Tensor:
    """Return the tables that libjpeg uses for Y, Cb and Cr at `quality`, shape (3, 8, 8)."""
    if not isinstance(quality, Integral) or not 1 <= quality <= 100:
        raise ValueError(f"quality is {quality!r}: give an integer from 1 to 100, or quantization tables.")
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=int(quality))
    with Image.open(buffer) as image:
        tables = image.quantization
    return torch.tensor([tables[0], tables[1], tables[1]]).view(3, BLOCK_SIZE, BLOCK_SIZE)


def jpeg(
    quality: int | ArrayLike | Tensor, *, subsampling: tuple[int, int] = (2, 2), peak: float = 255
) -> JpegCompression:
    """Build the operator of JPEG compression. For a file, `pnp_wne.io.read_jpeg` returns it with its measurement.

    Args:
        quality: libjpeg's quality from 1 to 100; or the quantization tables of Y, Cb and Cr with shape (3, 8, 8), or
            of a grayscale image with shape (1, 8, 8).
        subsampling: Vertical and horizontal subsampling factor of the chroma: (2, 2) for 4:2:0, (1, 2) for 4:2:2, and
            (1, 1) for 4:4:4.
        peak: The value of white in the images: 255 for 8-bit values, or 1 for deepinv's convention.

    Returns:
        An operator on grayscale and RGB images, whose output is the decoded image before rounding and clipping.

    Raises:
        ValueError: An argument is out of range or has the wrong shape.
    """
    tables = _get_standard_tables(quality) if np.ndim(quality) == 0 else as_tensor(quality, "quality").double()  # type: ignore[arg-type]
    if tables.shape not in ((1, BLOCK_SIZE, BLOCK_SIZE), (3, BLOCK_SIZE, BLOCK_SIZE)) or not (tables > 0).all():
        raise ValueError(f"quality has shape {tuple(tables.shape)}: give positive tables of shape (1 or 3, 8, 8).")
    if np.shape(subsampling) != (2,) or not all(isinstance(factor, Integral) and factor > 0 for factor in subsampling):
        raise ValueError(f"subsampling is {subsampling!r}: give two positive integers, such as (2, 2) for 4:2:0.")
    if not 0 < peak < math.inf:
        raise ValueError(f"peak is {peak}: give the positive value of white, such as 255 or 1.")
    return JpegCompression(tables, (int(subsampling[0]), int(subsampling[1])), float(peak))


class JpegOperator(Masking):
    """The solver's form of `JpegCompression`: the identity, with the quantization that bounds the error of `y`.

    Args:
        physics: The caller's operator.
        y: The decoded images in the caller's units, shape (B, C, H, W).
        like: Tensor with the dtype and device of the computation.

    Attributes:
        transform: The linear part of the compression.
        steps: The quantization steps in the caller's units, shape (C, 8, 8).
        indices: The quantized coefficients of each component, as `JpegTransform.compute_coefficients` arranges them.
        peak: The value of white in the caller's units.

    Raises:
        ValueError: `y` is not finite, or is not an output of `physics`.
    """

    def __init__(self, physics: JpegCompression, y: Tensor, like: Tensor) -> None:
        """Recover the quantized coefficients from `y`."""
        self.steps = physics.get_steps(y)
        require_size(*y.shape[2:])
        require_finite("y", y)
        space = Space(y.shape[1], tuple(y.shape[2:]))
        super().__init__(y.new_ones(1, 1, *space.size), space, like.new_empty(len(y), 0))
        self.channel_weights = None
        self.transform = JpegTransform(self.space.size, physics.subsampling)
        self.peak = physics.peak
        fractional_indices = physics.compute_indices(y.detach())
        self.indices = [values.round().short() for values in fractional_indices]
        self._validate_measurement(y.detach(), (fractional_indices[0] - self.indices[0]) * self.steps[0])

    def _validate_measurement(self, y: Tensor, luma_error: Tensor) -> None:
        """Raise `ValueError` unless quantizing `y` again leaves the median luma block without padding unchanged."""
        row_count, column_count = (length // BLOCK_SIZE for length in self.space.size)
        if row_count * column_count == 0:
            return
        level = self.peak / _MAX_LEVEL
        block_errors = (luma_error[:, :row_count, :column_count] / level).square().mean((3, 4)).sqrt()
        error = block_errors.flatten(1).median(1).values
        contrast = (y / level).flatten(1).std(1)
        # Values in [0, 1] with a peak of 255 are one flat block, whose whole contrast is lost.
        exceeds_contrast = (error > _MAX_REQUANTIZATION_ERROR_TO_CONTRAST_RATIO * contrast) & (contrast > 0)
        if ((error > _MAX_REQUANTIZATION_ERROR) | exceeds_contrast).any():
            raise ValueError(
                f"y is not an output of this JPEG operator: its values, from {y.min():g} to {y.max():g}, do not match "
                f"the quantization tables and peak={self.peak:g}. Use pnp_wne.io.read_jpeg, which returns both."
            )
