"""Masks of observed pixels, for inpainting."""

import numpy as np

from ._random import generate_smooth_field
from ._types import BoolArray

# Bounds on the height and width of a rectangular hole, in pixels. The upper bound is exclusive.
_MIN_HOLE_SIZE = 4
_MAX_HOLE_SIZE = 20


def generate_scratch_mask(shape: tuple[int, int], rng: np.random.Generator) -> BoolArray:
    """Generate a mask with curved scratches and up to two rectangular holes.

    The scratches follow the zero contours of one to three smooth random fields.

    Args:
        shape: (H, W) in pixels.
        rng: Random number generator.

    Returns:
        The mask, shape (H, W), true at observed pixels.
    """
    observed = np.ones(shape, dtype=bool)
    for _ in range(rng.integers(1, 4)):
        field = generate_smooth_field(shape, rng.uniform(0.01, 0.04) * max(shape), rng)
        half_width = rng.uniform(0.5, 3)
        # To first order, |field| / |gradient| is the distance to the zero contour.
        observed &= np.abs(field) > half_width * np.hypot(*np.gradient(field))
    for _ in range(rng.integers(3)):
        top, left, height, width = rng.integers(
            [0, 0, _MIN_HOLE_SIZE, _MIN_HOLE_SIZE], [*shape, _MAX_HOLE_SIZE, _MAX_HOLE_SIZE]
        )
        observed[top : top + height, left : left + width] = False
    return observed
