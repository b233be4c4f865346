"""Accuracy of the proximal solvers, against dense solves and converged conjugate gradients."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from deepinv import physics

from pnp_wne import operators
from pnp_wne.modalities import select_modality
from pnp_wne.operators import Space
from pnp_wne.operators.fidelity import ConjugateGradientSolver, LeastSquaresFidelity, ProxSolver, _unknown_boundary
from pnp_wne.operators.linear import Masking
from pnp_wne.operators.linear._user_operator import flatten_measurement
from pnp_wne.samplers import run
from tests.helpers import (
    OPERATOR_NAMES,
    add_noise,
    build_test_plan,
    build_white_fidelity,
    compute_psnr,
    compute_relative_error,
    generate_asymmetric_kernel,
    generate_mask,
    generate_motion_kernel,
    list_test_operators,
    load_photo,
    normalize_test_problem,
    randn,
    simulate_problem,
)

CLOSED_FORM_NAMES = [
    "denoising",
    "inpainting",
    "gain",
    "periodic blur",
    "circular blur",
    "periodic downsampling",
    "mosaic",
    "mri",
]


@functools.cache
def build_small_operator(name, height=12, width=14):
    build_physics, channels = list_test_operators(height, width)[name]
    return build_physics(), (channels, height, width)


@functools.cache
def build_dense_matrix(operator, shape):
    basis = torch.eye(math.prod(shape)).view(-1, 1, *shape)
    return torch.stack([flatten_measurement(operator.A(image)).flatten() for image in basis], dim=1).double()


def compute_prox_error(operator, shape, gamma, steps=None, warm_start_calls=0):
    """Compute the relative error of the proximal operator, against a dense solve with deepinv's `A`."""
    problem = normalize_test_problem(operators.attach_coil_covariance(operator, False), operator.A(randn(1, *shape)))
    shape = problem.operator.space.shape
    z = randn(1, *shape, seed=1)
    true_image = randn(1, *shape, seed=2)
    problem = replace(problem, y=problem.operator.forward(true_image), phase=None)
    fidelity = build_white_fidelity(problem, is_annealed=warm_start_calls > 0)
    if steps and isinstance(fidelity.solver, ConjugateGradientSolver):
        fidelity = replace(fidelity, solver=replace(fidelity.solver, step_count=steps, step_limits=None))
    memory = None
    for _ in range(max(warm_start_calls, 1)):
        actual, memory = fidelity.prox(z, torch.full_like(problem.scale, gamma), 0, memory)
    matrix = build_dense_matrix(operator, shape) / float(problem.operator.operator_norm)
    normal_matrix = gamma * matrix.T @ matrix
    target = normal_matrix @ true_image.double().flatten() + z.double().flatten()
    expected = torch.linalg.solve(normal_matrix + torch.eye(len(normal_matrix)), target)
    return compute_relative_error(actual.flatten(), expected)


def replace_solver(fidelity, solver):
    return LeastSquaresFidelity(
        problem=fidelity.problem, noise_model=fidelity.noise_model, precision=fidelity.precision, solver=solver
    )


def use_conjugate_gradient(fidelity, step_count):
    """Replace the solver of `fidelity` by `step_count` iterations of unpreconditioned conjugate gradients."""
    operator = fidelity.problem.operator
    return replace_solver(fidelity, ConjugateGradientSolver(operator, step_count, reorthogonalize=operator.is_generic))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
@pytest.mark.parametrize("size", [(12, 14), (13, 15)])
def test_prox_with_default_iteration_count_matches_dense_solve(name, size):
    assert compute_prox_error(*build_small_operator(name, *size), 4.0) < 2e-3


@pytest.mark.parametrize("name", CLOSED_FORM_NAMES)
@pytest.mark.parametrize("gamma", [1e-3, 1e2, 1e6])
def test_closed_form_prox_matches_dense_solve_at_any_gamma(name, gamma):
    assert compute_prox_error(*build_small_operator(name, 12, 14), gamma) < 2e-4


@pytest.mark.parametrize("name", [name for name in OPERATOR_NAMES if name not in CLOSED_FORM_NAMES])
def test_iterative_prox_converges_to_dense_solve(name, monkeypatch):
    monkeypatch.setattr(_unknown_boundary, "_MIN_STEPS", 40)
    assert compute_prox_error(*build_small_operator(name, 12, 14), 300.0, steps=200) < 2e-4


@pytest.mark.parametrize("kind", ["mask", "circular", "valid", "replicate"])
def test_volume_prox_matches_dense_solve(kind, monkeypatch):
    monkeypatch.setattr(_unknown_boundary, "_MIN_STEPS", 40)
    shape = (1, 6, 7, 8)
    kernel = randn(1, 1, 3, 3, 3).abs()
    operator = physics.Inpainting(shape, generate_mask(*shape)) if kind == "mask" else physics.Blur(kernel, kind)
    assert compute_prox_error(operator, shape, 30.0) < 2e-3
    assert compute_prox_error(operator, shape, 30.0, warm_start_calls=12) < 2e-3


class DenseSolver(ProxSolver):
    """The exact solver for one small image, from the dense matrix of `A'A`."""

    def __init__(self, operator):
        self.operator = operator
        basis = torch.eye(math.prod(operator.space.shape)).view(-1, 1, *operator.space.shape)
        self.normal_matrix = torch.stack([operator.normal(image).flatten() for image in basis]).double()

    def compute_correction(self, residual, gamma, step, memory):
        target = self.operator.adjoint(residual)
        matrix = self.normal_matrix + torch.eye(target.numel()) / float(gamma)
        correction = torch.cholesky_solve(target.double().reshape(-1, 1), torch.linalg.cholesky(matrix))
        return correction.view(target.shape).to(target), None


def record_prox_errors(plan, reference_fidelity):
    """Run `plan`, and list the error of each prox relative to the exact correction, in the norm of its objective."""
    operator = plan.fidelity.problem.operator
    errors = []

    def compute_energy_norm(x, gamma):
        return float((gamma * operator.forward(x).square().sum() + x.square().sum()).sqrt())

    def apply_recorded_prox(z, gamma, step, memory):
        actual, memory = plan.fidelity.prox(z, gamma, step, memory)
        expected, _ = reference_fidelity.prox(z, gamma)
        errors.append(compute_energy_norm(actual - expected, gamma) / compute_energy_norm(expected - z, gamma))
        return actual, memory

    run(plan.method, replace(plan.task, warm_data_step=apply_recorded_prox))
    return errors


@pytest.mark.parametrize("sigma", [0.003, 0.02])
@pytest.mark.parametrize("name", ["reflected blur", "zero-padded blur", "plain coils", "composed", "stacked"])
def test_warm_started_prox_is_accurate_throughout_a_solve(name, sigma):
    plan = build_test_plan(name, length=24, sigma=sigma)
    reference_fidelity = replace_solver(plan.fidelity, DenseSolver(plan.fidelity.problem.operator))
    errors = record_prox_errors(plan, reference_fidelity)
    assert max(errors) < 0.05
    assert max(errors[-3:]) < 0.01


@pytest.mark.parametrize(("sigma", "gamma", "step"), [(0.003, 1e4, 0), (0.003, 300, 5), (0.01, 900, 0), (0.01, 15, 9)])
@pytest.mark.parametrize(
    "kernel",
    [generate_motion_kernel(19), generate_motion_kernel(15, seed=3), torch.ones(9, 9)],
    ids=["long", "short", "box"],
)
def test_unknown_boundary_prox_is_accurate_at_typical_gammas(kernel, sigma, gamma, step):
    operator = operators.blur(kernel)
    problem = normalize_test_problem(operator, add_noise(operator.A(load_photo(96)), sigma), torch.float64)
    gammas = torch.full_like(problem.scale, gamma).double()
    actual, _ = build_white_fidelity(problem, sigma).prox(problem.initial_image, gammas, step)
    # The condition number is at most gamma + 1, so this count bounds the error of the reference by 2 exp(-10).
    reference_solver = ConjugateGradientSolver(problem.operator, math.ceil(5 * math.sqrt(gamma + 1)))
    expected, _ = reference_solver.compute_correction(problem.compute_residual(problem.initial_image), gammas, 0, None)
    assert compute_relative_error(actual - problem.initial_image, expected) < 0.03


@pytest.mark.parametrize("sigma", [0.003, 0.02])
def test_default_multicoil_prox_gives_the_psnr_of_a_converged_prox(sigma):
    plan = build_test_plan("coils", length=48, sigma=sigma)
    _, _, true_image = simulate_problem("coils")

    def compute_result_psnr(fidelity):
        x = run(plan.method, replace(plan.task, warm_data_step=fidelity.prox)).x
        return compute_psnr(fidelity.problem.denormalize_image(x), true_image)

    assert compute_result_psnr(plan.fidelity) > compute_result_psnr(use_conjugate_gradient(plan.fidelity, 100)) - 0.1


def test_warm_start_reduces_the_error_of_a_truncated_prox():
    plan = build_test_plan("composed", length=24)
    fidelity = plan.fidelity.limit_inner_iterations()
    z = plan.task.start
    gamma = plan.task.per_image(300)
    expected, _ = use_conjugate_gradient(fidelity, 300).prox(z, gamma)
    memory = None
    errors = []
    for _ in range(4):
        x, memory = fidelity.prox(z, gamma, 0, memory)
        errors.append(compute_relative_error(x - z, expected - z))
    assert errors[-1] < errors[0] / 2


@pytest.mark.parametrize(
    "operator",
    [operators.blur(generate_asymmetric_kernel(9, 7)), operators.downsampling(2)],
    ids=["blur", "downsampling"],
)
def test_unknown_boundary_prox_on_reduced_grids_is_close_to_that_on_the_full_grid(operator, monkeypatch):
    y = operator.A(load_photo(256).repeat(1, 1, 3, 3)[..., :701, :650])
    problem = normalize_test_problem(operator, y)
    gamma = torch.full((1, 1, 1, 1), 100.0)
    actual, _ = build_white_fidelity(problem).prox(problem.initial_image, gamma)
    monkeypatch.setattr(_unknown_boundary, "_INFLUENCE_DISTANCE", 1000)
    expected, _ = build_white_fidelity(problem).prox(problem.initial_image, gamma)
    assert 0 < (actual - expected).abs().max() < 0.01


def test_weighted_mask_prox_has_the_exact_gamma_gradient_despite_zero_weights():
    mask = generate_mask(1, 1, 8, 8)
    weights = generate_mask(1, 1, 8, 8, observed_fraction=0.8).flip(3)
    gamma = torch.full((1, 1, 1, 1), 3.0, requires_grad=True)
    solver = select_modality(Masking(mask, Space(1, (8, 8)), mask)).build_prox_solver(gamma.detach(), weights, None)
    correction, _ = solver.compute_correction(mask, gamma, 0, None)
    correction.sum().backward()
    assert float(gamma.grad) == pytest.approx(float((mask * weights).sum()) / 16)
