"""Tensor operations with a different parameter for each patch of a batch."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_batch_tensor(values: ArrayLike, reference: Tensor) -> Tensor:
    """Copy per-patch values to a device without synchronizing with it.

    Args:
        values: Shape (..., B).
        reference: A tensor on the target device.

    Returns:
        A float32 tensor of shape (..., B, 1, 1, 1), which broadcasts against (B, C, H, W) patches.
    """
    return torch.tensor(np.asarray(values, np.float32)).to(reference.device, non_blocking=True)[..., None, None, None]


def mix_channels(matrices: ArrayLike, x: Tensor) -> Tensor:
    """Multiply the channel vector of every pixel by the matrix of its patch.

    Args:
        matrices: Shape (B, C, C).
        x: Shape (B, C, H, W).

    Returns:
        The transformed patches, with the shape of `x`.
    """
    return (to_batch_tensor(matrices, x)[..., 0] * x[:, None]).sum(2)
