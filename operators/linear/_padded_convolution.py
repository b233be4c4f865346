"""Convolutions that extrapolate the image beyond its boundary, as deepinv's padding modes do."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core import ChannelSplit, Space
from ._convolution import Convolution
from ._linear_operator import LinearOperator


class PaddedConvolution(LinearOperator):
    """Padding, followed by a valid convolution and decimation.

    Unlike deepinv's, the adjoint is also correct for a kernel with a single row.

    Args:
        kernel: Tensor (B or 1, C or 1, *extent) in the precision of the measurement.
        space: Space of the images, before padding.
        factor: Decimation factor along every spatial axis.
        mode: Padding mode: "reflect", "replicate", "circular", or "constant" for zeros.
        like: Tensor with the batch size, dtype and device of the computation.

    Attributes:
        valid_convolution: The operator that is applied to the padded images.
    """

    def __init__(self, kernel: Tensor, space: Space, factor: int, mode: str, like: Tensor) -> None:
        """Build the valid convolution and the index table for the adjoint of the padding."""
        extent = kernel.shape[2:]
        self.space = space
        self._mode = mode
        self._pad_widths: list[int] = []
        for kernel_length in reversed(extent):
            self._pad_widths += [(kernel_length - 1) // 2, kernel_length // 2]
        padded_size = tuple(
            length + kernel_length - 1 for length, kernel_length in zip(space.size, extent, strict=True)
        )
        padded_space = replace(space, size=padded_size)
        self.valid_convolution = Convolution(kernel, padded_space, factor, periodic=False, like=like)
        self.operator_norm = self.valid_convolution.operator_norm
        self.observed = self.valid_convolution.observed
        self.has_image_domain_output = self.valid_convolution.has_image_domain_output
        self.psf = self.valid_convolution.psf
        self.channel_weights = kernel

        # The 1-based index of the pixel that each padded pixel copies, or 0 for a constant zero.
        indices = torch.arange(1, space.pixel_count + 1, dtype=torch.float64).view(1, 1, *space.size)
        self._source_indices = functional.pad(indices, self._pad_widths, mode).flatten().to(like.device, torch.int64)

        self._flat_field = self.valid_convolution.flat_field
        if mode == "constant":
            # Zero padding attenuates the boundary, and the flat field must have the precision of the measurement.
            precise_convolution = Convolution(kernel, padded_space, factor, periodic=False, like=like.to(kernel))
            padded_ones = functional.pad(kernel.new_ones(len(like), *space.shape), self._pad_widths)
            self._flat_field = precise_convolution.operator_norm * precise_convolution.forward(padded_ones)

    def forward(self, x: Tensor) -> Tensor:
        """Pad, convolve and decimate the images `x`."""
        return self.valid_convolution.forward(functional.pad(x, self._pad_widths, self._mode))

    def adjoint(self, y: Tensor) -> Tensor:
        """Apply the adjoint convolution to the data `y`, and add each padded pixel to the pixel that it copies."""
        sums = y.new_zeros(*y.shape[:2], 1 + self.space.pixel_count)
        sums = sums.index_add(2, self._source_indices, self.valid_convolution.adjoint(y).flatten(2))
        return sums[..., 1:].reshape(len(y), *self.space.shape)

    def remove_padding(self, x: Tensor) -> Tensor:
        """Crop images from the padded domain.

        Args:
            x: Images (B, *valid_convolution.space.shape).

        Returns:
            Images (B, *space.shape).
        """
        return functional.pad(x, [-width for width in self._pad_widths])

    def split_channels(self, split: ChannelSplit) -> "PaddedConvolution":
        """Build the single-channel convolution for the batch that `split` folds."""
        return PaddedConvolution(
            kernel=split.fold(self.valid_convolution.channel_weights),
            space=replace(self.space, channels=1),
            factor=self.valid_convolution.factor,
            mode=self._mode,
            like=self.operator_norm.new_empty(split.image_count * split.distinct_channel_count, 0),
        )

    @property
    def flat_field(self) -> Tensor:
        """Sum of each physical kernel; with zero padding, a full image that falls off at the boundary."""
        return self._flat_field

    @property
    def mean_eigenvalue(self) -> Tensor:
        """That of the valid convolution, which neglects the boundary."""
        return self.valid_convolution.mean_eigenvalue

    @property
    def dc_energy_loss(self) -> Tensor:
        """That of the valid convolution, which neglects the boundary."""
        return self.valid_convolution.dc_energy_loss
