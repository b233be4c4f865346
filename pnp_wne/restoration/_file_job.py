"""The subproblems of one image file, in a form that the workers of a cluster can run."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..runtime import Executor
from ._image_tasks import ImageTask
from ._options import ImageOptions
from ._partial_results import PartialResultStore
from ._paths import to_worker_options
from ._progress import track_progress
from ._stack_job import GroupStatistics, StackJob


@dataclass(frozen=True, kw_only=True, slots=True)
class FileSubproblem:
    """One tile of one page group of one stack.

    Attributes:
        stack_index: The index of the stack in its file.
        group_index: The index of the group in that stack.
        tile_index: The index of the tile in that group.
        with_report: Whether the report shows it.
        statistics: What the tiles of the group share, once that is known.
    """

    stack_index: int
    group_index: int
    tile_index: int
    with_report: bool = False
    statistics: GroupStatistics | None = None


def _reopen_file_job(
    input_path: Path, options: ImageOptions, create_task: Callable[[ImageOptions], ImageTask], store: PartialResultStore
) -> "FileJob":
    """Build a job in a worker. Its files are closed when it is garbage-collected."""
    if not input_path.exists():
        raise FileNotFoundError(
            f"A Dask worker cannot find {input_path}: all workers must see the input and the output."
        )
    task = create_task(options)
    open_files = ExitStack()
    stacks = open_files.enter_context(task.open_input(input_path))
    jobs = [StackJob(stack_index, stack, task) for stack_index, stack in enumerate(stacks)]
    job = FileJob(input_path=input_path, options=options, create_task=create_task, stack_jobs=jobs, store=store)
    weakref.finalize(job, open_files.close)
    return job


@dataclass(frozen=True, kw_only=True)
class FileJob:
    """The work on one file. Its pickle holds only paths and options, so no image passes through a scheduler.

    Attributes:
        input_path: The file.
        options: The validated options.
        create_task: Builds the task from them, in a worker.
        stack_jobs: One job for each stack of the open file.
        store: Receives the results.
    """

    input_path: Path
    options: ImageOptions
    create_task: Callable[[ImageOptions], ImageTask]
    stack_jobs: Sequence[StackJob]
    store: PartialResultStore

    def __reduce__(self) -> tuple[Any, ...]:
        """Describe how a worker opens the same job."""
        arguments = (self.input_path.absolute(), to_worker_options(self.options), self.create_task, self.store)
        return _reopen_file_job, arguments

    def get_key(self, subproblem: FileSubproblem) -> str:
        """Return the key of a subproblem in `store`."""
        return self.stack_jobs[subproblem.stack_index].get_key(subproblem.group_index, subproblem.tile_index)

    def _analyze_group(self, subproblem: FileSubproblem) -> GroupStatistics:
        """Estimate the statistics of the group that `subproblem` belongs to."""
        return self.stack_jobs[subproblem.stack_index].estimate_statistics(subproblem.group_index)

    def _solve_subproblem(self, subproblem: FileSubproblem) -> None:
        """Solve one subproblem into `store`, unless a lost worker or the task of a killed client has done so."""
        if self.get_key(subproblem) not in self.store:
            self.stack_jobs[subproblem.stack_index].solve_subproblem(
                subproblem.group_index,
                subproblem.tile_index,
                self.store,
                with_report=subproblem.with_report,
                statistics=subproblem.statistics,
            )

    def _attach_statistics(self, subproblems: Sequence[FileSubproblem], executor: Executor) -> Iterable[FileSubproblem]:
        """Yield `subproblems`. Each tiled group is analyzed once, shortly before its first tile is needed."""
        groups = [
            list(group)
            for _, group in itertools.groupby(subproblems, lambda entry: (entry.stack_index, entry.group_index))
        ]
        first_tiles = [group[0] for group in groups if self.stack_jobs[group[0].stack_index].is_tiled]
        analyses = executor.map(self._analyze_group, first_tiles)
        for group in groups:
            statistics = next(analyses) if self.stack_jobs[group[0].stack_index].is_tiled else None
            yield from (replace(subproblem, statistics=statistics) for subproblem in group)

    def solve_remaining(self, subproblems: Sequence[FileSubproblem], executor: Executor, progress: bool | None) -> None:
        """Solve those of `subproblems` that are not yet in `store`.

        Raises:
            OSError: The workers wrote their results to a file system that this process does not see.
        """
        remaining = [subproblem for subproblem in subproblems if self.get_key(subproblem) not in self.store]
        if not remaining:
            return
        completions = executor.map(self._solve_subproblem, self._attach_statistics(remaining, executor))
        finished_count = len(subproblems) - len(remaining)
        for _ in track_progress(completions, progress, "subproblems", finished_count, total=len(subproblems)):
            pass
        if any(self.get_key(subproblem) not in self.store for subproblem in remaining):
            raise OSError("The results of the Dask workers are not visible here: write to a shared file system.")


def list_subproblems(stack_jobs: Sequence[StackJob], *, with_report: bool) -> list[FileSubproblem]:
    """Return the subproblems of all `stack_jobs`. The report shows the middle one."""
    subproblems = [
        FileSubproblem(stack_index=stack_index, group_index=group_index, tile_index=tile_index)
        for stack_index, job in enumerate(stack_jobs)
        for group_index, tile_index in job.iterate_subproblems()
    ]
    middle = len(subproblems) // 2
    subproblems[middle] = replace(subproblems[middle], with_report=with_report)
    return subproblems
