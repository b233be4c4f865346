"""Reconstruction with a noise model that the user specifies."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import Reconstructor, load_denoiser, operators, sample, solve
from pnp_wne.operators import NoiseMap, PoissonGaussian
from pnp_wne.planning import DEFAULT_SAMPLER, Plan
from tests.helpers import (
    OPERATOR_NAMES,
    add_noise,
    compute_psnr,
    compute_relative_error,
    load_photo,
    randn,
    simulate_problem,
)
from tests.operators.noise.fixtures import (
    AIRY_BLUR,
    BLURRED_CELLS,
    CELLS,
    CROPPED_CELLS,
    simulate_counts,
    simulate_point_sources,
    solve_one_step,
)


def reconstruct_image(method, y, sigma):
    if method == "unrolled":
        return AIRY_BLUR.crop(Reconstructor(load_denoiser("grey"), sigma=sigma)(y, AIRY_BLUR).detach())
    if method == "sample":
        return sample(AIRY_BLUR, y, n=2, sigma=sigma).mean
    return solve(AIRY_BLUR, y, method=method, sigma=sigma).x


@pytest.mark.parametrize("method", ["hqs", "admm", "ks", "sample", "unrolled"])
def test_poisson_model_improves_every_method(method):
    def measure_psnr(x):
        return compute_psnr((x - 100) / (2.3 * 8), CROPPED_CELLS[:72, :72])

    y = torch.tensor(simulate_counts(8 * BLURRED_CELLS[:72, :72])).float()[None, None]
    if method in ("ks", "sample"):
        # A posterior sample has a larger error than a point estimate, so it is compared with the data.
        baseline_psnr = measure_psnr(y) + 3
    else:
        white_sigma = float(solve_one_step(AIRY_BLUR, y).sigma)
        baseline_psnr = measure_psnr(reconstruct_image(method, y, white_sigma))
    assert measure_psnr(reconstruct_image(method, y, PoissonGaussian(2.3, 1, 100))) > baseline_psnr + 1


def test_sampling_applies_poisson_gain_per_image():
    gaussian_image = 100 * BLURRED_CELLS + np.random.default_rng(0).normal(0, 3, BLURRED_CELLS.shape)
    y = torch.tensor(np.stack([simulate_counts(20 * BLURRED_CELLS), gaussian_image])).float()[:, None, :26, :26]
    # The comparison does not depend on the quality of the samples, so large steps suffice.
    sampler = replace(DEFAULT_SAMPLER, h0=0.4, largest_step=0.4)
    options = {"n": 2, "method": sampler, "calibrate": False, "precision": "float32"}
    gains = torch.tensor([2.3, 0]).view(2, 1, 1, 1)
    batched = sample(AIRY_BLUR, y, sigma=PoissonGaussian(gains, 3, 100), **options).samples[:, 0]
    single = sample(AIRY_BLUR, y[:1], sigma=PoissonGaussian(2.3, 3, 100), **options).samples[:, 0]
    assert compute_relative_error(batched - 100, single - 100) < 0.01


@pytest.mark.parametrize("name", [name for name in OPERATOR_NAMES if name != "stacked"])
def test_noise_map_improves_every_operator(name):
    operator, noiseless, x = simulate_problem(name, 32, sigma=0)
    height = noiseless.shape[-2]
    sigma_map = torch.where(torch.arange(height) < height // 2, 0.01, 0.2)[:, None].expand_as(noiseless)
    y = noiseless + sigma_map * randn(*noiseless.shape)
    expected = operators.crop_to_measurement(operator, x)
    with_map = solve(operator, y, sigma=sigma_map)
    with_scalar = solve(operator, y, sigma=with_map.sigma)
    assert isinstance(with_map.noise, NoiseMap)
    assert float(with_map.sigma) == pytest.approx(0.1416, rel=0.1)
    assert compute_psnr(with_map.x, expected) > compute_psnr(with_scalar.x, expected) + 0.5


def test_deepinv_poisson_model_is_read_from_tomography_operator():
    operator = physics.Tomography(30, 48, normalize=False)
    operator.set_noise_model(physics.PoissonNoise(0.2))
    x = torch.tensor(CELLS[:144:3, :144:3]).float()[None, None]
    y = operator(x)
    result = solve(operator, y, sigma="operator")
    assert float(result.sigma) == pytest.approx(float(0.2 * y.mean()) ** 0.5, rel=0.2)
    assert compute_psnr(result.x, x) > compute_psnr(operator.A_dagger(y, fbp=True), x) + 3


@pytest.mark.parametrize("sigma", [1e-4, 1e-3, 3e-3])
def test_denoising_does_not_degrade_nearly_noiseless_image(sigma):
    x = load_photo(128)
    y = add_noise(x, sigma)
    assert compute_psnr(solve(physics.Denoising(), y, sigma=sigma).x, x) > compute_psnr(y, x) - 0.01


def test_point_source_refinement_improves_point_sources_and_leaves_cells_unchanged(monkeypatch):
    # The improvement varies by 1 dB between fields, so its mean requires many of them.
    cases = [simulate_point_sources(3000, seed) for seed in range(16)]
    cases.append((simulate_counts(20 * BLURRED_CELLS, gain=1, read=0, offset=0), 20 * CROPPED_CELLS))

    postprocess_image = Plan.postprocess_image
    unrefined_images = []

    def record_unrefined_image(plan, x):
        unrefined_images.append(plan.fidelity.postprocess(x))
        return postprocess_image(plan, x)

    monkeypatch.setattr(Plan, "postprocess_image", record_unrefined_image)
    refined_psnrs = [compute_psnr(solve(AIRY_BLUR, y).x, expected) for y, expected in cases]
    assert len(unrefined_images) == len(cases)
    # The recorded images replace the results of the second pass, which only converts them to the units of `y`.
    monkeypatch.setattr(Plan, "postprocess_image", lambda plan, x: unrefined_images.pop(0))
    unrefined_psnrs = [compute_psnr(solve_one_step(AIRY_BLUR, y).x, expected) for y, expected in cases]
    improvements = np.subtract(refined_psnrs, unrefined_psnrs)
    assert improvements[:-1].mean() > 0.5
    assert abs(improvements[-1]) < 0.05
