"""The k-space of one MRI slice, with its calibration data and geometry."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import signal


class SlicePose(NamedTuple):
    """The position and orientation of a slice in LPS patient coordinates.

    Attributes:
        center: The position of the pixel (H // 2, W // 2) in millimeters, shape (3,).
        directions: The unit vectors along which the row, column and slice indices increase, as the rows of (3, 3).
    """

    center: NDArray[np.float64]
    directions: NDArray[np.float64]


@dataclass(frozen=True)
class KSpaceSlice:
    """The arguments of `operators.mri` for one frame of one slice, and the geometry of its image.

    Attributes:
        kspace: Centered complex samples, shape (coils, H, W), or (coils, ...) along `trajectory`.
        display_shape: The (H, W) of the displayed image, without oversampling.
        resampled_shape: The (H, W) at which the whole `field_of_view` has the displayed pixel size.
        field_of_view: The height and width of the reconstructed image before it is cropped, in millimeters.
        thickness: The slice thickness in millimeters.
        pose: The position of the slice in the patient.
        calibration: The k-space of a reference scan, shape (coils, H', W').
        noise: Samples of the receiver noise, shape (coils, ...).
        trajectory: Non-Cartesian sample positions in cycles per field of view, shape (..., 2).
        grid_shape: The (H, W) of the image that is reconstructed from `trajectory`.
        slice_index: The index of the slice in its volume, in spatial order.
        slice_count: The number of slices in that volume.
        volume_index: The index of the slice's repetition, cardiac phase or contrast, where a file has several.
        frame_index: Its index in its time series. A reader yields the frames of a series consecutively, from 0.
    """

    kspace: NDArray[Any]
    display_shape: tuple[int, ...] | None = None
    resampled_shape: tuple[int, ...] | None = None
    field_of_view: tuple[float, ...] | None = None
    thickness: float | None = None
    pose: SlicePose | None = None
    calibration: NDArray[Any] | None = None
    noise: NDArray[Any] | None = None
    trajectory: NDArray[Any] | None = None
    grid_shape: tuple[int, ...] | None = None
    slice_index: int = 0
    slice_count: int = 1
    volume_index: int = 0
    frame_index: int = 0

    @property
    def pixel_size(self) -> tuple[float, ...] | None:
        """The row and column spacing of the displayed image in millimeters, if the file specifies it."""
        if self.field_of_view is None or min(self.field_of_view) <= 0:
            return None
        shape = self.resampled_shape or self.grid_shape or self.kspace.shape[1:]
        return tuple(extent / length for extent, length in zip(self.field_of_view, shape, strict=True))

    def to_display_grid(self, image: NDArray[Any]) -> NDArray[Any]:
        """Fourier-resample an (H, W) `image` to `resampled_shape`, and crop its center to `display_shape`."""
        for axis, length in enumerate(self.resampled_shape or ()):
            if length != image.shape[axis]:
                image = np.fft.fftshift(signal.resample(np.fft.ifftshift(image, axis), length, axis=axis), axis)
        height, width = np.minimum(self.display_shape or image.shape, image.shape)
        top = image.shape[0] // 2 - height // 2
        left = image.shape[1] // 2 - width // 2
        return image[top : top + height, left : left + width]


def split_into_slices(kspace: NDArray[Any], slice_count: int | None = None) -> Iterator[NDArray[Any]]:
    """Split Cartesian k-space into independent 2-D problems.

    Args:
        kspace: Centered samples, shape (coils, readout, phase 1, phase 2).
        slice_count: The number of slices into which the field of view of a 3-D scan is divided. By default it is the
            length of the readout.

    Yields:
        Arrays of shape (coils, H, W). A 2-D scan gives one. A 3-D scan gives one for each position along the readout,
        which is fully sampled and can therefore be inverse Fourier transformed.
    """
    if 1 in kspace.shape[1:]:
        yield np.array(kspace.squeeze(1 + kspace.shape[1:].index(1)))
        return
    length = kspace.shape[1]
    slice_count = slice_count or length
    kept_count = min(length, slice_count)
    frequencies = np.arange(kept_count) - kept_count // 2
    spectrum = np.zeros((len(kspace), slice_count, *kspace.shape[2:]), kspace.dtype)
    spectrum[:, frequencies] = kspace[:, length // 2 + frequencies] / math.sqrt(length)
    yield from np.fft.fftshift(np.fft.ifft(spectrum, axis=1, norm="forward"), 1).swapaxes(0, 1)
