"""Exact proximal solvers for operators that a fast transform diagonalizes."""

from dataclasses import dataclass

from torch import Tensor

from ..linear import LinearOperator, Masking
from ._prox_solver import ProxSolver


@dataclass(frozen=True)
class ClosedFormSolver(ProxSolver):
    """The solver for an operator whose `apply_regularized_inverse` is exact.

    Attributes:
        operator: The operator `A`.
    """

    operator: LinearOperator

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        """Compute the exact correction, without warm-start state. See `ProxSolver.compute_correction`."""
        return self.operator.apply_regularized_inverse(residual, gamma), None


@dataclass(frozen=True)
class WeightedMaskSolver(ProxSolver):
    """The solver for a diagonal operator and a weighted data term, in which each weight multiplies `gamma`.

    Attributes:
        operator: The operator `A`.
        weights: Non-negative weight of each squared residual. It broadcasts against the data.
    """

    operator: Masking
    weights: Tensor

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        """Compute `(A' W A + I / gamma)^-1 A' W residual` exactly. See `ProxSolver.compute_correction`."""
        return self.operator.apply_regularized_inverse(residual, gamma * self.weights), None
