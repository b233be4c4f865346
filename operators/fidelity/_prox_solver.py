"""The interface of the solvers for the proximal operator of the data term."""

from abc import ABC, abstractmethod

from torch import Tensor


class ProxSolver(ABC):
    """A solver for `argmin_x gamma/2 |A x - y|^2 + 1/2 |x - z|^2`.

    It solves for the correction `x - z` and not for `x`, which preserves accuracy at large `gamma`.
    """

    @abstractmethod
    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Compute `x - z = (A'A + I / gamma)^-1 A' residual`.

        An implementation must not modify its arguments or the solver. For CUDA graph capture it must not synchronize
        with the host, unless the operator is learnable.

        Args:
            residual: `y - A z` in normalized units, with the shape of the data.
            gamma: Weight of the data term, shape (B, 1, ...).
            step: Index of the outer iteration, from which a solver may choose its inner iteration count.
            memory: Warm-start state from the previous call, or None in the first call.

        Returns:
            The correction, with the shape of the image, and the `memory` for the next call.
        """

    def limit_inner_iterations(self) -> "ProxSolver":
        """Return a faster, less accurate solver for trial runs; by default, this solver."""
        return self
