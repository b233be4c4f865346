"""Fits of the constant, affine and spatial variance models to the variances that the network predicts per patch."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ._features import NoiseFeatures
from ._network import compute_bilinear_basis

_REWEIGHTING_STEP_COUNT = 2
# Tikhonov weight that pulls a knot with few patches toward the mean log variance.
_KNOT_RIDGE = 0.1
# The intercept of the affine model is at least this fraction of the smallest variance.
_MIN_INTERCEPT_FRACTION = 0.3


def _compute_patch_weights(log_variance: Tensor, features: NoiseFeatures) -> Tensor:
    """Return (planes, patches) weights that average over the valid patches, in the dtype of `log_variance`."""
    valid = features.valid_mask.to(log_variance)
    return valid / valid.sum(1, keepdim=True).clamp_min(1)


def compute_mean_log_variance(log_variance: Tensor, features: NoiseFeatures) -> Tensor:
    """Fit only the constant model, which is all that white noise requires.

    Args:
        log_variance: Predicted log variance of each patch, shape (planes, patches).
        features: Supplies the validity of each patch.

    Returns:
        The mean of `log_variance` over the valid patches, shape (planes, 1).
    """
    return (_compute_patch_weights(log_variance, features) * log_variance).sum(1, keepdim=True)


def _fit_spatial_model(log_deviation: Tensor, features: NoiseFeatures) -> Tensor:
    """Fit (planes, knots) bilinear coefficients to the (planes, patches) `log_deviation` by ridge regression."""
    basis = compute_bilinear_basis(features.positions) * features.valid_mask[..., None]
    normal_matrix = basis.mT @ basis + _KNOT_RIDGE * torch.eye(basis.shape[2], dtype=basis.dtype, device=basis.device)
    coefficients: Tensor = torch.linalg.solve(normal_matrix, (log_deviation[:, None] @ basis).mT)
    return coefficients[..., 0]


def _fit_affine_model(brightness: Tensor, variance: Tensor, patch_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `variance = intercept + slope * brightness` over (planes, patches), and return the slope and the intercept.

    The errors of `variance` are relative, so each step of least squares is weighted by the fit of the previous step.
    """
    min_intercept = _MIN_INTERCEPT_FRACTION * variance.amin(1, keepdim=True)
    fitted_variance = variance
    for _ in range(_REWEIGHTING_STEP_COUNT):
        weights = patch_weights / (fitted_variance.detach() * variance.detach()) + 1e-30
        weights = weights / weights.sum(1, keepdim=True)
        mean_brightness = (weights * brightness).sum(1, keepdim=True)
        mean_variance = (weights * variance).sum(1, keepdim=True)
        centered_brightness = brightness - mean_brightness
        brightness_variance = (weights * centered_brightness.square()).sum(1, keepdim=True)
        covariance = (weights * centered_brightness * variance).sum(1, keepdim=True)
        slope = (covariance / (brightness_variance + 1e-12)).relu()
        intercept = (mean_variance - slope * mean_brightness).maximum(min_intercept)
        fitted_variance = intercept + slope * brightness
    return slope, intercept


class VarianceModelFits(NamedTuple):
    """Parameters of the three variance models for each plane, in normalized units.

    The affine model is `variance = intercept + slope * (brightness - min_brightness)`.

    Attributes:
        constant_variance: Variance of the constant model, shape (planes, 1).
        slope: Non-negative slope of the affine model, shape (planes, 1).
        min_brightness: Mean of the darkest valid patch, shape (planes, 1).
        intercept: Variance of the affine model at `min_brightness`, shape (planes, 1).
        knot_log_variance: Log variance of the spatial model at the knots of a square grid, shape (planes, knots).
    """

    constant_variance: Tensor
    slope: Tensor
    min_brightness: Tensor
    intercept: Tensor
    knot_log_variance: Tensor

    @classmethod
    def from_log_variance(cls, log_variance: Tensor, features: NoiseFeatures) -> Self:
        """Fit all three models. The fits are differentiable with respect to `log_variance`.

        Args:
            log_variance: Predicted log variance of each patch, shape (planes, patches).
            features: Supplies the brightness, position and validity of each patch.

        Returns:
            The parameters of the models.
        """
        valid = features.valid_mask.to(log_variance)
        patch_weights = _compute_patch_weights(log_variance, features)
        mean_log_variance = compute_mean_log_variance(log_variance, features)
        constant_variance = mean_log_variance.exp()
        log_deviation = (log_variance - mean_log_variance) * valid

        valid_brightness = torch.where(features.valid_mask, features.brightness, torch.inf)
        min_brightness = valid_brightness.amin(1, keepdim=True).nan_to_num(posinf=0)
        relative_brightness = ((features.brightness - min_brightness) * valid).double()
        slope, intercept = _fit_affine_model(relative_brightness, log_deviation.double().exp(), patch_weights)
        return cls(
            constant_variance=constant_variance,
            slope=constant_variance * slope.to(constant_variance),
            min_brightness=min_brightness,
            intercept=constant_variance * intercept.to(constant_variance),
            knot_log_variance=mean_log_variance + _fit_spatial_model(log_deviation, features),
        )

    def evaluate_log_variances(self, features: NoiseFeatures) -> Tensor:
        """Evaluate each model at each patch.

        Args:
            features: Supplies the brightness and position of each patch.

        Returns:
            Log variances, shape (planes, 3, patches), in the order of `MODEL_KINDS`.
        """
        affine = (self.intercept + self.slope * (features.brightness - self.min_brightness).relu()).log()
        spatial = (compute_bilinear_basis(features.positions) @ self.knot_log_variance[..., None])[..., 0]
        return torch.stack([self.constant_variance.log().expand_as(affine), affine, spatial], dim=1)
