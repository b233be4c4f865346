"""A set of images on the training device, from which batches of random patches are drawn."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnp_wne.training import Patches

# Losses divide by a scene's standard deviation, so that of a constant image is raised to this.
_MIN_STD = 1e-4


class PatchDataset:
    """Stores images in one flat tensor, so that a whole batch of patches is a single indexing operation."""

    def __init__(self, images: Sequence[Tensor]) -> None:
        """Copy `images`: tensors of shape (C, H, W) on one device, with equal channel counts and any sizes."""
        self._values = torch.cat([image.flatten() for image in images])
        self._shapes = np.array([image.shape for image in images])
        element_counts = self._shapes.prod(1)
        self._offsets = element_counts.cumsum() - element_counts
        self._std_and_mean = torch.stack([torch.stack(torch.std_mean(image.float())) for image in images], dim=1)

    def draw_patches(self, count: int, size: int, rng: np.random.Generator) -> Patches:
        """Crop patches from random images at random positions, each in one of the eight rotations and reflections.

        Args:
            count: The number of patches.
            size: The height and width of a patch, in pixels. Smaller images are not drawn from.
            rng: The source of all random choices.

        Returns:
            Clean float32 patches on the device of the images.
        """
        image_indices = rng.choice(np.flatnonzero(self._shapes[:, 1:].min(1) >= size), count)
        channel_counts, heights, widths = self._shapes[image_indices].T
        tops = rng.integers(heights - size + 1)
        lefts = rng.integers(widths - size + 1)
        # Swapping the two strides transposes a patch, and negating one flips it.
        strides = rng.permuted([widths, np.ones_like(widths)], axis=0) * rng.choice([-1, 1], (2, count))
        origins = self._offsets[image_indices] + tops * widths + lefts
        # Along an axis with a negative stride, the patch starts at the opposite edge.
        origins += (size - 1) * (-strides).clip(0).sum(0)

        device = self._values.device
        addresses = torch.from_numpy(np.stack([image_indices, origins, heights * widths, *strides]))
        addresses = addresses.to(device, non_blocking=True)[..., None, None, None]
        image_index, origin, channel_stride, row_stride, column_stride = addresses
        columns = torch.arange(size, device=device)
        rows = columns[:, None]
        channels = columns[: channel_counts[0], None, None]
        flat_indices = origin + channel_stride * channels + row_stride * rows + column_stride * columns
        std, mean = self._std_and_mean[:, image_index]
        return Patches(exposures=self._values[flat_indices].float()[None], mean=mean, std=std.clamp_min(_MIN_STD))
