"""Coded diffraction patterns and their noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from deepinv.physics import LinearPhysics, PhaseRetrieval
from torch import Tensor


class _MaskedFourierTransform(LinearPhysics):  # type: ignore[misc]
    """Maps (B, 1, H, W) to `detector * fft2(masks * x)`, for `masks` and `detector` of shape (patterns, H, W)."""

    def __init__(self, masks: Tensor, detector: Tensor) -> None:
        super().__init__()
        self.register_buffer("masks", masks)
        self.register_buffer("detector", detector)

    def A(self, x: Tensor, **_: Any) -> Any:
        return self.detector * torch.fft.fft2(self.masks * x, norm="ortho")

    def A_adjoint(self, y: Tensor, **_: Any) -> Any:
        return (self.masks.conj() * torch.fft.ifft2(self.detector * y, norm="ortho")).sum(1, keepdim=True)


def build_coded_diffraction(
    size: Sequence[int], pattern_count: int, rng: np.random.Generator, *, measured_fraction: float = 1
) -> PhaseRetrieval:
    """Build the operator `|fft2(mask * x)|^2`, with the orthonormal FFT and masks of uniformly random phase.

    Args:
        size: Height and width of the images.
        pattern_count: Number of masks.
        rng: The random number generator.
        measured_fraction: Probability that a detector pixel is measured; the others are zero.

    Returns:
        An operator from real or complex (B, 1, *size) to intensities (B, pattern_count, *size).
    """
    shape = (pattern_count, *size)
    masks = torch.from_numpy(np.exp(2j * np.pi * rng.random(shape)).astype(np.complex64))
    return PhaseRetrieval(_MaskedFourierTransform(masks, torch.from_numpy(rng.random(shape) < measured_fraction)))


def build_fourier_magnitudes(size: tuple[int, int], detector_size: tuple[int, int]) -> PhaseRetrieval:
    """Build the operator `|fft2(x)|^2` of coherent diffraction imaging, for images of `size` that are zero-padded."""
    return PhaseRetrieval(
        LinearPhysics(
            A=lambda x, **_: torch.fft.fft2(x, detector_size, norm="ortho"),
            A_adjoint=lambda y, **_: torch.fft.ifft2(y, norm="ortho")[..., : size[0], : size[1]],
        )
    )


def simulate_intensities(intensity: Tensor, alpha: float, rng: np.random.Generator) -> Tensor:
    """Add the Gaussian approximation of shot noise, `max(intensity + alpha sqrt(intensity) n, 0)`.

    Args:
        intensity: The noiseless intensities.
        alpha: The noise level. Its square is the intensity of one photon.
        rng: The random number generator of the standard normal `n`.

    Returns:
        The noisy intensities.
    """
    noise = torch.from_numpy(rng.standard_normal(intensity.shape)).to(intensity)
    return (intensity + alpha * intensity.sqrt() * noise).relu()
