"""The grammar of the command line."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from pnp_wne import restoration
from pnp_wne.cli import build_parser
from tests.cli.helpers import run_command


def get_subparsers():
    (commands,) = (action for action in build_parser()._actions if action.dest == "command")
    return commands.choices


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pnp_wne", "deblur", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "--kernel" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"torch", "numpy"}


@pytest.mark.parametrize(
    "option_class",
    [
        restoration.ImageOptions,
        restoration.DeblurOptions,
        restoration.InpaintOptions,
        restoration.UpscaleOptions,
        restoration.MriOptions,
    ],
)
def test_flags_match_options_of_restore_file(option_class):
    flag_names = {action.dest for action in get_subparsers()[option_class.task]._actions}
    option_names = {field.name for field in fields(option_class)}
    assert flag_names - {"help", "input", "output"} == option_names - {"progress"}


def test_every_argument_has_help_text():
    for parser in get_subparsers().values():
        assert all(action.help for action in parser._actions)
        assert parser.description in " ".join(parser.format_help().split())


@pytest.mark.parametrize(
    "line",
    [
        "denoise a.png",
        "denoise a.png -o b.png --factor 2",
        "denoise a.png -o b.png --sigma 1 --photons 1 0 0",
        "deblur a.png -o b.png --kernel k.png --psf confocal",
        "inpaint a.png -o b.png",
        "upscale a.png -o b.png --factor 5",
        "train -o a.safetensors",
    ],
)
def test_usage_error_exits_with_status_2(line):
    with pytest.raises(SystemExit) as exit_info:
        run_command(line)
    assert exit_info.value.code == 2
