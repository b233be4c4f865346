"""Read the `.cfl` and `.hdr` file pairs of the Berkeley Advanced Reconstruction Toolbox (BART)."""

import itertools
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..operators import require_size
from ._kspace_array import KSpaceArray

_SAMPLE_DTYPE = np.dtype("<c8")
# The axes of `KSpaceArray`, and the first of BART's dimensions that each comprises. Dimensions 0 to 2 are spatial, 3 is
# coils, 4 sets of maps, 10 time, 13 slices and 14 averages.
_AXES = "dhwcmvtusab"
_DIMENSION_STARTS = (0, 1, 2, 3, 4, 5, 10, 11, 13, 14, 15)


def is_bart(path: Path) -> bool:
    """Return whether `path` names either file of a BART pair."""
    return path.suffix.lower() in (".cfl", ".hdr")


def read_bart_pattern(path: Path) -> NDArray[np.bool_]:
    """Read a sampling pattern, as `bart pattern` and `bart poisson` write it.

    Returns:
        Where it is not zero, on the two axes of a slice. An axis of length 1 applies to all positions.

    Raises:
        ValueError: The pattern differs between coils, frames, or readout positions of a 3-D scan.
    """
    is_sampled = _map_dimensions(path) != 0
    is_sampled = is_sampled.reshape((*is_sampled.shape[:3], -1), order="F")
    readout_length, height, width = is_sampled.shape[:3]
    if width == 1:
        plane = is_sampled[:, :, :1, :1]
    elif height == 1 and readout_length > 1:
        plane = is_sampled[:, :1, :, :1]
    else:
        plane = is_sampled[:1, :, :, :1]
    if (is_sampled != plane).any():
        raise ValueError(
            "the pattern differs between slices, coils or frames: omit mask (--mask) to use the nonzero samples."
        )
    return np.asarray(plane.reshape((readout_length, height) if width == 1 else (-1, width)))


def _map_dimensions(path: Path) -> NDArray[np.complex64]:
    """Memory-map the samples of either file of a pair, with one axis for each of `_AXES`."""
    data_path = path.with_suffix(".cfl")
    header_lines = path.with_suffix(".hdr").read_text(encoding="utf-8-sig").splitlines()
    shape_line = next(line for line in header_lines if line.strip() and not line.startswith("#"))
    shape = [int(token) for token in shape_line.split()]
    shape += [1] * (_DIMENSION_STARTS[-1] + 1 - len(shape))
    require_size(*sorted(shape[:3])[1:])
    byte_count = data_path.stat().st_size
    if byte_count != _SAMPLE_DTYPE.itemsize * math.prod(shape):
        sample_count = byte_count // _SAMPLE_DTYPE.itemsize
        raise ValueError(f"the header specifies {math.prod(shape)} samples, but the file contains {sample_count}.")
    lengths = [math.prod(shape[start:stop]) for start, stop in itertools.pairwise([*_DIMENSION_STARTS, len(shape)])]
    return np.memmap(data_path, _SAMPLE_DTYPE, "r", shape=tuple(lengths), order="F")


def open_bart_array(path: Path) -> KSpaceArray:
    """Memory-map k-space or coil maps.

    Args:
        path: Either file of the pair.

    Returns:
        The array, with its dimensions named.

    Raises:
        ValueError: The size of the data does not match the header, or exceeds the pixel limit.
    """
    return KSpaceArray(_map_dimensions(path), _AXES)


def open_bart_trajectory(path: Path) -> KSpaceArray:
    """Memory-map a trajectory of shape (3, samples, spokes, ...), with its components as the axis c.

    Raises:
        ValueError: The file is invalid, or the trajectory is not 2-D.
    """
    coordinates = _map_dimensions(path)
    if len(coordinates) != 3 or coordinates[2].any() or coordinates.shape[3] > 1:
        raise ValueError("expected a 2-D trajectory, whose first axis holds x, y and a z of zero.")
    return KSpaceArray(coordinates, _AXES.replace("c", "-").replace("d", "c"))
