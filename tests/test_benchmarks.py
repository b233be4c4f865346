"""Runs each benchmark script on tiny seeded inputs.

The expected values were recorded by running the scripts of release 0.3.0 on the same inputs, on a CPU in float32.
"""

import importlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
import torch
from deepinv.models import FFDNet
from PIL import Image
from scipy import ndimage

import pnp_wne
from pnp_wne import simulation, training
from tests.helpers import add_noise, generate_motion_kernel, load_photo, simulate_kspace

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
# In dB. Allows for the rounding of bfloat16 and of GPU kernels.
PSNR_TOLERANCE = 0.2
# In dB. Stochastic methods and training amplify rounding errors, and a GPU may draw other random numbers.
STOCHASTIC_PSNR_TOLERANCE = 1.0

COMMANDS = {
    "blind": "blind captures",
    "captured_blur": "captured_blur captures",
    "correlated_noise": "correlated_noise small --first 1 --only denoising.*row",
    "deblurring": "deblurring small --gaussian 1 --noise 0.02 --ffdnet .",
    "denoising": "denoising small --levels 25 --ffdnet .",
    "inpainting": "inpainting small --kept 0.5 --ffdnet .",
    "mri": "mri . --only ^(8.coils,.1.line.in.2|1.coil|a.broken|67%|40.radial)",
    "other_operators": "other_operators small --only stacked",
    "own_data": "own_data small --train large",
    "own_operators": "own_operators small --only mosaic",
    "paper-controls": "paper small controls --train small --only wne",
    "paper-table11": "paper small table11 --train small --only wne",
    "photon_noise": "photon_noise large --peaks 20",
    "pronina": "pronina pronina.npz --peaks 5",
    "real_noise": "real_noise exposures",
    "robustness": "robustness small --cases 4 --max-size 96",
    "speed": "speed small/a.png --sizes 48 --batches 2 --only auto|Reconstructor",
    "spots": "spots . --first 1 --only 100",
    "super_resolution": "super_resolution large --factors 3",
    "tomography": "tomography small --noise 0.01 --only default|FBP",
    "uncertainty": "uncertainty small -n 2 --only %|photons|real --specimens large/a.png "
    "--kspace espirit_brain_8ch_full.cfl",
    "volumes": "volumes . --only bars.*confocal.*30|pollen.*denoising",
}


class Expected(NamedTuple):
    """One cell of a results table. `baseline` names a method of the same case that has a lower value."""

    case: str
    method: str
    value: float
    baseline: str | None = None
    column: str = "PSNR"
    tolerance: float = PSNR_TOLERANCE


SPEED_PSNRS = {
    "denoising": 42.22,
    "periodic blur": 30.02,
    "blur": 22.27,
    "inpainting": 23.32,
    "upscaling": 28.01,
    "MRI, 8 coils": 39.33,
}
EXPECTED_CELLS = {
    "blind": [
        Expected("captures", "input", 21.46),
        Expected("captures", "true kernel", 33.82, "input"),
        # Release 0.3.0 scores 29.51 on this image. It resampled the kernel about its support, not its centroid.
        Expected("captures", "default", 28.79, "input", tolerance=STOCHASTIC_PSNR_TOLERANCE),
    ],
    "captured_blur": [Expected("captures", "default", 33.82)],
    "correlated_noise": [Expected("denoising, row offsets", "estimated", 31.74, "input")],
    "deblurring": [
        Expected("Gaussian 1, noise 0.02", "hqs", 28.84),
        Expected("Gaussian 1, noise 0.02", "hqs, sigma estimated", 28.86),
        Expected("Gaussian 1, noise 0.02", "hqs, tol 1e-4", 28.92),
        Expected("Gaussian 1, noise 0.02", "admm", 28.84),
    ],
    "denoising": [Expected("sigma 25", "sigma given", 27.54), Expected("sigma 25", "sigma estimated", 27.55)],
    "inpainting": [
        Expected("50% kept, noise 0", "admm", 31.01, "biharmonic"),
        Expected("50% kept, noise 0", "admm, sigma estimated", 31.01, "biharmonic"),
        Expected("50% kept, noise 0", "hqs", 30.60, "biharmonic"),
        Expected("50% kept, noise 0", "ks", 28.90, tolerance=STOCHASTIC_PSNR_TOLERANCE),
        Expected("50% kept, noise 0", "biharmonic", 28.52),
    ],
    "mri": [
        Expected("8 coils, 1 line in 2", "default", 39.47),
        Expected("1 coil, 1 line in 4", "default", 33.78),
        Expected("a broken coil array", "default", 34.34),
        Expected("67% field of view, 1 line in 2", "default", 40.56),
        Expected("40 radial spokes", "default", 37.32),
    ],
    "other_operators": [
        Expected("blur stacked with 10% kept", "default", 39.24, "pseudo-inverse"),
        Expected("blur stacked with 10% kept", "sigma given", 39.24, "pseudo-inverse"),
    ],
    # A few training steps give no useful prior, so these two benchmarks have no baseline.
    "own_data": [
        Expected("sigma 50", "default", 14.60, tolerance=STOCHASTIC_PSNR_TOLERANCE),
        Expected("10% kept", "default", 7.82, tolerance=STOCHASTIC_PSNR_TOLERANCE),
    ],
    "paper-controls": [
        Expected("gaussian, trained at 10", "fdncnn, wne", 10.48, column="sigma 10"),
        Expected("gaussian, trained at 10", "fdncnn, wne", 9.97, column="sigma 100"),
    ],
    "own_operators": [Expected("mosaic", method, 40.61) for method in ("built in", "subclass", "plain")],
    "paper-table11": [
        Expected("residual-stopped denoising", "wne", 32.87, column="one pass"),
        Expected("residual-stopped denoising", "wne", 30.56),
    ],
    "photon_noise": [
        Expected("peak 20", "default", 21.46, "Richardson-Lucy"),
        Expected("peak 20", "noise told", 21.46, "Richardson-Lucy"),
        Expected("peak 20", "Richardson-Lucy", 20.43),
    ],
    "pronina": [Expected("peak 5", "default", 19.90)],
    "real_noise": [Expected("a", "default", 31.49), Expected("a", "default", 5.40, column="gain")],
    # These values are newer than that release, which had no `CorrelatedNoise`. Two of the four cases have banding.
    "robustness": [
        Expected("all", "default", 13.75, column="gain", tolerance=0.5),
        Expected("all", "default", 0.25, column="below true model", tolerance=0),
        Expected("all", "true model", 14.24, "default", column="gain", tolerance=0.5),
        Expected("all", "true model", 1, column="better", tolerance=0),
    ],
    "speed": [
        Expected(f"{task}, 2 x 48 px", method, psnr)
        for task, psnr in SPEED_PSNRS.items()
        for method in ("auto", "Reconstructor")
    ],
    "spots": [
        Expected("peak 100", "default", 44.71, "Richardson-Lucy"),
        Expected("peak 100", "Richardson-Lucy", 42.27),
        Expected("faint spots", "default", 0.033, column="flux error", tolerance=0.015),
    ],
    "super_resolution": [Expected("x3", "default", 27.12, "bicubic"), Expected("x3", "bicubic", 24.03)],
    "tomography": [Expected("noise 0.01", "default", 29.03, "FBP"), Expected("noise 0.01", "FBP", 24.83)],
    "uncertainty": [
        Expected(case, "sample", psnr, column="PSNR of the mean", tolerance=STOCHASTIC_PSNR_TOLERANCE)
        for case, psnr in (("inpainting, 20% kept", 21.40), ("deblurring, 50 photons", 21.50), ("MRI, real", 30.96))
    ],
    "volumes": [
        Expected("bars25_actual, confocal, peak 30", "default", 28.79),
        Expected("bars25_actual, confocal, peak 30", "Richardson-Lucy", 28.08),
        Expected("pollen, denoising at peak 15", "default", 42.46, "plane by plane"),
        Expected("pollen, denoising at peak 15", "plane by plane", 37.58),
    ],
}
# The measurements of these benchmarks are images, which can be scored as they are, and have no row in the table.
IMAGE_DOMAIN_BENCHMARKS = {"captured_blur", "deblurring", "denoising", "pronina", "volumes"}


def write_png(path, image):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8)).save(path)


def write_image_inputs(directory):
    small_image = load_photo(48)[0, 0]
    write_png(directory / "small/a.png", small_image.numpy())
    write_png(directory / "exposures/a_mean.png", small_image.numpy())
    write_png(directory / "exposures/a_real.png", add_noise(small_image, 0.05).numpy())
    psf = simulation.build_gaussian_kernel(1.0)
    np.savez(directory / "pronina.npz", x=small_image[None].numpy(), psf_poisson_1=psf)

    large_image = load_photo(96)[0, 0].numpy()
    write_png(directory / "large/a.png", large_image)
    kernel = generate_motion_kernel(11, seed=2)[0, 0].numpy()
    blurred = add_noise(torch.tensor(ndimage.correlate(large_image, kernel)), 0.004).numpy()
    (directory / "captures").mkdir()
    scipy.io.savemat(directory / "captures/a.mat", {"x": large_image, "y": blurred, "f": kernel})

    # The weights are random, so the rows of FFDNet show only that its code runs.
    torch.manual_seed(0)
    torch.save(FFDNet(15, 64, 1, pretrained=None).state_dict(), directory / "ffdnet_gray.pt")


def write_mri_inputs(directory):
    image = load_photo(48)[0, 0].numpy()
    # BART's format is complex64 in column-major order, with the coils on the fourth axis.
    kspace = simulate_kspace(image, 8, acceleration=1, sigma=0.01).transpose(1, 2, 0)
    (directory / "espirit_brain_8ch_full.hdr").write_text("# Dimensions\n1 48 48 8\n")
    (directory / "espirit_brain_8ch_full.cfl").write_bytes(kspace.astype("<c8").tobytes(order="F"))
    scipy.io.savemat(
        directory / "larson_sag_t1_1ch.mat", {"data": simulate_kspace(image, 1, acceleration=1, sigma=0.01)[0]}
    )
    np.savez(directory / "coil_covariances.npz", broken=np.diag(np.arange(1.0, 9)))
    spiral = (simulation.build_trajectory((48, 48), 0.5, 2) @ [1, 1j] / 384).T
    np.savez(directory / "spiral_8ch.npz", k=spiral, w=abs(spiral), data=np.ones((*spiral.shape, 8), complex))


def write_volume_inputs(directory):
    specimen = simulation.generate_specimen((14, 44, 44), 1, np.random.default_rng(6))
    tifffile.imwrite(directory / "pollen.tif", specimen)
    tifffile.imwrite(directory / "bars25_kernel.tif", specimen)
    impulses = np.random.default_rng(0).random((18, 56, 56)) < 0.004
    tifffile.imwrite(directory / "bars25_actual.tif", ndimage.gaussian_filter(impulses.astype(float), (1, 1.5, 1.5)))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark_inputs")
    write_image_inputs(directory)
    write_mri_inputs(directory)
    write_volume_inputs(directory)
    return directory


@pytest.fixture
def harness(input_directory, monkeypatch):
    """Import the harness, and make the scripts' results independent of the machine's speed and optional software."""
    monkeypatch.chdir(input_directory)
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    module = importlib.import_module("harness")
    monkeypatch.setattr(module, "_MAX_REPEATED_SECONDS", 0)

    fit = training.fit
    train = pnp_wne.train
    monkeypatch.setattr(training, "fit", lambda *args, minutes, **kwargs: fit(*args, steps=12, **kwargs))
    monkeypatch.setattr(pnp_wne, "train", lambda *args, minutes, **kwargs: train(*args, steps=3, **kwargs))

    monkeypatch.setitem(sys.modules, "sigpy", None)
    monkeypatch.setitem(sys.modules, "pygrappa", None)
    monkeypatch.setattr(importlib.import_module("mri_peers"), "shutil", SimpleNamespace(which=lambda _: None))
    return module


@pytest.fixture
def run_script(harness, tmp_path, monkeypatch):
    """Provide a function that runs a command line, and returns the columns of each (case, method) in its HDF5 file."""

    def run_command(command):
        script, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--output", str(tmp_path)])
        runpy.run_path(str(BENCHMARK_DIRECTORY / f"{script}.py"), run_name="__main__")
        (path,) = tmp_path.glob("*.h5")
        with h5py.File(path) as file:
            return {
                (row.attrs["case"], row.attrs["method"]): {column: values[()] for column, values in row.items()}
                for row in file.values()
            }

    return run_command


@pytest.fixture
def stub_solve(harness, monkeypatch):
    """Provide a function that replaces `solve` by the identity, and returns a list of each call's options."""

    def install_stub():
        calls = []

        def return_measurement(operator, y, denoiser, **options):
            calls.append(options)
            return SimpleNamespace(x=y, iterations=0)

        monkeypatch.setattr(harness, "solve", return_measurement)
        return calls

    return install_stub


@pytest.mark.parametrize("name", COMMANDS)
def test_script_reproduces_expected_metrics_and_exceeds_baselines(name, run_script, stub_solve, capsys):
    rows = run_script(COMMANDS[name])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(rows) > 2
    assert all(np.isfinite(values).all() for row in rows.values() for values in row.values())
    for cell in EXPECTED_CELLS[name]:
        value = rows[cell.case, cell.method][cell.column].mean()
        assert value == pytest.approx(cell.value, abs=cell.tolerance), cell
        if cell.baseline is not None:
            assert value > rows[cell.case, cell.baseline][cell.column].mean(), cell

    if name in IMAGE_DOMAIN_BENCHMARKS:
        stub_solve()
        input_rows = run_script(COMMANDS[name])
        for cell in EXPECTED_CELLS[name]:
            if cell.method != "Richardson-Lucy":
                key = (cell.case, cell.method)
                assert rows[key]["PSNR"].mean() > input_rows[key]["PSNR"].mean() + 1, cell


def test_results_file_has_version_1_layout(run_script, stub_solve, tmp_path):
    stub_solve()
    run_script("denoising small --levels 25")
    with h5py.File(tmp_path / "denoising.h5") as file:
        assert set(file.attrs) == {"format", "version", "torch", "device", "threads"}
        assert file.attrs["format"] == "pnp_wne.benchmark"
        assert file.attrs["version"] == 1
        assert list(file) == ["000", "001"]
        assert dict(file["001"].attrs) == {"case": "sigma 25", "method": "sigma estimated"}
        dtype_kinds = {column: values.dtype.kind for column, values in file["001"].items()}
        assert dtype_kinds == {"PSNR": "f", "SSIM": "f", "calls": "i", "seconds": "f", "warned": "b"}


def test_harness_repeats_fast_methods_on_first_image_only(harness, monkeypatch):
    monkeypatch.setattr(harness, "_MAX_REPEATED_SECONDS", np.inf)
    benchmark = harness.Benchmark("test", harness.create_parser(None).parse_args(["."]), repeat_count=3)
    image = load_photo(16)
    runner = Mock(return_value=(0.9 * image, 1))
    benchmark.compare_methods("case", image, {"method": runner})
    assert runner.call_count == 4
    benchmark.compare_methods("case", image, {"method": runner})
    assert runner.call_count == 5


def test_speed_times_dpir_with_drunet(run_script):
    rows = run_script("speed small/a.png --sizes 32 --batches 1 --only periodic.*(hqs|DRUNet)")
    assert [method for _, method in rows] == ["hqs", "DPIR, DRUNet"]
    assert rows["periodic blur, 1 x 32 px", "DPIR, DRUNet"]["calls"] == 8


def test_mri_skips_and_reports_unavailable_peers(run_script, capsys):
    rows = run_script("mri . --only ^1.coil|BART|SigPy|CG-SENSE|GRAPPA")
    assert list(rows) == [("1 coil, 1 line in 4", "default")]
    messages = capsys.readouterr().err
    assert "Skipping BART: the program bart is not on PATH" in messages
    assert "Skipping SigPy: sigpy is not installed" in messages
    assert "Skipping CG-SENSE: sigpy is not installed" in messages
    assert "Skipping GRAPPA: pygrappa is not installed" in messages


def test_mri_nufft_equals_fft_on_cartesian_grid(harness):
    transforms = importlib.import_module("mri_transforms")
    rng = np.random.default_rng(0)
    images = rng.standard_normal((2, 6, 9)) + 1j * rng.standard_normal((2, 6, 9))
    grid = np.stack(np.indices((6, 9)), axis=2) - [3.0, 4.0]
    kspace = transforms.compute_fft(images)
    np.testing.assert_allclose(transforms.compute_nufft(images, grid), kspace, atol=1e-5)
    np.testing.assert_allclose(transforms.compute_adjoint_nufft(kspace, grid, (6, 9)), images, atol=1e-5)


def test_large_files_subtracts_startup_time(run_script, monkeypatch):
    command_line = importlib.import_module("command_line")

    def simulate_command(arguments, directory):
        if "tiny.npy" in arguments:
            return command_line.ResourceUsage(seconds=3.0, peak_memory_gib=0.5)
        assert tifffile.imread(directory / arguments[1]).shape == (200, 128, 128)
        return command_line.ResourceUsage(seconds=5.0, peak_memory_gib=0.9)

    monkeypatch.setattr(command_line, "run_command", simulate_command)
    row = run_script("large_files small/a.png --only ^200.frames")["200 frames of 128 px", "default"]
    assert row["seconds"] == 2
    assert row["microseconds a pixel"] == pytest.approx(2e6 / (200 * 128**2))
    assert row["peak GiB"] == 0.9
