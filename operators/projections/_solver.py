"""The data step of tomography."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..core import Iterate, solve_conjugate_gradient
from ..fidelity import ProxSolver
from ..linear import LinearOperator
from ._stripes import StripeModel


@dataclass(frozen=True, kw_only=True)
class ProjectionSolver(ProxSolver):
    """Solves `(A'W A + I / gamma) d = A'W r` by conjugate gradients, with a ramp filter as the preconditioner.

    `W` is the inverse covariance of the noise and the stripes, whose variances are estimated again from each `r`.

    Attributes:
        operator: The unit-norm operator `A`.
        weights: The relative inverse variance of the independent noise, shape (B, C, views, detector).
        stripe_model: The distribution of the stripes, or None if there are none.
        trend_basis: Orthonormal functions along the detector, shape (detector, K), whose variation between the views
            `W` ignores, because matter outside the domain contributes to it; or None.
        is_transposed: The data of `operator` is (B, C, detector, views).
        normal_spectrum: The nonzero eigenvalues of `A'A` at each frequency of `operator.space.fft`.
        support_mask: 1 at the pixels that `A` reads, and 0 elsewhere.
        step_count: Number of steps in one call.
    """

    operator: LinearOperator
    weights: Tensor
    stripe_model: StripeModel | None
    trend_basis: Tensor | None
    is_transposed: bool
    normal_spectrum: Tensor
    support_mask: Tensor
    step_count: int

    def _transpose(self, values: Tensor) -> Tensor:
        """Convert the layout of the data to (B, C, views, detector), or back."""
        return values.mT if self.is_transposed else values

    def _subtract_trends(self, sinograms: Tensor) -> Tensor:
        """Remove the span of `trend_basis` from the included entries of each view. This map is self-adjoint."""
        if self.trend_basis is None:
            return sinograms
        is_included = self.weights > 0
        sinograms = sinograms * is_included
        trends = sinograms @ self.trend_basis
        # The domain can represent the mean trend, and that determines the contrast of large regions.
        return (sinograms - (trends - trends.mean(2, keepdim=True)) @ self.trend_basis.T) * is_included

    def subtract_structured_noise(self, residual: Tensor) -> Tensor:
        """Subtract the trends and the estimated stripes from a `residual` in the layout of the data."""
        sinograms = self._subtract_trends(self._transpose(residual))
        if self.stripe_model is not None:
            sinograms = self.stripe_model.estimate_precision(self.weights, sinograms).subtract_stripes(sinograms)
        return self._transpose(sinograms)

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """See `ProxSolver.compute_correction`. The state is the correction, which the next call searches along."""
        operator = self.operator
        apply_weights: Callable[[Tensor], Tensor] = self.weights.mul
        if self.stripe_model is not None:
            sinograms = self._subtract_trends(self._transpose(residual))
            apply_weights = self.stripe_model.estimate_precision(self.weights, sinograms).multiply

        def back_project(values: Tensor) -> Tensor:
            weighted = apply_weights(self._subtract_trends(self._transpose(values)))
            return operator.adjoint(self._transpose(self._subtract_trends(weighted)))

        def apply_system(x: Tensor) -> Tensor:
            return back_project(operator.forward(x)).addcdiv(x, gamma)

        preconditioner = (self.normal_spectrum + 1 / gamma).reciprocal()
        solution = solve_conjugate_gradient(
            apply_system,
            back_project(residual),
            self.step_count,
            lambda x: self.support_mask * operator.space.ifft(operator.space.fft(x) * preconditioner),
            guess=None if memory is None else Iterate(memory, apply_system(memory)),
        )
        return solution.x, solution.x
