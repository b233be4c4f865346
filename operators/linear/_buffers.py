"""Access to the tensors that a deepinv operator stores."""

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from ._linear_operator import LinearOperator

type ConvertedPhysics = tuple[LinearOperator, Tensor]
"""An operator, and the measurement in its data layout."""


def detach_unless_grad_enabled(tensor: Tensor) -> Tensor:
    """Return `tensor` in grad mode, and otherwise a detached alias, since even there a view requires a gradient."""
    return tensor if torch.is_grad_enabled() else tensor.detach()


def read_buffer(physics: LinearPhysics, name: str, like: Tensor, ndim: int) -> Tensor:
    """Read a real buffer or parameter of a deepinv operator. In grad mode, it keeps its autograd graph.

    Args:
        physics: The operator.
        name: Name of the attribute.
        like: Tensor that determines the dtype and device.
        ndim: Minimum number of axes. Missing ones are prepended.

    Returns:
        The converted tensor.

    Raises:
        ValueError: If the attribute is None.
        TypeError: If it is complex.
    """
    value: Tensor | None = getattr(physics, name)
    if value is None:
        raise ValueError(f"{type(physics).__name__}.{name} is None: pass a {name} to the constructor.")
    if value.is_complex():
        raise TypeError(f"{type(physics).__name__}.{name} is complex: it must be real.")
    return detach_unless_grad_enabled(value).to(like)[(None,) * (ndim - value.ndim)]


def expand_mask(mask: Tensor, size: tuple[int, ...]) -> Tensor:
    """Expand the spatial axes of length 1 of a mask, which deepinv broadcasts.

    Args:
        mask: Tensor (B, C, *spatial).
        size: Spatial size of the data.

    Returns:
        A view (B, C, *size), or `mask` itself if it does not broadcast to `size`, for the caller to reject.
    """
    if mask.ndim != 2 + len(size):
        return mask
    if any(length not in (1, expected) for length, expected in zip(mask.shape[2:], size, strict=True)):
        return mask
    return mask.expand(-1, -1, *size)
