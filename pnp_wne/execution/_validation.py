"""Tests of whether a run converged and its image fits the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._doubts import Doubt
from ..modalities import MeasurementAnalysis, ResidualAnalysis
from ..operators import compute_masked_rms, divide_or_zero
from ..planning import Plan
from ..samplers import RunResult

# A correct result leaves a residual of up to this multiple of the noise, plus this much detail that the prior
# smoothed away, in normalized units.
_MAX_RESIDUAL_TO_NOISE_RATIO = 2
_MAX_SMOOTHED_DETAIL = 0.06
# Noise has no spatial structure, so the correlated component of the residual may use only half of that allowance.
_STRUCTURE_PENALTY = 2
_MAX_NOISE_TO_SIGNAL_RATIO = 3
_MAX_NOISE_FAILURE_PROBABILITY = 0.15
# The noise of a smaller image is always uncertain, so a doubt would carry no information.
_MIN_PIXEL_COUNT_FOR_NOISE_DOUBT = 48 * 48


class SolutionDiagnostics(NamedTuple):
    """The outcome of the validation for each element of the solver's batch.

    Attributes:
        converged: Shape (B,).
        misfit: RMS residual of the returned image in normalized units, shape (B, 1, ...).
        doubt_flags: Booleans of shape (number of doubts, B), in the order of `Doubt`.
        misfit_map: The whitened residual of the denoiser's last output with unit noise variance, or None.
    """

    converged: Tensor
    misfit: Tensor
    doubt_flags: Tensor
    misfit_map: Tensor | None


def average_samples(x: Tensor, sample_count: int) -> Tensor:
    """Average the `sample_count` concatenated copies of a batch `x`."""
    return x if sample_count == 1 else x.unflatten(0, (sample_count, -1)).mean(0)


def _check_noise_model(analysis: MeasurementAnalysis, signal_rms: Tensor) -> dict[Doubt, Tensor]:
    """Flag noise levels that exceed the signal, and noise estimates that are likely to be harmful."""
    problem = analysis.problem
    max_sigma = _MAX_NOISE_TO_SIGNAL_RATIO * signal_rms + problem.quantization_sigma
    flags = {Doubt.SIGMA_TOO_LARGE: (analysis.precision.rms_sigma > max_sigma).flatten()}
    if analysis.precision.correlation is not None:
        is_overstated = analysis.precision.detect_overstated_spectrum(problem.centered_y, problem.valid_mask)
        flags[Doubt.SIGMA_TOO_LARGE] = flags[Doubt.SIGMA_TOO_LARGE] | is_overstated
    if problem.operator.space.pixel_count >= _MIN_PIXEL_COUNT_FOR_NOISE_DOUBT:
        has_signal = signal_rms > 2 * problem.quantization_sigma
        is_unreliable = analysis.noise.failure_probability > _MAX_NOISE_FAILURE_PROBABILITY
        flags[Doubt.NOISE_UNCLEAR] = (has_signal & is_unreliable).flatten()
    return flags


def validate_solution(plan: Plan, run_result: RunResult, image: Tensor) -> SolutionDiagnostics:
    """Decide whether a run can be trusted, without reading any value on the host.

    Several samples of one image are judged by their mean, and have converged only if all of them have.

    Args:
        plan: The plan of the run.
        run_result: The result of its iteration.
        image: The post-processed image in normalized units, averaged over the samples.

    Returns:
        The diagnostics. A constant image has converged and raises no doubt, unless its mask is inverted.
    """
    analysis = plan.analysis
    problem = analysis.problem
    mask = problem.unsaturated_mask
    rms_sigma = analysis.precision.rms_sigma
    last_iterate = average_samples(run_result.last_iterate, plan.sample_count)
    whitened_residual, residual = plan.fidelity.compute_whitened_residual(last_iterate)
    covariance = plan.modality.compute_neighbor_covariance(whitened_residual, mask)
    fit = ResidualAnalysis(
        image=image,
        misfit=compute_masked_rms(problem.compute_residual(image) * mask, mask),
        residual=residual,
        whitened_rms=compute_masked_rms(whitened_residual, mask),
        neighbor_covariance=torch.zeros_like(rms_sigma) if covariance is None else covariance,
        signal_rms=compute_masked_rms(problem.centered_y, problem.operator.observed),
    )

    has_stopped = run_result.stopped.view(plan.sample_count, -1).all(0)
    is_settled = run_result.settled.view(plan.sample_count, -1).all(0)
    is_stationary = has_stopped & is_settled
    residual_level = fit.whitened_rms.maximum(_STRUCTURE_PENALTY * fit.neighbor_covariance.relu().sqrt())
    max_detail = _MAX_SMOOTHED_DETAIL * analysis.precision.whitening_gain
    fits_data = (residual_level <= _MAX_RESIDUAL_TO_NOISE_RATIO * rms_sigma + max_detail).flatten()

    flags = dict.fromkeys(Doubt, torch.zeros_like(has_stopped))
    flags |= analysis.input_doubts
    flags |= _check_noise_model(analysis, fit.signal_rms)
    flags |= plan.modality.check_solution(analysis, fit)
    if analysis.noise.is_estimated:
        # These two doubts blame the caller's `sigma`.
        for doubt in (Doubt.SIGMA_TOO_LARGE, Doubt.SIGMA_TOO_SMALL):
            flags[Doubt.NOISE_UNCLEAR] = flags[Doubt.NOISE_UNCLEAR] | flags[doubt]
            flags[doubt] = torch.zeros_like(has_stopped)
    flags[Doubt.MAX_ITER] = ~has_stopped
    flags[Doubt.UNSETTLED] = has_stopped & ~is_settled
    # Report only the most specific cause.
    flags[Doubt.MISFIT] = is_stationary & ~fits_data & ~flags[Doubt.COILS_DISAGREE] & ~flags[Doubt.LOCAL_MINIMUM]
    flags[Doubt.SHARPENED_NOISE] = is_stationary & flags[Doubt.SHARPENED_NOISE]

    is_constant = (problem.scale == 0).flatten()
    doubt_flags = torch.stack(torch.broadcast_tensors(*flags.values()))
    return SolutionDiagnostics(
        converged=(is_stationary & fits_data & ~flags[Doubt.SHARPENED_NOISE] & ~flags[Doubt.LOCAL_MINIMUM])
        | is_constant,
        misfit=fit.misfit,
        doubt_flags=doubt_flags & (~is_constant | flags[Doubt.INVERTED_MASK]),
        misfit_map=None if covariance is None else divide_or_zero(whitened_residual, rms_sigma),
    )
