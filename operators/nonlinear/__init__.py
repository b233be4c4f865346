"""Nonlinear measurement operators, and their data terms."""

from ._amplitude_model import AmplitudeModel
from ._gauss_newton import GaussNewtonFidelity
from ._jpeg import JpegCompression, JpegOperator, jpeg
from ._jpeg_fidelity import JpegFidelity, estimate_quantization_error
from ._jpeg_noise import estimate_jpeg_noise
from ._nonlinear_problem import NonlinearProblem
from ._phase_retrieval import PhaseRetrievalOperator, estimate_intensity_noise
from ._phase_validation import detect_local_minimum

__all__ = [
    "AmplitudeModel",
    "GaussNewtonFidelity",
    "JpegCompression",
    "JpegFidelity",
    "JpegOperator",
    "NonlinearProblem",
    "PhaseRetrievalOperator",
    "detect_local_minimum",
    "estimate_intensity_noise",
    "estimate_jpeg_noise",
    "estimate_quantization_error",
    "jpeg",
]
