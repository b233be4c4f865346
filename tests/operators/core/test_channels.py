import numpy as np
import pytest
import torch

from pnp_wne import sample, samplers, solve
from tests.helpers import add_noise, compute_relative_error, simulate_problem

CHANNELWISE_OPERATOR_NAMES = ["denoising", "inpainting", "open blur", "reflected blur", "open downsampling"]


@pytest.mark.parametrize("name", CHANNELWISE_OPERATOR_NAMES)
def test_split_channels_match_separate_solves_despite_different_scales(name):
    operator, y, _ = simulate_problem(name, 24)
    channels = (y, add_noise(y.flip(3), 0.05, 1) / 50)
    batch = torch.cat(channels, dim=1).repeat(2, 1, 1, 1)
    joint = solve(operator, batch, precision="float32")
    separate = [solve(operator, channel, precision="float32") for channel in channels]
    for index, result in enumerate(separate):
        assert compute_relative_error(joint.x[1, index], result.x[0, 0]) < 1e-4
    rms_sigma = float(separate[0].sigma.hypot(separate[1].sigma)) / 2**0.5
    assert float(joint.sigma[1]) == pytest.approx(rms_sigma, rel=1e-4)
    assert joint.residuals.shape == (int(joint.iterations.max()), 2)
    restarted = solve(operator, batch, sigma=joint.noise, start=joint.x)
    torch.testing.assert_close(restarted.sigma, joint.sigma)


@pytest.mark.parametrize("name", CHANNELWISE_OPERATOR_NAMES)
def test_identical_rgb_channels_are_solved_as_grayscale(name):
    operator, y, _ = simulate_problem(name, 24)
    gray = y[0, 0].numpy()
    rgb = np.dstack([gray] * 3)
    np.testing.assert_array_equal(solve(operator, rgb).x, np.dstack([solve(operator, gray).x] * 3))
    # Only the shape is tested, so a sampler with large steps suffices.
    fast_sampler = samplers.KadkhodaieSimoncelli(h0=0.5, beta=1)
    assert sample(operator, rgb, n=2, sigma=0.02, method=fast_sampler).std.shape[2] == 3
