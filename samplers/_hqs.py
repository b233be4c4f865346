"""Plug-and-play half-quadratic splitting."""

from dataclasses import dataclass

import torch

from ._schedule import broadcast_to_batch
from ._splitting import SplitState, Splitting
from ._task import Task, rms


@dataclass(frozen=True, kw_only=True)
class HQS(Splitting):
    """PnP-HQS (Zhang et al., TPAMI 2021) with momentum and over-relaxation: best for blur and downsampling.

    With denoiser `D` and momentum `carry`, step `k` is

        x <- D(z, sigma_k)
        z <- prox(x + carry_k (x - x_previous) + relaxation_k (x - z), gamma_k+1)

    It stops when the fixed-point residual `rms(z - z_previous)` is at most `tol`. With a learned
    denoiser the fixed point need not minimize any objective.
    """

    @property
    def name(self) -> str:
        """The identifier "hqs", as `solve(method=...)` accepts it."""
        return "hqs"

    def step(self, task: Task, state: SplitState, index: int) -> SplitState:
        """Denoise, extrapolate (during annealing only) and take the data step.

        Args:
            task: The denoiser and the data step.
            state: The state after `index` steps.
            index: The zero-based step index, which selects the schedule row.

        Returns:
            The next state. Its `residuals` have shape (B, 1, 1, 1).
        """
        sigma, _, momentum = self.plan.get_row(index, state.x)
        _, gamma, _ = self.plan.get_row(index + 1, state.x)
        is_annealed, averaging_weight = self.compute_averaging_weight(index, state.x)
        x = state.x.lerp(task.denoise(state.noisy, sigma, index), averaging_weight)
        extrapolated = torch.lerp(x, state.x, -momentum.masked_fill(is_annealed, 0))
        if self.plan.relaxation is not None and index < len(self.plan.relaxation):
            relaxation = broadcast_to_batch(self.plan.relaxation[index], x).masked_fill(is_annealed, 0)
            extrapolated = extrapolated.addcmul(relaxation, x - state.noisy)
        z, memory = task.prox(extrapolated, gamma, index + 1, state.memory)
        residual = rms(z - state.noisy)
        done, settled = self.check_convergence(residual, sigma, is_annealed, averaging_weight)
        return SplitState(x=x, residuals=residual, done=done, settled=settled, noisy=z, dual=state.dual, memory=memory)
