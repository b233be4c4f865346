"""The stochastic sampler, compared with the paper's algorithm and with exact Gaussian posteriors."""

import itertools
import math

import pytest
import torch

from pnp_wne.planning import DEFAULT_SAMPLER
from pnp_wne.samplers import KadkhodaieSimoncelli, Task, draw_normal_noise, run
from recipes import oracle
from tests.helpers import compute_relative_error, load_photo, randn
from tests.samplers.gaussian_problem import MASK, PRIOR_STD, build_mask_data_step, denoise_gaussian_prior


def test_samples_match_gaussian_posterior_of_missing_pixels():
    sample_count = 32
    y = MASK * PRIOR_STD * randn(1, 1, 24, 24)
    task = Task(
        denoiser=denoise_gaussian_prior,
        data_step=build_mask_data_step(y),
        start=y.repeat(sample_count, 1, 1, 1),
        sample_numbers=range(sample_count),
    )
    x = run(KadkhodaieSimoncelli(beta=0.3), task).x
    missing_pixels = x[:, MASK[0] == 0]
    torch.testing.assert_close(MASK * x, y.expand_as(x), atol=1e-5, rtol=0)
    assert abs(float(missing_pixels.mean())) < 0.01
    assert float(missing_pixels.std(0).mean()) == pytest.approx(PRIOR_STD, rel=0.15)


@pytest.mark.parametrize("case", oracle.CASES)
def test_default_sampler_settings_match_posterior_of_correlated_gaussian_prior(case):
    relative_std, relative_bias = oracle.measure_std_and_bias(DEFAULT_SAMPLER, case)
    assert relative_std == pytest.approx(1, abs=0.1)
    assert relative_bias < 0.3


def test_class_defaults_reproduce_published_algorithm():
    seed = 7
    y = (MASK * load_photo(24)).double()
    start = y + 0.5 * (1 - MASK)

    def apply_box_filter(v, sigma=None):
        return torch.nn.functional.avg_pool2d(v, 3, 1, 1, count_include_pad=False)

    def draw_step_noise(step):
        return draw_normal_noise(y, (seed, 0, step))

    v = start + draw_step_noise(0)
    for t in itertools.count(1):
        u = (1 - MASK) * (apply_box_filter(v) - v) + y - MASK * v
        residual = u.norm() / math.sqrt(u.numel())
        if residual <= 0.01:
            break
        h = 0.01 * t / (1 + 0.01 * (t - 1))
        v = v + h * u + residual * math.sqrt((1 - 0.01 * h) ** 2 - (1 - h) ** 2) * draw_step_noise(t)

    task = Task(denoiser=apply_box_filter, data_step=build_mask_data_step(y), start=start, seed=seed)
    result = run(KadkhodaieSimoncelli(), task)
    assert int(result.iterations) == t
    assert compute_relative_error(result.x, y + (1 - MASK) * v) < 1e-5


@pytest.mark.parametrize(
    ("name", "value"),
    [("sigma0", -1), ("h0", 0), ("beta", 2), ("carry", 2), ("caution", 0), ("largest_step", 0), ("extrapolation", 2)],
)
def test_out_of_range_setting_is_named_in_error(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        KadkhodaieSimoncelli(**{name: value})
