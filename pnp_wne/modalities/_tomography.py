"""Computed tomography with a parallel or a fan beam."""

import functools
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import deepinv
import torch
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor
from torch.nn import functional

from ..operators import (
    LeastSquaresFidelity,
    LinearOperator,
    NoiseEstimate,
    NoiseMap,
    NormalizedProblem,
    Projection,
    ProjectionOperator,
    ProjectionSolver,
    ProxSolver,
    ScanGeometry,
    WhiteNoise,
    build_projection_operator,
    divide_or_zero,
    interpolate_gaps,
    slice_last_axes,
)
from ..priors import Prior
from ..samplers import ScheduleModel
from ._analysis import MeasurementAnalysis
from ._modality import Modality

_CONJUGATE_GRADIENT_STEP_COUNT = 3
_STEPS_PER_WEDGE_FRACTION = 2
# The image is signed if a local mean of the sinogram or of the initial image is below these fractions of its peak.
_MAX_NEGATIVE_SINOGRAM_FRACTION = 0.05
_MAX_NEGATIVE_IMAGE_FRACTION = 0.15
_LOCAL_MEAN_GRID_SIZE = 16


TOMOGRAPHY_SCHEDULE_FILE = Path(__file__).with_name("tomography_schedule.json")


@functools.cache
def load_tomography_schedule() -> ScheduleModel:
    """Load the ADMM schedule that `recipes/ct_schedule.py` fitted.

    Returns:
        The model, on the CPU. Every call returns the same tensors.
    """
    return ScheduleModel.from_json(json.loads(TOMOGRAPHY_SCHEDULE_FILE.read_text(encoding="utf-8")))


@dataclass(frozen=True, kw_only=True)
class ProjectionFidelity(LeastSquaresFidelity):
    """Least squares whose `gamma` may refer to the noise in the image domain.

    With a unit-norm operator, the weight that balances a given denoiser grows with the image size. Relative to the
    noise of a back-projection it does not, so one schedule serves every size.

    Attributes:
        gamma_scale: The factor on `gamma`.
        fitted_gamma_scale: Its value under a fitted schedule.
    """

    gamma_scale: float
    fitted_gamma_scale: float

    def prox(
        self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """See `DataFidelity.prox`."""
        return super().prox(z, self.gamma_scale * gamma, step, memory)

    def adapt_to_fitted_schedule(self) -> Self:
        """Interpret `gamma` in the image domain."""
        return replace(self, gamma_scale=self.fitted_gamma_scale)

    def compute_whitened_residual(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """See `DataFidelity.compute_whitened_residual`. Stripes are part of the noise, so whitening removes them."""
        whitened, residual = super().compute_whitened_residual(x)
        if isinstance(self.solver, ProjectionSolver):
            mask = self.problem.unsaturated_mask
            whitened = self.precision.whiten_residual(self.solver.subtract_structured_noise(residual) * mask, mask)
        return whitened, residual


def get_projection(physics: LinearPhysics) -> Projection | None:
    """Identify the operators of `operators.tomography`.

    Args:
        physics: Any operator.

    Returns:
        `physics` if it is one of them, and otherwise None.
    """
    return physics if isinstance(physics, Projection) else None


def _convert_deepinv_tomography(physics: LinearPhysics, y: Tensor) -> Projection | None:
    """Describe deepinv's unmodified parallel-beam operator as a `Projection`; None for any other operator."""
    if type(physics) is not deepinv.physics.Tomography or physics.fan_beam or {"A", "A_adjoint"} & vars(physics).keys():
        return None
    if any(tensor.requires_grad for tensor in (*physics.buffers(), *physics.parameters())):
        return None
    size = physics.img_width
    angles = physics.radon.theta.detach().cpu().double().deg2rad()
    # deepinv pads the image to its diagonal, unless it is a circle, and rotates it about the middle of the result.
    detector_count = size if physics.radon.circle else math.ceil(math.sqrt(2) * size)
    if y.ndim != 4 or y.shape[2:] != (detector_count, len(angles)):
        return None
    center = (detector_count - 1) / 2
    geometry = ScanGeometry(
        angles=tuple(angles.tolist()),
        detector_count=detector_count,
        center=center,
        size=size,
        axis_position=center - (detector_count // 2 - size // 2),
        support_radius=center if physics.radon.circle else math.inf,
        blur_exponent=2,
    )
    pixel_size = 1 / float(physics.operator_norm) if physics.normalize else 1.0
    return Projection(geometry, has_known_center=False, pixel_size=pixel_size, flat=None, dark=None, nonnegative=None)


def _has_negative_region(values: Tensor, max_fraction: float) -> Tensor:
    """Test whether a local mean of each channel is below `-max_fraction` times the largest; shape (B, C, 1, 1)."""
    means = functional.adaptive_avg_pool2d(values, _LOCAL_MEAN_GRID_SIZE)
    return means.amin((2, 3), keepdim=True) < -max_fraction * means.amax((2, 3), keepdim=True)


class Tomography(Modality[ProjectionOperator]):
    """Line integrals with photon noise, detector stripes and outliers; see `operators.tomography`."""

    min_sigma = 4e-3

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept the operators that `convert_physics` returns."""
        return isinstance(operator, ProjectionOperator)

    @classmethod
    def convert_physics(
        cls, physics: LinearPhysics, y: Tensor | TensorList, like: Tensor
    ) -> tuple[LinearOperator, Tensor] | None:
        """Calibrate `operators.tomography`, or deepinv's parallel-beam `Tomography`, from its measurement."""
        if not isinstance(y, Tensor) or y.is_complex():
            return None
        projection = get_projection(physics) or _convert_deepinv_tomography(physics, y)
        if projection is None:
            return None
        y = y.to(like.device, torch.float64 if y.dtype == torch.float64 else like.dtype)
        return build_projection_operator(projection, y, like, is_transposed=projection is not physics)

    def to_physics_dtype(self, x: Tensor) -> Tensor:
        """Remove the margin for a truncated object, which is not part of the domain of the caller's operator."""
        assert self.operator.output_window is not None
        return x if x.shape[-1] == self.operator.geometry.size else slice_last_axes(x, self.operator.output_window)

    @property
    def supports_cuda_graph(self) -> bool:
        """False, because the operator depends on the measurement, so a graph could not be reused."""
        return False

    def interpolate_missing(self, y: Tensor, missing_mask: Tensor) -> Tensor:
        """Interpolate along the detector."""
        transpose = self.operator.to_data_layout
        return transpose(interpolate_gaps(transpose(y), transpose(missing_mask)))

    def estimate_initial_image(self, y: Tensor) -> Tensor:
        """Use the Tikhonov solution."""
        return self.operator.solve_tikhonov(y)

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Return the independent part of the noise that the calibration estimated."""
        sigma = problem.normalize_sigma(self.operator.estimated_sigma).detach() / contrast
        if (sigma == sigma[:, :1, :1, :1]).all():
            return NoiseEstimate(WhiteNoise(sigma[:, :1, :1, :1]))
        return NoiseEstimate(NoiseMap(sigma))

    def _compute_sigma_map(self, analysis: MeasurementAnalysis) -> Tensor:
        """Return the noise level of each entry, which broadcasts against the data."""
        precision = analysis.precision
        return precision.rms_sigma * (1 if precision.relative_sigma is None else precision.relative_sigma)

    def compute_white_sigma(self, analysis: MeasurementAnalysis) -> Tensor:
        """Return the noise level of a back-projection; see `ProjectionFidelity`."""
        if analysis.precision.relative_sigma is None:
            sigma = super().compute_white_sigma(analysis)
        else:
            sigma = self.operator.compute_typical_sigma(self._compute_sigma_map(analysis))
        return sigma / math.sqrt(self.operator.reference_eigenvalue)

    def get_black_level(self, analysis: MeasurementAnalysis) -> Tensor | None:
        """Return zero attenuation, unless the measurement shows that the image is signed."""
        operator = self.operator
        problem = analysis.problem
        if operator.nonnegative is False:
            return None
        zero = (problem.center - divide_or_zero(problem.offset, problem.scale)).to(problem.y.dtype)
        zero = zero.expand(-1, operator.space.channels, -1, -1)
        if operator.nonnegative:
            return zero
        is_signed = _has_negative_region(
            operator.split_sinograms(operator.errors.cleaned), _MAX_NEGATIVE_SINOGRAM_FRACTION
        )
        # A missing wedge gives the initial image of a non-negative object negative lobes.
        max_fraction = _MAX_NEGATIVE_IMAGE_FRACTION + float(operator.dc_energy_loss)
        is_signed |= _has_negative_region((problem.initial_image - zero) * operator.support_mask, max_fraction)
        # The offset of the image is uncertain if it depends on the estimate of a distant exterior.
        is_signed |= (operator.exterior_projection > 0).any(3, keepdim=True)
        return zero.masked_fill(is_signed, -torch.inf)

    def build_fidelity(self, analysis: MeasurementAnalysis) -> ProjectionFidelity:
        """Weight each ray by its noise, and each detector column by its stripe."""
        operator = self.operator
        gamma_scale = 1 / operator.reference_eigenvalue
        sigma = self.get_assumed_sigma(analysis) / gamma_scale**0.5
        solver: ProxSolver
        if analysis.precision.correlation is None:
            mask = analysis.problem.unsaturated_mask
            solver = operator.build_solver(
                self._compute_sigma_map(analysis), mask, _CONJUGATE_GRADIENT_STEP_COUNT, sigma
            )
        else:
            solver = self.build_correlated_noise_solver(analysis, sigma)
        return ProjectionFidelity(
            problem=analysis.problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            black_level=self.get_black_level(analysis),
            solver=solver,
            gamma_scale=1.0 if analysis.is_annealed else gamma_scale,
            fitted_gamma_scale=gamma_scale,
        )

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Use the ADMM schedule that was fitted for CT, with the prior's step counts, unless the prior is blind."""
        default = prior.get_schedule_model(method_name)
        if method_name != "admm" or prior.needs_noise_injection:
            return default
        return replace(load_tomography_schedule(), steps=default.steps)

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Anneal more slowly if the prior must fill a missing wedge."""
        return (step_count * (1 + _STEPS_PER_WEDGE_FRACTION * self.operator.dc_energy_loss)).round()

    def get_schedule_features(self) -> tuple[Tensor, Tensor]:
        """Return the sampled fraction of the views, and the fraction of the directions in a missing wedge."""
        wedge_fraction = self.operator.dc_energy_loss
        return torch.full_like(wedge_fraction, self.operator.sampled_fraction), wedge_fraction
