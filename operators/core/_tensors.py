"""Conversion of user arrays to tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._validation import require_size


def get_float64_device(device: torch.device) -> torch.device:
    """Select the device that stores float64 data for a computation.

    Args:
        device: Device of the computation.

    Returns:
        `device`, or the CPU in place of an Apple GPU, which lacks float64 and uses the CPU's memory.
    """
    return torch.device("cpu") if device.type == "mps" else device


def as_tensor(values: ArrayLike | Tensor, name: str) -> Tensor:
    """Convert a numeric array with any strides and byte order to a tensor.

    Args:
        values: Array, nested sequence or tensor. A tensor keeps its memory and its autograd graph.
        name: Name of the array in error messages.

    Returns:
        Tensor with the shape and dtype of `values`.

    Raises:
        TypeError: If `values` has masked entries or is not numeric.
        ValueError: If `values` is empty, or if its two longest axes span more than `MAX_PIXEL_COUNT` pixels.
    """
    lengths = sorted((1, 1, *getattr(values, "shape", ())))
    require_size(*lengths[-2:])
    if not isinstance(values, Tensor):
        if np.ma.is_masked(values):
            raise TypeError(
                f"The {name} is a masked array. Pass its data, and pass its mask to `operators.inpainting`."
            )
        array = np.asarray(values)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"The {name} is a {type(values).__name__} of {array.dtype}: pass an array of numbers.")
        values = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    if values.numel() == 0:
        raise ValueError(f"The {name} is empty: its shape is {tuple(values.shape)}.")
    return values.resolve_conj()
