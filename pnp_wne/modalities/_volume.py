"""Three-dimensional deconvolution, as in fluorescence microscopy."""

from torch import Tensor

from ..operators import (
    BoundConstrainedFidelity,
    BoundConstrainedSolver,
    CirculantMatrix,
    Convolution,
    DataFidelity,
    LinearOperator,
    broadcast_per_image,
)
from ..priors import Prior
from ..samplers import ScheduleModel
from ._analysis import MeasurementAnalysis
from ._deconvolution import Deconvolution

# The denoiser covers this many voxels beyond the measurement. On simulated specimens 4 loses 0.3 dB, and more gains
# nothing.
_DENOISED_MARGIN = 8


class VolumeDeconvolution(Deconvolution):
    """The model `y = psf * x + noise` in three dimensions."""

    # The volume schedules were fitted down to this level, and their short data steps cannot follow a lower one.
    min_sigma = 0.008

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept 3-D blurs that preserve the mean."""
        return super().accepts_operator(operator) and operator.space.rank == 3 and operator.has_image_domain_output

    def build_fidelity(self, analysis: MeasurementAnalysis) -> DataFidelity:
        """Impose the black level inside the data step, which makes the missing cone far better posed."""
        is_correlated = analysis.precision.correlation is not None
        if is_correlated or not analysis.is_annealed or not isinstance(self.operator, Convolution):
            return super().build_fidelity(analysis)
        problem = analysis.problem
        weights = problem.valid_mask.to(problem.y)
        if analysis.weighting.data_weights is not None:
            weights = weights * analysis.weighting.data_weights
        black_level = self.get_black_level(analysis)
        return BoundConstrainedFidelity(
            problem=problem,
            noise_model=analysis.noise.model,
            precision=analysis.precision,
            black_level=black_level,
            solver=BoundConstrainedSolver(self.operator, problem.y, weights, problem.saturated_mask, black_level),
        )

    def compute_assumed_covariance(self, analysis: MeasurementAnalysis, sigma: Tensor) -> CirculantMatrix:
        """Raise the covariance by the factor by which its low-power frequencies widen the passband of the data step.

        The volume schedules weight the data heavily, because with white noise few frequencies pass. If more do, the
        denoiser receives more noise than its `sigma`. On simulated specimens the factor gains up to 7 dB.
        """
        covariance = super().compute_assumed_covariance(analysis, sigma)
        gram = self.approximate_gram_matrix(analysis.problem.y)

        def compute_passband_fraction(noise_power: Tensor | float) -> Tensor:
            response = gram.eigenvalues / (gram.eigenvalues + noise_power)
            return gram.replace_eigenvalues(response).compute_mean_eigenvalue()

        factor = (compute_passband_fraction(covariance.eigenvalues) / compute_passband_fraction(1)).clamp_min(1)
        return covariance.replace_eigenvalues(broadcast_per_image(factor, sigma) * covariance.eigenvalues)

    def get_prior_domain(self) -> str:
        """Use the prior for microscopy volumes, whatever the noise, unless the volume is RGB."""
        domain = super().get_prior_domain()
        return "volume" if domain == "grey" else domain

    def get_denoiser_window(self) -> tuple[slice, ...] | None:
        """Exclude the part of the unknown boundary that is far from the measurement."""
        size = self.operator.space.size
        measured_window = self.operator.output_window or tuple(
            slice((length - measured_length) // 2, (length + measured_length) // 2)
            for length, measured_length in zip(size, self._convolution.output_shape, strict=True)
        )
        window = tuple(
            slice(max(0, span.start - _DENOISED_MARGIN), min(length, span.stop + _DENOISED_MARGIN))
            for span, length in zip(measured_window, size, strict=True)
        )
        return None if window == tuple(slice(0, length) for length in size) else window

    def get_schedule_model(self, prior: Prior, method_name: str) -> ScheduleModel:
        """Use the schedule that was fitted on volumes."""
        return prior.get_schedule_model(method_name, for_volumes=True)

    def get_schedule_features(self) -> tuple[Tensor, Tensor]:
        """Use the mean eigenvalue of a 2-D kernel of the same width."""
        mean_eigenvalue, dc_energy_loss = super().get_schedule_features()
        return mean_eigenvalue ** (2 / 3), dc_energy_loss
