"""The `pnp-wne` command. It only parses arguments and prints the results of `restore_file`, `train` and `run_demo`."""

from ._main import main
from ._parser import build_parser

__all__ = ["build_parser", "main"]
