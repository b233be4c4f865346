"""Read raw k-space one slice at a time, and the noise scans and trajectories that accompany it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ._array_reader import open_array
from ._bart import is_bart, open_bart_array, open_bart_trajectory
from ._errors import wrap_decoding_errors
from ._ismrmrd import read_ismrmrd_slices
from ._ismrmrd_header import Encoding, read_encodings
from ._kspace_array import KSpaceArray
from ._kspace_slice import KSpaceSlice
from ._stack import LazyArray
from ._suffixes import HDF5_SUFFIXES

# A longer axis is not taken for coils.
_MAX_COIL_COUNT = 64
# The magnitude at the center of a frequency axis exceeds its periphery by this factor, unlike along coils or slices.
_MIN_CENTER_TO_PERIPHERY_RATIO = 6
# A shorter axis has too few samples for that comparison.
_MIN_FREQUENCY_AXIS_LENGTH = 8


def _is_frequency_axis(values: LazyArray, axis: int) -> bool:
    """Return whether the magnitude of `values` has the central peak of k-space along `axis`."""
    length = values.shape[axis]
    if length < _MIN_FREQUENCY_AXIS_LENGTH:
        return False
    selection = [slice(max(0, size // 2 - 2), size // 2 + 3) for size in values.shape]
    selection[axis] = slice(None)
    central_lines = np.moveaxis(np.asarray(values[tuple(selection)]), axis, 0)
    profile = np.abs(np.nan_to_num(central_lines)).reshape(length, -1).max(1)
    periphery = np.concatenate([profile[: length // 4], profile[-(length // 4) :]])
    if not periphery.any():
        return False
    is_centered = abs(profile.argmax() - length // 2) <= 1
    # One strong coil or slice would give a peak of a single sample.
    is_broad = np.sort(profile)[-3] > periphery.max()
    is_prominent = profile.max() > _MIN_CENTER_TO_PERIPHERY_RATIO * np.median(periphery[periphery > 0])
    return bool(is_centered and is_broad and is_prominent)


def _infer_axes_from_shape(shape: tuple[int, ...], is_matlab: bool) -> str:
    """Return a letter for each axis, with "-" for one of length 1."""
    if len(shape) == 4 and not is_matlab and shape[1] <= min(_MAX_COIL_COUNT, *shape[2:]):
        return "schw"
    lengths = [length for length in shape if length > 1]
    if len(lengths) == 2:
        letters = iter("hw")
    elif len(lengths) == 3 and min(lengths[0], lengths[2]) <= _MAX_COIL_COUNT and lengths[0] != lengths[2]:
        letters = iter("chw" if lengths[0] < lengths[2] else "hwc")
    else:
        raise ValueError(f"the axes of shape {shape} are ambiguous: specify axes, as in --axes hwcs, tchw or cdhw.")
    return "".join(next(letters) if length > 1 else "-" for length in shape)


def _infer_axes(values: LazyArray, is_matlab: bool) -> str:
    """Infer the axes of 2-D k-space, and reject an array whose coil or slice axis looks like a frequency axis."""
    axes = _infer_axes_from_shape(values.shape, is_matlab)
    if values.dtype.kind == "c" and any(_is_frequency_axis(values, axes.index(axis)) for axis in "sc" if axis in axes):
        example = "cdhw"[-sum(length > 1 for length in values.shape) :]
        raise ValueError(
            f"the array of shape {values.shape} seems to be 3-D k-space: specify axes, with d for the readout, "
            f"as in --axes {example}."
        )
    return axes


def _find_ismrmrd_group(file: h5py.File, dataset: str | None) -> h5py.Group | None:
    """Return the group that holds an ISMRMRD scan, if there is one."""
    candidates = [dataset] if dataset else list(file)
    names = [name for name in candidates if f"{name}/xml" in file]
    if not names:
        return None
    return file["dataset" if "dataset" in names else names[0]]


def _infer_fastmri_axes(shape: tuple[int, ...], has_header: bool) -> str | None:
    """Return the axes of a dataset named `kspace` if it follows fastMRI's layout, and otherwise None."""
    if len(shape) != 3:
        # The prostate scans have averages first.
        return "aschw"[-len(shape) :] if has_header else None
    # fastMRI's single-coil files have slices where other 3-D arrays have coils.
    may_end_in_coils = shape[2] < min(shape[:2]) and shape[2] <= _MAX_COIL_COUNT
    return "shw" if has_header or not may_end_in_coils else None


def read_kspace(path: Path, dataset: str | None = None, axes: str | None = None) -> Iterator[KSpaceSlice]:
    """Read a fastMRI, ISMRMRD, BART, HDF5, `.npy` or `.mat` file of k-space.

    Args:
        path: The file.
        dataset: The name of the array or ISMRMRD group in an HDF5 or MATLAB file.
        axes: One letter for each axis of an array: s (slice), c (coil), h, w, t (time), v (other volumes), a (average),
            and d for the readout of a 3-D scan. By default they are inferred from the shape.

    Yields:
        Each frame of each slice.

    Raises:
        ValueError: The file cannot be decoded, its axes are ambiguous, or its kind of scan is not supported.
    """
    suffix = path.suffix.lower()
    with wrap_decoding_errors(path):
        if is_bart(path):
            yield from open_bart_array(path).iterate_slices()
            return
        encoding: Encoding | None = None
        if suffix in (*HDF5_SUFFIXES, ".mrd"):
            with h5py.File(path) as file:
                group = _find_ismrmrd_group(file, dataset)
                if group is not None:
                    yield from read_ismrmrd_slices(group)
                    return
                if dataset in (None, "kspace") and "kspace" in file:
                    if "ismrmrd_header" in file:
                        encoding = read_encodings(file["ismrmrd_header"])[0]
                    axes = axes or _infer_fastmri_axes(file["kspace"].shape, has_header=encoding is not None)
        with open_array(path, dataset, default_dataset="kspace") as values:
            array = KSpaceArray(values, _normalize_axes(axes) if axes else _infer_axes(values, suffix == ".mat"))
            for kspace_slice in array.iterate_slices():
                yield kspace_slice if encoding is None else encoding.set_slice_geometry(kspace_slice)


def _normalize_axes(axes: str) -> str:
    """Translate the letters of `operators.mri`, such as "TZCYX", to those of `KSpaceArray`."""
    return axes.lower().translate(str.maketrans("zyx", "shw"))


def read_coil_maps(path: Path, kspace_axes: str | None = None) -> list[NDArray[Any]]:
    """Read coil sensitivities.

    Args:
        path: A BART, HDF5, `.npy` or `.mat` file.
        kspace_axes: The `axes` of the k-space. An array has the same ones without t and a, if their number matches.

    Returns:
        An array of shape (sets, coils, H, W) for each slice.

    Raises:
        ValueError: The file cannot be decoded, or its axes are ambiguous.
    """
    with wrap_decoding_errors(path):
        if is_bart(path):
            return open_bart_array(path).read_maps()
        with open_array(path, default_dataset="kspace") as values:
            axes = _normalize_axes(kspace_axes or "").replace("t", "").replace("a", "")
            if len(axes) != len(values.shape):
                axes = _infer_axes_from_shape(values.shape, is_matlab=path.suffix.lower() == ".mat")
            return KSpaceArray(np.array(values), axes).read_maps()


def read_coil_samples(path: Path, dataset: str | None, default_dataset: str) -> NDArray[Any]:
    """Read a whole array of multi-coil samples, such as a noise scan.

    Args:
        path: A BART, HDF5, `.npy` or `.mat` file. BART and MATLAB store the coils last, and the others first.
        dataset: The name of the array in an HDF5 or MATLAB file.
        default_dataset: The name to look for if `dataset` is None.

    Returns:
        The samples, shape (coils, ...).

    Raises:
        ValueError: The file cannot be decoded.
    """
    with wrap_decoding_errors(path):
        if is_bart(path):
            return np.moveaxis(np.asarray(open_bart_array(path).values), 3, 0)
        with open_array(path, dataset, default_dataset) as values:
            if path.suffix.lower() == ".mat":
                return np.moveaxis(np.asarray(values).squeeze(), -1, 0)
            return np.array(values)


def _read_trajectory(path: Path) -> KSpaceArray:
    """Read sample positions: real (..., 2), complex, or in BART's layout. A fourth axis of an array is time."""
    with wrap_decoding_errors(path):
        if is_bart(path):
            return open_bart_trajectory(path)
        with open_array(path, default_dataset="trajectory") as values:
            positions = np.array(values)
        if positions.dtype.kind == "c":
            positions = np.stack([positions.real, positions.imag], axis=-1)
        if positions.shape[-1] != 2 or not 2 <= positions.ndim <= 4:
            raise ValueError(
                f"the trajectory has shape {positions.shape}; expected (samples, 2), (spokes, samples, 2) or "
                "(frames, spokes, samples, 2)."
            )
        return KSpaceArray(positions[(None,) * (4 - positions.ndim)], "thwc")


def _infer_non_cartesian_axes(shape: tuple[int, ...], trajectory: KSpaceArray, is_matlab: bool) -> str:
    """Name the axes, all longer than 1, of samples along `trajectory`: the others are coils, and then slices."""
    axes = "".join(axis for axis in "thw" if trajectory.get_length(axis) > 1)
    other_axes = "sc"[max(0, 2 + len(axes) - len(shape)) :]
    if is_matlab:
        return axes + other_axes
    return other_axes[:-1] + axes.rstrip("hw") + other_axes[-1:] + axes.lstrip("t")


def read_non_cartesian_kspace(
    path: Path, trajectory_path: Path, dataset: str | None = None, axes: str | None = None
) -> Iterator[KSpaceSlice]:
    """Read samples whose positions are in a second file.

    Args:
        path: A BART, HDF5, `.npy` or `.mat` file of samples.
        trajectory_path: Their positions in cycles per field of view.
        dataset: The name of the array in an HDF5 or MATLAB file.
        axes: As in `read_kspace`, with h and w for the two axes of the trajectory. By default an array is
            ([slices], [coils], spokes, samples), or has the coils last in a MATLAB file.

    Yields:
        Each frame of each slice.

    Raises:
        ValueError: A file cannot be decoded, or the two do not match.
    """
    trajectory = _read_trajectory(trajectory_path)
    with wrap_decoding_errors(path):
        if is_bart(path):
            yield from open_bart_array(path).iterate_slices(trajectory)
            return
        with open_array(path, dataset, default_dataset="kspace") as values:
            samples = np.array(values)
        if axes is None:
            samples = samples.squeeze()
            axes = _infer_non_cartesian_axes(samples.shape, trajectory, is_matlab=path.suffix.lower() == ".mat")
        axes = _normalize_axes(axes)
        for axis in "hw":
            if axis not in axes:
                samples = samples[..., None]
                axes += axis
        yield from KSpaceArray(samples, axes).iterate_slices(trajectory)
