"""Post-processing of Poisson data, whose counts determine point sources and flux better than a prior does."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core import divide_or_zero
from ..noise import PoissonGaussian
from ..problem import NormalizedProblem

# The three refinement settings were chosen on simulated spots, star fields and cells.
# Assumed error of a pixel, as a fraction of the intensity that deconvolution moved there.
_RELATIVE_PRIOR_ERROR = 0.22
# More steps would start to fit the noise at the highest frequencies.
_REFINEMENT_STEP_COUNT = 8
_MOMENTUM = 0.8

_OFFSET_STEP_COUNT = 2
# A prior biases the background by at most this fraction of the typical noise level, or of `_MIN_PHOTON_COUNT`.
_MAX_RELATIVE_BACKGROUND_ERROR = 0.2
_MIN_PHOTON_COUNT = 3


def refine_point_sources(
    x: Tensor, problem: NormalizedProblem, noise_model: PoissonGaussian, align_measurement: Callable[[Tensor], Tensor]
) -> Tensor:
    """Move a deconvolved image toward the posterior mean of a Gaussian prior centered on it.

    The prior's standard deviation at a pixel is a fraction of the intensity that deconvolution moved there. It exceeds
    the noise only at bright points, so the rest of the image does not change. Each step is preconditioned by the
    intensity, as in Richardson-Lucy, which makes it stable and local.

    Args:
        x: Estimate in normalized units, shape (B, C, *spatial).
        problem: Supplies the blur `A`, `y` and the mask of valid measurements.
        noise_model: Poisson-Gaussian parameters in normalized units.
        align_measurement: Maps a blurred measurement onto the pixel grid of `x`, without sharpening it.

    Returns:
        The refined estimate, with the shape of `x`.
    """
    blur = problem.operator
    estimate = x.detach()
    blurred = blur.forward(estimate)
    counts_photons = problem.valid_mask & (noise_model.gain > 0)
    weights = divide_or_zero(counts_photons.to(x), noise_model.compute_floored_variance(blurred))
    prior_std = _RELATIVE_PRIOR_ERROR * (estimate - align_measurement(blurred)).abs()
    prior_variance = prior_std.square()
    intensity = (estimate - estimate.amin(blur.space.axes, keepdim=True)).maximum(prior_std)
    curvature = blur.adjoint(weights * blur.forward(intensity).abs()).abs()
    step_size = divide_or_zero(intensity, intensity + prior_variance * curvature)

    correction = torch.zeros_like(x)
    extrapolated = correction
    for _ in range(_REFINEMENT_STEP_COUNT):
        target = prior_variance * blur.adjoint(weights * problem.compute_residual(x + extrapolated))
        previous = correction
        correction = extrapolated.lerp(target, step_size)
        extrapolated = correction.lerp(previous, -_MOMENTUM)
    return x + correction


def enforce_flux_conservation(
    x: Tensor, problem: NormalizedProblem, noise_model: PoissonGaussian, black_level: Tensor
) -> Tensor:
    """Adjust `x` so that `sum(A x)` approximates `sum(y)` in each channel, subject to `x >= black_level`.

    A constant offset is added first, limited to the plausible background error. The remaining flux error is then
    distributed in proportion to the noise variance, so that ringing around a bright source does not bias dim sources.

    Args:
        x: Estimate in normalized units, shape (B, C, *spatial).
        problem: Supplies `A`, `y` and the mask of unsaturated measurements.
        noise_model: Poisson-Gaussian parameters in normalized units.
        black_level: Lower bound per channel; `-inf` where the noise has no Poisson component.

    Returns:
        The corrected estimate, with the shape of `x`.
    """
    axes = problem.operator.space.axes

    def compute_step_length(direction: Tensor, image: Tensor) -> Tensor:
        """Compute the multiple of `direction` that cancels the flux error of `image`, to first order."""
        response = problem.operator.forward(direction * (image >= black_level)) * problem.unsaturated_mask
        residual = problem.compute_residual(image.maximum(black_level))
        return divide_or_zero(residual.sum(axes, keepdim=True), response.sum(axes, keepdim=True))

    counts_photons = black_level.isfinite()
    image_noise = PoissonGaussian(
        gain=noise_model.gain.expand_as(problem.y).mean(axes, keepdim=True),
        read=noise_model.read.expand_as(problem.y).mean(axes, keepdim=True),
        offset=black_level.where(counts_photons, 0),
    )
    variance = counts_photons * image_noise.compute_floored_variance(x.detach())
    typical_sigma = (variance.log().mean(axes, keepdim=True) / 2).exp()
    max_offset = _MAX_RELATIVE_BACKGROUND_ERROR * typical_sigma.maximum(_MIN_PHOTON_COUNT * image_noise.gain)

    offset = torch.zeros_like(max_offset)
    for _ in range(_OFFSET_STEP_COUNT):
        offset = (offset + compute_step_length(torch.ones_like(x), x + offset)).clamp(-max_offset, max_offset)
    x = x + offset
    return (x + variance * compute_step_length(variance, x)).maximum(black_level)
