import io

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage, signal
from skimage import color, data

from pnp_wne import ReconstructionWarning, estimate_kernel, operators, simulation, solve
from pnp_wne.blind import _patches
from pnp_wne.cli import main
from tests.helpers import compute_psnr

SIGMA = 0.004
SCENE = color.rgb2gray(data.astronaut())[20:240, 110:330]
KERNEL = simulation.generate_motion_kernel(17, np.random.default_rng(2))
TRUTH = SCENE[8:-8, 8:-8]
SHARP_8_BIT = data.camera()[::2, ::2]

_rng = np.random.default_rng(0)
BLURRED = signal.fftconvolve(SCENE, KERNEL, "valid") + _rng.normal(0, SIGMA, TRUTH.shape)
# Most of this image is constant along one axis or both, so only some patches constrain the kernel.
_padded_blurred = signal.fftconvolve(np.pad(SCENE, ((60, 60), (400, 60)), "edge"), KERNEL, "valid")
LARGE_BLURRED = _padded_blurred + _rng.normal(0, SIGMA, _padded_blurred.shape)


def compute_kernel_similarity(kernel):
    """Compute the normalized cross-correlation with the true kernel, at the best integer shift."""
    return signal.correlate(kernel, KERNEL).max() / np.linalg.norm(kernel) / np.linalg.norm(KERNEL)


def compute_centroid_offset(kernel):
    """Compute the centroid's (row, column) position relative to the kernel's origin, its central pixel."""
    return np.array(ndimage.center_of_mass(kernel)) - np.array(kernel.shape) // 2


def compute_aligned_psnr(x, truth=TRUTH):
    """Compute the PSNR at the best shift in half pixels, since the data does not determine a kernel's position."""
    interior = (slice(15, -15), slice(15, -15))
    psnrs = []
    for half_pixel_shift in np.ndindex(2, 2):
        interpolated = ndimage.shift(x, np.divide(half_pixel_shift, 2), order=1, mode="nearest")
        for row_shift, column_shift in np.ndindex(13, 13):
            shifted = np.roll(interpolated, (row_shift - 6, column_shift - 6), (0, 1))
            psnrs.append(compute_psnr(shifted[interior], truth[interior]))
    return max(psnrs)


@pytest.fixture(scope="module")
def estimated_kernel():
    return estimate_kernel(BLURRED)


@pytest.fixture(scope="module")
def input_psnr():
    return compute_aligned_psnr(BLURRED)


def test_estimate_kernel_recovers_motion_blur(estimated_kernel, input_psnr):
    assert compute_kernel_similarity(estimated_kernel) > 0.9
    assert compute_aligned_psnr(solve(operators.blur(estimated_kernel), BLURRED).x) > input_psnr + 7


def test_estimate_kernel_is_invariant_to_units_and_bad_pixels(estimated_kernel):
    corrupted = torch.tensor(1e-6 * BLURRED + 3e-5)[None, None].repeat(1, 3, 1, 1)
    corrupted[..., 50, 50] = torch.nan
    corrupted[..., 90, 20] = 1
    kernel = estimate_kernel(corrupted)[0, 0].numpy()
    assert compute_kernel_similarity(kernel) > 0.9
    np.testing.assert_allclose(compute_centroid_offset(kernel), compute_centroid_offset(estimated_kernel), atol=0.05)


def test_estimate_kernel_refines_initial_kernel_within_size_limit():
    inaccurate_kernel = ndimage.gaussian_filter(KERNEL, 1.2)
    refined_kernel = estimate_kernel(BLURRED, start=inaccurate_kernel)
    assert compute_kernel_similarity(refined_kernel) > compute_kernel_similarity(inaccurate_kernel) + 0.03
    assert max(estimate_kernel(BLURRED, size=12, start=inaccurate_kernel).shape) <= 12


def test_solve_with_estimated_noise_tolerates_inaccurate_kernel():
    operator = operators.blur(ndimage.gaussian_filter(KERNEL, 1.2))
    psnr_with_estimated_noise = compute_aligned_psnr(solve(operator, BLURRED).x)
    psnr_with_true_sigma = compute_aligned_psnr(solve(operator, BLURRED, sigma=SIGMA).x)
    assert psnr_with_estimated_noise > psnr_with_true_sigma + 0.5


def test_estimate_kernel_selects_patches_with_edges_in_large_image(monkeypatch):
    monkeypatch.setattr(_patches, "_MAX_PIXEL_COUNT", 70_000)
    assert compute_kernel_similarity(estimate_kernel(LARGE_BLURRED, size=25)) > 0.88


@pytest.mark.parametrize("image", [SHARP_8_BIT, np.ones((64, 64))], ids=["sharp", "constant"])
def test_estimate_kernel_returns_identity_without_blur(image):
    np.testing.assert_array_equal(estimate_kernel(image), [[1]])


# A Gaussian has no zeros, so its width is determined only to about a tenth.
@pytest.mark.parametrize(
    ("true_kernel", "max_loss"),
    [(simulation.build_disk_kernel(4), 1), (simulation.build_gaussian_kernel(1.8), 1.2)],
    ids=["disk", "Gaussian"],
)
def test_defocused_jpeg_is_restored_nearly_as_with_its_true_kernel(true_kernel, max_loss):
    truth = SHARP_8_BIT[20:132, 70:182]
    file = io.BytesIO()
    blurred = ndimage.convolve(SHARP_8_BIT.astype(float), true_kernel)[20:132, 70:182]
    Image.fromarray(blurred.round().astype(np.uint8)).save(file, "jpeg", quality=90)
    y = np.asarray(Image.open(file))
    psnr = compute_psnr(solve(operators.blur(estimate_kernel(y)), y).x, truth)
    assert psnr > compute_psnr(solve(operators.blur(true_kernel), y).x, truth) - max_loss
    assert psnr > compute_psnr(y.astype(float), truth) + 1.5


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_texture_that_does_not_determine_the_kernel_is_not_made_worse():
    scene = ndimage.gaussian_filter(np.random.default_rng(1).standard_normal((128, 128)), 1.0)
    y = signal.fftconvolve(scene, KERNEL, "valid") + np.random.default_rng(2).normal(0, 0.002, (112, 112))
    x = solve(operators.blur(estimate_kernel(y)), y).x
    assert compute_aligned_psnr(x, scene[8:-8, 8:-8]) > compute_aligned_psnr(y, scene[8:-8, 8:-8]) - 0.5


def test_estimate_kernel_warns_and_returns_identity_for_spatially_varying_blur():
    partly_blurred = np.where(np.arange(204) < 120, BLURRED, TRUTH)
    with pytest.warns(ReconstructionWarning, match="No single kernel") as caught_warnings:
        kernel = estimate_kernel(partly_blurred)
    assert kernel.shape == (1, 1)
    assert caught_warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": BLURRED, "size": 150}, "size is 150"),
        ({"y": BLURRED[:20]}, "48 pixels"),
        ({"y": torch.ones(2, 1, 64, 64)}, "one real"),
        ({"y": np.nan * BLURRED}, "NaN"),
    ],
)
def test_estimate_kernel_rejects_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        estimate_kernel(**arguments)


def test_deblur_command_estimates_and_saves_reusable_kernel(tmp_path, monkeypatch, input_psnr):
    monkeypatch.chdir(tmp_path)
    Image.fromarray((255 * BLURRED.clip(0, 1)).round().astype(np.uint8)).save("blurred.png")
    assert main(["deblur", "blurred.png", "-o", "blind.tif", "--save-kernel", "--report"]) == 0
    assert compute_kernel_similarity(tifffile.imread("blind.kernel.tif")) > 0.9
    assert compute_aligned_psnr(tifffile.imread("blind.tif") / 255) > input_psnr + 7

    assert main(["deblur", "blurred.png", "--kernel", "blind.kernel.tif", "-o", "non_blind.tif"]) == 0
    np.testing.assert_allclose(tifffile.imread("non_blind.tif"), tifffile.imread("blind.tif"), atol=2)


def test_deblur_command_preserves_sharp_image(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(SHARP_8_BIT).save("sharp.png")
    assert main(["deblur", "sharp.png", "-o", "sharp.tif", "--save-kernel", "--report"]) == 0
    np.testing.assert_array_equal(tifffile.imread("sharp.tif"), SHARP_8_BIT)
    assert "sharp already" in capsys.readouterr().out
