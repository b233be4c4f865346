"""Write stacks as `.npy` and HDF5 arrays."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ._stack import Stack

RESULT_FORMAT = "pnp_wne.result"
RESULT_VERSION = 1


type MetricsRecord = Mapping[str, float | int | bool | str]
"""The metrics of one page, by the name of their HDF5 dataset."""


class _ChunkedArray(NamedTuple):
    """An array whose values are produced in consecutive chunks, in C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Iterator[NDArray[Any]]


def _concatenate_stacks(stacks: Sequence[Stack]) -> _ChunkedArray:
    """Describe the single array that holds all pages. A chunk is one page, unless the axes must be permuted."""
    first_stack = stacks[0]
    if first_stack.storage_axes:
        values = first_stack.assemble_array([page.pixels_with_alpha for page in first_stack])
        return _ChunkedArray(shape=values.shape, dtype=values.dtype, chunks=iter([values]))
    first_plane = first_stack.read_page(0).pixels_with_alpha
    stack_shape = first_stack.shape if len(stacks) == 1 else (sum(map(len, stacks)),)
    return _ChunkedArray(
        shape=(*stack_shape, *first_plane.shape),
        dtype=first_plane.dtype,
        chunks=(page.pixels_with_alpha for page in itertools.chain(*stacks)),
    )


def write_npy(file: BinaryIO, stacks: Sequence[Stack]) -> None:
    """Write the pages of `stacks` to `file` as one `.npy` array, without rounding or clipping."""
    array = _concatenate_stacks(stacks)
    np.lib.format.write_array_header_1_0(file, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    file.writelines(chunk.astype(array.dtype).tobytes() for chunk in array.chunks)


class _ErrorDeferringFile:
    """A file proxy that records each `OSError` in `errors`, because an exception in its I/O crashes HDF5."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.errors: list[OSError] = []

    def __getattr__(self, name: str) -> Callable[..., object]:
        def call_method(*arguments: object) -> object:
            try:
                return getattr(self._file, name)(*arguments)
            except OSError as error:
                self.errors.append(error)
                return 0

        return call_method


def write_hdf5(file: BinaryIO, stacks: Sequence[Stack], metrics: Sequence[MetricsRecord]) -> None:
    """Write the pages of `stacks` to the dataset `x`, and each of the per-page `metrics` to its own dataset."""
    array = _concatenate_stacks(stacks)
    proxy = _ErrorDeferringFile(file)
    with h5py.File(proxy, "w") as result:
        result.attrs.update(format=RESULT_FORMAT, version=RESULT_VERSION)
        x = result.create_dataset("x", array.shape, array.dtype)
        if len(stacks) == 1 and stacks[0].has_named_axes:
            x.attrs["axes"] = stacks[0].storage_axes or (stacks[0].axes + "YXS")[: x.ndim]
        for chunk_index, chunk in enumerate(array.chunks):
            x[np.unravel_index(chunk_index, array.shape[: x.ndim - chunk.ndim])] = chunk
        if metrics:
            for name in metrics[0]:
                result[name] = [record[name] for record in metrics]
    if proxy.errors:
        raise proxy.errors[0]
