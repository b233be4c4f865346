"""Correlated noise whose spectrum is not specified."""

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage, signal
from skimage import data

from pnp_wne import operators, sample, simulation, solve
from pnp_wne.operators import CorrelatedNoise, ModulatedNoise
from tests.helpers import compute_psnr, compute_relative_error
from tests.operators.noise.fixtures import BLURRED_CELLS, solve_one_step

DENOISING = physics.Denoising()
KERNEL = simulation.build_gaussian_kernel(1.5)
BLUR = operators.blur(KERNEL)
SCENE = data.camera()[80:186, 180:286] / 255
TRUTH = SCENE[5:-5, 5:-5]
BLURRED = signal.fftconvolve(SCENE, KERNEL, "valid")
WHITE = np.random.default_rng(0).standard_normal(TRUTH.shape)
ROW_OFFSETS = np.random.default_rng(1).standard_normal((len(TRUTH), 1))
NOISE_FILTERS = {
    "narrow Gaussian": simulation.build_gaussian_kernel(0.7),
    "wide Gaussian": simulation.build_gaussian_kernel(1.2),
    "line": np.ones((1, 5)),
}


def generate_noise(name):
    """Return noise of unit variance with the shape of `TRUTH`, and its spectrum."""
    if name == "row offsets":
        spectrum = np.full(TRUTH.shape, 0.5)
        spectrum[:, 0] += len(TRUTH) / 2
        return (WHITE + ROW_OFFSETS) / 2**0.5, spectrum
    kernel = NOISE_FILTERS[name] / np.linalg.norm(NOISE_FILTERS[name])
    return ndimage.convolve(WHITE, kernel, mode="wrap"), abs(np.fft.fft2(kernel, TRUTH.shape)) ** 2


@pytest.mark.parametrize("name", [*NOISE_FILTERS, "row offsets"])
def test_denoising_is_within_1_db_of_the_true_spectrum(name):
    noise, spectrum = generate_noise(name)
    y = TRUTH + 0.06 * noise
    estimated = solve(DENOISING, y)
    specified = solve(DENOISING, y, sigma=CorrelatedNoise(0.06**2 * spectrum))
    assert estimated.sigma == pytest.approx(0.06, rel=0.25)
    assert compute_psnr(estimated.x, TRUTH) > compute_psnr(specified.x, TRUTH) - 1


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_line_offsets_cost_deblurring_less_than_1_db(axis):
    y = BLURRED + 0.01 * WHITE
    banded = solve(BLUR, y + 0.02 * ROW_OFFSETS.swapaxes(0, axis))
    assert compute_psnr(banded.x, TRUTH) > compute_psnr(solve(BLUR, y).x, TRUTH) - 1


@pytest.mark.parametrize("size", [72, 96])
def test_noise_of_a_fourier_interpolated_image_is_removed(size):
    def interpolate(image):
        return signal.resample(signal.resample(image, size, axis=0), size, axis=1)

    source = TRUTH.reshape(48, 2, 48, 2).mean((1, 3))
    y = interpolate(source + 0.06 * WHITE[:48, :48])
    assert compute_psnr(solve(DENOISING, y).x, interpolate(source)) > compute_psnr(y, interpolate(source)) + 3


def test_estimated_spectrum_is_equivariant_and_reproduces_the_result():
    y = BLURRED + 0.02 * generate_noise("line")[0]
    result = solve(BLUR, y, precision="float32")
    transformed = solve(BLUR, 1e-20 * (y + 3), precision="float32")
    repeated = solve(BLUR, y, sigma=result.noise, precision="float32")
    assert result.noise.spectrum.shape == y.shape
    assert compute_relative_error(1e20 * transformed.x - 3, result.x) < 1e-3
    assert compute_relative_error(repeated.x, result.x) < 1e-3


def test_correlated_shot_noise_keeps_its_dependence_on_the_signal():
    mean = 100 * BLURRED_CELLS[:96, :96] + 2
    noise = np.random.default_rng(0).poisson(mean) - mean
    y = mean + ndimage.convolve(noise, np.ones((1, 4)) / 2)
    result = solve(DENOISING, y)
    assert isinstance(result.noise, ModulatedNoise)
    assert result.noise.envelope.gain == pytest.approx(1, rel=0.4)
    assert compute_psnr(result.x / 100, mean / 100) > compute_psnr(y / 100, mean / 100) + 5


def test_spectrum_of_a_volume_is_estimated_within_its_planes():
    rng = np.random.default_rng(0)
    volume = TRUTH[:48, :48] + 0.02 * rng.standard_normal((4, 48, 48)) + 0.04 * rng.standard_normal((4, 48, 1))
    result = solve(DENOISING, volume, axes="ZYX")
    assert result.noise.spectrum.shape == volume.shape
    assert (result.x - TRUTH[:48, :48]).mean(2).std() < 0.02


def test_samples_use_the_estimated_spectrum():
    y = (BLURRED + 0.01 * WHITE + 0.02 * ROW_OFFSETS)[:64, :64]
    assert compute_psnr(sample(BLUR, y, n=2).mean, TRUTH[:64, :64]) > compute_psnr(y, TRUTH[:64, :64]) + 1


@pytest.mark.parametrize("name", ["brick", "page", "text"])
def test_horizontal_structure_is_not_taken_for_correlated_noise(name):
    y = getattr(data, name)()[:96, :96] / 255 + 0.02 * WHITE
    assert not isinstance(solve_one_step(DENOISING, torch.tensor(y)[None, None]).noise, CorrelatedNoise)
