"""Divide an array with named axes into the frames of its slices."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..operators import require_size
from ._kspace_slice import KSpaceSlice, split_into_slices
from ._stack import LazyArray

# The axes of one image: averages, coils, the readout of a 3-D scan, rows and columns.
_IMAGE_AXES = "acdhw"
# The axes that index volumes, slowest first. Only t is time; the others are such as echoes and sets of maps.
_VOLUME_AXES = "butvm"


@dataclass(frozen=True)
class KSpaceArray:
    """A complex array whose axes have the letters of `read_kspace`, or "-" for an axis of length 1.

    Attributes:
        values: The array.
        axes: One letter for each of its axes.

    Raises:
        ValueError: `axes` does not match the shape, or a slice exceeds the pixel limit.
    """

    values: LazyArray
    axes: str

    def __post_init__(self) -> None:
        shape = self.values.shape
        letters = self.axes.replace("-", "")
        has_valid_letters = set("hw") <= set(letters) <= set(f"s{_IMAGE_AXES}{_VOLUME_AXES}")
        if len(self.axes) != len(shape) or len(set(letters)) != len(letters) or not has_valid_letters:
            raise ValueError(
                f"axes is {self.axes!r}, which does not match shape {shape}: use h, w, c (coil), s (slice), t (time), "
                "v (other volumes, such as echoes), a (average) and d (a third axis of k-space)."
            )
        require_size(self.get_length("h"), self.get_length("w"))

    def get_length(self, axis: str) -> int:
        """Return the length of `axis`, or 1 if there is no such axis."""
        return self.values.shape[self.axes.index(axis)] if axis in self.axes else 1

    def read_block(self, coordinates: Mapping[str, int], axes: str) -> NDArray[Any]:
        """Read the values along `axes`, in that order, at `coordinates` on the others. Length 1 broadcasts."""
        selection = tuple(
            slice(None) if axis in axes else coordinates.get(axis, 0) * (length > 1)
            for axis, length in zip(self.axes, self.values.shape, strict=True)
        )
        stored_axes = [axis for axis in self.axes if axis in axes]
        block = np.asarray(self.values[selection]).transpose([stored_axes.index(a) for a in axes if a in stored_axes])
        return block.reshape([self.get_length(axis) for axis in axes])

    def iterate_coordinates(self, axes: str) -> Iterator[dict[str, int]]:
        """Yield all coordinates along `axes`, with the last axis varying fastest."""
        for indices in np.ndindex(*map(self.get_length, axes)):
            yield dict(zip(axes, indices, strict=True))

    def _read_slices(self, coordinates: Mapping[str, int]) -> Iterator[NDArray[Any]]:
        """Yield the (coils, H, W) slices of one image. Each sample is the mean of the averages that acquired it."""
        averages = self.read_block(coordinates, _IMAGE_AXES)
        kspace = averages[0]
        if len(averages) > 1:
            counts = averages.any(1, keepdims=True).sum(0, dtype=np.float32)
            kspace = averages.sum(0) / counts.clip(1)
        return split_into_slices(kspace)

    def iterate_slices(self, trajectories: "KSpaceArray | None" = None) -> Iterator[KSpaceSlice]:
        """Yield the frames of each slice.

        Args:
            trajectories: Non-Cartesian sample positions, with their row and column components along the axis c.

        Raises:
            ValueError: The array is not complex, or `trajectories` has another number of frames or slices.
        """
        if self.values.dtype.kind != "c":
            raise ValueError(
                f"the array has type {self.values.dtype} and shape {self.values.shape}, but k-space must be complex."
            )
        if trajectories and any(trajectories.get_length(a) not in (1, self.get_length(a)) for a in f"s{_VOLUME_AXES}"):
            raise ValueError(
                f"the trajectory has shape {trajectories.values.shape}, but the k-space has {self.values.shape}: give "
                "one trajectory, or one for each frame."
            )
        volume_shape = [self.get_length(axis) for axis in _VOLUME_AXES]
        plane_count = self.get_length("d") if min(map(self.get_length, "hw")) > 1 else 1
        for series in self.iterate_coordinates(f"{_VOLUME_AXES.replace('t', '')}s"):
            frames = [series | frame for frame in self.iterate_coordinates("t")]
            # Only a 3-D scan has to read all its frames before the first slice is complete.
            planes: Any = [itertools.chain.from_iterable(map(self._read_slices, frames))]
            if plane_count > 1:
                planes = zip(*map(self._read_slices, frames), strict=True)
            for plane_index, kspaces in enumerate(planes):
                for frame, kspace in zip(frames, kspaces, strict=True):
                    yield KSpaceSlice(
                        kspace,
                        trajectory=trajectories.read_block(frame, "hwc").real[..., :2] if trajectories else None,
                        slice_index=frame["s"] * plane_count + plane_index,
                        slice_count=self.get_length("s") * plane_count,
                        volume_index=int(np.ravel_multi_index([frame[axis] for axis in _VOLUME_AXES], volume_shape)),
                        frame_index=frame["t"],
                    )

    def read_maps(self) -> list[NDArray[Any]]:
        """Read coil sensitivities, which are in the image domain.

        Returns:
            An array of shape (sets, coils, H, W) for each slice of each volume.
        """
        maps: list[NDArray[Any]] = []
        for coordinates in self.iterate_coordinates(f"{_VOLUME_AXES.replace('m', '')}s"):
            block = self.read_block(coordinates, "mcdhw")
            spatial_shape = block.shape[2:]
            slice_axis = 2 + (spatial_shape.index(1) if 1 in spatial_shape else 0)
            maps.extend(np.moveaxis(block, slice_axis, 0))
        return maps
