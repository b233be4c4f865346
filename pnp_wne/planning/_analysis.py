"""The stages that turn a measurement and a noise model into a `MeasurementAnalysis`."""

from dataclasses import replace
from typing import Any

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from ..modalities import DoubtFlags, MeasurementAnalysis, Modality, NoiseWeighting, convert_physics, select_modality
from ..operators import (
    Measurement,
    NoiseEstimate,
    NoiseModel,
    NormalizedProblem,
    Precision,
    build_measurement,
    get_float64_device,
)
from ..runtime import CudaGraphFunction

# In a larger batch the kernels are long enough to hide their launches, and a graph would only occupy memory.
_MAX_CUDA_GRAPH_PIXEL_COUNT = 2**22


def should_use_cuda_graph(modality: Modality[Any], y: Tensor) -> bool:
    """Return whether work on the measurement `y` is on a GPU, capturable, and dominated by kernel launches."""
    is_small = len(y) * modality.operator.space.pixel_count <= _MAX_CUDA_GRAPH_PIXEL_COUNT
    return y.is_cuda and is_small and modality.supports_cuda_graph


def _normalize_and_check(modality: Modality[Any], measurement: Measurement) -> tuple[NormalizedProblem, DoubtFlags]:
    """Run the part of `normalize_problem` that reads no value on the host."""
    return modality.normalize_measurement(measurement), modality.check_input(measurement.y)


_normalize_in_cuda_graph = CudaGraphFunction(_normalize_and_check, 16)


def normalize_problem(
    modality: Modality[Any], y: Tensor, *, is_integer_dtype: bool = False, allow_cuda_graph: bool = False
) -> tuple[NormalizedProblem, DoubtFlags]:
    """Detect the outliers of a measurement, and normalize it by its remaining entries.

    Args:
        modality: The modality of the operator.
        y: The measurement in the caller's units and the layout of `modality.operator`.
        is_integer_dtype: The caller's array had an integer type.
        allow_cuda_graph: No gradients are needed, so a CUDA graph may be used.

    Returns:
        The normalized problem, and the doubts that follow from the raw measurement.

    Raises:
        ValueError: An image has no finite observed entry.
    """
    measurement = build_measurement(y, modality.operator.observed, modality.detect_outliers(y), is_integer_dtype)
    if allow_cuda_graph and should_use_cuda_graph(modality, y):
        problem, input_doubts = _normalize_in_cuda_graph(y.device, modality, measurement)
        # A replay returns a copy of the operator, whose tensors would double the inputs of later graphs.
        return replace(problem, operator=modality.operator), input_doubts
    return _normalize_and_check(modality, measurement)


def normalize_simulated_problem(
    physics: LinearPhysics, y: Tensor, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[Modality[Any], NormalizedProblem]:
    """Convert and normalize a batch as it is, with no channel split. Training uses this for simulated data.

    Args:
        physics: The operator.
        y: Its measurement in deepinv's layout.
        device: The device of the result.
        dtype: The floating-point type of the result.

    Returns:
        The modality and the normalized problem, on the operator's whole domain.
    """
    operator, y = convert_physics(physics, y, torch.empty(0, dtype=dtype, device=get_float64_device(device)))
    modality = select_modality(operator)
    return modality, normalize_problem(modality, y)[0]


def evaluate_noise_model(modality: Modality[Any], problem: NormalizedProblem, noise_model: NoiseModel) -> Precision:
    """Evaluate a noise model on a measurement.

    Args:
        modality: The modality of the operator.
        problem: The normalized problem.
        noise_model: A model in normalized units.

    Returns:
        The inverse covariance of `problem.y`.
    """
    mean = problem.y
    if noise_model.is_signal_dependent:
        mean = modality.estimate_noiseless_measurement(problem, noise_model)
    return noise_model.get_precision(mean, problem.operator.observed)


def analyze_measurement(
    modality: Modality[Any],
    problem: NormalizedProblem,
    noise: NoiseEstimate,
    *,
    initial_image: Tensor | None = None,
    is_annealed: bool = True,
    input_doubts: DoubtFlags | None = None,
) -> MeasurementAnalysis:
    """Derive the noise weighting and the dynamic range of a normalized problem.

    Args:
        modality: The modality of the operator.
        problem: The normalized problem.
        noise: Its specified or estimated noise, in normalized units.
        initial_image: The caller's initial image in the solver's layout and the caller's units, or None.
        is_annealed: The method is HQS, ADMM or another `Splitting`.
        input_doubts: The second result of `normalize_problem`, or None.

    Returns:
        The analysis.
    """
    precision = evaluate_noise_model(modality, problem, noise.model)
    if initial_image is not None:
        problem = problem.replace_initial_image(initial_image)
    weighting = NoiseWeighting(data_weights=precision.weights)
    dynamic_range = None
    if is_annealed:
        weighting = modality.get_noise_weighting(noise.model, precision)
        dynamic_range = modality.estimate_dynamic_range(problem, precision.rms_sigma, weighting.sigma_profile)
    if initial_image is None:
        problem = modality.separate_bright_sources(problem, dynamic_range, precision)
    if is_annealed and problem.source_layer is not None:
        dynamic_range = modality.estimate_dynamic_range(problem, precision.rms_sigma, weighting.sigma_profile)
    return MeasurementAnalysis(
        problem=problem,
        noise=noise,
        precision=precision,
        weighting=weighting,
        dynamic_range=dynamic_range,
        is_annealed=is_annealed,
        input_doubts=input_doubts or {},
    )
