"""Data-fidelity terms and the solvers of their proximal operators."""

from ._bound_constrained import BoundConstrainedSolver
from ._closed_form import ClosedFormSolver, WeightedMaskSolver
from ._correlated_noise import CorrelatedNoiseSolver
from ._data_fidelity import BoundConstrainedFidelity, DataFidelity, LeastSquaresFidelity, NormalEquationFidelity
from ._iterative import ConjugateGradientSolver
from ._missing_data import MissingDataSolver
from ._photometry import refine_point_sources
from ._preconditioner import compute_circulant_spectrum
from ._prox_solver import ProxSolver
from ._unknown_boundary import UnknownBoundarySolver

__all__ = [
    "BoundConstrainedFidelity",
    "BoundConstrainedSolver",
    "ClosedFormSolver",
    "ConjugateGradientSolver",
    "CorrelatedNoiseSolver",
    "DataFidelity",
    "LeastSquaresFidelity",
    "MissingDataSolver",
    "NormalEquationFidelity",
    "ProxSolver",
    "UnknownBoundarySolver",
    "WeightedMaskSolver",
    "compute_circulant_spectrum",
    "refine_point_sources",
]
