"""Random scalars and random fields."""

import numpy as np
from scipy import ndimage

from ._types import FloatArray


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    """Draw a number whose logarithm is uniformly distributed.

    Args:
        low: Lower bound, positive.
        high: Upper bound, positive.
        rng: Random number generator.

    Returns:
        A number between `low` and `high`.
    """
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_field(shape: tuple[int, int], cycle_count: float, rng: np.random.Generator) -> FloatArray:
    """Generate a smooth Gaussian random field by cubic interpolation of a coarse grid of white noise.

    Args:
        shape: (H, W) in pixels.
        cycle_count: Approximate number of oscillations across the image.
        rng: Random number generator.

    Returns:
        The field, shape (H, W), with zero mean and approximately unit variance.
    """
    grid_size = int(2 * cycle_count) + 2
    coarse_noise = rng.standard_normal((grid_size, grid_size))
    zoom = (shape[0] / grid_size, shape[1] / grid_size)
    field: FloatArray = ndimage.zoom(coarse_noise, zoom, order=3, mode="nearest")
    return field
