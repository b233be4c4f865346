"""MRI operators for non-Cartesian k-space, such as radial and spiral scans."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core import as_tensor, require_finite, require_signal, require_size
from ..linear import KSpaceAxes, NonCartesianMRI, compute_noise_to_signal_ratio, estimate_coil_covariance
from ._calibration import estimate_coil_maps, parse_calibration_scan
from ._inputs import ArrayOrTensor, compute_noise_scan_covariance, parse_coil_maps, parse_complex_array
from ._non_cartesian_calibration import reconstruct_calibration_region

# In cycles per field of view. A smaller extent indicates a trajectory in cycles or radians per pixel.
_MIN_TRAJECTORY_EXTENT = 4
# The default image is square if the trajectory's smaller extent exceeds this fraction of its larger one.
_MIN_SQUARE_EXTENT_RATIO = 0.9
# The trajectory may reach this multiple of the image's Nyquist frequency.
_MAX_NYQUIST_RATIO = 1.5


def _parse_samples(kspace: ArrayOrTensor, trajectory: ArrayOrTensor, axes: KSpaceAxes | None) -> tuple[Tensor, Tensor]:
    """Return the complex (T, coils, N) samples, and their float64 coordinates on the CPU, (N, 2) or (T, N, 2)."""
    coordinates = as_tensor(trajectory, "trajectory")
    samples = parse_complex_array(kspace, "k-space")
    if axes is not None:
        samples = axes.to_batch(samples)
    else:
        samples = samples[None, None] if samples.shape == coordinates.shape[:-1] else samples[None]
    shared_shape = (*samples.shape[2:], 2)
    valid_shapes = [shared_shape] if axes is None else [shared_shape, (len(samples), *shared_shape)]
    if coordinates.is_complex() or coordinates.shape not in valid_shapes:
        raise ValueError(
            f"The trajectory is {coordinates.dtype} with shape {tuple(coordinates.shape)}. For k-space of shape "
            f"{tuple(np.shape(kspace))}, it must be real with shape (..., 2) = {' or '.join(map(str, valid_shapes))}."
        )
    coordinates = coordinates.flatten(-len(shared_shape), -2).cpu().double()
    samples = samples.flatten(2)
    require_finite("trajectory", coordinates)
    require_finite("k-space", samples)
    require_signal(samples.abs().amax(), "the k-space is all zeros")
    return samples, coordinates


def _resolve_image_size(size: int | Sequence[int] | None, extent: Tensor) -> tuple[int, ...]:
    """Validate `size` against the trajectory's (2,) largest absolute coordinates, or derive it from them if None."""
    if size is None:
        is_square = extent.min() > _MIN_SQUARE_EXTENT_RATIO * extent.max()
        half_lengths = extent.max().expand(2) if is_square else extent
        size = [2 * math.ceil(half_length - 0.01) for half_length in half_lengths.tolist()]
    lengths = np.resize(np.asarray(size), 2)
    is_well_formed = np.size(size) in (1, 2) and lengths.dtype.kind in "iu"
    if not is_well_formed or (2 * extent.numpy() > _MAX_NYQUIST_RATIO * lengths).any():
        raise ValueError(
            f"size is {size!r}, but must be one or two integers, about twice the trajectory's largest "
            f"coordinates, {extent.tolist()}."
        )
    image_size = tuple(lengths.tolist())
    require_size(*image_size)
    return image_size


def build_non_cartesian_operator(
    kspace: ArrayOrTensor,
    trajectory: ArrayOrTensor,
    *,
    axes: KSpaceAxes | None,
    maps: ArrayOrTensor | None,
    calibration: ArrayOrTensor | None,
    noise: ArrayOrTensor | None,
    size: int | Sequence[int] | None,
) -> NonCartesianMRI:
    """Build the operator for one slice of non-Cartesian k-space.

    Args:
        kspace: Complex samples, shape (coils, ...). A single coil needs no coil axis.
        trajectory: Coordinates of the samples in cycles per field of view, shape (..., 2) or (T, ..., 2).
        axes: The named axes of `kspace`, or None.
        maps: Coil sensitivity maps, or None to estimate them.
        calibration: Cartesian reference scan for the maps, or None to use the center of `kspace`.
        noise: Noise scan, or None.
        size: Image size. If None, it is the size of `maps`, or else twice the trajectory's largest coordinates.

    Returns:
        The operator, for a batch of all frames.

    Raises:
        ValueError: If an argument is invalid, or the maps cannot be estimated.
    """
    frames, frame_coordinates = _parse_samples(kspace, trajectory, axes)
    # The maps come from the samples of all frames.
    samples = frames.transpose(0, 1).flatten(1)
    coordinates = frame_coordinates.expand(len(frames), -1, -1).flatten(0, 1)
    coil_count = len(samples)
    extent = coordinates.abs().amax(0)
    if extent.max() < _MIN_TRAJECTORY_EXTENT:
        raise ValueError(
            f"The trajectory's largest coordinate is {float(extent.max()):.3g}. Express it in cycles per field of "
            "view, from -size / 2 to size / 2."
        )
    map_sets = None if maps is None else parse_coil_maps(maps, coil_count, None)
    if size is None and map_sets is not None:
        size = map_sets.shape[2:]
    image_size = _resolve_image_size(size, extent)
    scan_covariance = compute_noise_scan_covariance(noise, coil_count)

    if map_sets is None and coil_count == 1:
        map_sets = torch.ones(1, 1, *image_size, dtype=torch.complex64)
    elif map_sets is None:
        covariance = scan_covariance
        if covariance is None:
            covariance = estimate_coil_covariance(samples, coordinates.norm(dim=1).to(samples.device))
        if calibration is None:
            region = reconstruct_calibration_region(samples, coordinates)
        else:
            region = parse_calibration_scan(calibration, coil_count)
        ratio = compute_noise_to_signal_ratio(covariance, samples, math.prod(image_size))
        # In such a scan, anatomy outside the field of view causes streaks, not coherent aliasing.
        map_sets = estimate_coil_maps(region, covariance, image_size, noise_to_signal_ratio=ratio, allow_aliasing=False)

    map_sets = parse_coil_maps(map_sets, coil_count, image_size)
    operator = NonCartesianMRI(frame_coordinates, map_sets[None].to(samples.device))
    operator.covariance = scan_covariance
    return operator
