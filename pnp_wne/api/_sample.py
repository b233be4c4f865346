"""Sampling from the posterior and from the prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Unpack, overload

import numpy as np
import torch
from deepinv.physics import Physics
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._doubts import Doubts, emit_warnings
from ..execution import build_result, execute_plan, run_with_progress
from ..operators import PHOTO_MEAN, CoilCovariance, NoiseModel, Space
from ..planning import DEFAULT_SAMPLER, NoiseLike, SolveOptions, plan_problem
from ..priors import DenoiserLike, DenoiserTransforms, resolve_prior
from ..runtime import resolve_device, use_device
from ..samplers import KadkhodaieSimoncelli, Task
from ._mosaic import convert_mosaic
from ._parsing import parse_problem
from ._solve import SharedArguments


@dataclass(frozen=True)
class Samples[ArrayT: (Tensor, NDArray[Any]), DoubtsT: (Doubts, tuple[Doubts, ...])]:
    """Samples from the posterior, in the layout and units of `y`.

    Attributes:
        samples: The images, stacked along a new first axis of length `n`.
        mean: Their mean, which has less error than any one of them.
        std: Their standard deviation, an estimate of the error of `mean` at each pixel. NaN if `n` is 1.
        sigma: RMS standard deviation of the specified or estimated noise.
        doubts: As in `Result`, for `mean`.
        noise: As in `Result`.
        bad_pixels: As in `Result`.
    """

    samples: ArrayT
    mean: ArrayT
    std: ArrayT
    sigma: ArrayT
    doubts: DoubtsT
    noise: NoiseModel | CoilCovariance
    bad_pixels: ArrayT


class SampleArguments(SharedArguments, total=False):
    """The types of the keyword arguments of `sample`, for its overloads."""

    n: int
    method: KadkhodaieSimoncelli
    calibrate: bool


def _validate_sample_count(n: int) -> None:
    """Raise `ValueError` unless `n` is a positive integer."""
    if not isinstance(n, Integral) or n < 1:
        raise ValueError(f"n is {n!r}: give an integer of at least 1.")


def _compute_std(images: Tensor, scale: Tensor) -> Tensor:
    """Compute the sample standard deviation over the first axis. Dividing by `scale` keeps the squares in range."""
    deviations = (images - images.mean(0)) / torch.where(scale > 0, scale, 1)
    return deviations.square().sum(0).div(len(images) - 1).sqrt() * scale


@overload
def sample(
    operator: Physics,
    y: Tensor,
    denoiser: DenoiserLike | None = None,
    **options: Unpack[SampleArguments],
) -> Samples[Tensor, tuple[Doubts, ...]]: ...


@overload
def sample(
    operator: Physics,
    y: NDArray[Any],
    denoiser: DenoiserLike | None = None,
    **options: Unpack[SampleArguments],
) -> Samples[NDArray[Any], Doubts]: ...


@torch.no_grad()
def sample(
    operator: Physics,
    y: Any,
    denoiser: DenoiserLike | None = None,
    *,
    n: int = 16,
    sigma: NoiseLike = None,
    axes: str | None = None,
    temporal: bool | None = None,
    spacing: Sequence[float] | None = None,
    mosaic: str | None = "auto",
    start: ArrayLike | Tensor | None = None,
    method: KadkhodaieSimoncelli = DEFAULT_SAMPLER,
    calibrate: bool = True,
    seed: int = 0,
    device: torch.device | str | None = None,
    precision: str = "auto",
    progress: bool | None = None,
) -> Samples[Any, Any]:
    """Draw `n` images from the posterior given `y`, as one batch.

    The global random state is neither used nor changed.

    Args:
        operator: As in `solve`.
        y: As in `solve`.
        denoiser: As in `solve`.
        n: Number of samples.
        sigma: As in `solve`.
        axes: As in `solve`.
        temporal: As in `solve`.
        spacing: As in `solve`.
        mosaic: As in `solve`.
        start: As in `solve`.
        method: The sampler and its settings.
        calibrate: Scale the deviations from the sample mean by `sqrt(1 + 1 / n)`, so that `std` includes the error
            of that mean. If False, sample `i` depends only on `seed` and `i`.
        seed: Seed of the random numbers.
        device: As in `solve`.
        precision: As in `solve`.
        progress: As in `solve`.

    Returns:
        The samples with their mean and standard deviation.

    Raises:
        TypeError: As in `solve`, or `method` is not a `KadkhodaieSimoncelli`.
        ValueError: As in `solve`, or `n` is not a positive integer.
        FloatingPointError: An iterate is not finite.

    Warns:
        ReconstructionWarning: Once for each entry of `Samples.doubts`.
    """
    _validate_sample_count(n)
    if not isinstance(method, KadkhodaieSimoncelli):
        raise TypeError(f"method is {method!r}: only `samplers.KadkhodaieSimoncelli(...)` draws samples.")
    options = SolveOptions(
        method=method,
        sigma=sigma,
        axes=axes,
        temporal=temporal,
        spacing=spacing,
        mosaic=mosaic,
        start=start,
        seed=seed,
        device=device,
        precision=precision,
    )
    problem, layout = convert_mosaic(*parse_problem(operator, y, denoiser, options))
    with use_device(problem.device):
        plan, solver_layout = plan_problem(problem, sample_count=n)
        solution = execute_plan(plan, progress)
    normalized = plan.analysis.problem

    draws = solution.run_result.x.unflatten(0, (n, -1))
    if calibrate:
        draws = draws.mean(0) + (1 + 1 / n) ** 0.5 * (draws - draws.mean(0))
    images = torch.stack([normalized.denormalize_image(plan.postprocess_image(x)) for x in draws])
    exported = [layout.export_image(solver_layout.export_image(image)) for image in images]
    samples: Any = torch.stack(exported) if layout.is_tensor else np.stack(exported)
    # For a complex image, the modulus combines the deviations of the real and imaginary parts.
    std = abs(layout.export_image(solver_layout.export_image(_compute_std(images, normalized.scale))))

    result = build_result(problem, plan, solver_layout, solution)
    emit_warnings(result.doubts)
    summary = layout.export_result(result)
    return Samples(
        samples=samples,
        mean=samples.mean(0),
        std=std,
        sigma=summary.sigma,
        doubts=summary.doubts,
        noise=summary.noise,
        bad_pixels=summary.bad_pixels,
    )


@torch.no_grad()
def sample_prior(
    size: tuple[int, int],
    denoiser: DenoiserLike | None = None,
    *,
    n: int = 1,
    channels: int = 1,
    method: KadkhodaieSimoncelli = DEFAULT_SAMPLER,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Draw images from a denoiser's implicit prior, with no measurement.

    Args:
        size: The height and width in pixels.
        denoiser: As in `solve`. By default the bundled prior for `channels`.
        n: Number of images.
        channels: Number of channels.
        method: The sampler and its settings.
        seed: Seed of the random numbers.
        device: As in `solve`.
        progress: As in `solve`.

    Returns:
        A CPU tensor of shape (n, channels, H, W), with values approximately in [0, 1].

    Raises:
        ValueError: `n` is not a positive integer.
    """
    _validate_sample_count(n)
    device = resolve_device(device)
    task = Task(
        denoiser=resolve_prior(denoiser, Space(channels, tuple(size)), device),
        data_step=lambda z, _: z,
        start=torch.full((n, channels, *size), PHOTO_MEAN, device=device),
        seed=seed,
        sample_numbers=range(n),
        transform_denoiser=DenoiserTransforms(ensemble=True),
    )
    with use_device(device):
        return run_with_progress(method, task, progress).x.cpu()
