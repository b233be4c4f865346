"""The inverse variances with which a noise model weights the entries of a measurement."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..core import (
    average_per_image,
    broadcast_per_image,
    compute_masked_rms,
    compute_power,
    divide_or_zero,
    sum_per_image,
)
from ._spectrum import CirculantMatrix, add_boundary_leakage

MIN_RELATIVE_SIGMA = 0.1
"""Lower bound on `Precision.relative_sigma` in the weights. Larger weights slow conjugate gradients down."""

_MIN_PERIODOGRAM_RATIO = 0.1
# Noise that occupies fewer frequencies can be that far below its expected power by chance.
_MIN_FREQUENCY_COUNT = 16


@dataclass(frozen=True)
class Precision:
    """An inverse covariance, factored into one level per image, a relative map and a correlation matrix.

    Attributes:
        rms_sigma: Root mean square noise standard deviation of each image in normalized units, shape (B, 1, ...).
            The annealing schedule is a function of this value.
        relative_sigma: Standard deviation of each entry divided by `rms_sigma`, with the shape of `y`. None for
            white noise.
        correlation: The covariance of spatially correlated noise divided by `rms_sigma^2`, or None if the entries
            are independent.
    """

    rms_sigma: Tensor
    relative_sigma: Tensor | None = None
    correlation: CirculantMatrix | None = None

    @classmethod
    def from_sigma_map(cls, sigma: Tensor, observed_mask: Tensor) -> Self:
        """Factor per-entry standard deviations.

        Args:
            sigma: Standard deviation of each entry, with the shape of `y`.
            observed_mask: True where an entry was measured; broadcasts against `sigma`.

        Returns:
            The precision. Its relative map is 1 at unobserved entries and in noiseless images.
        """
        rms_sigma = compute_masked_rms(sigma * observed_mask, observed_mask)
        is_defined = observed_mask & (rms_sigma > 0)
        return cls(rms_sigma=rms_sigma, relative_sigma=torch.where(is_defined, divide_or_zero(sigma, rms_sigma), 1))

    @classmethod
    def from_spectrum(cls, spectrum: Tensor, like: Tensor) -> Self:
        """Factor the power spectrum of stationary noise.

        Args:
            spectrum: Power on the full FFT grid of the measurement, shape (B, C or 1, *spatial).
            like: The measurement, which determines the number of axes of `rms_sigma`.

        Returns:
            The precision. Its correlation matrix is the identity in noiseless images.
        """
        variance = average_per_image(spectrum)
        relative_spectrum = torch.where(variance > 0, divide_or_zero(spectrum, variance), 1)
        return cls(
            rms_sigma=broadcast_per_image(variance.sqrt(), like),
            correlation=CirculantMatrix.from_spectrum(add_boundary_leakage(relative_spectrum)),
        )

    @property
    def weights(self) -> Tensor | None:
        """Inverse variance of each entry in units of `1 / rms_sigma^2`, or None for white noise."""
        if self.relative_sigma is None:
            return None
        return self.relative_sigma.clamp_min(MIN_RELATIVE_SIGMA).square().reciprocal()

    def compute_passband_sigma(self, gram: CirculantMatrix) -> Tensor:
        """Compute the level of the white noise that hides about as much of the image as this correlated noise.

        It is the mean of the noise amplitude over the frequencies, weighted by the operator's power at each. The mean
        of the power would overrate noise that occupies few frequencies, such as row offsets.

        Args:
            gram: A circulant approximation of `A A'`.

        Returns:
            The level, with the shape of `rms_sigma`, which it equals for a flat spectrum.
        """
        assert self.correlation is not None
        power = self.correlation.eigenvalues
        # The bound keeps the gradient of the root finite.
        amplitude = power.clamp_min(torch.finfo(power.dtype).tiny).sqrt()
        weighted_amplitude = gram.replace_eigenvalues(gram.eigenvalues * amplitude).compute_mean_eigenvalue()
        return self.rms_sigma * broadcast_per_image(weighted_amplitude / gram.compute_mean_eigenvalue(), self.rms_sigma)

    def compute_relative_covariance(self, sigma: Tensor, min_sigma: Tensor) -> CirculantMatrix:
        """Express the covariance of correlated noise in units of `sigma^2`, for the data step.

        Args:
            sigma: The level of white noise that the schedule assumes, shape (B, 1, ...).
            min_sigma: Every frequency has at least the power of white noise of this level, and of
                `MIN_RELATIVE_SIGMA * sigma`.

        Returns:
            A positive definite matrix; the identity where `sigma` is 0.
        """
        assert self.correlation is not None
        power = self.correlation.eigenvalues
        relative_variance = broadcast_per_image(divide_or_zero(self.rms_sigma, sigma).square(), power)
        min_relative_sigma = torch.where(sigma > 0, divide_or_zero(min_sigma, sigma).clamp_min(MIN_RELATIVE_SIGMA), 1)
        min_power = broadcast_per_image(min_relative_sigma.square(), power)
        return self.correlation.replace_eigenvalues((relative_variance * power).maximum(min_power))

    def detect_overstated_spectrum(self, y: Tensor, valid_mask: Tensor) -> Tensor:
        """Test whether correlated noise is claimed at frequencies where the measurement has almost no power.

        The signal only adds power, so a periodogram value falls below a tenth of a correct spectrum with a probability
        of at most 0.1. A low-pass spectrum with `fftshift` applied fails this at most of its power.

        Args:
            y: The measurement with its mean removed.
            valid_mask: True at the entries that contain noise; broadcasts against `y`.

        Returns:
            Booleans of shape (B,).
        """
        assert self.correlation is not None
        grid = self.correlation.grid
        periodogram = compute_power(grid.fft(y.reshape(len(y), -1, *grid.size))) / grid.pixel_count
        # A mask keeps at least the square of its observed fraction of the power at each frequency.
        variance = (self.rms_sigma * average_per_image(valid_mask.to(y))).square()
        power = (broadcast_per_image(variance, periodogram) * self.correlation.eigenvalues).expand_as(periodogram)
        total_power = sum_per_image(power)
        absent_power = sum_per_image(power * (periodogram < _MIN_PERIODOGRAM_RATIO * power))
        has_enough_frequencies = total_power.square() > _MIN_FREQUENCY_COUNT * sum_per_image(power.square())
        return (has_enough_frequencies & (absent_power > total_power / 2)).flatten()

    @property
    def whitening_gain(self) -> Tensor | float:
        """RMS factor by which whitening correlated noise amplifies a broadband error; 1 for independent noise."""
        if self.correlation is None:
            return 1.0
        inverse = self.correlation.clamp_eigenvalues(MIN_RELATIVE_SIGMA**2).invert()
        return broadcast_per_image(inverse.compute_mean_eigenvalue().sqrt(), self.rms_sigma)

    def whiten_residual(self, residual: Tensor, mask: Tensor) -> Tensor:
        """Scale or filter a residual so that the noise in it is white, with the standard deviation `rms_sigma`.

        Args:
            residual: Values with the shape of `y`, which are zero outside `mask`.
            mask: True at the entries to use; broadcasts against `residual`.

        Returns:
            The whitened values. The gain is at most `1 / MIN_RELATIVE_SIGMA`.
        """
        if (weights := self.weights) is not None:
            residual = residual * weights.sqrt()
        if self.correlation is None:
            return residual
        return self.correlation.clamp_eigenvalues(MIN_RELATIVE_SIGMA**2).whiten(residual, mask)
