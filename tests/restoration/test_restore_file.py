"""The results, errors and warnings of `restore_file`."""

import warnings
import weakref
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from deepinv import physics
from PIL import Image

from pnp_wne import Doubt, FileStatus, FileWarning, PageMetrics, ReconstructionWarning, restore_file, solve
from pnp_wne.restoration._array_solver import ArraySolver
from tests.cli.helpers import CLEAN_GRAY, NOISY_GRAY
from tests.helpers import compute_psnr, generate_mask

MASK = generate_mask(64, 64).bool().numpy()


@pytest.fixture(autouse=True)
def _inputs(_empty_working_directory):
    Path("in").mkdir()
    Image.fromarray(NOISY_GRAY).save("in/noisy.png")
    Image.fromarray(MASK).save("mask.png")


def test_result_matches_solve_and_nothing_is_printed(capsys):
    (file,) = restore_file("in/noisy.png", "clean.npy", "denoise", device=torch.device("cpu")).files
    assert capsys.readouterr() == ("", "")
    expected = solve(physics.Denoising(), NOISY_GRAY, device="cpu")
    np.testing.assert_array_equal(np.load(file.output_path), expected.x)
    assert file.input_path == Path("in/noisy.png")
    assert file.status is FileStatus.WRITTEN
    assert file.metrics == (
        PageMetrics(sigma=expected.sigma, iterations=expected.iterations, converged=True, misfit=expected.misfit),
    )
    assert file.notes == (f"noise {expected.sigma:.3g}",)
    assert file.doubts == file.warnings == ()
    assert file.error is None


def test_progress_option_shows_bars_on_standard_error(capsys):
    restore_file("in", "out", "denoise", progress=True)
    output = capsys.readouterr()
    assert output.out == ""
    assert "files" in output.err


def test_hdf5_output_has_version_and_metrics_and_can_be_an_input():
    restore_file("in/noisy.png", "a.h5", "denoise", sigma=15, denoiser="grey")
    with h5py.File("a.h5") as file:
        assert dict(file.attrs) == {"format": "pnp_wne.result", "version": 1}
        assert set(file) == {"x", "sigma", "iterations", "converged", "misfit", "bad_pixels", "doubts"}
        assert file["sigma"][0] == pytest.approx(15)
        assert file["converged"][0]
    assert restore_file("a.h5", "again.npy", "denoise").written


def test_samples_write_mean_and_standard_deviation():
    tifffile.imwrite("holes.tif", (200 * CLEAN_GRAY * MASK).astype(np.uint16))
    (file,) = restore_file("holes.tif", "mean.tif", "inpaint", mask="mask.png", samples=3, sigma=0).files
    assert file.auxiliary_paths == {"spread": Path("mean.spread.tif")}
    assert file.metrics[0].iterations is None
    mean = tifffile.imread("mean.tif")
    std = tifffile.imread("mean.spread.tif")
    assert mean.dtype == np.uint16
    assert compute_psnr(mean / 51000, CLEAN_GRAY / 255) > 24
    assert std[MASK].max() < 1 < std[~MASK].mean()


def test_doubt_is_returned_and_warned_at_the_caller():
    np.save("a.npy", CLEAN_GRAY * ~MASK)
    with pytest.warns(ReconstructionWarning, match=r"a\.npy.*inverted") as caught_warnings:
        (file,) = restore_file("a.npy", "b.npy", "inpaint", mask="mask.png").files
    assert [warning.filename for warning in caught_warnings] == [__file__]
    assert file.doubts == (Doubt.INVERTED_MASK,)


def test_warning_filter_that_raises_does_not_stop_directory():
    np.save("in/a.npy", CLEAN_GRAY * ~MASK)
    with warnings.catch_warnings(action="error", category=ReconstructionWarning), pytest.raises(ReconstructionWarning):
        restore_file("in", "out", "inpaint", mask="mask.png")
    assert Path("out/noisy.png").exists()


def test_failure_of_single_file_is_raised():
    Path("bad.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"Cannot read bad\.png"):
        restore_file("bad.png", "a.png", "denoise")


def test_failure_in_directory_is_returned_and_warned():
    Path("in/bad.png").write_text("not an image")
    Path("in/notes.txt").touch()
    streamed_files = []
    with pytest.warns(FileWarning, match=r"bad\.png failed with ValueError"):
        result = restore_file("in", "out", "denoise", callback=streamed_files.append)
    assert [file.status for file in result.files] == ["failed", "written"]
    assert isinstance(result.failed[0].error, ValueError)
    assert result.ignored_paths == (Path("in/notes.txt"),)
    assert tuple(streamed_files) == result.files


def test_unexpected_error_in_directory_is_returned_without_retaining_arrays(monkeypatch):
    references = []

    def raise_key_error(*_, **__):
        workspace = np.zeros(1000)
        references.append(weakref.ref(workspace))
        raise KeyError("unexpected")

    monkeypatch.setattr(ArraySolver, "solve_array", raise_key_error)
    with pytest.warns(FileWarning, match="KeyError"):
        result = restore_file("in", "out", "denoise")
    assert isinstance(result.failed[0].error, KeyError)
    assert references[0]() is None


@pytest.mark.parametrize(
    ("task", "options", "error_type", "message"),
    [
        ("sharpen", {}, ValueError, "task is 'sharpen'"),
        ("denoise", {"sigmaa": 1}, TypeError, "did you mean sigma"),
        ("denoise", {"xyz": 1}, TypeError, "Unknown option xyz.*accepts denoiser"),
        ("denoise", {"factor": 2}, TypeError, "factor applies to 'upscale'"),
        ("mri", {"planes": True}, TypeError, "planes applies to 'denoise'"),
        ("inpaint", {}, TypeError, "requires the option mask"),
        ("inpaint", {"mask": MASK}, TypeError, r"mask is an array of shape \(64, 64\); expected a path"),
        ("denoise", {"sigma": "5"}, TypeError, "sigma is '5'; expected a number"),
        ("denoise", {"samples": True}, TypeError, "samples is True; expected an integer"),
        ("denoise", {"report": "no"}, TypeError, "expected True or False"),
        ("denoise", {"photons": (1, 2)}, ValueError, "expected 3 values"),
        ("denoise", {"method": "fista"}, ValueError, "expected one of 'auto'"),
        ("denoise", {"sigma": 0, "photons": (1, 0, 0)}, ValueError, "sigma and photons are mutually exclusive"),
        ("denoise", {"samples": 4, "strength": 2}, ValueError, "cannot be combined with strength"),
        ("upscale", {"factor": 5}, ValueError, "factor is 5"),
        ("deblur", {"kernel": []}, ValueError, "kernel is empty"),
        ("deblur", {"kernel": "mask.png", "psf": "confocal"}, ValueError, "kernel and psf"),
        ("deblur", {"kernel": "mask.png", "save_kernel": True}, ValueError, "estimated or refined"),
        ("deblur", {"psf": "confocal"}, ValueError, "numerical aperture"),
        ("deblur", {"refine_kernel": True}, ValueError, "one 2-D kernel"),
        ("deblur", {"photons": (1, 0, 0), "light": "linear"}, ValueError, "already linear"),
    ],
)
def test_invalid_option_is_rejected_before_any_file_is_processed(task, options, error_type, message):
    with pytest.raises(error_type, match=message):
        restore_file("in", "out", task, **options)
    assert not Path("out").exists()
