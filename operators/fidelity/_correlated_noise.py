"""The proximal solver for stationary, spatially correlated noise."""

from torch import Tensor

from ..core import Iterate, broadcast_per_image, solve_conjugate_gradient
from ..linear import LinearOperator
from ..noise import CirculantMatrix
from ._prox_solver import ProxSolver
from ._unknown_boundary import InnerIterationLimits

# The last steps of a schedule need this many iterations to follow the spectrum, even at a high noise level.
_MIN_STEP_COUNT = 6


class CorrelatedNoiseSolver(ProxSolver):
    """Computes the correction in its dual form, `d = A' (A A' + C / gamma)^-1 r`, on the usable entries of `r`.

    The primal form needs the inverse of the covariance `C` of the usable entries, which is not circulant if any entry
    is excluded. The dual form needs only products with `C`. Conjugate gradients solve it with a circulant
    preconditioner, and the norm of the error that they minimize bounds the error of `d`.

    Args:
        operator: The unit-norm operator `A`.
        covariance: `C`, in units of `sigma^2`.
        gram: A circulant approximation of `A A'`.
        usable_mask: True at the entries that the data term includes; broadcasts against the data.
        sigma: The noise level to which `gamma` refers, one per image. It determines the iteration counts.
        is_circulant: `gram` is exact and every entry is usable, so that the preconditioner is the closed form.
    """

    def __init__(
        self,
        operator: LinearOperator,
        *,
        covariance: CirculantMatrix,
        gram: CirculantMatrix,
        usable_mask: Tensor,
        sigma: Tensor,
        is_circulant: bool,
    ) -> None:
        """Store the system, and derive the iteration counts."""
        self._operator = operator
        self._covariance = covariance
        self._gram = gram
        self._usable_mask = usable_mask
        self._iteration_limits = None if is_circulant else InnerIterationLimits.from_sigma(sigma)

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Compute the correction; the warm-start state is the dual variable. See `ProxSolver.compute_correction`."""
        operator = self._operator
        noise_power = self._covariance.eigenvalues / broadcast_per_image(gamma, self._covariance.eigenvalues)
        scaled_covariance = self._covariance.replace_eigenvalues(noise_power)
        preconditioner = self._gram.replace_eigenvalues(self._gram.eigenvalues + noise_power).invert()
        if self._iteration_limits is None:
            return operator.adjoint(preconditioner.multiply(residual)), None

        def apply_system(dual: Tensor) -> Tensor:
            return (operator.forward(operator.adjoint(dual)) + scaled_covariance.multiply(dual)) * self._usable_mask

        step_count, limits = self._iteration_limits.get_limits(step)
        step_count = max(step_count, _MIN_STEP_COUNT)
        solution = solve_conjugate_gradient(
            apply_system,
            residual * self._usable_mask,
            step_count,
            lambda values: preconditioner.multiply(values) * self._usable_mask,
            guess=None if memory is None else Iterate(memory, apply_system(memory)),
            window=step_count,
            limits=None if limits is None else limits.view_as(gamma).clamp_min(_MIN_STEP_COUNT),
            is_matrix_learnable=operator.is_learnable or noise_power.requires_grad,
        )
        return operator.adjoint(solution.x), solution.x
