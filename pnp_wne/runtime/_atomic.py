"""Atomic file writes: a crash, a full disk or a concurrent writer never leaves a partial file at the target path."""

import hashlib
import os
import platform
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

_HOST_ID = hashlib.sha256(platform.node().encode()).hexdigest()[:12]
# Whether a process on another host is running cannot be checked, but no write takes this long.
_STALE_AGE_SECONDS = 7 * 24 * 3600


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the group and mode of `source`, if both are of one kind and the file system permits it."""
    if not source.exists() or source.is_dir() != destination.is_dir():
        return
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
    with suppress(OSError):
        destination.chmod(stat.S_IMODE(status.st_mode))


def _build_temporary_path(path: Path) -> Path:
    """Return an unused hidden name next to `path`, which identifies this process."""
    return path.with_name(f".pnp-wne.{_HOST_ID}.{os.getpid()}.{uuid.uuid4().hex}.partial")


def _remove_path(path: Path) -> None:
    """Delete a file, a link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path, before_replace: Callable[[Path], None] = lambda _: None) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the `with` block ends without an exception.

    Args:
        path: The target file. Missing parent directories are created. An existing file keeps its mode.
        before_replace: Called with the path of the temporary file once it is complete and synchronized to disk.

    Yields:
        The temporary file, open for binary reading and writing.

    Raises:
        OSError: The file cannot be written. An existing file at `path` is then unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _build_temporary_path(path)
    try:
        with temporary_path.open("x+b") as file:
            # This precedes the content, so that private data is never readable by others.
            _copy_permissions(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        before_replace(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path, before_replace: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Create a temporary directory that replaces `path` when the `with` block ends without an exception.

    Args:
        path: The target. Whatever is there is deleted with all its content, once the new directory has its name.
        before_replace: Called with the temporary directory once it is complete.

    Yields:
        The temporary directory, which is empty.

    Raises:
        OSError: The directory cannot be written. An existing one at `path` is then unchanged.
    """
    temporary_path = _build_temporary_path(path)
    previous_path = _build_temporary_path(path)
    try:
        temporary_path.mkdir(parents=True)
        _copy_permissions(path, temporary_path)
        yield temporary_path
        before_replace(temporary_path)
        # A rename cannot replace a directory that has content.
        with suppress(FileNotFoundError):
            path.rename(previous_path)
        try:
            temporary_path.rename(path)
        except BaseException:
            with suppress(FileNotFoundError):
                previous_path.rename(path)
            raise
        _remove_path(previous_path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        _remove_path(temporary_path)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write a complete file through `open_atomic`.

    Args:
        path: The target file.
        content: The bytes to write.

    Raises:
        OSError: The file cannot be written. An existing file at `path` is then unchanged.
    """
    with open_atomic(path) as file:
        file.write(content)


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files and directories whose process on this host has exited, or that are a week old.

    Args:
        directory: The directory to clean. Its subdirectories are not searched.
    """
    for temporary_path in directory.glob(".pnp-wne.*.*.*.partial"):
        host_id, process_id = temporary_path.name.split(".")[2:4]
        # A concurrent process may delete the file first, or the file may belong to another user.
        with suppress(OSError):
            has_writer_exited = host_id == _HOST_ID and not psutil.pid_exists(int(process_id))
            if has_writer_exited or time.time() - temporary_path.stat().st_mtime > _STALE_AGE_SECONDS:
                _remove_path(temporary_path)
