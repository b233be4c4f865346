"""Models of measurement noise.

One class describes a model everywhere. The caller gives and receives its parameters in the units and layout of `y`,
and `NoiseModel.transform` converts them to and from the normalized tensors that the solver uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from ..core import crop_broadcastable
from ._precision import Precision
from ._spectrum import crop_spectrum

type NoiseParameter = Any
"""A number, NumPy array or tensor at the interface; always a tensor inside the solver."""

# The predicted mean is too inaccurate to justify a variance below that of this many photons.
_MIN_PHOTON_COUNT = 0.02


class ParameterTransform(Protocol):
    """A change of units or layout, with one method for each physical kind of noise parameter.

    In every method, `name` identifies the parameter in error messages.
    """

    def map_image_sigma(self, name: str, values: NoiseParameter) -> NoiseParameter:
        """Convert a non-negative amplitude that has one value for each image, or one for all."""

    def map_sigma(self, name: str, values: NoiseParameter) -> NoiseParameter:
        """Convert a non-negative amplitude that broadcasts against `y`. It scales with `y` and ignores offsets."""

    def map_value(self, name: str, values: NoiseParameter) -> NoiseParameter:
        """Convert a measurement value that broadcasts against `y`. It follows the scale and offset of `y`."""

    def map_spectrum(self, name: str, values: NoiseParameter) -> NoiseParameter:
        """Convert a power spectrum on the FFT grid of the spatial axes of `y`. It scales with the square of `y`."""


@dataclass(frozen=True)
class _UniformTransform:
    """The `ParameterTransform` that applies one function to parameters of every kind."""

    function: Callable[[Tensor], Tensor]

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return self.function(values)

    map_image_sigma = map_sigma
    map_value = map_sigma
    map_spectrum = map_sigma


@dataclass(frozen=True)
class _Scaling:
    """The `ParameterTransform` for a measurement that is multiplied by `factor`."""

    factor: Tensor | float

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return self.factor * values

    map_image_sigma = map_sigma
    map_value = map_sigma

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        return self.factor**2 * values


@dataclass(frozen=True)
class _Crop:
    """Restricts batched parameters to a window of the measurement."""

    window: tuple[slice, ...]

    def map_image_sigma(self, name: str, values: Tensor) -> Tensor:
        return crop_broadcastable(values.reshape(-1), self.window[:1])

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return crop_broadcastable(values, self.window)

    map_value = map_sigma

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        spatial_window = self.window[2:]
        selected = crop_broadcastable(values, (*self.window[:2], *[slice(None)] * len(spatial_window)))
        return crop_spectrum(selected, spatial_window)


class NoiseModel(ABC):
    """Base class of the noise models that `solve` accepts as `sigma`.

    A subclass is a frozen dataclass that implements `transform` and `compute_sigma`. Every method except `transform`
    is called on an instance whose parameters are tensors in deepinv's layout.

    Attributes:
        is_white: All entries of an image have the same variance, so the solver may merge or mix them.
        is_signal_dependent: `compute_sigma` reads the values of its argument. If False, the solver does not
            estimate the noiseless measurement.
    """

    is_white: ClassVar[bool] = False
    is_signal_dependent: ClassVar[bool] = True

    @abstractmethod
    def transform(self, transform: ParameterTransform) -> Self:
        """Express this model in other units or another layout.

        Args:
            transform: Converts each parameter according to its physical kind.

        Returns:
            A model of the same class with the converted parameters.
        """

    @abstractmethod
    def compute_sigma(self, mean: Tensor) -> Tensor:
        """Compute the noise standard deviation of each entry.

        Args:
            mean: Estimate of the noiseless measurement, in the units of this model's parameters.

        Returns:
            Non-negative standard deviations that broadcast against `mean`.
        """

    def map_parameters(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply one function, such as a copy, to every parameter that `transform` converts.

        Args:
            function: Maps a parameter to its new value.

        Returns:
            A model of the same class.
        """
        return self.transform(_UniformTransform(function))

    def scale(self, factor: Tensor | float) -> Self:
        """Convert this model to that of `factor * y`.

        Args:
            factor: A positive number, or one for each image with shape (B, 1, ...).

        Returns:
            A model of the same class.
        """
        return self.transform(_Scaling(factor))

    def amplify(self, factor: Tensor) -> Self:
        """Multiply the noise by a factor, and keep the units of `y`.

        Args:
            factor: One value for each image, shape (B, 1, ...).

        Returns:
            A model of the same class.
        """
        return self.scale(factor)

    def crop(self, window: tuple[slice, ...]) -> Self:
        """Restrict this model to a region of the measurement.

        Args:
            window: One slice for each axis of `y`, starting with the batch axis.

        Returns:
            The model of `y[window]`.
        """
        return self.transform(_Crop(window))

    def get_precision(self, mean: Tensor, observed_mask: Tensor) -> Precision:
        """Evaluate the inverse covariance that weights the data term.

        Args:
            mean: Estimate of the noiseless measurement, with the shape of `y`.
            observed_mask: True where an entry was measured; broadcasts against `mean`.

        Returns:
            The precision in the units of `mean`.
        """
        return Precision.from_sigma_map(self.compute_sigma(mean).expand_as(mean), observed_mask)

    def get_lower_bound(self) -> Tensor | None:
        """Return the smallest possible noiseless measurement.

        Returns:
            Values that broadcast against `y`, with `-inf` where there is no bound; or None if there is none at all.
        """
        return None

    @property
    def shot_noise(self) -> "PoissonGaussian | None":
        """The Poisson-Gaussian parameters if the data counts photons, which enables photometric post-processing."""
        return None


@dataclass(frozen=True)
class WhiteNoise(NoiseModel):
    """Gaussian noise with the same variance at every entry of an image.

    Attributes:
        sigma: Standard deviation in the units of `y`: one value, or one for each image.
    """

    sigma: NoiseParameter

    is_white: ClassVar[bool] = True
    is_signal_dependent: ClassVar[bool] = False

    def transform(self, transform: ParameterTransform) -> Self:
        """Convert `sigma` as an amplitude per image; see `NoiseModel.transform`."""
        return type(self)(sigma=transform.map_image_sigma("sigma", self.sigma))

    def compute_sigma(self, mean: Tensor) -> Tensor:
        """Return `sigma`, which does not depend on `mean`."""
        sigma: Tensor = self.sigma
        return sigma

    def get_precision(self, mean: Tensor, observed_mask: Tensor) -> Precision:
        """Return a scalar precision for each image, which keeps the closed-form data steps applicable."""
        return Precision(rms_sigma=self.sigma)


@dataclass(frozen=True)
class NoiseMap(NoiseModel):
    """Gaussian noise whose variance depends on the position or the channel.

    Attributes:
        sigma: Standard deviations in the units of `y`; broadcasts against `y`.
    """

    sigma: NoiseParameter

    is_signal_dependent: ClassVar[bool] = False

    def transform(self, transform: ParameterTransform) -> Self:
        """Convert `sigma` as an amplitude per entry; see `NoiseModel.transform`."""
        return type(self)(sigma=transform.map_sigma("sigma", self.sigma))

    def compute_sigma(self, mean: Tensor) -> Tensor:
        """Return `sigma`, which does not depend on `mean`."""
        sigma: Tensor = self.sigma
        return sigma


@dataclass(frozen=True)
class PoissonGaussian(NoiseModel):
    """Photon counting with read noise: `y = gain * photons + offset + N(0, read^2)`.

    Each parameter is in the units of `y`, and is one value or broadcasts against `y`: for example `(C,)` for the
    channels of a NumPy image. Where `gain` is positive, the reconstruction is constrained to be at least `offset`.

    Attributes:
        gain: Increase of `y` per detected photon.
        read: Standard deviation of the Gaussian read noise.
        offset: Black level, the mean of `y` with no photons.
    """

    gain: NoiseParameter
    read: NoiseParameter = 0.0
    offset: NoiseParameter = 0.0

    def transform(self, transform: ParameterTransform) -> Self:
        """Convert `gain` and `read` as amplitudes and `offset` as a value; see `NoiseModel.transform`."""
        return type(self)(
            gain=transform.map_sigma("The gain in sigma", self.gain),
            read=transform.map_sigma("The read in sigma", self.read),
            offset=transform.map_value("The offset in sigma", self.offset),
        )

    def amplify(self, factor: Tensor) -> Self:
        """Multiply the variance by the square of `factor`, and keep `offset`."""
        return replace(self, gain=factor**2 * self.gain, read=factor * self.read)

    def compute_variance(self, mean: Tensor) -> Tensor:
        """Compute `gain * max(mean - offset, 0) + read^2`.

        Args:
            mean: The noiseless measurement.

        Returns:
            The variance of each entry.
        """
        variance: Tensor = self.gain * (mean - self.offset).relu() + self.read**2
        return variance

    def compute_floored_variance(self, mean: Tensor) -> Tensor:
        """Compute the variance, bounded below by that of a small fraction of a photon.

        Args:
            mean: An estimate of the noiseless measurement.

        Returns:
            The variance with which the solver weights each entry.
        """
        return self.compute_variance(mean).maximum(_MIN_PHOTON_COUNT * self.gain**2)

    def compute_sigma(self, mean: Tensor) -> Tensor:
        """Return the square root of `compute_floored_variance(mean)`."""
        return self.compute_floored_variance(mean).sqrt()

    def get_lower_bound(self) -> Tensor:
        """Return `offset` where `gain` is positive, and `-inf` elsewhere."""
        return torch.where(self.gain > 0, self.offset, -torch.inf)

    @property
    def shot_noise(self) -> Self:
        """This model."""
        return self


@dataclass(frozen=True)
class CorrelatedNoise(NoiseModel):
    """Stationary Gaussian noise with a power spectrum, such as row banding or the noise of a resampled image.

    For a noise-only image `n`, the spectrum is the expected value of `abs(fftn(n))**2 / n.size`. Channels and images
    are independent of one another.

    Attributes:
        spectrum: Power on the full FFT grid of the spatial axes of `y`, with frequency zero at index 0 and the
            variance, in the units of `y` squared, as its mean. Its axes are the spatial axes of `y`, or all axes of
            `y` for one spectrum per channel or image. Along a spatial axis of length 1 the spectrum is flat.
    """

    spectrum: NoiseParameter

    is_signal_dependent: ClassVar[bool] = False

    def transform(self, transform: ParameterTransform) -> Self:
        """Convert `spectrum` as a power spectrum; see `NoiseModel.transform`."""
        return replace(self, spectrum=transform.map_spectrum("The spectrum in sigma", self.spectrum))

    def compute_sigma(self, mean: Tensor) -> Tensor:
        """Return the standard deviation of each channel, which does not depend on `mean`."""
        sigma: Tensor = self.spectrum.mean(tuple(range(2, self.spectrum.ndim)), keepdim=True).sqrt()
        return sigma

    def get_precision(self, mean: Tensor, observed_mask: Tensor) -> Precision:
        """Return a circulant precision. `spectrum` must have the full spatial size of the measurement."""
        return Precision.from_spectrum(self.spectrum, mean)


@dataclass(frozen=True)
class ModulatedNoise(CorrelatedNoise):
    """Correlated noise whose variance changes across the image, such as the shot noise of a resampled image.

    Attributes:
        spectrum: As in `CorrelatedNoise`. Its mean is the variance, averaged over the image.
        envelope: A model of independent noise, to which the variance at each entry is proportional.
    """

    envelope: NoiseModel

    is_signal_dependent: ClassVar[bool] = True

    def transform(self, transform: ParameterTransform) -> Self:
        """Convert `spectrum` and `envelope`; see `NoiseModel.transform`."""
        return replace(super().transform(transform), envelope=self.envelope.transform(transform))

    def amplify(self, factor: Tensor) -> Self:
        """Amplify `spectrum` and `envelope`; see `NoiseModel.amplify`."""
        return replace(self, spectrum=factor**2 * self.spectrum, envelope=self.envelope.amplify(factor))

    def get_precision(self, mean: Tensor, observed_mask: Tensor) -> Precision:
        """Return a circulant precision with the relative map of `envelope`."""
        relative_sigma = self.envelope.get_precision(mean, observed_mask).relative_sigma
        return replace(super().get_precision(mean, observed_mask), relative_sigma=relative_sigma)

    def get_lower_bound(self) -> Tensor | None:
        """Return that of `envelope`."""
        return self.envelope.get_lower_bound()

    @property
    def shot_noise(self) -> PoissonGaussian | None:
        """That of `envelope`."""
        return self.envelope.shot_noise


@dataclass(frozen=True)
class CoilCovariance:
    """Gaussian noise that is correlated between MRI receive coils.

    The solver whitens the data and the coil maps with it, and then solves with `WhiteNoise`.

    Attributes:
        covariance: `E[n n^H] / 2`, shape (coils, coils). Its diagonal holds each coil's variance per real component.
    """

    covariance: NoiseParameter
