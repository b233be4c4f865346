"""Linear operators with no recognized structure, such as deepinv's tomography and compressed sensing."""

import torch
from torch import Tensor

from ..operators import (
    ConjugateGradientSolver,
    GenericOperator,
    LinearOperator,
    NoiseEstimate,
    NormalizedProblem,
    WhiteNoise,
    apply_ramp,
    broadcast_per_image,
    compute_circulant_spectrum,
    estimate_batch_noise_floor,
)
from ._modality import Modality

# After preconditioning, the eigenvalues extend to about the mean eigenvalue of A'A, and the number of conjugate
# gradient steps grows with its square root. This is the number for a mean eigenvalue of 1, before clamping.
_CONJUGATE_GRADIENT_STEP_SCALE = 60
_MIN_CONJUGATE_GRADIENT_STEP_COUNT = 3
_MAX_CONJUGATE_GRADIENT_STEP_COUNT = 12

_MIN_LENGTH_FOR_NOISE_FLOOR = 12
# A noise floor from a smaller fraction of the entries can be too low, by up to the ratio of the two fractions.
_MIN_RELIABLE_OBSERVED_FRACTION = 0.5
# On validation images, scattered samples gain from 50% more annealing steps and smoothing operators do not.
# This range of the mean eigenvalue separates the two.
_SCATTERED_SAMPLING_RANGE = (0.04, 0.08)


class Generic(Modality[GenericOperator]):
    """Any linear deepinv physics, which is known only through calls of `A` and `A_adjoint`."""

    @classmethod
    def accepts_operator(cls, operator: LinearOperator) -> bool:
        """Accept operators for which no fast path was found."""
        return isinstance(operator, GenericOperator)

    def estimate_noise(self, problem: NormalizedProblem, contrast: Tensor | float) -> NoiseEstimate:
        """Bound the noise by the smoothest patches of the data, as in a sinogram, a blurred image or k-space.

        Signal can only add to the variance of a patch, so the lowest level among stacked measurements is the bound.
        """
        y = problem.y.detach() / contrast
        bound = y.new_full((len(y),), torch.inf)
        components = self.operator.operator.split_components(y)
        masks = self.operator.operator.split_components(problem.valid_mask.expand_as(y))
        for component, mask in zip(components, masks, strict=True):
            if component.ndim > 2 and min(component.shape[-2:]) >= _MIN_LENGTH_FOR_NOISE_FLOOR:
                observed_fraction = mask.to(y).flatten(1).mean(1)
                margin = (_MIN_RELIABLE_OBSERVED_FRACTION / observed_fraction).clamp_min(1)
                bound = bound.minimum(margin * estimate_batch_noise_floor(component, mask, require_smooth_region=True))
        return NoiseEstimate(WhiteNoise(broadcast_per_image(bound, y)), is_upper_bound=True)

    def get_measurement_size(self, y: Tensor) -> tuple[int, ...]:
        """Return the spatial size of the caller's measurement, of which `y` is the flattened form."""
        (shape,) = self.operator.operator.shapes
        return tuple(shape[1:])

    def build_iterative_solver(self) -> ConjugateGradientSolver:
        """Minimize the calls of the operator, with a circulant preconditioner and full reorthogonalization."""
        step_limits = (_CONJUGATE_GRADIENT_STEP_SCALE * self.operator.mean_eigenvalue.detach().sqrt()).round()
        step_limits = step_limits.clamp(_MIN_CONJUGATE_GRADIENT_STEP_COUNT, _MAX_CONJUGATE_GRADIENT_STEP_COUNT)
        return ConjugateGradientSolver(
            self.operator,
            step_count=int(step_limits.max()),
            step_limits=step_limits,
            normal_spectrum=compute_circulant_spectrum(self.operator),
            reorthogonalize=True,
        )

    def adjust_step_count(self, step_count: Tensor) -> Tensor:
        """Anneal more slowly if the operator takes scattered samples."""
        return (step_count * (1 + apply_ramp(self.operator.mean_eigenvalue, *_SCATTERED_SAMPLING_RANGE) / 2)).round()
