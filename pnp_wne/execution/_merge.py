"""The rule that combines the results of tiles, holes and pages."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._doubts import Doubts, merge_doubts
from ..operators import NoiseMap, NoiseModel, PoissonGaussian, WhiteNoise
from ._result import Result, TensorResult
from ._subproblem import NoiseSummary, Partition, RegionSolution


class Metrics(NamedTuple):
    """The scalar fields of `Result` for one image or region, as Python values."""

    sigma: float
    iterations: int
    converged: bool
    misfit: float
    bad_pixels: int
    doubts: Doubts


def _compute_weighted_rms(values: Sequence[float], weights: Sequence[float]) -> float:
    """Compute the weighted RMS without overflow or underflow; it is 0 if all weights are."""
    total_weight = sum(weights) or 1
    return math.hypot(
        *(value * math.sqrt(weight / total_weight) for value, weight in zip(values, weights, strict=True))
    )


def merge_metrics(metrics: Sequence[Metrics], weights: Sequence[float] | None = None) -> Metrics:
    """Combine the metrics of disjoint regions into those of the whole.

    Args:
        metrics: At least one set of metrics.
        weights: The size of each region. By default they are equal.

    Returns:
        The weighted RMS of `sigma` and `misfit`, the maximum of `iterations`, the conjunction of `converged`, the sum
        of `bad_pixels` and the union of `doubts`.
    """
    weights = weights or [1] * len(metrics)
    return Metrics(
        sigma=_compute_weighted_rms([region.sigma for region in metrics], weights),
        iterations=max(region.iterations for region in metrics),
        converged=all(region.converged for region in metrics),
        misfit=_compute_weighted_rms([region.misfit for region in metrics], weights),
        bad_pixels=sum(region.bad_pixels for region in metrics),
        doubts=merge_doubts([region.doubts for region in metrics]),
    )


def _extract_metrics(result: TensorResult) -> list[Metrics]:
    """Return the metrics of each batch element of `result`."""
    return [
        Metrics(
            sigma=float(result.sigma[index]),
            iterations=int(result.iterations[index]),
            converged=bool(result.converged[index]),
            misfit=float(result.misfit[index]),
            bad_pixels=int(result.bad_pixels[index]),
            doubts=doubts,
        )
        for index, doubts in enumerate(result.doubts)
    ]


def _merge_residuals(results: Sequence[TensorResult], step_count: int) -> Tensor:
    """Take the largest residual at each step, shape (step_count,). A run that ended earlier repeats its last one."""
    steps = torch.arange(step_count)
    histories = [result.residuals[steps.clamp_max(len(result.residuals) - 1)] for result in results]
    return torch.cat(histories, dim=1).amax(1)


def merge_noise_summaries(summaries: Sequence[NoiseSummary], y: Tensor) -> NoiseModel:
    """Build the noise model of a measurement from that of each of its images.

    Args:
        summaries: One for each batch element of `y`, or for each channel of each, in C order.
        y: The measurement, which determines the shape and the device of the parameters.

    Returns:
        The model.
    """
    parameters = torch.tensor(summaries, dtype=torch.float64, device=y.device)
    gain, read, offset = parameters.T.reshape(3, len(y), -1, *[1] * (y.ndim - 2))
    if gain.any():
        return PoissonGaussian(gain=gain, read=read, offset=offset)
    return NoiseMap(read) if read.shape[1] > 1 else WhiteNoise(read.flatten())


def merge_region_metrics(
    solutions_by_image: Sequence[Sequence[RegionSolution]], x: Tensor, noise_model: NoiseModel | None
) -> TensorResult:
    """Build the result of a partitioned problem from the metrics of its regions.

    Args:
        solutions_by_image: The solutions of the regions of each batch element. Their images are not used.
        x: The assembled images.
        noise_model: The noise of the whole measurement, or None to report white noise at the merged level.

    Returns:
        The result for the whole problem.
    """
    metrics = []
    for solutions in solutions_by_image:
        regions = [(entry, solution.weight) for solution in solutions for entry in _extract_metrics(solution.result)]
        metrics.append(merge_metrics(*zip(*regions, strict=True)))
    results_by_image = [[solution.result for solution in solutions] for solutions in solutions_by_image]
    # A blank tile has no method and no steps.
    longest = max(
        (result for results in results_by_image for result in results),
        key=lambda result: (len(result.residuals), result.method),
    )
    sigma = longest.sigma.new_tensor([merged.sigma for merged in metrics])
    return Result(
        x=x,
        sigma=sigma,
        iterations=longest.iterations.new_tensor([merged.iterations for merged in metrics]),
        converged=longest.converged.new_tensor([merged.converged for merged in metrics]),
        misfit=longest.misfit.new_tensor([merged.misfit for merged in metrics]),
        residuals=torch.stack([_merge_residuals(results, len(longest.residuals)) for results in results_by_image], 1),
        method=longest.method,
        doubts=tuple(merged.doubts for merged in metrics),
        noise=noise_model or WhiteNoise(sigma),
        bad_pixels=longest.bad_pixels.new_tensor([merged.bad_pixels for merged in metrics]),
        misfit_map=None,
    )


def merge_solutions(partition: Partition, solutions: Iterable[RegionSolution], image: Tensor) -> TensorResult:
    """Assemble the result of a partitioned problem.

    Args:
        partition: The partition.
        solutions: The result of `solve_subproblem` for each subproblem, in order. They are consumed one at a time,
            so a lazy iterable keeps only one region's image in memory.
        image: The batch into which the regions are written, in place.

    Returns:
        The result for the whole problem.
    """
    solutions_by_image: list[list[RegionSolution]] = [[] for _ in image]
    for subproblem, solution in zip(partition.subproblems, solutions, strict=True):
        image[subproblem.destination] = solution.result.x.to(image)
        solutions_by_image[subproblem.image_index].append(solution.discard_arrays())
    return merge_region_metrics(solutions_by_image, image, partition.noise_model)
