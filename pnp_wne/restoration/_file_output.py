"""The content that a task computes for one file, before it is written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..io import Stack
from ._results import PageMetrics


@dataclass(frozen=True, kw_only=True)
class FileOutput:
    """The images and descriptions that result from one input file.

    Attributes:
        stacks: The restored images.
        auxiliary_stacks: The content of the "spread" and "kernel" files, if they are requested.
        metrics: One entry for each page of `stacks`.
        notes: Phrases for `FileResult.notes`.
        reconstruction_warnings: The messages of reconstruction warnings that no `Doubt` describes.
        report: The content of the report's PNG file, if it is requested.
    """

    stacks: list[Stack]
    auxiliary_stacks: dict[str, list[Stack]]
    metrics: list[PageMetrics]
    notes: list[str]
    reconstruction_warnings: Sequence[str] = ()
    report: bytes | None = None


def describe_noise_level(metrics: Sequence[PageMetrics]) -> list[str]:
    """Return a note with the median noise level, or no note if nothing was solved."""
    if all(entry.iterations == 0 for entry in metrics):
        return []
    return [f"noise {np.median([entry.sigma for entry in metrics]):.3g}"]


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 coil" or "8 coils"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
