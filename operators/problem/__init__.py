"""The normalized inverse problem."""

from ._normalization import Measurement, build_measurement, normalize_measurement
from ._problem import NormalizedProblem

__all__ = ["Measurement", "NormalizedProblem", "build_measurement", "normalize_measurement"]
