"""A nonlinear inverse problem in normalized units."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from ..linear import LinearizedOperator
from ..problem import NormalizedProblem


@dataclass(frozen=True, kw_only=True)
class NonlinearProblem(NormalizedProblem):
    """The model `y = A(x) + noise`, in which only the image is shifted and scaled.

    `A` always receives the image in the caller's units. Its output and `y` are divided by one factor, which gives the
    Jacobian at the reference image a unit norm.

    Attributes:
        operator: The linearization of `A`.
    """

    operator: LinearizedOperator

    @classmethod
    def from_linearized_problem(cls, problem: NormalizedProblem, y: Tensor) -> Self:
        """Take the image units and the initial image from the linearized problem.

        Args:
            problem: The normalized form of an estimate of `J x`.
            y: The measurement in the caller's units, with zeros at its invalid entries.

        Returns:
            The nonlinear problem.
        """
        nonlinear_problem = cls(**{field.name: getattr(problem, field.name) for field in fields(problem)})
        return replace(nonlinear_problem, y=problem.normalize_sigma(y))

    @property
    def reference_image(self) -> Tensor:
        """The image at which `operator` was linearized, in normalized units. `A` is finite there."""
        return self.replace_initial_image(self.operator.reference).initial_image

    @property
    def centered_y(self) -> Tensor:
        """The measurement minus that of the constant image `center`."""
        constant_response = self.predict_measurement(torch.full_like(self.initial_image, self.center))
        return (self.y - constant_response.nan_to_num(0, 0, 0)) * self.valid_mask

    def predict_measurement(self, x: Tensor) -> Tensor:
        """Apply `A` to normalized images (B, C, *spatial). The result is not finite outside the domain of `A`."""
        return self.normalize_sigma(self.operator.nonlinear_operator.forward(self.denormalize_image(x)))

    def compute_residual(self, x: Tensor) -> Tensor:
        """Compute `y - A(x)`, with zeros at invalid entries and where `A(x)` is not finite."""
        return ((self.y - self.predict_measurement(x)) * self.valid_mask).nan_to_num(0, 0, 0)

    def normalize_value(self, value: Tensor) -> Tensor:
        """Scale a measurement value, which is not shifted; see `NormalizedProblem.normalize_value`."""
        return self.normalize_sigma(value)

    def denormalize_value(self, value: Tensor) -> Tensor:
        """Undo `normalize_value`."""
        return self.denormalize_sigma(value)
