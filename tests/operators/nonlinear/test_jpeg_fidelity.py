"""The JPEG transform, its data step, and the estimate of the noise before compression."""

import numpy as np
import pytest
import scipy.stats
import torch

from pnp_wne import operators
from pnp_wne.operators.nonlinear._jpeg_fidelity import compute_truncated_mean
from tests.helpers import add_noise, load_photo, plan_solve, randn


@pytest.mark.parametrize("center", [-300, -4, -0.3, 0, 1, 30])
@pytest.mark.parametrize("half_width", [0.02, 0.5, 3, 100])
def test_truncated_mean_equals_that_of_scipy(center, half_width):
    mean = compute_truncated_mean(torch.tensor(2.0 * center), torch.tensor(2.0 * half_width), torch.tensor(2.0))
    expected = 2 * scipy.stats.truncnorm.mean(center - half_width, center + half_width)
    assert float(mean) == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("subsampling", [(1, 1), (1, 2), (2, 2)])
def test_compression_is_idempotent(subsampling):
    physics = operators.jpeg(30, subsampling=subsampling, peak=1)
    y = physics.A(load_photo(32, is_rgb=True))
    torch.testing.assert_close(physics.A(y), y, atol=1e-5, rtol=0)


@pytest.mark.parametrize("gamma", [1e-4, 1.0, 1e6])
def test_prox_returns_an_image_with_the_measured_coefficients(gamma):
    physics = operators.jpeg(20)
    y = physics.A(255 * load_photo(32, is_rgb=True))
    plan = plan_solve(physics, y, sigma=0)
    x, _ = plan.fidelity.prox(add_noise(plan.task.start, 0.1), torch.full((1, 1, 1, 1), gamma))
    actual = physics.compute_indices(plan.analysis.problem.denormalize_image(x))
    for actual_indices, expected_indices in zip(actual, physics.compute_indices(y), strict=True):
        assert (actual_indices - expected_indices).abs().max() <= 0.501


@pytest.mark.parametrize(("quality", "sigma"), [(95, 0), (95, 3), (75, 8), (50, 20)])
def test_noise_is_estimated_from_the_coefficients(quality, sigma):
    physics = operators.jpeg(quality)
    y = physics.A(torch.linspace(100, 150, 160) + sigma * randn(1, 3, 160, 160))
    estimate = operators.estimate_jpeg_noise(operators.JpegOperator(physics, y, y))
    assert float(estimate) == pytest.approx(sigma, rel=0.12, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quality": 0}, "quality is 0"),
        ({"quality": 7.5}, "quality is 7.5"),
        ({"quality": np.ones((8, 8))}, "quality has shape"),
        ({"quality": 50, "subsampling": "4:2:0"}, "subsampling is"),
        ({"quality": 50, "peak": 0}, "peak is 0"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        operators.jpeg(**arguments)
