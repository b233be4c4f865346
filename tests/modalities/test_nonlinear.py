"""A plain deepinv `Physics`: nonlinear, linear, or not differentiable."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from deepinv.physics import BlurFFT, Physics, SpatialUnwrapping, compose, stack

from pnp_wne import Reconstructor, load_denoiser, operators, sample, solve
from pnp_wne.planning import DEFAULT_SAMPLER
from tests.helpers import add_noise, compute_psnr, generate_motion_kernel, load_photo, plan_solve, randn

X = load_photo(32)
BLUR = BlurFFT((1, 32, 32), generate_motion_kernel(5))
SATURATING_BLUR = Physics(A=lambda x: (2 * BLUR.A(x)).tanh())
Y = add_noise(SATURATING_BLUR.A(X), 0.01)


def test_saturating_blur_matches_the_inverted_response():
    result = solve(SATURATING_BLUR, Y)
    assert compute_psnr(result.x, X) > compute_psnr(solve(BLUR, Y.clamp(max=0.995).atanh() / 2).x, X) - 0.5
    assert float(result.sigma) == pytest.approx(0.01, rel=0.4)
    assert float(result.misfit) == pytest.approx(float((SATURATING_BLUR.A(result.x) - Y).square().mean().sqrt()), 1e-3)


def test_prox_satisfies_the_optimality_condition():
    plan = plan_solve(SATURATING_BLUR, Y, sigma=0.01)
    z = add_noise(plan.task.start, 0.05).detach()
    gamma = torch.full((1, 1, 1, 1), 10.0)
    memory = None
    with torch.no_grad():
        for step in range(4):
            x, memory = plan.fidelity.prox(z, gamma, step, memory)
    x.requires_grad_()
    objective = gamma * plan.analysis.problem.compute_residual(x).square().sum() + (x - z).square().sum()
    assert torch.autograd.grad(objective, x)[0].norm() < 1e-2 * (x - z).norm()


def test_result_follows_the_units_of_the_operator():
    expected = solve(SATURATING_BLUR, Y, sigma=0.01, precision="float32").x
    physics = Physics(A=lambda x: 1e-6 * SATURATING_BLUR.A(x / 4096) + 1e-6)
    actual = solve(physics, 1e-6 * Y + 1e-6, sigma=1e-8, precision="float32").x
    torch.testing.assert_close(actual / 4096, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "sigma",
    [
        torch.linspace(0.005, 0.02, 32).expand(1, 1, 32, 32),
        operators.PoissonGaussian(gain=1e-4, read=0.007),
        operators.CorrelatedNoise(1e-4 * (1 + 0.5 * np.cos(2 * np.pi * np.fft.fftfreq(32)))[None]),
    ],
    ids=["map", "photons", "spectrum"],
)
def test_noise_models_and_missing_entries_are_accepted(sigma):
    y = Y.clone()
    y[..., 10, 5:15] = torch.nan
    result = solve(SATURATING_BLUR, y, sigma=sigma)
    assert compute_psnr(result.x, X) > compute_psnr(BLUR.A(X), X) + 4
    assert result.bad_pixels == 10


@pytest.mark.parametrize("linear", [BLUR, operators.downsampling(2), operators.blur(np.ones((3, 5)))], ids=range(3))
def test_linear_operator_takes_the_fast_path(linear):
    y = add_noise(linear.A(X), 0.01)
    plan = plan_solve(Physics(A=linear.A), y, sigma=0.01)
    assert type(plan.modality) is type(plan_solve(linear, y, sigma=0.01).modality)
    assert plan.modality.operator.space.size == (32, 32)


def test_clipping_beyond_unit_amplitude_is_not_taken_for_linear():
    physics = Physics(A=lambda x: x.clamp(-1000, 1000))
    plan = plan_solve(physics, physics.A(1500 * X), sigma=1)
    assert isinstance(plan.modality.operator, operators.LinearizedOperator)


def test_stacked_exposures_recover_the_clipped_range():
    physics = stack(Physics(A=lambda x: (4 * x).clamp(0, 1)), compose(BLUR, Physics(A=torch.tanh)))
    assert compute_psnr(solve(physics, add_noise(physics.A(X), 0.01), sigma=0.01).x, X) > 29


def test_start_gives_the_shape_and_selects_the_branch():
    physics = Physics(A=lambda x: x.square().flatten(1))
    y = physics.A(X + 0.5)
    with pytest.raises(ValueError, match="image shape of Physics is unknown"):
        solve(physics, y)
    assert compute_psnr(solve(physics, y, sigma=0, start=-torch.ones_like(X)).x, -X - 0.5) > 40


def test_sample_mean_deblurs():
    assert (
        compute_psnr(sample(SATURATING_BLUR, Y, n=1, sigma=0.01, method=replace(DEFAULT_SAMPLER, beta=0.8)).mean, X)
        > compute_psnr(BLUR.A(X), X) + 2
    )


def test_gradient_of_an_operator_parameter_matches_finite_differences():
    x = load_photo(16)
    y = add_noise((2 * x).tanh(), 0.02)
    model = Reconstructor(load_denoiser("grey").requires_grad_(False), sigma=0.02, max_iter=2)

    def compute_loss(gain):
        return (model(y, Physics(A=lambda image: (gain * image).tanh())) - x).square().mean()

    gain = torch.tensor(2.4, requires_grad=True)
    compute_loss(gain).backward()
    with torch.no_grad():
        expected = (compute_loss(gain + 0.02) - compute_loss(gain - 0.02)) / 0.04
    assert float(gain.grad) == pytest.approx(float(expected), rel=0.05)


@pytest.mark.parametrize(
    "physics",
    [
        Physics(A=lambda x: torch.from_numpy(np.tanh(x.numpy()))),
        Physics(A=lambda x: x.detach().tanh()),
        Physics(A=lambda x: (16 * x).round()),
        Physics(A=lambda x: x + 3 * x.detach().square()),
        SpatialUnwrapping(threshold=0.4),
    ],
    ids=["numpy", "detached", "rounding", "partly detached", "modulo"],
)
def test_operator_that_is_not_differentiable_is_rejected(physics):
    with pytest.raises(ValueError, match="not differentiable"):
        solve(physics, physics.A(X + 0.01 * randn(*X.shape)))
