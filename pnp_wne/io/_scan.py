"""A CT scan as a file stores it, before any interpretation."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Frames(Protocol):
    """Detector images that are read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(frames, rows, columns)."""

    def read_rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Read the ascending `rows` of every frame, in one pass over the file; shape (frames, len(rows), columns)."""


@dataclass(frozen=True)
class ArrayFrames:
    """Frames of an HDF5 dataset or a NumPy array, of shape (frames, rows, columns) or (frames, columns).

    Attributes:
        values: The array.
        indices: The ascending frames to use, or None for all.
    """

    values: Any
    indices: NDArray[np.intp] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(frames, rows, columns)."""
        frame_count = len(self.values if self.indices is None else self.indices)
        return (frame_count, self.values.shape[1] if self.values.ndim == 3 else 1, self.values.shape[-1])

    def read_rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """See `Frames.read_rows`."""
        frames = slice(None) if self.indices is None else slice(self.indices[0], self.indices[-1] + 1)
        if self.values.ndim == 2:
            values = np.asarray(self.values[frames])[:, None]
        else:
            is_contiguous = rows[-1] - rows[0] + 1 == len(rows)
            values = np.asarray(self.values[frames, slice(rows[0], rows[-1] + 1) if is_contiguous else rows])
        return values if self.indices is None else values[self.indices - self.indices[0]]


@dataclass(frozen=True, kw_only=True)
class Scan:
    """The frames and the geometry of a scan. A field is None if the file does not specify it.

    Attributes:
        projections: The views of the sample.
        flats: The frames with no sample.
        darks: The frames with no beam.
        angles: One value for each view.
        angle_unit: The name of their unit, as the file spells it.
        pixel_size: The width of a detector pixel in millimeters.
        pixel_height: Its height in millimeters.
        source_distance: From the source to the rotation axis, in millimeters.
        detector_distance: From the rotation axis to the plane to which `pixel_size` refers, in millimeters.
    """

    projections: Frames
    flats: Frames | None = None
    darks: Frames | None = None
    angles: NDArray[np.float64] | None = None
    angle_unit: str | None = None
    pixel_size: float | None = None
    pixel_height: float | None = None
    source_distance: float | None = None
    detector_distance: float | None = None
