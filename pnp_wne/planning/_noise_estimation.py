"""Estimation of the noise model when the caller specifies none."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..modalities import Modality
from ..operators import (
    CorrelatedNoise,
    NoiseEstimate,
    NoiseMap,
    NoiseModel,
    NormalizedProblem,
    PoissonGaussian,
    WhiteNoise,
)
from ..priors import Prior
from ._analysis import evaluate_noise_model
from ._residual_noise import estimate_sigma_from_residual

# Down to this relative background contrast, a second estimate gives the same result as the first.
_MIN_CONTRAST_FOR_SINGLE_ESTIMATE = 0.5


def _apply_noise_floor(model: NoiseModel, min_sigma: Tensor) -> NoiseModel:
    """Raise an estimated model to at least white noise of `min_sigma`."""
    if isinstance(model, PoissonGaussian):
        return replace(model, read=model.read.maximum(min_sigma))
    if isinstance(model, WhiteNoise | NoiseMap):
        return replace(model, sigma=model.sigma.maximum(min_sigma))
    if isinstance(model, CorrelatedNoise):
        return replace(model, spectrum=model.spectrum.maximum(min_sigma.square()))
    return model


def _estimate_at_contrast(
    modality: Modality[Any], problem: NormalizedProblem, get_prior: Callable[[], Prior], contrast: Tensor | float
) -> NoiseEstimate:
    """Estimate the noise on the scale of `contrast`. The result is at least the quantization noise."""
    estimate = modality.estimate_noise(problem, contrast)
    model = estimate.model.scale(contrast)
    if estimate.is_upper_bound:
        bound = model.compute_sigma(problem.y)
        model = WhiteNoise(estimate_sigma_from_residual(modality, problem, get_prior(), bound))
    independent_model = estimate.independent_model
    if independent_model is not None:
        independent_model = _apply_noise_floor(independent_model.scale(contrast), problem.quantization_sigma)
    model = _apply_noise_floor(model, problem.quantization_sigma)
    return replace(estimate, model=model, independent_model=independent_model, is_upper_bound=False, is_estimated=True)


@torch.no_grad()
def estimate_noise(
    modality: Modality[Any], problem: NormalizedProblem, get_prior: Callable[[], Prior]
) -> NoiseEstimate:
    """Estimate the noise model of `problem.y`.

    The estimators cannot resolve noise far below the image contrast. If bright sources reduce the relative background
    contrast below 0.5, `y` is rescaled by that contrast and the noise is estimated again.

    Args:
        modality: The modality of the operator.
        problem: The normalized problem.
        get_prior: Returns the prior for trial solves. It is called only if the data gives just an upper bound.

    Returns:
        The estimate in normalized units.
    """
    estimate = _estimate_at_contrast(modality, problem, get_prior, 1.0)
    precision = evaluate_noise_model(modality, problem, estimate.model)
    dynamic_range = modality.estimate_dynamic_range(problem, precision.rms_sigma, precision.relative_sigma)
    if dynamic_range is None or (dynamic_range.background_contrast >= _MIN_CONTRAST_FOR_SINGLE_ESTIMATE).all():
        return estimate
    contrast = (dynamic_range.background_contrast / _MIN_CONTRAST_FOR_SINGLE_ESTIMATE).clamp_max(1)
    return _estimate_at_contrast(modality, problem, get_prior, contrast)
