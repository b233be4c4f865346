"""Convolution followed by subsampling."""

import torch
from torch import Tensor
from torch.nn import functional

from ..operators import (
    CirculantMatrix,
    ClosedFormSolver,
    Convolution,
    LinearOperator,
    MissingDataSolver,
    Outliers,
    PaddedConvolution,
    ProxSolver,
    UnknownBoundarySolver,
    detect_outliers,
    divide_or_zero,
    pad_edges,
)
from ._image_domain import ImageDomainModality

# Weight of the data in the initial estimate for a kernel that removes the mean.
_INITIAL_GAMMA = 100


class SuperResolution(ImageDomainModality[Convolution | PaddedConvolution]):
    """The model `y = subsample(k * x) + noise`. `Deconvolution` is its special case with a factor of 1."""

    default_method = "hqs"

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept convolutions with any boundary condition and subsampling factor."""
        return isinstance(operator, Convolution | PaddedConvolution)

    @property
    def _convolution(self) -> Convolution:
        """The operator without its padding step."""
        if isinstance(self.operator, PaddedConvolution):
            return self.operator.valid_convolution
        return self.operator

    def _interpolate_measurement(self, y: Tensor, mode: str) -> Tensor:
        """Interpolate values from the grid of the measurement to that of the image, and extend them past the border."""
        convolution = self._convolution
        factor = convolution.factor
        x = y if factor == 1 else functional.interpolate(y, scale_factor=factor, mode=mode)
        offsets = [
            origin - (kernel_length + factor - 2) // 2
            for origin, kernel_length in zip(convolution.origin, convolution.kernel.shape[2:], strict=True)
        ]
        return self._remove_padding(pad_edges(x, convolution.space, offsets))

    def _remove_padding(self, x: Tensor) -> Tensor:
        """Crop an image of `_convolution` to the domain of the operator."""
        return self.operator.remove_padding(x) if isinstance(self.operator, PaddedConvolution) else x

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Interpolate the measurement to the image grid, and extend it past its border."""
        convolution = self._convolution
        if convolution.has_image_domain_output:
            return self._interpolate_measurement(
                y / convolution.constant_response, "bicubic" if y.ndim == 4 else "trilinear"
            )
        gamma = torch.full_like(convolution.operator_norm, _INITIAL_GAMMA)
        return self._remove_padding(convolution.apply_regularized_inverse(y, gamma))

    def detect_outliers(self, y: Tensor) -> Outliers | None:
        """Also pass highlights through whose edges lack the undershoot of the filter, as after a box filter."""
        if self.operator.psf is not None or not self._has_real_image_data or y.ndim != 4:
            return super().detect_outliers(y)
        kernel = self._convolution.kernel
        return detect_outliers(
            y, self.operator.observed, is_image=True, psf=None, has_undershoot=bool(kernel.amin() < 0)
        )

    def build_passthrough_image(self, y: Tensor, passthrough_mask: Tensor) -> Tensor | None:
        """Interpolate among the passthrough entries, on the pixels that they cover."""
        if not self.operator.has_image_domain_output:
            return None
        mode = "bilinear" if y.ndim == 4 else "trilinear"
        weights = passthrough_mask.to(y)
        values = self._interpolate_measurement(torch.where(passthrough_mask, y, 0) / self._convolution.flat_field, mode)
        is_covered = self._interpolate_measurement(weights, "nearest") > 0
        return torch.where(is_covered, divide_or_zero(values, self._interpolate_measurement(weights, mode)), torch.nan)

    def build_prox_solver(self, sigma: Tensor, weights: Tensor | None, excluded_mask: Tensor | None) -> ProxSolver:
        """Use FFTs, and iterate only on the entries that are excluded or lie past the border."""
        operator = self.operator
        if not isinstance(operator, Convolution) or weights is not None:
            return super().build_prox_solver(sigma, weights, excluded_mask)
        if excluded_mask is not None:
            return MissingDataSolver(operator, sigma, excluded_mask)
        return ClosedFormSolver(operator) if operator.has_closed_form else UnknownBoundarySolver(operator, sigma)

    def approximate_gram_matrix(self, y: Tensor) -> CirculantMatrix:
        """Crop the Gram matrix of the periodic operator that embeds this one."""
        convolution = self._convolution
        periodic_gram = CirculantMatrix(eigenvalues=convolution.gram, size=tuple(convolution.fft_shape))
        return periodic_gram.crop(self.get_measurement_size(y))

    @property
    def _has_circulant_gram_matrix(self) -> bool:
        return self.operator.has_closed_form
