"""What `restore_file` returns, and the warning that it emits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from .._doubts import Doubt, merge_doubts


class FileWarning(UserWarning):
    """A file in a directory failed, or a file was written with a caveat, such as a loss of precision."""


class FileStatus(StrEnum):
    """What happened to one input file.

    Attributes:
        WRITTEN: The output was computed and written.
        SKIPPED: An earlier run had written the output from identical inputs and options.
        FAILED: An error occurred, and the output was left as it was.
    """

    WRITTEN = "written"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class PageMetrics:
    """The metrics of one page or MRI slice, as in `Result`. An HDF5 output stores them in datasets of these names.

    The pages of a volume share its metrics, except that its first page has all its `bad_pixels`.

    Attributes:
        sigma: The RMS noise level, in the file's units, or in linear light if the page was deblurred there.
        iterations: The number of denoiser calls. None for posterior samples.
        converged: Whether the iteration converged and the result fits the data. None for posterior samples.
        misfit: The RMS of `A x - y`, in the units of `sigma`. None for posterior samples.
        bad_pixels: The number of values that were excluded as outliers, missing or saturated.
        doubts: The reasons why the page may be wrong.
    """

    sigma: float
    iterations: int | None = None
    converged: bool | None = None
    misfit: float | None = None
    bad_pixels: int = 0
    doubts: tuple[Doubt, ...] = ()

    def to_record(self) -> dict[str, float | int | bool | str]:
        """Return the fields that are not None, for JSON and HDF5. The names of the doubts are joined by spaces."""
        record = {name: value for name, value in vars(self).items() if value is not None}
        record["doubts"] = " ".join(doubt.name for doubt in self.doubts)
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Invert `to_record`."""
        doubts = tuple(Doubt[name] for name in record["doubts"].split())
        return cls(**{**record, "doubts": doubts})


@dataclass(frozen=True, kw_only=True)
class FileResult:
    """The outcome for one input file. `metrics` and `notes` are empty unless it was written in this run.

    Attributes:
        input_path: The file that was read.
        output_path: The file that holds the result.
        status: Whether the output was written, was already finished, or failed.
        auxiliary_paths: The additional outputs that were requested, under the keys "spread", "report" and "kernel".
        metrics: One entry for each page or slice, in the output's order.
        notes: How the file was interpreted and what was estimated, in short phrases for a person to read.
        warnings: A `ReconstructionWarning` for each doubt, and a `FileWarning` for each other caveat.
        error: The exception, if the file failed.
    """

    input_path: Path
    output_path: Path
    status: FileStatus
    auxiliary_paths: Mapping[str, Path] = field(default_factory=dict)
    metrics: tuple[PageMetrics, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[Warning, ...] = ()
    error: Exception | None = None

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """The doubts about any page."""
        return merge_doubts([page.doubts for page in self.metrics])


@dataclass(frozen=True, kw_only=True)
class RestorationResult:
    """The outcome of `restore_file`.

    Attributes:
        files: One result for each input file, sorted by name. Under `torchrun`, each file appears in one process only.
        ignored_paths: The subdirectories of an input directory, and its files in unsupported formats.
    """

    files: tuple[FileResult, ...]
    ignored_paths: tuple[Path, ...] = ()

    @property
    def written(self) -> tuple[FileResult, ...]:
        """The files whose outputs were written in this run."""
        return self._select_files(FileStatus.WRITTEN)

    @property
    def skipped(self) -> tuple[FileResult, ...]:
        """The files whose outputs were already finished."""
        return self._select_files(FileStatus.SKIPPED)

    @property
    def failed(self) -> tuple[FileResult, ...]:
        """The files that could not be restored."""
        return self._select_files(FileStatus.FAILED)

    def _select_files(self, status: FileStatus) -> tuple[FileResult, ...]:
        """Return the results that have `status`."""
        return tuple(file for file in self.files if file.status is status)
