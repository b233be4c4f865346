"""Plug-and-play ADMM."""

from dataclasses import dataclass

import torch

from ._splitting import SplitState, Splitting
from ._task import Task, rms


@dataclass(frozen=True, kw_only=True)
class ADMM(Splitting):
    """PnP-ADMM (Venkatakrishnan et al., GlobalSIP 2013) with a decaying dual variable: best for masks and MRI.

    With denoiser `D`, scaled dual variable `u` and dual decay `carry`, step `k` is

        x <- D(z + u, sigma_k)
        u <- carry_k (z + u - x)
        z <- prox(x - u, gamma_k+1)

    It stops when both residuals are at most `tol`. The primal residual is `rms(u - u_previous)`, which equals
    `rms(z - x)` for `carry = 1`, and the dual residual is `rms(x - x_previous)`.
    """

    fitted_for = "admm"

    @property
    def name(self) -> str:
        """The identifier "admm", as `solve(method=...)` accepts it."""
        return "admm"

    def step(self, task: Task, state: SplitState, index: int) -> SplitState:
        """Denoise, update the dual variable and take the data step.

        Args:
            task: The denoiser and the data step.
            state: The state after `index` steps.
            index: The zero-based step index, which selects the schedule row.

        Returns:
            The next state. Its `residuals` have shape (B, 2, 1, 1): primal, then dual.
        """
        sigma, _, dual_decay = self.plan.get_row(index, state.x)
        _, gamma, _ = self.plan.get_row(index + 1, state.x)
        is_annealed, averaging_weight = self.compute_averaging_weight(index, state.x)
        denoised = task.denoise(state.noisy, sigma, index)
        x = state.x.lerp(denoised, averaging_weight)
        u = state.dual.lerp(dual_decay * (state.noisy - denoised), averaging_weight)
        z, memory = task.prox(x - u, gamma, index + 1, state.memory)
        residuals = torch.cat([rms(u - state.dual), rms(x - state.x)], dim=1)
        done, settled = self.check_convergence(residuals, sigma, is_annealed, averaging_weight)
        return SplitState(x=x, residuals=residuals, done=done, settled=settled, noisy=z + u, dual=u, memory=memory)
