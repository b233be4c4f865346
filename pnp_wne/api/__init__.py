"""The public entry points, and the conversion of their arguments and results."""

from ._mosaic import detect_bayer_patterns
from ._parsing import parse_problem
from ._reconstructor import Reconstructor
from ._sample import Samples, sample, sample_prior
from ._solve import solve, solve_with_options
from ._tiled_solver import ArraySource, TiledSolver

__all__ = [
    "ArraySource",
    "Reconstructor",
    "Samples",
    "TiledSolver",
    "detect_bayer_patterns",
    "parse_problem",
    "sample",
    "sample_prior",
    "solve",
    "solve_with_options",
]
