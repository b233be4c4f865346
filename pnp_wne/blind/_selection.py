"""Choice among candidate kernels by their prediction errors. A more flexible family must be significantly better."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._hypotheses import (
    MIN_SIGNIFICANCE,
    compute_prediction_errors,
    compute_significance,
    compute_symmetry,
    crop_for_kernels,
)
from ..simulation import build_disk_kernel, build_gaussian_kernel
from ._parametric import fit_disk_radius, fit_gaussian_std

# Height and width of the scored region in pixels, unless a kernel needs a larger one.
_CROP_SIZE = 160
# Standard deviations in pixels. A sharp photograph is typically as soft as the first, and at most as the second.
_LENS_STD = 0.5
_MAX_SHARP_STD = 0.85
# The score cannot tell a Gaussian blur from a smooth scene well, so a Gaussian stands unless it is this much worse.
_MAX_GAUSSIAN_DEFICIT = 3.0
# A kernel that was fitted to the image predicts slightly better than its rotated version for that reason alone.
_MIN_ORIENTATION_SIGNIFICANCE = 2.5
# Below this value of `compute_symmetry`, the orientation of a kernel matters.
_MAX_ORIENTED_SYMMETRY = 0.85


def _build_gaussian_candidate(patches: Tensor, max_size: int) -> Tensor | None:
    """Return the Gaussian that leaves the softness of a sharp photograph; None if `patches` are no softer than one."""
    std = fit_gaussian_std(patches)
    if std <= _MAX_SHARP_STD:
        return None
    kernel = build_gaussian_kernel(min((std**2 - _LENS_STD**2) ** 0.5, max_size / 6 - 0.2))
    return torch.from_numpy(kernel).to(patches)


def _is_orientation_determined(crop: Tensor, kernel: Tensor) -> bool:
    """Test `kernel` against its rotated version. A texture without edges fits both, and its result would be wrong."""
    if compute_symmetry(kernel) > _MAX_ORIENTED_SYMMETRY:
        return True
    errors, flipped_errors = compute_prediction_errors(crop, [kernel, kernel.flip(0, 1)])
    return compute_significance(errors, flipped_errors) > _MIN_ORIENTATION_SIGNIFICANCE


def select_kernel(image: Tensor, patches: Tensor, motion_kernels: Sequence[Tensor], max_size: int) -> Tensor | None:
    """Choose between no blur, a Gaussian, a defocus disk and free-form kernels.

    Args:
        image: The blurred image in normalized units, shape (H, W).
        patches: Its regions to which the Gaussian and the disk are fitted, shape (N, h, w).
        motion_kernels: The free-form candidates. The first stands unless another is significantly better.
        max_size: Maximum height and width of a kernel in pixels.

    Returns:
        The kernel, or None if none is better than the identity.
    """
    lens = torch.from_numpy(build_gaussian_kernel(_LENS_STD)).to(image)
    disk = torch.from_numpy(build_disk_kernel(fit_disk_radius(patches, max_size))).to(image)
    gaussian = _build_gaussian_candidate(patches, max_size)
    # Each candidate, with the significance by which it must beat the best simpler one.
    candidates = [] if gaussian is None else [(gaussian, -_MAX_GAUSSIAN_DEFICIT)]
    if max(disk.shape) <= max_size:
        candidates.append((disk, MIN_SIGNIFICANCE))
    kernels = [lens, *(kernel for kernel, _ in candidates), *motion_kernels]
    crop = crop_for_kernels(image, kernels, _CROP_SIZE)
    if crop is None:
        return None
    best_errors, *errors = compute_prediction_errors(crop, kernels)

    best_kernel = None
    for (kernel, threshold), kernel_errors in zip(candidates, errors, strict=False):
        if compute_significance(kernel_errors, best_errors) > threshold:
            best_kernel = kernel
            best_errors = min(best_errors, kernel_errors, key=torch.mean)
    for kernel, kernel_errors in zip(motion_kernels, errors[len(candidates) :], strict=True):
        is_better = compute_significance(kernel_errors, best_errors) > MIN_SIGNIFICANCE
        if is_better and _is_orientation_determined(crop, kernel):
            best_kernel = kernel
            best_errors = kernel_errors
    return best_kernel
