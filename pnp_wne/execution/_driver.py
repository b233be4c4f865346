"""Execution of a plan. On a GPU, its annealing, post-processing and validation can form one CUDA graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from .._doubts import Doubt
from ..planning import Plan
from ..runtime import CudaGraphFunction
from ..samplers import LoopState, Method, RunResult, Task, build_run_result, run, run_steps
from ._validation import SolutionDiagnostics, average_samples, validate_solution

type ImageCallback = Callable[[int, Tensor], None]


class Solution(NamedTuple):
    """A finished run in normalized units and the solver's layout.

    Attributes:
        run_result: The result of the iteration.
        image: The post-processed image, averaged over the samples if there are several.
        diagnostics: The validation of `image`.
    """

    run_result: RunResult
    image: Tensor
    diagnostics: SolutionDiagnostics


def _finish_run(plan: Plan, run_result: RunResult) -> Solution:
    """Post-process and validate the result of an iteration."""
    image = plan.postprocess_image(average_samples(run_result.x, plan.sample_count))
    return Solution(run_result=run_result, image=image, diagnostics=validate_solution(plan, run_result, image))


def run_annealing(plan: Plan) -> tuple[LoopState, Solution]:
    """Take the annealing steps of a plan, without reading any value on the host.

    Args:
        plan: A plan whose method has a schedule.

    Returns:
        The state of the loop, and the solution that applies if the run stops there, as most do.
    """
    state = run_steps(plan.method, plan.task, plan.annealing_step_count)
    return state, _finish_run(plan, build_run_result(plan.method, plan.task, state))


_run_annealing_in_cuda_graph = CudaGraphFunction(run_annealing, 16)


def create_progress_bar(progress: bool | None, unit: str, total: int | None = None) -> Any:
    """Create a tqdm bar that disappears when it is closed.

    Args:
        progress: Whether to show it. With None, it appears only on a terminal and after one second.
        unit: The plural name of what it counts.
        total: The final count, if it is known.

    Returns:
        The bar, which is a context manager.
    """
    if progress is None:
        return tqdm(total=total, unit=f" {unit}", disable=None, delay=1, leave=False)
    return tqdm(total=total, unit=f" {unit}", disable=not progress, leave=False)


def run_with_progress(
    method: Method[Any],
    task: Task,
    progress: bool | None,
    callback: ImageCallback | None = None,
    initial_state: LoopState | None = None,
) -> RunResult:
    """Call `samplers.run` with a progress bar.

    Args:
        method: The iterative method.
        task: Its task.
        progress: As in `create_progress_bar`.
        callback: Receives the step number and the estimate after each step.
        initial_state: The state to continue from, or None.

    Returns:
        The result of the iteration.
    """
    with create_progress_bar(progress, "steps") as bar:
        return run(method, task, callback, progress=bar.update, initial_state=initial_state)


def _confirm_flipped_kernels(plan: Plan, solution: Solution) -> Solution:
    """Keep `Doubt.FLIPPED_KERNEL`, which a cheap screen has raised, only where the modality confirms it."""
    row = list(Doubt).index(Doubt.FLIPPED_KERNEL)
    flags = solution.diagnostics.doubt_flags.clone()
    for index, is_suspected in enumerate(flags[row].tolist()):
        if is_suspected:
            flags[row, index] = plan.modality.is_kernel_flipped(plan.analysis, index)
    return solution._replace(diagnostics=solution.diagnostics._replace(doubt_flags=flags))


def execute_plan(plan: Plan, progress: bool | None, callback: ImageCallback | None = None) -> Solution:
    """Iterate until the stopping rule is met, then post-process and validate the image.

    Args:
        plan: The plan.
        progress: As in `create_progress_bar`.
        callback: Receives the step number and the normalized estimate after each step.

    Returns:
        The solution.

    Raises:
        FloatingPointError: An iterate is not finite.
    """
    state = None
    if plan.use_cuda_graph and callback is None:
        state, solution = _run_annealing_in_cuda_graph(plan.task.start.device, plan)
        if state.halted:
            solution = solution._replace(run_result=solution.run_result.validate_and_trim())
            return _confirm_flipped_kernels(plan, solution)
    solution = _finish_run(plan, run_with_progress(plan.method, plan.task, progress, callback, state))
    return _confirm_flipped_kernels(plan, solution)
