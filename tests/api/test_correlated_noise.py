"""`solve`, `sample` and `Reconstructor` with `operators.CorrelatedNoise` as `sigma`."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage

from pnp_wne import Doubt, ReconstructionWarning, Reconstructor, operators, sample, simulation, solve
from pnp_wne.execution import _tiles
from pnp_wne.execution._driver import run_annealing
from pnp_wne.operators import CorrelatedNoise
from pnp_wne.runtime import FlattenedObject
from tests.helpers import (
    compute_psnr,
    compute_relative_error,
    load_photo,
    plan_solve,
    randn,
    simulate_kspace,
    simulate_problem,
)

DENOISING = physics.Denoising()
KERNEL = simulation.build_gaussian_kernel(1.2)
SIZE = 40


def apply_box_filter(x, sigma):
    """Denoise cheaply, for tests of layouts and units."""
    return torch.nn.functional.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False).lerp(x, 0.5)


class LearnableBoxFilter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, x, sigma):
        return x.lerp(apply_box_filter(x, sigma), self.weight)


def generate_banding(shape, white_sigma=0.01, row_sigma=0.03):
    """Return white noise plus an offset for each row, and its spectrum along the last axis."""
    rng = np.random.default_rng(0)
    spectrum = np.full(shape[-1], white_sigma**2)
    spectrum[0] += shape[-1] * row_sigma**2
    return rng.normal(0, white_sigma, shape) + rng.normal(0, row_sigma, (*shape[:-1], 1)), spectrum


def generate_filtered_noise(shape, kernel, sigma):
    """Return noise that is filtered within each plane and is not periodic, and the spectrum of the filter."""
    kernel = sigma * kernel / np.linalg.norm(kernel)
    white = np.random.default_rng(0).standard_normal((*shape[:-2], *np.add(shape[-2:], 16)))
    noise = ndimage.convolve(white, kernel, axes=(-2, -1))[..., 8:-8, 8:-8]
    return noise, abs(np.fft.fft2(kernel, shape[-2:])) ** 2


@pytest.fixture(scope="module")
def photo():
    return load_photo(SIZE)[0, 0].double().numpy()


@pytest.mark.parametrize(
    ("name", "min_gain"),
    [
        ("denoising", 2),
        ("inpainting", 0.1),
        ("periodic blur", 4),
        ("open blur", 4),
        ("reflected blur", 4),
        ("open downsampling", 0.2),
        ("composed", 1),
    ],
)
def test_solve_with_banding_spectrum_beats_white_model_without_doubt(name, min_gain):
    operator, clean, truth = simulate_problem(name, 32, 0)
    noise, spectrum = generate_banding(clean.shape, row_sigma=0.05)
    y = clean + torch.tensor(noise).float()
    result = solve(operator, y, sigma=CorrelatedNoise(spectrum))
    with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
        white_image = solve(operator, y, sigma=spectrum.mean() ** 0.5).x
    truth = operators.crop_to_measurement(operator, truth)
    assert compute_psnr(result.x, truth) > compute_psnr(white_image, truth) + min_gain
    assert result.converged.all()
    assert result.sigma.item() == pytest.approx(spectrum.mean() ** 0.5, rel=1e-4)


def test_deblurring_does_not_amplify_nonperiodic_noise_at_zeros_of_spectrum(photo):
    noise, spectrum = generate_filtered_noise(photo.shape, np.ones((1, 5)), 0.02)
    y = ndimage.convolve(photo, KERNEL) + noise
    result = solve(operators.blur(KERNEL), y, sigma=CorrelatedNoise(spectrum))
    assert compute_psnr(result.x, photo) > compute_psnr(y, photo) + 2.5


@pytest.mark.parametrize("name", ["denoising", "open blur"])
def test_nearly_flat_spectrum_gives_white_noise_result(name):
    operator, y, _ = simulate_problem(name, 32, 0.03)
    spectrum = np.full(y.shape[-1], 0.03**2)
    spectrum[0] *= 1.01
    white, flat, nearly_flat = (
        solve(operator, y, sigma=sigma).x for sigma in (0.03, CorrelatedNoise(0.03**2), CorrelatedNoise(spectrum))
    )
    assert compute_psnr(flat, white) > 40
    assert compute_psnr(nearly_flat, flat) > 55


def test_denoising_excludes_bad_pixels_and_whitens_misfit_map(photo):
    noise, spectrum = generate_banding(photo.shape, 0.03, 0.06)
    y = photo + noise
    y[:, 11] = np.nan
    y[[30, 5], [30, 20]] = 1e4
    result = solve(DENOISING, y, sigma=CorrelatedNoise(spectrum))
    assert result.bad_pixels == SIZE + 2
    assert compute_psnr(result.x, photo) > compute_psnr(photo + noise, photo) + 6
    assert 0.5 < result.misfit_map.std() < 1.2
    assert result.misfit_map.mean(1).std() < 0.25


def test_deblurring_with_transposed_spectrum_raises_doubt(photo):
    noise, spectrum = generate_banding(photo.shape, 0.005, 0.05)
    with pytest.warns(ReconstructionWarning):
        result = solve(
            operators.blur(KERNEL), ndimage.convolve(photo, KERNEL) + noise, sigma=CorrelatedNoise(spectrum[:, None])
        )
    assert Doubt.SHARPENED_NOISE in result.doubts


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
class TestLayoutsAndUnits:
    @pytest.fixture
    def channels(self):
        """Two channels of shape (20, 24), and a different spectrum for each."""
        rng = np.random.default_rng(0)
        spectra = np.stack([generate_filtered_noise((20, 24), rng.random((2, 3)), 0.05)[1], np.ones((20, 24))])
        spectra[1] *= 1e-3
        return load_photo(24)[0, 0, :20].double().numpy() + rng.normal(0, 0.05, (2, 20, 24)), spectra

    def solve_image(self, y, spectrum, **options):
        operator = operators.blur(np.ones((3, 3)) / 9)
        return solve(operator, y, apply_box_filter, sigma=CorrelatedNoise(spectrum), **options).x

    @pytest.mark.parametrize("scale", [1e-25, 1e25])
    def test_result_is_equivariant_to_units(self, channels, scale):
        y, spectra = channels
        scaled = self.solve_image(scale * (y[0] + 7), scale**2 * spectra[0])
        assert compute_relative_error(scaled / scale - 7, self.solve_image(y[0], spectra[0])) < 1e-4

    def test_each_image_and_channel_uses_its_own_spectrum(self, channels):
        y, spectra = channels
        expected = np.stack([self.solve_image(*pair) for pair in zip(y, spectra, strict=True)])
        batch = self.solve_image(torch.tensor(y)[:, None], torch.tensor(spectra)[:, None])
        assert compute_relative_error(batch[:, 0], expected) < 1e-4
        assert compute_relative_error(self.solve_image(y, spectra, axes="IYX"), expected) < 1e-4

    def test_spectrum_without_channel_axis_applies_to_spatial_axes(self, channels):
        y, spectra = channels
        expected = self.solve_image(y, spectra[0], axes="CYX")
        for spectrum in (spectra[0], spectra[0, ..., None]):
            x = self.solve_image(y.transpose(1, 2, 0), spectrum, axes="YXC")
            np.testing.assert_array_equal(x.transpose(2, 0, 1), expected)

    def test_result_reports_specified_model(self, channels):
        y, spectra = channels
        noise = CorrelatedNoise(spectra[0])
        assert solve(DENOISING, y[0], apply_box_filter, sigma=noise).noise is noise

    def test_zero_spectrum_returns_data_and_constant_image_is_preserved(self, channels):
        y, spectra = channels
        assert compute_relative_error(solve(DENOISING, y[0], sigma=CorrelatedNoise(0 * spectra[0])).x, y[0]) < 1e-4
        np.testing.assert_allclose(self.solve_image(np.full((20, 24), 3.0), spectra[0]), 3)


def test_rgb_denoising_uses_spectrum_of_each_channel():
    truth = load_photo(32, True)
    noise, spectrum = generate_banding(truth.shape, 0.02, 0.06)
    gains = np.array([1, 0.2, 2]).reshape(1, 3, 1, 1)
    y = truth + torch.tensor(gains * noise).float()
    result = solve(DENOISING, y, sigma=CorrelatedNoise(gains**2 * spectrum))
    assert compute_psnr(result.x, truth) > compute_psnr(y, truth) + 8


def test_volume_deconvolution_suppresses_smooth_noise():
    truth = simulation.generate_specimen((8, 24, 24), 1, np.random.default_rng(6))
    truth /= truth.max()
    psf = np.array([0.25, 0.5, 0.25])[:, None, None] * simulation.build_gaussian_kernel(0.8)
    noise, spectrum = generate_filtered_noise(truth.shape, KERNEL, 0.04)
    y = ndimage.convolve(truth, psf) + noise
    result = solve(operators.blur(psf), y, sigma=CorrelatedNoise(spectrum))
    assert compute_psnr(result.x, truth) > compute_psnr(y, truth) + 3


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_tiled_volume_equals_whole_volume(monkeypatch):
    truth = np.sin(np.indices((4, 8, 200)).sum(0) / 9)
    noise, spectrum = generate_filtered_noise(truth.shape, np.ones((1, 3)), 0.1)
    options = {"sigma": CorrelatedNoise(spectrum), "axes": "ZYX"}
    whole = solve(DENOISING, truth + noise, apply_box_filter, **options)
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", 4000)
    assert len(_tiles.compute_tiles(truth.shape)) > 1
    tiled = solve(DENOISING, truth + noise, apply_box_filter, **options)
    assert compute_psnr(tiled.x, whole.x) > compute_psnr(whole.x, truth) + 15
    assert tiled.sigma == pytest.approx(0.1)


def test_sample_is_calibrated_under_banding(photo):
    noise, spectrum = generate_banding(photo.shape, 0.03, 0.06)
    samples = sample(DENOISING, photo + noise, n=3, sigma=CorrelatedNoise(spectrum))
    error = np.sqrt(np.mean((samples.mean - photo) ** 2))
    assert error < noise.std() / 2
    assert 0.7 < error / np.sqrt(np.mean(samples.std**2)) < 1.4


def test_reconstructor_gradient_of_spectrum_equals_finite_difference():
    operator, y, _ = simulate_problem("open blur", 16, 0.03)
    weights = randn(1, 1, 16, 16, seed=1)

    def compute_loss(row_power):
        spectrum = torch.cat([row_power[None], torch.full((y.shape[-1] - 1,), 1e-3)])
        model = Reconstructor(LearnableBoxFilter(), sigma=CorrelatedNoise(spectrum))
        return (model.train()(y, operator) * weights).sum()

    row_power = torch.tensor(0.02, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(row_power), row_power)
    difference = (compute_loss(row_power + 1e-3) - compute_loss(row_power - 1e-3)) / 2e-3
    assert gradient.item() == pytest.approx(difference.item(), rel=0.03)


def test_annealing_reads_no_value_on_host():
    operator, y, _ = simulate_problem("open blur", 16, 0.03)
    y[..., 3] = torch.nan
    plan = plan_solve(operator, y, apply_box_filter, sigma=CorrelatedNoise(generate_banding(y.shape)[1]))
    flattened = FlattenedObject.from_object(plan)
    plan = flattened.rebuild_object([tensor.to("meta") for tensor in flattened.tensors])
    _, solution = run_annealing(replace(plan, task=replace(plan.task, denoiser=apply_box_filter)))
    assert solution.image.is_meta


@pytest.mark.parametrize(
    ("spectrum", "message"),
    [
        (np.ones((16, 9)), r"shape \(16, 9\).*full FFT grid, with shape \(16, 16\)"),
        (np.ones((2, 16, 16)), r"shape \(2, 16, 16\)"),
        (-np.ones((16, 16)), "not negative"),
        (np.full((16, 16), np.nan), "finite"),
        (np.ones((16, 16), complex), "is complex: give the power"),
    ],
)
def test_invalid_spectrum_raises(spectrum, message):
    with pytest.raises(ValueError, match=message):
        solve(DENOISING, np.ones((16, 16)), sigma=CorrelatedNoise(spectrum))


@pytest.mark.parametrize(("name", "message"), [("mri", "k-space"), ("coils", "k-space"), ("stacked", "TensorList")])
def test_measurement_without_spatial_axes_raises(name, message):
    operator, y, _ = simulate_problem(name, 16)
    with pytest.raises(ValueError, match=message):
        solve(operator, y, sigma=CorrelatedNoise(1e-4))


def test_raw_kspace_raises(photo):
    kspace = simulate_kspace(photo, 1)
    with pytest.raises(ValueError, match="k-space"):
        solve(operators.mri(kspace), kspace, sigma=CorrelatedNoise(1e-4))


@pytest.mark.parametrize("operator", [DENOISING, operators.blur(KERNEL)], ids=["denoising", "blur"])
def test_spectrum_with_fftshift_applied_raises_a_doubt(operator, photo):
    noise, spectrum = generate_filtered_noise(photo.shape, KERNEL, 0.1)
    y = ndimage.convolve(photo, KERNEL) + noise
    assert Doubt.SIGMA_TOO_LARGE not in solve(operator, y, sigma=CorrelatedNoise(spectrum)).doubts
    with pytest.warns(ReconstructionWarning):
        result = solve(operator, y, sigma=CorrelatedNoise(np.fft.fftshift(spectrum)))
    assert Doubt.SIGMA_TOO_LARGE in result.doubts
