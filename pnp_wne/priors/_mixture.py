"""A per-image blend of two priors within one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..samplers import Schedule
from ._prior import Prior


@dataclass(frozen=True, kw_only=True)
class BlendedPrior(Prior):
    """A weighted mean of two priors, each evaluated only on the images where its weight is positive.

    The inherited fields describe the primary prior.

    Attributes:
        secondary: The second prior.
        secondary_weight: Its weight in each image, in [0, 1], shape (B, 1, ...).
        primary_indices: The indices of the images that need the primary prior.
        secondary_indices: The indices of the images that need the secondary prior.
    """

    secondary: Prior
    secondary_weight: Tensor
    primary_indices: Tensor
    secondary_indices: Tensor

    def select_per_image[Setting: (Tensor, Schedule)](self, get_setting: Callable[[Prior], Setting]) -> Setting:
        """Take each image's setting from the prior with the larger weight.

        Args:
            get_setting: Maps a prior to its setting for the whole batch.

        Returns:
            The combined setting.
        """
        return get_setting(self.secondary).where(self.secondary_weight > 0.5, get_setting(self))

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Denoise a batch.

        Args:
            x: The B images, (N, C, H, W). N is a multiple of B if it holds the planes of B volumes, or the several
                copies of the batch that posterior sampling uses.
            sigma: The noise level, (N, 1, 1, 1) or a (N, 1, H, W) map.

        Returns:
            The blended outputs, shaped like `x`.
        """
        rows_by_image = self._group_rows_by_image(x)
        output = torch.zeros_like(x)
        for denoise, image_indices, image_weights in (
            (super().__call__, self.primary_indices, 1 - self.secondary_weight),
            (self.secondary, self.secondary_indices, self.secondary_weight),
        ):
            rows = rows_by_image[image_indices].flatten()
            row_weights = image_weights.flatten()[image_indices, None].expand(-1, rows_by_image.shape[1])
            denoised = denoise(x[rows], sigma[rows])
            output.index_add_(0, rows, denoised * row_weights.reshape(-1, *[1] * (x.ndim - 1)))
        return output

    def _group_rows_by_image(self, x: Tensor) -> Tensor:
        """Return the indices along the first axis of `x` that belong to each image, (B, N / B)."""
        image_count = len(self.secondary_weight)
        rows = torch.arange(len(x), device=x.device)
        # The planes of a volume are consecutive, whereas copies repeat the whole batch.
        has_volume_planes = self.secondary_weight.ndim > x.ndim
        return rows.view(image_count, -1) if has_volume_planes else rows.view(-1, image_count).T


def blend_priors(primary: Prior, load_secondary: Callable[[], Prior], secondary_weight: Tensor) -> Prior:
    """Combine two priors as `(1 - w) primary + w secondary`, with one weight `w` for each image.

    Args:
        primary: The first prior.
        load_secondary: Returns the second prior. It is called only if a weight is positive.
        secondary_weight: `w`, in [0, 1], of shape (B, 1, 1, 1), or (B, 1, 1, 1, 1) for volumes.

    Returns:
        The blend, or one of the two priors itself if all weights are 0 or all are 1.
    """
    if not secondary_weight.any():
        return primary
    if (secondary_weight == 1).all():
        return load_secondary()
    return BlendedPrior(
        **vars(primary),
        secondary=load_secondary(),
        secondary_weight=secondary_weight,
        primary_indices=(secondary_weight < 1).flatten().nonzero()[:, 0],
        secondary_indices=(secondary_weight > 0).flatten().nonzero()[:, 0],
    )
