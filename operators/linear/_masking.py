"""Diagonal operators: denoising, inpainting, demosaicing and per-pixel gains."""

from dataclasses import replace

from torch import Tensor

from ..core import (
    ChannelSplit,
    Space,
    average_per_image,
    compute_peak,
    require_broadcastable,
    require_finite,
    require_signal,
)
from ._linear_operator import LinearOperator


class Masking(LinearOperator):
    """Elementwise multiplication, `y = mask * x`.

    Args:
        mask: Real gains (B or 1, C or 1, *space.size) in the precision of the measurement; zero where unobserved.
        space: Space of the images.
        like: Tensor with the batch size, dtype and device of the computation.
        is_identity: Whether `mask` is one constant, so that the problem is denoising.

    Attributes:
        mask: The gains divided by `operator_norm`, in the dtype of the computation.

    Raises:
        ValueError: If `mask` does not match the batch, is not finite, or is all zeros.
    """

    has_closed_form = True
    has_image_domain_output = True

    def __init__(self, mask: Tensor, space: Space, like: Tensor, is_identity: bool = False) -> None:
        """Validate and normalize the mask."""
        require_broadcastable("mask", mask.shape, (len(like), *space.shape))
        require_finite("mask", mask)
        self.space = space
        self.is_identity = is_identity
        self._flat_field = mask
        self.operator_norm = compute_peak(mask).to(like)
        require_signal(self.operator_norm, "the mask is all zeros. It must be non-zero where pixels are observed")
        self.mask = mask.to(like) / self.operator_norm
        self.observed = mask != 0
        self.channel_weights = None if space.is_complex else mask
        self.is_well_conditioned = bool((self.mask == self.observed).all())

    def forward(self, x: Tensor) -> Tensor:
        """Multiply the images `x` by the mask."""
        return self.mask * x

    def adjoint(self, y: Tensor) -> Tensor:
        """Multiply the data `y` by the mask, which is self-adjoint."""
        return self.mask * y

    def apply_regularized_inverse(self, y: Tensor, gamma: Tensor) -> Tensor:
        """Solve the regularized least-squares problem of each pixel.

        Args:
            y: Data (B, *space.shape).
            gamma: Non-negative weight of the data term. Unlike for other operators, it may vary between pixels.

        Returns:
            `(A'A + I / gamma)^-1 A' y`, with the shape of `y`.
        """
        # This form avoids 1 / gamma, which has no finite gradient at an excluded pixel, where gamma is 0.
        weighted_mask = gamma * self.mask
        return y * (weighted_mask / (weighted_mask * self.mask + 1))

    def split_channels(self, split: ChannelSplit) -> "Masking":
        """Build the single-channel mask for the batch that `split` folds."""
        like = self.operator_norm.new_empty(split.image_count * split.distinct_channel_count, 0)
        return Masking(split.fold(self._flat_field), replace(self.space, channels=1), like, self.is_identity)

    @property
    def flat_field(self) -> Tensor:
        """The physical gains."""
        return self._flat_field

    @property
    def mean_eigenvalue(self) -> Tensor:
        """Mean square of the normalized mask."""
        return average_per_image(self.mask.square())

    @property
    def dc_energy_loss(self) -> Tensor:
        """Fraction of a constant image's energy that the mask removes."""
        return 1 - self.mean_eigenvalue
