"""Validation of the array arguments of `mri`, and their conversion to tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..core import as_tensor, require_finite
from ..linear import KSpaceAxes, compute_covariance

type ArrayOrTensor = ArrayLike | Tensor

# A short last axis of at most this length may be a misplaced coil axis.
_MAX_PLAUSIBLE_COIL_COUNT = 64
# A noise scan must have this many samples per coil for each coil in the array.
_MIN_NOISE_SAMPLE_FACTOR = 4


def parse_complex_array(values: ArrayOrTensor, name: str, coil_count: int | None = None) -> Tensor:
    """Convert a complex array to a new tensor.

    Args:
        values: The array, with the coils on the first axis.
        name: What error messages call the array.
        coil_count: Required length of the first axis, or None for any length.

    Returns:
        A complex tensor of the same shape.

    Raises:
        ValueError: If `values` is real, or its first axis does not have `coil_count` entries.
    """
    tensor = as_tensor(values, name)
    if not tensor.is_complex():
        raise ValueError(
            f"The {name} is {tensor.dtype} with shape {tuple(tensor.shape)}. "
            "Give complex values, with the coils on the first axis."
        )
    if coil_count is not None and len(tensor) != coil_count:
        raise ValueError(
            f"The {name} has shape {tuple(tensor.shape)}, but its first axis must match the k-space's "
            f"{coil_count} coils."
        )
    return tensor + 0j


def _is_coil_axis_last(shape: tuple[int, ...]) -> bool:
    """Return whether a 2-D or 3-D `shape` is more plausible as (H, W, coils) than as (coils, H, W)."""
    first, second, last = (1, *shape)[-3:]
    is_last_axis_short = last < min(first, second) and last <= _MAX_PLAUSIBLE_COIL_COUNT
    is_first_axis_spatial = first > _MAX_PLAUSIBLE_COIL_COUNT // 2 or first == second
    return is_last_axis_short and is_first_axis_spatial


def parse_cartesian_kspace(kspace: ArrayOrTensor) -> Tensor:
    """Convert Cartesian k-space to a batch of complex slices.

    Args:
        kspace: Complex (coils, H, W) or (H, W); or a real tensor in deepinv's layout, (B, 2, H, W) or
            (B, 2, coils, H, W).

    Returns:
        Complex samples, shape (B, coils, H, W).

    Raises:
        ValueError: If `kspace` has none of these layouts, or appears to be (H, W, coils).
    """
    samples = as_tensor(kspace, "k-space")
    shape = tuple(samples.shape)
    if isinstance(kspace, Tensor) and not samples.is_complex() and samples.ndim in (4, 5) and shape[1] == 2:
        return torch.complex(samples[:, 0], samples[:, 1]).reshape(len(samples), -1, *shape[-2:])
    if not samples.is_complex() or samples.ndim not in (2, 3):
        raise ValueError(
            f"The k-space is {samples.dtype} with shape {shape}. "
            "Give complex (coils, H, W) or (H, W) values, or name the axes, as in axes='TCYX'."
        )
    if _is_coil_axis_last(shape):
        raise ValueError(
            f"The k-space has shape {shape}, which appears to be (H, W, coils). Convert it to (coils, H, W) "
            "with `np.moveaxis(kspace, -1, 0)`."
        )
    return samples.reshape(1, -1, *shape[-2:])


def parse_mask(mask: ArrayOrTensor, slices: Tensor, axes: KSpaceAxes | None) -> Tensor:
    """Convert a sampling mask to a boolean tensor.

    Args:
        mask: Nonzero where k-space was sampled. Shape (H, W), one row (W,), or one column (H, 1). With `axes`, it may
            instead have all axes of the k-space, or all but C, and broadcast against it.
        slices: The k-space as a batch (B, coils, H, W).
        axes: The named axes of the caller's k-space, or None.

    Returns:
        The mask, expanded to (B, H, W).

    Raises:
        ValueError: If `mask` has another shape.
    """
    is_sampled = as_tensor(mask, "mask").to(slices.device) != 0
    size = tuple(slices.shape[2:])
    if axes is not None and axes.outer and is_sampled.ndim > 2:
        if "C" in axes.letters and is_sampled.ndim == len(axes.shape) - 1:
            is_sampled = is_sampled.unsqueeze(axes.letters.index("C"))
        length_pairs = zip(is_sampled.shape, axes.shape, strict=True)
        if is_sampled.ndim == len(axes.shape) and all(length in (1, expected) for length, expected in length_pairs):
            return axes.to_batch(is_sampled).any(1).expand(-1, *size)
    elif is_sampled.squeeze().shape == size[:1] and is_sampled.shape[-1] == 1:
        return is_sampled.reshape(-1, 1).expand(len(slices), *size)
    elif is_sampled.squeeze().shape in (size, size[1:]):
        return is_sampled.squeeze().expand(len(slices), *size)
    expected_shape = f"each coil's k-space has shape {size}" if axes is None else f"the k-space has shape {axes.shape}"
    raise ValueError(f"The mask has shape {tuple(np.shape(mask))}, but {expected_shape}.")


def parse_coil_maps(maps: ArrayOrTensor, coil_count: int, size: tuple[int, ...] | None) -> Tensor:
    """Convert coil sensitivity maps to a complex64 tensor.

    Args:
        maps: Real or complex, shape (coils, H, W) or (sets, coils, H, W).
        coil_count: Number of coils in the measurement.
        size: Required image size (H, W), or None for any size.

    Returns:
        The maps, shape (sets, coils, H, W).

    Raises:
        ValueError: If `maps` has another shape.
    """
    tensor = (as_tensor(maps, "array of coil maps") + 0j).to(torch.complex64)
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    if tensor.ndim != 4 or tensor.shape[1] != coil_count or (size is not None and tensor.shape[2:] != size):
        raise ValueError(
            f"The maps have shape {tuple(np.shape(maps))}. Pass ({coil_count}, H, W) or (sets, {coil_count}, H, W), "
            "where (H, W) is the image size."
        )
    return tensor


def compute_noise_scan_covariance(noise: ArrayOrTensor | None, coil_count: int) -> Tensor | None:
    """Compute the noise covariance of the coils from a noise scan.

    Args:
        noise: Complex noise samples, shape (coils, ...), or None. A single coil needs no coil axis.
        coil_count: Number of coils in the measurement.

    Returns:
        The covariance, shape (coils, coils), or None if `noise` is None.

    Raises:
        ValueError: If the scan is real, has another number of coils, is not finite, or has too few samples.
    """
    if noise is None:
        return None
    scan = parse_complex_array(noise, "noise scan", coil_count if coil_count > 1 else None).reshape(coil_count, -1)
    require_finite("noise scan", scan)
    min_sample_count = _MIN_NOISE_SAMPLE_FACTOR * coil_count
    if scan.shape[1] < min_sample_count or not scan.any():
        raise ValueError(
            f"The noise scan has {int((scan != 0).any(0).sum())} nonzero samples per coil, but at least "
            f"{min_sample_count} are required. Pass the samples, not their covariance."
        )
    return compute_covariance(scan)
