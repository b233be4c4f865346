"""Execution of plans: the driver, validation, and the partition of large problems into subproblems."""

from ._direct import build_result
from ._driver import execute_plan, run_with_progress
from ._frame_windows import build_window_subproblem, compute_frame_windows, select_frame
from ._merge import Metrics, merge_metrics, merge_noise_summaries, merge_region_metrics
from ._pipeline import solve_problem
from ._result import ArrayResult, Result, TensorResult
from ._sampling import TILE_ALIGNMENT, ImageStatistics, estimate_statistics
from ._subproblem import RegionSolution, Subproblem, Window, solve_subproblem
from ._tiles import TiledProblem, TileGrid, compute_tiles, partition_into_tiles

__all__ = [
    "TILE_ALIGNMENT",
    "ArrayResult",
    "ImageStatistics",
    "Metrics",
    "RegionSolution",
    "Result",
    "Subproblem",
    "TensorResult",
    "TileGrid",
    "TiledProblem",
    "Window",
    "build_result",
    "build_window_subproblem",
    "compute_frame_windows",
    "compute_tiles",
    "estimate_statistics",
    "execute_plan",
    "merge_metrics",
    "merge_noise_summaries",
    "merge_region_metrics",
    "partition_into_tiles",
    "run_with_progress",
    "select_frame",
    "solve_problem",
    "solve_subproblem",
]
