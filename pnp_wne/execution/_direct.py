"""Solution of a problem in one piece."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._doubts import Doubt
from ..operators import NormalizedProblem, broadcast_per_image
from ..planning import Plan, Problem, SolverLayout, plan_problem
from ..runtime import use_device
from ._driver import ImageCallback, Solution, execute_plan
from ._result import Result, TensorResult

_MAX_REFIT_COUNT = 2


def _export_amplitude(amplitude: Tensor, problem: NormalizedProblem, layout: SolverLayout) -> Tensor:
    """Convert normalized amplitudes to the caller's units, and take their RMS over the channels, shape (B,)."""
    by_channel = layout.group_by_image(problem.denormalize_sigma(amplitude).flatten())
    # Unlike a sum of squares, hypot cannot overflow.
    return functools.reduce(torch.hypot, by_channel.unbind(-1)) / math.sqrt(by_channel.shape[-1])


def build_result(problem: Problem, plan: Plan, layout: SolverLayout, solution: Solution) -> TensorResult:
    """Convert a solution to the caller's units and deepinv's layout.

    Args:
        problem: The problem that was solved.
        plan: Its plan.
        layout: Its layout.
        solution: The result of `execute_plan`.

    Returns:
        The result. With several samples per image, it describes their mean and the longest of their runs.
    """
    analysis = plan.analysis
    normalized = analysis.problem
    run_result, image, diagnostics = solution
    doubt_flags = layout.group_by_image(diagnostics.doubt_flags).any(-1).T.tolist()
    iterations = run_result.iterations.view(plan.sample_count, -1).amax(0)
    residuals = run_result.residuals.amax(2).unflatten(1, (plan.sample_count, -1)).amax(1)
    return Result(
        x=layout.export_image(normalized.denormalize_image(image)),
        sigma=_export_amplitude(analysis.precision.rms_sigma, normalized, layout),
        iterations=layout.group_by_image(iterations).amax(-1),
        converged=layout.group_by_image(diagnostics.converged).all(-1),
        misfit=_export_amplitude(diagnostics.misfit, normalized, layout),
        residuals=layout.group_by_image(residuals).amax(-1),
        method=plan.method.name,
        doubts=tuple(tuple(itertools.compress(Doubt, flags)) for flags in doubt_flags),
        noise=problem.noise_model or layout.denormalize_noise_model(analysis.noise.model, normalized),
        bad_pixels=layout.group_by_image(normalized.bad_pixel_counts).sum(-1),
        misfit_map=None if diagnostics.misfit_map is None else layout.unfold_channels(diagnostics.misfit_map),
    )


def _report_estimate(callback: ImageCallback, plan: Plan, layout: SolverLayout, step: int, x: Tensor) -> None:
    """Pass a normalized estimate to `callback` in the form of the result's `x`."""
    callback(step, layout.export_image(plan.analysis.problem.denormalize_image(x)))


@torch.no_grad()
def solve_directly(
    problem: Problem,
    callback: ImageCallback | None = None,
    export: Callable[[Problem, Plan, SolverLayout, Solution], TensorResult] = build_result,
) -> TensorResult:
    """Plan, iterate, post-process and validate, without partitioning.

    If the residual shows that a deconvolution amplified noise that was estimated, the estimate is doubled and the image
    is solved again.

    Args:
        problem: The problem.
        callback: Receives the step number and the estimate, in the form of the result's `x`, after each step.
        export: Builds the result. A tile uses it to exclude its overlap from the metrics.

    Returns:
        The result.
    """
    with use_device(problem.device):
        noise_factor = None
        for _ in range(1 + _MAX_REFIT_COUNT):
            plan, layout = plan_problem(problem, noise_factor=noise_factor)
            report = None if callback is None else functools.partial(_report_estimate, callback, plan, layout)
            solution = execute_plan(plan, problem.options.progress, report)
            is_amplified = solution.diagnostics.doubt_flags[list(Doubt).index(Doubt.SHARPENED_NOISE)]
            # With a lower `strength`, the caller has asked for the noise.
            if not plan.analysis.noise.is_estimated or problem.options.strength < 1 or not is_amplified.any():
                break
            step = 1 + broadcast_per_image(is_amplified.to(solution.image), solution.image)
            noise_factor = step if noise_factor is None else step * noise_factor
        return export(problem, plan, layout, solution)
