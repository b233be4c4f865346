"""The rays of a parallel-beam or fan-beam scan."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ScanGeometry:
    """A 2-D scan, with all lengths in image pixels.

    The ray with direction `theta` and offset `s` is the line `u cos(theta) - v sin(theta) = s`, where `u` and `v` are
    the column and row coordinates relative to the rotation axis. This is the convention of scikit-image's `radon`.

    Attributes:
        angles: The rotation of each view, in radians.
        detector_count: Number of detector columns.
        center: The detector column, counted from 0, onto which the rotation axis projects.
        size: Height and width of the image.
        axis_position: Row and column coordinate of the rotation axis in the image.
        detector_pitch: Distance between adjacent rays at the rotation axis.
        source_distance: Distance from the source of a fan beam to the axis; infinite for a parallel beam. The
            detector is flat, and at angle 0 the source is above the first image row.
        support_radius: The image is zero beyond this distance from the axis.
        blur_exponent: The projector's frequency response is `sinc` to this power along each image axis. It is 2 for
            bilinear interpolation, 1 for thin rays through square pixels, and 0 for a real object whose pixels and
            detector columns average over the same width. The default is a compromise between these data.
    """

    angles: tuple[float, ...]
    detector_count: int
    center: float
    size: int
    axis_position: float
    detector_pitch: float = 1.0
    source_distance: float = math.inf
    support_radius: float = math.inf
    blur_exponent: float = 0.5

    @property
    def is_parallel(self) -> bool:
        """Whether the rays of a view are parallel."""
        return math.isinf(self.source_distance)

    @property
    def view_angles(self) -> Tensor:
        """`angles` as a float64 tensor, shifted by whole turns so that they span the shortest interval."""
        angles = torch.tensor(self.angles, dtype=torch.float64).remainder(2 * math.pi)
        ascending = angles.sort().values
        first_angle = ascending[ascending.diff(prepend=ascending[-1:] - 2 * math.pi).argmax()]
        return angles + 2 * math.pi * (angles < first_angle).double()

    @property
    def _detector_positions(self) -> Tensor:
        """Position of each column on a virtual detector through the axis, shape (detector,)."""
        return (torch.arange(self.detector_count, dtype=torch.float64) - self.center) * self.detector_pitch

    @property
    def fan_angles(self) -> Tensor:
        """Direction `theta` of each column's ray minus the angle of its view, shape (detector,)."""
        return (self._detector_positions / self.source_distance).atan()

    @property
    def ray_offsets(self) -> Tensor:
        """Offset `s` of each column's ray, shape (detector,)."""
        return self._detector_positions * self.fan_angles.cos()

    @property
    def field_radius(self) -> float:
        """Distance from the axis to the farthest ray."""
        return float(self.ray_offsets.abs().max())

    @property
    def is_truncated(self) -> bool:
        """Whether a bounded support extends well beyond the field of view."""
        return self.field_radius + 2 < self.support_radius < math.inf

    @property
    def image_half_width(self) -> float:
        """Distance from the axis to the farthest side of the image."""
        return max(self.axis_position, self.size - 1 - self.axis_position) + 0.5

    def compute_shadow_radius(self, directions: Tensor) -> Tensor:
        """Compute the largest `|s|` at which a ray meets the support, for each `theta` in `directions`."""
        return (self.image_half_width * (directions.cos().abs() + directions.sin().abs())).clamp_max(
            self.support_radius
        )

    def compute_axis_distance(self) -> Tensor:
        """Compute the distance of each pixel from the axis, shape (size, size)."""
        coordinates = torch.arange(float(self.size)) - self.axis_position
        return coordinates.hypot(coordinates[:, None])

    def compute_direction_gaps(self) -> Tensor:
        """Compute the angle from each view to the next one modulo pi, in ascending order of direction."""
        directions = self.view_angles.remainder(math.pi).sort().values
        return directions.diff(append=directions[:1] + math.pi)

    def add_margin(self, margin: int) -> Self:
        """Return the same scan of an image with `margin` more pixels on each side."""
        return replace(self, size=self.size + 2 * margin, axis_position=self.axis_position + margin)
