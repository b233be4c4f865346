"""Pixelwise masks and gains, including color filter arrays."""

import torch
from torch import Tensor

from .._doubts import Doubt
from ..operators import (
    CirculantMatrix,
    ClosedFormSolver,
    LinearOperator,
    Masking,
    NoiseModel,
    NormalizedProblem,
    ProxSolver,
    WeightedMaskSolver,
    compute_masked_rms,
    detect_inverted_mask,
    divide_or_zero,
    fill_by_pyramid,
    interpolate_between_planes,
)
from ._analysis import DoubtFlags
from ._image_domain import ImageDomainModality

# A pixel is passed through if at least this fraction of its initial estimate comes from passthrough entries.
_MIN_PASSTHROUGH_FRACTION = 0.98


class Inpainting(ImageDomainModality[Masking]):
    """The model `y = mask * x + noise`."""

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept every diagonal operator."""
        return isinstance(operator, Masking)

    def check_input(self, y: Tensor) -> DoubtFlags:
        """Test whether the image content lies where the mask is zero."""
        return {Doubt.INVERTED_MASK: detect_inverted_mask(y, self.operator.observed)}

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Interpolate the observed pixels."""
        mask = self.operator.mask
        x = fill_by_pyramid(mask * y, mask.square())
        if self.operator.space.rank == 3:
            # The pyramid blurs a missing plane, which the prior would preserve as a dark line in axial sections.
            return interpolate_between_planes(x, self.operator.observed)
        return x

    def build_passthrough_image(self, y: Tensor, passthrough_mask: Tensor) -> Tensor | None:
        """Map the passthrough entries to the image grid in the same way as the initial estimate."""
        fraction = self.estimate_initial_image((passthrough_mask * self.operator.constant_response).to(y))
        values = self.estimate_initial_image(torch.where(passthrough_mask, y, 0) / self.operator.operator_norm)
        return torch.where(fraction > _MIN_PASSTHROUGH_FRACTION, divide_or_zero(values, fraction), torch.nan)

    def _get_entry_gains(self, problem: NormalizedProblem) -> Tensor:
        return self.operator.mask * problem.valid_mask

    def _needs_data_weights(self, noise_model: NoiseModel) -> bool:
        # A diagonal data step spreads nothing.
        return False

    def build_prox_solver(self, sigma: Tensor, weights: Tensor | None, excluded_mask: Tensor | None) -> ProxSolver:
        """Use the closed form, which exists for any weights."""
        weights = self._combine_weights(sigma, weights, excluded_mask)
        return ClosedFormSolver(self.operator) if weights is None else WeightedMaskSolver(self.operator, weights)

    def approximate_gram_matrix(self, y: Tensor) -> CirculantMatrix:
        """Use the mean square gain of the observed pixels at every frequency."""
        gain = compute_masked_rms(self.operator.mask, self.operator.observed)
        return CirculantMatrix(eigenvalues=gain.square(), size=self.get_measurement_size(y))

    def get_slicing_axes(self) -> tuple[int, ...]:
        """Avoid axes with an unobserved slice, in which the denoiser could only blur what other axes filled in."""
        all_axes = super().get_slicing_axes()
        observed = self.operator.observed
        if observed.numel() == 1:
            return all_axes
        complete_axes = tuple(axis for axis in all_axes if observed.movedim(axis, 1).flatten(2).any(2).all())
        return complete_axes or all_axes
