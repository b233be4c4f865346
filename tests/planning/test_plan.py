"""How the options of `solve` and the class of the method determine the plan."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import operators, samplers, simulation, solve
from tests.helpers import compute_psnr, simulate_problem


class PlainAlternation(samplers.Splitting):
    """Alternates the data step and the denoiser, with no momentum and no averaging."""

    def step(self, task, state, index):
        sigma, gamma, _ = self.plan.get_row(index, state.x)
        x = task.denoise(task.data_step(state.x, gamma), sigma, index)
        residuals = samplers.rms(x - state.x)
        done, settled = self.check_convergence(residuals, sigma, *self.compute_averaging_weight(index, x))
        return samplers.SplitState(x=x, residuals=residuals, done=done, settled=settled, noisy=x, dual=state.dual)


class SubclassedHQS(samplers.HQS):
    pass


class SubclassedADMM(samplers.ADMM):
    pass


def simulate_poisson_deblurring():
    """Return a blur, its photon counts and their noise model. The point sources trigger the photometric refinement."""
    x = torch.full((1, 1, 40, 40), 5.0)
    x[..., 8::11, 9::10] = 2e4
    operator = operators.blur(simulation.build_gaussian_kernel(1.2, 1.2, 0, 7))
    y = torch.tensor(np.random.default_rng(0).poisson(operator.A(x).numpy())).float()
    return operator, y, operators.PoissonGaussian(gain=1.0)


def simulate_multi_coil_mri():
    """Return a SENSE operator, its measurement and the noise level. Its data step is an iterative solve."""
    operator, y, _ = simulate_problem("coils", 24)
    return operator, y, 0.02


def simulate_denoising():
    """Return the identity, a noisy image and the noise level. HQS solves this in a single pass."""
    _, y, _ = simulate_problem("denoising", 24)
    return physics.Denoising(), y, 0.02


@pytest.mark.parametrize(
    ("parent_class", "subclass"), [(samplers.HQS, SubclassedHQS), (samplers.ADMM, SubclassedADMM)], ids=["HQS", "ADMM"]
)
@pytest.mark.parametrize("simulate", [simulate_poisson_deblurring, simulate_multi_coil_mri, simulate_denoising])
def test_empty_subclass_gives_the_result_of_its_parent(simulate, parent_class, subclass):
    operator, y, sigma = simulate()
    expected = solve(operator, y, method=parent_class(), sigma=sigma, device="cpu")
    result = solve(operator, y, method=subclass(), sigma=sigma, device="cpu")
    assert torch.equal(result.x, expected.x)
    assert torch.equal(result.residuals, expected.residuals)


@pytest.mark.parametrize("name", ["periodic blur", "composed"])
def test_custom_splitting_method_runs_with_the_schedule_of_the_prior(name):
    operator, y, x = simulate_problem(name)
    result = solve(operator, y, method=PlainAlternation(), sigma=0.02)
    assert result.method == "PlainAlternation"
    assert result.converged
    assert compute_psnr(result.x, x) > compute_psnr(solve(operator, y, sigma=0.02).x, x) - 1


@pytest.mark.parametrize("name", ["inpainting", "periodic blur"])
@pytest.mark.parametrize("method", ["hqs", "admm"])
def test_smaller_tolerance_takes_more_steps_and_preserves_accuracy(name, method):
    operator, y, x = simulate_problem(name, 64)
    default_result = solve(operator, y, method=method, sigma=0.02)
    result = solve(operator, y, method=method, sigma=0.02, tol=3e-4)
    assert result.iterations > default_result.iterations
    assert result.residuals[-1] <= 3e-4
    assert compute_psnr(result.x, x) > compute_psnr(default_result.x, x) - 0.2


def test_larger_strength_gives_a_smoother_image():
    operator, y, _ = simulate_problem("periodic blur")

    def compute_total_variation(strength):
        return solve(operator, y, strength=strength).x.diff().abs().mean()

    assert compute_total_variation(2) < compute_total_variation(0.5)
