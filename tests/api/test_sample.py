"""`sample` and `sample_prior`."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from pnp_wne import operators, sample, sample_prior
from tests.helpers import (
    OPERATOR_NAMES,
    compute_psnr,
    compute_relative_error,
    generate_mask,
    load_photo,
    simulate_kspace,
    simulate_problem,
)


def test_posterior_std_predicts_the_error_of_the_mean():
    x = load_photo(64)[0, 0].numpy()
    observed_mask = generate_mask(64, 64, observed_fraction=0.2).bool().numpy()
    posterior = sample(operators.inpainting(observed_mask), x * observed_mask, n=8, sigma=0)
    np.testing.assert_allclose(posterior.std, posterior.samples.std(0, ddof=1), atol=1e-6)
    assert compute_psnr(posterior.mean, x) > compute_psnr(posterior.samples[0], x) + 0.5

    std = posterior.std[~observed_mask]
    error = abs(posterior.mean - x)[~observed_mask]
    assert spearmanr(std, error).statistic > 0.55
    assert 0.7 < np.linalg.norm(std) / np.linalg.norm(error) < 1.4


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_every_operator_gives_distinct_samples(name):
    operator, y, x = simulate_problem(name, 16)
    posterior = sample(operator, y, n=2, sigma=0.02)
    truth = operators.crop_to_measurement(operator, x)
    assert posterior.samples.shape == (2, *truth.shape)
    assert posterior.std.mean() > 1e-3
    assert compute_psnr(posterior.mean, truth) > 18


def test_uncalibrated_sample_depends_only_on_the_seed_and_its_index():
    masks = generate_mask(2, 1, 24, 24)
    y = masks * load_photo(24)
    options = {"sigma": 0, "calibrate": False, "precision": "float32"}
    expected_random_state = torch.get_rng_state()
    batch_samples = sample(operators.inpainting(masks), y, n=3, **options).samples
    single_image_samples = sample(operators.inpainting(masks[1]), y[1:], n=2, seed=0, **options).samples
    reseeded_samples = sample(operators.inpainting(masks[1]), y[1:], n=2, seed=1, **options).samples
    assert compute_relative_error(batch_samples[:2, 1:], single_image_samples) < 1e-4
    assert compute_relative_error(reseeded_samples, single_image_samples) > 1e-2
    assert torch.equal(torch.get_rng_state(), expected_random_state)


def test_complex_samples_have_a_real_std():
    kspace = simulate_kspace(load_photo(32)[0, 0].numpy(), 1, calibration_width=8)
    posterior = sample(operators.mri(kspace), kspace, n=3)
    assert posterior.samples.shape == (3, 32, 32)
    np.testing.assert_allclose(posterior.std, posterior.samples.std(0, ddof=1), atol=1e-6)


def test_prior_samples_are_spatially_correlated():
    images = sample_prior((32, 40), n=2)
    assert images.shape == (2, 1, 32, 40)
    assert 0 < images.diff().std() < images.std((1, 2, 3)).mean()
