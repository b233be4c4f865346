"""Statistics that show whether a residual looks like white noise."""

import torch
from torch import Tensor

from ..core import divide_or_zero, dot, slice_last_axes

_MAX_ROUGHNESS_ROW_COUNT = 32


def compute_neighbor_covariance(residual: Tensor, mask: Tensor) -> Tensor:
    """Compute the mean product of adjacent entries, over all spatial axes.

    Args:
        residual: Shape (B, C, *spatial); zero outside `mask`.
        mask: True at the entries to use; broadcasts against `residual`.

    Returns:
        The covariance of each image, shape (B, 1, ...).
    """

    def sum_adjacent_products(values: Tensor) -> Tensor:
        sums = []
        for axis in range(2, values.ndim):
            length = values.shape[axis] - 1
            sums.append(dot(values.narrow(axis, 0, length), values.narrow(axis, 1, length)))
        return torch.stack(sums).sum(0)

    pair_count = sum_adjacent_products(mask.to(residual).expand_as(residual))
    return divide_or_zero(sum_adjacent_products(residual), pair_count)


def compute_roughness(x: Tensor) -> Tensor:
    """Compute the median absolute difference at a lag of two pixels, in the central region.

    Unless the region is textured throughout, the value is proportional to the noise level.

    Args:
        x: Shape (B, C, *spatial).

    Returns:
        The roughness of each image, shape (B,).
    """
    center = slice_last_axes(x, [slice(length // 4, length - length // 4) for length in x.shape[2:]])
    rows = center.flatten(1, -2)
    rows = rows[:, :: rows.shape[1] // _MAX_ROUGHNESS_ROW_COUNT + 1]
    return (rows - rows.roll(2, 2)).abs().flatten(1).median(1).values
