"""The sampler of Kadkhodaie and Simoncelli (NeurIPS 2021), extended to any linear operator and to noisy data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._method import Method, State
from ._random import draw_normal_noise
from ._task import Task, gamma_for, rms

# Separates these draws from those of the noise injection for blind denoisers, which uses stream 1.
_RANDOM_STREAM = 0
# A residual this many times the RMS of the initial iterate only grows further.
_DIVERGENCE_RATIO = 100


@dataclass(frozen=True)
class SamplerState(State):
    """The state of `KadkhodaieSimoncelli`. Its `x` is the noisy iterate `v`.

    Attributes:
        noise_level: The standard deviation of the noise that the last step should have left in `x`, (B, 1, 1, 1).
        dual: The dual variable, shaped like `x`. It is zero in the paper's algorithm.
        clean_estimate: The last step's data-consistent estimate of the clean image, shaped like `x`.
    """

    noise_level: Tensor
    dual: Tensor
    clean_estimate: Tensor


@dataclass(frozen=True, kw_only=True)
class KadkhodaieSimoncelli(Method[SamplerState]):
    """Stochastic coarse-to-fine ascent. It draws one posterior sample, which has more error than the mean of many.

    With denoiser `D`, standard normal noise `z` and measurement noise level `noise`, step `t` is

        u <- prox(D(v), (noise_level / noise)^2) - v
        v <- v + h u + rms(u) sqrt((1 - beta h)^2 - (1 - h)^2) z,    h = h0 t / (1 + h0 (t - 1))

    It stops when the denoiser residual `rms(u)` is at most `tol`. For a projector and noiseless data this
    is the paper's update, and the defaults are the paper's, for images in [0, 1].

    Attributes:
        sigma0: The standard deviation of the noise added to the initial estimate.
        h0: The first step size, in (0, 1].
        beta: Controls the noise injection: 1 injects none; near 0, almost all that a step removes is added again.
        carry: Dual decay: the retained fraction of an ADMM-like dual variable, which shifts the denoiser's input
            until its output fits the data. With 0, sparse measurements constrain the sample only weakly.
        caution: A factor on the `sigma` passed to the denoiser. Above 1, less noise remains as texture.
        largest_step: The maximum of `h`. A step loses a fraction of about `h` of the variance that it should add.
        extrapolation: The weight of the last change of the clean estimate in the update. 0.5 compensates for that
            loss, as the second-order solver of Lu et al. (DPM-Solver++, 2022) does.
        by_level: Scale the injection by the scheduled noise level of `v` in place of `rms(u)`, which lacks the
            noise that the denoiser mistakes for signal.
        full_last_step: End on `v + u`, which is free of the noise, of about `tol`, that the paper's result keeps.

    Raises:
        ValueError: A setting is outside its range.
    """

    sigma0: float = 1.0
    h0: float = 0.01
    beta: float = 0.01
    carry: float = 0.0
    caution: float = 1.0
    largest_step: float = 1.0
    extrapolation: float = 0.0
    by_level: bool = False
    full_last_step: bool = False
    max_iter: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        range_checks = (
            ("sigma0", self.sigma0 >= 0, "sigma0 >= 0"),
            ("h0", 0 < self.h0 <= 1, "0 < h0 <= 1"),
            ("beta", 0 <= self.beta <= 1, "0 <= beta <= 1"),
            ("carry", 0 <= self.carry <= 1, "0 <= carry <= 1"),
            ("caution", self.caution > 0, "caution > 0"),
            ("largest_step", 0 < self.largest_step <= 1, "0 < largest_step <= 1"),
            ("extrapolation", 0 <= self.extrapolation <= 1, "0 <= extrapolation <= 1"),
        )
        for name, is_valid, requirement in range_checks:
            if not is_valid:
                raise ValueError(f"{name} is {getattr(self, name)}, which is out of range: use {requirement}.")

    @property
    def name(self) -> str:
        """The identifier "ks", as `solve(method=...)` accepts it."""
        return "ks"

    def begin(self, task: Task) -> SamplerState:
        """Add noise of standard deviation `sigma0` to the initial estimate.

        Args:
            task: Supplies the initial estimate and the random seed.

        Returns:
            The state before the first denoiser call.
        """
        v = task.start + self.sigma0 * _draw_step_noise(task, 0)
        all_false = task.per_image(0).bool()
        return SamplerState(
            x=v,
            residuals=task.per_image(torch.inf),
            done=all_false,
            settled=all_false,
            noise_level=task.per_image(max(self.sigma0, self.tol)),
            dual=torch.zeros_like(v),
            clean_estimate=v,
        )

    def step(self, task: Task, state: SamplerState, index: int) -> SamplerState:
        """Move toward the data-consistent denoised image and inject noise.

        Args:
            task: The denoiser and the data step.
            state: The state after `index` steps.
            index: The zero-based step index, `t - 1`.

        Returns:
            The next state. Its `residuals` have shape (B, 1, 1, 1).
        """
        t = index + 1
        v = state.x
        denoised = task.denoise(v + state.dual, self.caution * state.noise_level, index)
        gamma = gamma_for(state.noise_level, task.noise)
        clean_estimate, memory = task.prox(denoised - state.dual, gamma, index, state.memory)
        u = clean_estimate - v
        data_correction = clean_estimate - denoised
        residual = rms(u)
        done, settled = self._check_convergence(task, residual, data_correction)

        h = min(self.h0 * t / (1 + self.h0 * (t - 1)), self.largest_step)
        reference_level = state.noise_level if self.by_level else residual
        injection_sigma = reference_level * math.sqrt((1 - self.beta * h) ** 2 - (1 - h) ** 2)
        direction = u
        if index > 0 and self.extrapolation > 0:
            direction = u.add(clean_estimate - state.clean_estimate, alpha=self.extrapolation)
        next_v = v.add(direction, alpha=h).addcmul_(injection_sigma, _draw_step_noise(task, t))
        final_v = v + u if self.full_last_step else v
        return SamplerState(
            x=torch.where(done, final_v, next_v),
            residuals=residual,
            done=done,
            settled=settled,
            # `residual` underestimates the noise, and noise that too small a sigma leaves in is never removed.
            noise_level=((1 - h) * state.noise_level).hypot(injection_sigma),
            dual=self.carry * (state.dual + data_correction),
            clean_estimate=clean_estimate,
            memory=memory,
        )

    def finish(self, task: Task, state: SamplerState) -> Tensor:
        """Take a final data step, weighted by the remaining noise level.

        Args:
            task: Supplies the data step and the measurement noise level.
            state: The state after the last step.

        Returns:
            The sample, (B, C, H, W).
        """
        x, _ = task.prox(state.x, gamma_for(state.noise_level, task.noise), self.max_iter, state.memory)
        return x

    def _check_convergence(self, task: Task, residual: Tensor, data_correction: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `State.done` (converged or diverged) and `State.settled`, each (B, 1, 1, 1)."""
        has_converged = residual <= self.tol
        has_diverged = residual > _DIVERGENCE_RATIO * (self.sigma0 + rms(task.start))
        # The data step alone can make the residual small, so the denoiser's output must fit the data too.
        fits_data = rms(data_correction) <= 3 * self.tol + 0.04 * self.sigma0 + task.noise
        return has_converged | has_diverged, has_converged & fits_data


def _draw_step_noise(task: Task, step: int) -> Tensor:
    """Draw the standard normal noise that is injected at `step`, shaped like `task.start`."""
    return draw_normal_noise(task.start, (task.seed, _RANDOM_STREAM, step), task.sample_numbers)
