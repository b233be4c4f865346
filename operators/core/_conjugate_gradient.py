"""Conjugate gradients with a fixed iteration count, independently for each image of a batch."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._reductions import compute_peak, divide_or_zero, dot

# In multiples of the machine epsilon. A smaller relative residual is rounding error, which a large gamma would amplify.
_CONVERGENCE_TOLERANCE = 8


class Iterate(NamedTuple):
    """A vector and its product with the system matrix `M`.

    Attributes:
        x: The vector.
        product: `M x`.
    """

    x: Tensor
    product: Tensor


class _SearchDirection(NamedTuple):
    """A direction `p`, the product `M p`, and the curvature `<p, M p>`, which is 0 for an image that has stopped."""

    vector: Tensor
    product: Tensor
    curvature: Tensor


class _SolveInBackward(torch.autograd.Function):
    """Zero in value, with the derivative of `M^-1 residual` for a symmetric `M`."""

    @staticmethod
    def forward(context: Any, residual: Tensor, solve_system: Callable[[Tensor], Tensor]) -> Tensor:
        context.solve_system = solve_system
        return torch.zeros_like(residual)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.solve_system(gradient), None


def solve_conjugate_gradient(
    apply: Callable[[Tensor], Tensor],
    target: Tensor,
    steps: int,
    precondition: Callable[[Tensor], Tensor] = lambda residual: residual,
    *,
    guess: Iterate | None = None,
    window: int = 1,
    limits: Tensor | None = None,
    is_matrix_learnable: bool = False,
) -> Iterate:
    """Solve `M x = target` for a symmetric positive definite `M`, by flexible conjugate gradients.

    See Notay, SIAM J. Sci. Comput. 2000. Unlike deepinv's implementation, this one uses no absolute epsilon, does not
    synchronize with the host, and stops each image of the batch independently. Gradients are those of the unrolled
    iteration.

    Args:
        apply: Computes `M v` for a `v` with the shape of `target`.
        target: Right-hand side (B, ...).
        steps: Number of iterations. Each calls `apply` and `precondition` once.
        precondition: Applies an approximation of `M^-1`.
        guess: Warm start. It is used as the first search direction, so that a poor guess cannot increase the error,
            and it costs no call of `apply`.
        window: Number of previous directions that each new direction is made conjugate to. With a window of 1,
            rounding makes a long unconverged run chaotic, so that the result would depend on the units of the data.
        limits: Iteration count of each image, at most `steps`, shape (B, 1, ...).
        is_matrix_learnable: Whether `M` depends on operator parameters that require a gradient. Images that converge
            are then differentiated implicitly, which costs one synchronization with the host. The iteration can
            converge before its derivative does: for `M = I` it stops after one step.

    Returns:
        The approximate solution `x`, and `M x`.
    """
    scale = compute_peak(target.detach())
    x = torch.zeros_like(target)
    residual = divide_or_zero(target, scale)
    min_energy = dot(residual, residual).detach() * (_CONVERGENCE_TOLERANCE * torch.finfo(target.dtype).eps) ** 2
    warm_start_directions: list[_SearchDirection] = []
    recent_directions: deque[_SearchDirection] = deque(maxlen=window)

    first_step = 0 if guess is None else -1
    for step in range(first_step, steps):
        if guess is not None and step < 0:
            guess_scale = compute_peak(guess.x.detach())
            direction = divide_or_zero(guess.x, guess_scale)
            product = divide_or_zero(guess.product, guess_scale)
            history: list[_SearchDirection] | deque[_SearchDirection] = warm_start_directions
        else:
            direction = precondition(residual)
            for previous in (*warm_start_directions, *recent_directions):
                coefficient = divide_or_zero(dot(direction, previous.product), previous.curvature)
                direction = direction.addcmul(coefficient, previous.vector, value=-1)
            product = apply(direction)
            history = recent_directions
        # A converged image takes steps of length zero; otherwise its residual would become denormal.
        is_active = dot(residual, residual) > min_energy
        if limits is not None:
            is_active = is_active & (step < limits)
        curvature = dot(direction, product).relu() * is_active
        step_length = divide_or_zero(dot(direction, residual), curvature)
        x = x.addcmul(step_length, direction)
        residual = residual.addcmul(step_length, product, value=-1)
        history.append(_SearchDirection(vector=direction, product=product, curvature=curvature))

    solution = Iterate(x=x * scale, product=target.addcmul(residual, scale, value=-1))
    if not (is_matrix_learnable and torch.is_grad_enabled()):
        return solution

    def solve_system(right_hand_side: Tensor) -> Tensor:
        return solve_conjugate_gradient(apply, right_hand_side, steps, precondition, window=window).x

    has_converged = dot(residual, residual) <= min_energy
    if not has_converged.any():
        return solution
    # Implicit differentiation of M x = target: dx = M^-1 (d target - dM x).
    constant_x = solution.x.detach()
    implicit_x = constant_x + _SolveInBackward.apply(target - apply(constant_x), solve_system)
    return Iterate(x=implicit_x.where(has_converged, solution.x), product=target.where(has_converged, solution.product))
