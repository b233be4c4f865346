"""Deblurring files."""

import warnings

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data

from pnp_wne import ReconstructionWarning, restore_file
from pnp_wne.restoration import _deblur_task
from pnp_wne.restoration._srgb import SrgbCurve
from tests.cli.helpers import CLEAN_GRAY, NOISY_GRAY, load_color_photo, read_pixels, run_command
from tests.helpers import compute_psnr, generate_motion_kernel, load_photo

KERNEL = generate_motion_kernel(9)[0, 0].numpy()


def test_kernel_is_read_from_rgb_image():
    Image.fromarray((255 * KERNEL / KERNEL.max()).round().astype(np.uint8)).convert("RGB").save("kernel.png")
    Image.fromarray(ndimage.convolve(CLEAN_GRAY, KERNEL).round().astype(np.uint8)).save("blurred.png")
    assert run_command("deblur blurred.png --kernel kernel.png -o sharp.png") == 0
    assert compute_psnr(read_pixels("sharp.png"), CLEAN_GRAY) > compute_psnr(read_pixels("blurred.png"), CLEAN_GRAY) + 6


@pytest.mark.parametrize(
    ("option", "noise_note"),
    [
        ("", "photons with a gain of"),
        ("--photons 2 0 100", "photons with a gain of"),
        ("--sigma-map map.npy", "across the image"),
    ],
)
def test_poisson_data_is_deblurred_and_hot_pixel_is_excluded(option, noise_note, capsys):
    truth = load_photo(96)[0, 0].numpy() ** 3
    mean_counts = ndimage.convolve(200 * truth, KERNEL)
    measurement = (100 + 2 * np.random.default_rng(0).poisson(mean_counts)).astype(np.uint16)
    measurement[30, 30] = 65535
    tifffile.imwrite("cell.tif", measurement)
    np.save("kernel.npy", KERNEL)
    np.save("map.npy", 2 * np.sqrt(mean_counts))
    assert run_command(f"deblur cell.tif --kernel kernel.npy -o sharp.npy {option}") == 0
    output = capsys.readouterr().out
    assert "1 bad or clipped values excluded" in output
    assert noise_note in output
    assert compute_psnr((np.load("sharp.npy") - 100) / 400, truth) > compute_psnr(mean_counts / 200, truth) + 2


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
@pytest.mark.parametrize(("gamma", "wrong_light"), [(2.2, "stored"), (1, "linear")])
def test_light_in_which_image_was_blurred_is_detected(gamma, wrong_light):
    kernel = generate_motion_kernel(13)[0, 0].numpy()
    truth = load_color_photo(160)
    blurred = ndimage.convolve(truth**gamma, kernel[..., None]) ** (1 / gamma)
    Image.fromarray((255 * blurred).round().astype(np.uint8)).save("blurred.png")
    np.save("kernel.npy", kernel)
    (file,) = restore_file("blurred.png", "detected.png", "deblur", kernel="kernel.npy").files
    assert ("in linear light" in file.notes) == (gamma > 1)
    restore_file("blurred.png", "wrong.png", "deblur", kernel="kernel.npy", light=wrong_light)
    wrong_psnr = compute_psnr(read_pixels("wrong.png") / 255, truth)
    assert compute_psnr(read_pixels("detected.png") / 255, truth) > wrong_psnr + 3


def test_failed_kernel_estimate_leaves_image_unchanged_and_warns(monkeypatch):
    def fail_to_estimate(*_, **__):
        warnings.warn("no kernel fits", ReconstructionWarning, stacklevel=1)
        return np.ones((1, 1))

    monkeypatch.setattr(_deblur_task, "estimate_kernel", fail_to_estimate)
    Image.fromarray(NOISY_GRAY).save("a.png")
    with pytest.warns(ReconstructionWarning, match="no kernel fits"):
        (file,) = restore_file("a.png", "b.png", "deblur", save_kernel=True).files
    assert file.notes == ("unchanged",)
    assert not file.metrics[0].converged
    np.testing.assert_array_equal(read_pixels("b.png"), NOISY_GRAY)
    np.testing.assert_array_equal(tifffile.imread(file.auxiliary_paths["kernel"]), [[1]])


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
@pytest.mark.parametrize(
    ("scene", "is_linear"),
    [(data.page()[40:136, 160:256], False), (data.camera()[70:166, 180:276], True), (CLEAN_GRAY[8:56, 8:56], False)],
    ids=["page", "photograph in linear light", "48 pixels"],
)
@pytest.mark.filterwarnings("ignore::pnp_wne.restoration.FileWarning")
def test_light_of_a_noisy_grayscale_image_is_detected(scene, is_linear):
    curve = SrgbCurve(255)
    blurred = ndimage.convolve(curve.to_linear(scene) if is_linear else scene.astype(float), KERNEL)
    encoded = curve.to_encoded(blurred) if is_linear else blurred
    noisy = np.random.default_rng(0).normal(encoded, 2)
    Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)).save("blurred.png")
    np.save("kernel.npy", KERNEL)
    (file,) = restore_file("blurred.png", "sharp.png", "deblur", kernel="kernel.npy", sigma=2).files
    assert ("in linear light" in file.notes) == is_linear
    assert compute_psnr(read_pixels("sharp.png"), scene) > compute_psnr(noisy, scene) + 2
