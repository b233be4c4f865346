"""Denoising of 2-D images."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import ReconstructionWarning, load_denoiser, solve
from tests.helpers import add_noise, compute_psnr, load_photo


def test_denoising_is_one_call_of_the_prior():
    y = add_noise(load_photo(40), 0.1)
    result = solve(physics.Denoising(), y, sigma=0.1, device="cpu", precision="float32")
    assert int(result.iterations) == 1
    torch.testing.assert_close(result.x, load_denoiser("gray")(y, 0.1), atol=1e-4, rtol=0)


def test_self_ensemble_rotates_the_sigma_map_with_the_image():
    x = load_photo(96)[..., :72] ** 3
    y = torch.tensor(np.random.default_rng(0).poisson(50 * x.numpy()) / 50)
    # With tol=0, the steps average the denoiser over all eight rotations and reflections.
    with pytest.warns(ReconstructionWarning, match="max_iter"):
        ensemble_result = solve(physics.Denoising(), y, tol=0, max_iter=8)
    assert compute_psnr(ensemble_result.x, x) > compute_psnr(solve(physics.Denoising(), y).x, x)


def test_independent_channels_have_no_crosstalk():
    photo = load_photo(48)[0, 0]
    y = add_noise(torch.stack([photo, photo.mT, torch.zeros_like(photo)]), 0.1).numpy()
    expected = solve(physics.Denoising(), y[2]).x
    np.testing.assert_allclose(solve(physics.Denoising(), y, axes="CYX").x[2], expected, atol=2e-3)
