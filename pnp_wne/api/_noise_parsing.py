"""Parsing and validation of the `sigma` argument."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from deepinv.physics import GaussianNoise, LinearPhysics, PoissonGaussianNoise, PoissonNoise, ZeroNoise
from deepinv.utils import TensorList
from torch import Tensor

from ..operators import (
    CoilCovariance,
    CorrelatedNoise,
    NoiseMap,
    NoiseModel,
    PoissonGaussian,
    WhiteNoise,
    broadcast_per_image,
)
from ..planning import NoiseLike
from ._layout import Layout


def _convert_deepinv_noise(physics: LinearPhysics, y: Tensor | TensorList) -> NoiseModel:
    """Translate `physics.noise_model`, or raise `ValueError` if it has no equivalent."""
    model = physics.noise_model
    if isinstance(y, Tensor):
        if type(model) in (GaussianNoise, ZeroNoise):
            sigma = getattr(model, "sigma", 0.0)
            # deepinv divides the variance of a complex number between its real and imaginary parts.
            return WhiteNoise(sigma / 2**0.5 if y.is_complex() else sigma)
        if type(model) is PoissonGaussianNoise:
            return PoissonGaussian(gain=broadcast_per_image(model.gain, y), read=broadcast_per_image(model.sigma, y))
        if type(model) is PoissonNoise and (model.normalize or (model.gain == 1).all()):
            return PoissonGaussian(gain=broadcast_per_image(model.gain, y))
    raise ValueError(
        "sigma='operator' requires one Gaussian noise model, or a Poisson or Poisson-Gaussian one in the units of "
        f"A(x), but operator.noise_model is {type(model).__name__}: omit sigma."
    )


def _validate_parameter(name: str, values: Any, *, allow_negative: bool = False) -> Tensor:
    """Convert a noise parameter to a float64 tensor that keeps its gradient, and check its range."""
    tensor = values.cpu().double() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))
    if not tensor.isfinite().all() or (not allow_negative and (tensor < 0).any()):
        requirement = "finite" if allow_negative else "finite and not negative"
        minimum, maximum = tensor.detach().aminmax()
        raise ValueError(f"{name} must be {requirement}, but ranges from {minimum:g} to {maximum:g}.")
    return tensor


def parse_noise_model(
    sigma: NoiseLike, physics: LinearPhysics, y: Tensor | TensorList, image_count: int
) -> NoiseModel | CoilCovariance | None:
    """Interpret the `sigma` argument of `solve`.

    Args:
        sigma: The argument.
        physics: The operator, whose own noise model "operator" refers to.
        y: The measurement in deepinv's layout.
        image_count: Its batch size.

    Returns:
        The model with its parameters as the caller gave them, or None if the noise is to be estimated.

    Raises:
        ValueError: `sigma` is an unknown string, is negative, is not finite, or is a spectrum for complex data.
    """
    if isinstance(sigma, CorrelatedNoise) and isinstance(y, Tensor) and y.is_complex():
        raise ValueError("sigma is a CorrelatedNoise, but y is complex: give a noise level as sigma, or omit it.")
    if sigma is None or isinstance(sigma, NoiseModel | CoilCovariance):
        return sigma
    if isinstance(sigma, str):
        if sigma != "operator":
            raise ValueError(f"sigma is {sigma!r}: give numbers, a noise model, 'operator', or None to estimate it.")
        return _convert_deepinv_noise(physics, y)
    values = _validate_parameter("sigma", sigma)
    is_per_image = values.numel() in (1, image_count) or (values.ndim == 1 and values.shape != y.shape[1:])
    return WhiteNoise(sigma) if is_per_image else NoiseMap(sigma)


@dataclass(frozen=True)
class NoiseImport:
    """The `ParameterTransform` that validates the caller's parameters and converts them to deepinv's layout.

    Attributes:
        layout: The caller's array convention.
        image_count: The batch size of the measurement.
    """

    layout: Layout
    image_count: int

    def _import_entries(self, name: str, values: Tensor) -> Tensor:
        """Convert a scalar or a map."""
        return values.reshape(()) if values.numel() == 1 else self.layout.import_measurement_map(name, values)

    def map_image_sigma(self, name: str, values: Any) -> Tensor:
        """Return shape (1,) or (B,), or raise `ValueError` for another number of values."""
        sigma = _validate_parameter(name, values).reshape(-1)
        if len(sigma) not in (1, self.image_count):
            raise ValueError(
                f"{name} has {len(sigma)} values for {self.image_count} images: give one, or one for each."
            )
        return sigma

    def map_sigma(self, name: str, values: Any) -> Tensor:
        """Return a non-negative scalar or map."""
        return self._import_entries(name, _validate_parameter(name, values))

    def map_value(self, name: str, values: Any) -> Tensor:
        """Return a finite scalar or map."""
        return self._import_entries(name, _validate_parameter(name, values, allow_negative=True))

    def map_spectrum(self, name: str, values: Any) -> Tensor:
        """Return a non-negative spectrum with as many axes as the measurement."""
        if values.is_complex() if isinstance(values, Tensor) else np.iscomplexobj(values):
            raise ValueError(f"{name} is complex: give the power, abs(fftn(noise))**2 / noise.size.")
        return self.layout.import_spectrum(name, _validate_parameter(name, values))
