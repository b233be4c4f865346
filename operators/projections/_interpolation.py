"""Interpolation of periodic sequences with four taps, and its exact adjoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_TAP_COUNT = 4
# The shape parameter that minimizes aliasing at twofold oversampling (Beatty, Nishimura and Pauly, IEEE TMI 2005).
_KAISER_BESSEL_BETA = math.pi * math.sqrt((_TAP_COUNT * 0.75) ** 2 - 0.8)
_KERNEL_TABLE_LENGTH = 2**14


def evaluate_kaiser_bessel(distance: Tensor) -> Tensor:
    """Evaluate the Kaiser-Bessel kernel, whose error is uniformly about 1e-3 up to 1/4 cycle per sample."""
    return torch.i0(_KAISER_BESSEL_BETA * (1 - (2 * distance / _TAP_COUNT).square()).relu().sqrt())


def compute_kaiser_bessel_response(frequency: Tensor) -> Tensor:
    """Compute the Fourier transform of `evaluate_kaiser_bessel`, at up to 1/2 cycle per sample."""
    argument = (_KAISER_BESSEL_BETA**2 - (math.pi * _TAP_COUNT * frequency).square()).sqrt()
    return _TAP_COUNT * argument.sinh() / argument


def evaluate_cubic_spline(distance: Tensor) -> Tensor:
    """Evaluate the cubic B-spline, whose error vanishes at low frequencies. Its Fourier transform is `sinc^4`."""
    return ((2 - distance.abs()).relu() ** 3 - 4 * (1 - distance.abs()).relu() ** 3) / 6


@dataclass(frozen=True)
class Interpolator:
    """Evaluates each row of an array at its own positions.

    Attributes:
        indices: The samples that each output combines, shape (taps, rows, outputs).
        weights: Their weights, with the same shape.
        length: The period of a row.
    """

    indices: Tensor
    weights: Tensor
    length: int

    @classmethod
    def from_positions(
        cls, positions: Tensor, length: int, kernel: Callable[[Tensor], Tensor], like: Tensor, gain: Tensor | float = 1
    ) -> Self:
        """Tabulate the taps.

        Args:
            positions: Coordinates in samples, as float64 of shape (rows, outputs).
            length: The period of a row.
            kernel: Maps a distance in samples to a weight.
            like: Supplies the device and the real type.
            gain: Factor on each output; broadcasts against `positions`.

        Returns:
            The interpolator.
        """
        positions = positions.to(like.device)
        taps = torch.arange(_TAP_COUNT, device=like.device) - 1
        fractions = torch.linspace(0, 1, _KERNEL_TABLE_LENGTH + 1, dtype=torch.float64, device=like.device)
        table = kernel(fractions - taps[:, None]).to(like)
        floor = positions.floor()
        weights = table[:, ((positions - floor) * _KERNEL_TABLE_LENGTH).round().long()]
        indices = floor.remainder(length).long() + taps.remainder(length)[:, None, None]
        indices = torch.where(indices < length, indices, indices - length)
        return cls(indices=indices, weights=weights * torch.as_tensor(gain).to(like), length=length)

    def forward(self, values: Tensor) -> Tensor:
        """Map real or complex `values` of shape (B, rows, length) to (B, rows, outputs)."""
        result = values.new_zeros(len(values), *self.indices.shape[1:])
        for indices, weights in zip(self.indices, self.weights, strict=True):
            result.addcmul_(values.gather(2, indices.expand_as(result)), weights)
        return result

    def adjoint(self, values: Tensor) -> Tensor:
        """Map real or complex `values` of shape (B, rows, outputs) to (B, rows, length)."""
        result = values.new_zeros(*values.shape[:2], self.length)
        for indices, weights in zip(self.indices, self.weights, strict=True):
            result.scatter_add_(2, indices.expand_as(values), values * weights)
        return result
