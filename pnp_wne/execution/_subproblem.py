"""The unit of work of a partitioned solve."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._doubts import Doubt
from ..operators import NoiseModel, WhiteNoise, divide_or_zero, to_physics_factory
from ..planning import Plan, Problem, SolverLayout
from ..runtime import reserve_device
from ._direct import build_result, solve_directly
from ._driver import ImageCallback, Solution
from ._result import Result, TensorResult

type Window = tuple[slice, ...]
type Index = tuple[slice | Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class Subproblem:
    """An independent region of a larger problem. It is plain data, so any `map`, local or remote, can execute it.

    Its image enters that of the larger problem as `x[destination] = image[source]`.

    Attributes:
        problem: The region with the context that it needs.
        source: Selects the values to keep from its image.
        destination: Their position in the image of the larger problem.
        image_index: The batch element of the larger problem to which it belongs.
        metric_window: The entries of its measurement that no other subproblem accounts for, or None for all.
    """

    problem: Problem
    source: Index
    destination: Index
    image_index: int
    metric_window: Window | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Copy the region's tensors, because pickling a view would write the whole volume that it refers to."""
        problem = self.problem
        compact_problem = replace(
            problem,
            physics=to_physics_factory(problem.physics),
            y=problem.y.clone(),
            start=None if problem.start is None else problem.start.clone(),
            noise_model=None if problem.noise_model is None else problem.noise_model.map_parameters(torch.clone),
        )
        return vars(self) | {"problem": compact_problem}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuild the operator from the factory that `__getstate__` stored in its place."""
        problem = state["problem"]
        vars(self).update(state, problem=replace(problem, physics=problem.physics()))


@dataclass(frozen=True, kw_only=True)
class Partition:
    """A problem divided into subproblems.

    Attributes:
        problem: The whole problem.
        subproblems: The regions to solve. Pixels that none of them covers keep their measured values.
        noise_model: The noise of the whole measurement, or None to derive it from the solutions.
    """

    problem: Problem
    subproblems: list[Subproblem]
    noise_model: NoiseModel | None


class NoiseSummary(NamedTuple):
    """A noise model reduced to the scalars of `PoissonGaussian`. Without photon noise, `read` is the RMS level."""

    gain: float
    read: float
    offset: float


def summarize_noise(model: object, sigma: float) -> NoiseSummary:
    """Reduce the noise `model` of one image, whose RMS standard deviation is `sigma`."""
    shot_noise = model.shot_noise if isinstance(model, NoiseModel) else None
    if shot_noise is None:
        return NoiseSummary(gain=0.0, read=sigma, offset=0.0)
    return NoiseSummary(
        gain=float(shot_noise.gain.mean()), read=float(shot_noise.read.mean()), offset=float(shot_noise.offset.mean())
    )


class RegionSolution(NamedTuple):
    """A solved subproblem.

    Attributes:
        result: Its result, whose `x` holds only the kept values.
        weight: Its weight in the merged metrics, which is the number of those values, or 0 if it is blank.
        noise_summary: Its noise.
    """

    result: TensorResult
    weight: int
    noise_summary: NoiseSummary

    def discard_arrays(self) -> "RegionSolution":
        """Return a copy with only the metrics, whose size does not depend on that of the region."""
        result = self.result
        return self._replace(result=replace(result, x=result.x.new_empty(0), noise=WhiteNoise(result.sigma)))


def _build_tile_result(
    window: Window, problem: Problem, plan: Plan, layout: SolverLayout, solution: Solution
) -> TensorResult:
    """Call `build_result` for one image, and restrict its metrics to the entries in `window`."""
    result = build_result(problem, plan, layout, solution)
    normalized = plan.analysis.problem
    selection = torch.zeros(problem.y.shape, device=normalized.y.device)
    selection[window] = 1
    is_selected = layout.fold_channels(normalized.operator.arrange_values(selection)) > 0

    def compute_rms_ratio(values: Tensor, mask: Tensor) -> Tensor:
        """Divide the RMS of `values` at the selected entries of `mask` by that at all its entries."""
        values, mask, selected_mask = torch.broadcast_tensors(values, mask, mask & is_selected)
        selected_rms = values[selected_mask].square().mean().sqrt().nan_to_num()
        return divide_or_zero(selected_rms, values[mask].square().mean().sqrt().nan_to_num()).to(result.sigma)

    sigma = result.sigma
    if (relative_sigma := plan.analysis.precision.relative_sigma) is not None:
        sigma = sigma * compute_rms_ratio(relative_sigma, normalized.operator.observed)
    residual = normalized.compute_residual(solution.image)
    doubts = result.doubts
    if problem.noise_estimate is not None:
        # A tile that is mostly padding has less noise than the whole image, which is no error of the caller.
        doubts = (tuple(doubt for doubt in doubts[0] if doubt is not Doubt.SIGMA_TOO_LARGE),)
    return replace(
        result,
        doubts=doubts,
        sigma=sigma,
        misfit=result.misfit * compute_rms_ratio(residual, normalized.unsaturated_mask),
        bad_pixels=(normalized.bad_pixel_mask & is_selected).sum().reshape(1).to(result.bad_pixels),
    )


def find_blank_value(y: Tensor) -> float | None:
    """Return the only finite value of `y`, or NaN if it has none, or None if it has several."""
    values = y[y.isfinite()] if y.is_floating_point() else y.flatten()
    if not len(values):
        return math.nan
    return float(values[0]) if (values == values[0]).all() else None


def _build_blank_solution(subproblem: Subproblem) -> RegionSolution | None:
    """Skip the solve of a tile whose finite values are all equal, such as one in the padding of a stitched volume.

    Returns:
        That value everywhere, or NaN if there is none. None if the tile is not blank.
    """
    assert subproblem.metric_window is not None
    y = subproblem.problem.y
    value = find_blank_value(y)
    if value is None:
        return None
    kept_size = [span.stop - span.start for span in subproblem.source[2:] if isinstance(span, slice)]
    x = y.new_full((*y.shape[:2], *kept_size), value, dtype=subproblem.problem.image_dtype)
    result = Result(
        x=x,
        sigma=x.new_zeros(1),
        iterations=x.new_zeros(1, dtype=torch.long),
        converged=x.new_ones(1, dtype=torch.bool),
        misfit=x.new_zeros(1),
        residuals=x.new_zeros(1, 1),
        method="",
        doubts=((),),
        noise=WhiteNoise(x.new_zeros(1)),
        bad_pixels=(~y[subproblem.metric_window].isfinite()).sum().reshape(1),
        misfit_map=None,
    )
    return RegionSolution(result=result, weight=0, noise_summary=summarize_noise(None, 0.0))


def solve_subproblem(subproblem: Subproblem, callback: ImageCallback | None = None) -> RegionSolution:
    """Solve one region. Threads that call this take turns.

    Args:
        subproblem: The region.
        callback: Receives the step number and the kept values of the estimate after each step.

    Returns:
        The solution.
    """

    def report_kept_values(step: int, x: Tensor) -> None:
        assert callback is not None
        callback(step, x[subproblem.source])

    export = build_result
    if subproblem.metric_window is not None:
        if (blank_solution := _build_blank_solution(subproblem)) is not None:
            return blank_solution
        export = functools.partial(_build_tile_result, subproblem.metric_window)
    with reserve_device():
        result = solve_directly(subproblem.problem, None if callback is None else report_kept_values, export)
    # Pickling a view would also write the overlap.
    kept = result.x[subproblem.source].clone()
    return RegionSolution(
        result=replace(result, x=kept, misfit_map=None),
        weight=kept.numel(),
        noise_summary=summarize_noise(result.noise, float(result.sigma.mean())),
    )
