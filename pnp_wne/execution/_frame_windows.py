"""The solution of a long time series in overlapping windows of frames, whose memory does not depend on its length."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from ..operators import can_crop_physics
from ..planning import Problem
from ..runtime import open_executor
from ._driver import ImageCallback, create_progress_bar
from ._merge import merge_noise_summaries, merge_region_metrics
from ._result import TensorResult
from ._subproblem import RegionSolution, Subproblem, solve_subproblem
from ._tiles import Tile, TileGrid

MAX_FRAMES_PER_WINDOW = 36
MAX_VALUES_PER_WINDOW = 2**23
MAX_VALUES_PER_FRAME = 2**23
"""Larger frames are solved independently, in tiles if they are volumes."""

# A window reads this many frames beyond each end of those that it keeps, whose outermost then lack 2 of 8 neighbors.
_WINDOW_OVERLAP = 2
_MIN_KEPT_FRAME_COUNT = 4


def compute_frame_windows(frame_count: int, frame_size: int) -> TileGrid | None:
    """Divide a time series into overlapping windows of about equal length.

    Args:
        frame_count: The number of frames.
        frame_size: The number of values in one frame of the image.

    Returns:
        The windows, as tiles of one axis. None if there is one frame, or if the frames are too large to solve jointly.
    """
    if frame_count < 2 or frame_size > MAX_VALUES_PER_FRAME:
        return None
    max_length = min(MAX_FRAMES_PER_WINDOW, MAX_VALUES_PER_WINDOW // frame_size)
    max_kept_count = max(_MIN_KEPT_FRAME_COUNT, max_length - 2 * _WINDOW_OVERLAP)
    window_count = 1 if frame_count <= max_length else math.ceil(frame_count / max_kept_count)
    return TileGrid(size=(frame_count,), core_shape=(math.ceil(frame_count / window_count),), overlap=_WINDOW_OVERLAP)


def build_window_subproblem(problem: Problem, first_index: int, window: Tile) -> Subproblem:
    """Restrict a time series to one window of one sequence, without reading the values of `problem.y`.

    Args:
        problem: A problem with a `frame_axis`.
        first_index: The batch index of the first frame of the sequence.
        window: One of the results of `compute_frame_windows`.

    Returns:
        The subproblem. Its `destination` is a strided slice of the batch.
    """
    frame_axis = problem.frame_axis
    assert frame_axis is not None
    stride = frame_axis.stride
    source, destination = (
        slice(first_index + stride * frames.start, first_index + stride * frames.stop, stride)
        for (frames,) in (window.input_window, window.output_window)
    )
    cropped = problem.crop((source, *[slice(None)] * (problem.y.ndim - 1)))
    return Subproblem(
        problem=replace(
            cropped,
            frame_axis=replace(frame_axis, frame_count=len(cropped.y), stride=1),
            options=replace(problem.options, progress=False),
        ),
        source=window.kept_window,
        destination=(destination,),
        image_index=destination.start,
    )


def select_frame(solution: RegionSolution, index: int) -> RegionSolution:
    """Return the metrics of the frame with a given `index` in the input of a window."""
    result = solution.discard_arrays().result
    frame = slice(index, index + 1)
    result = replace(
        result,
        sigma=result.sigma[frame],
        iterations=result.iterations[frame],
        converged=result.converged[frame],
        misfit=result.misfit[frame],
        residuals=result.residuals[:, frame],
        doubts=result.doubts[frame],
        bad_pixels=result.bad_pixels[frame],
    )
    return solution._replace(result=result)


def _solve_windows(problem: Problem, windows: TileGrid, callback: ImageCallback | None) -> TensorResult:
    """Solve all windows. The callback sees the whole series, which is zero in the unsolved frames."""
    assert problem.frame_axis is not None
    first_indices = problem.frame_axis.to_sequences(torch.arange(problem.image_count))[0].tolist()
    subproblems = [build_window_subproblem(problem, index, window) for index in first_indices for window in windows]
    frame_solutions: dict[int, RegionSolution] = {}
    series = torch.empty(0)

    def store_frames(subproblem: Subproblem, frames: Tensor) -> Tensor:
        nonlocal series
        if len(series) == 0:
            series = frames.new_zeros(problem.image_count, *frames.shape[1:])
        series[subproblem.destination] = frames
        return series

    def solve_window(subproblem: Subproblem) -> RegionSolution:
        assert callback is not None
        return solve_subproblem(subproblem, lambda step, x: callback(step, store_frames(subproblem, x).clone()))

    with (
        open_executor(None if callback else problem.options.scheduler) as executor,
        create_progress_bar(problem.options.progress, "windows", len(subproblems)) as bar,
    ):
        solutions = executor.map(solve_window if callback else solve_subproblem, subproblems)
        for subproblem, window, solution in zip(subproblems, itertools.cycle(windows), solutions, strict=False):
            store_frames(subproblem, solution.result.x)
            image_indices = torch.arange(problem.image_count)[subproblem.destination].tolist()
            for index, image_index in enumerate(image_indices, window.kept_window[0].start):
                frame_solutions[image_index] = select_frame(solution, index)
            bar.update()
    ordered = [frame_solutions[image_index] for image_index in range(problem.image_count)]
    noise_model = problem.noise_model or merge_noise_summaries([entry.noise_summary for entry in ordered], series)
    return merge_region_metrics([[entry] for entry in ordered], series, noise_model)


def separate_large_frames(problem: Problem) -> Problem:
    """Return `problem`, with its frames made independent if each exceeds `MAX_VALUES_PER_FRAME`."""
    y = problem.y
    return (
        replace(problem, frame_axis=None) if isinstance(y, Tensor) and y[0].numel() > MAX_VALUES_PER_FRAME else problem
    )


def solve_in_frame_windows(problem: Problem, callback: ImageCallback | None) -> TensorResult | None:
    """Solve a time series window by window, if it exceeds one window.

    Args:
        problem: The problem.
        callback: Receives the step number and the estimate of the whole series after each step.

    Returns:
        The result, with the noise of each window reduced to scalars unless it was specified. None if the problem is
        no such series, or its operator cannot be restricted to some of its frames.
    """
    frame_axis = problem.frame_axis
    y = problem.y
    if frame_axis is None or not isinstance(y, Tensor) or not can_crop_physics(problem.physics, problem.whole_domain):
        return None
    windows = compute_frame_windows(frame_axis.frame_count, y[0].numel())
    if windows is None or (len(windows) == 1 and y.numel() <= MAX_VALUES_PER_WINDOW):
        return None
    return _solve_windows(problem, windows, callback)
