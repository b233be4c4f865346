"""Record what each file in an output directory was computed from, so that a rerun skips only identical work.

A job digest is the SHA-256 hash of the task, its options and the content of its input files. It depends on no path,
timestamp, device or package version, and it must stay identical across releases. The exception is a Zarr store,
which is identified by the sizes and modification times of its files.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from ..runtime import remove_stale_temporary_files, write_atomically
from ._options import RestoreOptions
from ._paths import list_option_files

_FORMAT = "pnp_wne.ledger"
_VERSION = 1
_DIRECTORY_NAME = ".pnp-wne"
# These options decide where and whether the work is done, and not its result.
_EXCLUDED_OPTIONS = ("overwrite", "device", "scheduler", "progress")
# Release 0.3.0 hashed these even at their defaults. Every other option is hashed only if it is not at its default, so
# that a new option leaves existing digests valid. Do not extend this list.
_ALWAYS_INCLUDED_OPTIONS = ("seed", "strength", "method", "factor")
# Release 0.3.0 did not record auxiliary outputs, and its records lack this key.
_RECORDS_AUXILIARY_KEY = "records_auxiliary_outputs"
# Copying a directory may reorder the modification times of files that were written together.
_MODIFICATION_TIME_TOLERANCE_SECONDS = 2


def _hash_store(path: Path) -> str:
    """Hash the name, size and modification time of each file of a Zarr store, whose content may be terabytes."""
    digest = hashlib.sha256()
    for directory, subdirectory_names, file_names in path.walk(follow_symlinks=True):
        subdirectory_names.sort()
        for name in sorted(file_names):
            status = (directory / name).stat()
            digest.update(repr((str(directory.relative_to(path)), name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the content of `path`, or of the listing of a Zarr store, in hexadecimal."""
    if path.is_dir():
        return _hash_store(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def serialize_options(options: RestoreOptions) -> dict[str, object]:
    """Return the task and the options that determine its result, with each file replaced by its digest."""
    serialized: dict[str, object] = {"command": options.task}
    option_files = list_option_files(options)
    for field in fields(options):
        value = getattr(options, field.name)
        if field.name in option_files:
            serialized[field.name] = " ".join(map(_hash_file, option_files[field.name]))
        elif field.name in _ALWAYS_INCLUDED_OPTIONS or (field.name not in _EXCLUDED_OPTIONS and value != field.default):
            serialized[field.name] = value
    return serialized


def compute_job_digest(serialized_options: dict[str, object], input_paths: Iterable[Path]) -> str:
    """Hash the result of `serialize_options` together with the content of the files that make up one input."""
    description = json.dumps([serialized_options, *map(_hash_file, input_paths)], sort_keys=True, default=str)
    return hashlib.sha256(description.encode()).hexdigest()


class OutputManifest:
    """A map from the content digest of each output in a directory to the digest of the job that wrote it.

    Each output has its own JSON file in a hidden subdirectory, so that concurrent processes never write the same one.
    """

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory / _DIRECTORY_NAME
        remove_stale_temporary_files(self._directory)

    def get_job_digest(self, output_path: Path) -> str | None:
        """Return the digest of the job that wrote `output_path`, or None if it is missing, unrecorded or edited."""
        return next(iter(self._read_current_entry(output_path).values()), None)

    def is_legacy_auxiliary_output(self, path: Path, output_path: Path) -> bool:
        """Return whether `path` counts as written by release 0.3.0 along with the recorded output `output_path`.

        That release wrote auxiliary outputs first, so one that is newer than the main output was edited or added.
        """
        if not path.is_file() or (self._directory / path.name).exists() or self.get_job_digest(output_path) is None:
            return False
        if _RECORDS_AUXILIARY_KEY in json.loads((self._directory / output_path.name).read_bytes()):
            return False
        return path.stat().st_mtime <= output_path.stat().st_mtime + _MODIFICATION_TIME_TOLERANCE_SECONDS

    def record_output(self, output_path: Path, new_content_path: Path, job_digest: str) -> None:
        """Record that a job wrote the file `new_content_path`, before that file replaces `output_path`.

        The entry of the existing output is kept, because the process may be killed before the replacement.
        """
        jobs = self._read_current_entry(output_path) | {_hash_file(new_content_path): job_digest}
        record = {"format": _FORMAT, "version": _VERSION, "jobs": jobs, _RECORDS_AUXILIARY_KEY: True}
        write_atomically(self._directory / output_path.name, json.dumps(record).encode())

    def _read_current_entry(self, output_path: Path) -> dict[str, str]:
        """Return the entry for the present content of `output_path`, or an empty dictionary."""
        record_path = self._directory / output_path.name
        if not (output_path.exists() and record_path.is_file()):
            return {}
        content_digest = _hash_file(output_path)
        try:
            return {content_digest: json.loads(record_path.read_bytes())["jobs"][content_digest]}
        except (ValueError, KeyError):
            return {}
