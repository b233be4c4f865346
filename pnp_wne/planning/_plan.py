"""The plan: a method and its task with every setting resolved. Solving, sampling and training all use it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..modalities import MeasurementAnalysis, Modality
from ..operators import DataFidelity
from ..priors import DenoiserTransforms, Prior, SymmetrizedDenoiser
from ..samplers import ADMM, HQS, Method, Schedule, Splitting, Task, unroll
from ._analysis import should_use_cuda_graph
from ._denoiser_transforms import build_range_compression, build_shrinkage, select_slicing_axes
from ._options import SolveOptions
from ._schedule import build_fitted_schedule
from ._temporal import build_temporal_transform, fuse_measurement


@dataclass(frozen=True)
class _ReplicatedFidelity:
    """The data step for `sample_count` concatenated copies of the batch.

    The copies are solved in turn, because an operator with one mask per image accepts no other batch size.
    """

    fidelity: DataFidelity
    sample_count: int

    def apply_warm_prox(
        self, z: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Apply `DataFidelity.prox` to each copy."""
        count = self.sample_count
        if count == 1:
            return self.fidelity.prox(z, gamma, step, memory)
        memories = [None] * count if memory is None else memory.chunk(count)
        images = []
        next_memories = []
        for sample, sample_gamma, sample_memory in zip(z.chunk(count), gamma.chunk(count), memories, strict=True):
            image, next_memory = self.fidelity.prox(sample, sample_gamma, step, sample_memory)
            images.append(image)
            if next_memory is not None:
                next_memories.append(next_memory)
        return torch.cat(images), torch.cat(next_memories) if next_memories else None

    def apply_prox(self, z: Tensor, gamma: Tensor | float) -> Tensor:
        """Apply the prox with no warm start, for one `gamma` or one per image."""
        weight = torch.as_tensor(gamma).to(z).reshape(-1, *[1] * (z.ndim - 1))
        return self.apply_warm_prox(z, weight.expand(len(z), *weight.shape[1:]), 0, None)[0]

    def replicate_batch(self, values: Tensor) -> Tensor:
        """Concatenate `sample_count` copies of `values` along the batch axis."""
        return values if self.sample_count == 1 else torch.cat([values] * self.sample_count)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a run needs. It holds no closure, because CUDA graph capture pickles it.

    Attributes:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.
        fidelity: The data term.
        method: The iterative method, with its schedule.
        task: The callables and initial state that the method works on.
        sample_count: The task holds this many copies of the batch, each with its own random numbers.
        use_cuda_graph: The run draws no random numbers, calls none of the caller's code, and is worth capturing.
        has_fitted_schedule: The method is HQS or ADMM on the prior's own schedule.
    """

    modality: Modality[Any]
    analysis: MeasurementAnalysis
    fidelity: DataFidelity
    method: Method[Any]
    task: Task
    sample_count: int
    use_cuda_graph: bool
    has_fitted_schedule: bool

    @property
    def annealing_step_count(self) -> int:
        """The number of steps to take where no stopping rule can be evaluated."""
        if isinstance(self.method, Splitting):
            return min(len(self.method.plan.sigma), self.method.max_iter)
        return self.method.max_iter

    def postprocess_image(self, x: Tensor) -> Tensor:
        """Apply the modality's refinement and the noise model's constraints to `x`, in normalized units."""
        if self.has_fitted_schedule:
            x = self.modality.refine_image(x, self.analysis)
        return self.fidelity.postprocess(x)

    def run_unrolled(self, step_count: int | None = None) -> Tensor:
        """Run a fixed number of steps, so that the result is differentiable.

        Args:
            step_count: The number of denoiser calls; by default `annealing_step_count`.

        Returns:
            The post-processed image in the caller's units and the solver's layout.
        """
        x = unroll(self.method, self.task, step_count or self.annealing_step_count)
        return self.analysis.problem.denormalize_image(self.postprocess_image(x))


def build_plan(
    modality: Modality[Any],
    analysis: MeasurementAnalysis,
    prior: Prior,
    options: SolveOptions,
    *,
    fidelity: DataFidelity | None = None,
    sample_count: int = 1,
) -> Plan:
    """Resolve every setting that the caller left open.

    Args:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.
        prior: The prior.
        options: The solver's settings.
        fidelity: The data term; by default the modality builds it. If it is given, and the method has `steps` or a
            schedule, no value is read by the host.
        sample_count: Number of independent runs for each image.

    Returns:
        The plan.
    """
    measured_analysis = analysis
    analysis = fuse_measurement(modality, analysis)
    problem = analysis.problem
    method = options.resolve_method(modality.get_default_method(analysis))
    fidelity = fidelity or modality.build_fidelity(analysis)
    sigma = modality.get_assumed_sigma(analysis)
    # A subclass may have Python side effects in its step, which a replay would skip.
    is_capturable = type(method) in (HQS, ADMM) and prior.is_bundled and not prior.needs_noise_injection
    use_cuda_graph = is_capturable and modality.frame_axis is None and should_use_cuda_graph(modality, problem.y)
    # A captured run draws no random numbers, so different seeds can share one graph.
    seed = 0 if use_cuda_graph else options.seed
    sample_numbers: tuple[int, ...] = (0,)
    if sample_count > 1:
        sample_numbers = tuple(number for number in range(sample_count) for _ in problem.y)

    has_fitted_schedule = isinstance(method, HQS | ADMM) and method.schedule is None
    allows_single_pass = modality.allows_single_pass and analysis.precision.correlation is None
    is_single_pass = False
    injection = None
    shrinkage = None
    if not isinstance(method, Splitting):
        sigma = options.strength * sigma
    elif allows_single_pass and has_fitted_schedule and isinstance(method, HQS) and method.steps is None:
        is_single_pass = True
        method = replace(method, schedule=Schedule.from_single_step(options.strength * analysis.precision.rms_sigma))
        shrinkage = build_shrinkage(analysis, prior, sigma, options.strength)
    else:
        if prior.needs_noise_injection:
            injection = (seed, sample_numbers)
        if has_fitted_schedule:
            fidelity = fidelity.adapt_to_fitted_schedule()
        if method.schedule is None:
            schedule = build_fitted_schedule(
                modality, analysis, prior, method, strength=options.strength, use_cuda_graph=use_cuda_graph
            )
            method = replace(method, schedule=schedule)

    replicated = _ReplicatedFidelity(fidelity, sample_count)
    sigma_profile = analysis.weighting.sigma_profile
    lower_bound = modality.get_denoiser_lower_bound(analysis, fidelity.black_level)
    transforms = DenoiserTransforms(
        # Flips gain nothing for a classical filter, and break one that is warm-started from its previous output.
        ensemble=prior.capabilities.learned or injection is not None,
        injection=injection,
        sigma_profile=None if sigma_profile is None else replicated.replicate_batch(sigma_profile),
        lower_bound=None if lower_bound is None else replicated.replicate_batch(lower_bound),
        shrinkage=shrinkage,
        planes=select_slicing_axes(modality, prior, is_single_pass),
        # The filter outside the window would not remove the noise that a sampler or an injection adds.
        window=modality.get_denoiser_window() if has_fitted_schedule and injection is None else None,
        compression=build_range_compression(analysis, prior),
        temporal=build_temporal_transform(modality, analysis),
    )
    task = Task(
        denoiser=SymmetrizedDenoiser(prior) if options.quality == "best" and prior.capabilities.learned else prior,
        data_step=replicated.apply_prox,
        start=replicated.replicate_batch(problem.initial_image),
        noise=replicated.replicate_batch(sigma),
        seed=seed,
        sample_numbers=sample_numbers,
        transform_denoiser=transforms,
        warm_data_step=replicated.apply_warm_prox,
    )
    if analysis is not measured_analysis:
        # The result is validated against the caller's own frames.
        fidelity = modality.build_fidelity(measured_analysis)
    return Plan(
        modality=modality,
        analysis=measured_analysis,
        fidelity=fidelity,
        method=method,
        task=task,
        sample_count=sample_count,
        use_cuda_graph=use_cuda_graph,
        has_fitted_schedule=has_fitted_schedule,
    )
