"""The printed output and exit status of the commands."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from deepinv import physics
from PIL import Image

from pnp_wne import solve
from pnp_wne.restoration._array_solver import ArraySolver
from tests.cli.helpers import CLEAN_GRAY, NOISY_GRAY, read_pixels, run_command
from tests.helpers import generate_mask


@pytest.fixture(autouse=True)
def _noisy_input(_empty_working_directory):
    Image.fromarray(NOISY_GRAY).save("noisy.png")


def test_demo_writes_comparison_and_prints_psnr(capsys):
    assert run_command("demo") == 0
    assert read_pixels("pnp-wne-demo.png").shape == (512, 1024, 3)
    assert float(capsys.readouterr().out.split("PSNR ")[2].split()[0]) > 27


def test_denoise_matches_solve_and_writes_report(capsys):
    assert run_command("denoise noisy.png -o out/clean.png --report") == 0
    expected = solve(physics.Denoising(), NOISY_GRAY)
    np.testing.assert_array_equal(read_pixels("out/clean.png"), expected.x.round().clip(0, 255))
    assert read_pixels("out/clean.report.png").std() > 10
    assert capsys.readouterr().out == f"noisy.png -> {Path('out/clean.png')}: noise {expected.sigma:.3g}\n"


@pytest.mark.parametrize("option", ["", "--samples 2"])
def test_doubts_of_each_page_are_printed_and_stored_in_hdf5(option, capsys):
    mask = generate_mask(64, 64).bool().numpy()
    np.save("mask.npy", mask)
    np.save("pages.npy", np.stack([CLEAN_GRAY * mask, CLEAN_GRAY * ~mask]))
    assert run_command(f"inpaint pages.npy --mask mask.npy -o a.h5 --report {option}") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "Page [1] of the file may be wrong: the mask looks inverted" in line
    with h5py.File("a.h5") as file:
        assert list(file["doubts"].asstr()) == ["", "INVERTED_MASK"]


@pytest.mark.parametrize(
    "line",
    [
        "denoise noisy.png -o noisy.png",
        "denoise noisy.png -o link.png",
        "denoise . -o .",
        "denoise absent.png -o a.png",
        "inpaint copy.png --mask noisy.png -o noisy.png",
        "denoise noisy.png -o a.png --sigma -1",
        "denoise noisy.png -o a.png --denoiser noisy.png",
        "denoise noisy.png -o a.png --device abacus",
        "denoise noisy.png -o a.png --samples 1",
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(line, capsys):
    Path("link.png").hardlink_to("noisy.png")
    Image.fromarray(NOISY_GRAY).save("copy.png")
    assert run_command(line) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    np.testing.assert_array_equal(read_pixels("noisy.png"), NOISY_GRAY)
    assert not Path("a.png").exists()


def test_unreadable_file_does_not_stop_directory_and_its_name_is_sanitized(capsys):
    Path("a\x1b[2J.png").write_text("not an image")
    assert run_command("denoise . -o out") == 1
    assert [path.name for path in Path("out").glob("[!.]*")] == ["noisy.png"]
    error_output = capsys.readouterr().err
    assert "\x1b" not in error_output
    assert "1 of 2 files failed" in error_output


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_out_of_memory_error_does_not_stop_directory(allocate, monkeypatch, capsys):
    solve_array = ArraySolver.solve_array

    def fail_on_large_image(solver, operator, y, *arguments, **options):
        if len(y) > 64:
            allocate(2**55)
        return solve_array(solver, operator, y, *arguments, **options)

    monkeypatch.setattr(ArraySolver, "solve_array", fail_on_large_image)
    Image.fromarray(np.tile(NOISY_GRAY, (2, 2))).save("large.png")
    assert run_command("denoise . -o out") == 1
    assert "large.png: there is not enough memory" in capsys.readouterr().err
    assert Path("out/noisy.png").exists()


def test_failed_page_is_named_and_ignored_entries_are_counted(capsys):
    Path("in/older").mkdir(parents=True)
    Image.fromarray(NOISY_GRAY).save("in/b.bmp")
    np.save("in/a.npy", np.stack([CLEAN_GRAY, np.nan * CLEAN_GRAY]))
    assert run_command("denoise in -o out") == 1
    output = capsys.readouterr()
    assert "1 .bmp, 1 directory" in output.out
    assert "a.npy: page 2" in output.err
    assert not list(Path("out").glob(".*parts"))


def test_trailing_slash_creates_output_directory():
    Image.fromarray(NOISY_GRAY).save("a.bmp")
    assert run_command("denoise a.bmp -o new/ --format png") == 0
    assert Path("new/a.png").exists()


def test_rank_variables_are_ignored_without_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run_command("denoise noisy.png -o a.png") == 0
    assert read_pixels("a.png").shape == NOISY_GRAY.shape


def test_hdf5_with_other_data_is_replaced_only_with_overwrite():
    assert run_command("denoise noisy.png -o result.h5") == 0
    for name in ("foreign.h5", "result.h5"):
        with h5py.File(name, "a") as file:
            file["notes"] = [1, 2]
        assert run_command(f"denoise noisy.png -o {name}") == 1
        with h5py.File(name) as file:
            assert list(file["notes"]) == [1, 2]
        assert run_command(f"denoise noisy.png -o {name} --overwrite") == 0
