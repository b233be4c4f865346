import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage

from pnp_wne import operators
from pnp_wne.priors._margin import restrict_to_window
from tests.helpers import plan_solve, randn


@pytest.mark.parametrize("sigma_shape", [(2, 1, 1, 1, 1), (2, 1, 5, 6, 7)])
def test_denoiser_acts_inside_the_window_and_a_binomial_filter_outside(sigma_shape):
    x = randn(2, 1, 5, 6, 7)
    sigma = randn(*sigma_shape, seed=1)
    window = (slice(1, 4), slice(0, 6), slice(2, 5))
    expected = x.numpy()
    for axis in (2, 3, 4):
        expected = ndimage.convolve1d(expected, [0.25, 0.5, 0.25], axis, mode="nearest")
    expected[..., *window] = (sigma * x)[..., *window]
    np.testing.assert_allclose(restrict_to_window(torch.mul, window)(x, sigma), expected, atol=1e-6)


def test_volume_is_denoised_up_to_8_voxels_beyond_the_measurement():
    operator = operators.blur(operators.psf(sigma=(1, 4, 4), shape=(5, 25, 25)), "ZYX")
    plan = plan_solve(operator, randn(1, 1, 6, 10, 10), sigma=0.1)
    assert plan.task.start.shape[2:] == (10, 36, 36)
    assert plan.task.transform_denoiser.window == (slice(0, 10), slice(5, 31), slice(5, 31))


def test_sampler_and_periodic_blur_denoise_the_whole_volume():
    psf = operators.psf(sigma=(1, 4, 4), shape=(5, 25, 25))
    y = randn(1, 1, 6, 26, 26)
    assert plan_solve(operators.blur(psf, "ZYX"), y, sigma=0.1, method="ks").task.transform_denoiser.window is None
    periodic_blur = physics.Blur(torch.from_numpy(psf).float()[None, None], "circular")
    assert plan_solve(periodic_blur, y, sigma=0.1).task.transform_denoiser.window is None
