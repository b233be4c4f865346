"""The solution of a CT volume in slabs of detector rows, which share one center of rotation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..modalities import get_projection
from ..operators import WhiteNoise, calibrate_scan, crop_broadcastable
from ..planning import Problem
from ..runtime import open_executor, reserve_device
from ._direct import solve_directly
from ._driver import ImageCallback, create_progress_bar
from ._result import TensorResult

MAX_PIXELS_PER_SLAB = 2**20


def list_slabs(problem: Problem) -> list[slice]:
    """Divide the batch of a measurement of `operators.tomography`; the list is empty unless it needs several slabs."""
    projection = get_projection(problem.physics)
    if projection is None:
        return []
    values_per_row = max(problem.y[0].numel(), problem.y.shape[1] * projection.geometry.size**2)
    row_count = max(1, MAX_PIXELS_PER_SLAB // values_per_row)
    slabs = [slice(start, start + row_count) for start in range(0, problem.image_count, row_count)]
    return slabs if len(slabs) > 1 else []


def _generate_slab_problems(problem: Problem, slabs: Sequence[slice]) -> Iterator[Problem]:
    """Yield the problem of each slab. Its tensors are copies, because pickling a view would write the whole volume."""
    projection = get_projection(problem.physics)
    assert projection is not None
    projection = calibrate_scan(projection, problem.y)
    for rows in slabs:
        noise_model = problem.noise_model
        yield replace(
            problem,
            physics=projection.select_rows(rows),
            y=problem.y[rows].clone(),
            options=replace(problem.options, progress=False),
            noise_model=None if noise_model is None else noise_model.crop((rows,)).map_parameters(torch.clone),
            start=None if problem.start is None else crop_broadcastable(problem.start, (rows,)).clone(),
        )


def _solve_slab(problem: Problem, callback: ImageCallback | None = None) -> TensorResult:
    """Solve one slab, and drop its noise map. Threads that call this take turns."""
    with reserve_device():
        result = solve_directly(problem, callback)
    return replace(result, noise=WhiteNoise(result.sigma))


def solve_slabs(problem: Problem, slabs: Sequence[slice], callback: ImageCallback | None) -> TensorResult:
    """Solve each slab on the executor of `problem.options.scheduler`, and concatenate the results.

    Args:
        problem: The problem.
        slabs: The result of `list_slabs`.
        callback: Receives the step number and the whole volume, which is zero in unsolved slabs, after each step.

    Returns:
        The result. Unless the noise was specified, it reports one level for each row.
    """
    projection = get_projection(problem.physics)
    assert projection is not None
    size = projection.geometry.size
    volume = problem.y.new_zeros(*problem.y.shape[:2], size, size, dtype=problem.image_dtype)
    results: list[TensorResult] = []

    def report_volume(step: int, x: Tensor) -> None:
        assert callback is not None
        volume[slabs[len(results)]] = x
        callback(step, volume.clone())

    with (
        open_executor(None if callback else problem.options.scheduler) as executor,
        create_progress_bar(problem.options.progress, "slabs", len(slabs)) as bar,
    ):
        solve_slab = partial(_solve_slab, callback=None if callback is None else report_volume)
        for rows, result in zip(slabs, executor.map(solve_slab, _generate_slab_problems(problem, slabs)), strict=True):
            volume[rows] = result.x
            results.append(replace(result, x=volume))
            bar.update()

    metrics: dict[str, Any] = {
        name: torch.cat([getattr(result, name) for result in results])
        for name in ("sigma", "iterations", "converged", "misfit", "bad_pixels")
    }
    # A slab that ended earlier repeats its last residual.
    steps = torch.arange(max(len(result.residuals) for result in results))
    return replace(
        results[0],
        **metrics,
        residuals=torch.cat([result.residuals[steps.clamp_max(len(result.residuals) - 1)] for result in results], 1),
        doubts=tuple(doubts for result in results for doubts in result.doubts),
        noise=problem.noise_model or WhiteNoise(metrics["sigma"]),
    )
