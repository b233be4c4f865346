"""Any differentiable operator."""

from dataclasses import replace

import torch
from torch import Tensor

from ..operators import (
    GaussNewtonFidelity,
    LinearizedOperator,
    LinearOperator,
    Measurement,
    NonlinearProblem,
    average_per_image,
    normalize_measurement,
)
from ._analysis import MeasurementAnalysis
from ._generic import Generic

_CHORD_STEP_COUNT = 4
_CHORD_STEP_SIZE = 0.5
_GAUSS_NEWTON_STEP_COUNT = 2
_CONJUGATE_GRADIENT_STEP_COUNT = 8


class Nonlinear(Generic):
    """The model `y = A(x) + noise`. The defaults are those of a linear operator that equals the Jacobian of `A`."""

    operator: LinearizedOperator

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept the linearization of any operator."""
        return isinstance(operator, LinearizedOperator)

    @property
    def accepts_photon_noise(self) -> bool:
        """True, because a nonlinear operator can map a complex image to intensities."""
        return True

    def _linearize_measurement(self, y: Tensor, valid_mask: Tensor) -> Tensor:
        """Estimate the `J x` of the true image by the damped chord method, `x <- x + step J^+ (y - A(x))`.

        `J` is fixed, so unlike a Gauss-Newton step, this also leaves regions where `A` is flat, as below `relu`.
        """
        operator = self.operator

        def compute_residual(x: Tensor) -> Tensor:
            residual = (y - operator.nonlinear_operator.forward(x)) * valid_mask
            return (residual / operator.operator_norm).to(x)

        x = operator.reference
        residual = compute_residual(x)
        for _ in range(_CHORD_STEP_COUNT):
            trial = x + _CHORD_STEP_SIZE * self.estimate_initial_image(residual)
            trial_residual = compute_residual(trial)
            is_better = average_per_image(trial_residual.abs()) < average_per_image(residual.abs())
            x = trial.where(is_better, x)
            residual = trial_residual.where(is_better, residual)
        return operator.operator_norm * (operator.forward(x) + _CHORD_STEP_SIZE * residual)

    def normalize_measurement(self, measurement: Measurement) -> NonlinearProblem:
        """Take the units of the image, and its first estimate, from the linearized problem."""
        y = torch.where(measurement.valid_mask, measurement.y, 0)
        linearized_y = self._linearize_measurement(y, measurement.valid_mask).to(y)
        linearized_problem = normalize_measurement(self, replace(measurement, y=linearized_y))
        return NonlinearProblem.from_linearized_problem(linearized_problem, y)

    def build_fidelity(self, analysis: MeasurementAnalysis) -> GaussNewtonFidelity:
        """Use weighted least squares, with the conjugate gradient settings of the linearized problem."""
        problem = analysis.problem
        assert isinstance(problem, NonlinearProblem)
        weights: Tensor = problem.valid_mask.to(problem.y)
        inverse_covariance = None
        if analysis.precision.correlation is not None:
            inverse_covariance = self.compute_assumed_covariance(analysis, self.get_assumed_sigma(analysis)).invert()
        elif analysis.weighting.data_weights is not None:
            weights = weights * analysis.weighting.data_weights
        solver = self.build_iterative_solver()
        return GaussNewtonFidelity(
            problem=problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            function=problem.predict_measurement,
            target=problem.y,
            weights=weights,
            inverse_covariance=inverse_covariance,
            normal_spectrum=solver.normal_spectrum,
            step_count=_GAUSS_NEWTON_STEP_COUNT,
            inner_step_count=_CONJUGATE_GRADIENT_STEP_COUNT,
        )
