"""`restore_file`, the Python form of the restoration commands."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..runtime import get_rank, get_world_size, open_executor, remove_stale_temporary_files, wait_at_barrier
from ._file_restorer import FileRestorer
from ._options import Task, build_options
from ._paths import is_input_collection, resolve_paths
from ._progress import track_progress
from ._results import FileResult, FileWarning, RestorationResult


def _iterate_warnings(results: Sequence[FileResult]) -> Iterator[Warning]:
    """Yield a warning for each failure, doubt and caveat in `results`, with the name of its file."""
    for result in results:
        if result.error is not None:
            yield FileWarning(f"{result.input_path} failed with {type(result.error).__name__}: {result.error}")
        for warning in result.warnings:
            yield type(warning)(f"{result.input_path}: {warning}")


def restore_file(
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    task: Task,
    *,
    callback: Callable[[FileResult], object] | None = None,
    **options: object,
) -> RestorationResult:
    """Restore a file, or every file in a directory, as the command `pnp-wne TASK INPUT -o OUTPUT` does.

    For example, `restore_file("blurred.png", "sharp.png", "deblur", kernel="kernel.png", report=True)`.

    Outputs keep the axes, type and metadata of their inputs. They are written atomically, and never replace an input.
    An existing output requires `overwrite=True`, unless a run on a directory wrote it and it is unedited.
    An interrupted stack resumes from its finished pages and tiles. For a directory, an output that was computed from
    identical input content and options is skipped, and a file that fails does not stop the others.

    Under `torchrun` every process must make the same call. They divide the files of a directory, or the pages and
    tiles of a single file. With `scheduler`, the workers of a Dask cluster divide them instead.

    Args:
        input_path: An image, stack or k-space file, a Zarr store, the directory of a DICOM series, or a directory of
            any of these. Other subdirectories are not searched.
        output_path: A file, whose suffix selects the format, or a directory. It is a directory if the input is one, if
            it exists as one, or if it is a string that ends in a slash.
        task: "denoise", "deblur", "inpaint", "upscale", "demosaic", "mri" or "ct".
        callback: Called with the result of each file as soon as that file is written, is skipped or fails.
        **options: The flags of the command, with underscores for hyphens; None selects the default. In
            `pnp_wne.restoration`, `RestoreOptions` lists those of all tasks, `ImageOptions` those of image tasks,
            and `DeblurOptions`, `InpaintOptions`, `UpscaleOptions`, `DemosaicOptions`, `MriOptions` and `CtOptions`
            those of one task.

    Returns:
        The status, paths, metrics, doubts and notes of each file.

    Raises:
        TypeError: An option is unknown, does not apply to `task`, is missing, or has the wrong type.
        ValueError: An option is invalid, there is no input, or an output would replace an input. For a single file,
            also if it cannot be read or solved, an output exists, or its format cannot hold the result.
        OSError: The output of a single file cannot be written. Any other error of a single file is raised too.

    Warns:
        ReconstructionWarning: Once for each doubt about each file.
        FileWarning: A file in a directory failed, or an output has a caveat, such as a loss of precision.
    """
    validated_options = build_options(task, options)
    input_path = Path(input_path)
    is_directory = is_input_collection(input_path, validated_options)
    files, ignored_paths = resolve_paths(input_path, os.fspath(output_path), validated_options)
    if is_directory:
        files = files[get_rank() :: get_world_size()]
    restorer = FileRestorer(validated_options, Path(output_path) if is_directory else None)
    for directory in {paths.output_path.parent for paths in files}:
        remove_stale_temporary_files(directory)

    results = []
    with open_executor(validated_options.scheduler) as executor:
        progress = validated_options.progress if is_directory else False
        for result in track_progress(restorer.restore_inputs(files, executor), progress, "files", total=len(files)):
            if result is None:
                continue
            results.append(result)
            if callback is not None:
                callback(result)
            if result.error is not None and not is_directory:
                raise result.error
    if is_directory:
        # `torchrun` kills all processes as soon as one exits with a failure.
        wait_at_barrier()
    # The warnings come last, so that a filter that turns them into errors cannot stop the remaining files.
    for warning in _iterate_warnings(results):
        warnings.warn(warning, stacklevel=2)
    return RestorationResult(files=tuple(results), ignored_paths=tuple(ignored_paths))
