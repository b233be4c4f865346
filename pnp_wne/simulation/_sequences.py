"""Time series from still images."""

import numpy as np
from scipy import ndimage

from ._random import generate_smooth_field
from ._types import FloatArray

# The deformation varies over about a third of the image, and its speed is this fraction of that of the drift.
_DEFORMATION_CYCLE_COUNT = 1.5
_RELATIVE_DEFORMATION_SPEED = 0.5


def generate_moving_sequence(
    image: FloatArray, shape: tuple[int, int], frame_count: int, speed: float, rng: np.random.Generator
) -> FloatArray:
    """Generate frames in which the center of an image drifts and deforms smoothly.

    Args:
        image: The scene, shape (H, W). It is mirrored beyond its edges.
        shape: (h, w) of a frame.
        frame_count: Number of frames.
        speed: The drift in pixels per frame.
        rng: Random number generator.

    Returns:
        The frames, shape (frame_count, h, w), within the range of `image`.
    """
    angle = rng.uniform(0, 2 * np.pi)
    drift = np.array([np.cos(angle), np.sin(angle)])[:, None, None]
    deformation = np.stack([generate_smooth_field(shape, _DEFORMATION_CYCLE_COUNT, rng) for _ in range(2)])
    velocity = speed * (drift + _RELATIVE_DEFORMATION_SPEED * deformation)
    positions = np.indices(shape) + (np.subtract(image.shape, shape) // 2)[:, None, None]
    times = np.arange(frame_count) - frame_count // 2
    frames = [ndimage.map_coordinates(image, positions + time * velocity, mode="mirror") for time in times]
    clipped: FloatArray = np.clip(frames, image.min(), image.max())
    return clipped
