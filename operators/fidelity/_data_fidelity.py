"""Data-fidelity terms: everything that an iterative method sees of the measurement."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..noise import NoiseModel, Precision
from ..problem import NormalizedProblem
from ._bound_constrained import BoundConstrainedSolver
from ._iterative import ConjugateGradientSolver
from ._photometry import enforce_flux_conservation
from ._prox_solver import ProxSolver


@dataclass(frozen=True, kw_only=True)
class DataFidelity(ABC):
    """The data term `f(x) = 1/2 |A x - y|_W^2` in normalized units. A subclass chooses how to compute its prox.

    Attributes:
        problem: Supplies `A` and `y`.
        noise_model: The noise model.
        precision: Its inverse covariance.
        black_level: Lower bound of each channel of `x`, shape (B, C, 1, ...), with `-inf` for an unbounded channel;
            or None if the noise model implies no bound.
    """

    problem: NormalizedProblem
    noise_model: NoiseModel
    precision: Precision
    black_level: Tensor | None = None

    @abstractmethod
    def prox(
        self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Minimize `gamma f(x) + 1/2 |x - z|^2`, without reading any value on the host.

        Args:
            z: Image of shape (B, C, *spatial).
            gamma: Weight of the data term, shape (B, 1, ...).
            step: Number of denoiser calls so far.
            memory: The second value returned by the previous call, or None.

        Returns:
            The minimizer, and the warm-start state for the next call.
        """

    def compute_whitened_residual(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the residual `y - A x` on the unsaturated valid entries.

        Args:
            x: Image of shape (B, C, *spatial).

        Returns:
            The residual scaled so that its noise has the level `precision.rms_sigma` at every entry, and the
            unscaled residual. Both are zero at excluded entries.
        """
        residual = self.problem.compute_residual(x) * self.problem.unsaturated_mask
        return self.precision.whiten_residual(residual, self.problem.unsaturated_mask), residual

    def postprocess(self, x: Tensor) -> Tensor:
        """Impose the constraints of the noise model: the black level and, for photon counts, the measured flux.

        Args:
            x: The final iterate, shape (B, C, *spatial).

        Returns:
            The constrained image.
        """
        if self.black_level is None:
            return x
        shot_noise = self.noise_model.shot_noise
        if shot_noise is None:
            return x.maximum(self.black_level)
        return enforce_flux_conservation(x, self.problem, shot_noise, self.black_level)

    def limit_inner_iterations(self) -> Self:
        """Return a faster and less accurate version for trial solves, or this one if there is none."""
        return self

    def adapt_to_fitted_schedule(self) -> Self:
        """Return the fastest version that loses no quality under a prior's own annealing schedule."""
        return self


@dataclass(frozen=True, kw_only=True)
class LeastSquaresFidelity(DataFidelity):
    """Computes the prox as `z` plus a correction that depends linearly on the residual at `z`.

    Attributes:
        solver: Maps the residual to the correction.
    """

    solver: ProxSolver

    def prox(
        self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """See `DataFidelity.prox`. A saturated entry is a lower bound, which is approached by one gradient step."""
        residual = self.problem.compute_residual(z)
        correction, memory = self.solver.compute_correction(residual, gamma, step, memory)
        saturated_mask = self.problem.saturated_mask
        if saturated_mask is not None:
            correction = correction + self.problem.operator.adjoint(residual * saturated_mask)
        return z + self.problem.remove_phase(correction), memory

    def limit_inner_iterations(self) -> Self:
        """Return a version whose solver takes fewer iterations."""
        return replace(self, solver=self.solver.limit_inner_iterations())


@dataclass(frozen=True, kw_only=True)
class NormalEquationFidelity(DataFidelity):
    """Computes the prox from `A'y` and `A'A` alone, for operators whose normal operator is much faster than `A`.

    Attributes:
        solver: Solves the normal equations, with no weights.
        back_projection: `A'y`.
    """

    solver: ConjugateGradientSolver
    back_projection: Tensor

    def prox(self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """See `DataFidelity.prox`."""
        target = self.back_projection - self.problem.operator.normal(self.problem.apply_phase(z))
        correction, memory = self.solver.solve_normal_equations(target, gamma, memory)
        return z + self.problem.remove_phase(correction), memory

    def limit_inner_iterations(self) -> Self:
        """Return a version whose solver takes fewer iterations."""
        return replace(self, solver=self.solver.limit_inner_iterations())

    def adapt_to_fitted_schedule(self) -> Self:
        """Limit the inner iterations: the schedules were fitted with short, warm-started solves."""
        return self.limit_inner_iterations()


@dataclass(frozen=True, kw_only=True)
class BoundConstrainedFidelity(DataFidelity):
    """Computes the prox of a convolution subject to `x >= black_level`.

    Attributes:
        solver: Solves the constrained problem.
    """

    solver: BoundConstrainedSolver

    def prox(self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """See `DataFidelity.prox`."""
        return self.solver.prox(z, gamma, memory)
