"""The image space of an operator: its shape, its Fourier grid, and cropping and padding within it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor


def compute_fast_length(length: int) -> int:
    """Return the smallest length of at least `length` that suits a real FFT: even, with small prime factors."""
    return int(2 * next_fast_len(math.ceil(length / 2), real=True))


def slice_last_axes(x: Tensor, window: Sequence[slice]) -> Tensor:
    """Slice the trailing axes of a tensor.

    Args:
        x: Tensor with at least `len(window)` axes.
        window: One slice per trailing axis.

    Returns:
        A view of `x`.
    """
    leading_slices = [slice(None)] * (x.ndim - len(window))
    return x[(*leading_slices, *window)]


def crop_to_shape(x: Tensor, size: Sequence[int]) -> Tensor:
    """Crop the spatial axes of a batch, starting at index 0.

    Args:
        x: Batch (B, C, *spatial).
        size: Number of entries to keep along each spatial axis.

    Returns:
        A view (B, C, *size) of `x`.
    """
    return x[:, :, *map(slice, size)]


@dataclass(frozen=True)
class Space:
    """A space of images that are stored as real tensors (B, channels, *size).

    Attributes:
        channels: Number of real channels. A complex channel counts as two.
        size: Spatial shape, (H, W) or (D, H, W).
        is_complex: Whether consecutive pairs of channels are real and imaginary parts.
        spacing: Pixel pitch along each spatial axis, in any one unit. None means isotropic.
    """

    channels: int
    size: tuple[int, ...]
    is_complex: bool = False
    spacing: tuple[float, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Shape of one image, (channels, *size)."""
        return (self.channels, *self.size)

    @property
    def rank(self) -> int:
        """Number of spatial axes."""
        return len(self.size)

    @property
    def axes(self) -> tuple[int, ...]:
        """Negative indices of the spatial axes, such as (-2, -1)."""
        return tuple(range(-self.rank, 0))

    @property
    def pixel_count(self) -> int:
        """Number of pixels or voxels in one channel."""
        return math.prod(self.size)

    @property
    def is_rgb(self) -> bool:
        """Whether the images have three real channels."""
        return self.channels == 3 and not self.is_complex

    @property
    def relative_spacing(self) -> tuple[float, ...]:
        """Pixel pitch along each spatial axis, divided by the smallest pitch."""
        spacing = self.spacing or (1.0,) * self.rank
        return tuple(pitch / min(spacing) for pitch in spacing)

    def fft(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Compute the unnormalized real FFT over the spatial axes.

        Args:
            x: Real tensor (..., *spatial).
            size: Size to which `x` is zero-padded or cropped first. The default is `self.size`.

        Returns:
            The half spectrum, whose last axis has length `size[-1] // 2 + 1`.
        """
        spectrum: Tensor = torch.fft.rfftn(x, size or self.size, self.axes)
        return spectrum

    def ifft(self, spectrum: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Invert `fft`.

        Args:
            spectrum: Half spectrum.
            size: The size that was passed to `fft`.

        Returns:
            Real tensor (..., *size).
        """
        x: Tensor = torch.fft.irfftn(spectrum, size or self.size, self.axes)
        return x

    def compute_frequencies(self, like: Tensor, half: bool = True) -> list[Tensor]:
        """Compute the FFT frequencies of each spatial axis, in cycles per pixel.

        Args:
            like: Real tensor that determines the dtype and device.
            half: Whether the grid is the half spectrum of `fft`. Otherwise it is the full spectrum.

        Returns:
            One tensor per spatial axis, shaped to broadcast against the spectrum.
        """
        frequencies = [torch.fft.fftfreq(length, device=like.device, dtype=like.dtype) for length in self.size]
        if half:
            frequencies[-1] = torch.fft.rfftfreq(self.size[-1], device=like.device, dtype=like.dtype)
        return [values.view(-1, *[1] * (-axis - 1)) for axis, values in zip(self.axes, frequencies, strict=True)]

    def compute_radial_frequency(self, like: Tensor, half: bool = True) -> Tensor:
        """Compute the magnitude of the frequency vector, in cycles per smallest pixel pitch.

        Args:
            like: Real tensor that determines the dtype and device.
            half: Whether the grid is the half spectrum of `fft`. Otherwise it is the full spectrum.

        Returns:
            Tensor with the spatial shape of the spectrum.
        """
        frequencies = self.compute_frequencies(like, half)
        components = [values / pitch for values, pitch in zip(frequencies, self.relative_spacing, strict=True)]
        return functools.reduce(torch.hypot, components).abs()


def to_complex(x: Tensor) -> Tensor:
    """Convert a real batch (B, 2 C, ...) of alternating real and imaginary channels to a complex one (B, C, ...)."""
    return torch.complex(x[:, 0::2], x[:, 1::2])


def to_channels(x: Tensor) -> Tensor:
    """Convert a complex batch (B, C, ...) to a real one (B, 2 C, ...); the inverse of `to_complex`."""
    return torch.stack([x.real, x.imag], dim=2).flatten(1, 2)


def pad_edges(x: Tensor, space: Space, offsets: Sequence[int]) -> Tensor:
    """Pad a batch to the size of a space by replicating its edge values.

    Args:
        x: Batch (B, C, *spatial).
        space: Space of the result.
        offsets: Index in the result of the first pixel of `x`, along each spatial axis.

    Returns:
        Batch (B, C, *space.size).
    """
    for axis, length, offset in zip(space.axes, space.size, offsets, strict=True):
        source_indices = torch.arange(-offset, length - offset, device=x.device).clamp(0, x.shape[axis] - 1)
        x = x.index_select(axis, source_indices)
    return x
