"""The noise level of data that has no smooth region to estimate it from, as in compressed sensing."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..modalities import Modality
from ..operators import (
    NoiseEstimate,
    NormalizedProblem,
    WhiteNoise,
    average_per_image,
    compute_masked_rms,
    divide_or_zero,
    dot,
    generate_probe_noise,
)
from ..priors import Prior
from ..samplers import ADMM, run_steps
from ._analysis import analyze_measurement
from ._options import SolveOptions
from ._plan import build_plan

# An upper bound is accepted as the level if the data has enough entries per unknown and a much larger signal.
_MIN_ENTRIES_PER_UNKNOWN = 0.75
_MAX_BOUND_TO_SIGNAL_RATIO = 0.3
# It is also accepted below this level, in normalized units, where the schedules barely depend on it.
_NEGLIGIBLE_SIGMA = 0.0025

_INITIAL_SIGMA_TO_SIGNAL_RATIO = 0.15
_MAX_UPDATE_COUNT = 3
_RELATIVE_TOLERANCE = 0.1
_MAX_TRIAL_STEP_COUNT = 16
# Standard deviation of the perturbation of `y`, relative to the current level.
_PERTURBATION_SCALE = 0.3
_PERTURBATION_SEED = 4
# The update approaches its fixed point slowly, so its ratio is raised to this power.
_OVER_RELAXATION = 1.3
# Lower bound on the residual's degrees of freedom, as a fraction of the number of entries.
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 0.02


def _compute_trial_residual(modality: Modality[Any], problem: NormalizedProblem, prior: Prior, sigma: Tensor) -> Tensor:
    """Solve approximately at `sigma`, and return the residual before the final data step, which would hide it."""
    analysis = analyze_measurement(modality, problem, NoiseEstimate(WhiteNoise(sigma)))
    options = SolveOptions(method=ADMM(max_iter=_MAX_TRIAL_STEP_COUNT))
    fidelity = modality.build_fidelity(analysis).limit_inner_iterations()
    plan = build_plan(modality, analysis, prior, options, fidelity=fidelity)
    return problem.compute_residual(run_steps(plan.method, plan.task, plan.annealing_step_count).state.x)


def estimate_sigma_from_residual(
    modality: Modality[Any], problem: NormalizedProblem, prior: Prior, upper_bound: Tensor
) -> Tensor:
    """Estimate a white noise level by MacKay's update `sigma^2 <- |y - A x|^2 / (m - df)` (Neural Computation 1992).

    Here `x` is solved at the previous `sigma`, and `m` is the number of entries. The degrees of freedom `df` are
    estimated from the response to a random perturbation of `y` (Ramani, Blu and Unser, IEEE TIP 2008). Noise far below
    the error of `x` is overestimated, but then has little effect on the result.

    Args:
        modality: The modality of the operator.
        problem: The normalized problem.
        prior: The prior of the trial solves.
        upper_bound: A bound on the level of each image, shape (B, 1, ...). It may be infinite.

    Returns:
        The level in normalized units, with the shape of `upper_bound`.
    """
    mask = problem.unsaturated_mask
    signal_rms = compute_masked_rms(problem.centered_y * mask, mask)
    entry_count = average_per_image(mask.to(upper_bound)) * problem.y[0].numel()
    is_well_sampled = entry_count / problem.initial_image[0].numel() >= _MIN_ENTRIES_PER_UNKNOWN
    is_tight = is_well_sampled & (upper_bound < _MAX_BOUND_TO_SIGNAL_RATIO * signal_rms)
    has_converged = is_tight | (upper_bound < _NEGLIGIBLE_SIGMA)
    sigma = torch.where(has_converged, upper_bound, upper_bound.minimum(_INITIAL_SIGMA_TO_SIGNAL_RATIO * signal_rms))

    probe = generate_probe_noise(problem.y.shape[1:], problem.y, _PERTURBATION_SEED) * mask
    for _ in range(_MAX_UPDATE_COUNT):
        if has_converged.all():
            break
        amplitude = _PERTURBATION_SCALE * sigma
        perturbed_problem = replace(problem, y=problem.y + amplitude * probe)
        residual = _compute_trial_residual(modality, problem, prior, sigma)
        perturbed_residual = _compute_trial_residual(modality, perturbed_problem, prior, sigma)
        response = divide_or_zero(perturbed_residual - residual, amplitude)
        degrees_of_freedom = dot(probe, response).maximum(_MIN_RESIDUAL_DEGREES_OF_FREEDOM * dot(probe, probe))
        ratio = divide_or_zero((dot(residual, residual) / degrees_of_freedom).sqrt(), sigma)
        previous_sigma = sigma
        sigma = torch.where(has_converged, sigma, upper_bound.minimum(sigma * ratio**_OVER_RELAXATION))
        has_converged = (sigma - previous_sigma).abs() <= _RELATIVE_TOLERANCE * previous_sigma
    return sigma
