"""Reconstruction of images in which bright sources far exceed the contrast of the background."""

import functools

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage, signal

from pnp_wne import operators, simulation, solve
from pnp_wne.operators import DynamicRange, PoissonGaussian
from pnp_wne.priors import RangeCompression
from tests.helpers import add_noise, compute_relative_error, load_photo, plan_solve, randn

PSF = simulation.build_gaussian_kernel(1.3, 1.3, 0, 11)
BLUR = operators.blur(PSF)
BACKGROUND = 20
DIM_STAR_FLUX = 400


def simulate_star_field(flux_ratio):
    """Return a blurred grid of dim stars around one that is `flux_ratio` times brighter, and a mask of the dim ones."""
    dim_stars = np.zeros((130, 130))
    dim_stars[17:120:12, 17:120:12] = DIM_STAR_FLUX
    dim_stars[50:80, 50:80] = 0
    scene = dim_stars.copy()
    scene[65, 65] = DIM_STAR_FLUX * flux_ratio
    blurred = BACKGROUND + signal.fftconvolve(ndimage.gaussian_filter(scene, 0.7), PSF, "valid")
    return blurred, dim_stars[5:-5, 5:-5] > 0


def measure_fluxes(x, is_star):
    """Sum `x` minus its median over a 5 x 5 aperture around each star."""
    return 25 * ndimage.uniform_filter(x - np.median(x), 5)[is_star]


@functools.cache
def measure_background_error(task, region_sign):
    """Return the RMS error in a photo, away from a region that is far brighter (1), far darker (-1) or absent (0)."""
    scene = 100 * load_photo(128)[0, 0].double().numpy()
    scene[10:50, 10:50] += region_sign * 1e4 * (0.5 + scene[70:110, 70:110] / 100)
    noise = np.random.default_rng(0).normal(0, 3, scene.shape)
    if task == "deblurring":
        result = solve(BLUR, ndimage.convolve(scene, PSF) + noise)
    elif task == "inpainting":
        mask = np.random.default_rng(1).random(scene.shape) < 0.6
        result = solve(operators.inpainting(mask), (scene + noise) * mask)
    else:
        result = solve(physics.Denoising(), scene + noise)
    is_background = np.ones(scene.shape, bool)
    is_background[:62, :62] = False
    return np.sqrt(np.mean((result.x - scene)[is_background] ** 2))


@pytest.mark.parametrize(("flux_ratio", "tolerance"), [(1e4, 0.1), (1e5, 0.2)])
def test_dim_stars_and_background_keep_their_flux_near_bright_star(flux_ratio, tolerance):
    blurred, is_dim_star = simulate_star_field(flux_ratio)
    x = solve(BLUR, np.random.default_rng(0).poisson(blurred), sigma=PoissonGaussian(1)).x
    fluxes = measure_fluxes(x, is_dim_star)
    assert np.median(x) == pytest.approx(BACKGROUND, rel=0.1)
    assert fluxes.mean() == pytest.approx(DIM_STAR_FLUX, rel=tolerance)
    assert fluxes.min() > DIM_STAR_FLUX / 2


@pytest.mark.parametrize("method", ["hqs", "admm"])
@pytest.mark.parametrize("flux_ratio", [1e3, 1e4])
def test_white_noise_is_not_amplified_near_bright_star(flux_ratio, method):
    blurred, is_dim_star = simulate_star_field(flux_ratio)
    y = blurred + np.random.default_rng(0).normal(0, 3, blurred.shape)
    x = solve(BLUR, y, sigma=3, method=method).x
    is_background = ndimage.maximum_filter(blurred, 3) < BACKGROUND + 1
    assert np.sqrt(np.mean((x[is_background] - BACKGROUND) ** 2)) < 3
    assert measure_fluxes(x, is_dim_star).mean() == pytest.approx(DIM_STAR_FLUX, rel=0.15)


@pytest.mark.parametrize("flux_ratio", [1e2, 1e3, 1e4])
def test_bright_star_does_not_ring_with_estimated_noise(flux_ratio):
    blurred, _ = simulate_star_field(flux_ratio)
    x = solve(BLUR, np.random.default_rng(0).poisson(blurred)).x
    assert BACKGROUND - x.min() < 0.005 * x.max()


@pytest.mark.parametrize("region_sign", [1, -1], ids=["bright", "dark"])
@pytest.mark.parametrize("task", ["deblurring", "inpainting", "denoising"])
def test_extreme_region_barely_increases_background_error(task, region_sign):
    assert measure_background_error(task, region_sign) < 1.3 * measure_background_error(task, 0)


def test_lower_bound_preserves_dark_detail_near_bright_source():
    page = np.full((110, 110), 200.0)
    page[10:100:6, 10:100] = 20
    page[54:57, 54:57] += 4000
    y = signal.fftconvolve(page, PSF, "valid") + np.random.default_rng(0).normal(0, 0.2, (100, 100))
    assert np.median(solve(BLUR, y, sigma=0.2).x[5:35:6, 10:90]) < 60


def test_isolated_photons_are_not_bright_sources():
    y = np.random.default_rng(0).poisson(0.03, (128, 128))
    assert y.max() > 11 * y.std()
    assert plan_solve(BLUR, y, sigma=PoissonGaussian(1)).analysis.dynamic_range is None


@pytest.mark.parametrize("size", [(20, 20), (1, 3)])
def test_range_compression_is_invertible_and_affects_only_high_dynamic_range_images(size):
    x = randn(2, 1, *size).double()
    x.flatten(1)[:, 0] = 1e5
    ones = x.new_ones(2, 1, 1, 1)
    dynamic_range = DynamicRange(
        weight=x.new_tensor([0, 1]).view_as(ones),
        background=torch.zeros_like(ones),
        background_relative_sigma=ones,
        background_contrast=ones,
    )
    denoiser_inputs = []

    def record_input(image, sigma):
        denoiser_inputs.append(image)
        return image

    output = RangeCompression.from_dynamic_range(dynamic_range, None).wrap_denoiser(record_input)(x, ones)
    unaffected, compressed = denoiser_inputs[0]
    torch.testing.assert_close(output, x)
    torch.testing.assert_close(unaffected.diff(), x[0].diff())
    assert compressed.max() < 1000


def test_star_field_and_photo_give_same_results_batched_and_separately():
    stars = simulation.generate_point_sources((96, 96), 12, 1e3, np.random.default_rng(0))
    y = add_noise(BLUR.A(torch.cat([torch.tensor(stars).float()[None, None], load_photo(96)])), 1e-3)
    batched = solve(BLUR, y, sigma=1e-3, precision="float32").x
    for index in range(len(y)):
        single = solve(BLUR, y[index, None], sigma=1e-3, precision="float32").x
        assert compute_relative_error(batched[index], single[0]) < 1e-4


def test_range_compression_applies_to_plane_but_not_to_volume():
    volume = add_noise(torch.tensor(np.pad(100 * PSF, 20)).float().repeat(1, 1, 8, 1, 1), 0.01)
    volume_plan = plan_solve(physics.Denoising(), volume, sigma=0.01)
    plane_plan = plan_solve(physics.Denoising(), volume[:, :, 4], sigma=0.01)
    assert volume_plan.task.transform_denoiser.compression is None
    assert plane_plan.task.transform_denoiser.compression is not None
