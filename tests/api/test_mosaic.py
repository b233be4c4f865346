import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage

from pnp_wne import operators, sample, simulation, solve
from tests.helpers import add_noise, compute_psnr, generate_mask, load_photo

SCENE = load_photo(48, is_rgb=True) * torch.tensor([0.6, 1, 0.5]).view(3, 1, 1)
SENSOR = operators.demosaicing("GRBG")
MOSAIC = SENSOR.A(SCENE)
NOISY = add_noise(MOSAIC, 0.03)


def test_denoising_beats_solving_each_color_plane():
    planes = torch.nn.functional.pixel_unshuffle(NOISY, 2).transpose(0, 1)
    by_plane = torch.nn.functional.pixel_shuffle(solve(physics.Denoising(), planes, sigma=0.03).x.transpose(0, 1), 2)
    result = solve(physics.Denoising(), NOISY, sigma=0.03)
    assert compute_psnr(result.x, MOSAIC) > compute_psnr(by_plane, MOSAIC) + 1
    assert result.misfit_map.shape == NOISY.shape


def test_estimated_noise_is_accepted_as_sigma():
    result = solve(physics.Denoising(), NOISY)
    torch.testing.assert_close(solve(physics.Denoising(), NOISY, sigma=result.noise).sigma, result.sigma)


def test_deblurring_an_integer_array_gains_and_counts_no_bad_pixels():
    kernel = simulation.build_gaussian_kernel(1.2)
    blurred = torch.from_numpy(ndimage.convolve(SCENE.numpy(), kernel[None, None]))
    y = (4000 * add_noise(SENSOR.A(blurred), 0.005) + 200)[0, 0].numpy().astype(np.uint16)
    truth = MOSAIC[0, 0].numpy()
    result = solve(operators.blur(kernel), y, sigma=20)
    assert compute_psnr((result.x - 200) / 4000, truth) > compute_psnr((y - 200.0) / 4000, truth) + 2
    assert result.bad_pixels == 0


def test_inpainting_fills_each_pixel_with_its_own_color():
    mask = generate_mask(1, 1, 48, 48, observed_fraction=0.7)
    result = solve(operators.inpainting(mask), mask * add_noise(MOSAIC, 0.01), sigma=0.01)
    assert compute_psnr(result.x, MOSAIC) > 30


def test_downsampling_returns_the_mosaic_of_the_finer_grid():
    operator = operators.downsampling(2)
    scene = load_photo(70, is_rgb=True) * torch.tensor([0.6, 1, 0.5]).view(3, 1, 1)
    result = solve(operator, SENSOR.A(operator.A(scene)), sigma=0.005)
    assert compute_psnr(result.x, SENSOR.A(operator.crop(scene))) > 23


def test_samples_are_mosaics():
    samples = sample(physics.Denoising(), NOISY[0, 0].numpy(), n=2, sigma=0.03)
    assert samples.samples.shape == (2, 48, 48)
    assert samples.std.shape == (48, 48)
    assert compute_psnr(samples.mean, MOSAIC[0, 0]) > compute_psnr(NOISY, MOSAIC) + 1


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_specified_pattern_equals_the_recognized_one_and_none_disables_recognition():
    results = {
        mosaic: solve(physics.Denoising(), NOISY, mosaic=mosaic, sigma=0.03).x for mosaic in ("auto", "grbg", None)
    }
    torch.testing.assert_close(results["auto"], results["grbg"])
    assert not torch.allclose(results["auto"], results[None], atol=1e-3)


@pytest.mark.parametrize(
    ("y", "mosaic", "message"), [(NOISY, "RGB", "mosaic is 'RGB'.*RGGB"), (SCENE, "RGGB", "single-channel")]
)
def test_invalid_mosaic_is_rejected(y, mosaic, message):
    with pytest.raises(ValueError, match=message):
        solve(physics.Denoising(), y, mosaic=mosaic)
