"""The proximal step of a nonlinear least-squares term."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..core import Iterate, dot, solve_conjugate_gradient
from ..fidelity import DataFidelity
from ..linear import Jacobian
from ..noise import CirculantMatrix
from ._nonlinear_problem import NonlinearProblem

_MAX_BACKTRACKING_STEP_COUNT = 6
_BACKTRACKING_FACTOR = 0.4
# A step may raise the objective by this fraction, so that rounding does not decide whether it is accepted.
_OBJECTIVE_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class GaussNewtonFidelity(DataFidelity):
    """Minimizes `gamma/2 |f(x) - target|_W^2 + 1/2 |x - z|^2` locally, by damped Gauss-Newton steps.

    Each step solves `(J'W J + I / gamma) d = J'W (target - f(x) + J (x - z))` by conjugate gradients, and moves `x`
    toward `z + d` as far as the objective decreases (Nocedal and Wright, Numerical Optimization, section 10.3). The
    line search also keeps `x` where `f` is finite. It reads one flag on the host for each trial.

    Attributes:
        problem: The problem.
        function: `f`, on normalized images.
        target: The measurement, in the units of `f`.
        weights: The diagonal of `W`, which broadcasts against `target` and is zero at the entries to ignore.
        inverse_covariance: A further factor of `W` for correlated noise, or None. `weights` must then be binary.
        normal_spectrum: Spectrum of a circulant approximation of `J'W J`, used as a preconditioner; or None.
        step_count: Number of Gauss-Newton steps in one call.
        inner_step_count: Number of conjugate gradient steps in each.
    """

    problem: NonlinearProblem
    function: Callable[[Tensor], Tensor]
    target: Tensor
    weights: Tensor
    inverse_covariance: CirculantMatrix | None = None
    normal_spectrum: Tensor | None = None
    step_count: int
    inner_step_count: int

    def prox(self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """See `DataFidelity.prox`. The warm-start state is the result and its correction, joined along the channels."""
        if memory is None:
            previous_x = self.problem.reference_image
            previous_correction = torch.zeros_like(z)
        else:
            previous_x, previous_correction = memory.chunk(2, dim=1)
        objective = self._compute_objective(previous_x, z, gamma)
        x, objective = self._search_line(previous_x, objective, z + previous_correction, z, gamma)
        for _ in range(self.step_count):
            x, objective = self._search_line(x, objective, z + self._solve_linearized(x, z, gamma), z, gamma)
        return x, torch.cat([x, x - z], dim=1)

    def limit_inner_iterations(self) -> Self:
        """Return a version that takes one Gauss-Newton step in each call."""
        return replace(self, step_count=1)

    def _apply_weights(self, values: Tensor) -> Tensor:
        """Multiply measurement-domain values by `W`."""
        weighted = self.weights * values
        return (
            weighted if self.inverse_covariance is None else self.weights * self.inverse_covariance.multiply(weighted)
        )

    @torch.no_grad()
    def _compute_objective(self, x: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """Compute twice the objective for each image; infinite outside the domain of `f`."""
        residual = self.target - self.function(x)
        objective = gamma * dot(residual, self._apply_weights(residual)) + dot(x - z, x - z)
        return objective.nan_to_num(torch.inf, torch.inf)

    def _search_line(
        self, x: Tensor, objective: Tensor, proposal: Tensor, z: Tensor, gamma: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Move each image toward `proposal` by the longest trial step that does not raise its `objective`."""
        step_size = torch.ones_like(objective)
        for _ in range(_MAX_BACKTRACKING_STEP_COUNT):
            trial = x.lerp(proposal, step_size)
            trial_objective = self._compute_objective(trial, z, gamma)
            is_accepted = trial_objective <= (1 + _OBJECTIVE_TOLERANCE) * objective
            if is_accepted.all():
                return trial, trial_objective
            step_size = torch.where(is_accepted, step_size, _BACKTRACKING_FACTOR * step_size)
        return trial.where(is_accepted, x), trial_objective.where(is_accepted, objective)

    def _solve_linearized(self, x: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """Return the correction `d` of `z` for `f` linearized at `x`. The search starts along `x - z`."""
        space = self.problem.operator.space
        jacobian = Jacobian(self.function, x)

        def apply_system(u: Tensor) -> Tensor:
            return jacobian.adjoint(self._apply_weights(jacobian.forward(u))).addcdiv(u, gamma)

        def precondition(u: Tensor) -> Tensor:
            return u if self.normal_spectrum is None else space.ifft(space.fft(u) / (self.normal_spectrum + 1 / gamma))

        correction = x - z
        product = apply_system(correction)
        gradient = jacobian.adjoint(self._apply_weights(self.target - jacobian.value))
        return solve_conjugate_gradient(
            apply_system,
            gradient + product - correction / gamma,
            self.inner_step_count,
            precondition,
            guess=Iterate(correction, product),
            window=self.inner_step_count,
        ).x
