"""The annealing schedule of HQS and ADMM for a given problem and prior."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..modalities import MeasurementAnalysis, Modality
from ..priors import Prior
from ..runtime import CudaGraphFunction
from ..samplers import Schedule, ScheduleModel, Splitting

# The schedules were fitted to networks; a classical filter needs a slower annealing.
_MIN_STEP_COUNT_FOR_FILTERS = 16
# Extra steps for each factor of 10 by which bright sources lower the background contrast.
_STEPS_PER_CONTRAST_DECADE = 3

_build_schedule_in_cuda_graph = CudaGraphFunction(ScheduleModel.build_schedule, 16)


def get_default_step_count(modality: Modality[Any], prior: Prior, method: Splitting) -> Tensor:
    """Compute the number of annealing steps for an image without bright sources.

    Args:
        modality: The modality of the operator.
        prior: The prior, which stores the fitted counts.
        method: The method.

    Returns:
        Integer-valued counts of shape (B or 1, 1, ...).
    """
    _, dc_energy_loss = modality.get_schedule_features()

    def get_fitted_step_count(image_prior: Prior) -> Tensor:
        return modality.get_schedule_model(image_prior, method.fitted_for).get_default_step_count(dc_energy_loss)

    step_count = modality.adjust_step_count(prior.select_per_image(get_fitted_step_count)).detach()
    return step_count if prior.capabilities.learned else step_count.clamp_min(_MIN_STEP_COUNT_FOR_FILTERS)


def build_fitted_schedule(
    modality: Modality[Any],
    analysis: MeasurementAnalysis,
    prior: Prior,
    method: Splitting,
    *,
    strength: float,
    use_cuda_graph: bool,
) -> Schedule:
    """Evaluate the prior's fitted schedule model for a problem.

    Args:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.
        prior: The prior.
        method: The method. If its `steps` is set, no value is read by the host.
        strength: Factor on the denoiser's noise level.
        use_cuda_graph: Evaluate the model in a CUDA graph.

    Returns:
        The schedule. One longer than `method.max_iter` is compressed to that length: this gives the best image for
        the budget, but the run is still reported as not converged.
    """
    sigma = modality.get_assumed_sigma(analysis)
    mean_eigenvalue, dc_energy_loss = modality.get_schedule_features()
    contrast = analysis.background_contrast
    if method.steps is None:
        extra_step_count = -(_STEPS_PER_CONTRAST_DECADE * contrast.log10()).round()
        step_counts = get_default_step_count(modality, prior, method) + extra_step_count
    else:
        step_counts = torch.full_like(sigma, method.steps)
    row_count = min(method.steps or int(step_counts.max()), method.max_iter)

    def evaluate_model(image_prior: Prior) -> Schedule:
        arguments = (
            modality.get_schedule_model(image_prior, method.fitted_for),
            sigma,
            mean_eigenvalue.expand_as(sigma),
            dc_energy_loss.expand_as(sigma),
            step_counts.clamp_max(row_count),
            row_count,
            strength,
            contrast,
        )
        if use_cuda_graph:
            return _build_schedule_in_cuda_graph(sigma.device, *arguments)
        return ScheduleModel.build_schedule(*arguments)

    schedule = replace(prior.select_per_image(evaluate_model), steps=step_counts)
    if schedule.final_gamma is None:
        return schedule
    return replace(schedule, final_gamma=modality.limit_final_gamma(schedule.final_gamma, analysis))
