"""Preparation of batches of blur kernels, (B, C, *extent), that preserves their autograd graph."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..optics import preprocess_psf, resample_kernel

# Relative to the sum of magnitudes. A smaller sum is zero within rounding.
_MIN_RELATIVE_SUM = 1e-6


def normalize_kernel(kernels: Tensor) -> Tensor:
    """Scale each kernel to sum to 1.

    Args:
        kernels: Batch (B, C, *extent) in float64.

    Returns:
        The scaled batch in float32. Its sums are 1 in float64 too; otherwise a large offset would leak into the image.

    Raises:
        ValueError: If the sum of a kernel is not positive.
    """
    spatial_axes = tuple(range(2, kernels.ndim))
    sums = kernels.sum(spatial_axes, keepdim=True)
    if (sums <= _MIN_RELATIVE_SUM * kernels.abs().sum(spatial_axes, keepdim=True)).any():
        message = f"The kernel sums to {float(sums.detach().min()):g}. A blur kernel must have a positive sum."
        if kernels.ndim == 4 and kernels.shape[1] > 1:
            message += " If it is a volume, pass axes='ZYX'."
        raise ValueError(message)
    weights = (kernels / sums).float().flatten(2)
    # The smallest non-zero weight has the finest resolution, so it absorbs the rounding error of the sum.
    smallest_index = torch.where(weights != 0, weights.abs(), torch.inf).argmin(2, keepdim=True)
    rounding_error = 1 - weights.detach().double().sum(2, keepdim=True)
    return weights.scatter_add(2, smallest_index, rounding_error.float()).view(kernels.shape)


def preprocess_kernels(kernels: Tensor) -> Tensor:
    """Apply `preprocess_psf` to each kernel.

    Args:
        kernels: Batch (B, C, *extent) in float64.

    Returns:
        The processed kernels, zero-padded around their origins to a common size.

    Raises:
        ValueError: If a kernel is an image of a bead and requires a gradient in grad mode.
    """
    originals = kernels.flatten(0, 1).numpy(force=True)
    processed = [preprocess_psf(kernel) for kernel in originals]
    if all(map(np.array_equal, originals, processed)):
        return kernels

    if kernels.requires_grad and torch.is_grad_enabled():
        centered = []
        for kernel, original, expected in zip(kernels.flatten(0, 1), originals, processed, strict=True):
            if np.array_equal(original, expected):
                centered.append(kernel)
            elif np.array_equal(np.fft.fftshift(original), expected):
                centered.append(torch.fft.fftshift(kernel))
            else:
                raise ValueError(
                    "The kernel requires a gradient, but it has the background of a measured bead, whose removal is "
                    "not differentiable. Pass kernel.detach(), or use deepinv.physics.Blur(kernel, padding='valid') "
                    "to learn the kernel without preprocessing."
                )
        return torch.stack(centered).view(kernels.shape)

    size = np.max([kernel.shape for kernel in processed], axis=0)
    padded = []
    for array in processed:
        leading_widths = size // 2 - np.array(array.shape) // 2
        trailing_widths = size - array.shape - leading_widths
        padded.append(np.pad(array, np.c_[leading_widths, trailing_widths]))
    result: Tensor = kernels.new_tensor(np.array(padded)).unflatten(0, kernels.shape[:2])
    return result


def resample_kernels(kernels: Tensor, source_spacing: Sequence[float], target_spacing: Sequence[float]) -> Tensor:
    """Apply `resample_kernel` to a batch.

    Args:
        kernels: Batch (B, C, *extent) in float64.
        source_spacing: Voxel pitch of `kernels` along their last axes.
        target_spacing: Voxel pitch of the result along the same axes.

    Returns:
        The resampled kernels, which are not normalized.
    """
    if not (kernels.requires_grad and torch.is_grad_enabled()):
        resampled = resample_kernel(kernels.numpy(force=True), source_spacing, target_spacing)
        return torch.from_numpy(resampled).to(kernels.device)

    # Resampling is linear and separable, and skips axes of length 1, so unit impulses give the matrix of each axis.
    rank = len(source_spacing)
    for axis in range(-rank, 0):
        length = kernels.shape[axis]
        impulse_shape = [1] * rank
        impulse_shape[axis] = length
        impulses = np.eye(length).reshape(length, *impulse_shape)
        matrix = resample_kernel(impulses, source_spacing, target_spacing).reshape(length, -1)
        kernels = (kernels.movedim(axis, -1) @ kernels.new_tensor(matrix)).movedim(-1, axis)
    return kernels
