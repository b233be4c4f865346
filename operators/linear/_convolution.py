"""Blur and downsampling, computed with FFTs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core import (
    ChannelSplit,
    Space,
    average_per_image,
    broadcast_per_image,
    compute_fast_length,
    compute_peak,
    compute_power,
    crop_to_shape,
    require_broadcastable,
    require_finite,
    require_signal,
)
from ._linear_operator import LinearOperator

# In cycles per pixel. The loss at this axial frequency measures the missing cone of a microscope.
_AXIAL_TEST_FREQUENCY = 0.05
# A kernel with a smaller DC gain, such as a derivative, produces data that does not resemble the image.
_MIN_IMAGE_DOMAIN_DC_GAIN = 0.1


class Convolution(LinearOperator):
    """Convolution of each channel, followed by decimation.

    There are three boundary models:

    - Periodic: the image wraps around.
    - Valid: only outputs whose support lies inside the image are measured, so nothing is assumed beyond the boundary.
    - Periodic with a margin: only the central `measured` outputs are measured, and the margin around them represents
      everything beyond the boundary.

    Args:
        kernel: Tensor (B or 1, C or 1, *extent) in the precision of the measurement.
        space: Space of the images.
        factor: Decimation factor along every spatial axis; 1 for a blur.
        periodic: Whether the image wraps around. Its size must then be a multiple of `factor`.
        like: Tensor with the batch size, dtype and device of the computation.
        measured: Spatial size of the data, for a periodic blur with a margin.

    Attributes:
        kernel: The kernel divided by `operator_norm`, in the dtype of the computation.
        factor: The decimation factor.
        output_shape: Spatial size of the data.
        fft_shape: Output size of the periodic operator that embeds this one. The data starts at its index 0.
        origin: Index of the kernel weight with which the first pixel contributes to the first output.
        transfer: Half spectrum of `kernel`, shifted by `origin`, on a grid of `factor` times `fft_shape`.
        gram: Half spectrum of `A A'` for the periodic operator, on the grid of `fft_shape`.

    Raises:
        ValueError: If `kernel` does not match the batch, is not finite, or is all zeros.
    """

    def __init__(
        self,
        kernel: Tensor,
        space: Space,
        factor: int,
        periodic: bool,
        like: Tensor,
        measured: Sequence[int] | None = None,
    ) -> None:
        """Compute the geometry, the norm and the spectra."""
        require_broadcastable("kernel", kernel.shape, (len(like), *space.shape), same_size=False)
        require_finite("kernel", kernel)
        kernel_peak = compute_peak(kernel)
        require_signal(kernel_peak, "the kernel is all zeros")
        self.space = space
        self.factor = factor
        self._is_periodic = periodic
        self.has_closed_form = periodic and measured is None
        self.observed = torch.ones([1] * kernel.ndim, dtype=torch.bool, device=like.device)
        self._initialize_geometry(kernel.shape[2:], measured)

        self.channel_weights: Tensor = kernel
        self._flat_field = kernel.sum(space.axes, keepdim=True)
        # A provisional scaling by the peak prevents overflow in the power spectrum.
        self.kernel = (kernel / kernel_peak).to(like)
        gram = self.compute_gram_spectrum(self.fft_shape)
        gram_peak = compute_peak(gram)
        self.operator_norm = kernel_peak.to(like) * gram_peak.sqrt()
        self.kernel = kernel.to(like) / self.operator_norm
        self.gram = gram / gram_peak
        self.has_image_domain_output = bool(self.constant_response.abs().amin() >= _MIN_IMAGE_DOMAIN_DC_GAIN)
        self.psf = self.kernel if factor == 1 else None
        self.transfer = self._compute_transfer_function()
        self._conjugate_transfer = self.transfer.conj().resolve_conj()

    def forward(self, x: Tensor) -> Tensor:
        """Convolve and decimate the images `x`, giving data (B, C, *output_shape)."""
        spectrum = self.space.fft(x, self._image_fft_shape).mul_(self.transfer)
        blurred = self.space.ifft(spectrum, self._image_fft_shape)
        return crop_to_shape(blurred[self._decimation_index], self.output_shape)

    def adjoint(self, y: Tensor) -> Tensor:
        """Upsample the data `y` by inserting zeros, and correlate it with the kernel."""
        if self.factor > 1:
            upsampled = y.new_zeros(*y.shape[:2], *(self.factor * length for length in y.shape[2:]))
            upsampled[self._decimation_index] = y
            y = upsampled
        return self._correlate_spectrum(self.space.fft(y, self._image_fft_shape))

    def apply_regularized_inverse(self, y: Tensor, gamma: Tensor) -> Tensor:
        """Apply the regularized inverse of the periodic operator, which is this operator only if `has_closed_form`.

        Args:
            y: Data (B, C, ...), which is zero-padded to `fft_shape`.
            gamma: Positive per-image weight of the data term.

        Returns:
            `A' (A A' + I / gamma)^-1 y`, shape (B, *space.shape).
        """
        spectrum = self.space.fft(y, self.fft_shape).mul_((self.gram + 1 / gamma).reciprocal_())
        if self.factor == 1:
            return self._correlate_spectrum(spectrum)
        return self.adjoint(self.space.ifft(spectrum, self.fft_shape))

    def compute_gram_spectrum(self, fft_shape: Sequence[int]) -> Tensor:
        """Compute the eigenvalues of `A A'` for a periodic operator with this kernel and factor.

        Args:
            fft_shape: Output size of the periodic operator.

        Returns:
            Real half spectrum on the grid of `fft_shape`.
        """
        image_fft_shape = [self.factor * length for length in fft_shape]
        power = compute_power(self.space.fft(self.kernel, image_fft_shape))
        if self.factor == 1:
            return power
        autocorrelation = self.space.ifft(power, image_fft_shape)
        return self.space.fft(autocorrelation[self._decimation_index], fft_shape).real.relu()

    def split_channels(self, split: ChannelSplit) -> "Convolution":
        """Build the single-channel convolution for the batch that `split` folds."""
        return Convolution(
            kernel=split.fold(self.channel_weights),
            space=replace(self.space, channels=1),
            factor=self.factor,
            periodic=self._is_periodic,
            like=self.operator_norm.new_empty(split.image_count * split.distinct_channel_count, 0),
            measured=None if self.output_window is None else self.output_shape,
        )

    @property
    def flat_field(self) -> Tensor:
        """Sum of each physical kernel, shape (B or 1, C or 1, 1, ...)."""
        return self._flat_field

    @property
    def mean_eigenvalue(self) -> Tensor:
        """Energy of the kernel, divided by the number of pixels per measurement."""
        kernel_energy = self.kernel.square().sum(self.space.axes, keepdim=True)
        return average_per_image(kernel_energy).div(self.factor**self.space.rank)

    @property
    def dc_energy_loss(self) -> Tensor:
        """Fraction of a constant image's energy that is lost; for a 3-D blur, the loss of a low axial frequency."""
        if self.space.rank == 3 and self.psf is not None and self.has_image_domain_output:
            return self._compute_missing_cone_loss()
        retained_energy = average_per_image(self.constant_response.square()).div(self.factor**self.space.rank)
        return (1 - retained_energy).clamp(0, 1)

    def _initialize_geometry(self, extent: Sequence[int], measured: Sequence[int] | None) -> None:
        """Set the origin, the data size and the FFT sizes for a kernel of size `extent`."""
        size = self.space.size
        factor = self.factor
        if self._is_periodic:
            self.origin = [length // 2 for length in extent]
            self.output_shape = [math.ceil(length / factor) for length in size]
            self.fft_shape = [length // factor for length in size]
        else:
            self.origin = [length - 1 for length in extent]
            self.output_shape = [
                math.ceil((length - margin) / factor) for length, margin in zip(size, self.origin, strict=True)
            ]
            self.fft_shape = [compute_fast_length(math.ceil(length / factor)) for length in size]
        if measured is not None:
            offsets = [(total - length) // 2 for total, length in zip(size, measured, strict=True)]
            self.origin = [origin + offset for origin, offset in zip(self.origin, offsets, strict=True)]
            self.output_window = tuple(
                slice(offset, offset + length) for offset, length in zip(offsets, measured, strict=True)
            )
            self.output_shape = list(measured)
        self._image_fft_shape = [factor * length for length in self.fft_shape]
        self._decimation_index = (slice(None), slice(None), *[slice(None, None, factor)] * self.space.rank)

    def _compute_transfer_function(self) -> Tensor:
        """Zero-pad the kernel to the FFT grid of the image, shift its origin to index 0, and transform it."""
        pad_widths: list[int] = []
        for axis in reversed(self.space.axes):
            pad_widths += [0, self._image_fft_shape[axis] - self.kernel.shape[axis]]
        shifted = functional.pad(self.kernel, pad_widths).roll([-index for index in self.origin], self.space.axes)
        return self.space.fft(shifted, self._image_fft_shape)

    def _compute_missing_cone_loss(self) -> Tensor:
        """Compute the amplitude loss of a low axial frequency: near 0 with optical sectioning, near 1 in widefield."""
        axial_profile = self.kernel.sum(self.space.axes[1:], keepdim=True).flatten(2)
        depths = torch.arange(axial_profile.shape[2], device=axial_profile.device)
        phases = 2 * torch.pi * _AXIAL_TEST_FREQUENCY * depths
        amplitude = (axial_profile * torch.polar(torch.ones_like(phases), phases)).sum(2).abs()
        return broadcast_per_image((1 - amplitude.mean(1)).clamp(0, 1), self.kernel)

    def _correlate_spectrum(self, spectrum: Tensor) -> Tensor:
        """Return the correlation with the kernel as images, overwriting `spectrum`, which is on the image FFT grid."""
        correlation = self.space.ifft(spectrum.mul_(self._conjugate_transfer), self._image_fft_shape)
        return crop_to_shape(correlation, self.space.size)
