"""Constructors of deepinv operators from plain arrays."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from deepinv.physics import Inpainting, LinearPhysics
from numpy.typing import ArrayLike
from torch import Tensor

from ..core import Axes, as_tensor, get_float64_device, is_image_shape, require_finite, require_signal, validate_spacing
from ._color_filter import build_color_filter
from ._kernels import normalize_kernel, preprocess_kernels, resample_kernels
from ._physics import Mosaic, ValidConvolution, ValidDownsampling

# Provisional labels for the last axes of a mask, until `solve` supplies the real ones.
_PROVISIONAL_AXES = "ABDEFGCZYX"


def _to_batch(name: str, values: ArrayLike | Tensor, axes: str | None) -> Tensor:
    """Convert a mask or kernel to (B, C, H, W) or (B, C, D, H, W). A 3-D array that is not (H, W, C) is a volume."""
    tensor = as_tensor(values, name)
    if tensor.is_complex():
        raise TypeError(f"The {name} is complex: it must be real.")
    has_deepinv_layout = isinstance(values, Tensor) and axes is None
    if tensor.ndim < 2 or (has_deepinv_layout and tensor.ndim > 5):
        raise ValueError(f"The {name} has shape {tuple(tensor.shape)}: pass one with rows and columns, (H, W).")
    if has_deepinv_layout:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
    else:
        if axes is None and tensor.ndim == 3 and not is_image_shape(tensor.shape):
            axes = "ZYX"
        tensor = Axes.from_letters(axes, tuple(tensor.shape), name).to_batch(tensor)
    tensor = tensor.to(get_float64_device(tensor.device))
    require_finite(name, tensor)
    return tensor


def inpainting(mask: ArrayLike | Tensor, axes: str | None = None) -> Inpainting:
    """Build the operator of missing pixels, `y = mask * x`.

    The mask is binary and therefore has no gradient. For a learnable gain, use `deepinv.physics.Inpainting`.

    Args:
        mask: Zero where a pixel is missing, and one other value where it is observed. A 2-D mask applies to every
            plane. A tensor is (C, H, W), (B, C, H, W) or (B, C, D, H, W).
        axes: Axis labels of `mask`, as in `solve`. By default, a NumPy mask with as many axes as `y` has the `axes`
            that are passed to `solve`.

    Returns:
        A deepinv operator with a mask of zeros and ones.

    Raises:
        TypeError: If `mask` is complex or not numeric.
        ValueError: If `mask` is all zeros, is not finite, has several non-zero values, or does not match `axes`.
    """
    unlabeled_ndim = np.ndim(mask) if axes is None and not isinstance(mask, Tensor) else 0
    if unlabeled_ndim > 3:
        axes = _PROVISIONAL_AXES[-unlabeled_ndim:]
    batch = _to_batch("mask", mask, axes or None).detach()
    if batch.dtype != torch.bool:
        batch = batch.double()
    observed = batch.bool()
    require_signal(observed.flatten(1).amax(1), "the mask is all zeros. It must be non-zero where pixels are observed")
    if batch.dtype != torch.bool:
        minimum, maximum = batch[observed].aminmax()
        if minimum != maximum:
            raise ValueError(
                f"The mask has non-zero values from {minimum:g} to {maximum:g}, so it is ambiguous which pixels are "
                "observed. Threshold it, for example with `mask == mask.max()`."
            )
    operator = Inpainting(batch.shape[1:], mask=observed.float(), device=batch.device)
    # `bind_operator_axes` rebuilds the operator from this array once the axes of the data are known.
    operator.unlabeled_mask = np.asarray(mask) != 0 if unlabeled_ndim > 2 else None
    return operator


def blur(
    kernel: ArrayLike | Tensor, axes: str | None = None, spacing: Sequence[float] | None = None
) -> ValidConvolution:
    """Build the convolution with a kernel, for an image whose content beyond the boundary is unknown.

    The kernel is scaled to sum to 1, and its origin is at index `size // 2`. `A` is a convolution, not a correlation,
    and returns only the pixels that the image fully determines. A kernel in FFT order, with its peak at index 0, is
    centered. An image of a bead, recognized by its non-zero background, is centered on its peak after its background
    and noise are removed.

    A tensor keeps its autograd graph, so gradients reach the parameters that it was computed from. Call `blur` again
    after each update of these parameters.

    Args:
        kernel: The point spread function. By default, an array is (H, W), (H, W, C) or (Z, Y, X), and a tensor is
            (H, W), (C, H, W), (B, C, H, W) or (B, C, D, H, W).
        axes: Axis labels of `kernel`, as in `solve`, such as "CZYX" for one PSF per channel.
        spacing: Voxel pitch of `kernel` along each spatial axis. If `solve` receives a different `spacing`, the kernel
            is resampled.

    Returns:
        A deepinv operator whose domain is larger than the measurement by the kernel size minus 1.

    Raises:
        TypeError: If `kernel` is complex or not numeric.
        ValueError: If `kernel` is not finite, its sum is not positive, or it does not match `axes` or `spacing`; or if
            it is an image of a bead and requires a gradient.
    """
    kernels = preprocess_kernels(_to_batch("kernel", kernel, axes).double())
    validated_spacing = validate_spacing(spacing, kernels.ndim - 2)
    return ValidConvolution(normalize_kernel(kernels), validated_spacing)


def downsampling(factor: int) -> ValidDownsampling:
    """Build antialiased bicubic downsampling, aligned as in Pillow and MATLAB, with an unknown boundary.

    Args:
        factor: Downsampling factor: 2, 3 or 4.

    Returns:
        A deepinv operator for images of any size.

    Raises:
        ValueError: For any other `factor`.
    """
    if not isinstance(factor, Integral) or not 2 <= factor <= 4:
        raise ValueError(f"factor is {factor!r}: pass the integer 2, 3 or 4.")
    return ValidDownsampling(int(factor))


def demosaicing(pattern: str = "RGGB") -> Mosaic:
    """Build the operator of a Bayer sensor, from RGB images (B, 3, H, W) to raw values (B, 1, H, W).

    Args:
        pattern: Colors of the top left 2 x 2 pixels, row by row: "RGGB", "BGGR", "GRBG" or "GBRG". Another sensor
            has a larger square, such as the 36 letters of X-Trans.

    Returns:
        A deepinv operator for images of any size.

    Raises:
        ValueError: For any other `pattern`.
    """
    return build_color_filter(pattern)


def bind_operator_axes(operator: LinearPhysics, axes: Axes | None, spacing: tuple[float, ...] | None) -> LinearPhysics:
    """Adapt an operator from `blur` or `inpainting` to the axes and the voxel pitch of the data.

    Args:
        operator: Any deepinv operator. It is not modified.
        axes: Axes of a NumPy measurement, or None for a tensor.
        spacing: Voxel pitch of the data, or None if it is unknown.

    Returns:
        The adapted operator, or `operator` itself if it needs no change.

    Raises:
        ValueError: If the kernel is 3-D and the data is not, or if the data is 3-D and the operator is 2-D only.
    """
    if type(operator) is ValidConvolution:
        return _bind_blur_axes(operator, axes, spacing)
    if axes is None:
        return operator
    if type(operator) is Inpainting:
        return _bind_mask_axes(operator, axes)
    if "Z" in axes.letters and isinstance(operator, ValidDownsampling | Mosaic):
        raise ValueError(
            f"{type(operator).__name__} is a 2-D operator, but axes is {axes.letters!r}. "
            "To solve each plane independently, label the axis I instead of Z."
        )
    return operator


def _bind_blur_axes(
    operator: ValidConvolution, axes: Axes | None, spacing: tuple[float, ...] | None
) -> ValidConvolution:
    """Resample the kernel to `spacing`, and add a depth axis to a 2-D kernel for 3-D data."""
    kernel = operator.filter
    is_volume = axes is not None and "Z" in axes.letters
    if axes is not None and kernel.ndim == 5 and not is_volume:
        raise ValueError(f"The kernel is a volume, but y has the axes {axes.letters}. Label its depth Z in axes.")
    kernel_spacing = operator.spacing
    if kernel_spacing is not None and spacing is not None and len(kernel_spacing) <= len(spacing):
        kernel = normalize_kernel(resample_kernels(kernel.double(), kernel_spacing, spacing[-len(kernel_spacing) :]))
    if is_volume and kernel.ndim == 4:
        kernel = kernel[:, :, None]
    return operator if kernel is operator.filter else ValidConvolution(kernel)


def _bind_mask_axes(operator: Inpainting, axes: Axes) -> Inpainting:
    """Label the mask of an operator from `inpainting` with `axes`, or add a depth axis to a 2-D mask for 3-D data."""
    if not hasattr(operator, "unlabeled_mask"):
        return operator
    if operator.unlabeled_mask is not None and operator.unlabeled_mask.ndim == len(axes.letters):
        return inpainting(operator.unlabeled_mask, axes.letters)
    if "Z" in axes.letters and operator.mask.ndim == 4:
        return inpainting(operator.mask[:, :, None])
    return operator
