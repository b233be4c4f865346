"""Direct tests of the noise estimator for image-domain data."""

import pytest
import torch
from skimage import data

from pnp_wne import operators, simulation
from pnp_wne.operators import NoiseMap, PoissonGaussian, WhiteNoise, estimate_batch_image_noise
from pnp_wne.operators.noise._model_selection import (
    add_kernel_error,
    estimate_independent_noise,
    estimate_noise_floor,
    merge_noise_models,
)
from tests.helpers import add_noise, generate_mask, generate_motion_kernel, load_photo, randn
from tests.operators.noise.fixtures import add_correlated_noise

PHOTO = load_photo(128)[0]


def estimate_unmasked_noise(image, kernel=None):
    return estimate_independent_noise(image, torch.ones_like(image), kernel, kernel is not None)


def build_model(gain, read):
    return PoissonGaussian(torch.full((1, 1, 1), gain), read, torch.zeros(1, 1, 1))


def test_white_noise_gives_single_sigma_and_low_probabilities():
    model, probabilities = estimate_unmasked_noise(add_noise(PHOTO, 0.05))
    assert not model.gain.any()
    assert model.read.item() == pytest.approx(0.05, rel=0.1)
    assert probabilities.max() < 0.15


def test_channels_with_different_noise_get_separate_sigmas():
    sigmas = torch.tensor([0.03, 0.06, 0.12]).view(3, 1, 1)
    model, _ = estimate_unmasked_noise(load_photo(128, True)[0] + sigmas * randn(3, 128, 128))
    torch.testing.assert_close(model.read, sigmas, rtol=0.15, atol=0)


def test_spatially_varying_noise_gives_sigma_map():
    sigma_map = torch.linspace(0.03, 0.15, 128).expand_as(PHOTO)
    model, _ = estimate_unmasked_noise(PHOTO + sigma_map * randn(*PHOTO.shape))
    assert not model.gain.any()
    assert model.read.shape == sigma_map.shape
    assert (model.read / sigma_map).log().abs().mean() < 0.1


def test_shot_noise_gives_gain_and_black_level():
    counts = torch.poisson(50 * (PHOTO - 0.2).relu(), torch.Generator().manual_seed(0))
    model, _ = estimate_unmasked_noise(0.02 * counts + 0.1)
    assert model.gain.item() == pytest.approx(0.02, rel=0.2)
    assert model.offset.item() == pytest.approx(0.1, abs=0.01)


def test_correlated_color_noise_is_reported_with_its_power_at_low_frequencies():
    kernel = generate_motion_kernel(9)
    y = add_correlated_noise(operators.blur(kernel).A(load_photo(136, True)), 0.02, 1.2)[0]
    estimate = estimate_batch_image_noise(y[None], torch.ones_like(y), kernel, is_periodic=False)
    assert estimate.correlation_probability > 0.9
    assert estimate.model.spectrum[..., 1:16, 1:16].mean().sqrt() > 0.03


def test_volume_estimate_ignores_unobserved_planes():
    weights = (torch.arange(8) % 2).view(1, 8, 1, 1).expand(1, 8, 48, 48).float()
    volume = add_noise(load_photo(48).expand(1, 8, 48, 48), 0.08) * weights
    model, _ = estimate_independent_noise(volume, weights, None, False)
    assert model.read.item() == pytest.approx(0.08, rel=0.15)


@pytest.mark.parametrize("image", [torch.ones(1, 32, 32), randn(1, 7, 32)], ids=["constant", "smaller than a patch"])
def test_uninformative_image_gives_zero_noise(image):
    model, probabilities = estimate_unmasked_noise(image)
    assert not model.gain.any()
    assert not model.read.any()
    assert not probabilities.any()


def test_noise_floor_follows_lowest_variance_region():
    sigma_map = torch.where(torch.arange(128) < 64, 0.03, 0.15)
    floor = estimate_noise_floor(0.5 + sigma_map * randn(1, 128, 128), torch.ones(1, 128, 128))
    assert floor.item() == pytest.approx(0.03, rel=0.25)


def test_noise_floor_is_infinite_for_too_few_observed_entries():
    assert estimate_noise_floor(randn(1, 32, 32), generate_mask(1, 32, 32, observed_fraction=0.01)).isinf()


@pytest.mark.parametrize(
    ("gain", "read_shape", "expected_type"),
    [(0.0, (1, 1, 1), WhiteNoise), (0.0, (1, 4, 4), NoiseMap), (2.0, (1, 1, 1), PoissonGaussian)],
)
def test_merge_returns_simplest_model_for_batch(gain, read_shape, expected_type):
    merged = merge_noise_models([build_model(0.0, torch.ones(1, 1, 1)), build_model(gain, torch.ones(read_shape))])
    assert isinstance(merged, expected_type)
    assert (merged.read if gain else merged.sigma).shape == (2, *read_shape)


def test_noise_floor_is_infinite_for_texture_only_if_a_smooth_region_is_required():
    texture = torch.tensor(data.gravel()[:256:2, :256:2] / 255).float()[None]
    y = add_noise(texture, 0.01)
    assert estimate_noise_floor(y, torch.ones_like(y)).isfinite()
    assert estimate_noise_floor(y, torch.ones_like(y), require_smooth_region=True).isinf()
    smooth = add_noise(PHOTO, 0.05)
    floor = estimate_noise_floor(smooth, torch.ones_like(smooth), require_smooth_region=True)
    assert floor.item() == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize("has_black_background", [False, True])
def test_dominant_kernel_error_replaces_shot_noise_unless_background_is_at_black_level(has_black_background):
    kernel = torch.tensor(simulation.build_gaussian_kernel(1.5)).float()[None]
    image = (PHOTO - 0.7).relu() if has_black_background else PHOTO
    model = add_kernel_error(
        build_model(1e-4, torch.zeros(1, 1, 1)), image, torch.ones_like(image), kernel, torch.tensor(4e-3)
    )
    assert model.gain.any() == has_black_background
    assert model.read.square().mean() == pytest.approx(4e-3, rel=0.1)
