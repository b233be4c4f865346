"""Denoising losses.

Each loss makes all its random draws immediately and returns a `LossTerm`, which runs the network when it is called.

A network that always receives the true noise level learns to ignore it, and then fails inside the solvers, where
`sigma` sets the strength of the prior. So a fifth of each batch is *mismatched*: its actual noise level differs from
the specified one, and its target is what the specified level calls for.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..operators import Space
from ..priors import WNE, Statistics
from ..runtime import use_mixed_precision
from ..samplers import rms
from ._patches import Patches
from ._random import draw_normal_like
from ._trainer import LossTerm

# Probability that the denoiser receives no noise level for a batch.
_BLIND_PROBABILITY = 0.2
# One patch in this many is mismatched.
_PATCHES_PER_MISMATCH = 5
# A specified level within this factor of the actual one is treated as an inexact estimate, not as a request.
_SIGMA_TOLERANCE_FACTOR = 1.15
# The floor of the log error, as a fraction of the typical squared error at the patch's noise level.
_ERROR_FLOOR_FRACTION = 0.3


class _NoiseLevels(NamedTuple):
    """The noise standard deviations of a batch, each of shape (B, 1, 1, 1) or (B, 1, H, W).

    Attributes:
        specified: The level that the denoiser receives.
        actual: The level of the white noise in the input.
        mismatch_count: The two differ for this many patches at the start of the batch. None for a blind batch.
    """

    specified: Tensor
    actual: Tensor
    mismatch_count: int | None


def log_mse_loss(estimate: Tensor, target: Tensor, floor: Tensor | float) -> Tensor:
    """Compute `mean(log(MSE + floor))` over patches. The logarithm gives all noise levels equal weight.

    Args:
        estimate: Shape (B, C, H, W).
        target: Shape (B, C, H, W).
        floor: A number or shape (B, 1, 1, 1), in squared image units. It prevents flat patches, whose error can
            approach zero, from dominating.

    Returns:
        The scalar loss.
    """
    return ((estimate - target).square().mean((1, 2, 3), keepdim=True) + floor).log().mean()


def _compute_denoising_loss(
    denoiser: nn.Module, noisy: Tensor, target: Tensor, floor: Tensor, **denoiser_arguments: object
) -> Tensor:
    """Run `denoiser` in mixed precision and return the `log_mse_loss` of its output."""
    with use_mixed_precision(noisy.device):
        estimate = denoiser(noisy, **denoiser_arguments)
    return log_mse_loss(estimate, target, floor)


def _compute_sigma_mismatch_loss(
    denoiser: WNE,
    noisy: Tensor,
    target: Tensor,
    floor: Tensor,
    actual_sigma: Tensor,
    extra_noise: Tensor,
    *,
    sigma: Tensor,
    statistics: Statistics,
) -> Tensor:
    """Return the denoising loss with new targets for the mismatched patches, the first `len(extra_noise)`.

    Where `sigma` is too high, the target is the denoiser's output for an input with that much noise, which is
    simulated with the standard normal `extra_noise`. Where it is too low, the target retains the remaining noise.
    """
    count = len(extra_noise)
    mismatched = noisy[:count]
    specified = sigma[:count]
    actual = actual_sigma[:count]
    reference_sigma = actual.maximum(specified / _SIGMA_TOLERANCE_FACTOR)
    with torch.no_grad(), use_mixed_precision(noisy.device):
        missing_sigma = (reference_sigma.square() - actual.square()).sqrt()
        reference = denoiser(mismatched + missing_sigma * extra_noise, reference_sigma)
    retained_fraction = (1 - (_SIGMA_TOLERANCE_FACTOR * specified / actual).square()).relu()
    target = torch.cat([reference.lerp(mismatched, retained_fraction), target[count:]])
    return _compute_denoising_loss(denoiser, noisy, target, floor, sigma=sigma, statistics=statistics)


def _draw_relative_sigma(patches: Patches, rng: np.random.Generator) -> Tensor:
    """Draw (B, 1, 1, 1) noise levels, from 0.001 to 8 times each scene's standard deviation."""
    relative_sigma = 0.4 * (1.1 * draw_normal_like(patches.std, rng)).exp()
    is_low_noise = draw_normal_like(patches.std, rng) > 1
    return torch.where(is_low_noise, 0.06 * relative_sigma, relative_sigma).clamp(0.001, 8)


def _apply_random_bandpass(noise: Tensor, rng: np.random.Generator) -> Tensor:
    """Filter (B, C, H, W) noise with a random isotropic Gaussian passband of unit peak gain."""
    space = Space(noise.shape[1], tuple(noise.shape[2:]))
    frequency = space.compute_radial_frequency(noise)
    center_frequency = rng.uniform(0.03, 0.35)
    bandwidth = rng.uniform(0.04, 0.15)
    response = (-((frequency - center_frequency) / bandwidth).square() / 2).exp()
    return space.ifft(space.fft(noise) * response)


def _estimate_typical_mse(sigma: Tensor, patches: Patches) -> Tensor:
    """Approximate the mean squared error that a trained denoiser leaves at noise level `sigma`."""
    return sigma.square() / (1 + 22 * sigma / patches.std)


def _draw_mismatch_count(denoiser: WNE, patches: Patches, rng: np.random.Generator) -> int | None:
    """Return the number of mismatched patches of a batch, or None if the batch is to be denoised blind."""
    if denoiser.blind:
        return None
    if rng.random() < _BLIND_PROBABILITY and not denoiser.adapter.needs_sigma:
        return None
    return len(patches.std) // _PATCHES_PER_MISMATCH


def _build_denoising_term(
    denoiser: WNE, noisy: Tensor, levels: _NoiseLevels, floor: Tensor, patches: Patches, rng: np.random.Generator
) -> LossTerm:
    """Build the loss term for recovering the last exposure of `patches` from `noisy`."""
    # At inference the wrapper normalizes by the statistics of a whole image, which can differ much from a patch's.
    mean_shift, log_std_factor = 0.3 * draw_normal_like(patches.std.expand(2, -1, -1, -1, -1), rng)
    statistics = Statistics(
        mean=patches.mean + mean_shift * patches.std,
        std=patches.std.hypot(rms(levels.actual)) * log_std_factor.exp(),
    )
    target = patches.exposures[-1]
    count = levels.mismatch_count
    if not count:
        sigma = None if count is None else levels.specified
        return partial(_compute_denoising_loss, denoiser, noisy, target, floor, sigma=sigma, statistics=statistics)
    # The mismatched targets are outputs of the denoiser itself, so their error can be arbitrarily small.
    raised_floor = floor + _estimate_typical_mse(rms(levels.specified), patches)
    return partial(
        _compute_sigma_mismatch_loss,
        denoiser,
        noisy,
        target,
        torch.cat([raised_floor[:count], floor[count:]]),
        levels.actual,
        draw_normal_like(noisy[:count], rng),
        sigma=levels.specified,
        statistics=statistics,
    )


def _add_noise(
    images: Tensor, existing_sigma: Tensor, added_sigma: Tensor, mismatch_count: int | None, rng: np.random.Generator
) -> tuple[Tensor, _NoiseLevels]:
    """Add Gaussian noise of level `added_sigma`, or of a random multiple of it to the mismatched patches."""
    mismatched = slice(mismatch_count or 0)
    factor = torch.ones_like(added_sigma)
    factor[mismatched] = (1.3 * draw_normal_like(added_sigma, rng)[mismatched] - 0.8).exp().clamp_max(3)
    noise = draw_normal_like(images, rng)
    actual_sigma = existing_sigma.hypot(factor * added_sigma)
    if mismatch_count and rng.random() < 0.5:
        # The error after a data step is band-limited: it has no white component that would reveal its level.
        noise[mismatched] = _apply_random_bandpass(noise[mismatched], rng)
        actual_sigma[mismatched] = existing_sigma[mismatched]
        factor = factor.sqrt().clamp_max(1)
    specified_sigma = existing_sigma.hypot(added_sigma)
    levels = _NoiseLevels(specified=specified_sigma, actual=actual_sigma, mismatch_count=mismatch_count)
    return images.addcmul(factor * added_sigma, noise), levels


def supervised_loss(denoiser: WNE, patches: Patches, rng: np.random.Generator) -> LossTerm:
    """Build the loss for removing Gaussian noise of a wide range of levels from clean patches.

    Args:
        denoiser: The model to train.
        patches: Clean patches, with one exposure.
        rng: The source of the noise and its levels.

    Returns:
        A term that computes the mean log squared error.
    """
    (clean,) = patches.exposures
    sigma = _draw_relative_sigma(patches, rng) * patches.std
    mismatch_count = _draw_mismatch_count(denoiser, patches, rng)
    noisy, levels = _add_noise(clean, torch.zeros_like(sigma), sigma, mismatch_count, rng)
    floor = _ERROR_FLOOR_FRACTION * _estimate_typical_mse(sigma, patches)
    return _build_denoising_term(denoiser, noisy, levels, floor, patches, rng)


def sensor_loss(
    denoiser: WNE, patches: Patches, noisy: Tensor, estimated_sigma: Tensor, rng: np.random.Generator
) -> LossTerm:
    """Build the loss for removing noise that the caller has simulated, such as that of a camera.

    Args:
        denoiser: The model to train.
        patches: Clean patches, with one exposure.
        noisy: The same patches with noise, shape (B, C, H, W).
        estimated_sigma: An estimate of the noise standard deviation, shape (B, 1, 1, 1) or (B, 1, H, W).
        rng: The source of the random perturbations.

    Returns:
        A term that computes the mean log squared error.
    """
    mismatch_count = _draw_mismatch_count(denoiser, patches, rng)
    mismatched = slice(mismatch_count or 0)
    factor = torch.ones_like(patches.std)
    factor[mismatched] = (0.8 * draw_normal_like(factor, rng)[mismatched] + 0.4).exp()
    levels = _NoiseLevels(specified=factor * estimated_sigma, actual=estimated_sigma, mismatch_count=mismatch_count)
    noise_rms = rms(noisy - patches.exposures[0]).hypot(0.005 * patches.std)
    floor = _ERROR_FLOOR_FRACTION * _estimate_typical_mse(noise_rms, patches)
    return _build_denoising_term(denoiser, noisy, levels, floor, patches, rng)


def noise2noise_loss(denoiser: nn.Module, patches: Patches) -> LossTerm:
    """Build the Noise2Noise loss (Lehtinen et al., ICML 2018): predict one noisy exposure from another.

    Args:
        denoiser: The model to train. It receives no noise level, and sees only that of the exposures.
        patches: Patches with two exposures whose noise is independent.

    Returns:
        A term that computes the mean log squared error.
    """
    noisy, target = patches.exposures
    floor = (1e-3 * patches.std).square()
    return partial(_compute_denoising_loss, denoiser, noisy, target, floor)


def augmented_noise2noise_loss(denoiser: WNE, patches: Patches, rng: np.random.Generator) -> LossTerm:
    """Build the Noise2Noise loss with Gaussian noise added to half of the inputs.

    The denoiser thus learns every noise level above that of the exposures. The noise of the target remains
    independent of the input, which is the only requirement of Noise2Noise.

    Args:
        denoiser: The model to train.
        patches: Patches with two exposures whose noise is independent.
        rng: The source of the added noise and its levels.

    Returns:
        A term that computes the mean log squared error.
    """
    first_exposure, second_exposure = patches.exposures
    min_sigma = 1e-3 * patches.std
    existing_sigma = (rms(first_exposure - second_exposure) / 2**0.5).maximum(min_sigma)
    augmentation_mask = draw_normal_like(existing_sigma, rng) > 0
    added_sigma = augmentation_mask * 1.5 * _draw_relative_sigma(patches, rng) * patches.std
    mismatch_count = _draw_mismatch_count(denoiser, patches, rng)
    noisy, levels = _add_noise(first_exposure, existing_sigma, added_sigma, mismatch_count, rng)
    # Only the targets of the mismatched patches are free of noise. Its variance is added, or they would dominate.
    count = mismatch_count or 0
    floor = torch.cat([existing_sigma[:count], min_sigma[count:]]).square()
    return _build_denoising_term(denoiser, noisy, levels, floor, patches, rng)
