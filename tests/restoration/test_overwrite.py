"""Existing files are replaced only with `overwrite`, or if the manifest records them."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from pnp_wne import restore_file
from pnp_wne.restoration import MriOptions
from pnp_wne.restoration._file_restorer import FileRestorer
from pnp_wne.restoration._manifest import serialize_options
from tests.cli.helpers import NOISY_GRAY, run_command

RELEASED_DIRECTORY = Path(__file__).parent / "released"


@pytest.fixture(autouse=True)
def _input_file(_empty_working_directory):
    Path("in").mkdir()
    Path("out").mkdir()
    np.save("in/a.npy", NOISY_GRAY[:16, :16])


@pytest.mark.parametrize("arguments", ["in/a.npy -o out/a.npy", "in/a.npy -o out/", "in -o out"])
@pytest.mark.parametrize("name", ["a.npy", "a.report.png", "a.spread.tif", "a.kernel.tif"])
def test_existing_output_is_rejected_before_anything_is_written(arguments, name, capsys):
    Path("out", name).write_text("unrelated")
    assert run_command(f"deblur {arguments} --report --samples 2 --save-kernel") == 1
    error = capsys.readouterr().err
    assert name in error
    assert "--overwrite" in error
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {name: "unrelated"}


def test_demo_rejects_existing_output():
    Path("a.png").write_text("unrelated")
    assert run_command("demo -o a.png") == 1
    assert Path("a.png").read_text() == "unrelated"


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_replaced_file_keeps_its_mode(mode):
    path = Path("a.npy")
    path.touch()
    path.chmod(mode)
    restore_file("in/a.npy", path, "denoise", overwrite=True)
    assert np.load(path).shape == (16, 16)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_file_that_appears_during_the_solve_is_preserved(monkeypatch):
    write_output = FileRestorer._write_output

    def create_file_and_write(*arguments):
        Path("a.npy").write_text("unrelated")
        return write_output(*arguments)

    monkeypatch.setattr(FileRestorer, "_write_output", create_file_and_write)
    assert run_command("denoise in/a.npy -o a.npy") == 1
    assert Path("a.npy").read_text() == "unrelated"


@pytest.mark.parametrize("is_released", [False, True])
def test_directory_rerun_replaces_auxiliary_output_unless_it_was_edited(is_released):
    if is_released:
        shutil.copytree(
            RELEASED_DIRECTORY / "outputs/samples", "out", copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    else:
        assert restore_file(RELEASED_DIRECTORY / "images", "out", "denoise", samples=2).written
    shutil.copytree("out", "edited")
    assert restore_file(RELEASED_DIRECTORY / "images", "out", "denoise", samples=2, seed=1).written

    path = Path("edited/a.spread.tif")
    path.write_text("edited")
    os.utime(path, (0, path.stat().st_mtime + 60))
    with pytest.warns(UserWarning, match="a.spread.tif was edited"):
        assert restore_file(RELEASED_DIRECTORY / "images", "edited", "denoise", samples=2, seed=1).failed
    assert path.read_text() == "edited"


@pytest.mark.parametrize("option_file", ["maps.cfl", "maps.hdr"])
@pytest.mark.parametrize("changed_file", ["maps.cfl", "maps.hdr"])
def test_digest_covers_both_files_of_a_bart_option(option_file, changed_file):
    Path("maps.cfl").write_bytes(bytes(48))
    Path("maps.hdr").write_text("2 3")
    serialized = serialize_options(MriOptions(maps=option_file))
    Path(changed_file).write_text("3 2")
    assert serialize_options(MriOptions(maps=option_file)) != serialized
