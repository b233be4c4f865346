"""From a `Problem` to a `Plan`: convert the operator, analyze the measurement, select the prior."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..modalities import MeasurementAnalysis, convert_physics, select_modality
from ..operators import NoiseEstimate, Space, get_float64_device, validate_spacing
from ..priors import Prior
from ..samplers import Splitting
from ._analysis import analyze_measurement, normalize_problem
from ._noise_estimation import estimate_noise
from ._plan import Plan, build_plan
from ._prior_selection import PriorLoader, select_prior
from ._problem import Problem
from ._solver_layout import SolverLayout


class AnalyzedProblem(NamedTuple):
    """The result of `analyze_problem`.

    Attributes:
        layout: Converts between the problem and the solver, and holds the modality.
        analysis: The analysis of the measurement.
        specified_prior: The caller's prior, or None.
    """

    layout: SolverLayout
    analysis: MeasurementAnalysis
    specified_prior: Prior | None


def create_prior_loader(problem: Problem, is_training: bool = False) -> PriorLoader:
    """Return the loader for the device of `problem`. With `is_training`, that is the device of its measurement."""
    device = problem.input_device if is_training else problem.device
    return PriorLoader(options=problem.options, device=device, is_training=is_training)


def should_separate_channels(problem: Problem, space: Space, specified_prior: Prior | None) -> bool:
    """Decide whether the prior sees one channel at a time, so that each channel can have its own units and noise.

    Args:
        problem: The problem.
        space: Its image space.
        specified_prior: The caller's prior, or None.

    Returns:
        True for a single-channel prior, and by default for any channels other than RGB.
    """
    if specified_prior is not None:
        return specified_prior.capabilities.channels == 1
    return problem.has_independent_channels or not space.is_rgb


def _convert_problem(problem: Problem, loader: PriorLoader) -> tuple[SolverLayout, Tensor, Prior | None]:
    """Convert the operator and the measurement to the solver's layout, and load the caller's prior."""
    operator, y = convert_physics(
        problem.physics,
        problem.y,
        torch.empty(0, dtype=torch.float32, device=get_float64_device(loader.device)),
        preserve_measurement_layout=problem.noise_model is not None and not problem.noise_model.is_white,
        whole_domain=problem.whole_domain,
        start=problem.start,
    )
    space = replace(operator.space, spacing=validate_spacing(problem.options.spacing, operator.space.rank))
    operator.space = space
    modality = select_modality(operator)
    specified_prior = None if problem.denoiser is None else loader.load_prior(problem.denoiser, space)

    split = None
    if should_separate_channels(problem, space, specified_prior):
        split = modality.find_channel_split(y)
    elif specified_prior is None:
        # A grayscale image that was saved as RGB is solved as one channel.
        candidate = modality.find_channel_split(y)
        if candidate is not None and candidate.distinct_channel_count == 1:
            split = candidate
    if split is not None:
        modality = select_modality(operator.split_channels(split))
    if (frame_axis := problem.frame_axis) is not None:
        frame_axis = frame_axis.split_images(split.distinct_channel_count if split else 1)
        modality = modality.bind_frame_axis(frame_axis, y if split is None else split.fold(y))
    layout = SolverLayout(
        physics=problem.physics,
        modality=modality,
        space=space,
        split=split,
        whole_domain=problem.whole_domain,
        output_device=problem.input_device,
    )
    return layout, layout.fold_channels(y), specified_prior


def analyze_problem(problem: Problem, loader: PriorLoader, noise_factor: Tensor | None = None) -> AnalyzedProblem:
    """Convert and normalize a problem, and estimate its noise unless that is specified.

    Args:
        problem: The problem.
        loader: The result of `create_prior_loader`.
        noise_factor: Multiplies the noise of each element of the solver's batch, shape (B, 1, ...); or None.

    Returns:
        The layout, the analysis and the caller's prior.

    Raises:
        TypeError: The operator, the measurement or the denoiser has an unsupported type.
        ValueError: They do not match each other, or the measurement has no valid entry.
    """
    layout, y, specified_prior = _convert_problem(problem, loader)
    modality = layout.modality
    initial_image = None
    if problem.start is not None:
        initial_image = layout.import_image(problem.start, problem.image_count)

    is_integer_dtype = isinstance(problem.y, Tensor) and not (problem.y.is_floating_point() or problem.y.is_complex())
    normalized, input_doubts = normalize_problem(
        modality, y, is_integer_dtype=is_integer_dtype, allow_cuda_graph=not loader.is_training
    )
    if problem.scale is not None:
        normalized = normalized.replace_scale(problem.scale.to(normalized.scale.device))

    if problem.noise_model is None:
        noise = estimate_noise(modality, normalized, lambda: specified_prior or loader.load_default_prior(modality))
        # A network that was trained on this sensor has learned its spectrum, and needs only one pass.
        knows_sensor = specified_prior is not None and specified_prior.capabilities.knows_its_sensor
        if knows_sensor and modality.allows_single_pass and noise.independent_model is not None:
            noise = replace(noise, model=noise.independent_model, independent_model=None)
    else:
        model = layout.normalize_noise_model(problem.noise_model, normalized)
        noise = NoiseEstimate(model) if problem.noise_estimate is None else replace(problem.noise_estimate, model=model)
    if noise_factor is not None:
        noise = replace(noise, model=noise.model.amplify(noise_factor))
    analysis = analyze_measurement(
        modality,
        normalized,
        noise,
        initial_image=initial_image,
        is_annealed=isinstance(problem.options.resolve_method(modality.default_method), Splitting),
        input_doubts=input_doubts,
    )
    return AnalyzedProblem(layout=layout, analysis=analysis, specified_prior=specified_prior)


def plan_problem(
    problem: Problem, *, sample_count: int = 1, is_training: bool = False, noise_factor: Tensor | None = None
) -> tuple[Plan, SolverLayout]:
    """Analyze a problem, select its prior and build its plan.

    Args:
        problem: The problem.
        sample_count: Number of independent runs for each image.
        is_training: Stay on the device of `y`, and let gradients reach `y`, the operator, `sigma` and the denoiser.
        noise_factor: As in `analyze_problem`.

    Returns:
        The plan, and the layout that converts its results.
    """
    loader = create_prior_loader(problem, is_training)
    layout, analysis, specified_prior = analyze_problem(problem, loader, noise_factor)
    prior = select_prior(
        layout.modality,
        analysis,
        loader,
        specified_prior=specified_prior,
        is_noise_estimated=analysis.noise.is_estimated,
    )
    return build_plan(layout.modality, analysis, prior, problem.options, sample_count=sample_count), layout
