"""The loop that all methods share: iteration limit, stopping, residual history and the check for non-finite values."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ._method import Method, State
from ._task import Task

# Reading the stop flag synchronizes a GPU. Steps taken after an image has stopped leave it unchanged.
_STEPS_PER_GPU_SYNCHRONIZATION = 4


@dataclass(frozen=True)
class RunResult:
    """The output of `run`.

    Attributes:
        x: The reconstruction, (B, C, H, W).
        last_iterate: The estimate before the final data step, (B, C, H, W).
        iterations: The number of denoiser calls, (B,).
        stopped: Whether the stopping rule was met within `max_iter`, (B,).
        settled: Whether the residuals were small even without iterate averaging, (B,). This is false for a
            denoiser that is not a usable prior.
        residuals: The residual history, (steps, B, R). After an image stops, its last values repeat.
    """

    x: Tensor
    last_iterate: Tensor
    iterations: Tensor
    stopped: Tensor
    settled: Tensor
    residuals: Tensor

    def validate_and_trim(self) -> "RunResult":
        """Check that the result is finite, and trim the residual history. This synchronizes a GPU.

        Returns:
            A copy without the residuals of the steps taken after every image had stopped.

        Raises:
            FloatingPointError: `x` or the last residual of an image is NaN or infinite.
        """
        is_non_finite = ~(self.residuals[-1].sum(1) + self.x.flatten(1).sum(1)).isfinite()
        if is_non_finite.any():
            image_indices = is_non_finite.nonzero().flatten().tolist()
            raise FloatingPointError(
                f"Image {image_indices} of the batch became NaN or infinite by step {len(self.residuals)}. "
                "The denoiser is the likely cause: check what it returns for a noisy image."
            )
        return replace(self, residuals=self.residuals[: int(self.iterations.max())])


@dataclass(frozen=True)
class LoopState:
    """The state of a run after `len(history)` steps.

    Attributes:
        state: The method's state.
        iterations: The number of steps that each image took before it stopped, (B, 1, 1, 1).
        history: The residuals after each step, each (B, R).
        halted: A Boolean scalar: every image has stopped, or a residual is not finite.
    """

    state: State
    iterations: Tensor
    history: tuple[Tensor, ...]
    halted: Tensor


def _freeze_converged_images[StateT: State](previous: StateT, current: StateT) -> StateT:
    """Restore, in every tensor field of `current`, the images that were already done in `previous`."""
    frozen_fields: dict[str, Any] = {}
    for field in fields(previous):
        previous_value = getattr(previous, field.name)
        if isinstance(previous_value, Tensor):
            current_value = getattr(current, field.name)
            done = previous.done.view(-1, *[1] * (current_value.ndim - 1))
            frozen_fields[field.name] = torch.where(done, previous_value, current_value)
    return replace(current, **frozen_fields)


def run_steps(method: Method[Any], task: Task, step_count: int, initial: LoopState | None = None) -> LoopState:
    """Take a fixed number of steps without reading any value back to the host, so a CUDA graph can capture them.

    Args:
        method: The iteration.
        task: The batch of problems.
        step_count: The number of steps. An image that meets the stopping rule earlier no longer changes.
        initial: The state to resume from, which must not be halted. By default the run starts at `method.begin`.

    Returns:
        The state after these steps.
    """
    if initial is None:
        state = method.begin(task)
        iterations = torch.zeros_like(state.done, dtype=torch.int64)
        history: tuple[Tensor, ...] = ()
    else:
        state = initial.state
        iterations = initial.iterations
        history = initial.history
    for step_offset in range(step_count):
        iterations = iterations + ~state.done
        next_state = method.step(task, state, len(history))
        # A single image cannot be done on entry, or the run would have halted.
        if step_offset > 0 or len(task.start) > 1:
            next_state = _freeze_converged_images(state, next_state)
        state = next_state
        history += (state.residuals.detach().reshape(len(state.x), -1),)
    halted = state.done.all() | ~state.residuals.isfinite().all()
    return LoopState(state=state, iterations=iterations, history=history, halted=halted)


def build_run_result(method: Method[Any], task: Task, loop_state: LoopState) -> RunResult:
    """Finalize a run without reading any value back to the host.

    Args:
        method: The iteration.
        task: The batch of problems.
        loop_state: The state after at least one step.

    Returns:
        The result, on which `RunResult.validate_and_trim` has yet to be called.
    """
    state = loop_state.state
    return RunResult(
        x=method.finish(task, state),
        last_iterate=state.x,
        iterations=loop_state.iterations.flatten(),
        stopped=state.done.flatten(),
        settled=state.settled.flatten(),
        residuals=torch.stack(loop_state.history),
    )


def run(
    method: Method[Any],
    task: Task,
    callback: Callable[[int, Tensor], None] | None = None,
    *,
    progress: Callable[[int], object] = lambda _: None,
    initial_state: LoopState | None = None,
) -> RunResult:
    """Iterate until each image has met the stopping rule, or for `method.max_iter` steps.

    Args:
        method: The iteration.
        task: The batch of problems.
        callback: Called after each step with the number of steps taken and the current estimate, (B, C, H, W).
        progress: Called with the number of steps taken since its previous call.
        initial_state: The state to resume from, if `run_steps` has already taken the first steps.

    Returns:
        The reconstruction and its convergence record.

    Raises:
        FloatingPointError: An iterate is not finite.
    """
    check_interval = _STEPS_PER_GPU_SYNCHRONIZATION if task.start.is_cuda and callback is None else 1
    loop_state = initial_state
    while loop_state is None or (len(loop_state.history) < method.max_iter and not loop_state.halted):
        completed_steps = 0 if loop_state is None else len(loop_state.history)
        step_count = min(check_interval, method.max_iter - completed_steps)
        loop_state = run_steps(method, task, step_count, loop_state)
        progress(step_count)
        if callback is not None:
            callback(len(loop_state.history), loop_state.state.x)
    return build_run_result(method, task, loop_state).validate_and_trim()


def unroll[StateT: State](method: Method[StateT], task: Task, steps: int) -> Tensor:
    """Take a fixed number of steps with no stopping rule, so that the result can be differentiated.

    Args:
        method: The iteration.
        task: The batch of problems.
        steps: The number of denoiser calls.

    Returns:
        The reconstruction, (B, C, H, W).
    """
    state = method.begin(task)
    for index in range(steps):
        state = method.step(task, state, index)
    return method.finish(task, state)
