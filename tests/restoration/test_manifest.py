"""Running again on an output directory."""

from pathlib import Path

import numpy as np
import pytest

from pnp_wne.restoration._manifest import OutputManifest
from tests.cli.helpers import run_command
from tests.helpers import add_noise, generate_mask, load_photo

FIRST_COMMAND = "inpaint in --mask mask.npy -o out"
OUTPUT_PATH = Path("out/a.npy")


def write_input(seed):
    np.save("in/a.npy", add_noise(load_photo(24), 0.05, seed)[0, 0].numpy())


def write_mask(seed):
    np.save("mask.npy", generate_mask(24, 24, seed=seed).numpy())


@pytest.fixture(autouse=True)
def _finished_first_run(_empty_working_directory):
    Path("in").mkdir()
    write_input(seed=0)
    write_mask(seed=0)
    assert run_command(FIRST_COMMAND) == 0


def test_identical_job_is_skipped_after_inputs_are_renamed(capsys):
    modification_time = OUTPUT_PATH.stat().st_mtime_ns
    Path("in").rename("renamed")
    Path("mask.npy").rename("renamed.npy")
    assert run_command("inpaint renamed --mask renamed.npy -o out --device cpu") == 0
    assert OUTPUT_PATH.stat().st_mtime_ns == modification_time
    assert "Skipped 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "input_seed", "mask_seed"),
    [("denoise in -o out", 0, 0), (f"{FIRST_COMMAND} --sigma 0", 0, 0), (FIRST_COMMAND, 1, 0), (FIRST_COMMAND, 0, 1)],
    ids=["command", "option", "input", "mask"],
)
def test_changed_job_is_recomputed(line, input_seed, mask_seed):
    stale_content = OUTPUT_PATH.read_bytes()
    write_input(input_seed)
    write_mask(mask_seed)
    assert run_command(line) == 0
    assert run_command(line.replace("-o out", "-o fresh")) == 0
    assert stale_content != OUTPUT_PATH.read_bytes() == Path("fresh/a.npy").read_bytes()


def test_edited_output_fails_unless_overwrite_is_set(capsys):
    np.save(OUTPUT_PATH, np.ones((2, 2)))
    assert run_command(FIRST_COMMAND) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert np.load(OUTPUT_PATH).shape == (2, 2)
    assert run_command(f"{FIRST_COMMAND} --overwrite") == 0
    assert np.load(OUTPUT_PATH).shape == (24, 24)


def test_interrupt_between_manifest_and_output_keeps_old_output_recorded(monkeypatch):
    record_output = OutputManifest.record_output

    def record_and_interrupt(*arguments):
        record_output(*arguments)
        raise KeyboardInterrupt

    stale_content = OUTPUT_PATH.read_bytes()
    line = f"{FIRST_COMMAND} --sigma 0"
    with monkeypatch.context() as patch:
        patch.setattr(OutputManifest, "record_output", record_and_interrupt)
        assert run_command(line) == 130
    assert run_command(line) == 0
    assert OUTPUT_PATH.read_bytes() != stale_content
