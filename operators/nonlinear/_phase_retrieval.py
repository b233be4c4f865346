"""The operator of phase retrieval, `y = |B x|^2`, and the estimate of its noise."""

import torch
from deepinv.physics import PhaseRetrieval
from torch import Tensor

from ..core import (
    Space,
    average_per_image,
    compute_masked_rms,
    compute_peak,
    divide_or_zero,
    dot,
    require_finite,
    require_signal,
    require_size,
    to_channels,
)
from ..linear import (
    DomainPhysics,
    GenericOperator,
    LinearizedOperator,
    PlainOperator,
    UserOperator,
    flatten_measurement,
)
from ..noise import PoissonGaussian
from ._nonlinear_problem import NonlinearProblem
from ._phase_initialization import AmplitudeProblem, select_held_out_entries

# Relative to the mean intensity. It bounds the weight of dark entries in the regression of the variance.
_VARIANCE_FIT_OFFSET = 0.3
_TWIN_TOLERANCE = 1e-3
_MIN_RELATIVE_ILLUMINATION = 1e-3


def _build_field_operator(physics: PhaseRetrieval, y: Tensor, like: Tensor) -> GenericOperator:
    """Convert the linear operator `B`, whose output has the shape of `y` and is real or complex."""
    zeros = like.new_zeros(y.shape)
    try:
        user_operator = UserOperator(physics.B, zeros, like)
    except (TypeError, ValueError):
        user_operator = UserOperator(physics.B, zeros + 0j, like)
    require_size(*user_operator.space.size)
    return GenericOperator(user_operator, like)


def _import_start(start: Tensor, operator: GenericOperator, like: Tensor) -> Tensor:
    """Convert the caller's initial image to the space of `B`, or raise `ValueError`."""
    x = to_channels(start + 0j) if operator.operator.space.is_complex else start
    if x.is_complex() or x.shape[1:] != operator.space.shape or len(x) not in (1, len(like)):
        raise ValueError(
            f"start is {start.dtype} of shape {tuple(start.shape)}, read as (B, C, ...). It must be like the result, "
            f"whose images have the size {operator.space.size}."
        )
    require_finite("start", x)
    return x.to(like).expand(len(like), *operator.space.shape)


class PhaseRetrievalOperator(LinearizedOperator):
    """The intensities `|B x|^2`, linearized at a smooth solution, which also decides whether the image is real.

    Args:
        physics: The caller's operator.
        y: The intensities in deepinv's layout.
        like: Tensor with the batch size, dtype and device of the computation.
        start: The caller's initial image, shape (B or 1, C, *size); or None. A complex one declares a complex image.

    Attributes:
        held_out_mask: True at the entries that are never fitted, shape (B, 1, ..., M).
        unlit_fraction: The fraction of the pixels that no probe illuminates, shape (B, 1, ...).
        has_twin_image: The conjugated and point-reflected image gives the same intensities, as for Fourier magnitudes,
            and there is no `start` that selects one of the two. Shape (B, 1, ...).

    Raises:
        ValueError: `y` has no positive entry, or does not match `physics` or `start`.
    """

    @torch.no_grad()
    def __init__(self, physics: PhaseRetrieval, y: Tensor, like: Tensor, start: Tensor | None) -> None:
        """Compute the smooth solution."""
        field_operator = _build_field_operator(physics, y, like)
        flattened_y = flatten_measurement(y).to(like.device, torch.float64)
        intensity = field_operator.operator.to_data_layout(flattened_y)
        valid_mask = intensity.isfinite()
        amplitude = intensity.where(valid_mask, 0).relu().sqrt()
        require_signal(compute_peak(amplitude), "y has no positive intensity")
        unit = compute_masked_rms(amplitude, valid_mask)
        image_unit = (unit / field_operator.operator_norm).to(like)

        self.held_out_mask = select_held_out_entries(intensity)
        problem = AmplitudeProblem(
            field_operator,
            (amplitude / unit).to(like),
            training_mask=valid_mask & ~self.held_out_mask,
            validation_mask=valid_mask & self.held_out_mask,
        )
        initial_image = None if start is None else _import_start(start, field_operator, like) / image_unit
        fit = problem.find_best_fit(initial_image, may_be_real=start is None or not start.is_complex())

        space = field_operator.operator.space
        reference = fit.x * image_unit
        is_projected = fit.is_real and space.is_complex
        if is_projected:
            space = Space(space.channels // 2, space.size)
            reference = reference[:, 0::2].contiguous()
        try:
            operator = PlainOperator(DomainPhysics(physics, space), y, like)
        except ValueError:
            operator = PlainOperator(DomainPhysics(physics, space, casts_to_complex=is_projected), y, like)
        super().__init__(operator, reference, like)
        illumination = (field_operator.normal_of_probe.abs() + field_operator.normal_of_constant.abs()).sum(1, True)
        is_unlit = illumination < _MIN_RELATIVE_ILLUMINATION * average_per_image(illumination)
        self.unlit_fraction = average_per_image(is_unlit.to(like))
        self.has_twin_image = self._detect_twin_image() & (start is None)

    def _detect_twin_image(self) -> Tensor:
        """Test whether a random image and its twin have the same intensities, shape (B, 1, ...)."""
        twin = self.probe.flip(self.space.axes)
        if self.space.is_complex:
            twin[:, 1::2] *= -1
        intensity = self.nonlinear_operator.forward(self.probe)
        difference = self.nonlinear_operator.forward(twin) - intensity
        return compute_peak(difference) < _TWIN_TOLERANCE * compute_peak(intensity)


def estimate_intensity_noise(problem: NonlinearProblem, held_out_mask: Tensor) -> PoissonGaussian:
    """Fit the variance `gain * intensity + read^2` to the residual of the smooth solution.

    The residual underestimates the noise at the fitted entries by the same factor by which it overestimates it at the
    held-out ones, as for any linear Bayesian fit. The level is therefore the geometric mean of the two.

    Args:
        problem: A phase retrieval problem, whose reference image was fitted without the held-out entries.
        held_out_mask: True at those entries.

    Returns:
        The model in normalized units.
    """
    intensity = problem.predict_measurement(problem.reference_image)
    training_mask = problem.valid_mask & ~held_out_mask
    validation_mask = problem.valid_mask & held_out_mask
    weights = 1 / (intensity + _VARIANCE_FIT_OFFSET * average_per_image(intensity))
    squared_residual = weights * (problem.y - intensity).square()

    # Least squares with two coefficients. If one is negative, it is set to zero and the other is fitted alone.
    shot = weights * intensity * training_mask
    read = weights * training_mask
    determinant = dot(shot, shot) * dot(read, read) - dot(shot, read).square()
    numerator = dot(shot, shot) * dot(read, squared_residual) - dot(shot, read) * dot(shot, squared_residual)
    max_read_variance = divide_or_zero(dot(read, squared_residual), dot(read, read))
    read_variance = divide_or_zero(numerator, determinant).relu().minimum(max_read_variance)
    gain = divide_or_zero(dot(shot, squared_residual - read_variance * read), dot(shot, shot)).relu()

    amplitude_residual = problem.y.relu().sqrt() - intensity.sqrt()
    training_rms = compute_masked_rms(amplitude_residual * training_mask, training_mask)
    validation_rms = compute_masked_rms(amplitude_residual * validation_mask, validation_mask)
    factor = divide_or_zero(validation_rms, training_rms).nan_to_num(1).clamp_min(1)
    return PoissonGaussian(gain=factor * gain, read=(factor * read_variance).sqrt(), offset=torch.zeros_like(gain))
