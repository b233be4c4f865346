"""Read plain arrays from `.npy`, HDF5 and MATLAB files, lazily where the format allows it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse
from numpy.typing import NDArray

from ..operators import MAX_PIXEL_COUNT, Axes
from ._array_writer import RESULT_FORMAT, RESULT_VERSION
from ._stack import LazyArray, Stack, get_page_axes

# A MATLAB array is loaded into memory at once, so its total size is limited, and not only that of a page.
_MAX_MATLAB_ELEMENT_COUNT = 10 * MAX_PIXEL_COUNT
# The last axis of a 3-D array is taken for channels up to this length, which is that of RGBA.
_MAX_CHANNEL_COUNT = 4
# Its value is the number of rows.
_MATLAB_SPARSE_ATTRIBUTE = "MATLAB_sparse"


def select_dataset(shapes: dict[str, tuple[int, ...]], dataset: str | None, default_dataset: str) -> str:
    """Return `dataset`; else `default_dataset` if it is in `shapes`; else the only array that could be an image."""
    if dataset is not None and dataset not in shapes:
        raise ValueError(f"dataset is {dataset!r}, but the file contains only {sorted(shapes)}.")
    if dataset:
        return dataset
    if default_dataset in shapes:
        return default_dataset
    image_names = [name for name, shape in shapes.items() if sum(length > 1 for length in shape) >= 2]
    candidates = image_names or list(shapes)
    if len(candidates) != 1:
        raise ValueError(f"the file contains the arrays {sorted(candidates)}: select one with dataset (--dataset).")
    return candidates[0]


def _require_loadable(shape: tuple[int, ...]) -> None:
    """Reject a MATLAB array that is too large to load at once."""
    if math.prod(shape) > _MAX_MATLAB_ELEMENT_COUNT:
        raise ValueError(f"the array of shape {shape} exceeds {_MAX_MATLAB_ELEMENT_COUNT} elements: split it.")


def _get_sparse_shape(group: h5py.Group) -> tuple[int, ...]:
    """Return the shape of a sparse matrix in a MATLAB 7.3 file."""
    return int(group.attrs[_MATLAB_SPARSE_ATTRIBUTE]), len(group["jc"]) - 1


def _read_sparse_v73(group: h5py.Group) -> NDArray[Any]:
    """Load a sparse matrix from a MATLAB 7.3 file, which stores compressed columns, and omits them if all are zero."""
    shape = _get_sparse_shape(group)
    _require_loadable(shape)
    if "data" not in group:
        return np.zeros(shape)
    matrix = scipy.sparse.csc_array((_read_matlab_v73(group["data"]), group["ir"][()], group["jc"][()]), shape)
    # SciPy does not check the row indices when it writes the dense array.
    matrix.check_format()
    return np.asarray(matrix.toarray())


def _list_dataset_shapes(file: h5py.File) -> dict[str, tuple[int, ...]]:
    """Return the shape of every non-scalar dataset, by its path in the file."""
    names: list[str] = []
    file.visit(names.append)
    sparse_names = [name for name in names if _MATLAB_SPARSE_ATTRIBUTE in file[name].attrs]
    shapes = {name: _get_sparse_shape(file[name]) for name in sparse_names}
    for name in names:
        if isinstance(file[name], h5py.Dataset) and file[name].shape and name.rpartition("/")[0] not in sparse_names:
            shapes[name] = file[name].shape
    return shapes


def _read_matlab_v5(path: Path, dataset: str | None, default_dataset: str) -> NDArray[Any]:
    """Load one variable from a MATLAB file older than version 7.3."""
    variables = scipy.io.whosmat(path)
    shapes = {name: shape for name, shape, _ in variables}
    matlab_classes = {name: matlab_class for name, _, matlab_class in variables}
    name = select_dataset(shapes, dataset, default_dataset)
    _require_loadable(shapes[name])
    variable = scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]
    values: NDArray[Any] = variable.toarray() if scipy.sparse.issparse(variable) else variable
    # MATLAB stores integer-valued doubles in the smallest integer type that holds them.
    if matlab_classes[name] == "double" and values.dtype.kind in "iu":
        return values.astype(float)
    return values


def _read_matlab_v73(dataset: h5py.Dataset) -> NDArray[Any]:
    """Load a MATLAB 7.3 variable, which has its axes reversed and stores complex numbers as records."""
    _require_loadable(dataset.shape)
    values: NDArray[Any] = dataset[()].T
    if values.dtype.names:
        values = values["real"] + 1j * values["imag"]
    return values


@contextmanager
def open_array(path: Path, dataset: str | None = None, default_dataset: str = "") -> Iterator[LazyArray]:
    """Open one array of a `.npy`, HDF5 or MATLAB file.

    Args:
        path: The file.
        dataset: The name of the array.
        default_dataset: The name to look for if `dataset` is None. If it is absent, the file must hold only one image.

    Yields:
        The array, which can be indexed until the context exits.

    Raises:
        ValueError: The array is missing, ambiguous or too large, or the file is a result of a later release.
    """
    suffix = path.suffix.lower()
    if suffix == ".npy":
        yield np.load(path, mmap_mode="r", allow_pickle=False)
    elif suffix == ".mat" and not h5py.is_hdf5(path):
        yield _read_matlab_v5(path, dataset, default_dataset)
    else:
        with h5py.File(path) as file:
            if file.attrs.get("format") == RESULT_FORMAT:
                if file.attrs["version"] > RESULT_VERSION:
                    raise ValueError(f"the file has format version {file.attrs['version']}: upgrade pnp_wne.")
                default_dataset = "x"
            name = select_dataset(_list_dataset_shapes(file), dataset and dataset.lstrip("/"), default_dataset)
            if isinstance(file[name], h5py.Group):
                yield _read_sparse_v73(file[name])
            else:
                yield _read_matlab_v73(file[name]) if suffix == ".mat" else file[name]


def build_array_stack(
    values: LazyArray, axes: str | None, *, is_matlab: bool = False, is_chunked: bool = False
) -> Stack:
    """Interpret an array as pages. Without `axes`, the page index is the first axis, or the last one in MATLAB."""
    shape = values.shape
    if values.dtype.kind not in "biuf" or len(shape) < 2:
        raise ValueError(f"the array has type {values.dtype} and shape {shape}; expected a real image or stack.")
    if axes is not None:
        return Stack.from_array(values, Axes.from_letters(axes, shape, "array").letters, is_chunked=is_chunked)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] <= _MAX_CHANNEL_COUNT):
        return Stack.from_array(values, get_page_axes(len(shape)), is_chunked=is_chunked)
    page_shape = shape[:-1] if is_matlab else shape[1:]
    is_volume = len(page_shape) == 3 and page_shape[2] > _MAX_CHANNEL_COUNT and page_shape[2] >= min(page_shape[:2])
    if is_volume or len(page_shape) > 3:
        raise ValueError(f"the axes of shape {shape} are ambiguous: specify axes, as in --axes TZYX.")
    page_axes = get_page_axes(len(page_shape))
    stack = Stack.from_array(values, f"{page_axes}I" if is_matlab else f"I{page_axes}", is_chunked=is_chunked)
    # The output follows NumPy's convention, with the page index first.
    return replace(stack, storage_axes=None)
