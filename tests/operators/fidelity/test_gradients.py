"""Gradients of the proximal solvers with respect to the operator and the weight of the data term."""

import pytest
import torch
from deepinv import physics

from pnp_wne.operators.core import Space
from pnp_wne.operators.fidelity import _unknown_boundary
from pnp_wne.operators.fidelity._bound_constrained import BoundConstrainedSolver
from pnp_wne.operators.fidelity._closed_form import ClosedFormSolver, WeightedMaskSolver
from pnp_wne.operators.fidelity._missing_data import MissingDataSolver
from pnp_wne.operators.fidelity._preconditioner import compute_circulant_spectrum
from pnp_wne.operators.fidelity._unknown_boundary import UnknownBoundarySolver
from pnp_wne.operators.linear import Convolution, Masking, convert_physics
from tests.helpers import generate_mask, randn
from tests.operators.gradient_checks import assert_gradients_match_finite_differences

SPACE = Space(1, (12, 14))
LIKE = torch.empty(1, 0, dtype=torch.float64)
KERNEL = randn(1, 1, 3, 3, dtype=torch.float64).abs() + 0.1
GAIN = randn(1, *SPACE.shape, seed=1, dtype=torch.float64).abs() + 0.5
SIGMA = torch.full((1, 1, 1, 1), 0.02, dtype=torch.float64)
GAMMA = torch.full_like(SIGMA, 30)


def compute_correction(solver, data_size):
    residual = randn(1, 1, *data_size, seed=2, dtype=torch.float64)
    return {"correction": solver.compute_correction(residual, GAMMA, 0, None)[0]}


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("solver_name", ["closed form", "unknown boundary", "missing data"])
def test_convolution_solver_gradient_matches_finite_differences(solver_name, factor):
    def compute_outputs(kernel):
        operator = Convolution(kernel, SPACE, factor, solver_name == "closed form", LIKE)
        missing = generate_mask(1, 1, *operator.output_shape).bool()
        solvers = {
            "closed form": ClosedFormSolver(operator),
            "unknown boundary": UnknownBoundarySolver(operator, SIGMA),
            "missing data": MissingDataSolver(operator, SIGMA, missing),
        }
        return compute_correction(solvers[solver_name], operator.output_shape)

    assert_gradients_match_finite_differences(compute_outputs, KERNEL)


def test_unknown_boundary_gradient_on_reduced_grids_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(_unknown_boundary, "_INFLUENCE_DISTANCE", 2)

    def compute_outputs(kernel):
        operator = Convolution(kernel, Space(1, (48, 48)), 1, False, LIKE)
        return compute_correction(UnknownBoundarySolver(operator, SIGMA), operator.output_shape)

    assert_gradients_match_finite_differences(compute_outputs, KERNEL)


def test_unknown_boundary_gradient_at_an_identity_kernel_matches_finite_differences():
    def compute_outputs(kernel):
        operator = Convolution(kernel, SPACE, 1, False, LIKE)
        solver = UnknownBoundarySolver(operator, SIGMA)
        residual = randn(1, 1, *operator.output_shape, dtype=torch.float64)
        # Physical units cancel the norm, which is not differentiable where all frequencies have the same gain.
        norm = operator.operator_norm
        return {"correction": solver.compute_correction(residual / norm, GAMMA * norm.square(), 0, None)[0]}

    assert_gradients_match_finite_differences(
        compute_outputs, torch.nn.functional.pad(LIKE.new_ones(1, 1, 1, 1), [1] * 4)
    )


def test_weighted_mask_solver_gradient_matches_finite_differences():
    def compute_outputs(gain):
        solver = WeightedMaskSolver(Masking(gain, SPACE, LIKE), generate_mask(1, *SPACE.shape).double())
        return compute_correction(solver, SPACE.size)

    assert_gradients_match_finite_differences(compute_outputs, GAIN)


def test_bound_constrained_solver_gradient_matches_finite_differences():
    space = Space(1, (6, 8, 8))
    z = randn(1, *space.shape, dtype=torch.float64)

    def compute_outputs(kernel):
        operator = Convolution(kernel, space, 1, True, LIKE, measured=(4, 6, 6))
        y = randn(1, 1, 4, 6, 6, seed=1, dtype=torch.float64)
        solver = BoundConstrainedSolver(operator, y, torch.ones_like(y), y > 1, torch.zeros_like(z))
        x, memory = solver.prox(z, GAMMA[None], None)
        return {"x": solver.prox(x, GAMMA[None], memory)[0], "dc_energy_loss": operator.dc_energy_loss}

    assert_gradients_match_finite_differences(compute_outputs, randn(1, 1, 3, 3, 3, dtype=torch.float64).abs())


def test_preconditioner_gradient_matches_finite_differences_after_access_without_grad_mode():
    def compute_outputs(gain):
        blur = physics.Blur(KERNEL, "circular")
        shaded_blur = physics.LinearPhysics(
            A=lambda x, **_: gain * blur.A(x), A_adjoint=lambda y, **_: blur.A_adjoint(gain * y)
        )
        operator, _ = convert_physics(shaded_blur, GAIN, LIKE)
        with torch.no_grad():
            compute_circulant_spectrum(operator)
        return {"spectrum": compute_circulant_spectrum(operator)}

    assert_gradients_match_finite_differences(compute_outputs, GAIN)
