"""`Result.doubts`, `converged` and `misfit`."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import Doubt, ReconstructionWarning, operators, sample, samplers, simulation, solve
from pnp_wne.api import solve_with_options
from pnp_wne.planning import SolveOptions
from tests.helpers import add_noise, generate_mask, generate_motion_kernel, load_photo, simulate_problem

IMAGE = load_photo(32)
MASK = generate_mask(32, 32)

INVALID_DENOISERS = {
    "random": lambda x, sigma: torch.rand_like(x),
    "zero": lambda x, sigma: torch.zeros_like(x),
    "negative": lambda x, sigma: 1 - x.clamp(0, 1),
    "blind random": lambda x: x.clamp(0, 1) + 0.3 * torch.randn_like(x),
}


def collect_doubts(*arguments, function=solve, **options):
    """Return the doubts of the first image, and check that each has one warning that is attributed to the caller."""
    with pytest.warns(ReconstructionWarning) as warnings:
        doubts = function(*arguments, **options).doubts[0]
    expected_warnings = [(f"The result may be wrong: {doubt.value}.", __file__) for doubt in doubts]
    assert [(str(warning.message), warning.filename) for warning in warnings] == expected_warnings
    return doubts


@pytest.mark.parametrize(("image_length", "kernel_length", "seed"), [(76, 13, 3), (72, 9, 0), (128, 9, 3), (128, 9, 5)])
def test_flipped_kernel_is_reported_and_the_true_kernel_is_not(image_length, kernel_length, seed):
    kernel = generate_motion_kernel(kernel_length, seed)
    y = add_noise(operators.blur(kernel).A(load_photo(image_length)), 0.005)
    assert solve(operators.blur(kernel), y).doubts == ((),)
    assert Doubt.FLIPPED_KERNEL in collect_doubts(operators.blur(kernel.flip(2, 3)), y)


def test_periodic_operator_on_non_periodic_data_is_reported():
    kernel = generate_motion_kernel(15)
    y = add_noise(operators.blur(kernel).A(load_photo(110)), 0.005)
    assert Doubt.NOT_PERIODIC in collect_doubts(physics.BlurFFT(y.shape[1:], kernel), y)


def test_inverted_mask_is_reported():
    hole_mask = torch.zeros(32, 32)
    hole_mask[10:15, 4:28] = 1
    assert Doubt.INVERTED_MASK in collect_doubts(operators.inpainting(1 - MASK), IMAGE * MASK)
    assert Doubt.INVERTED_MASK in collect_doubts(operators.inpainting(hole_mask), IMAGE)
    assert Doubt.INVERTED_MASK in collect_doubts(operators.inpainting(hole_mask), IMAGE, function=sample, n=2)


@pytest.mark.parametrize(
    ("scale", "sigma", "expected"), [(255, 0.03, Doubt.SIGMA_TOO_SMALL), (1, 7.65, Doubt.SIGMA_TOO_LARGE)]
)
def test_sigma_in_the_wrong_units_is_reported(scale, sigma, expected):
    operator = operators.blur(generate_motion_kernel(9))
    y = scale * add_noise(operator.A(load_photo(64)), 0.03)
    assert expected in collect_doubts(operator, y, sigma=sigma)


def test_tensor_batch_has_one_tuple_of_doubts_per_image():
    masks = torch.stack([MASK, 1 - MASK])[:, None]
    with pytest.warns(ReconstructionWarning, match=r"Image \[1\] of the batch"):
        result = solve(operators.inpainting(masks), (IMAGE * MASK).repeat(2, 1, 1, 1))
    assert result.doubts == ((), (Doubt.INVERTED_MASK,))


def test_numpy_image_has_a_flat_tuple_of_doubts():
    operator = operators.inpainting(MASK)
    y = IMAGE[0, 0].numpy()
    assert solve(operator, y).doubts == ()
    assert sample(operator, y, n=2).doubts == ()
    with pytest.warns(ReconstructionWarning):
        assert solve(operator, y, max_iter=2).doubts == (Doubt.MAX_ITER,)


@pytest.fixture(scope="module")
def noisy_motion_blur():
    operator = operators.blur(generate_motion_kernel(9))
    return operator, add_noise(operator.A(load_photo(96)), 0.03)


@pytest.mark.parametrize(
    "options",
    [{"denoiser": "noise2noise", "strength": 0.1}, {"denoiser": "noise2noise", "strength": 0.3}, {"sigma": 0.01}],
    ids=["strength 0.1", "strength 0.3", "small sigma"],
)
def test_noise_amplification_is_reported(noisy_motion_blur, options):
    assert collect_doubts(*noisy_motion_blur, **options)


def test_misfit_map_of_a_correct_result_has_about_unit_variance(noisy_motion_blur):
    operator, y = noisy_motion_blur
    result = solve(operator, y)
    assert result.converged
    assert result.misfit_map.shape == y.shape
    assert 0.75 < result.misfit_map.std() < 1.1


def test_structured_residual_is_reported_although_its_rms_is_within_the_limit():
    def add_stripes(x, sigma):
        return x + 0.28 * x.std() * torch.sin(torch.arange(x.shape[-1]) / 3) * 2**0.5

    y = add_noise(load_photo(64), 0.02)
    assert Doubt.MISFIT in collect_doubts(physics.Denoising(), y, add_stripes, sigma=0.02)


@pytest.mark.parametrize("denoiser_name", INVALID_DENOISERS)
@pytest.mark.parametrize("method", ["hqs", "admm", "ks", pytest.param(samplers.KadkhodaieSimoncelli(), id="paper ks")])
@pytest.mark.parametrize("name", ["inpainting", "periodic blur"])
def test_invalid_denoiser_does_not_converge(name, method, denoiser_name):
    operator, y, _ = simulate_problem(name, 24)
    with pytest.warns(ReconstructionWarning):
        assert not solve(operator, y, INVALID_DENOISERS[denoiser_name], method=method, sigma=0.02).converged


GAUSSIAN_KERNEL = torch.tensor(simulation.build_gaussian_kernel(1.2, 1.2, 0, 7)).float()[None, None]


@pytest.mark.parametrize("sigma", [None, operators.PoissonGaussian(gain=1.0)], ids=["estimated", "specified"])
@pytest.mark.parametrize(
    "operator",
    [physics.Denoising(), physics.Blur(GAUSSIAN_KERNEL, "circular"), operators.blur(GAUSSIAN_KERNEL)],
    ids=["denoising", "periodic blur", "unknown boundary"],
)
def test_misfit_under_poisson_noise_is_the_residual_rms_of_the_returned_image(operator, sigma):
    # Bright sources on a dark background make the photometric post-processing change the image substantially.
    # They are wider than a pixel, because denoising would copy isolated peaks and exclude them from the misfit.
    point_sources = torch.zeros(1, 1, 48, 48)
    point_sources[..., 8::15, 9::14] = 5000
    x = 100 * load_photo(48) ** 3 + physics.Blur(GAUSSIAN_KERNEL, "circular").A(point_sources)
    y = torch.tensor(np.random.default_rng(0).poisson(operator.A(x).clamp_min(0).numpy())).float()
    # The operator can be applied only to an image that includes the unmeasured margin.
    result = solve_with_options(operator, y, None, SolveOptions(sigma=sigma), whole_domain=True)
    assert isinstance(result.noise, operators.PoissonGaussian)
    assert int(result.bad_pixels) == 0
    expected = (operator.A(result.x) - y).square().mean().sqrt()
    assert float(result.misfit) == pytest.approx(float(expected), rel=1e-4)
    assert float(solve(operator, y, sigma=sigma).misfit) == pytest.approx(float(expected), rel=1e-3)
