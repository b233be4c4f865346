"""Conversion of deepinv MRI operators to SENSE operators with prewhitened, compressed coils."""

import torch
from deepinv.physics import MRI, LinearPhysics
from deepinv.utils import MRIMixin
from torch import Tensor

from ..core import Space, require_broadcastable
from ._buffers import ConvertedPhysics, detach_unless_grad_enabled, expand_mask, read_buffer
from ._coil_mixing import (
    compute_compression_matrix,
    compute_noise_to_signal_ratio,
    compute_whitening_matrix,
    estimate_coil_covariance,
    mix_coils,
)
from ._physics import NonCartesianMRI, require_constant_trajectory
from ._sense import CartesianSense, NonCartesianSense

# Under a mask of ones, exact zeros in k-space count as unsampled if their fraction lies in this range.
_MIN_ZERO_FRACTION = 0.05
_MAX_ZERO_FRACTION = 0.98
# Approximate number of pixels of the coil maps from which the compression matrix is computed.
_COMPRESSION_PIXEL_COUNT = 4000


def convert_cartesian_mri(physics: LinearPhysics, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert a Cartesian MRI operator.

    Args:
        physics: An `MRI`, `MultiCoilMRI` or `SoftSenseMRI`.
        like: Tensor with the batch size, dtype and device of the computation.
        y: Centered k-space (B, 2, coils, *size), or (B, 2, *size) for `MRI`.

    Returns:
        A `CartesianSense`, and the data of its virtual coils.

    Raises:
        ValueError: If the shapes of `y`, the mask and the coil maps are inconsistent, or a sample is not finite.
    """
    is_multicoil = not isinstance(physics, MRI)
    rank = 3 if physics.three_d else 2
    leading_axis_count = 3 if is_multicoil else 2
    if y.ndim != leading_axis_count + rank or y.shape[1] != 2:
        layout = "(B, 2, coils, H, W), or complex (coils, H, W)" if is_multicoil else "(B, 2, H, W), or complex (H, W)"
        raise ValueError(f"y has shape {tuple(y.shape)}, but k-space for {type(physics).__name__} is {layout}.")
    kspace = MRIMixin.to_torch_complex(y if is_multicoil else y[:, :, None])
    mask = _read_sampling_mask(physics, like, kspace)
    coil_maps = None
    if is_multicoil:
        coil_maps = _read_coil_maps(physics, like, kspace.shape[1], rank)
        require_broadcastable("array of coil maps", coil_maps[:, 0].shape, kspace.shape)
        radius = torch.fft.fftshift(Space(2, tuple(kspace.shape[2:])).compute_radial_frequency(like, half=False))
        is_sampled = mask != 0
        kspace, coil_maps = _whiten_and_compress_coils(
            physics, torch.where(is_sampled, kspace, 0), coil_maps, torch.where(is_sampled[:, 0], radius, torch.nan)
        )
    operator = CartesianSense(mask, coil_maps, tuple(kspace.shape))
    return operator, operator.convert_kspace(kspace)


def convert_non_cartesian_mri(physics: NonCartesianMRI, like: Tensor, y: Tensor) -> ConvertedPhysics:
    """Convert a non-Cartesian MRI operator.

    Args:
        physics: The operator.
        like: Tensor with the batch size, dtype and device of the computation.
        y: K-space (B, 2, coils, ...), with one entry per point of the trajectory in its last axes.

    Returns:
        A `NonCartesianSense`, and the data of its virtual coils.

    Raises:
        ValueError: If `y` does not match the trajectory or the coil maps, or if the trajectory requires a gradient.
    """
    trajectory = physics.trajectory
    require_constant_trajectory(trajectory)
    if y.ndim < 4 or y.shape[1] != 2 or y[0, 0, 0].numel() != trajectory.shape[-2]:
        raise ValueError(
            f"y has shape {tuple(y.shape)} as (B, 2, coils, ...), but the trajectory has shape "
            f"{tuple(trajectory.shape)}."
        )
    samples = torch.complex(y[:, 0], y[:, 1]).flatten(2)
    radius = trajectory.norm(dim=-1).to(like).view(-1, trajectory.shape[-2])
    coil_maps = _read_coil_maps(physics, like, samples.shape[1], rank=2)
    samples, coil_maps = _whiten_and_compress_coils(physics, samples, coil_maps, radius)
    operator = NonCartesianSense(trajectory, coil_maps)
    return operator, operator.convert_kspace(samples)


def _read_sampling_mask(physics: LinearPhysics, like: Tensor, kspace: Tensor) -> Tensor:
    """Read the mask as (B or 1, 1, *size). If it is all ones, infer the unsampled entries from the complex `kspace`."""
    size = tuple(kspace.shape[2:])
    channel_masks = expand_mask(read_buffer(physics, "mask", like, kspace.ndim), size)
    require_broadcastable("mask", channel_masks.shape, (len(kspace), 2, *size))
    if not channel_masks[:, :1].allclose(channel_masks[:, -1:], equal_nan=True):
        raise ValueError("The mask differs between real and imaginary parts: pass one (H, W) mask for both.")
    # The mean gives both channels of a learnable mask the same gradient, so that they remain equal.
    mask = channel_masks.mean(1, keepdim=True) if channel_masks.requires_grad else channel_masks[:, :1]
    if not (mask == 1).all():
        return mask
    # deepinv's default mask declares full sampling, but no real sample is exactly zero in every coil.
    is_zero = (kspace == 0).all(1, keepdim=True)
    zero_fraction = is_zero.flatten(1).to(like.dtype).mean(1).view(-1, *[1] * (mask.ndim - 1))
    is_unsampled = is_zero & (zero_fraction > _MIN_ZERO_FRACTION) & (zero_fraction < _MAX_ZERO_FRACTION)
    return mask * ~is_unsampled if is_unsampled.any() else mask


def _read_coil_maps(physics: LinearPhysics, like: Tensor, coil_count: int, rank: int) -> Tensor:
    """Read the coil maps as complex (B or 1, sets, coils, *size), and validate their number of coils."""
    coil_maps = detach_unless_grad_enabled(physics.coil_maps).to(like.device, like.dtype.to_complex())
    if coil_maps.ndim != 3 + rank:
        coil_maps = coil_maps[(None,) * (2 + rank - coil_maps.ndim)][:, None]
    if coil_maps.shape[2] != coil_count:
        raise ValueError(
            f"The operator has maps for {coil_maps.shape[2]} coils but the k-space has {coil_count}. "
            "`operators.mri(kspace)` estimates one map per coil."
        )
    return coil_maps


def _whiten_and_compress_coils(
    physics: LinearPhysics, samples: Tensor, coil_maps: Tensor, radius: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the same coil mixing to samples (B, coils, ...) and maps (B, sets, coils, ...), which preserves the image.

    `radius` (B or 1, ...) is the distance of each sample from the center of k-space, and NaN where nothing is sampled.
    The noise covariance is `physics.covariance`. If that is absent it is estimated; if False, nothing is mixed.
    """
    specified_covariance = getattr(physics, "covariance", None)
    if samples.shape[1] == 1 or specified_covariance is False:
        return samples, coil_maps
    coil_maps = coil_maps.expand(len(samples), *coil_maps.shape[1:])
    radius = radius.expand(len(samples), *radius.shape[1:])
    matrices = []
    for image_samples, image_maps, image_radius in zip(samples.detach(), coil_maps, radius, strict=True):
        is_sampled = ~image_radius.isnan()
        acquired = image_samples[:, is_sampled]
        if not acquired.isfinite().all() or not acquired.any():
            return samples, coil_maps
        if specified_covariance is None:
            # The squares of float64 samples in arbitrary units could overflow.
            acquired = acquired / acquired.abs().amax()
            covariance = estimate_coil_covariance(acquired, image_radius[is_sampled])
        else:
            covariance = specified_covariance.to(acquired.device)
        ratio = compute_noise_to_signal_ratio(covariance, acquired, image_maps[0, 0].numel())
        matrices.append(_compute_mixing_matrix(covariance, image_maps, ratio))

    # Images that need fewer virtual coils than others get additional coils of zeros.
    padded_matrices = torch.nn.utils.rnn.pad_sequence(matrices, batch_first=True)
    mixed_samples = []
    mixed_maps = []
    for matrix, image_samples, image_maps in zip(padded_matrices, samples, coil_maps, strict=True):
        mixed_samples.append(mix_coils(matrix, image_samples))
        mixed_maps.append(torch.stack([mix_coils(matrix, map_set) for map_set in image_maps]))
    return torch.stack(mixed_samples), torch.stack(mixed_maps)


def _compute_mixing_matrix(covariance: Tensor, coil_maps: Tensor, noise_to_signal_ratio: float) -> Tensor:
    """Compute the matrix that whitens and then compresses the coils of one image with maps (sets, coils, *size)."""
    whitening_matrix = compute_whitening_matrix(covariance)
    if coil_maps.requires_grad:
        # Compression only saves time, and the eigenvectors that it uses have no stable derivative.
        return whitening_matrix
    sensitivities = coil_maps.transpose(0, 1).flatten(1)
    # An odd stride avoids selecting the same columns in every row of an image of even width.
    stride = sensitivities.shape[1] // _COMPRESSION_PIXEL_COUNT | 1
    whitened = mix_coils(whitening_matrix, sensitivities[:, ::stride])
    return compute_compression_matrix(whitened, noise_to_signal_ratio) @ whitening_matrix
