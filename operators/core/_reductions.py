"""Arithmetic on each image of a batch, without any absolute epsilon.

A per-image statistic keeps the number of axes of its batch, as in (B, 1, 1, 1), so that it broadcasts against it.
"""

import torch
from torch import Tensor

# A small seed would repeat the random stream from which users simulate their masks and noise.
_PROBE_SEED = 0x5EED_1234


def get_image_axes(x: Tensor) -> tuple[int, ...]:
    """Return the indices of all axes of `x` except the batch axis."""
    return tuple(range(1, x.ndim))


def sum_per_image(x: Tensor) -> Tensor:
    """Return the sum of each image of the batch `x`, shape (B, 1, ...)."""
    return x.sum(get_image_axes(x), keepdim=True)


def average_per_image(x: Tensor) -> Tensor:
    """Return the mean of each image of the batch `x`, shape (B, 1, ...)."""
    return x.mean(get_image_axes(x), keepdim=True)


def compute_peak(x: Tensor) -> Tensor:
    """Return the maximum magnitude in each image of the real or complex batch `x`, shape (B, 1, ...)."""
    return x.abs().amax(get_image_axes(x), keepdim=True)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product of corresponding images of the real batches `a` and `b`, shape (B, 1, ...)."""
    return sum_per_image(a * b)


def norm(x: Tensor) -> Tensor:
    """Return the Euclidean norm of each image of the real batch `x`, shape (B, 1, ...)."""
    return dot(x, x).sqrt()


def broadcast_per_image(values: Tensor, like: Tensor) -> Tensor:
    """Reshape per-image values so that they broadcast against a batch.

    Args:
        values: One value per image, shape (B,).
        like: Batch that determines the number of axes.

    Returns:
        `values` with shape (B, 1, ...).
    """
    return values.reshape(-1, *[1] * (like.ndim - 1))


def compute_power(spectrum: Tensor) -> Tensor:
    """Return the squared magnitude of each entry of the complex tensor `spectrum`."""
    return spectrum.real.square() + spectrum.imag.square()


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide elementwise, with a result of 0 and a finite gradient where the denominator is 0.

    Args:
        numerator: Finite values.
        denominator: Values that broadcast against `numerator`.

    Returns:
        The quotient.
    """
    return numerator / torch.where(denominator != 0, denominator, torch.inf)


def is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Test whether `|a - b| <= tolerance |b|` for every image, without overflow at any scale.

    Args:
        a: Real batch.
        b: Reference batch.
        tolerance: Maximum relative error in the Euclidean norm.

    Returns:
        The result of the test, which synchronizes with the host.
    """
    scale = compute_peak(b).maximum(compute_peak(a))
    error = norm(divide_or_zero(a - b, scale))
    return bool((error <= tolerance * norm(divide_or_zero(b, scale))).all())


def apply_ramp(value: Tensor, zero_at: float, one_at: float) -> Tensor:
    """Map values linearly to [0, 1] and clamp them: a soft decision that keeps a result continuous in the data.

    Args:
        value: Decision statistic.
        zero_at: The value that maps to 0.
        one_at: The value that maps to 1. It may be less than `zero_at`.

    Returns:
        Weights with the shape of `value`.
    """
    return ((value - zero_at) / (one_at - zero_at)).clamp(0, 1)


def generate_probe_noise(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Generate deterministic white Gaussian noise of unit variance, without using the global generator.

    Args:
        shape: Shape of one image.
        like: Batch that determines the batch size, dtype and device.
        seed: Index of the noise pattern.

    Returns:
        Tensor (B, *shape), an expanded view in which all images are the same.
    """
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(_PROBE_SEED + seed))
    return noise.to(like).expand(len(like), *shape)


def compute_masked_rms(values: Tensor, observed: Tensor) -> Tensor:
    """Compute the root mean square of the observed entries of each image.

    Args:
        values: Batch that is zero at all unobserved entries.
        observed: Mask that broadcasts against `values` and has the same number of axes.

    Returns:
        Tensor (B, 1, ...).
    """
    observed_count = average_per_image(observed.to(values)) * values[0].numel()
    return (dot(values, values) / observed_count).sqrt()
