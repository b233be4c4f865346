"""The proximal solver for volume deconvolution, which a lower bound on the image makes much better posed."""

import torch
from torch import Tensor

from ..core import crop_to_shape
from ..linear import Convolution

_ITERATION_COUNT = 8
# ADMM penalty of the split `u = A x`, divided by gamma.
_DATA_PENALTY = 0.07
# ADMM penalty of the split of the image, minus 1, divided by the square root of gamma.
_IMAGE_PENALTY = 0.02
_OVER_RELAXATION = 1.7


class BoundConstrainedSolver:
    """Minimizes `gamma/2 |A x - y|_W^2 + 1/2 |x - z|^2` subject to `x >= lower_bound`, by a few ADMM iterations.

    The blurred image is a split variable (Almeida and Figueiredo, IEEE TIP 2013), so unknown boundaries, weights,
    and missing or saturated measurements add no cost. Each call continues the iteration of the previous one.

    Args:
        convolution: The operator `A`, without downsampling.
        y: Measurement in normalized units, shape (B, C, *output_shape).
        weights: Diagonal of `W`, zero at missing measurements. It broadcasts against `y`.
        saturated_mask: Boolean mask of the saturated measurements, which are only lower bounds on `A x`, or None.
        lower_bound: Lower bound that broadcasts against the image, or None.
    """

    def __init__(
        self,
        convolution: Convolution,
        y: Tensor,
        weights: Tensor,
        saturated_mask: Tensor | None,
        lower_bound: Tensor | None,
    ) -> None:
        """Store the problem."""
        self._convolution = convolution
        self._y = y
        self._weights = weights
        self._saturated_mask = saturated_mask
        self._lower_bound = lower_bound

    def prox(self, z: Tensor, gamma: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Approximate the minimizer.

        Args:
            z: Proximal center in normalized units, shape (B, C, *size).
            gamma: Weight of the data term, shape (B, 1, ...).
            memory: ADMM state from the previous call, or None in the first call.

        Returns:
            The estimate, which has the shape of `z` and satisfies the bound, and the `memory` for the next call.
        """
        space = self._convolution.space
        fft_shape = self._convolution.fft_shape
        transfer = self._convolution.transfer
        data_penalty = _DATA_PENALTY * gamma
        image_penalty = 1 + _IMAGE_PENALTY * gamma.sqrt()
        inverse_spectrum = (image_penalty + data_penalty * self._convolution.gram).reciprocal()
        data_filter = data_penalty * inverse_spectrum * transfer.conj()
        image_filter = image_penalty * inverse_spectrum
        data_step_size = gamma * self._weights / (gamma * self._weights + data_penalty)

        # Each state is the sum of a split variable and its scaled dual variable, as in Douglas-Rachford splitting.
        image_state, data_state = self._load_states(z, memory)
        for _ in range(_ITERATION_COUNT):
            x = self._apply_image_prox(image_state, z, image_penalty)
            u = self._apply_data_prox(data_state, data_step_size)
            # lerp(state, variable, 2) is the reflection 2 variable - state.
            spectrum = torch.addcmul(
                image_filter * space.fft(image_state.lerp(x, 2), fft_shape),
                data_filter,
                space.fft(data_state.lerp(u, 2), fft_shape),
            )
            image_state = image_state.add(
                crop_to_shape(space.ifft(spectrum, fft_shape), space.size) - x, alpha=_OVER_RELAXATION
            )
            data_state = data_state.add(space.ifft(spectrum * transfer, fft_shape) - u, alpha=_OVER_RELAXATION)
        x = self._apply_image_prox(image_state, z, image_penalty)
        return x, torch.cat([image_state.flatten(1), data_state.flatten(1)], dim=1)

    def _load_states(self, z: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Unpack the image state and the data state from `memory`, or initialize them with `z` and its blur."""
        space = self._convolution.space
        fft_shape = self._convolution.fft_shape
        if memory is None:
            return z, space.ifft(space.fft(z, fft_shape) * self._convolution.transfer, fft_shape)
        image_length = z[0].numel()
        return memory[:, :image_length].view(z.shape), memory[:, image_length:].view(*z.shape[:2], *fft_shape)

    def _apply_image_prox(self, image_state: Tensor, z: Tensor, image_penalty: Tensor) -> Tensor:
        """Move the image state towards `z`, and project it onto the bound."""
        x = image_state.lerp(z, 1 / (1 + image_penalty))
        return x if self._lower_bound is None else x.maximum(self._lower_bound)

    def _apply_data_prox(self, data_state: Tensor, step_size: Tensor) -> Tensor:
        """Move the measured entries of the data state towards `y`, and keep those beyond the boundary."""
        u = data_state.clone()
        measured_view = crop_to_shape(u, self._convolution.output_shape)
        update = (self._y - measured_view) * step_size
        if self._saturated_mask is not None:
            update = torch.where(self._saturated_mask, update.relu(), update)
        measured_view.add_(update)
        return u
