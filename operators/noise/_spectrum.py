"""Power spectra of stationary noise, and the circulant covariance that they define."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..core import Space, compute_power, solve_conjugate_gradient

# Conjugate gradients underestimate the whitened energy until they converge, so stopping early raises no false doubt.
_WHITENING_STEP_COUNT = 12
# Standard deviation of the Gaussian lag window, as a fraction of the axis. In 2-D it averages about 30 frequencies.
_LAG_WINDOW_WIDTH = 0.1


def _crop_spectrum_along_axis(spectrum: Tensor, axis: int, index: slice) -> Tensor:
    """Apply `crop_spectrum` to one axis."""
    length = spectrum.shape[axis]
    positions = range(length)[index]
    cropped_length = len(positions)
    if length == 1 or cropped_length == length:
        return spectrum
    autocovariance = torch.fft.ifft(spectrum.movedim(axis, -1))
    lags = torch.arange(cropped_length, device=spectrum.device)
    # Of the pairs of entries at a circular lag in the window, this fraction wraps around its border.
    wrapped_fraction = lags.to(spectrum.dtype) / cropped_length
    direct = autocovariance[..., lags * positions.step % length]
    wrapped = autocovariance[..., (lags - cropped_length) * positions.step % length]
    cropped: Tensor = torch.fft.fft((1 - wrapped_fraction) * direct + wrapped_fraction * wrapped).real
    return cropped.relu().movedim(-1, axis)


def crop_spectrum(spectrum: Tensor, window: Sequence[slice]) -> Tensor:
    """Compute the power spectrum of a window of a stationary signal.

    The result is the expected periodogram of the window. It defines the circulant matrix that is nearest to the
    window's covariance (Chan, SIAM J. Sci. Stat. Comput. 1988), and has the same mean as `spectrum`.

    Args:
        spectrum: Power on the full FFT grid, shape (..., *size). An axis of length 1 is flat and stays so.
        window: One slice for each trailing axis. It may have a step.

    Returns:
        Non-negative power on the FFT grid of the window.
    """
    for axis, index in enumerate(window, start=-len(window)):
        spectrum = _crop_spectrum_along_axis(spectrum, axis, index)
    return spectrum


def add_boundary_leakage(spectrum: Tensor) -> Tensor:
    """Raise a spectrum to the power that the noise has on the FFT grid if it is not periodic.

    The discontinuity between opposite borders spreads power into the valleys of the spectrum. A data step that took
    those frequencies to be noiseless would amplify it. The expected periodogram weights the autocovariance at lag `l`
    by `1 - |l| / length`. The covariance that remains at the largest lag, as of an offset that is constant along the
    axis, has no discontinuity and is not weighted.

    Args:
        spectrum: Power on the full FFT grid, shape (B, C, *size).

    Returns:
        The larger of `spectrum` and that periodogram at each frequency. A flat spectrum is unchanged.
    """
    periodogram = spectrum
    for axis, length in enumerate(spectrum.shape[2:], start=2):
        autocovariance = torch.fft.ifft(periodogram.movedim(axis, -1))
        persistent_covariance = autocovariance[..., length // 2, None].real
        # The FFT frequencies equal the signed lags divided by the axis length.
        relative_lags = torch.fft.fftfreq(length, device=spectrum.device, dtype=spectrum.dtype).abs()
        windowed = autocovariance - relative_lags * (autocovariance - persistent_covariance)
        periodogram = torch.fft.fft(windowed).real.movedim(-1, axis)
    return spectrum.maximum(periodogram)


def to_half_spectrum(spectrum: Tensor) -> Tensor:
    """Convert power on the full FFT grid to the grid of a real FFT.

    Args:
        spectrum: Shape (B, C, *size). A real signal has equal power at opposite frequencies, so those are averaged.

    Returns:
        Shape (B, C, *size[:-1], size[-1] // 2 + 1).
    """
    axes = tuple(range(2, spectrum.ndim))
    mirrored = spectrum.flip(axes).roll([1] * len(axes), axes)
    return spectrum.lerp(mirrored, 0.5)[..., : spectrum.shape[-1] // 2 + 1].contiguous()


@dataclass(frozen=True)
class CirculantMatrix:
    """A symmetric matrix that filters each channel of a measurement periodically along its spatial axes.

    Attributes:
        eigenvalues: The frequency response on the grid of a real FFT, shape (B or 1, C or 1, ...). Along a
            spatial axis of length 1 it is constant.
        size: The spatial size of the measurement.
    """

    eigenvalues: Tensor
    size: tuple[int, ...]

    @classmethod
    def from_spectrum(cls, spectrum: Tensor) -> Self:
        """Build the covariance of noise whose power on the full FFT grid is `spectrum`, shape (B, C, *size)."""
        return cls(eigenvalues=to_half_spectrum(spectrum), size=tuple(spectrum.shape[2:]))

    @classmethod
    def from_samples(cls, values: Tensor) -> Self:
        """Estimate the covariance of zero-mean `values`, shape (B, C, *size), by a smoothed periodogram."""
        grid = Space(1, tuple(values.shape[2:]))
        autocovariance = grid.ifft(compute_power(grid.fft(values))) / grid.pixel_count
        for relative_lags in grid.compute_frequencies(values, half=False):
            autocovariance = autocovariance * torch.exp(-0.5 * (relative_lags / _LAG_WINDOW_WIDTH).square())
        return cls(eigenvalues=grid.fft(autocovariance).real.relu(), size=grid.size)

    @property
    def grid(self) -> Space:
        """The spatial axes of one channel."""
        return Space(1, self.size)

    def replace_eigenvalues(self, eigenvalues: Tensor) -> Self:
        """Return the matrix of the same size with other `eigenvalues`."""
        return type(self)(eigenvalues=eigenvalues, size=self.size)

    def clamp_eigenvalues(self, minimum: float) -> Self:
        """Return the matrix whose eigenvalues are at least `minimum`."""
        return self.replace_eigenvalues(self.eigenvalues.clamp_min(minimum))

    def invert(self) -> Self:
        """Return the inverse of this positive definite matrix."""
        return self.replace_eigenvalues(self.eigenvalues.reciprocal())

    def compute_mean_eigenvalue(self) -> Tensor:
        """Average the eigenvalues over the full FFT grid and the channels, shape (B or 1,)."""
        # Each frequency on the last axis also represents its negative, unless it is 0 or the Nyquist frequency.
        eigenvalues = self.eigenvalues.expand(*self.eigenvalues.shape[:-1], self.size[-1] // 2 + 1)
        negative_frequencies = eigenvalues[..., 1 : (self.size[-1] + 1) // 2]
        return torch.cat([eigenvalues, negative_frequencies], dim=-1).flatten(1).mean(1)

    def multiply(self, values: Tensor) -> Tensor:
        """Apply the matrix to a batch of shape (B, C, *size), or to one that is flattened after its batch axis."""
        spectrum = self.grid.fft(values.reshape(len(values), -1, *self.size))
        return self.grid.ifft(spectrum * self.eigenvalues).reshape(values.shape)

    def crop(self, size: tuple[int, ...]) -> Self:
        """Return the circulant matrix that is nearest to this one's restriction to a region of `size`."""
        if size == self.size:
            return self
        spectrum = torch.fft.fftn(self.grid.ifft(self.eigenvalues), dim=self.grid.axes).real.relu()
        return self.from_spectrum(crop_spectrum(spectrum, [slice(length) for length in size]))

    def whiten(self, values: Tensor, mask: Tensor) -> Tensor:
        """Decorrelate values whose covariance is this positive definite matrix `C`.

        Zeros at unknown entries would add power at every frequency. These entries therefore take their conditional
        mean, so that the squared norm of the whitened values is the Mahalanobis distance of the known ones.

        Args:
            values: A batch as for `multiply`, which is zero outside `mask`.
            mask: True at the known entries; broadcasts against `values`.

        Returns:
            `C^(-1/2)` times the completed values, set to zero outside `mask`.
        """
        if mask.numel() == 1:
            return self.replace_eigenvalues(self.eigenvalues.rsqrt()).multiply(values)
        inverse = self.invert()
        solution = solve_conjugate_gradient(
            lambda vector: self.multiply(vector) * mask,
            values,
            _WHITENING_STEP_COUNT,
            lambda vector: inverse.multiply(vector) * mask,
        )
        return self.replace_eigenvalues(self.eigenvalues.sqrt()).multiply(solution.x) * mask
