"""The proximal solver for a convolution with missing measurements at arbitrary positions."""

import torch
from torch import Tensor

from ..core import Space, crop_to_shape, solve_conjugate_gradient
from ..linear import Convolution
from ._prox_solver import ProxSolver
from ._unknown_boundary import InnerIterationLimits


class MissingDataSolver(ProxSolver):
    """Imputes the missing measurements by conjugate gradients, then applies the periodic closed form.

    As in `UnknownBoundarySolver`, the missing entries and those beyond the boundary take the values that constrain the
    image least: they minimize `e' (A A' + I / gamma)^-1 e`, where `e` is the completed residual and `A` is periodic.

    Args:
        convolution: The operator.
        sigma: Noise standard deviation in normalized units, one per image. It determines the iteration counts.
        missing_mask: Boolean mask (B, C, *output_shape) of the measurements to ignore.
    """

    def __init__(self, convolution: Convolution, sigma: Tensor, missing_mask: Tensor) -> None:
        """Mark the unknown entries of the periodic operator's output."""
        self._convolution = convolution
        self._iteration_limits = InnerIterationLimits.from_sigma(sigma)
        self._fft_space = Space(convolution.space.channels, tuple(convolution.fft_shape))
        self._is_unknown = torch.ones(
            len(missing_mask), *self._fft_space.shape, dtype=torch.bool, device=missing_mask.device
        )
        crop_to_shape(self._is_unknown, convolution.output_shape).copy_(missing_mask)

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        """Compute the correction, without warm-start state. See `ProxSolver.compute_correction`."""
        spectrum = self._convolution.gram + 1 / gamma
        inverse_spectrum = 1 / spectrum
        padded_residual = residual.new_zeros(self._is_unknown.shape)
        crop_to_shape(padded_residual, self._convolution.output_shape).copy_(residual)
        padded_residual = padded_residual * ~self._is_unknown

        step_count, limits = self._iteration_limits.get_limits(step)
        imputed = solve_conjugate_gradient(
            lambda values: self._filter_into_unknowns(values, inverse_spectrum),
            -self._filter_into_unknowns(padded_residual, inverse_spectrum),
            step_count,
            lambda values: self._filter_into_unknowns(values, spectrum),
            limits=None if limits is None else limits.view_as(gamma),
            is_matrix_learnable=self._convolution.gram.requires_grad,
        )
        return self._convolution.apply_regularized_inverse(padded_residual + imputed.x, gamma), None

    def _filter_into_unknowns(self, values: Tensor, response: Tensor) -> Tensor:
        """Apply a periodic filter with the half spectrum `response`, and zero the result at the measured entries."""
        return self._fft_space.ifft(self._fft_space.fft(values) * response) * self._is_unknown
