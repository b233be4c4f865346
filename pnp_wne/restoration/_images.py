"""Restore all the stacks of one image file, in one process or in several."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import io
from ..runtime import Executor, LocalExecutor, get_rank, get_world_size, wait_at_barrier
from ._array_solver import ArraySolver
from ._deblur_task import BlindDeblurTask, DeblurTask
from ._demosaic_task import DemosaicTask
from ._file_job import FileJob, list_subproblems
from ._file_output import FileOutput
from ._image_tasks import ImageTask, InpaintTask, UpscaleTask
from ._options import DeblurOptions, DemosaicOptions, ImageOptions, InpaintOptions, UpscaleOptions
from ._partial_results import DiskStore, MemoryStore, PartialRecord, PartialResultStore
from ._paths import FilePaths
from ._results import FileWarning
from ._stack_job import StackJob


def build_image_task(options: ImageOptions, solver: ArraySolver) -> ImageTask:
    """Return the task for `options`. This reads and validates their masks and kernels."""
    match options:
        case DeblurOptions():
            return BlindDeblurTask(options, solver) if options.is_blind else DeblurTask(options, solver)
        case InpaintOptions():
            return InpaintTask(options, solver)
        case UpscaleOptions():
            return UpscaleTask(options, solver)
        case DemosaicOptions():
            return DemosaicTask(options, solver)
        case _:
            return ImageTask(options, solver)


def _create_image_task(options: ImageOptions) -> ImageTask:
    """Return the task for `options`, with its own solver."""
    return build_image_task(options, ArraySolver(options))


def _is_caused_by_os_error(error: BaseException | None) -> bool:
    """Return whether the chain of causes of `error` contains a failed system call."""
    if error is None:
        return False
    return (isinstance(error, OSError) and error.errno is not None) or _is_caused_by_os_error(error.__cause__)


def _get_requested_dtype(options: ImageOptions) -> np.dtype[Any] | None:
    """Return the type that `options` names explicitly, if there is one."""
    return None if options.dtype in (None, "input") else np.dtype(options.dtype)


def _select_output_dtype(
    job: StackJob, records: list[list[PartialRecord]], output_path: Path, options: ImageOptions
) -> np.dtype[Any]:
    """Return the requested type; else the input's; but float32 if the input's is lossy and the format permits."""
    input_dtype = job.first_page.storage_dtype
    if (requested_dtype := _get_requested_dtype(options)) is not None:
        return requested_dtype
    if options.dtype == "input" or io.is_array_output(output_path) or not job.is_input_dtype_lossy(records):
        return input_dtype
    if io.is_png_or_jpeg(output_path) or job.first_page.alpha is not None:
        warnings.warn(
            f"rounding and clipping to {input_dtype.name} lose part of the result: write a .tif with --dtype float32.",
            FileWarning,
            stacklevel=1,
        )
        return input_dtype
    return np.dtype(np.float32)


def _assemble_output(
    jobs: Sequence[StackJob], store: PartialResultStore, paths: FilePaths, task: ImageTask
) -> FileOutput:
    """Describe the output of finished `jobs`. Its pages are read from `store` on demand."""
    options = task.options
    stacks = []
    metrics = []
    notes = [f"{len(jobs)} images, the first"] if len(jobs) > 1 else []
    messages: list[str] = []
    for job in jobs:
        records = job.read_records(store)
        dtype = _select_output_dtype(job, records, paths.output_path, options)
        stack = job.build_image_stack(store, dtype, preserve_nodata=io.supports_nodata(paths.output_path))
        stacks.append(task.adapt_output_stack(stack, paths.output_path))
        metrics.extend(job.compute_page_metrics(records))
        if job is jobs[0]:
            notes.extend(job.build_notes(records))
        input_dtype = job.first_page.storage_dtype
        dtype_note = f"written as float32, since {input_dtype.name} would lose part of the result"
        if options.dtype is None and dtype != input_dtype and dtype_note not in notes:
            notes.append(dtype_note)
        for group_records in records:
            for record in group_records:
                messages.extend(record.reconstruction_warnings)
    auxiliary_stacks = {}
    if "spread" in paths.auxiliary_paths:
        auxiliary_stacks["spread"] = [
            task.adapt_output_stack(job.build_std_stack(store), paths.auxiliary_paths["spread"]) for job in jobs
        ]
    if "kernel" in paths.auxiliary_paths:
        auxiliary_stacks["kernel"] = [stack for job in jobs for stack in job.build_kernel_stacks(store)]
    return FileOutput(
        stacks=stacks,
        auxiliary_stacks=auxiliary_stacks,
        metrics=metrics,
        notes=notes,
        reconstruction_warnings=list(dict.fromkeys(messages)),
    )


@contextmanager
def restore_images(
    paths: FilePaths, task: ImageTask, get_job_digest: Callable[[], str], executor: Executor, *, is_collective: bool
) -> Iterator[FileOutput | None]:
    """Solve all subproblems of one file.

    The partial results are deleted when the context exits normally. After an interruption or a failure to write,
    they stay on disk, and the next run of the same job resumes from them.

    Args:
        paths: The input and the outputs.
        task: What to do to each stack.
        get_job_digest: Returns the job digest. It hashes the input, so it is called only when needed.
        executor: Runs the subproblems.
        is_collective: Whether all processes of a `torchrun` job call this for the same file, and divide its work.

    Yields:
        The output, whose pages can be read until the context exits. In a collective call only rank 0 gets it, and the
        other ranks get None.
    """
    options = task.options
    with task.open_input(paths.input_path) as stacks:
        jobs = [StackJob(stack_index, stack, task) for stack_index, stack in enumerate(stacks)]
        first_pages = [
            replace(job.first_page, dtype=_get_requested_dtype(options) or job.first_page.dtype) for job in jobs
        ]
        io.require_writable(paths.output_path, first_pages, sum(map(len, stacks)))
        refinement = io.GridRefinement(task.scale_factor)
        output_stacks = [task.adapt_output_stack(stack.refine_grid(refinement), paths.output_path) for stack in stacks]
        io.require_writable_metadata(paths.output_path, output_stacks, options.ome_zarr_version)
        subproblems = list_subproblems(jobs, with_report=options.report)
        store: PartialResultStore = MemoryStore()
        if len(subproblems) > 1 or executor.is_remote:
            store = DiskStore(paths.output_path, get_job_digest())
        file_job = FileJob(
            input_path=paths.input_path, options=options, create_task=_create_image_task, stack_jobs=jobs, store=store
        )

        if is_collective and get_world_size() > 1:
            rank = get_rank()
            # Every rank must reach the barrier. Rank 0 then retries what is left, and so raises a failure only once.
            with suppress(Exception):
                file_job.solve_remaining(
                    subproblems[rank :: get_world_size()], LocalExecutor(), options.progress if rank == 0 else False
                )
            wait_at_barrier()
            if rank > 0:
                yield None
                return
        try:
            file_job.solve_remaining(subproblems, executor, options.progress)
        except ValueError as error:
            # The input or an option must change, which changes the job digest, so these results cannot be reused.
            # A failure of the storage, in contrast, may be temporary.
            if not _is_caused_by_os_error(error):
                store.clear()
            raise
        output = _assemble_output(jobs, store, paths, task)
        for subproblem in subproblems:
            if subproblem.with_report:
                output = replace(output, report=store.read_plane(file_job.get_key(subproblem), "report", 0).tobytes())
        yield output
        store.clear()
