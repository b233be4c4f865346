"""Converters for the deepinv operators whose structure is known from their class."""

import math
from collections.abc import Callable, Sequence

import torch
from deepinv.physics import (
    MRI,
    Blur,
    BlurFFT,
    Demosaicing,
    Denoising,
    Downsampling,
    Inpainting,
    LinearPhysics,
    MultiCoilMRI,
)
from torch import Tensor

from ..core import Space, compute_fast_length, require_broadcastable, require_images, require_size
from ._buffers import ConvertedPhysics, expand_mask, read_buffer
from ._convolution import Convolution
from ._masking import Masking
from ._padded_convolution import PaddedConvolution
from ._physics import Mosaic, NonCartesianMRI, SoftSenseMRI, ValidConvolution, ValidDownsampling
from ._sense_conversion import convert_cartesian_mri, convert_non_cartesian_mri

# In voxels along Z, Y and X. With narrower lateral margins, out-of-focus light from beyond the boundary accumulates
# in a bright line along it.
_MAX_MARGINS = (16, 32, 32)

type FastPath = Callable[[LinearPhysics, Tensor, Tensor], ConvertedPhysics]
"""A converter. It takes the operator, a tensor with the batch size, dtype and device to use, and the real data."""


def build_convolution(
    kernel: Tensor, y: Tensor, image_size: Sequence[int] | None, factor: int, padding: str, like: Tensor
) -> ConvertedPhysics:
    """Build the operator for a convolution with one of deepinv's padding modes, followed by decimation.

    Args:
        kernel: Tensor (B or 1, C or 1, *extent) in the precision of `y`.
        y: Measurement (B, C, *spatial).
        image_size: A shape that ends with the spatial size of the image, or None to infer that size from `y`.
        factor: Decimation factor.
        padding: "valid", "circular", "reflect", "replicate", "constant" or "zeros".
        like: Tensor with the batch size, dtype and device of the computation.

    Returns:
        The operator, and `y`.

    Raises:
        ValueError: If the shapes of the kernel, the image and `y` are inconsistent.
    """
    data_space = _get_data_space(y)
    require_broadcastable("kernel", kernel.shape, y.shape, same_size=False)
    extent = tuple(kernel.shape[2:])
    margins = [length - 1 if padding == "valid" else 0 for length in extent]
    if image_size is None:
        # A valid convolution does not depend on the pixels after its last sample.
        unused_length = factor - 1 if padding == "valid" else 0
        image_size = [
            factor * length - unused_length + margin for length, margin in zip(data_space.size, margins, strict=True)
        ]
    space = Space(data_space.channels, tuple(image_size[-data_space.rank :]))
    blurred_size = [length - margin for length, margin in zip(space.size, margins, strict=True)]
    require_size(*blurred_size)
    output_size = tuple(math.ceil(length / factor) for length in blurred_size)
    if output_size != data_space.size:
        raise ValueError(
            f"The operator maps an image of size {space.size} to data of size {output_size}, but y has shape "
            f"{tuple(y.shape)} as (B, C, H, W). Build the operator for this image size."
        )
    max_extent = data_space.size if factor == 1 else space.size
    if any(length > limit for length, limit in zip(extent, max_extent, strict=True)):
        raise ValueError(
            f"The kernel, of size {extent}, is larger than the image, of size {max_extent}. "
            "Crop the kernel, or check that the two are not swapped."
        )
    is_periodic = padding == "circular" and all(length % factor == 0 for length in space.size)
    if is_periodic or padding == "valid":
        return Convolution(kernel, space, factor, is_periodic, like), y
    mode = "constant" if padding == "zeros" else padding
    return PaddedConvolution(kernel, space, factor, mode, like), y


def convert_blur_with_margin(physics: ValidConvolution, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Approximate a valid 3-D blur by a periodic blur whose domain exceeds the data by a narrow margin.

    A PSF is often as large as its stack, so the exact domain would have eight times as many voxels as the data.

    Args:
        physics: The blur.
        like: Tensor with the batch size, dtype and device of the computation.
        y: Measurement (B, C, D, H, W).

    Returns:
        The operator, which has an `output_window`, and `y`.
    """
    kernel = _read_kernel(physics, y)
    data_space = _get_data_space(y)
    require_broadcastable("kernel", kernel.shape, y.shape, same_size=False)
    require_size(*data_space.size)
    size = []
    for data_length, kernel_length, max_margin in zip(data_space.size, kernel.shape[2:], _MAX_MARGINS, strict=True):
        margin = min(kernel_length - 1, max_margin)
        size.append(compute_fast_length(data_length + margin) if margin else data_length)
    space = Space(data_space.channels, tuple(size))
    kernel = _wrap_kernel(kernel, space.size)
    return Convolution(kernel, space, factor=1, periodic=True, like=like, measured=data_space.size), y


def _get_data_space(y: Tensor) -> Space:
    """Return the space of an image-domain measurement, after validating its number of axes."""
    require_images(y)
    return Space(y.shape[1], tuple(y.shape[2:]))


def _read_kernel(physics: LinearPhysics, y: Tensor) -> Tensor:
    """Read the `filter` of an operator with the dtype, device and number of axes of `y`."""
    return read_buffer(physics, "filter", y, y.ndim)


def _wrap_kernel(kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """Alias a centered kernel onto a periodic grid of `size`, along each axis on which it is longer than the grid."""
    for axis, period in enumerate(size, start=2):
        length = kernel.shape[axis]
        if length > period:
            indices = (torch.arange(length, device=kernel.device) - length // 2 + period // 2) % period
            wrapped = kernel.new_zeros(*kernel.shape[:axis], period, *kernel.shape[axis + 1 :])
            kernel = wrapped.index_add(axis, indices, kernel)
    return kernel


def _convert_mask(physics: LinearPhysics, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert an operator that multiplies by its `mask`. A scalar mask is denoising."""
    space = _get_data_space(y)
    mask = read_buffer(physics, "mask", y, y.ndim)
    return Masking(expand_mask(mask, space.size), space, like, is_identity=mask.numel() == 1), y


def _convert_mosaic(physics: Mosaic, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert a color filter array to a mask on three copies of the raw values."""
    if _get_data_space(y).channels != 1:
        raise ValueError(f"A mosaic has one channel, but y has {y.shape[1]}: pass the sensor's raw values.")
    y = y.expand(-1, 3, -1, -1)
    return Masking(physics.build_mask(y), _get_data_space(y), like), y


def _convert_blur(physics: Blur, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert a blur with any padding, whose image size follows from `y`."""
    return build_convolution(_read_kernel(physics, y), y, image_size=None, factor=1, padding=physics.padding, like=like)


def _convert_periodic_blur(physics: BlurFFT, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert a periodic blur that was built for a fixed image size."""
    return build_convolution(_read_kernel(physics, y), y, physics.img_size, factor=1, padding="circular", like=like)


def _convert_downsampling(physics: Downsampling, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert deepinv's downsampling, which is plain decimation if it has no filter."""
    kernel = y.new_ones([1] * y.ndim) if physics.filter is None else _read_kernel(physics, y)
    return build_convolution(kernel, y, physics.imsize, physics.factor, physics.padding, like)


def _convert_valid_downsampling(physics: ValidDownsampling, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert downsampling with an unknown boundary, whose image size follows from `y`."""
    kernel = _read_kernel(physics, y)
    return build_convolution(kernel, y, image_size=None, factor=physics.factor, padding="valid", like=like)


FAST_PATHS: dict[type, FastPath] = {
    Denoising: _convert_mask,
    Inpainting: _convert_mask,
    Demosaicing: _convert_mask,
    Mosaic: _convert_mosaic,
    Blur: _convert_blur,
    ValidConvolution: _convert_blur,
    BlurFFT: _convert_periodic_blur,
    Downsampling: _convert_downsampling,
    ValidDownsampling: _convert_valid_downsampling,
    MRI: convert_cartesian_mri,
    MultiCoilMRI: convert_cartesian_mri,
    SoftSenseMRI: convert_cartesian_mri,
    NonCartesianMRI: convert_non_cartesian_mri,
}
