"""The non-uniform FFT, computed on the host by FINUFFT."""

import math
from collections.abc import Callable
from typing import Any

import finufft
import numpy as np
import torch
from torch import Tensor

# Relative error that FINUFFT is asked for.
_TOLERANCE = 1e-4
# A second thread pool would compete with PyTorch's.
_THREAD_COUNT = 1
_DENSITY_ITERATION_COUNT = 6

type _Transform = Callable[[Tensor], Tensor]


class _ExternalLinearTransform(torch.autograd.Function):
    """A linear transform that autograd cannot trace, differentiated through its adjoint."""

    @staticmethod
    def forward(context: Any, values: Tensor, transform: _Transform, adjoint: _Transform) -> Tensor:
        context.transform = transform
        context.adjoint = adjoint
        return transform(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ExternalLinearTransform.apply(gradient, context.adjoint, context.transform), None, None


class Nufft:
    """The 2-D Fourier transform at arbitrary frequencies, scaled to be orthonormal on a full Cartesian grid.

    The transforms are differentiable with respect to their input, but not with respect to the trajectory.

    Args:
        trajectory: Frequencies (M, 2) in cycles per field of view, the row frequency first.
        size: Image size (H, W).

    Attributes:
        trajectory: The frequencies, detached, in float64 on the CPU.
        size: Image size (H, W).
    """

    def __init__(self, trajectory: Tensor, size: tuple[int, ...]) -> None:
        """Convert the trajectory to FINUFFT's radians per pixel."""
        self.trajectory = trajectory.detach().cpu().double()
        self.size = tuple(size)
        angles = (2 * math.pi * self.trajectory / torch.tensor(size)).remainder(2 * math.pi)
        self._row_angles, self._column_angles = np.ascontiguousarray(angles.numpy().T)

    def forward(self, images: Tensor) -> Tensor:
        """Sample the Fourier transform of images along the trajectory (a type 2 NUFFT).

        Args:
            images: Complex tensor (..., H, W).

        Returns:
            Samples (..., M), with the dtype and device of `images`.
        """
        samples: Tensor = _ExternalLinearTransform.apply(images, self._compute_type2, self._compute_type1)
        return samples

    def adjoint(self, samples: Tensor, zoom: int = 1) -> Tensor:
        """Apply the adjoint of `forward` (a type 1 NUFFT).

        Args:
            samples: Complex tensor (..., M).
            zoom: Factor by which the field of view is enlarged, at the same pixel size.

        Returns:
            Images (..., zoom * H, zoom * W), with the dtype and device of `samples`.
        """
        images: Tensor = _ExternalLinearTransform.apply(
            samples, lambda values: self._compute_type1(values, zoom), self._compute_type2
        )
        return images

    def compute_toeplitz_spectrum(self, weights: Tensor) -> Tensor:
        """Compute the transfer function of `A' diag(weights) A`.

        That operator is a convolution, which an FFT of twice the image size applies (Fessler et al., IEEE TSP 2005).

        Args:
            weights: Real weight of each sample, shape (M,).

        Returns:
            Real spectrum (2 H, 2 W), in FFT order.
        """
        point_response = self.adjoint(weights + 0j, zoom=2) / math.sqrt(math.prod(self.size))
        spectrum: Tensor = torch.fft.fft2(torch.fft.ifftshift(point_response)).real
        return spectrum

    def compute_density_weights(self) -> Tensor:
        """Compute density compensation weights with a bilinear gridding kernel (Pipe and Menon, MRM 1999).

        Returns:
            Weights (M,) in float32, at most 1. Those of the samples in one grid cell sum to about 1.
        """
        positions = self.trajectory - self.trajectory.amin(0)
        corners = positions.floor()[:, None] + torch.cartesian_prod(torch.arange(2), torch.arange(2))
        bilinear_weights = (1 - (positions[:, None] - corners).abs()).prod(2)
        column_count = corners[..., 1].max() + 1
        cell_indices = (corners[..., 0] * column_count + corners[..., 1]).long()
        weights = torch.ones(len(positions), dtype=torch.float64)
        for _ in range(_DENSITY_ITERATION_COUNT):
            density = cell_indices.flatten().bincount((bilinear_weights * weights[:, None]).flatten())
            weights = (weights / (density[cell_indices] * bilinear_weights).sum(1)).clamp_max(1)
        return weights.float()

    def _compute_type2(self, images: Tensor) -> Tensor:
        """Transform images of any field of view to samples, outside autograd."""
        array = images.to(torch.complex128).reshape(-1, *images.shape[-2:]).contiguous().numpy(force=True)
        samples = finufft.nufft2d2(
            self._row_angles, self._column_angles, array, isign=-1, eps=_TOLERANCE, nthreads=_THREAD_COUNT
        )
        return torch.from_numpy(samples).reshape(*images.shape[:-2], -1).to(images) / math.sqrt(math.prod(self.size))

    def _compute_type1(self, samples: Tensor, zoom: int = 1) -> Tensor:
        """Transform samples to images of `zoom` times the field of view, outside autograd."""
        array = samples.to(torch.complex128).reshape(-1, samples.shape[-1]).contiguous().numpy(force=True)
        size = tuple(zoom * length for length in self.size)
        images = finufft.nufft2d1(
            self._row_angles, self._column_angles, array, size, isign=1, eps=_TOLERANCE, nthreads=_THREAD_COUNT
        )
        return torch.from_numpy(images).reshape(*samples.shape[:-1], *size).to(samples) / math.sqrt(
            math.prod(self.size)
        )
