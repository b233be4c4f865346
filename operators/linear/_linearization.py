"""The linearization of a differentiable operator at a reference image."""

import torch
from torch import Tensor

from ..core import average_per_image, compute_peak, divide_or_zero, generate_probe_noise, norm, sum_per_image
from ._generic import GenericOperator
from ._jacobian import Jacobian
from ._plain_physics import PlainOperator

# The candidates for the constant image are plus and minus this value times powers of 4. It is not a round number,
# because those are where functions such as `clamp` have their kinks.
_FIRST_CONSTANT = 0.9
_MAX_CONSTANT_EXPONENT = 12
_CONSTANT_REFINEMENT_FACTORS = (2, 2**-1, 2**0.5, 2**-0.5, 2**0.25, 2**-0.25)
# A candidate must lower the error by more than rounding can.
_MAX_ERROR_RATIO = 0.999

# The derivative is tested where the output has this multiple of the contrast of the data, over a fraction of that.
_TEST_CONTRAST = 1.5
_TEST_STEP_SIZE = 0.01
# In the 1-norm, in which a jump counts in full however small the step, and a kink or an integrable pole does not.
_MAX_DERIVATIVE_ERROR = 0.3
_ROUNDING_ERROR_IN_EPSILONS = 8


def _compute_finite_residual(y: Tensor, prediction: Tensor) -> Tensor:
    """Return `y - prediction`, with zeros where `y` is missing."""
    return torch.where(y.isfinite(), y - prediction, 0)


@torch.no_grad()
def fit_constant_image(operator: PlainOperator, y: Tensor) -> Tensor:
    """Search for the constant image that fits a measurement best. Its units are unknown, so the grid is geometric.

    Args:
        operator: The operator.
        y: Its flattened measurement, shape (B, 1, ..., M).

    Returns:
        Images of shape (B, *space.shape). Complex ones have a zero imaginary part.
    """
    ones = y.new_ones(len(y), *operator.space.shape)
    if operator.space.is_complex:
        ones[:, 1::2] = 0
    best_value = torch.full_like(compute_peak(y), _FIRST_CONSTANT)
    best_error = torch.full_like(best_value, torch.inf)

    def select_better_value(value: Tensor | float) -> None:
        nonlocal best_value, best_error
        error = average_per_image(_compute_finite_residual(y, operator.forward(value * ones)).double().square())
        is_better = error < _MAX_ERROR_RATIO * best_error
        best_value = torch.where(is_better, value, best_value)
        best_error = torch.where(is_better, error, best_error)

    for sign in (1, -1):
        for exponent in sorted(range(-_MAX_CONSTANT_EXPONENT, _MAX_CONSTANT_EXPONENT + 1), key=abs):
            select_better_value(sign * _FIRST_CONSTANT * 4.0**exponent)
    for factor in _CONSTANT_REFINEMENT_FACTORS:
        select_better_value(factor * best_value)
    return best_value * ones


def _build_differentiability_error(operator: PlainOperator, evidence: str) -> ValueError:
    """Describe why an operator counts as not differentiable."""
    return ValueError(
        f"{operator.name} is not differentiable: {evidence}. Write its A with differentiable PyTorch operations, or, "
        "if it is linear, derive it from LinearPhysics and give its A_adjoint."
    )


@torch.no_grad()
def build_reference_jacobian(operator: PlainOperator, reference: Tensor) -> Jacobian:
    """Differentiate an operator at the image from which the solver starts.

    Args:
        operator: The operator.
        reference: Images of shape (B, *space.shape) in the caller's units.

    Returns:
        The Jacobian, which is a constant for autograd.

    Raises:
        ValueError: Autograd cannot follow `A`, its value is not finite, or its derivative is zero.
    """
    try:
        jacobian = Jacobian(operator.forward, reference)
        gradient = jacobian.adjoint(generate_probe_noise(jacobian.value.shape[1:], reference))
    except RuntimeError as error:
        raise _build_differentiability_error(operator, f"autograd fails with: {str(error).rstrip('.')}") from error
    if not jacobian.value.isfinite().all():
        raise ValueError(f"{operator.name}.A is not finite at the initial image: give a start within its domain.")
    if not compute_peak(gradient).all():
        raise ValueError(
            f"{operator.name} has a zero derivative at the initial image. Either its A is not differentiable, as with "
            "round or sign, or it needs another initial image: give start."
        )
    return jacobian


@torch.no_grad()
def require_correct_derivative(operator: PlainOperator, reference: Tensor, y: Tensor) -> None:
    """Compare autograd with a central difference, at a random image whose measurement varies about as much as `y`.

    Args:
        operator: The operator.
        reference: Images of shape (B, *space.shape) in the caller's units.
        y: The flattened measurement.

    Raises:
        ValueError: They differ, or `build_reference_jacobian` fails.
    """
    jacobian = build_reference_jacobian(operator, reference)
    probe = generate_probe_noise(operator.space.shape, reference, seed=6)
    contrast = divide_or_zero(
        norm(_compute_finite_residual(y, jacobian.value).double()), norm(jacobian.forward(probe).double())
    ).to(reference)
    x = reference + _TEST_CONTRAST * contrast * probe
    step = _TEST_STEP_SIZE * contrast * generate_probe_noise(operator.space.shape, reference, seed=7)
    jacobian = Jacobian(operator.forward, x)
    expected = (operator.forward(x + step) - operator.forward(x - step)) / 2
    is_defined = expected.isfinite()
    rounding_error = _ROUNDING_ERROR_IN_EPSILONS * torch.finfo(torch.float32).eps * jacobian.value.abs()
    excess = (jacobian.forward(step) - expected).abs() - _MAX_DERIVATIVE_ERROR * expected.abs() - rounding_error
    if (sum_per_image(excess.where(is_defined & jacobian.value.isfinite(), 0)) > 0).any():
        raise _build_differentiability_error(
            operator, "its finite differences do not match autograd's derivative, as with a jump or a detached tensor"
        )


class _JacobianOperator(PlainOperator):
    """A `PlainOperator` whose `forward` and `adjoint` are those of its Jacobian."""

    def __init__(self, operator: PlainOperator, jacobian: Jacobian, like: Tensor) -> None:
        vars(self).update(vars(operator))
        self._jacobian = jacobian
        self._jacobian_dtype = like.dtype
        self.flat_field = self.forward(torch.ones_like(like))

    def forward(self, x: Tensor) -> Tensor:
        return self._jacobian.forward(x.to(self._jacobian_dtype)).to(x.dtype)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._jacobian.adjoint(y.to(self._jacobian_dtype)).to(y.dtype)


class LinearizedOperator(GenericOperator):
    """The Jacobian `J` of a nonlinear operator `A` at a reference image, with access to `A` itself.

    `J` determines the normalization, the schedule and the preconditioner. It is a constant for autograd.

    Args:
        operator: The operator `A`.
        reference: Images of shape (B, *space.shape) in the caller's units.
        like: Tensor with the batch size, dtype and device of the computation.

    Attributes:
        nonlinear_operator: `A`, in the caller's units.
        reference: As the argument.

    Raises:
        ValueError: As `build_reference_jacobian`.
    """

    @torch.no_grad()
    def __init__(self, operator: PlainOperator, reference: Tensor, like: Tensor) -> None:
        """Differentiate `operator`, and probe the result."""
        jacobian = build_reference_jacobian(operator, reference)
        super().__init__(_JacobianOperator(operator, jacobian, reference), like)
        self.nonlinear_operator = operator
        self.reference = reference
        # An entry can be insensitive at the reference, as under saturation, and still depend on the image.
        for factor in (0, -1, 1):
            probe = factor * compute_peak(reference) * self.probe
            self.observed = self.observed | (operator.forward(probe) != jacobian.value)

    def restrict_to_support(self, x: Tensor) -> Tensor:
        """Return `x`: a zero derivative at the reference does not imply that a pixel is outside the field of view."""
        return x

    def _validate_linearity(self, probe_data: Tensor) -> None:
        """Do nothing, because a Jacobian is linear."""

    def _validate_adjoint(self, probe_data: Tensor, normal_of_probe: Tensor) -> None:
        """Do nothing, because `require_correct_derivative` has a more specific message."""
