"""The affine change of units that makes the solver equivariant to the scale and offset of the measurement."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..analysis import Outliers, estimate_smooth_phase
from ..core import PHOTO_MEAN, PHOTO_STD, FrameAxis, compute_peak, divide_or_zero, dot, require_signal
from ..linear import LinearOperator
from ._problem import NormalizedProblem, apply_phase

# An operator whose response to a constant has a smaller mean square does not measure the mean of the image.
_MIN_CONSTANT_RESPONSE_POWER = 1e-10
# Standard deviation of rounding to integers.
_INTEGER_QUANTIZATION_SIGMA = 12**-0.5
# Rounding error of floating-point data, in multiples of the machine epsilon at its peak.
_FLOAT_QUANTIZATION_SIGMA = 4


class MeasurementInterpreter(Protocol):
    """The steps of the normalization that depend on the kind of operator. `Modality` documents them."""

    @property
    def operator(self) -> LinearOperator:
        """The unit-norm operator."""

    @property
    def frame_axis(self) -> FrameAxis | None:
        """The position of time in the batch."""

    @property
    def fits_interpolated_values(self) -> bool:
        """Whether the data term treats interpolated entries as measured."""

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Estimate the image from a zero-mean measurement."""

    def interpolate_missing(self, y: Tensor, missing_mask: Tensor) -> Tensor:
        """Fill the missing entries of a zero-mean measurement."""

    def build_passthrough_image(self, y: Tensor, passthrough_mask: Tensor) -> Tensor | None:
        """Map the entries that bypass the solver to the image domain."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A measurement in the caller's units and the layout of a `LinearOperator`.

    Attributes:
        y: The data. Entries outside `valid_mask` may hold any value, including NaN.
        valid_mask: True at entries that are observed and not missing; broadcasts against `y`.
        outliers: The missing and saturated entries, or None if there are none.
        is_integer_dtype: The caller's array had an integer type.
    """

    y: Tensor
    valid_mask: Tensor
    outliers: Outliers | None
    is_integer_dtype: bool


def build_measurement(
    y: Tensor, observed_mask: Tensor, outliers: Outliers | None, is_integer_dtype: bool
) -> Measurement:
    """Combine the data with its masks, and check that every image has a valid entry.

    Args:
        y: The data in the layout of a `LinearOperator`.
        observed_mask: True where the operator measures an entry.
        outliers: The missing and saturated entries, or None.
        is_integer_dtype: The caller's array had an integer type.

    Returns:
        The measurement.

    Raises:
        ValueError: An image has no finite observed entry.
    """
    valid_mask = observed_mask
    if outliers is not None:
        valid_mask = observed_mask & ~outliers.missing
        require_signal(valid_mask.flatten(1).any(1), "y holds NaN or infinite values at all its observed entries")
    return Measurement(y=y, valid_mask=valid_mask, outliers=outliers, is_integer_dtype=is_integer_dtype)


def _fit_mean(y: Tensor, constant_response: Tensor, outliers: Outliers | None) -> Tensor:
    """Fit a constant image to the valid entries of `y` by least squares; 0 if the operator removes the mean."""
    response = constant_response.expand_as(y) if outliers is None else constant_response * ~outliers.missing
    energy = dot(response, response)
    removes_mean = energy < _MIN_CONSTANT_RESPONSE_POWER * y[0].numel()
    return divide_or_zero(dot(response, y), energy.masked_fill(removes_mean, 0))


def _compute_contrast(image: Tensor) -> Tensor:
    """Compute the RMS of each zero-mean image divided by `PHOTO_STD`, with a finite gradient for a zero image."""
    mean_square = dot(image, image).div(image[0].numel())
    is_constant = mean_square == 0
    return mean_square.masked_fill(is_constant, 1).sqrt().masked_fill(is_constant, 0) / PHOTO_STD


def normalize_measurement(interpreter: MeasurementInterpreter, measurement: Measurement) -> NormalizedProblem:
    """Shift and scale a measurement so that its initial image has the mean and contrast of a photograph.

    Only valid entries contribute. No absolute epsilon is used, so the result is the same for `a y + b A(1)` as for
    `y`. For operators with a fast path, no value is read by the host, so a CUDA graph can capture the function.

    Args:
        interpreter: The modality, which supplies the operator and the initial estimate.
        measurement: The data in the caller's units.

    Returns:
        The problem in normalized units.
    """
    operator = interpreter.operator
    outliers = measurement.outliers
    dtype = operator.operator_norm.dtype
    # Selection rather than multiplication, so that NaN at an invalid entry has no effect.
    y = torch.where(measurement.valid_mask, measurement.y, 0)
    # Division by a power of two is exact, and keeps the squares below from overflowing.
    peak = compute_peak(y.detach())
    if interpreter.frame_axis is not None:
        # An initial estimate may combine the frames of a sequence.
        peak = interpreter.frame_axis.pool_frames(peak, torch.amax)
    unit = peak.frexp().exponent.sub(1).to(y).exp2()
    y = y / unit

    if operator.space.is_complex:
        center = 0.0
        constant_response = torch.zeros_like(unit)
        mean = torch.zeros_like(unit)
    else:
        center = PHOTO_MEAN
        constant_response = operator.flat_field.to(y) / operator.operator_norm
        mean = _fit_mean(y, constant_response, outliers)
    y = y.addcmul(mean, constant_response, value=-1).to(dtype)

    passthrough_image = None
    if outliers is not None:
        y = interpreter.interpolate_missing(y, outliers.missing)
        passthrough_image = interpreter.build_passthrough_image(measurement.y, outliers.passthrough)

    initial_image = interpreter.estimate_initial_image(y)
    contrast = _compute_contrast(initial_image)
    phase = estimate_smooth_phase(initial_image, operator.space) if operator.space.is_complex else None
    initial_image = divide_or_zero(initial_image, contrast)
    if phase is not None:
        initial_image = apply_phase(initial_image, phase.conj())

    if measurement.is_integer_dtype:
        quantization_sigma = _INTEGER_QUANTIZATION_SIGMA / unit
    else:
        quantization_sigma = torch.full_like(unit, _FLOAT_QUANTIZATION_SIGMA * torch.finfo(unit.dtype).eps)
    image_unit = unit / operator.operator_norm
    return NormalizedProblem(
        operator=operator,
        y=divide_or_zero(y, contrast).add(constant_response.to(dtype), alpha=center),
        initial_image=initial_image.add(center),
        offset=mean * image_unit,
        scale=contrast * image_unit,
        center=center,
        phase=phase,
        quantization_sigma=divide_or_zero(quantization_sigma, contrast).to(dtype),
        outliers=outliers,
        fits_interpolated_values=interpreter.fits_interpolated_values,
        passthrough_image=passthrough_image,
    )
