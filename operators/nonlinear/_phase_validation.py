"""Detection of failed phase retrieval."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import divide_or_zero, norm, sum_per_image
from ._amplitude_model import AmplitudeModel
from ._phase_retrieval import PhaseRetrievalOperator

# A correct image predicts the held-out entries better than an unrelated one by at least this many standard errors.
_MIN_PREDICTION_SCORE = 4
# The largest accepted estimate of the RMS error, relative to the standard deviation of the image.
_MAX_RELATIVE_ERROR = 0.25
# The sampling error that is subtracted from the evidence for an error.
_STANDARD_ERROR_COUNT = 2


class ValidationStatistics(NamedTuple):
    """How an image predicts the amplitudes. Each field has shape (B, 1, ...).

    Attributes:
        prediction_score: By how many standard errors it predicts the held-out entries better than an unrelated image
            with the same statistics. It is near 0 if the phases were not found.
        generalization_error: The squared error, relative to the variance of the image, that is implied by the excess of
            the held-out residual over the fitted one. It is large if there are too few measurements.
        structured_error: The same for the covariance of adjacent residuals, which noise does not have. It is large at
            a local minimum of oversampled patterns, such as a phase vortex in ptychography.
    """

    prediction_score: Tensor
    generalization_error: Tensor
    structured_error: Tensor


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average each image's `values` where `mask` is true; 0 if it is true nowhere."""
    return divide_or_zero(sum_per_image(values * mask), sum_per_image(mask.expand_as(values).to(values)))


def _compute_lower_confidence_bound(values: Tensor, mask: Tensor) -> Tensor:
    """Subtract `_STANDARD_ERROR_COUNT` standard errors from the mean of `values` where `mask` is true."""
    mean = _compute_masked_mean(values, mask)
    count = sum_per_image(mask.expand_as(values).to(values))
    return mean - _STANDARD_ERROR_COUNT * divide_or_zero(norm((values - mean) * mask), count)


def compute_validation_statistics(
    model: AmplitudeModel, operator: PhaseRetrievalOperator, x: Tensor
) -> ValidationStatistics:
    """Compare the residual of an image with that of an unrelated image, which is its own circular shift.

    The squared difference of the two predictions corresponds to twice the variance of the image. This converts a
    squared residual to a relative error of the image.

    Args:
        model: The amplitudes.
        operator: The operator of `model.problem`.
        x: The image in normalized units, which was fitted without `operator.held_out_mask`.

    Returns:
        The statistics.
    """
    problem = model.problem
    space = operator.space
    validation_mask = problem.valid_mask & operator.held_out_mask
    training_mask = problem.valid_mask & ~operator.held_out_mask
    shifted = problem.apply_phase(x).roll([length // 2 for length in space.size], space.axes)
    # The reflection decorrelates periodic objects too, and changes Fourier magnitudes, which a shift does not.
    unrelated = problem.remove_phase(shifted.flip(-1))
    residual, unrelated_residual = (
        model.precision.whiten_residual(model.amplitude - model.predict_amplitude(image), problem.valid_mask)
        for image in (x, unrelated)
    )
    image_variance = _compute_masked_mean((unrelated_residual - residual).square(), problem.valid_mask) / 2

    training_variance = _compute_masked_mean(residual.square(), training_mask)
    # The gains are bounded, or else the few brightest entries of a diffraction pattern would decide.
    squared_sum = unrelated_residual.square() + residual.square() + 2 * training_variance
    gains = divide_or_zero(unrelated_residual.square() - residual.square(), squared_sum) * validation_mask
    validation_variance = _compute_lower_confidence_bound(residual.square(), validation_mask).relu()
    # The noise variance is the geometric mean of the two; see `estimate_intensity_noise`.
    excess_variance = validation_variance - (validation_variance * training_variance).sqrt()
    centered = residual - _compute_masked_mean(residual, training_mask)
    covariance = _compute_lower_confidence_bound(
        centered * centered.roll(1, -1), training_mask & training_mask.roll(1, -1)
    )
    return ValidationStatistics(
        prediction_score=divide_or_zero(sum_per_image(gains), norm(gains)),
        generalization_error=divide_or_zero(excess_variance, image_variance),
        structured_error=divide_or_zero(covariance, image_variance),
    )


def detect_local_minimum(model: AmplitudeModel, operator: PhaseRetrievalOperator, x: Tensor) -> Tensor:
    """Flag the images that the data does not confirm; the arguments are those of `compute_validation_statistics`."""
    statistics = compute_validation_statistics(model, operator, x)
    # An unlit pixel leaves no residual, and its expected squared error is the variance of the image.
    squared_error = (
        operator.unlit_fraction + torch.maximum(statistics.generalization_error, statistics.structured_error).relu()
    )
    is_unconfirmed = statistics.prediction_score < _MIN_PREDICTION_SCORE
    return is_unconfirmed | (squared_error > _MAX_RELATIVE_ERROR**2) | operator.has_twin_image
