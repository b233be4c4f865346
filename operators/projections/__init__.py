"""Computed tomography: the projector, and the calibration of a scan from its own measurement."""

from ._counts import are_intensities, compute_count_sigma, require_scan
from ._filters import interpolate_gaps
from ._geometry import ScanGeometry
from ._operator import ProjectionOperator, build_projection_operator, calibrate_scan, select_calibration_rows
from ._physics import Projection, are_plausible_radians, average_frames, tomography
from ._solver import ProjectionSolver

__all__ = [
    "Projection",
    "ProjectionOperator",
    "ProjectionSolver",
    "ScanGeometry",
    "are_intensities",
    "are_plausible_radians",
    "average_frames",
    "build_projection_operator",
    "calibrate_scan",
    "compute_count_sigma",
    "interpolate_gaps",
    "require_scan",
    "select_calibration_rows",
    "tomography",
]
