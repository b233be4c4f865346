"""Measurement of the `pnp-wne` command in a child process. Linux only."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Linux reports the resident set size in KiB.
_KIB_PER_GIB = 2**20


class ResourceUsage(NamedTuple):
    """The cost of one process.

    Attributes:
        seconds: Wall time, including the start-up.
        peak_memory_gib: Maximum resident set size in GiB.
    """

    seconds: float
    peak_memory_gib: float


def run_command(arguments: list[str], working_directory: Path | None = None) -> ResourceUsage:
    """Run `pnp-wne`, discarding its standard output.

    Args:
        arguments: The command's arguments.
        working_directory: Defaults to the current directory.

    Returns:
        The process's wall time and peak memory.

    Raises:
        SystemExit: The command failed.
    """
    command = [sys.executable, "-m", "pnp_wne", *arguments]
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=working_directory, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        raise SystemExit(f"pnp-wne {' '.join(arguments)} failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return ResourceUsage(seconds=seconds, peak_memory_gib=usage.ru_maxrss / _KIB_PER_GIB)
