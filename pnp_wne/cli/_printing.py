"""Format results and errors as lines for a terminal."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ..restoration import FileResult, FileStatus
from ..runtime import is_out_of_memory

# The errors that bad input or a lack of resources causes. Any other type indicates a bug.
EXPECTED_ERRORS = (ValueError, TypeError, OSError, FloatingPointError, MemoryError, RuntimeError, ImportError)


def _sanitize_line(text: str) -> str:
    """Join `text` into one line, and replace the control characters that file names may contain."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))


def print_line(text: str) -> None:
    """Print one line on standard output, without disturbing a progress bar."""
    tqdm.write(_sanitize_line(text))


def print_error(text: str) -> None:
    """Print one line on standard error, after the program name."""
    tqdm.write(_sanitize_line(f"pnp-wne: {text}"), file=sys.stderr)


def describe_error(error: Exception) -> str:
    """Return the message of `error`, or a remedy if it is a failed allocation."""
    if is_out_of_memory(error):
        return "there is not enough memory: split the image, request fewer --samples, or use another --device."
    if isinstance(error, EXPECTED_ERRORS):
        return str(error)
    return f"{type(error).__name__}: {error}"


def print_file_result(result: FileResult) -> None:
    """Print the summary or the error of one file, and its warnings."""
    if result.status is FileStatus.WRITTEN:
        print_line(f"{result.input_path} -> {result.output_path}: {', '.join(result.notes)}")
    if result.error is not None:
        message = describe_error(result.error)
        print_error(message if str(result.input_path) in message else f"{result.input_path}: {message}")
    for warning in result.warnings:
        print_error(f"warning: {result.input_path}: {warning}")


def print_ignored_paths(input_directory: Path, ignored_paths: Sequence[Path]) -> None:
    """Print how many entries of each kind were not read."""
    counts = Counter("directory" if path.is_dir() else path.suffix.lower() or "other" for path in ignored_paths)
    summary = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    print_line(f"Ignored in {input_directory}: {summary}.")
