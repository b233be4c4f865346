"""Detection of masks and convolutions from an operator's output: a structure is proposed, then tested on a probe.

For a learnable operator, the derivative must have the structure too. A blur times a per-pixel gain of 1 equals a
convolution, for example, but no convolution has its gradient with respect to the gain.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..core import average_per_image, compute_peak, divide_or_zero, generate_probe_noise, is_close, zero_unobserved
from ._buffers import ConvertedPhysics
from ._fast_paths import build_convolution
from ._generic import GenericOperator
from ._gradients import has_same_gradients
from ._masking import Masking
from ._user_operator import UserOperator

type Candidate = Callable[[Tensor], ConvertedPhysics]
"""A proposed conversion. It takes a measurement in the deepinv layout of the user's operator."""

# Maximum relative errors of a fast path's output, and of its gradient with respect to each parameter.
_OUTPUT_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
# Relative to the peak. Smaller values of a response are rounding errors of a float32 FFT.
_ROUNDING_THRESHOLD = 1e-6


def is_equivalent(candidate: Candidate, user_operator: UserOperator, like: Tensor) -> bool:
    """Test a proposed conversion on one random image.

    A base class alone proves nothing: deepinv's `Upsampling`, for example, is a subclass of `Downsampling`.

    Args:
        candidate: The conversion.
        user_operator: The operator that it must reproduce.
        like: Tensor with the batch size, dtype and device of the computation.

    Returns:
        Whether the converted operator has the same output, and the same gradients if the operator is learnable.
    """
    probe, probe_measurement = user_operator.measure_probe(like)
    try:
        operator, expected = candidate(probe_measurement)
        if operator.space.shape != user_operator.space.shape:
            return False
        actual = operator.operator_norm * operator.forward(probe)
        if not is_close(actual, expected, _OUTPUT_TOLERANCE):
            return False
    except (ValueError, TypeError, AttributeError, RuntimeError):
        # The operator lacks an attribute or a shape that this fast path requires.
        return False
    if not user_operator.parameters:
        return True
    return _has_same_derivative(actual * operator.observed, expected * operator.observed, user_operator)


def detect_masking(operator: GenericOperator, y: Tensor, like: Tensor) -> ConvertedPhysics | None:
    """Convert an operator whose `A'A` is diagonal to a mask.

    With `gains^2 = diag(A'A)`, the data `A' y / gains` is a sufficient statistic for the image, and its noise is white
    if that of `y` is.

    Args:
        operator: The probed operator.
        y: Measurement in the data layout of `operator`.
        like: Tensor with the batch size, dtype and device of the computation.

    Returns:
        The mask and its data, or None if `A'A` is not diagonal.

    Raises:
        ValueError: If `A'A` is diagonal and an observed entry of `y` is not finite.
    """
    user_operator = operator.operator
    diagonal = operator.normal_of_constant
    diagonal_response = diagonal * operator.probe
    if not is_close(diagonal_response, operator.normal_of_probe, _OUTPUT_TOLERANCE):
        return None
    is_identity = is_close(diagonal, torch.ones_like(diagonal), _OUTPUT_TOLERANCE)
    if user_operator.parameters:
        # The comparisons use physical units, because normalization cancels the derivative of a scalar gain.
        squared_norm = operator.operator_norm.square()
        expected = squared_norm * operator.normal_of_probe
        if not _has_same_derivative(squared_norm * diagonal_response, expected, user_operator):
            return None
        uniform_response = squared_norm * average_per_image(diagonal) * operator.probe
        is_identity = is_identity and _has_same_derivative(uniform_response, expected, user_operator)

    squared_gains = user_operator.adjoint(operator.flat_field)
    is_observed = (diagonal > _ROUNDING_THRESHOLD) & (squared_gains > 0)
    # The square root has an infinite derivative at 0, so it is not evaluated there.
    gains = torch.where(is_observed, squared_gains, 1).sqrt() * is_observed
    masking = Masking(gains, operator.space, like, is_identity)
    masking.has_complex_dtype = operator.has_complex_dtype
    return masking, divide_or_zero(user_operator.adjoint(zero_unobserved(y, operator.observed)), gains)


def propose_convolutions(user_operator: UserOperator, like: Tensor) -> Iterator[Candidate]:
    """Propose the convolutions that agree with an operator in its shapes and in its central data entry.

    Args:
        user_operator: The operator.
        like: Tensor with the batch size, dtype and device of the computation.

    Yields:
        One untested conversion per feasible decimation factor and padding mode, from the largest factor down.
    """
    space = user_operator.space
    if len(user_operator.shapes) > 1 or space.is_complex:
        return
    data_shape = user_operator.shapes[0]
    data_size = data_shape[1:]
    if data_shape[0] != space.channels or len(data_size) != space.rank:
        return
    length_pairs = list(zip(space.size, data_size, strict=True))
    if not all(1 < data_length <= image_length for image_length, data_length in length_pairs):
        return
    weights = _compute_central_weights(user_operator, like)
    support_indices = weights.flatten(0, 1).any(0).nonzero()
    if len(support_indices) == 0:
        return

    def convert_measurement(factor: int, padding: str, extent: list[int], y: Tensor) -> ConvertedPhysics:
        # The kernel is the reversed neighborhood of the pixel that the central data entry is aligned with.
        kernel = weights
        for axis, data_length, kernel_length in zip(space.axes, data_size, extent, strict=True):
            origin = kernel_length - 1 if padding == "valid" else kernel_length // 2
            last_index = factor * (data_length // 2) + origin
            indices = (last_index - torch.arange(kernel_length, device=y.device)) % kernel.shape[axis]
            kernel = kernel.index_select(axis, indices)
        return build_convolution(kernel.to(y), y, space.size, factor, padding, like)

    max_factor = min((image_length - 1) // (data_length - 1) for image_length, data_length in length_pairs)
    for factor in range(max_factor, 0, -1):
        if all(math.ceil(image_length / factor) == data_length for image_length, data_length in length_pairs):
            center = support_indices.new_tensor([factor * (data_length // 2) for data_length in data_size])
            radii = (support_indices - center).abs().amax(0).tolist()
            extent = [min(2 * radius + 1, length) for radius, length in zip(radii, space.size, strict=True)]
            for padding in ("circular", "constant", "reflect", "replicate"):
                yield functools.partial(convert_measurement, factor, padding, extent)
        valid_extent = [image_length - factor * (data_length - 1) for image_length, data_length in length_pairs]
        yield functools.partial(convert_measurement, factor, "valid", valid_extent)


def _compute_central_weights(user_operator: UserOperator, like: Tensor) -> Tensor:
    """Compute the weight of each pixel in the central data entry of its channel, shape (B, *space.shape)."""
    (data_shape,) = user_operator.shapes
    impulse = like.new_zeros(len(like), *data_shape)
    impulse[:, :, *(slice(length // 2, length // 2 + 1) for length in data_shape[1:])] = 1
    weights = user_operator.adjoint(user_operator.to_data_layout(impulse.flatten(1)))
    is_rounding_error = weights.abs() <= _ROUNDING_THRESHOLD * compute_peak(weights)
    # Subtracting a constant preserves the gradient of a learnable weight whose value is zero.
    return weights - weights.detach() * is_rounding_error


def _has_same_derivative(actual: Tensor, expected: Tensor, user_operator: UserOperator) -> bool:
    """Test whether one random projection of two batches has the same gradients for the operator's parameters."""
    projection = generate_probe_noise(expected.shape[1:], expected, seed=2)
    return has_same_gradients(actual * projection, expected * projection, user_operator.parameters, _GRADIENT_TOLERANCE)
