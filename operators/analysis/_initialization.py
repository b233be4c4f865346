"""Initial image estimates, for measurements whose mean has been removed."""

import torch
from torch import Tensor
from torch.nn import functional

from ..core import Space, crop_to_shape, divide_or_zero, solve_conjugate_gradient
from ..linear import LinearOperator

_SMOOTHNESS_WEIGHT = 0.3
# Differences between color channels are smoother than the luminance, so their gradients get this extra weight.
_CHROMINANCE_WEIGHT = 10


def _apply_negative_laplacian(x: Tensor, space: Space) -> Tensor:
    """Compute the gradient of `|grad x|^2 / 2` with Neumann boundaries and a larger weight on chrominance."""
    if space.is_rgb:
        x = x + _CHROMINANCE_WEIGHT * (x - x.mean(1, keepdim=True))
    second_differences = []
    for axis, spacing in zip(space.axes, space.relative_spacing, strict=True):
        slope = x.diff(dim=axis) / spacing**2
        zeros = torch.zeros_like(x.narrow(axis, 0, 1))
        second_differences.append(slope.diff(dim=axis, prepend=zeros, append=zeros))
    return -torch.stack(second_differences).sum(0)


def solve_tikhonov(
    operator: LinearOperator, y: Tensor, *, step_count: int, normal_spectrum: Tensor, step_limits: Tensor | None
) -> Tensor:
    """Minimize `|A x - y|^2 + w |grad x|^2` by preconditioned conjugate gradients.

    A prior would preserve the streaks of an unregularized estimate as texture.

    Args:
        operator: The unit-norm operator `A`.
        y: The zero-mean measurement.
        step_count: Number of conjugate gradient steps.
        normal_spectrum: Approximate spectrum of `A'A` on the real FFT grid, or one value per image.
        step_limits: A smaller number of steps for each image, or None.

    Returns:
        The image, shape (B, C, *spatial).
    """
    space = operator.space
    laplacian_spectrum = (2 * torch.sin(torch.pi * space.compute_radial_frequency(y).clamp_max(0.5))).square()
    preconditioner = 1 / (normal_spectrum + _SMOOTHNESS_WEIGHT * laplacian_spectrum)
    return solve_conjugate_gradient(
        lambda x: operator.normal(x).add(_apply_negative_laplacian(x, space), alpha=_SMOOTHNESS_WEIGHT),
        operator.adjoint(y),
        step_count,
        lambda x: space.ifft(space.fft(x) * preconditioner),
        window=step_count,
        limits=step_limits,
        is_matrix_learnable=operator.is_learnable,
    ).x


def fill_by_pyramid(weighted_values: Tensor, weights: Tensor) -> Tensor:
    """Interpolate scattered pixels from successively coarser averages (Gortler et al., SIGGRAPH 1996).

    Args:
        weighted_values: The image multiplied by `weights`, shape (B, C, H, W) or (B, C, D, H, W).
        weights: Confidence from 0 (missing) to 1 (known); has the same spatial shape and broadcasts otherwise.

    Returns:
        The image, unchanged where the weight is 1.
    """
    size = weighted_values.shape[2:]
    if max(size) == 1:
        return divide_or_zero(weighted_values, weights)
    pool = functional.avg_pool2d if len(size) == 2 else functional.avg_pool3d
    padding = [width for length in reversed(size) for width in (1, 1 + length % 2)]

    def downsample_level(values: Tensor) -> Tensor:
        return pool(functional.pad(values, padding), 4, stride=2, divisor_override=2 ** len(size))

    coarse_weights = downsample_level(weights)
    divisor = coarse_weights.clamp_min(1)
    coarse = fill_by_pyramid(downsample_level(weighted_values) / divisor, coarse_weights / divisor)
    upsampled = functional.interpolate(coarse, scale_factor=2, mode="bilinear" if len(size) == 2 else "trilinear")
    return weighted_values + (1 - weights) * crop_to_shape(upsampled, size)


def interpolate_between_planes(volume: Tensor, observed_mask: Tensor) -> Tensor:
    """Replace each unobserved voxel whose two axial neighbors are observed by their mean.

    Args:
        volume: Shape (B, C, D, H, W).
        observed_mask: True where a voxel was measured; broadcasts against `volume`.

    Returns:
        The volume with those voxels replaced.
    """
    depth = volume.shape[2]
    if depth <= 2:
        return volume
    is_observed = observed_mask.expand_as(volume)
    is_between = ~is_observed[:, :, 1:-1] & is_observed[:, :, :-2] & is_observed[:, :, 2:]
    interior = torch.where(is_between, (volume[:, :, :-2] + volume[:, :, 2:]) / 2, volume[:, :, 1:-1])
    return volume.slice_scatter(interior, dim=2, start=1, end=depth - 1)
