"""Noise estimates for batches, assembled from the estimators for single images."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import broadcast_per_image
from ._kernel_error import estimate_kernel_error_variance
from ._model_selection import add_kernel_error, estimate_independent_noise, estimate_noise_floor, merge_noise_models
from ._models import CorrelatedNoise, ModulatedNoise, NoiseModel, PoissonGaussian
from ._spectrum_estimate import SpectrumEstimate, estimate_spectrum

# A spectrum is used if it is expected to lower the logarithm of the squared error by more than the first value. A flat
# one only changes the level, which the noise network estimates more precisely, and must reach the second.
_MIN_BENEFIT = 0.03
_MIN_FLAT_BENEFIT = 0.25


@dataclass(frozen=True)
class NoiseEstimate:
    """A noise model in normalized units, with the reliability of its estimation.

    The defaults describe a model that the caller specified.

    Attributes:
        model: The noise model.
        correlation_probability: Per image, the probability that the noise is spatially correlated. Without a spectrum,
            `model` is then the independent noise that substitutes best for it.
        failure_probability: Per image, the probability that texture was mistaken for noise, or the reverse, badly
            enough to degrade the reconstruction.
        is_upper_bound: `model` is white and its level may be far too high, or infinite. The pipeline then refines
            the level from the residual of trial solves.
        independent_model: If `model` has an estimated spectrum, the best model without one; otherwise None.
        is_estimated: The caller specified no noise.
    """

    model: NoiseModel
    correlation_probability: Tensor | float = 0.0
    failure_probability: Tensor | float = 0.0
    is_upper_bound: bool = False
    independent_model: NoiseModel | None = None
    is_estimated: bool = False


def estimate_batch_noise_floor(y: Tensor, weights: Tensor, *, require_smooth_region: bool = False) -> Tensor:
    """Estimate a white noise level from the low-variance regions of each batch element.

    Args:
        y: Normalized data of shape (B, ..., H, W). The last two axes are treated as image planes.
        weights: Zero where an entry is unusable; broadcasts against `y`.
        require_smooth_region: As in `estimate_noise_floor`.

    Returns:
        Standard deviations of shape (B,); infinite where there is no estimate.
    """
    shape = (len(y), -1, *y.shape[-2:])
    pairs = zip(y.reshape(shape), weights.to(y).expand_as(y).reshape(shape), strict=True)
    return torch.stack([estimate_noise_floor(*pair, require_smooth_region=require_smooth_region) for pair in pairs])


def _select_beneficial_spectra(spectra: list[SpectrumEstimate | None]) -> list[SpectrumEstimate | None]:
    """Replace by None each spectrum that is not expected to improve on the model of independent noise."""
    # One image switches the solver of its whole batch, so a larger batch requires more evidence.
    margin = _MIN_BENEFIT * math.log(len(spectra))

    def is_beneficial(spectrum: SpectrumEstimate) -> bool:
        return spectrum.benefit > margin + (_MIN_FLAT_BENEFIT if spectrum.is_flat else _MIN_BENEFIT)

    return [spectrum if spectrum is not None and is_beneficial(spectrum) else None for spectrum in spectra]


def _merge_image_models(models: list[PoissonGaussian], y: Tensor) -> NoiseModel:
    """Combine the independent models of the images or volumes in `y`."""
    merged = merge_noise_models(models)
    return merged.map_parameters(lambda values: values[..., None]) if y.ndim == 5 else merged


def _build_correlated_model(
    models: list[PoissonGaussian], spectra: list[SpectrumEstimate | None], y: Tensor
) -> NoiseModel:
    """Combine the independent `models` of a batch with its `spectra`. An image without one gets a flat spectrum."""
    plane_size = y.shape[-2:]
    powers = []
    envelopes = []
    for image, model, spectrum in zip(y, models, spectra, strict=True):
        variance = model.compute_variance(image.flatten(1, -2)).mean()
        if spectrum is None:
            powers.append(variance.expand(plane_size))
            envelopes.append(model)
        else:
            powers.append(spectrum.evaluate(plane_size).to(y) + spectrum.kernel_error)
            envelopes.append(spectrum.fit_envelope(model, variance, powers[-1].mean()))
    envelope = _merge_image_models(envelopes, y)
    if all(spectrum is None or spectrum.is_flat for spectrum in spectra):
        return envelope
    power = torch.stack(powers).view(len(y), *[1] * (y.ndim - 3), *plane_size).expand(-1, 1, *y.shape[2:])
    return CorrelatedNoise(power) if envelope.is_white else ModulatedNoise(power, envelope)


def _estimate_single_image(
    image: Tensor, gains: Tensor, psf: Tensor | None, is_periodic: bool
) -> tuple[PoissonGaussian, SpectrumEstimate | None, Tensor]:
    """Return the independent model with the kernel error, the spectrum, and the probabilities of the noise network."""
    kernel = psf if image.ndim == 3 else None
    model, probabilities = estimate_independent_noise(image, gains, kernel, psf is not None)
    spectrum = estimate_spectrum(image, gains, kernel, psf is not None, model)
    if spectrum is None or kernel is None:
        return model, spectrum, probabilities
    usable = (gains != 0).to(image)
    noise_spectrum = None if spectrum.is_flat else spectrum.evaluate
    variances = model.compute_variance(image)
    leakage = estimate_kernel_error_variance(image, kernel, is_periodic, variances, noise_spectrum, usable)
    spectrum = spectrum._replace(kernel_error=spectrum.kernel_error.maximum(leakage))
    return add_kernel_error(model, image, usable, kernel, spectrum.kernel_error), spectrum, probabilities


def estimate_batch_image_noise(
    y: Tensor, weights: Tensor, psf: Tensor | None, *, is_periodic: bool, has_camera_prior: bool = False
) -> NoiseEstimate:
    """Estimate the noise model of a batch of real images or volumes.

    Each image gets a model of independent noise, and then a spectrum. The spectrum is used where it is expected to
    improve the reconstruction.

    Args:
        y: Normalized data of shape (B, C, H, W) or (B, C, D, H, W).
        weights: The mask's gain at each entry, zero where it is unusable; broadcasts against `y`.
        psf: The blur kernels, shape (B or 1, C or 1, ...), or None. Their error is included in the noise.
        is_periodic: The blur wraps around the image border.
        has_camera_prior: A prior that knows the noise of a color camera is available, so that noise needs no spectrum.

    Returns:
        The simplest model that describes every image.
    """
    models = []
    spectra = []
    probabilities = []
    for index, (image, gains) in enumerate(zip(y, weights.to(y).expand_as(y), strict=True)):
        image_psf = None if psf is None else psf.expand(len(y), *psf.shape[1:])[index]
        model, spectrum, image_probabilities = _estimate_single_image(image, gains, image_psf, is_periodic)
        if spectrum is not None and has_camera_prior and spectrum.is_camera_noise and image_probabilities[0] > 0.5:
            spectrum = None
        models.append(model)
        spectra.append(spectrum)
        probabilities.append(image_probabilities)

    correlation_probability, failure_probability = torch.stack(probabilities, dim=1)
    estimate = NoiseEstimate(
        model=_merge_image_models(models, y),
        correlation_probability=broadcast_per_image(correlation_probability, y),
        failure_probability=broadcast_per_image(failure_probability, y),
    )
    spectra = _select_beneficial_spectra(spectra)
    if all(spectrum is None for spectrum in spectra):
        return estimate
    return replace(estimate, model=_build_correlated_model(models, spectra, y), independent_model=estimate.model)
