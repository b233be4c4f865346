"""`solve` for Dask and Zarr arrays: a task graph with one task for each tile, or for each window of frames.

Each task reads its own window of the measurement. If the input chunks were dependencies instead, a scheduler would
keep each one until all the tiles that overlap it had run, and the memory would grow with the array's cross-section.
"""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from deepinv.physics import LinearPhysics
from numpy.typing import NDArray

from .._doubts import emit_warnings
from ..execution import (
    RegionSolution,
    Result,
    Window,
    merge_noise_summaries,
    merge_region_metrics,
    select_frame,
)
from ..operators import Axes, NoiseModel, parse_axes
from ..planning import SolveOptions
from ..priors import DenoiserLike
from ..runtime import require_extra
from ._tiled_solver import ArraySource, TiledSolver

_FIELD_DTYPES = {
    "sigma": np.float64,
    "iterations": np.int64,
    "converged": np.bool_,
    "misfit": np.float64,
    "residuals": np.float64,
    "bad_pixels": np.int64,
    "doubts": np.object_,
    "method": np.object_,
    "noise": np.object_,
}


class ChunkedArray(Protocol):
    """The static type of a Dask or Zarr array, which needs neither library to be installed."""

    @property
    def chunks(self) -> Any:
        """The lengths of its chunks."""


def _is_array_of(y: object, module_name: str) -> bool:
    """Return whether `y` is an `Array` of a module, without importing that module."""
    return module_name in sys.modules and isinstance(y, sys.modules[module_name].Array)


def is_lazy_array(y: object) -> bool:
    """Return whether `y` is a Dask or Zarr array."""
    return _is_array_of(y, "dask.array") or _is_array_of(y, "zarr")


def import_dask_array() -> Any:
    """Return the module `dask.array`, or raise an `ImportError` with the install command."""
    with require_extra("dask", "Solving a Dask or Zarr array"):
        import dask.array
    return dask.array


def _read_zarr_windows(y: Any, windows: Sequence[Window]) -> list[NDArray[Any]]:
    """Read regions of a Zarr array."""
    return [y[window] for window in windows]


def _compute_dask_windows(y: Any, windows: Sequence[Window]) -> list[NDArray[Any]]:
    """Compute regions of a Dask array in the calling thread."""
    from dask.base import compute

    return list(compute(*(y[window] for window in windows), scheduler=_execute_graph))


def _execute_graph(graph: Any, keys: Any, **options: Any) -> Any:
    """Run Dask's synchronous scheduler, after fetching the chunks that are persisted on a cluster."""
    from dask.local import get_sync

    tasks = dict(graph.__dask_graph__())
    persisted_keys = {key for task in tasks.values() for key in getattr(task, "dependencies", ())} - tasks.keys()
    if persisted_keys:
        import distributed

        client: Any = distributed.get_client()
        response = client.sync(client.scheduler.gather, keys=list(persisted_keys))
        if response["status"] != "OK":
            raise RuntimeError("Chunks of y are no longer on the cluster: keep the persisted y until the solve ends.")
        tasks.update(response["data"])
    return get_sync(tasks, keys)


def _is_persisted(y: Any) -> bool:
    """Return whether `y` depends on chunks that a cluster holds, without materializing its graph."""
    if "distributed" not in sys.modules or _is_array_of(y, "zarr"):
        return False
    layers = [dict(layer) for layer in y.dask.layers.values() if layer.is_materialized()]
    return bool(sys.modules["distributed"].futures_of(layers))


def _build_source(operator: LinearPhysics, y: Any, letters: str | None) -> ArraySource:
    """Describe a Dask or Zarr array."""
    if any(map(math.isnan, y.shape)):
        raise ValueError(f"y has shape {y.shape}, with unknown lengths: call y.compute_chunk_sizes() first.")
    is_zarr = _is_array_of(y, "zarr")
    chunk_lengths = y.chunks if is_zarr else y.chunksize
    axes = parse_axes(operator, np.broadcast_to(0, y.shape), letters)
    chunk_shape = None
    if axes is not None:
        chunk_shape = (chunk_lengths[axes.letters.index("Y")], chunk_lengths[axes.letters.index("X")])
    return ArraySource(
        shape=tuple(y.shape),
        dtype=np.dtype(y.dtype),
        read_windows=functools.partial(_read_zarr_windows if is_zarr else _compute_dask_windows, y),
        chunk_shape=chunk_shape,
    )


def _get_first(first: object, _: object) -> object:
    """Return `first`. In a graph, this adds a dependency."""
    return first


def _to_block(value: object, ndim: int) -> NDArray[np.object_]:
    """Wrap any value as a block with one element."""
    block = np.empty((1,) * ndim, object)
    block[(0,) * ndim] = value
    return block


def _locate_image(solver: TiledSolver, block_id: Sequence[int]) -> Window:
    """Return the image of a block. The block grid has the outer axes, any channel axis, and the spatial axes."""
    outer_shape = solver.axes.get_lengths(solver.axes.outer)
    batch_index = int(np.ravel_multi_index(tuple(block_id[: len(outer_shape)]), outer_shape))
    return solver.tiled_problem.get_image_window(batch_index, block_id[len(outer_shape)] if solver.axes.channel else 0)


def _analyze_block(_: object, solver: TiledSolver, block_id: Sequence[int] = ()) -> NDArray[np.object_]:
    """Estimate the statistics of one image."""
    return _to_block(solver.analyze_image(_locate_image(solver, block_id)), len(block_id))


def _solve_block(
    _: object, statistics: NDArray[np.object_], solver: TiledSolver, block_id: Sequence[int] = ()
) -> NDArray[np.object_]:
    """Solve one tile, or one window of frames."""
    if solver.frame_windows is None:
        tiles = solver.tiled_problem.tiles
        tile_index = int(np.ravel_multi_index(tuple(block_id[-len(tiles.size) :]), tiles.counts))
        solution = solver.solve_region(_locate_image(solver, block_id), tile_index, statistics.item())
    else:
        time_axis = solver.axes.outer.index("T")
        first_frame = _locate_image(solver, (*block_id[:time_axis], 0, *block_id[time_axis + 1 :]))
        solution = solver.solve_frames(first_frame[0].start, block_id[time_axis])
    emit_warnings(solution.result.doubts)
    return _to_block(solution, len(block_id))


def _extract_image(block: NDArray[np.object_], axes: Axes, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the image of a solved block, with the axes of the measurement."""
    x = block.item().result.x
    shape = [len(x) if letter == "T" else 1 for letter in axes.letters]
    return np.ascontiguousarray(replace(axes, shape=tuple(shape)).from_batch(x).numpy(force=True), dtype)


def _list_metrics(block: NDArray[np.object_], solver: TiledSolver, block_id: Sequence[int] = ()) -> NDArray[np.object_]:
    """Keep only the metrics of a solved block, with one element for each frame that it keeps."""
    if solver.frame_windows is None:
        return _to_block(block.item().discard_arrays(), block.ndim)
    time_axis = solver.axes.outer.index("T")
    (kept,) = solver.frame_windows[block_id[time_axis]].kept_window
    frames = [_to_block(select_frame(block.item(), index), block.ndim) for index in range(kept.start, kept.stop)]
    return np.concatenate(frames, time_axis)


def _merge_metrics(solutions: NDArray[np.object_], solver: TiledSolver) -> NDArray[np.object_]:
    """Merge the metrics of all tiles into a `Result` whose image is a placeholder."""
    y = solver.tiled_problem.problem.y
    by_image: list[list[RegionSolution]] = solutions.reshape(len(y), -1).tolist()
    first_tiles = solutions.reshape(-1, len(solver.tiled_problem.tiles))[:, 0]
    noise_model = merge_noise_summaries([solution.noise_summary for solution in first_tiles], y)
    result = merge_region_metrics(by_image, torch.empty(len(y), y.shape[1], *[0] * (y.ndim - 2)), noise_model)
    return _to_block(solver.layout.export_result(result), 0)


def _merge_noise_models(statistics: NDArray[np.object_], solver: TiledSolver) -> NoiseModel | None:
    """Merge the noise estimates of all images, or return None if the sample of one had no signal."""
    noise_model = solver.tiled_problem.merge_noise_models(statistics.ravel().tolist())
    return noise_model and solver.layout.export_noise(noise_model)


def _get_field(block: NDArray[np.object_], name: str) -> Any:
    """Return one field of the merged result. Dask would take the tuple of doubts for a list of blocks."""
    value = getattr(block.item(), name)
    return value if name in ("noise", "method") else np.asarray(value, _FIELD_DTYPES[name])[()]


def _reduce_blocks(function: Any, blocks: Any, solver: Any) -> Any:
    """Return the lazy scalar `function(blocks, solver)`, which receives all blocks as one array."""
    return import_dask_array().blockwise(
        function, (), blocks, tuple(range(blocks.ndim)), solver, None, concatenate=True, meta=np.empty((), object)
    )


def _list_outer_chunks(solver: TiledSolver) -> list[tuple[int, ...]]:
    """Return the chunk lengths of the axes that form the batch. A chunk is one image, or one window of frames."""
    axes = solver.axes
    chunks = [(1,) * length for length in axes.get_lengths(axes.outer)]
    if solver.frame_windows is not None:
        (chunks[axes.outer.index("T")],) = solver.frame_windows.list_core_lengths()
    return chunks


def _arrange_image(solutions: Any, solver: TiledSolver) -> Any:
    """Return the lazy image, with the axes of the measurement and one chunk for each tile."""
    tiled = solver.tiled_problem
    axes = solver.axes
    spatial_chunks = tiled.tiles.list_core_lengths()
    spatial_chunks[-2:] = [tuple(tiled.scale_factor * length for length in lengths) for lengths in spatial_chunks[-2:]]
    channel_chunks = [(tiled.group_size,) * solutions.shape[len(axes.outer)]] if axes.channel else []
    grid_letters = axes.outer + axes.channel + axes.spatial
    chunks = dict(zip(grid_letters, (*_list_outer_chunks(solver), *channel_chunks, *spatial_chunks), strict=True))
    dtype = torch.empty(0, dtype=tiled.problem.image_dtype).numpy().dtype
    extract_image = functools.partial(_extract_image, axes=axes, dtype=dtype)
    meta = np.empty((0,) * solutions.ndim, dtype)
    return import_dask_array().blockwise(
        extract_image, axes.letters, solutions, grid_letters, adjust_chunks=chunks, meta=meta
    )


def solve_lazily(
    operator: LinearPhysics, y: Any, denoiser: DenoiserLike | None, options: SolveOptions
) -> Result[Any, Any]:
    """Build the task graph of `solve`. Nothing is read or computed.

    Args:
        operator: An operator for which `can_crop_physics` is true.
        y: A Dask or Zarr array.
        denoiser: As in `solve`.
        options: The keyword arguments of `solve`.

    Returns:
        A result whose fields are Dask arrays, except for a specified `noise`. `dask.compute` turns it into values.

    Raises:
        ValueError: An argument does not match the shape of `y`, or applies only to an array in memory.
    """
    array = import_dask_array()
    from dask.base import annotate
    from dask.delayed import delayed
    from dask.graph_manipulation import checkpoint

    for name in ("callback", "scheduler"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} is specified, but a lazy y is computed later by Dask: omit {name}.")
    if options.axes is None and _is_array_of(y, "zarr"):
        # `solve` on other arrays does not need the readers of files.
        from ..io import get_dimension_letters

        options = replace(options, axes=get_dimension_letters(y))
    solver = TiledSolver(operator, _build_source(operator, y, options.axes), denoiser, options)
    tiled = solver.tiled_problem
    # As a single opaque node, the solver is serialized once, and the graph of `y` is not hashed.
    shared_solver = delayed(solver, traverse=False)
    if _is_persisted(y):
        # A task that waited for an unfinished chunk would occupy the thread that is to compute it.
        shared_solver = delayed(_get_first)(shared_solver, checkpoint(y))

    outer_shape = solver.axes.get_lengths(solver.axes.outer)
    outer_chunks = _list_outer_chunks(solver)
    group_counts = [tiled.problem.y.shape[1] // tiled.group_size] if solver.axes.channel else []
    image_grid = (*map(len, outer_chunks), *group_counts)
    meta = np.empty((0,) * (len(image_grid) + len(tiled.tiles.size)), object)
    image_blocks = array.empty((*image_grid, *[1] * len(tiled.tiles.size)), chunks=1)
    # Dask does not fuse layers whose annotations differ. Fused, the analysis would be repeated for each tile.
    with annotate(pnp_wne_stage="analysis"):
        statistics = image_blocks.map_blocks(_analyze_block, shared_solver, meta=meta)
    tile_blocks = array.empty((*image_grid, *tiled.tiles.counts), chunks=1)
    solutions = tile_blocks.map_blocks(_solve_block, statistics, shared_solver, meta=meta)

    metric_chunks = (*outer_chunks, *solutions.chunks[len(outer_chunks) :])
    metrics = solutions.map_blocks(_list_metrics, shared_solver, chunks=metric_chunks, meta=meta)
    merged = _reduce_blocks(_merge_metrics, metrics, shared_solver)

    # All fields are arrays, because Dask optimizes other collections separately, and would solve each tile twice.
    shapes = {"residuals": (math.nan, *outer_shape), "doubts": (math.nan,), "method": (), "noise": ()}
    fields = {}
    for name, dtype in _FIELD_DTYPES.items():
        new_axes = {axis: (length,) for axis, length in enumerate(shapes.get(name, outer_shape))}
        field_meta: NDArray[Any] = np.empty((0,) * len(new_axes), dtype)
        fields[name] = array.blockwise(
            _get_field, tuple(new_axes), merged, (), name, None, new_axes=new_axes, meta=field_meta
        )
    if solver.layout.specified_noise is not None:
        fields["noise"] = solver.layout.specified_noise
    elif len(tiled.tiles) > 1:
        fields["noise"] = _reduce_blocks(_merge_noise_models, statistics, shared_solver)
    return Result(x=_arrange_image(solutions, solver), misfit_map=None, **fields)
