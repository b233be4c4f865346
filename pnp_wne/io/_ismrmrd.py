"""Sort the readouts of an ISMRMRD file into images, and assemble the k-space of each."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..operators import MIN_CALIBRATION_SIZE, require_size
from ._ismrmrd_header import Encoding, read_encodings
from ._kspace_slice import KSpaceSlice, SlicePose, split_into_slices

# The specification numbers its flags from 1. Flags 1 to 18, 25, and those from 57 only mark positions in the scan.
_NOISE_FLAG = 19
_REFERENCE_FLAG = 20
_REFERENCE_AND_IMAGING_FLAG = 21
_REVERSED_FLAG = 22
# Navigators, phase correction, two kinds of feedback, dummy scans, surface coil correction and phase stabilization.
_NON_IMAGING_FLAGS = (23, 24, 26, 27, 28, 29, 30, 31)
_COMPRESSION_FLAGS = (53, 54, 55, 56)
# A larger coordinate is in cycles per field of view.
_MAX_NORMALIZED_COORDINATE = 4
# Relative to the extent of the trajectory. A smaller third coordinate is a rounding error.
_MIN_RELATIVE_KZ = 1e-3
_DIRECTION_TOLERANCE = 1e-3


class _FrameKey(NamedTuple):
    """The counters that identify one image, in sort order. Averages and segments belong to the same image."""

    encoding_space: int
    user_counters: tuple[int, ...]
    repetition: int
    set: int
    phase: int
    contrast: int
    slice: int


class _FrameReadouts(NamedTuple):
    """The indices of an image's readouts, and of those of its separate reference scan."""

    imaging: NDArray[np.intp]
    reference: NDArray[np.intp]


def _has_any_flag(headers: NDArray[Any], *flags: int) -> NDArray[np.bool_]:
    """Return whether each acquisition header has any of `flags` set."""
    bit_mask = np.uint64(sum(1 << (flag - 1) for flag in flags))
    return np.asarray(headers["flags"] & bit_mask != 0)


def _get_sample_indices(readout: np.void) -> NDArray[np.intp]:
    """Return the indices of the samples of `readout` that its header does not discard."""
    header = readout["head"]
    return np.arange(header["discard_pre"], int(header["number_of_samples"]) - int(header["discard_post"]))


def _get_samples(readout: np.void) -> NDArray[np.complex64]:
    """Return the retained samples of `readout`, shape (coils, samples)."""
    samples = readout["data"].view(np.complex64).reshape(readout["head"]["active_channels"], -1)
    return np.asarray(samples[:, _get_sample_indices(readout)])


def _concatenate_samples(readouts: NDArray[Any]) -> NDArray[np.complex64]:
    """Join the retained samples of all `readouts`, shape (coils, samples)."""
    return np.concatenate([_get_samples(readout) for readout in readouts], axis=1)


def _locate_samples(readout: np.void, matrix_length: int, is_reversed: bool) -> NDArray[np.intp]:
    """Return the grid index of each retained sample along the readout axis."""
    sample_count = int(readout["head"]["number_of_samples"])
    is_full_echo = sample_count == matrix_length
    # An asymmetric echo is shorter than the matrix, and is aligned by its center sample.
    center = sample_count // 2 if is_full_echo else int(readout["head"]["center_sample"])
    offsets = _get_sample_indices(readout) - center
    if is_reversed:
        offsets = -offsets
        if is_full_echo and sample_count % 2 == 0:
            # The center of an even-length grid is half a sample from its midpoint.
            offsets -= 1
    return matrix_length // 2 + offsets


def _assemble_cartesian_kspace(
    readouts: NDArray[Any], encoding: Encoding, is_reference: bool = False
) -> NDArray[np.complex64]:
    """Return k-space of shape (coils, readout, phase 1, phase 2), with repeated lines averaged.

    With `is_reference`, the phase axes are cropped to the acquired lines, which need not be centered.
    """
    headers = readouts["head"]
    is_reversed = _has_any_flag(headers, _REVERSED_FLAG)
    if is_reversed.any() and not is_reversed.all():
        raise ValueError("an image has readouts in both directions, as in EPI, which needs a ghost correction first.")
    lines = np.stack([headers["idx"][f"kspace_encode_step_{step}"] for step in (1, 2)], axis=1).astype(int)
    shape = list(encoding.encoded_matrix)
    if is_reference:
        lines -= lines.min(0)
        shape[1:] = (lines.max(0) + 1).tolist()
    else:
        for phase_axis, center_line in enumerate(encoding.center_lines):
            if center_line is not None:
                lines[:, phase_axis] += shape[1 + phase_axis] // 2 - center_line
    kspace = np.zeros((headers["active_channels"][0], *shape), np.complex64)
    average_counts = np.zeros(shape, np.float32)
    for readout, line in zip(readouts, lines, strict=True):
        positions = _locate_samples(readout, shape[0], is_reversed[0])
        if min(positions.min(), *line) < 0 or positions.max() >= shape[0] or (line >= shape[1:]).any():
            raise ValueError(f"a readout lies outside the encoded matrix {encoding.encoded_matrix} of the header.")
        kspace[:, positions, line[0], line[1]] += _get_samples(readout)
        average_counts[positions, line[0], line[1]] += 1
    kspace /= average_counts.clip(1)
    return kspace


def _infer_trajectory_period(max_coordinate: float) -> float:
    """Return the width of k-space for a normalized trajectory, whose coordinates reach 0.5, 1 or pi."""
    if max_coordinate < 0.75:
        return 1
    if max_coordinate < 1.5:
        return 2
    return 2 * np.pi


def _read_planar_trajectory(readouts: NDArray[Any], encoding: Encoding) -> NDArray[np.float32]:
    """Return the (samples, 2) positions of `readouts`, or raise `ValueError` unless they lie in one plane."""
    dimension_count = int(readouts["head"]["trajectory_dimensions"].min())
    if dimension_count < 2:
        raise ValueError(f"the scan is {encoding.trajectory}, but its readouts do not store a 2-D trajectory.")
    positions: NDArray[np.float32] = np.concatenate(
        [readout["traj"].reshape(-1, dimension_count)[_get_sample_indices(readout)] for readout in readouts]
    )
    # A third column is kz, or else density weights, which are never negative.
    has_kz = dimension_count > 2 and positions[:, 2].min() < -_MIN_RELATIVE_KZ * np.abs(positions[:, :2]).max()
    if has_kz or encoding.is_volume or encoding.recon_matrix[2] > 1:
        raise ValueError(f"the {encoding.trajectory} scan has a 3-D trajectory, but only 2-D ones are supported.")
    return positions[:, :2]


def _assemble_non_cartesian_slice(readouts: NDArray[Any], encoding: Encoding) -> KSpaceSlice:
    """Join the samples and positions of `readouts`. The specification leaves the unit open, so it is inferred."""
    positions = _read_planar_trajectory(readouts, encoding)
    # Only the readout gives the resolution, because the second encoded length often counts the spokes.
    readout_length = encoding.encoded_matrix[0]
    zoom = encoding.resampled_matrix[0] / readout_length
    resampled_shape = np.array(encoding.recon_matrix[:2])
    max_coordinate = np.abs(positions).max()
    if max_coordinate <= _MAX_NORMALIZED_COORDINATE:
        positions = positions * np.rint(resampled_shape / zoom) / _infer_trajectory_period(float(max_coordinate))
    elif 4 * max_coordinate**2 > readout_length * resampled_shape[0] / zoom > resampled_shape.max() ** 2 / zoom**2:
        # The extent is nearer to that for cycles per encoded field of view, which includes readout oversampling.
        resampled_shape = np.full(2, encoding.resampled_matrix[0])
    return KSpaceSlice(
        _concatenate_samples(readouts),
        trajectory=positions,
        grid_shape=tuple(round(length / zoom) for length in resampled_shape.tolist()),
        resampled_shape=None if zoom == 1 else tuple(resampled_shape.tolist()),
        display_shape=encoding.recon_matrix[:2],
        field_of_view=tuple((resampled_shape * encoding.voxel_size[:2]).tolist()),
        thickness=encoding.voxel_size[2],
    )


def _has_calibration_region(headers: NDArray[Any]) -> bool:
    """Return whether the acquisitions include `MIN_CALIBRATION_SIZE` consecutive phase-encoding lines."""
    lines = np.unique(headers["idx"]["kspace_encode_step_1"]).astype(int)
    if len(lines) < MIN_CALIBRATION_SIZE:
        return False
    span = MIN_CALIBRATION_SIZE - 1
    return bool((lines[span:] - lines[:-span] == span).any())


def _group_by_frame(headers: NDArray[Any]) -> dict[_FrameKey, list[int]]:
    """Return the indices of the imaging and reference readouts of each image."""
    indices = np.flatnonzero(~_has_any_flag(headers, _NOISE_FLAG, *_NON_IMAGING_FLAGS))
    counters = headers["idx"][indices]
    # The columns are in the order of the fields of `_FrameKey`.
    columns = [
        headers["encoding_space_ref"][indices].tolist(),
        list(map(tuple, counters["user"].tolist())),
        *(counters[name].tolist() for name in ("repetition", "set", "phase", "contrast", "slice")),
    ]
    frames = defaultdict(list)
    for index, *key in zip(indices.tolist(), *columns, strict=True):
        frames[_FrameKey._make(key)].append(index)
    return frames


class _Scan:
    """The readouts of an ISMRMRD group, sorted by purpose. Their samples are read on demand.

    Attributes:
        encodings: The encoding spaces of the header.
        noise: The samples of the noise scan, shape (coils, samples), if there is one.
        frames: The readouts of each image, in output order.
    """

    def __init__(self, group: h5py.Group) -> None:
        self.encodings = read_encodings(group["xml"])
        for encoding in self.encodings:
            require_size(*sorted(encoding.encoded_matrix)[1:])
            if encoding.is_multiband:
                raise ValueError("multiband (simultaneous multi-slice) scans are not supported.")
        if "data" not in group:
            raise ValueError(f"the file contains no readouts of its {self.encodings[0].trajectory} scan.")
        self._data = group["data"]
        self._headers = self._data.fields("head")[()]
        if _has_any_flag(self._headers, *_COMPRESSION_FLAGS).any():
            raise ValueError("the readouts are compressed: decompress the file first.")
        noise_indices = np.flatnonzero(_has_any_flag(self._headers, _NOISE_FLAG))
        self.noise = _concatenate_samples(self.read_readouts(noise_indices)) if len(noise_indices) else None
        self.frames = {
            key: self._split_readouts(np.array(indices), self.encodings[key.encoding_space])
            for key, indices in sorted(_group_by_frame(self._headers).items())
        }

    def read_readouts(self, indices: NDArray[np.intp]) -> NDArray[Any]:
        """Read the acquisition records with the given `indices`, in file order."""
        return np.asarray(self._data[np.sort(indices)])

    def get_first_header(self, key: _FrameKey) -> np.void:
        """Return the acquisition header of the first imaging readout of an image."""
        header: np.void = self._headers[self.frames[key].imaging[0]]
        return header

    def _split_readouts(self, indices: NDArray[np.intp], encoding: Encoding) -> _FrameReadouts:
        """Separate the readouts of a reference scan, which may have another contrast, from those of its image."""
        headers = self._headers[indices]
        is_reference = _has_any_flag(headers, _REFERENCE_FLAG) & ~_has_any_flag(headers, _REFERENCE_AND_IMAGING_FLAG)
        mode = encoding.calibration_mode
        # Reference lines that only fill the gaps between imaging lines belong to the same acquisition.
        if mode in ("separate", "external") or (mode != "embedded" and _has_calibration_region(headers[is_reference])):
            return _FrameReadouts(imaging=indices[~is_reference], reference=indices[is_reference])
        return _FrameReadouts(imaging=indices, reference=indices[:0])

    def _iterate_calibration_candidates(self, key: _FrameKey) -> Iterator[tuple[_FrameKey, NDArray[np.intp]]]:
        """Yield sets of readouts of the same slice that could calibrate an image, best first, each with its frame."""
        yield key, self.frames[key].reference
        same_slice = [other for other in self.frames if other.slice == key.slice]
        for other in same_slice:
            yield other, self.frames[other].reference
        same_encoding = [other for other in same_slice if other.encoding_space == key.encoding_space]
        for other in same_encoding:
            yield other, self.frames[other].imaging
        # Interleaved frames may sample the center only together.
        yield (
            key,
            np.concatenate([self.frames[other].imaging for other in same_encoding if other.contrast == key.contrast]),
        )

    def read_calibration(self, key: _FrameKey) -> NDArray[np.complex64] | None:
        """Return the k-space from which to estimate an image's coil maps, or None to use the image's own."""
        frame = self.frames[key]
        if len(frame.reference) == 0 and _has_calibration_region(self._headers[frame.imaging]):
            return None
        for source_key, indices in self._iterate_calibration_candidates(key):
            if _has_calibration_region(self._headers[indices]):
                encoding = self.encodings[source_key.encoding_space]
                return _assemble_cartesian_kspace(self.read_readouts(indices), encoding, is_reference=True)
        return None


def _read_pose(header: np.void) -> SlicePose | None:
    """Return the pose of a 2-D slice from an acquisition `header`, or None if its directions are not set."""
    directions = np.array([header[name] for name in ("read_dir", "phase_dir", "slice_dir")], np.float64)
    if not np.allclose(directions @ directions.T, np.eye(3), atol=10 * _DIRECTION_TOLERANCE):
        return None
    return SlicePose(center=header["position"].astype(np.float64), directions=directions)


def _sort_slices(poses: dict[int, SlicePose | None]) -> dict[int, SlicePose | None]:
    """Order the `poses` of the slice counters along their normal, if they are parallel.

    Some converters leave all positions at zero. The counters then give the order, and the poses become None.
    """
    known = {counter: pose for counter, pose in sorted(poses.items()) if pose is not None}
    distinct_poses = {(pose.center.tobytes(), pose.directions.tobytes()) for pose in known.values()}
    if len(known) < len(poses) or len(distinct_poses) == 1 < len(poses):
        return dict.fromkeys(sorted(poses))
    normals = np.array([pose.directions[2] for pose in known.values()])
    if np.ptp(normals, axis=0).max() > _DIRECTION_TOLERANCE:
        return dict(known)
    return dict(sorted(known.items(), key=lambda item: float(item[1].center @ normals[0])))


def _iterate_volume_slices(
    kspace: NDArray[np.complex64], reference: NDArray[np.complex64] | None, encoding: Encoding, pose: SlicePose | None
) -> Iterator[KSpaceSlice]:
    """Yield the slices of a 3-D scan along its readout, at the displayed spacing and without the oversampling."""
    encoded_count = encoding.resampled_matrix[0]
    slice_count = min(encoded_count, encoding.recon_matrix[0])
    spacing = encoding.field_of_view[0] / encoded_count
    first_index = encoded_count // 2 - slice_count // 2
    calibrations = itertools.repeat(None) if reference is None else split_into_slices(reference, encoded_count)
    pairs = zip(split_into_slices(kspace, encoded_count), calibrations, strict=False)
    for index, (samples, calibration) in enumerate(itertools.islice(pairs, first_index, first_index + slice_count)):
        slice_pose = None
        if pose is not None:
            center = pose.center + (index - slice_count // 2) * spacing * pose.directions[0]
            slice_pose = SlicePose(center=center, directions=pose.directions[[1, 2, 0]])
        yield KSpaceSlice(
            samples,
            display_shape=encoding.recon_matrix[1:],
            resampled_shape=encoding.resampled_matrix[1:],
            field_of_view=encoding.field_of_view[1:],
            thickness=spacing,
            pose=slice_pose,
            calibration=calibration,
            slice_index=index,
            slice_count=slice_count,
        )


def _iterate_frame_slices(scan: _Scan, key: _FrameKey, pose: SlicePose | None) -> Iterator[KSpaceSlice]:
    """Yield the one slice of a 2-D image, or the slices of a 3-D one."""
    encoding = scan.encodings[key.encoding_space]
    readouts = scan.read_readouts(scan.frames[key].imaging)
    if encoding.trajectory not in ("cartesian", "epi"):
        yield replace(_assemble_non_cartesian_slice(readouts, encoding), pose=pose)
        return
    kspace = _assemble_cartesian_kspace(readouts, encoding)
    reference = scan.read_calibration(key)
    if encoding.is_volume:
        yield from _iterate_volume_slices(kspace, reference, encoding, pose)
    else:
        calibration = None if reference is None else next(split_into_slices(reference))
        yield encoding.set_slice_geometry(KSpaceSlice(kspace[..., 0], calibration=calibration, pose=pose))


def _iterate_series_slices(scan: _Scan, keys: list[_FrameKey], pose: SlicePose | None) -> Iterator[KSpaceSlice]:
    """Yield the frames `keys` of each slice in turn. A 2-D scan reads one frame at a time."""
    frames = [_iterate_frame_slices(scan, key, pose) for key in keys]
    is_volume = scan.encodings[keys[0].encoding_space].is_volume
    for series in zip(*frames, strict=True) if is_volume else [itertools.chain(*frames)]:
        for frame_index, kspace_slice in enumerate(series):
            has_noise_scan = scan.noise is not None and len(scan.noise) == len(kspace_slice.kspace)
            yield replace(kspace_slice, frame_index=frame_index, noise=scan.noise if has_noise_scan else None)


def read_ismrmrd_slices(group: h5py.Group) -> Iterator[KSpaceSlice]:
    """Read the scan in an HDF5 `group`.

    Yields:
        The slices in spatial order, each as the time series of its repetitions and cardiac phases. Volumes are
        numbered by encoding space, user counters, repetition, set, phase and contrast.

    Raises:
        ValueError: The scan is multiband, EPI, compressed or empty, or is inconsistent with its header.
    """
    scan = _Scan(group)
    volume_indices: dict[_FrameKey, int] = {}
    # For each set of the other counters, the frames of each slice counter.
    stacks: dict[_FrameKey, dict[int, list[_FrameKey]]] = defaultdict(lambda: defaultdict(list))
    for key, frame in scan.frames.items():
        if len(frame.imaging):
            volume_indices.setdefault(key._replace(slice=0), len(volume_indices))
            stacks[key._replace(repetition=0, phase=0, slice=0)][key.slice].append(key)
    if not stacks:
        raise ValueError("the file contains no imaging readouts.")
    for series in stacks.values():
        poses = _sort_slices({counter: _read_pose(scan.get_first_header(keys[0])) for counter, keys in series.items()})
        for position, (counter, pose) in enumerate(poses.items()):
            keys = series[counter]
            for kspace_slice in _iterate_series_slices(scan, keys, pose):
                yield replace(
                    kspace_slice,
                    slice_index=position * kspace_slice.slice_count + kspace_slice.slice_index,
                    slice_count=len(poses) * kspace_slice.slice_count,
                    volume_index=volume_indices[keys[kspace_slice.frame_index]._replace(slice=0)],
                )
