"""Conversion of the caller's measurement to the tensor layout that a deepinv physics produces."""

from typing import Any

import numpy as np
from deepinv.physics import MRI, Blur, LinearPhysics, Physics
from deepinv.utils import MRIMixin, TensorList
from torch import Tensor

from ..core import Axes, as_tensor
from ._physics import MRI_PHYSICS, NonCartesianMRI
from ._sense_layout import get_image_axes


def require_physics(physics: object) -> None:
    """Check that the caller's operator is supported.

    Args:
        physics: The operator.

    Raises:
        TypeError: It is not a deepinv `Physics`.
    """
    if not isinstance(physics, Physics):
        raise TypeError(f"{type(physics).__name__} is not a deepinv operator. operator must be a deepinv Physics.")


def is_raw_kspace(physics: LinearPhysics, y: Any) -> bool:
    """Return whether `y` is complex-valued k-space for the MRI operator `physics`, with no batch axis."""
    if not isinstance(physics, MRI_PHYSICS) or isinstance(y, TensorList):
        return False
    return y.is_complex() if isinstance(y, Tensor) else bool(np.iscomplexobj(y))


def parse_axes(physics: LinearPhysics, y: Any, letters: str | None) -> Axes | None:
    """Determine the named axes of a NumPy measurement.

    Args:
        physics: The operator. A 3-D blur kernel implies "ZYX" for a 3-D array.
        y: The caller's measurement.
        letters: The `axes` argument of `solve`.

    Returns:
        The axes; or None for tensors, raw k-space and vectors, whose layout the operator defines.

    Raises:
        ValueError: `letters` does not match `y`, or is omitted for an array whose layout is ambiguous.
    """
    if is_raw_kspace(physics, y) and (image_axes := get_image_axes(physics, tuple(np.shape(y)), letters)):
        return image_axes
    if isinstance(y, Tensor | TensorList) or is_raw_kspace(physics, y) or np.ndim(y) < 2:
        if letters is not None:
            raise ValueError(
                f"axes is {letters!r}, but applies only to NumPy images. Tensors are (B, C, H, W) or (B, C, D, H, W)."
            )
        return None
    has_3d_kernel = isinstance(physics, Blur) and getattr(physics.filter, "ndim", 0) == 5
    if letters is None and has_3d_kernel and np.ndim(y) == 3:
        letters = "ZYX"
    return Axes.from_letters(letters, np.shape(y), "measurement y")


def _convert_raw_kspace(physics: LinearPhysics, kspace: Tensor) -> Tensor:
    """Convert complex k-space to a batch of one, with the real and imaginary parts on the second axis."""
    if (kspace_axes := getattr(physics, "kspace_axes", None)) is not None:
        batch = kspace_axes.to_batch(kspace)
        if isinstance(physics, MRI):
            batch = batch.squeeze(1)
    elif isinstance(physics, NonCartesianMRI):
        sample_count = len(physics.trajectory)
        if kspace.numel() != physics.coil_maps.shape[2] * sample_count:
            raise ValueError(f"y has shape {tuple(kspace.shape)}: pass the k-space that the operator was made from.")
        batch = kspace.reshape(1, -1, sample_count)
    else:
        if kspace.ndim not in (2, 3):
            raise TypeError(f"y has shape {tuple(kspace.shape)}, but complex k-space is (coils, H, W) or (H, W).")
        batch = kspace.reshape(1, -1, *kspace.shape[-2:])
        if isinstance(physics, MRI):
            batch = batch.squeeze(1)
    converted: Tensor = MRIMixin.from_torch_complex(batch)
    return converted


def to_deepinv_layout(physics: LinearPhysics, y: Any, axes: Axes | None) -> Tensor | TensorList:
    """Convert the caller's measurement to the layout of `physics.A(x)`.

    Args:
        physics: The operator.
        y: A tensor, a `TensorList`, a NumPy array or raw k-space.
        axes: The result of `parse_axes`.

    Returns:
        The measurement with a leading batch axis, in its original data type.

    Raises:
        TypeError: `y` is not numeric, or is k-space with the wrong number of axes.
        ValueError: `y` is empty, a scalar, too large, or k-space of another acquisition.
    """
    if isinstance(y, TensorList):
        return y
    tensor = as_tensor(y, "measurement y")
    if is_raw_kspace(physics, y):
        return _convert_raw_kspace(physics, tensor)
    if isinstance(y, Tensor):
        return tensor
    if tensor.ndim == 0:
        raise ValueError("y is a single number: pass an image.")
    return tensor[None] if axes is None else axes.to_batch(tensor)
