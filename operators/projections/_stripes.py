"""Detector stripes as a component of the noise that is almost constant along the views.

The noise of column `j` has the covariance `diag(1 / w_j) + basis diag(t_j) basis'`, where the basis holds the slowest
cosines along the views. The data then says little about the rings that a stripe would cause, and the prior decides.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..core import divide_or_zero
from ._detector_errors import remove_circles, subtract_background
from ._filters import apply_mean_filter
from ._geometry import ScanGeometry

# Each function of the basis can cost the information of one view.
_VIEWS_PER_BASIS_FUNCTION = 24
_MAX_BASIS_SIZE = 16
# The error of an iterate has similar power in the basis and in this many faster cosines, within this many columns.
_REFERENCE_FUNCTION_COUNT = 6
_REFERENCE_RADIUS = 2
# The coefficient of a stripe exceeds this multiple of that reference.
_STRIPE_THRESHOLD = 3
# The errors of a stripe are coherent across its columns, so its standard deviation must overstate their size.
_STRIPE_INFLATION = 2
# A denoiser removes weak rings more surely than real detail, so their best variance is below the true one.
_OFFSET_SIGMA_FACTOR = 0.6


@dataclass(frozen=True)
class StripePrecision:
    """The inverse of the covariance in this module's docstring, by the Woodbury identity.

    Attributes:
        weights: `w`, shape (B, C, views, detector). It is zero at excluded entries.
        basis: The basis, shape (views, K).
        posterior_covariance: That of the stripe coefficients given a residual, shape (B, C, K, K, detector).
    """

    weights: Tensor
    basis: Tensor
    posterior_covariance: Tensor

    @classmethod
    def from_variance(cls, weights: Tensor, basis: Tensor, variance: Tensor) -> Self:
        """Factor the covariance. `variance` is `t`, shape (B, C, K, detector)."""
        function_count = basis.shape[1]
        products = (basis[:, :, None] * basis[:, None]).flatten(1)
        gram = (weights.mT @ products).unflatten(-1, (function_count, function_count)).double()
        identity = torch.eye(function_count, device=basis.device)
        # The larger diagonal keeps the precision positive in spite of the rounding of `gram`.
        gram = gram * (1 + torch.finfo(weights.dtype).eps ** 0.75 * identity)
        column_variance = variance.mT.double()[..., None]
        covariance = torch.linalg.solve_ex(identity + column_variance * gram, column_variance * identity).result
        return cls(weights, basis, covariance.to(weights).movedim(2, -1).contiguous())

    def subtract_stripes(self, residual: Tensor) -> Tensor:
        """Subtract the posterior mean of the stripes from a `residual` (B, C, views, detector)."""
        correlations = self.basis.T @ (self.weights * residual)
        return residual - self.basis @ (self.posterior_covariance * correlations[:, :, None]).sum(3)

    def multiply(self, residual: Tensor) -> Tensor:
        """Multiply a `residual` (B, C, views, detector) by the inverse covariance."""
        return self.weights * self.subtract_stripes(residual)


@dataclass(frozen=True, kw_only=True)
class StripeModel:
    """A heavy-tailed distribution of the stripe coefficients, as a variance that follows the residual.

    Attributes:
        cosines: The basis, followed by the reference functions; shape (views, functions).
        min_variance: The lower bound on `t`, shape (B, C, K, detector).
        unit: The noise level that a weight of 1 stands for, in the units of the residuals; shape (B, 1, 1, 1).
        center: The center of rotation, in detector columns.
    """

    cosines: Tensor
    min_variance: Tensor
    unit: Tensor
    center: float

    @classmethod
    def from_geometry(cls, geometry: ScanGeometry, offset_sigma: Tensor, unit: Tensor) -> Self:
        """Build the model. `offset_sigma`, shape (B, C, 1, detector), is each column's uncertainty over `unit`."""
        view_count = len(geometry.angles)
        basis_size = min(max(1, view_count // _VIEWS_PER_BASIS_FUNCTION), _MAX_BASIS_SIZE)
        phases = math.pi * (geometry.view_angles.argsort(stable=True).argsort()[:, None] + 0.5) / view_count
        cosines = (phases * torch.arange(min(basis_size + _REFERENCE_FUNCTION_COUNT, view_count))).cos()
        is_constant = torch.arange(basis_size, device=offset_sigma.device)[:, None] == 0
        return cls(
            cosines=(cosines / cosines.square().sum(0).sqrt()).to(offset_sigma),
            min_variance=view_count * (_OFFSET_SIGMA_FACTOR * offset_sigma).square() * is_constant,
            unit=unit,
            center=geometry.center,
        )

    def estimate_precision(self, weights: Tensor, residual: Tensor) -> StripePrecision:
        """Raise the variance of each coefficient that stands out in `residual`, shape (B, C, views, detector)."""
        basis_size = self.min_variance.shape[2]
        variance = self.min_variance
        if self.cosines.shape[1] == basis_size + _REFERENCE_FUNCTION_COUNT:
            coefficients = self.cosines.T @ divide_or_zero(residual, self.unit)
            peaks = subtract_background(coefficients)
            offsets, drifts, references = peaks.tensor_split([1, basis_size], 2)
            power = torch.cat([remove_circles(offsets, self.center), drifts], 2).square()
            reference_power = apply_mean_filter(references.square().mean(2, keepdim=True), _REFERENCE_RADIUS)
            # A wide residual is an error of the iterate, and a data step with gaps would turn it into rings.
            reference_power = reference_power + (coefficients - peaks)[:, :, :basis_size].square()
            variance = variance + _STRIPE_INFLATION**2 * (power - _STRIPE_THRESHOLD**2 * reference_power).relu()
        return StripePrecision.from_variance(weights, self.cosines[:, :basis_size], variance)
