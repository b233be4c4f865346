"""Restore one file after another: skip a finished output, or compute and write it."""

import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from .. import io
from .._doubts import ReconstructionWarning, format_doubts
from ..runtime import Executor, LocalExecutor, create_directory_atomically, get_rank, open_atomic
from ._array_solver import ArraySolver
from ._ct import restore_scan
from ._file_output import FileOutput
from ._images import build_image_task, restore_images
from ._manifest import OutputManifest, compute_job_digest, serialize_options
from ._mri import restore_kspace
from ._options import CtOptions, ImageOptions, MriOptions, RestoreOptions
from ._paths import FilePaths, list_input_files, to_worker_options
from ._progress import track_progress
from ._results import FileResult, FileStatus, FileWarning


def _release_frames(error: BaseException | None) -> None:
    """Clear the local variables in the tracebacks of `error` and its causes, which would keep images in memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _build_file_result(paths: FilePaths, status: FileStatus) -> FileResult:
    """Return a result that has only the paths and `status`."""
    return FileResult(
        input_path=paths.input_path, output_path=paths.output_path, auxiliary_paths=paths.auxiliary_paths, status=status
    )


def _summarize_output(paths: FilePaths, output: FileOutput) -> FileResult:
    """Return the result for a file whose `output` was written."""
    notes = list(output.notes)
    if bad_pixel_count := sum(page.bad_pixels for page in output.metrics):
        notes.append(f"{bad_pixel_count} bad or clipped values excluded")
    messages = format_doubts([page.doubts for page in output.metrics], "the file", "Page")
    messages.extend(output.reconstruction_warnings)
    return replace(
        _build_file_result(paths, FileStatus.WRITTEN),
        metrics=tuple(output.metrics),
        notes=tuple(notes),
        warnings=tuple(map(ReconstructionWarning, messages)),
    )


class FileRestorer:
    """Applies one task to files. The prior, masks and kernels are loaded and validated once, on construction.

    Args:
        options: The validated options.
        output_directory: Where to keep the manifest, if the input is a directory. With None the input is a single
            file, which is never skipped, and on which all processes of a `torchrun` job work together.
    """

    def __init__(self, options: RestoreOptions, output_directory: Path | None) -> None:
        self._options = options
        self._solver = ArraySolver(options)
        self._image_task = build_image_task(options, self._solver) if isinstance(options, ImageOptions) else None
        self._serialized_options = serialize_options(options)
        self._manifest = None if output_directory is None else OutputManifest(output_directory)
        self._output_directory = output_directory
        self._is_collective = output_directory is None

    def __reduce__(self) -> tuple[Any, ...]:
        """Describe how a worker of a cluster builds the same restorer."""
        return type(self), (
            to_worker_options(self._options),
            self._output_directory and self._output_directory.absolute(),
        )

    def _is_finished(self, paths: FilePaths, get_job_digest: Callable[[], str]) -> bool:
        """Return whether this job already wrote all outputs."""
        if self._options.overwrite or self._manifest is None:
            return False
        recorded_digest = self._manifest.get_job_digest(paths.output_path)
        if recorded_digest is None or recorded_digest != get_job_digest():
            return False
        return all(path.exists() for path in paths.auxiliary_paths.values())

    def _require_replaceable(self, paths: FilePaths) -> None:
        """Raise a `ValueError` if an output exists, unless the manifest records it or `overwrite` is set."""
        output_path = paths.output_path
        if output_path.is_dir() and not io.is_zarr_store(output_path) and any(output_path.iterdir()):
            raise ValueError(f"{output_path} is a directory that is not a Zarr store, and is never replaced: move it.")
        if self._options.overwrite:
            return
        for path in (paths.output_path, *paths.auxiliary_paths.values()):
            if not path.exists(follow_symlinks=False):
                continue
            if self._manifest is None:
                raise ValueError(f"{path} already exists: set overwrite (--overwrite) to replace it.")
            is_recorded = self._manifest.get_job_digest(path) is not None
            if not (is_recorded or self._manifest.is_legacy_auxiliary_output(path, paths.output_path)):
                raise ValueError(
                    f"{path} was edited, or was not written by pnp-wne: set overwrite (--overwrite) to replace it."
                )

    def _write_store(self, directory: Path, path: Path, stacks: Sequence[io.Stack]) -> None:
        """Write the Zarr store that will be renamed to `path` into `directory`."""
        options = self._options
        version = options.ome_zarr_version if isinstance(options, ImageOptions) else None
        io.write_zarr(
            directory,
            path,
            stacks,
            version,
            lambda blocks, count: track_progress(blocks, options.progress, "blocks", total=count),
        )

    def _write_output(self, paths: FilePaths, output: FileOutput, get_job_digest: Callable[[], str]) -> FileResult:
        """Encode all outputs, and then rename them. The main one is last, so its presence marks the job as finished."""
        # A file may have appeared during the solve.
        self._require_replaceable(paths)

        def record_in_manifest(path: Path, new_content_path: Path) -> None:
            if self._manifest is not None:
                self._manifest.record_output(path, new_content_path, get_job_digest())

        with ExitStack() as open_files:

            def open_output(path: Path) -> BinaryIO:
                return open_files.enter_context(open_atomic(path, functools.partial(record_in_manifest, path)))

            if io.is_zarr_output(paths.output_path):

                def finish_store(directory: Path) -> None:
                    # Writing a store can take hours.
                    self._require_replaceable(replace(paths, auxiliary_paths={}))
                    record_in_manifest(paths.output_path, directory)

                directory = open_files.enter_context(create_directory_atomically(paths.output_path, finish_store))
                self._write_store(directory, paths.output_path, output.stacks)
            else:
                metrics = [page.to_record() for page in output.metrics]
                io.write_stacks(open_output(paths.output_path), paths.output_path, output.stacks, metrics)
            for name, stacks in output.auxiliary_stacks.items():
                io.write_stacks(open_output(paths.auxiliary_paths[name]), paths.auxiliary_paths[name], stacks)
            if output.report is not None:
                open_output(paths.auxiliary_paths["report"]).write(output.report)
        return _summarize_output(paths, output)

    def _restore_or_raise(self, paths: FilePaths, executor: Executor) -> FileResult | None:
        """Do the work of `restore_input`, without catching errors or warnings."""

        @functools.cache
        def get_job_digest() -> str:
            return compute_job_digest(self._serialized_options, list_input_files(paths.input_path, self._options))

        if self._is_finished(paths, get_job_digest):
            return _build_file_result(paths, FileStatus.SKIPPED)
        if self._image_task is None and self._is_collective and get_rank() > 0:
            return None
        self._require_replaceable(paths)
        if self._image_task is not None:
            with restore_images(
                paths, self._image_task, get_job_digest, executor, is_collective=self._is_collective
            ) as output:
                return None if output is None else self._write_output(paths, output, get_job_digest)
        if isinstance(self._options, CtOptions):
            with restore_scan(paths, self._options, get_job_digest, executor) as output:
                return self._write_output(paths, output, get_job_digest)
        assert isinstance(self._options, MriOptions)
        return self._write_output(paths, restore_kspace(paths, self._options, self._solver), get_job_digest)

    def restore_input(self, paths: FilePaths, executor: Executor | None = None) -> FileResult | None:
        """Restore one file, with its subproblems on `executor`, or by default in this process.

        Returns:
            The result, which holds any exception and the warnings; or None if another process writes the output.
        """
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", UserWarning)
            # The solver's doubts are in the metrics, from which they are reported once for the whole file.
            warnings.simplefilter("ignore", ReconstructionWarning)
            try:
                result = self._restore_or_raise(paths, executor or LocalExecutor())
            except Exception as error:
                if not self._is_collective:
                    _release_frames(error)
                result = replace(_build_file_result(paths, FileStatus.FAILED), error=error)
        if result is None:
            return None
        messages = dict.fromkeys(str(warning.message) for warning in caught_warnings)
        return replace(result, warnings=(*result.warnings, *map(FileWarning, messages)))

    def restore_inputs(self, files: Sequence[FilePaths], executor: Executor) -> Iterator[FileResult | None]:
        """Yield the result of `restore_input` for each of `files`.

        The workers of a cluster take whole files if there is one for each of them. Otherwise they share each file.
        """
        has_enough_files = not self._is_collective and len(files) >= executor.count_workers()
        divides_files = has_enough_files or isinstance(self._options, MriOptions)
        if not (executor.is_remote and divides_files):
            yield from (self.restore_input(paths, executor) for paths in files)
            return
        results = executor.map(self.restore_input, [paths.to_absolute() for paths in files])
        for paths, result in zip(files, results, strict=True):
            yield result and replace(result, **vars(paths))
