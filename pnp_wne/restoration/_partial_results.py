"""Store the finished tiles, pages and volumes of one file until its output is written."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..runtime import open_atomic, write_atomically
from ._quantization import QuantizationStatistics
from ._results import PageMetrics

_FORMAT = "pnp_wne.part"
# The version is part of the directory name, so partial results of any other version are recomputed. Increase it when
# the tiling or the meaning of a record changes.
_VERSION = 3
_DIGEST_PREFIX_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class PartialRecord:
    """Everything about a partial result except its arrays.

    Attributes:
        metrics: The metrics of its solve.
        notes: Phrases for `FileResult.notes`.
        reconstruction_warnings: The messages of reconstruction warnings that no `Doubt` describes.
        quantization: The effect of storing it in the input's type.
    """

    metrics: PageMetrics
    notes: tuple[str, ...]
    reconstruction_warnings: tuple[str, ...]
    quantization: QuantizationStatistics


class PartialResultStore(Protocol):
    """A map from a key to a record and named arrays of shape (pages, H, W, ...)."""

    def __contains__(self, key: str) -> bool:
        """Return whether the result under `key` is complete."""

    def write_result(self, key: str, arrays: Mapping[str, NDArray[Any]], record: PartialRecord) -> None:
        """Store one result."""

    def read_record(self, key: str) -> PartialRecord:
        """Return the record under `key`."""

    def read_plane(self, key: str, array_name: str, index: int) -> NDArray[Any]:
        """Return one page of one array under `key`."""

    def read_region(self, key: str, array_name: str, window: tuple[slice, ...]) -> NDArray[Any]:
        """Return a part of one array under `key`."""

    def clear(self) -> None:
        """Delete all results."""


class MemoryStore:
    """A `PartialResultStore` for a file that is solved in one step."""

    def __init__(self) -> None:
        self._arrays: dict[str, Mapping[str, NDArray[Any]]] = {}
        self._records: dict[str, PartialRecord] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def write_result(self, key: str, arrays: Mapping[str, NDArray[Any]], record: PartialRecord) -> None:
        self._arrays[key] = arrays
        self._records[key] = record

    def read_record(self, key: str) -> PartialRecord:
        return self._records[key]

    def read_plane(self, key: str, array_name: str, index: int) -> NDArray[Any]:
        return np.asarray(self._arrays[key][array_name][index])

    def read_region(self, key: str, array_name: str, window: tuple[slice, ...]) -> NDArray[Any]:
        return self._arrays[key][array_name][window]

    def clear(self) -> None:
        self._arrays.clear()
        self._records.clear()


class DiskStore:
    """A `PartialResultStore` in a hidden directory next to the output.

    Its results take no memory, survive an interruption, and are visible to all processes.
    """

    def __init__(self, output_path: Path, job_digest: str) -> None:
        self._root = output_path.absolute().with_name(f".{output_path.name}.parts")
        self._directory = self._root / f"{_VERSION}-{job_digest[:_DIGEST_PREFIX_LENGTH]}"

    def __contains__(self, key: str) -> bool:
        return (self._directory / f"{key}.json").exists()

    def write_result(self, key: str, arrays: Mapping[str, NDArray[Any]], record: PartialRecord) -> None:
        for array_name, values in arrays.items():
            with open_atomic(self._directory / f"{key}.{array_name}.npy") as file:
                np.save(file, np.ascontiguousarray(values))
        content = {"format": _FORMAT, "version": _VERSION, **vars(record), "metrics": record.metrics.to_record()}
        # The record is written last, because its presence marks the result as complete.
        write_atomically(self._directory / f"{key}.json", json.dumps(content).encode())

    def read_record(self, key: str) -> PartialRecord:
        content = json.loads((self._directory / f"{key}.json").read_bytes())
        return PartialRecord(
            metrics=PageMetrics.from_record(content["metrics"]),
            notes=tuple(content["notes"]),
            reconstruction_warnings=tuple(content["reconstruction_warnings"]),
            quantization=QuantizationStatistics._make(content["quantization"]),
        )

    def read_plane(self, key: str, array_name: str, index: int) -> NDArray[Any]:
        return np.asarray(self.read_region(key, array_name, (slice(index, index + 1),))[0])

    def read_region(self, key: str, array_name: str, window: tuple[slice, ...]) -> NDArray[Any]:
        return np.array(np.load(self._directory / f"{key}.{array_name}.npy", mmap_mode="r")[window])

    def clear(self) -> None:
        # This also deletes what other jobs and versions left for the same output.
        shutil.rmtree(self._root, ignore_errors=True)
