"""The voxel size and the patient coordinates of a stack of MRI slices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..io import KSpaceSlice, Stack

_MICROMETERS_PER_MILLIMETER = 1e3
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Scanners round their positions. A slice may be this fraction of the spacing away from a regular grid.
_POSITION_TOLERANCE = 0.02
_DIRECTION_TOLERANCE = 1e-3


def compute_slice_step(slices: Sequence[KSpaceSlice]) -> NDArray[np.float64] | None:
    """Compute the displacement between consecutive slices, in LPS millimeters.

    Args:
        slices: The first slices of one volume, in order.

    Returns:
        The displacement, or None if the slices have no positions.

    Raises:
        ValueError: The slices are not parallel, or not equally spaced.
    """
    poses = [entry.pose for entry in slices if entry.pose is not None]
    if len(poses) < len(slices):
        return None
    if len(poses) == 1:
        return np.asarray(poses[0].directions[2] * (slices[0].thickness or 1))
    centers = np.array([pose.center for pose in poses])
    step: NDArray[np.float64] = (centers[-1] - centers[0]) / (len(centers) - 1)
    deviations = centers - np.linspace(centers[0], centers[-1], len(centers))
    is_regular = np.linalg.norm(deviations, axis=1).max() < _POSITION_TOLERANCE * abs(step @ poses[0].directions[2])
    if not is_regular or np.ptp([pose.directions for pose in poses], axis=0).max() > _DIRECTION_TOLERANCE:
        raise ValueError("NIfTI cannot hold slices that are not parallel and equally spaced: write an .h5 or a .tif.")
    return step


def attach_geometry(stack: Stack, slices: Sequence[KSpaceSlice]) -> Stack:
    """Set the `spacing` and the `affine` of a stack, as far as its slices determine them.

    Args:
        stack: Displayed images of one shape.
        slices: The slices of one of its volumes, in order.

    Returns:
        The stack. Slices that form no regular grid give it only a pixel size.
    """
    first_slice = slices[0]
    pixel_size = first_slice.pixel_size
    if pixel_size is None:
        return stack
    affine = None
    slice_spacing = first_slice.thickness
    try:
        step = compute_slice_step(slices)
    except ValueError:
        step = slice_spacing = None
    if step is not None and first_slice.pose is not None:
        center, directions = first_slice.pose
        slice_spacing = abs(float(step @ directions[2]))
        in_plane_steps = directions[:2].T * pixel_size
        origin = center - in_plane_steps @ (np.array(stack.read_page(0).pixels.shape) // 2)
        affine = _LPS_TO_RAS @ np.vstack([np.column_stack([in_plane_steps, step, origin]), [0, 0, 0, 1]])
    lengths = (slice_spacing, *pixel_size) if slice_spacing else pixel_size
    return replace(stack, spacing=tuple(_MICROMETERS_PER_MILLIMETER * length for length in lengths), affine=affine)
