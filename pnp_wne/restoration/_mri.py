"""Reconstruct a file of raw k-space, one slice with all its frames at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from deepinv.physics import LinearPhysics
from numpy.typing import NDArray

from .. import io, operators
from ..execution import compute_frame_windows
from ..io import KSpaceSlice, Page, Stack
from ._array_solver import ArrayOutput, ArraySolver
from ._file_output import FileOutput, describe_noise_level, format_count
from ._mri_geometry import attach_geometry, compute_slice_step
from ._options import MriOptions
from ._paths import FilePaths
from ._progress import track_progress
from ._results import PageMetrics

_FLOAT32 = np.dtype(np.float32)
_PNG_DTYPE = np.dtype(np.uint16)


@dataclass(frozen=True, kw_only=True)
class _SliceResult:
    """The reconstruction of one slice on its display grid.

    Attributes:
        result: The image and its metrics.
        acquisition_notes: Phrases that describe the coils, the sampling and the calibration.
        adjoint_image: The magnitude of the adjoint applied to the k-space, if a report is requested.
    """

    result: ArrayOutput
    acquisition_notes: list[str]
    adjoint_image: NDArray[Any] | None


@dataclass(frozen=True)
class _SliceArrays:
    """The coil maps or calibration scans of an optional file: one in all, one per slice, or one per image."""

    path: Path | None
    arrays: Sequence[NDArray[Any]]

    def get_array(self, kspace_slice: KSpaceSlice) -> NDArray[Any] | None:
        """Return the array that belongs to a slice, or None if there is no file."""
        count = len(self.arrays)
        if count <= 1:
            return self.arrays[0] if count else None
        index = kspace_slice.slice_index
        if count > kspace_slice.slice_count:
            index += kspace_slice.volume_index * kspace_slice.slice_count
        if count % kspace_slice.slice_count or index >= count:
            raise ValueError(
                f"{self.path} has {count} slices, but the k-space has {kspace_slice.slice_count} a volume."
            )
        return self.arrays[index]


def _get_page_order(kspace_slice: KSpaceSlice) -> tuple[int, int]:
    """Return the sort key of a slice in the output."""
    return kspace_slice.volume_index, kspace_slice.slice_index


def _read_slices(input_path: Path, options: MriOptions) -> Iterator[KSpaceSlice]:
    """Yield the slices of the input. The noise scan, calibration and size in `options` override the input's."""
    if options.trajectory is None:
        slices = io.read_kspace(input_path, options.dataset, options.axes)
    else:
        slices = io.read_non_cartesian_kspace(input_path, options.trajectory, options.dataset, options.axes)
    noise = None
    if options.noise_scan is not None:
        noise = io.read_coil_samples(options.noise_scan, None, default_dataset="noise")
    references = sorted(io.read_kspace(options.calibration), key=_get_page_order) if options.calibration else []
    calibrations = _SliceArrays(options.calibration, [reference.kspace for reference in references])
    for kspace_slice in slices:
        calibration = calibrations.get_array(kspace_slice)
        is_resized = options.size is not None and kspace_slice.trajectory is not None
        yield replace(
            kspace_slice,
            noise=kspace_slice.noise if noise is None else noise,
            calibration=kspace_slice.calibration if calibration is None else calibration,
            grid_shape=options.size or kspace_slice.grid_shape,
            resampled_shape=None if is_resized else kspace_slice.resampled_shape,
        )


def _group_frames(slices: Iterable[KSpaceSlice]) -> Iterator[list[KSpaceSlice]]:
    """Yield the frames of each time series."""
    frames: list[KSpaceSlice] = []
    for kspace_slice in slices:
        if frames and kspace_slice.frame_index == 0:
            yield frames
            frames = []
        frames.append(kspace_slice)
    yield frames


def _stack_frames(frames: Sequence[KSpaceSlice]) -> tuple[NDArray[Any], NDArray[Any] | None, str | None]:
    """Return the `kspace`, `trajectory` and `axes` arguments of `operators.mri` for the frames of one slice."""
    if len(frames) == 1:
        return frames[0].kspace, frames[0].trajectory, None
    trajectories = [frame.trajectory for frame in frames if frame.trajectory is not None]
    if not trajectories:
        return np.stack([frame.kspace for frame in frames]), None, "TCYX"
    # A shorter frame repeats some of its samples, whose density weights are then divided among the copies.
    indices = np.arange(max(frame.kspace[0].size for frame in frames))
    for frame, trajectory in zip(frames, trajectories, strict=True):
        if frame.kspace.shape[1:] != trajectory.shape[:-1]:
            raise ValueError(
                f"the trajectory has shape {trajectory.shape}, but each coil has {frame.kspace.shape[1:]}."
            )
    kspace = np.stack([frame.kspace.reshape(len(frame.kspace), -1).take(indices, 1, mode="wrap") for frame in frames])
    return (
        kspace,
        np.stack([positions.reshape(-1, 2).take(indices, 0, mode="wrap") for positions in trajectories]),
        "TCX",
    )


def _describe_acquisition(kspace_slice: KSpaceSlice, operator: LinearPhysics) -> list[str]:
    """Return notes on the coils, the sampling and the calibration of one slice."""
    kspace = kspace_slice.kspace
    trajectory = kspace_slice.trajectory
    notes = [format_count(len(kspace), "coil")]
    if trajectory is None:
        notes.append(f"{operator.mask.mean():.0%} sampled")
    else:
        notes.append(f"{trajectory[..., 0].size} non-Cartesian samples")
    if kspace_slice.calibration is not None:
        notes.append("a reference scan")
    if kspace_slice.noise is not None:
        notes.append("a noise scan")
    # Several sets of maps have the shape (B, sets, coils, H, W).
    coil_maps = getattr(operator, "coil_maps", None)
    if coil_maps is not None and coil_maps.ndim == 5 and coil_maps.shape[1] > 1:
        notes.append("two sets of maps")
    return notes


def _reconstruct_frames(
    frames: Sequence[KSpaceSlice],
    mask: NDArray[np.bool_] | None,
    maps: _SliceArrays,
    solver: ArraySolver,
    *,
    with_adjoint: bool,
) -> list[_SliceResult]:
    """Build the operator of the frames of one slice, solve, and resample the results to the display grid."""
    first_frame = frames[0]
    kspace, trajectory, axes = _stack_frames(frames)
    coil_maps = maps.get_array(first_frame)
    operator = operators.mri(
        kspace,
        axes=axes,
        mask=mask,
        maps=coil_maps,
        calibration=first_frame.calibration if coil_maps is None else None,
        noise=first_frame.noise,
        trajectory=trajectory,
        size=first_frame.grid_shape,
    )
    series = solver.solve_array(operator, kspace)
    adjoint_images = None
    if with_adjoint:
        y = operators.to_deepinv_layout(operator, kspace.astype(np.complex64), None).nan_to_num()
        adjoint_images = operator.A_adjoint(y).norm(dim=1).numpy(force=True)
    slice_results = []
    for index, frame in enumerate(frames):
        result = (series.select_frame(index) if axes else series).transform_images(frame.to_display_grid)
        if result.std is not None:
            # Fourier resampling can make it negative.
            result = replace(result, std=np.abs(result.std))
        slice_result = _SliceResult(
            result=result,
            acquisition_notes=_describe_acquisition(frame, operator),
            adjoint_image=None if adjoint_images is None else frame.to_display_grid(adjoint_images[index]),
        )
        slice_results.append(slice_result)
    return slice_results


def _list_windows(frames: list[KSpaceSlice]) -> list[tuple[list[KSpaceSlice], slice]]:
    """Divide a time series into windows, each with the range of its frames to keep. Empty frames are left out."""
    frames = [frame for frame in frames if frame.kspace.any()]
    windows = compute_frame_windows(len(frames), frames[0].kspace.size) if frames else None
    if windows is None:
        return [([frame], slice(None)) for frame in frames]
    return [(frames[window.input_window[0]], window.kept_window[0]) for window in windows]


def _scale_to_png_range(result: ArrayOutput) -> ArrayOutput:
    """Scale the maximum magnitude to white, because MRI intensities have no natural range."""
    factor = np.iinfo(_PNG_DTYPE).max / np.abs(result.x).max()
    return result.transform_images(lambda image: factor * image)


def _build_empty_result(template: ArrayOutput) -> ArrayOutput:
    """Return the result for a slice without signal: zeros, with the shapes and the set of metrics of `template`."""
    metrics = PageMetrics(sigma=0.0)
    if template.metrics.iterations is not None:
        metrics = replace(metrics, iterations=0, converged=True, misfit=0.0)
    return replace(template.transform_images(np.zeros_like), metrics=metrics)


def _build_stacks(images: Sequence[NDArray[Any]], dtype: np.dtype[Any], slices: Sequence[KSpaceSlice]) -> list[Stack]:
    """Return a stack for each run of `images` with the same shape. Its geometry is that of its first volume."""
    stacks = []
    for _, run in itertools.groupby(zip(images, slices, strict=True), lambda pair: pair[0].shape):
        run_images, run_slices = zip(*run, strict=True)
        first_volume = [entry for entry in run_slices if entry.volume_index == run_slices[0].volume_index]
        stacks.append(attach_geometry(Stack.from_pages([Page(x, dtype=dtype) for x in run_images]), first_volume))
    return stacks


def _reconstruct_slices(
    paths: FilePaths, options: MriOptions, solver: ArraySolver, dtype: np.dtype[Any]
) -> tuple[list[KSpaceSlice], list[_SliceResult | None]]:
    """Return each slice of the input without its samples, in the output's order, and its result unless it is empty."""
    mask = None if options.mask is None else io.read_mask(options.mask)
    maps = _SliceArrays(options.maps, io.read_coil_maps(options.maps, options.axes) if options.maps else [])
    slices: list[KSpaceSlice] = []
    results: dict[tuple[int, int], _SliceResult] = {}
    for frames in track_progress(_group_frames(_read_slices(paths.input_path, options)), options.progress, "slices"):
        for frame in frames:
            placeholder = np.broadcast_to(0, frame.kspace.shape)
            slices.append(replace(frame, kspace=placeholder, calibration=None, trajectory=None))
        # The number of slices is not known in advance, so the format is checked before each one.
        io.require_writable(paths.output_path, [Page(np.zeros((1, 1), dtype))], len(slices))
        if io.is_nifti(paths.output_path):
            compute_slice_step([entry for entry in slices if entry.volume_index == frames[0].volume_index])
        for window, kept in _list_windows(frames):
            try:
                slice_results = _reconstruct_frames(window, mask, maps, solver, with_adjoint=options.report)
            except ValueError as error:
                raise ValueError(f"slice {frames[0].slice_index + 1}: {error}") from error
            results.update(zip(map(_get_page_order, window[kept]), slice_results[kept], strict=True))
    if dtype == _PNG_DTYPE:
        results = {key: replace(entry, result=_scale_to_png_range(entry.result)) for key, entry in results.items()}
    slices.sort(key=_get_page_order)
    return slices, [results.get(_get_page_order(entry)) for entry in slices]


def _split_into_volumes(stack: Stack, volume_indices: Sequence[int]) -> Stack:
    """Give `stack` the axes TZ, from the index of the volume that each of its pages belongs to."""
    slice_counts = np.bincount(volume_indices).tolist()
    if len(set(slice_counts)) > 1:
        raise ValueError(f"NIfTI cannot hold volumes with different slice counts, {slice_counts}: write an .h5.")
    return replace(stack, axes="TZ", shape=(len(slice_counts), slice_counts[0]))


def restore_kspace(paths: FilePaths, options: MriOptions, solver: ArraySolver) -> FileOutput:
    """Reconstruct every slice of one file, and plot the middle one if a report is requested.

    Raises:
        ValueError: The input cannot be read or is all zeros, or the output format cannot hold the result.
    """
    dtype = _PNG_DTYPE if paths.output_path.suffix.lower() == ".png" else _FLOAT32
    slices, slice_results = _reconstruct_slices(paths, options, solver, dtype)
    solved_slices = [entry for entry in slice_results if entry is not None]
    if not solved_slices:
        raise ValueError("the k-space is all zeros.")
    empty_result = _build_empty_result(solved_slices[0].result)
    results = [empty_result if entry is None else entry.result for entry in slice_results]

    middle_slice = solved_slices[len(solved_slices) // 2]
    report = None
    if middle_slice.adjoint_image is not None:
        # Matplotlib takes half a second to import.
        from ._report import draw_report

        report_result = replace(middle_slice.result, misfit_map=None).add_page_axis()
        report = draw_report(middle_slice.adjoint_image[None], report_result)

    stacks = _build_stacks([result.x for result in results], dtype, slices)
    io.require_writable(paths.output_path, [stack.read_page(0) for stack in stacks], len(results))
    if io.is_nifti(paths.output_path):
        stacks = [_split_into_volumes(stacks[0], [entry.volume_index for entry in slices])]
    std_images = [result.std for result in results if result.std is not None]

    frame_count = 1 + max(entry.frame_index for entry in slices)
    notes = [format_count(sum(entry.frame_index == 0 for entry in slices), "slice")]
    if frame_count > 1:
        notes.append(f"{frame_count} frames solved {'together' if options.temporal else 'separately'}")
    if len(solved_slices) < len(results):
        notes.append(f"{len(results) - len(solved_slices)} empty")
    notes.extend(solved_slices[0].acquisition_notes)
    notes.extend(describe_noise_level([entry.result.metrics for entry in solved_slices]))
    return FileOutput(
        stacks=stacks,
        auxiliary_stacks={"spread": _build_stacks(std_images, _FLOAT32, slices)} if std_images else {},
        metrics=[result.metrics for result in results],
        notes=notes,
        report=report,
    )
