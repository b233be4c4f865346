"""Linear combinations of MRI receiver coils: noise prewhitening and coil compression."""

import torch
from torch import Tensor

from ..core import compute_power

# Up to this many coils are not compressed, and compression keeps at least this many.
MAX_COIL_COUNT = 12

# Fraction of the k-space samples, at the largest radii, from which the noise covariance is estimated.
_OUTER_SAMPLE_FRACTION = 0.2
# Compression may discard this fraction of the signal energy, and this fraction of the noise energy of one coil image.
_MAX_DISCARDED_SIGNAL_FRACTION = 0.01
_MAX_DISCARDED_TO_NOISE_RATIO = 0.1
# Relative to the median eigenvalue of the covariance. It limits the gain of the whitening matrix.
_MIN_RELATIVE_EIGENVALUE = 1e-4
# Relative to the largest eigenvalue. A smaller one belongs to a coil without signal or to a duplicate.
_RANK_TOLERANCE = 1e-10


def compute_covariance(samples: Tensor) -> Tensor:
    """Compute the coil covariance of zero-mean samples, scaled so that its diagonal is the variance of a real part.

    Args:
        samples: Complex tensor (coils, M).

    Returns:
        Matrix (coils, coils) in complex128.
    """
    samples = samples.to(torch.complex128)
    return samples @ samples.mH / (2 * samples.shape[1])


def estimate_coil_covariance(samples: Tensor, radius: Tensor) -> Tensor:
    """Estimate the noise covariance of the coils from the outermost samples of k-space.

    The signal that remains there is estimated from the excess power of a ring at smaller radii. That power and the
    sampling error of the estimate are added to the diagonal, so that whitening barely changes data whose noise is not
    measurable.

    Args:
        samples: Complex k-space samples (coils, M).
        radius: Distance (M,) of each sample from the center of k-space.

    Returns:
        Matrix (coils, coils) in complex128, scaled as by `compute_covariance`.
    """
    ring_size = max(1, int(_OUTER_SAMPLE_FRACTION * len(radius)))
    order = radius.argsort(descending=True, stable=True)
    inner_start = min(2 * ring_size, len(radius) - ring_size)
    outer_covariance = compute_covariance(samples[:, order[:ring_size]])
    inner_covariance = compute_covariance(samples[:, order[inner_start : inner_start + ring_size]])
    signal_power = (inner_covariance - outer_covariance).diagonal().real.mean().relu()
    sampling_error = outer_covariance.diagonal().real.median() * len(samples) / ring_size
    return outer_covariance + (signal_power + sampling_error) * torch.eye(len(samples), device=samples.device)


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Compute the Hermitian matrix that decorrelates the coils and gives each the mean variance.

    Args:
        covariance: Noise covariance (coils, coils).

    Returns:
        Matrix (coils, coils) in complex128. It is zero on the null space of `covariance`, which arises from inactive
        or duplicated coils. If `covariance` is zero, it is the identity.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.to(torch.complex128))
    if not eigenvalues[-1] > 0:
        return torch.eye(len(eigenvalues)).to(eigenvectors)
    variances = eigenvalues.clamp_min(_MIN_RELATIVE_EIGENVALUE * eigenvalues.median())
    gains = torch.where(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1], (eigenvalues.mean() / variances).sqrt(), 0)
    matrix: Tensor = eigenvectors * gains @ eigenvectors.mH
    return matrix


def compute_noise_to_signal_ratio(covariance: Tensor, samples: Tensor, pixel_count: int) -> float:
    """Divide the noise energy of one coil image by the energy of all coil images.

    Args:
        covariance: Noise covariance (coils, coils), as `compute_covariance` scales it.
        samples: Complex k-space (coils, M) in the same units, which includes the center.
        pixel_count: Number of pixels in an image.

    Returns:
        The ratio.
    """
    signal_energy = compute_power(samples.to(torch.complex128)).sum()
    return float(2 * pixel_count * covariance.diagonal().real.median().cpu() / signal_energy.cpu())


def compute_compression_matrix(signals: Tensor, noise_to_signal_ratio: float, noise_coverage: float = 0) -> Tensor:
    """Compute the virtual coils that lose a negligible part of the signal energy (Huang et al., MRI 2008).

    Args:
        signals: Complex tensor (coils, M).
        noise_to_signal_ratio: See `compute_noise_to_signal_ratio`. The loss is at most 1%, and well below the noise.
        noise_coverage: The fraction of an image's noise energy that `signals` contain, which need not be retained.

    Returns:
        Matrix (virtual coils, coils) with orthonormal rows, in complex128. It is the identity for up to
        `MAX_COIL_COUNT` coils, and otherwise has at least that many rows.
    """
    if len(signals) <= MAX_COIL_COUNT:
        return torch.eye(len(signals), dtype=torch.complex128, device=signals.device)
    eigenvalues, eigenvectors = torch.linalg.eigh(compute_covariance(signals))
    noise_floor = noise_coverage * noise_to_signal_ratio * eigenvalues.sum()
    cumulative_energy = (eigenvalues - noise_floor).relu().flip(0).cumsum(0)
    retained_fraction = 1 - min(_MAX_DISCARDED_SIGNAL_FRACTION, _MAX_DISCARDED_TO_NOISE_RATIO * noise_to_signal_ratio)
    required_count = int((cumulative_energy < retained_fraction * cumulative_energy[-1]).sum()) + 1
    matrix: Tensor = eigenvectors.flip(1)[:, : max(MAX_COIL_COUNT, required_count)].mH
    return matrix


def mix_coils(matrix: Tensor, coils: Tensor) -> Tensor:
    """Multiply the coil axis by a matrix.

    Args:
        matrix: Matrix (virtual coils, coils).
        coils: Complex tensor (coils, ...).

    Returns:
        Tensor (virtual coils, ...) with the dtype and device of `coils`.
    """
    virtual_coils: Tensor = (matrix.to(coils) @ coils.flatten(1)).unflatten(1, coils.shape[1:])
    return virtual_coils


def compute_root_sum_of_squares(coils: Tensor, axis: int = 0) -> Tensor:
    """Combine coils into a magnitude, without overflow or underflow at any scale.

    Args:
        coils: Complex tensor.
        axis: Index of the coil axis.

    Returns:
        Real tensor without that axis.
    """
    peak = coils.abs().amax().clamp_min(torch.finfo(coils.real.dtype).tiny)
    return compute_power(coils / peak).sum(axis).sqrt() * peak
