"""Sampling patterns and coil sensitivities for MRI. The center of k-space is at index `(H // 2, W // 2)`."""

import numpy as np
from numpy.typing import NDArray

from ._types import BoolArray, FloatArray


def build_line_mask(shape: tuple[int, int], acceleration: int, calibration_width: int, offset: int = 0) -> BoolArray:
    """Build a Cartesian mask of equispaced columns with a fully sampled calibration region.

    Args:
        shape: (H, W) of k-space.
        acceleration: Spacing of the sampled columns outside the calibration region.
        calibration_width: Number of central columns that are all sampled.
        offset: Position of the equispaced columns relative to the center, from 0 to `acceleration - 1`.

    Returns:
        The mask, shape (H, W), true at sampled positions.
    """
    frequency = np.arange(shape[1]) - shape[1] // 2
    is_equispaced = frequency % acceleration == offset
    calibration_start = -(calibration_width // 2)
    is_calibration = (frequency >= calibration_start) & (frequency < calibration_start + calibration_width)
    return np.broadcast_to(is_equispaced | is_calibration, shape).copy()


def generate_kspace_mask(
    shape: tuple[int, int],
    sampled_fraction: float,
    calibration_width: int,
    sample_columns: bool,
    rng: np.random.Generator,
) -> BoolArray:
    """Generate a random variable-density Cartesian mask with a fully sampled calibration region.

    Args:
        shape: (H, W) of k-space.
        sampled_fraction: Expected fraction of sampled positions, before the calibration region is added.
        calibration_width: Width of the calibration region in samples.
        sample_columns: Whether to sample whole columns. Otherwise each position is drawn independently, and the
            calibration region is square.
        rng: Random number generator.

    Returns:
        The mask, shape (H, W), true at sampled positions.
    """
    row_distance = np.abs(np.arange(shape[0]) - shape[0] // 2 + 0.5)
    column_distance = np.abs(np.arange(shape[1]) - shape[1] // 2 + 0.5)
    distance = column_distance[None] if sample_columns else np.maximum(row_distance[:, None], column_distance)
    density = 1 / (1 + rng.uniform(0, 12) * distance / max(shape))
    is_drawn = rng.random(distance.shape) < sampled_fraction * density / density.mean()
    is_calibration = distance < calibration_width / 2
    return np.broadcast_to(is_drawn | is_calibration, shape).copy()


def build_trajectory(shape: tuple[int, int], sampled_fraction: float, turn_count: float = 0) -> FloatArray:
    """Build a radial or spiral k-space trajectory.

    Args:
        shape: (H, W) of the image.
        sampled_fraction: Approximate fraction of the Cartesian grid's cells that the trajectory covers.
        turn_count: Revolutions of each spiral arm, from the center outwards. 0 gives spokes through the center.

    Returns:
        Coordinates in cycles per field of view, rows first, shape (arms, samples, 2).
    """
    size = max(shape)
    if turn_count:
        radius = np.linspace(0, 0.5, int(2 * size * turn_count), endpoint=False)
        arm_count = max(2, round(sampled_fraction * size / (2 * turn_count)))
        angular_range = 2 * np.pi
    else:
        radius = np.arange(-size, size) / (2 * size)
        arm_count = max(2, round(sampled_fraction * size))
        angular_range = np.pi
    initial_angles = angular_range * np.arange(arm_count)[:, None] / arm_count
    angles = initial_angles + 2 * np.pi * turn_count * np.sqrt(2 * np.abs(radius))
    coordinates: FloatArray = np.stack([radius * np.cos(angles), radius * np.sin(angles)], axis=2) * shape
    return coordinates


def generate_coil_maps(coil_count: int, shape: tuple[int, int], rng: np.random.Generator) -> NDArray[np.complex64]:
    """Generate the sensitivity maps of coils that lie on a circle around the image.

    Args:
        coil_count: Number of coils.
        shape: (H, W) in pixels.
        rng: Random number generator.

    Returns:
        The maps, shape (coil_count, H, W), with a root sum of squares of 1 at each pixel.
    """
    # Positions are complex numbers, and the image spans [-1, 1] on both axes.
    pixel_positions = np.linspace(-1, 1, shape[1]) + 1j * np.linspace(-1, 1, shape[0])[:, None]
    circle_radius = rng.uniform(1.1, 1.8)
    coil_positions = circle_radius * np.exp(2j * np.pi * (np.arange(coil_count) + rng.random()) / coil_count)
    offsets = pixel_positions - coil_positions[:, None, None]
    decay_exponent = rng.uniform(1, 2.5)
    maps = np.exp(1j * np.angle(offsets)) / np.abs(offsets) ** decay_exponent
    normalized_maps: NDArray[np.complex64] = (maps / np.linalg.norm(maps, axis=0)).astype(np.complex64)
    return normalized_maps
