"""HQS and ADMM, compared with deepinv and with closed-form solutions."""

from dataclasses import replace

import deepinv
import pytest
import torch

from pnp_wne.samplers import ADMM, HQS, Schedule, Task, run, unroll
from tests.helpers import add_noise, compute_relative_error, generate_asymmetric_kernel, load_photo, randn
from tests.samplers.gaussian_problem import MASK, PRIOR_STD, build_mask_data_step, denoise_gaussian_prior

NOISE_SIGMA = 0.1
DENOISER_SIGMA = 0.2


def denoise_nonlinearly(x, sigma):
    return x.lerp(torch.tanh(x.roll(1, 2) + x.roll(1, 3)) / 2, torch.as_tensor(sigma).to(x))


def run_with_constant_schedule(method_class, y, carry):
    step_count = 80
    gamma = (DENOISER_SIGMA / NOISE_SIGMA) ** 2
    schedule = Schedule.of([DENOISER_SIGMA] * step_count, [gamma] * step_count, carry)
    task = Task(denoiser=denoise_gaussian_prior, data_step=build_mask_data_step(y), start=torch.ones_like(y))
    return run(method_class(schedule=schedule, tol=1e-6), task)


@pytest.mark.parametrize(
    ("method_class", "reference_class", "carry"), [(HQS, deepinv.optim.HQS, 0), (ADMM, deepinv.optim.ADMM, 1)]
)
def test_unrolled_iterates_match_deepinv(method_class, reference_class, carry):
    operator = deepinv.physics.BlurFFT((1, 24, 24), generate_asymmetric_kernel(3, 3))
    y = add_noise(operator.A(load_photo(24)), 0.02)
    sigmas = [0.5, 0.4, 0.3, 0.2, 0.1]
    gammas = [9.0, 7.0, 5.0, 3.0, 1.0]
    reference = reference_class(
        data_fidelity=deepinv.optim.L2(),
        prior=deepinv.optim.PnP(denoise_nonlinearly),
        stepsize=gammas,
        g_param=sigmas,
        max_iter=5,
    )
    expected = reference(y, operator, init=(y, torch.zeros_like(y)))
    task = Task(denoiser=denoise_nonlinearly, data_step=lambda z, gamma: operator.prox_l2(z, y, gamma), start=y)
    x = unroll(method_class(schedule=Schedule.of(sigmas, gammas, carry)), task, 5)
    assert compute_relative_error(x, expected) < 1e-5


def test_admm_converges_to_gaussian_posterior_mean():
    y = MASK * randn(1, 1, 24, 24)
    result = run_with_constant_schedule(ADMM, y, carry=1)
    assert result.stopped
    assert result.settled
    assert compute_relative_error(result.x, y * PRIOR_STD**2 / (PRIOR_STD**2 + NOISE_SIGMA**2)) < 1e-5


def test_hqs_converges_to_gaussian_posterior_mean_with_inflated_noise_variance():
    y = MASK * randn(1, 1, 24, 24)
    result = run_with_constant_schedule(HQS, y, carry=0.3)
    expected = y * PRIOR_STD**2 / (PRIOR_STD**2 + NOISE_SIGMA**2 + DENOISER_SIGMA**2)
    assert compute_relative_error(result.x, expected) < 1e-5


def test_hqs_over_relaxes_only_during_annealing():
    y = randn(1, 1, 24, 24)
    data_step_inputs = []

    def record_input(z, gamma):
        data_step_inputs.append(z)
        return z

    schedule = Schedule.of([PRIOR_STD] * 2, [1.0] * 2, 0)
    method = HQS(schedule=replace(schedule, relaxation=torch.full_like(schedule.sigma, 0.4)))
    unroll(method, Task(denoiser=denoise_gaussian_prior, data_step=record_input, start=y), 3)
    # At sigma = PRIOR_STD the denoiser halves its input, and the third iterate is averaged with the second.
    expected = torch.stack([factor * y for factor in (1, 0.3, 0.15, 0.1125)])
    torch.testing.assert_close(torch.stack(data_step_inputs), expected)
