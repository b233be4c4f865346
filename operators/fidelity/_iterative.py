"""The proximal step of an arbitrary linear operator."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..core import Iterate, solve_conjugate_gradient
from ..linear import LinearOperator
from ._prox_solver import ProxSolver


@dataclass(frozen=True)
class ConjugateGradientSolver(ProxSolver):
    """Solves `(A'W A + I / gamma) d = A'W r` by conjugate gradients, searching along the previous `d` first.

    The previous correction is a better warm start than the previous image: components in the null space of `A` must
    follow the denoiser at once, and a few steps would barely move them.

    The default step counts bring validation results within 0.03 dB of those with an exact solve.

    Attributes:
        operator: The unit-norm operator `A`.
        step_count: Number of conjugate gradient steps in one call.
        reduced_step_count: The number after `limit_inner_iterations`.
        step_limits: A smaller number of steps for each image, shape (B, 1, ...); or None.
        normal_spectrum: Spectrum of a circulant approximation of `A'A`, used as a preconditioner; or None.
        weights: The diagonal of `W`, which broadcasts against `y`; or None for the identity.
        reorthogonalize: Keep each direction conjugate to all earlier ones. This is worth its cost when `A` is slow.
    """

    operator: LinearOperator
    step_count: int = 22
    reduced_step_count: int = 4
    step_limits: Tensor | None = None
    normal_spectrum: Tensor | None = None
    weights: Tensor | None = None
    reorthogonalize: bool = False

    def limit_inner_iterations(self) -> Self:
        """Return a solver that takes at most `reduced_step_count` steps."""
        return replace(self, step_count=min(self.step_count, self.reduced_step_count))

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Solve for the correction `d` given the residual `r`; see `ProxSolver.compute_correction`."""
        return self.solve_normal_equations(self.operator.adjoint(self._apply_weights(residual)), gamma, memory)

    def solve_normal_equations(self, target: Tensor, gamma: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Solve `(A'W A + I / gamma) d = target`.

        Args:
            target: The right-hand side, shape (B, C, *spatial).
            gamma: Weight of the data term, shape (B, 1, ...).
            memory: The second value returned by the previous call, or None.

        Returns:
            The solution `d`, and the warm-start state: `d` and `A'W A d`, concatenated along the channels.
        """
        space = self.operator.space
        guess = None
        if memory is not None:
            previous, normal_of_previous = memory.chunk(2, dim=1)
            guess = Iterate(previous, normal_of_previous.addcdiv(previous, gamma))
        preconditioner = None if self.normal_spectrum is None else 1 / (self.normal_spectrum + 1 / gamma)
        correction, product = solve_conjugate_gradient(
            lambda x: self._apply_normal(x).addcdiv(x, gamma),
            target,
            self.step_count,
            lambda x: x if preconditioner is None else space.ifft(space.fft(x) * preconditioner),
            guess=guess,
            window=self.step_count if self.reorthogonalize else 1,
            limits=self.step_limits,
            is_matrix_learnable=self.operator.is_learnable,
        )
        return correction, torch.cat([correction, product.addcdiv(correction, gamma, value=-1)], dim=1)

    def _apply_weights(self, values: Tensor) -> Tensor:
        """Multiply measurement-domain values by `W`."""
        return values if self.weights is None else self.weights * values

    def _apply_normal(self, x: Tensor) -> Tensor:
        """Compute `A'W A x`."""
        if self.weights is None:
            return self.operator.normal(x)
        return self.operator.adjoint(self.weights * self.operator.forward(x))
