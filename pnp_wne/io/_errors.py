"""Uniform errors for files that cannot be decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def wrap_decoding_errors(source: Path | str) -> Iterator[None]:
    """Convert any error but `MemoryError` and `ImportError` to a `ValueError` that names `source`.

    Each decoding library has its own exception classes, and few of their messages name the file.
    """
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"Cannot read {source}: {error}") from error
