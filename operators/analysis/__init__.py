"""Statistics of a measurement: outliers, dynamic range, initial estimates and input checks."""

from ._bayer import find_bayer_patterns, list_tile_windows
from ._bright_sources import fit_bright_sources
from ._dynamic_range import DynamicRange, compute_source_mask, estimate_dynamic_range, estimate_lower_bound
from ._initialization import fill_by_pyramid, interpolate_between_planes, solve_tikhonov
from ._input_checks import (
    detect_boundary_seam,
    detect_flipped_kernel,
    detect_inverted_mask,
    detect_missing_center,
    detect_understated_noise,
)
from ._outliers import Outliers, detect_outliers
from ._phase import estimate_smooth_phase
from ._residual_statistics import compute_neighbor_covariance, compute_roughness

__all__ = [
    "DynamicRange",
    "Outliers",
    "compute_neighbor_covariance",
    "compute_roughness",
    "compute_source_mask",
    "detect_boundary_seam",
    "detect_flipped_kernel",
    "detect_inverted_mask",
    "detect_missing_center",
    "detect_outliers",
    "detect_understated_noise",
    "estimate_dynamic_range",
    "estimate_lower_bound",
    "estimate_smooth_phase",
    "fill_by_pyramid",
    "find_bayer_patterns",
    "fit_bright_sources",
    "interpolate_between_planes",
    "list_tile_windows",
    "solve_tikhonov",
]
