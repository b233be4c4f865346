"""Phase retrieval: coded diffraction, ptychography, and random matrices."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._doubts import Doubt
from ..operators import (
    PHOTO_STD,
    AmplitudeModel,
    GaussNewtonFidelity,
    Jacobian,
    LinearOperator,
    Measurement,
    NoiseEstimate,
    NonlinearProblem,
    NormalizedProblem,
    PhaseRetrievalOperator,
    average_per_image,
    detect_local_minimum,
    dot,
    estimate_intensity_noise,
    estimate_smooth_phase,
)
from ..priors import Prior
from ..samplers import ScheduleModel
from ._analysis import DoubtFlags, MeasurementAnalysis, ResidualAnalysis
from ._nonlinear import Nonlinear
from ._nonlinear_schedules import select_schedule_model

_CONJUGATE_GRADIENT_STEP_COUNT = 5


class _WeightedAmplitudes(NamedTuple):
    """The amplitude term, scaled so that the typical nonzero eigenvalue of its Gauss-Newton matrix is 1."""

    model: AmplitudeModel
    weights: Tensor
    sigma: Tensor


class PhaseRetrieval(Nonlinear):
    """The model `y = |B x|^2 + noise` for a linear `B`."""

    operator: PhaseRetrievalOperator

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept the converted form of deepinv's `PhaseRetrieval`."""
        return isinstance(operator, PhaseRetrievalOperator)

    def to_physics_dtype(self, x: Tensor) -> Tensor:
        """Give a real image a complex type if the caller's operator accepts no other."""
        if self.operator.nonlinear_operator.domain_physics.casts_to_complex:
            return x + 0j
        return super().to_physics_dtype(x)

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Use the back-projection, which `normalize_measurement` replaces."""
        return self.operator.adjoint(y)

    def _linearize_measurement(self, y: Tensor, valid_mask: Tensor) -> Tensor:
        """Use the measurement itself, which is proportional to `J x` near the reference image."""
        return y

    def normalize_measurement(self, measurement: Measurement) -> NonlinearProblem:
        """Take the units of the image, and its first estimate, from the smooth solution."""
        problem = super().normalize_measurement(measurement)
        space = self.operator.space
        image = self.operator.reference.to(problem.scale)
        offset = torch.zeros_like(problem.offset) if space.is_complex else average_per_image(image)
        scale = (average_per_image((image - offset).double().square()).sqrt() / PHOTO_STD).to(image)
        phase = estimate_smooth_phase(self.operator.reference, space) if space.is_complex else None
        problem = replace(problem.replace_scale(scale), offset=offset, phase=phase).replace_initial_image(image)
        return replace(problem, y=problem.normalize_sigma(torch.where(measurement.valid_mask, measurement.y, 0)))

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Fit shot noise and read noise to the residual of the smooth solution."""
        assert isinstance(problem, NonlinearProblem)
        return NoiseEstimate(estimate_intensity_noise(problem, self.operator.held_out_mask))

    @property
    def _measured_fraction(self) -> Tensor:
        """The fraction of the unknowns that the data determines well, shape (B or 1, 1, ...)."""
        operator = self.operator
        ratio = operator.observed.flatten(1).sum(1).view_as(operator.operator_norm) / operator.probe[0].numel()
        return 1 - torch.exp(-ratio)

    def _weight_amplitudes(self, analysis: MeasurementAnalysis) -> _WeightedAmplitudes:
        """Transform the measurement to amplitudes, and scale their weights."""
        problem = analysis.problem
        assert isinstance(problem, NonlinearProblem)
        model = AmplitudeModel.from_noise_model(problem, analysis.noise.model)
        assert model.precision.weights is not None
        weights = model.precision.weights * (problem.valid_mask & ~self.operator.held_out_mask)
        probe = self.operator.probe
        with torch.no_grad():
            response = Jacobian(model.predict_amplitude, problem.reference_image).forward(probe)
        eigenvalue = dot(response, weights * response) / dot(probe, probe) / self._measured_fraction
        return _WeightedAmplitudes(model, weights / eigenvalue, model.precision.rms_sigma / eigenvalue.sqrt())

    def compute_white_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Return the noise level of the amplitudes, referred to the image."""
        return self._weight_amplitudes(analysis).sigma

    def build_fidelity(self, analysis: MeasurementAnalysis) -> GaussNewtonFidelity:
        """Use least squares on the amplitudes. Of correlated noise, only the variance is used."""
        model, weights, _ = self._weight_amplitudes(analysis)
        return GaussNewtonFidelity(
            problem=model.problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            function=model.predict_amplitude,
            target=model.amplitude,
            weights=weights,
            step_count=1,
            inner_step_count=_CONJUGATE_GRADIENT_STEP_COUNT,
        )

    def get_schedule_features(self) -> tuple[Tensor, Tensor]:
        """Describe the problem as a random projection."""
        return self._measured_fraction, 1 - self._measured_fraction

    def get_prior_domain(self) -> str:
        """Denoise real and imaginary parts as grayscale images, which suits general objects better than "mri"."""
        return "rgb" if self.operator.space.is_rgb else "grey"

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Use the schedule that was fitted for phase retrieval."""
        return select_schedule_model("phase retrieval", prior, method_name)

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Keep the fitted count."""
        return step_count

    def check_solution(self, analysis: MeasurementAnalysis, fit: ResidualAnalysis) -> DoubtFlags:
        """Test whether the image predicts the entries that were held out, and whether it can be unique."""
        problem = analysis.problem
        assert isinstance(problem, NonlinearProblem)
        model = AmplitudeModel.from_noise_model(problem, analysis.noise.model)
        return {Doubt.LOCAL_MINIMUM: detect_local_minimum(model, self.operator, fit.image).flatten()}
