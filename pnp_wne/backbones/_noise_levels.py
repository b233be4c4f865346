"""Conversion of the accepted forms of `sigma` to a tensor that broadcasts against a batch."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def broadcast_sigma(sigma: ArrayLike | Tensor, y: Tensor) -> Tensor:
    """Convert any form of `sigma` that deepinv passes to a tensor with one entry or one map for each image.

    Args:
        sigma: One value, one value for each image, or a map of shape (B, 1, H, W) or (1, 1, H, W).
        y: The images, (B, C, H, W), which supply the shape, dtype and device.

    Returns:
        A tensor of shape (B, 1, 1, 1), or (B, 1, H, W) for a map.

    Raises:
        ValueError: `sigma` has none of these shapes.
    """
    sigma = torch.as_tensor(sigma, dtype=y.dtype, device=y.device)
    batch_size = len(y)
    if sigma.numel() in (1, batch_size):
        singleton_axes = [1] * (y.ndim - 1)
        return sigma.reshape(-1, *singleton_axes).expand(batch_size, *singleton_axes)
    if sigma.shape[1:] == (1, *y.shape[2:]) and len(sigma) in (1, batch_size):
        return sigma.expand(batch_size, *sigma.shape[1:])
    raise ValueError(
        f"sigma has shape {tuple(sigma.shape)} for images of shape {tuple(y.shape)}: "
        "pass one value, one value for each image, or a (B, 1, H, W) map."
    )
