"""Reconstruct a CT scan: read it in slabs of detector rows, and solve each row on an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import io, operators
from ..io import Page, Stack
from ..runtime import Executor
from ._array_solver import ArrayOutput, ArraySolver
from ._file_output import FileOutput, describe_noise_level
from ._options import CtOptions
from ._partial_results import DiskStore, MemoryStore, PartialRecord, PartialResultStore
from ._paths import FilePaths, to_worker_options
from ._progress import track_progress
from ._quantization import QuantizationStatistics
from ._results import PageMetrics
from ._scan_setup import ScanSetup, prepare_scan, read_reference

# Each slab is one pass over a file that is stored projection by projection.
_MAX_VALUES_PER_SLAB = 2**27
# A row with less than this fraction of the typical open-beam signal is outside the beam.
_MIN_RELATIVE_OPEN_BEAM = 0.01
_MICROMETERS_PER_MILLIMETER = 1e3


class _Sinogram(NamedTuple):
    """One detector `row`: its `values` (angles, detector), and its `flat` and `dark` fields (detector,) or None."""

    row: int
    values: NDArray[Any]
    flat: NDArray[np.float64] | None
    dark: NDArray[np.float64] | None


@dataclass(frozen=True, kw_only=True)
class _RowSolver:
    """Solves one row at a time, in this process or on a worker.

    Attributes:
        options: The validated options.
        operator: The result of `prepare_scan`.
        report_row: The row that the report shows, or None.
    """

    options: CtOptions
    operator: operators.Projection
    report_row: int | None

    @cached_property
    def _solver(self) -> ArraySolver:
        return ArraySolver(self.options)

    def _has_signal(self, sinogram: _Sinogram) -> bool:
        """Test whether the row was measured, and lies within the beam."""
        if not np.isfinite(sinogram.values).any():
            return False
        if sinogram.flat is None or self.operator.flat is None or self.operator.dark is None:
            return True
        typical_open_beam = float((self.operator.flat - self.operator.dark).nanmedian())
        open_beam = np.nanmedian(sinogram.flat - (0 if sinogram.dark is None else sinogram.dark))
        return bool(open_beam > _MIN_RELATIVE_OPEN_BEAM * typical_open_beam)

    def _build_empty_result(self) -> ArrayOutput:
        """Return zeros, with the arrays and the set of metrics of a solved row."""
        zeros = np.zeros((self.operator.geometry.size,) * 2, np.float32)
        if self.options.samples:
            return ArrayOutput(x=zeros, std=zeros, metrics=PageMetrics(sigma=0.0), notes=())
        return ArrayOutput(x=zeros, metrics=PageMetrics(sigma=0.0, iterations=0, converged=True, misfit=0.0), notes=())

    def solve_row(self, sinogram: _Sinogram) -> tuple[dict[str, NDArray[Any]], PartialRecord]:
        """Return the arrays of one slice, each with a page axis, and its record."""
        if self._has_signal(sinogram):
            operator = self.operator.replace_references(sinogram.flat, sinogram.dark)
            result = self._solver.solve_array(operator, sinogram.values.astype(np.float32))
        else:
            result = self._build_empty_result()
        result = result.add_page_axis()
        arrays = {"x": result.x} if result.std is None else {"x": result.x, "std": result.std}
        if sinogram.row == self.report_row:
            # Matplotlib takes half a second to import.
            from ._report import draw_report

            arrays["report"] = np.frombuffer(draw_report(sinogram.values[None], result), np.uint8)[None]
        record = PartialRecord(
            metrics=result.metrics,
            notes=(),
            reconstruction_warnings=(),
            quantization=QuantizationStatistics(0, 0, 0, 0),
        )
        return arrays, record


def _read_sinograms(scan: io.Scan, rows: NDArray[np.intp]) -> Iterator[_Sinogram]:
    """Yield the sinogram of each of `rows`, holding one slab in memory at a time."""
    view_count, _, detector_count = scan.projections.shape
    slab_length = max(1, _MAX_VALUES_PER_SLAB // (view_count * detector_count))
    for start in range(0, len(rows), slab_length):
        slab_rows = rows[start : start + slab_length]
        projections = scan.projections.read_rows(slab_rows)
        flat = read_reference(scan.flats, slab_rows)
        dark = read_reference(scan.darks, slab_rows)
        for index, row in enumerate(slab_rows.tolist()):
            yield _Sinogram(
                row=row,
                values=projections[:, index].copy(),
                flat=None if flat is None else flat[index],
                dark=None if dark is None else dark[index],
            )


def _build_volume(setup: ScanSetup, read_slice: Callable[[int], NDArray[Any]]) -> Stack:
    """Describe the output, whose slice for a detector row comes from `read_slice`."""
    spacing = setup.spacing and tuple(_MICROMETERS_PER_MILLIMETER * length for length in setup.spacing)
    stack = Stack.from_reader(len(setup.rows), lambda index: Page(read_slice(int(setup.rows[index]))))
    if len(stack) == 1:
        return replace(stack, spacing=spacing and spacing[1:])
    return replace(stack, axes="Z", spacing=spacing)


def _assemble_output(
    setup: ScanSetup, store: PartialResultStore, paths: FilePaths, report_row: int | None
) -> FileOutput:
    """Describe the output of the finished rows. Its slices are read from `store` on demand."""

    def build_stacks(array_name: str) -> list[Stack]:
        return [_build_volume(setup, lambda row: store.read_plane(str(row), array_name, 0))]

    metrics: Sequence[PageMetrics] = [store.read_record(str(row)).metrics for row in setup.rows]
    return FileOutput(
        stacks=build_stacks("x"),
        auxiliary_stacks={"spread": build_stacks("std")} if "spread" in paths.auxiliary_paths else {},
        metrics=list(metrics),
        notes=[*setup.notes, *describe_noise_level(metrics)],
        report=None if report_row is None else store.read_plane(str(report_row), "report", 0).tobytes(),
    )


@contextmanager
def restore_scan(
    paths: FilePaths, options: CtOptions, get_job_digest: Callable[[], str], executor: Executor
) -> Iterator[FileOutput]:
    """Reconstruct the rows of one scan. Finished rows stay on disk until the context exits normally.

    Args:
        paths: The input and the outputs.
        options: The validated options.
        get_job_digest: Returns the job digest. It hashes the input, so it is called only when needed.
        executor: Solves the rows.

    Yields:
        The output, whose pages can be read until the context exits.

    Raises:
        ValueError: The scan cannot be read or is inconsistent, or the output format cannot hold the result.
    """
    with io.open_scan(paths.input_path, options.dataset) as scan:
        setup = prepare_scan(scan, options)
        io.require_writable(paths.output_path, [Page(np.zeros((1, 1), np.float32))], len(setup.rows))
        store: PartialResultStore = MemoryStore()
        if len(setup.rows) > 1:
            store = DiskStore(paths.output_path, get_job_digest())
        report_row = int(setup.rows[len(setup.rows) // 2]) if options.report else None
        row_options = to_worker_options(options) if executor.is_remote or len(setup.rows) > 1 else options
        solver = _RowSolver(options=row_options, operator=setup.operator, report_row=report_row)

        rows = setup.rows[[str(row) not in store for row in setup.rows]]
        results = executor.map(solver.solve_row, _read_sinograms(setup.scan, rows))
        progress = options.progress if len(setup.rows) > 1 else False
        results = iter(track_progress(results, progress, "slices", len(setup.rows) - len(rows), total=len(setup.rows)))
        for row, (arrays, record) in zip(rows, results, strict=True):
            store.write_result(str(row), arrays, record)
    yield _assemble_output(setup, store, paths, report_row)
    store.clear()
