"""Conversion of a deepinv `Physics` that is not a `LinearPhysics`."""

import torch
from deepinv.physics import LinearPhysics, PhaseRetrieval, Physics
from deepinv.utils import TensorList
from torch import Tensor

from ..operators import (
    AutogradPhysics,
    LinearizedOperator,
    PhaseRetrievalOperator,
    PlainOperator,
    fit_constant_image,
    flatten_measurement,
    require_correct_derivative,
    require_finite,
    require_size,
    to_channels,
    to_floating_point,
)


def _is_unmodified_phase_retrieval(physics: Physics) -> bool:
    """Test whether `physics.A` is the squared modulus of a linear operator."""
    has_inherited_forward = type(physics).A is PhaseRetrieval.A and "A" not in vars(physics)
    return isinstance(physics, PhaseRetrieval) and has_inherited_forward and isinstance(physics.B, LinearPhysics)


def convert_plain_physics(
    physics: Physics, y: Tensor | TensorList, like: Tensor, start: Tensor | None
) -> tuple[LinearizedOperator, Tensor] | LinearPhysics:
    """Linearize an operator, or give it an adjoint if it turns out to be linear.

    Args:
        physics: The caller's operator.
        y: The measurement in deepinv's layout.
        like: An empty tensor with the device and floating-point type of the solver.
        start: The caller's initial image, shape (B or 1, C, *size); or None.

    Returns:
        The linearization and the flattened `y`; or an equivalent `LinearPhysics`, which has yet to be converted.

    Raises:
        TypeError: The intensities of phase retrieval are not one real tensor.
        ValueError: The image shape is unknown or does not match `y`, or the operator is not differentiable.
    """
    flattened_y = to_floating_point(flatten_measurement(y), like)
    like = like.new_empty(len(flattened_y), 0)
    if _is_unmodified_phase_retrieval(physics):
        if not isinstance(y, Tensor) or y.is_complex():
            raise TypeError(f"y is complex or a TensorList, but {type(physics).__name__} measures real intensities.")
        phase_operator = PhaseRetrievalOperator(physics, y, like, start)
        return phase_operator, phase_operator.operator.to_data_layout(flattened_y)

    with torch.no_grad():
        operator = PlainOperator.from_physics(physics, y, flattened_y, start)
        require_size(*operator.space.size)
        data = operator.to_data_layout(flattened_y).detach()
        if start is None:
            reference = fit_constant_image(operator, data).to(like)
        else:
            require_finite("start", start)
            reference = (
                (to_channels(start) if start.is_complex() else start).to(like).expand(len(like), *operator.space.shape)
            )
        require_correct_derivative(operator, reference, data)
        if isinstance(y, Tensor) and operator.is_linear(data):
            return AutogradPhysics(physics, operator.space)
    # Built in the caller's grad mode, this copy stays connected to the operator's parameters.
    operator = PlainOperator(operator.domain_physics, y, flattened_y.detach())
    return LinearizedOperator(operator, reference, like), operator.to_data_layout(flattened_y)
