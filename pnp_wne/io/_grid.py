"""The change of pixel grid that upscaling causes, as one transform that every format's metadata applies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The coordinate of the first pixel's outer edge, in each convention for pixel coordinates.
CORNER_BASED_EDGE = 0.0
ZERO_BASED_EDGE = -0.5
ONE_BASED_EDGE = 0.5


@dataclass(frozen=True)
class GridRefinement:
    """The division of each pixel into `factor` x `factor` pixels. The outer edges of the image do not move.

    Attributes:
        factor: The ratio of the new height and width to the old ones.
    """

    factor: int

    def map_coordinate(self, coordinate: float, edge: float) -> float:
        """Return the new pixel coordinate of a point, in the convention in which the image starts at `edge`."""
        return (coordinate - edge) * self.factor + edge

    def map_quantity(self, value: float, pixel_power: int) -> float:
        """Convert a quantity whose unit contains the pixel's side length to the power `pixel_power`.

        The power is 1 for a size in pixels or a resolution, -1 for a length per pixel, and -2 for a flux per pixel.
        """
        scale: int = self.factor ** abs(pixel_power)
        return value * scale if pixel_power >= 0 else value / scale

    def map_origin(self, origin: float, pixel_size: float) -> float:
        """Return the physical position of the first pixel's center along one axis, from the old one and its size."""
        return origin - self.map_coordinate(0, ZERO_BASED_EDGE) * self.map_quantity(pixel_size, -1)

    def map_affine(self, affine: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert a (4, 4) map from zero-based (row, column, depth) indices to physical positions."""
        new_to_old = np.diag([1 / self.factor, 1 / self.factor, 1.0, 1.0])
        new_to_old[:2, 3] = self.map_origin(0, 1)
        return np.asarray(affine @ new_to_old)
