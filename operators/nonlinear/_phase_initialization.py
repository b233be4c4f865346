"""A first solution of `amplitude = |B x| + noise` under a smoothness prior, which needs no denoiser."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import (
    average_per_image,
    compute_masked_rms,
    divide_or_zero,
    generate_probe_noise,
    norm,
    sum_per_image,
    to_channels,
    to_complex,
)
from ..linear import GenericOperator

_FIT_STEP_COUNT = 50
_MOMENTUM = 0.85
_POWER_ITERATION_COUNT = 30
_SPECTRAL_SMOOTHING_WEIGHT = 0.1
# The prior's RMS difference of adjacent pixels, relative to the RMS of the image: for the fits from a constant image,
# and for the fit from the spectral estimate, which must also represent rough objects.
_SMOOTH_GRADIENT_RMS = 0.3
_ROUGH_GRADIENT_RMS = 0.8
# A complex image must predict better than a real one by this many standard errors.
_STANDARD_ERROR_COUNT = 2

# The held-out entries are the smaller fraction of a large measurement, and at most the larger fraction of a small one.
_HELD_OUT_FRACTION_RANGE = (1 / 64, 1 / 10)
_HELD_OUT_COUNT = 512
_HELD_OUT_SEED = 8


def select_held_out_entries(y: Tensor) -> Tensor:
    """Choose the pseudo-random entries of a flattened measurement (B, 1, ..., M) that only validate a solution."""
    min_fraction, max_fraction = _HELD_OUT_FRACTION_RANGE
    fraction = min(max(_HELD_OUT_COUNT / y.shape[-1], min_fraction), max_fraction)
    is_held_out: Tensor = torch.special.ndtr(generate_probe_noise(y.shape[1:], y, _HELD_OUT_SEED)) < fraction
    return is_held_out


class PhaseFit(NamedTuple):
    """A solution of `AmplitudeProblem`.

    Attributes:
        x: The image in the space of `B`.
        amplitude: `|B x|`, with the shape of the data.
        is_real: The image was constrained to be real.
    """

    x: Tensor
    amplitude: Tensor
    is_real: bool


class AmplitudeProblem:
    """Minimizes `| |B x| - amplitude |^2 / sigma^2 + |grad x|^2 / tau^2` by accelerated proximal gradient steps.

    `sigma` is the RMS residual of the current iterate, so the fit proceeds from coarse to fine by itself. Without the
    prior and the momentum, the steps are the alternating projections of Gerchberg and Saxton.

    Args:
        operator: The unit-norm linear operator `B`.
        amplitude: The square root of the intensities, with an RMS near 1 and zeros at invalid entries; (B, 1, ..., M).
        training_mask: True at the entries to fit.
        validation_mask: True at the entries by which the fits are compared.
    """

    def __init__(
        self, operator: GenericOperator, amplitude: Tensor, training_mask: Tensor, validation_mask: Tensor
    ) -> None:
        """Derive the RMS of the image from the energy of the data."""
        self._operator = operator
        self._amplitude = amplitude
        self._training_mask = training_mask
        self._validation_mask = validation_mask
        space = operator.space
        probe = generate_probe_noise(space.shape, amplitude)
        gain = norm(self._compute_amplitude(probe)) / self._compute_image_rms(probe)
        self._image_rms = norm(amplitude) / gain
        frequencies = space.compute_frequencies(amplitude)
        self._laplacian_spectrum = sum((2 * torch.sin(math.pi * values)).square() for values in frequencies)

    def _compute_image_rms(self, x: Tensor) -> Tensor:
        """Compute the RMS modulus of real or complex images."""
        return (average_per_image(x.square()) * (2 if self._operator.operator.space.is_complex else 1)).sqrt()

    def _split_field(self, field: Tensor) -> Tensor:
        """View flattened real or complex data as (B, 1, ..., 1 or 2, M)."""
        return torch.unflatten(field, -1, (-1, self._amplitude.shape[-1]))

    def _compute_amplitude(self, x: Tensor) -> Tensor:
        """Compute `|B x|`."""
        return self._split_field(self._operator.forward(x)).square().sum(-2).sqrt()

    def _smooth_image(self, x: Tensor, weight: Tensor) -> Tensor:
        """Apply the prox of `weight/2 |grad x|^2` with a periodic boundary."""
        space = self._operator.space
        return space.ifft(space.fft(x) / (1 + weight * self._laplacian_spectrum))

    def _remove_imaginary_part(self, x: Tensor) -> Tensor:
        """Project onto the real images."""
        return to_channels(x[:, 0::2] + 0j) if self._operator.operator.space.is_complex else x

    def _remove_global_phase(self, x: Tensor) -> Tensor:
        """Multiply by the unit complex number that makes each image as real as possible, with a positive mean."""
        if self._operator.operator.space.is_complex:
            image = to_complex(x)
            x = to_channels(image * torch.exp(-0.5j * sum_per_image(image.square()).angle()))
        return x.where(sum_per_image(self._remove_imaginary_part(x)) >= 0, -x)

    def _fit_image(self, x: Tensor, gradient_rms: float, *, is_real: bool) -> PhaseFit:
        """Iterate from `x`, with `tau` as `gradient_rms` times the RMS of the image."""
        prior_variance = (gradient_rms * self._image_rms).square()
        x = self._remove_imaginary_part(x) if is_real else x
        previous_x = x
        for _ in range(_FIT_STEP_COUNT):
            point = previous_x.lerp(x, 1 + _MOMENTUM)
            field = self._split_field(self._operator.forward(point))
            amplitude = field.square().sum(-2).sqrt()
            residual = (self._amplitude - amplitude) * self._training_mask
            step = self._operator.adjoint((field * divide_or_zero(residual, amplitude).unsqueeze(-2)).flatten(-2))
            weight = divide_or_zero(compute_masked_rms(residual, self._training_mask).square(), prior_variance)
            previous_x = x
            x = self._smooth_image(point + (self._remove_imaginary_part(step) if is_real else step), weight)
        return PhaseFit(x=x, amplitude=self._compute_amplitude(x), is_real=is_real)

    def _scale_to_data(self, x: Tensor) -> Tensor:
        """Give `x` the RMS that the energy of the data implies."""
        return divide_or_zero(x * self._image_rms, self._compute_image_rms(x))

    def _estimate_spectral_image(self) -> Tensor:
        """Compute the leading eigenvector of `B' T B` by power iteration, where `T` increases with the intensity.

        See Candes, Li and Soltanolkotabi, IEEE TIT 2015. `T` is bounded, and negative below the mean intensity, as in
        Luo, Alghamdi and Lu, IEEE TSP 2019.
        """
        intensity = self._amplitude.square()
        mean_intensity = average_per_image(intensity)
        weights = divide_or_zero(intensity - mean_intensity, intensity + mean_intensity) * self._training_mask
        x = generate_probe_noise(self._operator.space.shape, intensity, seed=1)
        for _ in range(_POWER_ITERATION_COUNT):
            field = self._split_field(self._operator.forward(x))
            # The shift by the identity makes the largest eigenvalue also the largest in magnitude.
            x = x + 2 * self._operator.adjoint((weights.unsqueeze(-2) * field).flatten(-2))
            x = self._scale_to_data(self._smooth_image(x, x.new_tensor(_SPECTRAL_SMOOTHING_WEIGHT)))
        return x

    def _compute_validation_errors(self, fit: PhaseFit) -> Tensor:
        """Return the squared residuals at the held-out entries, and zeros elsewhere."""
        return (self._amplitude - fit.amplitude).square() * self._validation_mask

    def _select_better_fit(self, fit: PhaseFit, alternative: PhaseFit) -> PhaseFit:
        """Take, for each image, the fit with the lower validation error."""
        is_better = (
            sum_per_image(self._compute_validation_errors(alternative) - self._compute_validation_errors(fit)) < 0
        )
        return fit._replace(
            x=alternative.x.where(is_better, fit.x), amplitude=alternative.amplitude.where(is_better, fit.amplitude)
        )

    def _is_significantly_better(self, fit: PhaseFit, alternative: PhaseFit) -> bool:
        """Test whether `fit` has the lower validation error in any image, by a paired test."""
        gains = self._compute_validation_errors(alternative) - self._compute_validation_errors(fit)
        return bool((sum_per_image(gains) > _STANDARD_ERROR_COUNT * norm(gains)).any())

    @torch.no_grad()
    def find_best_fit(self, start: Tensor | None, *, may_be_real: bool) -> PhaseFit:
        """Fit real and complex images from several initial ones, and keep what predicts the held-out entries best.

        Args:
            start: The only initial image to try, in the space of `B`. By default, a constant and a spectral estimate.
            may_be_real: Also try real images if `B` acts on complex ones. They are chosen only for a whole batch.

        Returns:
            The fit. Without `start`, its global phase makes it as real and positive as possible.
        """
        is_complex = self._operator.operator.space.is_complex
        initial_image = start
        if initial_image is None:
            initial_image = self._scale_to_data(self._remove_imaginary_part(torch.ones_like(self._operator.probe)))
        fit = self._fit_image(initial_image, _SMOOTH_GRADIENT_RMS, is_real=not is_complex)
        if start is None:
            spectral_fit = self._fit_image(self._estimate_spectral_image(), _ROUGH_GRADIENT_RMS, is_real=not is_complex)
            fit = self._select_better_fit(fit, spectral_fit)
            fit = fit._replace(x=self._remove_global_phase(fit.x))
        if not (is_complex and may_be_real):
            return fit
        real_fit = self._fit_image(initial_image, _SMOOTH_GRADIENT_RMS, is_real=True)
        if self._is_significantly_better(fit, real_fit):
            # A real image with both signs is not reached from a constant.
            real_fit = self._select_better_fit(real_fit, self._fit_image(fit.x, _SMOOTH_GRADIENT_RMS, is_real=True))
        return fit if self._is_significantly_better(fit, real_fit) else real_fit
