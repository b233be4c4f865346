"""The entry point of the command."""

import os
from collections.abc import Sequence
from pathlib import Path

from ._parser import build_parser
from ._startup import accelerate_imports

# The shell's convention: 128 plus the number of SIGINT.
_INTERRUPTED_EXIT_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program name. By default they are those of the process.

    Returns:
        The exit status: 0 for success, with or without warnings; 1 if any input failed; 130 after an interrupt.

    Raises:
        SystemExit: With status 2 for a usage error, and with status 0 after `--help`.
    """
    arguments = vars(build_parser().parse_args(argv))
    # PyTorch reads this at its first allocation. Without it, page faults take a fifth of a large image's time.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        # This imports PyTorch, which help and usage errors should not wait for.
        with accelerate_imports():
            from ._commands import run_command

        return run_command(arguments.pop("command"), arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED_EXIT_STATUS
