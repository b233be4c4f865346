"""Solution of an array that is read region by region, one tile at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from deepinv.physics import LinearPhysics
from numpy.typing import NDArray
from torch import Tensor

from ..execution import (
    TILE_ALIGNMENT,
    ArrayResult,
    ImageStatistics,
    RegionSolution,
    Subproblem,
    TiledProblem,
    Window,
    build_window_subproblem,
    compute_frame_windows,
    estimate_statistics,
    merge_noise_summaries,
    merge_region_metrics,
    solve_subproblem,
)
from ..operators import Axes, as_tensor, build_color_filter, can_crop_physics, parse_axes
from ..planning import Problem, SolveOptions
from ..priors import DenoiserLike
from ._layout import Layout
from ._mosaic import MosaicLayout, convert_mosaic, resolve_mosaic_pattern
from ._parsing import parse_problem

# The layout in which results stay in deepinv's convention.
_TENSOR_LAYOUT = Layout(shape=(), axes=None, is_tensor=True, is_raw_kspace=False, specified_noise=None)


@dataclass(frozen=True, kw_only=True)
class ArraySource:
    """An array that need not fit into memory.

    Attributes:
        shape: Its shape.
        dtype: Its element type.
        read_windows: Returns the regions that several tuples of slices select.
        chunk_shape: The height and width of the chunks in which it is stored, if it is; see `compute_tiles`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_windows: Callable[[Sequence[Window]], list[NDArray[Any]]]
    chunk_shape: tuple[int, int] | None = None


def _read_batch_windows(source: ArraySource, axes: Axes, windows: Sequence[Window]) -> list[Tensor]:
    """Read windows of (B, C, *spatial) from an array with `axes`. Each spans one image, or frames of one sequence."""
    array_windows = []
    for batch_span, channel_span, *spatial_spans in windows:
        batch_indices = range(batch_span.start, batch_span.stop, batch_span.step or 1)
        first, last = (np.unravel_index(batch_indices[end], axes.get_lengths(axes.outer)) for end in (0, -1))
        spans = {letter: slice(int(first[axis]), int(last[axis]) + 1) for axis, letter in enumerate(axes.outer)}
        spans[axes.channel] = channel_span
        spans.update(zip(axes.spatial, spatial_spans, strict=True))
        array_windows.append(tuple(spans[letter] for letter in axes.letters))
    return [
        replace(axes, shape=region.shape).to_batch(as_tensor(region, "measurement y"))
        for region in source.read_windows(array_windows)
    ]


def _specify_mosaic(problem: Problem, pattern: str | None) -> Problem:
    """Fix the color filter array of a problem, so that it is not detected again."""
    return replace(problem, options=replace(problem.options, mosaic=pattern))


def _solve_in_color(subproblem: Subproblem) -> RegionSolution:
    """Call `solve_subproblem`. A color mosaic is solved as an RGB image, and sampled again."""
    y = subproblem.problem.y
    rgb_problem, layout = convert_mosaic(subproblem.problem, _TENSOR_LAYOUT)
    solution = solve_subproblem(replace(subproblem, problem=rgb_problem))
    if not isinstance(layout, MosaicLayout):
        return solution
    kept_count = y[subproblem.metric_window or ()].numel()
    layout = replace(layout, unsampled_count=layout.unsampled_count * kept_count // y.numel())
    return solution._replace(result=layout.export_result(solution.result))


def _require_aligned_mosaic(pattern: str | None) -> None:
    """Raise a `ValueError` if tiles would not start at the origin of a specified color filter array."""
    if pattern not in (None, "auto") and TILE_ALIGNMENT % build_color_filter(str(pattern), "mosaic").tile.shape[-1]:
        raise ValueError(
            f"mosaic is {pattern!r}, whose period does not divide {TILE_ALIGNMENT}, so y cannot be solved in tiles: "
            "pass each image as a NumPy array, or store it as TIFF."
        )


class TiledSolver:
    """The arguments of `solve`, validated without reading `y`, and the tiles of the problem. It can be cloudpickled.

    Args:
        operator: An operator for which `can_crop_physics` is true.
        y: The measurement.
        denoiser: As in `solve`.
        options: The keyword arguments of `solve`.
        core_shape: The shape of the kept region of a tile, if the caller has already called `compute_tiles`.

    Attributes:
        axes: The axes of `y`.
        layout: Converts results to those axes.
        tiled_problem: The problem in deepinv's layout.
        frame_windows: The windows of a time series whose frames are solved together, and are then not tiled; or None.

    Raises:
        TypeError: An argument has an unsupported type.
        ValueError: An argument does not match the shape of `y`, or the operator cannot be restricted to a region.
    """

    def __init__(
        self,
        operator: LinearPhysics,
        y: ArraySource,
        denoiser: DenoiserLike | None,
        options: SolveOptions,
        core_shape: tuple[int, ...] | None = None,
    ) -> None:
        if not can_crop_physics(operator, whole_domain=False):
            raise ValueError(f"y of shape {y.shape} cannot be solved in tiles with {type(operator).__name__}: crop it.")
        if 0 in y.shape or len(y.shape) < 2:
            raise ValueError(f"y has shape {y.shape}: pass an image or a stack that is not empty.")
        zero = np.zeros((), y.dtype)
        array_placeholder = np.broadcast_to(zero, y.shape)
        axes = parse_axes(operator, array_placeholder, options.axes)
        assert axes is not None
        batch_shape = [int(np.prod(axes.get_lengths(letters))) for letters in (axes.outer, axes.channel)]
        # PyTorch cannot unpickle its wider unsigned types, and the pipeline needs only the size of the type.
        signed_zero = np.zeros((), f"i{zero.itemsize}") if zero.dtype.kind == "u" else zero
        placeholder = as_tensor(signed_zero, "measurement y").expand(*batch_shape, *axes.get_lengths(axes.spatial))
        problem, self.layout = parse_problem(operator, array_placeholder, denoiser, options, placeholder=placeholder)
        self.axes = axes
        read_windows = functools.partial(_read_batch_windows, y, axes)
        tiled = TiledProblem.from_problem(problem, read_windows, y.chunk_shape)
        self.tiled_problem = replace(tiled, tiles=replace(tiled.tiles, core_shape=core_shape or tiled.tiles.core_shape))
        self.frame_windows = None
        if problem.frame_axis is not None:
            self.frame_windows = compute_frame_windows(problem.frame_axis.frame_count, placeholder[0].numel())
        if self.frame_windows is not None:
            whole_frame = replace(tiled.tiles, core_shape=tiled.tiles.size)
            self.tiled_problem = replace(tiled, tiles=whole_frame, group_size=placeholder.shape[1])
        if len(self.tiled_problem.tiles) > 1:
            _require_aligned_mosaic(options.mosaic)

    def analyze_image(self, image_window: Window) -> ImageStatistics | None:
        """Recognize a color mosaic, and estimate the scale and the noise of one image, from a sample of its values."""
        sample = self.tiled_problem.read_sample(image_window)
        if sample is None:
            return None
        pattern = resolve_mosaic_pattern(sample.problem)
        problem, _ = convert_mosaic(_specify_mosaic(sample.problem, pattern), _TENSOR_LAYOUT)
        statistics = estimate_statistics(sample._replace(problem=problem))
        return statistics and replace(statistics, mosaic=pattern)

    def estimate_statistics(self) -> list[ImageStatistics | None]:
        """Call `analyze_image` for each image."""
        return list(map(self.analyze_image, self.tiled_problem.list_image_windows()))

    def solve_region(self, image_window: Window, tile_index: int, statistics: ImageStatistics | None) -> RegionSolution:
        """Solve one tile of one image; the arguments are those of `TiledProblem.build_subproblem`."""
        subproblem = self.tiled_problem.build_subproblem(image_window, tile_index, statistics)
        if statistics is not None:
            subproblem = replace(subproblem, problem=_specify_mosaic(subproblem.problem, statistics.mosaic))
        return _solve_in_color(subproblem)

    def solve_frames(self, first_index: int, window_index: int) -> RegionSolution:
        """Solve one of `frame_windows`, in the sequence whose first frame has the batch index `first_index`."""
        assert self.frame_windows is not None
        tiled = self.tiled_problem
        frame_axis = tiled.problem.frame_axis
        assert frame_axis is not None
        window = self.frame_windows[window_index]
        subproblem = build_window_subproblem(tiled.problem, first_index, window)
        (frames,) = window.input_window
        stride = frame_axis.stride
        batch_span = slice(first_index + stride * frames.start, first_index + stride * frames.stop, stride)
        (y,) = tiled.read_windows([(batch_span, *[slice(None)] * (tiled.problem.y.ndim - 1))])
        return _solve_in_color(replace(subproblem, problem=replace(subproblem.problem, y=y)))

    def solve_tile(self, tile_index: int, statistics: Sequence[ImageStatistics | None]) -> ArrayResult:
        """Solve one tile of all channels of a single image or volume. No warning is emitted.

        Args:
            tile_index: An index into the tiles of `tiled_problem`.
            statistics: The result of `estimate_statistics`.

        Returns:
            The result on the tile's `output_window`, with its noise reduced to scalars.
        """
        solutions = [
            self.solve_region(image_window, tile_index, image_statistics)
            for image_window, image_statistics in zip(self.tiled_problem.list_image_windows(), statistics, strict=True)
        ]
        x = torch.cat([solution.result.x for solution in solutions], dim=1)
        noise_model = merge_noise_summaries([solution.noise_summary for solution in solutions], x)
        return self.layout.export_result(merge_region_metrics([solutions], x, noise_model))
