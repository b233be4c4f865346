"""Read and write NIfTI volumes. Nibabel is imported inside the functions because most runs do not need it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..operators import require_size
from ._grid import GridRefinement
from ._stack import UNNAMED_AXES, Stack

_MICROMETERS_PER_MILLIMETER = 1e3
# The third, fourth and fifth axes of NIfTI: depth, time, and the components of a voxel.
_STACK_AXES = "ZTC"
_MICROMETERS_PER_UNIT = {"meter": 1e6, "mm": 1e3, "micron": 1.0}
_SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}


@dataclass(frozen=True)
class _NiftiHeader:
    """The header of a NIfTI input.

    Attributes:
        image_class: Nibabel's class for the version of the format.
        fields: Nibabel's header, with its extensions.
        axes: The stack axes as they were read, before any renaming.
    """

    image_class: Any
    fields: Any
    axes: str

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the header whose two affine transforms give the same scanner positions on a finer grid."""
        fields = self.fields.copy()
        fields["pixdim"][1:3] /= refinement.factor
        qform, qform_code = self.fields.get_qform(coded=True)
        if qform_code:
            fields.set_qform(refinement.map_affine(qform), int(qform_code))
        sform, sform_code = self.fields.get_sform(coded=True)
        if sform_code:
            fields.set_sform(refinement.map_affine(sform), int(sform_code))
        return replace(self, fields=fields)


def read_nifti_stack(path: Path) -> Stack:
    """Read a NIfTI-1 or NIfTI-2 file. Its axes are taken as rows, columns, depth, time and channels.

    Raises:
        ValueError: The values are complex or RGB, or there are fewer than two axes or more than five.
    """
    import nibabel

    image: Any = nibabel.load(path)
    header = image.header
    stored_axes = f"YX{_STACK_AXES}"[: image.ndim]
    if image.get_data_dtype().kind not in "iuf" or not 2 <= image.ndim <= len(stored_axes):
        raise ValueError(
            f"the image is {image.get_data_dtype()} of shape {image.shape}; expected real values with 2 to 5 axes."
        )
    require_size(*image.shape[:2])
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    values = np.asanyarray(image.dataobj, np.float32 if is_scaled else None)
    axes = "".join(letter for letter in "TZCYX" if letter in stored_axes)
    stack = Stack.from_array(values.transpose([stored_axes.index(letter) for letter in axes]), axes)

    length_unit, time_unit = header.get_xyzt_units()
    zooms = [float(zoom) for zoom in header.get_zooms()]
    spacing = tuple(_MICROMETERS_PER_UNIT.get(length_unit, 0) * zoom for zoom in zooms[2:3] + zooms[:2])
    time_step = _SECONDS_PER_UNIT.get(time_unit, 0) * zooms[3] if "T" in axes else 0
    return replace(
        stack,
        spacing=spacing if min(spacing) > 0 else None,
        time_step=time_step if time_step > 0 else None,
        header=_NiftiHeader(image_class=type(image), fields=header, axes=stack.axes),
    )


def _assemble_volume(stacks: Sequence[Stack]) -> NDArray[Any]:
    """Return all pages with shape (H, W, Z), (H, W, Z, T) or (H, W, Z, T, C, ...)."""
    values = np.dstack([page.to_stored() for page in itertools.chain(*stacks)])
    first_stack = stacks[0]
    if any((stack.axes, stack.shape) != (first_stack.axes, first_stack.shape) for stack in stacks):
        if any(stack.has_named_axes for stack in stacks):
            raise ValueError("NIfTI cannot hold images with different axes: write a .tif.")
        return values
    # Several images are one more unnamed axis. Unnamed axes become depth and then time, from the last to the first.
    shape = [len(stacks), *first_stack.shape]
    axes = ["I", *first_stack.axes]
    dimensions = [dimension for dimension, length in enumerate(shape) if length > 1]
    unnamed = [dimension for dimension in dimensions if axes[dimension] in UNNAMED_AXES]
    order = []
    for letter in _STACK_AXES:
        if letter in axes:
            order.append(axes.index(letter))
        elif unnamed and letter != "C":
            order.append(unnamed.pop())
        else:
            order.append(len(shape))
            shape.append(1)
    order.extend(dimension for dimension in range(len(shape)) if dimension not in order)
    values = values.reshape(*values.shape[:2], *shape).transpose(0, 1, *(2 + dimension for dimension in order))
    while values.ndim > 3 and values.shape[-1] == 1:
        values = values[..., 0]
    return values


def encode_nifti(stacks: Sequence[Stack]) -> bytes:
    """Encode the pages as a NIfTI volume, with the header of a NIfTI input, or else the stack's geometry."""
    import nibabel

    stack = stacks[0]
    if isinstance(header := stack.header, _NiftiHeader):
        values = _assemble_volume([replace(stack, axes=header.axes)])
        values = values.reshape(*values.shape[:2], *header.fields.get_data_shape()[2:])
        fields = header.fields.copy()
        fields.set_data_dtype(values.dtype)
        return bytes(header.image_class(values, None, fields).to_bytes())
    image = nibabel.Nifti1Image(_assemble_volume(stacks), None)
    zooms = list(image.header.get_zooms())
    spacing = stack.spacing or ()
    if spacing:
        lengths = [*spacing[-2:], *spacing[:-2]]
        zooms[: len(lengths)] = [length / _MICROMETERS_PER_MILLIMETER for length in lengths]
    has_time_step = stack.time_step is not None and len(zooms) > 3
    if has_time_step:
        zooms[3] = stack.time_step
    # Without a slice spacing, a unit would turn the default of 1 into a false measurement.
    has_voxel_size = len(spacing) == 3 or (len(spacing) == 2 and image.shape[2] == 1)
    if not has_voxel_size:
        zooms[:3] = [1, 1, 1]
    image.header.set_zooms(zooms)
    if stack.affine is not None:
        image.set_qform(stack.affine, "scanner")
        image.set_sform(stack.affine, "scanner")
    image.header.set_xyzt_units(
        "mm" if has_voxel_size or stack.affine is not None else None, "sec" if has_time_step else None
    )
    return bytes(image.to_bytes())
