"""The base class of HQS and ADMM: anneal along a schedule, then average the iterates."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ._method import Method, State
from ._schedule import Schedule, broadcast_to_batch
from ._task import Task

# The iteration is stationary if its unaveraged residual is at most this multiple of the denoiser's sigma.
_MAX_STATIONARY_RESIDUAL_RATIO = 1.5


@dataclass(frozen=True)
class SplitState(State):
    """The state of a `Splitting` method.

    Attributes:
        noisy: The denoiser's next input, shaped like `x`.
        dual: ADMM's scaled dual variable, shaped like `x`. It is zero in HQS.
    """

    noisy: Tensor
    dual: Tensor


@dataclass(frozen=True, kw_only=True)
class Splitting(Method[SplitState]):
    """The base class of methods that alternate a denoiser and a data step along a schedule.

    A learned denoiser is not a contraction, so plain iteration after the annealing degrades the image.
    From then on the iterates are therefore averaged, the j-th with weight `1 / j` (Mann, Proc. AMS 1953).

    Attributes:
        schedule: The annealing schedule. If it is None, `solve` predicts one from the problem.
        steps: The length of that predicted schedule. By default it depends on the operator.
        fitted_for: The key, "hqs" or "admm", of the prior's schedule model that `solve` uses for this class.

    Raises:
        ValueError: `steps` is less than 1.
    """

    fitted_for: ClassVar[str] = "hqs"

    schedule: Schedule | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.steps < 1:
            raise ValueError(f"steps is {self.steps}: pass an integer of at least 1.")

    @property
    def plan(self) -> Schedule:
        """The schedule, which must be set.

        Raises:
            ValueError: `schedule` is None.
        """
        if self.schedule is None:
            raise ValueError(
                f"{type(self).__name__} has no schedule: pass `schedule=Schedule.of(...)`, or run it through `solve`."
            )
        return self.schedule

    def begin(self, task: Task) -> SplitState:
        """Take the first data step from the initial estimate.

        Args:
            task: Supplies the initial estimate and the data step.

        Returns:
            The state before the first denoiser call, with a zero dual variable.
        """
        _, gamma, _ = self.plan.get_row(0, task.start)
        all_false = task.per_image(0).bool()
        z, memory = task.prox(task.start, gamma, 0, None)
        return SplitState(
            x=task.start,
            residuals=task.per_image(torch.inf),
            done=all_false,
            settled=all_false,
            noisy=z,
            dual=task.per_image(0).expand_as(task.start),
            memory=memory,
        )

    def finish(self, task: Task, state: SplitState) -> Tensor:
        """Take the final data step, if the schedule has a `final_gamma`.

        Args:
            task: Supplies the data step.
            state: The state after the last step.

        Returns:
            The reconstruction, (B, C, H, W).
        """
        if self.plan.final_gamma is None:
            return state.x
        x, _ = task.prox(state.x, self.plan.final_gamma, self.max_iter, state.memory)
        return x

    def compute_averaging_weight(self, index: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Determine, for each image, whether a step anneals or averages.

        Args:
            index: The zero-based step index.
            like: A batch, (B, C, H, W), that supplies the batch size, dtype and device.

        Returns:
            Whether this is the last annealing step or a later one, and the weight of the new iterate in the running
            average, which is 1 during annealing. Each is (B, 1, 1, 1).
        """
        averaged_count = index + 2 - broadcast_to_batch(self.plan.steps, like)
        return averaged_count >= 1, averaged_count.clamp_min(1).reciprocal()

    def check_convergence(
        self, residuals: Tensor, sigma: Tensor, is_annealed: Tensor, averaging_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the stopping rule and the stationarity test.

        Args:
            residuals: The residuals of this step, (B, R, 1, 1).
            sigma: The denoiser's noise level at this step, (B, 1, 1, 1).
            is_annealed: The first value that `compute_averaging_weight` returns.
            averaging_weight: The second value that `compute_averaging_weight` returns.

        Returns:
            `State.done` and `State.settled`, each (B, 1, 1, 1).
        """
        max_residual = residuals.detach().amax(1, keepdim=True)
        done = is_annealed & (max_residual <= self.tol)
        # Averaging shrinks the residual under any denoiser, so stationarity is tested on the unaveraged one.
        settled = max_residual / averaging_weight <= (_MAX_STATIONARY_RESIDUAL_RATIO * sigma).clamp_min(self.tol)
        return done, settled
