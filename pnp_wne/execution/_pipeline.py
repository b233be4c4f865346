"""Partition a problem if it is large, solve its subproblems, and merge them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from deepinv.physics import Denoising
from torch import Tensor

from .._doubts import merge_doubts
from ..operators import WhiteNoise
from ..planning import Problem
from ..runtime import open_executor
from ._direct import solve_directly
from ._driver import ImageCallback, create_progress_bar
from ._frame_windows import separate_large_frames, solve_in_frame_windows
from ._holes import partition_around_holes
from ._merge import merge_solutions
from ._result import TensorResult
from ._slabs import list_slabs, solve_slabs
from ._subproblem import Partition, RegionSolution, Subproblem, solve_subproblem
from ._tiles import partition_into_tiles


def _number_steps_consecutively(callback: ImageCallback) -> ImageCallback:
    """Wrap a callback so that the step numbers continue from one run to the next."""
    step_numbers = itertools.count(1)
    return lambda _, x: callback(next(step_numbers), x)


def _solve_partition(partition: Partition, callback: ImageCallback | None) -> TensorResult:
    """Solve the subproblems. The callback sees the whole image, with the measurement in unsolved regions."""
    problem = partition.problem
    image = problem.y.to(problem.image_dtype, copy=True)

    def solve_and_report(subproblem: Subproblem) -> RegionSolution:
        def report_whole_image(step: int, values: Tensor) -> None:
            assert callback is not None
            image[subproblem.destination] = values.to(image)
            callback(step, image.clone())

        return solve_subproblem(subproblem, report_whole_image)

    def generate_solutions() -> Iterator[RegionSolution]:
        count = len(partition.subproblems)
        with (
            open_executor(problem.options.scheduler) as executor,
            create_progress_bar(problem.options.progress if count > 1 else False, "tiles", count) as bar,
        ):
            for solution in executor.map(solve_and_report if callback else solve_subproblem, partition.subproblems):
                yield solution
                bar.update()

    return merge_solutions(partition, generate_solutions(), image)


def _denoise_filled_image(problem: Problem, filled: TensorResult, callback: ImageCallback | None) -> TensorResult:
    """Finish an inpainting whose holes are filled: for the observed pixels, the rest is a denoising problem."""
    is_noiseless = isinstance(problem.noise_model, WhiteNoise) and not problem.noise_model.sigma.any()
    if (is_noiseless or problem.options.preserve_observed_pixels) and filled.x.sum().isfinite():
        return replace(filled, misfit=torch.zeros_like(filled.misfit), bad_pixels=torch.zeros_like(filled.bad_pixels))
    denoised = solve_directly(replace(problem, physics=Denoising(), y=filled.x), callback)
    return replace(
        denoised,
        iterations=filled.iterations,
        converged=filled.converged & denoised.converged,
        residuals=filled.residuals,
        method=filled.method,
        doubts=(merge_doubts([*filled.doubts, *denoised.doubts]),),
    )


@torch.no_grad()
def solve_problem(problem: Problem, callback: ImageCallback | None = None) -> TensorResult:
    """Solve a problem, in parts if that saves memory or time.

    Args:
        problem: The problem.
        callback: Receives the step number and the estimate of the whole image after each step. It does not affect
            the result.

    Returns:
        The result in deepinv's layout.
    """
    if callback is not None:
        callback = _number_steps_consecutively(callback)
    if slabs := list_slabs(problem):
        return solve_slabs(problem, slabs, callback)
    problem = separate_large_frames(problem)
    if series := solve_in_frame_windows(problem, callback):
        return series
    if tiles := partition_into_tiles(problem):
        return _solve_partition(tiles, callback)
    if holes := partition_around_holes(problem):
        return _denoise_filled_image(problem, _solve_partition(holes, callback), callback)
    return solve_directly(problem, callback)
