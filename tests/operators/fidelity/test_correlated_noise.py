"""Accuracy of the data step for correlated noise, against a dense solve in the primal form."""

import pytest
import torch

from pnp_wne import operators
from pnp_wne.modalities import select_modality
from pnp_wne.operators.fidelity import _correlated_noise
from pnp_wne.planning import analyze_measurement
from tests.helpers import compute_relative_error, list_test_operators, normalize_test_problem, randn

CLOSED_FORM_NAMES = ["denoising", "periodic blur", "periodic downsampling"]
ITERATIVE_NAMES = ["gain", "open blur", "reflected blur", "open downsampling", "composed"]


def build_fidelity(name, has_missing_entries):
    build_physics, channels = list_test_operators(12, 14)[name]
    physics = build_physics()
    y = physics.A(randn(1, channels, 12, 14))
    if has_missing_entries:
        y[..., 1] = torch.nan
    problem = normalize_test_problem(physics, y, torch.float64)
    spectrum = torch.fft.fft2(randn(2, 2, seed=1, dtype=torch.float64), y.shape[2:]).abs().square() + 0.1
    spectrum[:, 0] += 30
    noise = operators.NoiseEstimate(operators.CorrelatedNoise(1e-3 * spectrum[None, None]))
    modality = select_modality(problem.operator)
    analysis = analyze_measurement(modality, problem, noise)
    covariance = modality.compute_assumed_covariance(analysis, modality.get_assumed_sigma(analysis))
    return modality.build_fidelity(analysis), covariance


def compute_dense_correction(problem, covariance, z, gamma):
    is_usable = problem.unsaturated_mask.expand_as(problem.y).flatten()
    image_basis = torch.eye(z.numel(), dtype=z.dtype).view(-1, *z.shape)
    matrix = torch.stack([problem.operator.forward(image).flatten() for image in image_basis], dim=1)[is_usable]
    dense_covariance = covariance.multiply(torch.eye(len(is_usable), dtype=z.dtype))[is_usable][:, is_usable]
    weighted_adjoint = gamma * torch.linalg.solve(dense_covariance, matrix).T
    residual = problem.y.flatten()[is_usable] - matrix @ z.flatten()
    system = weighted_adjoint @ matrix + torch.eye(z.numel())
    return torch.linalg.solve(system, weighted_adjoint @ residual).view_as(z)


def compute_prox_error(name, has_missing_entries, call_count=1):
    fidelity, covariance = build_fidelity(name, has_missing_entries)
    z = randn(*fidelity.problem.initial_image.shape, seed=2, dtype=torch.float64)
    gamma = z.new_full((1, 1, 1, 1), 10)
    memory = None
    for _ in range(call_count):
        x, memory = fidelity.prox(z, gamma, 0, memory)
    return compute_relative_error(x - z, compute_dense_correction(fidelity.problem, covariance, z, 10)), memory


@pytest.mark.parametrize("name", CLOSED_FORM_NAMES)
def test_prox_of_periodic_operator_is_exact_without_iterating(name):
    error, memory = compute_prox_error(name, has_missing_entries=False)
    assert error < 1e-9
    assert memory is None


@pytest.mark.parametrize("name", CLOSED_FORM_NAMES + ITERATIVE_NAMES)
def test_prox_with_missing_entries_converges_to_dense_solution(name, monkeypatch):
    monkeypatch.setattr(_correlated_noise, "_MIN_STEP_COUNT", 40)
    assert compute_prox_error(name, has_missing_entries=True)[0] < 1e-5


@pytest.mark.parametrize("name", ITERATIVE_NAMES)
def test_prox_is_accurate_at_default_step_count_and_improves_with_warm_start(name):
    cold_error, _ = compute_prox_error(name, has_missing_entries=False)
    warm_error, _ = compute_prox_error(name, has_missing_entries=False, call_count=2)
    assert cold_error < 0.1
    assert warm_error < cold_error / 2
