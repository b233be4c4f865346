"""Simulated fluorescence microscopy: bright structures on a dark background, haze, and Poisson-Gaussian noise."""

from typing import NamedTuple

import numpy as np
import torch
from batch_operations import to_batch_tensor
from torch import Tensor
from torch.nn import functional

from pnp_wne.samplers import rms
from pnp_wne.training import Patches, create_torch_generator, draw_normal_like, draw_smooth_noise_like


class PhotonMeasurement(NamedTuple):
    """A noisy exposure of a batch of patches.

    Attributes:
        noisy: Shape (B, C, H, W), in the units of the clean patches.
        estimated_sigma: A (B, 1, H, W) map of the noise standard deviation, as inexact as the one `solve` estimates.
    """

    noisy: Tensor
    estimated_sigma: Tensor


def _apply_box_blur(x: Tensor, radius: int) -> Tensor:
    """Average (B, C, H, W) patches over square windows of `2 * radius + 1` pixels."""
    return functional.avg_pool2d(x, 2 * radius + 1, 1, radius, count_include_pad=False)


def _smooth_patches(x: Tensor) -> Tensor:
    """Apply a 5 x 5 triangular filter, as two box filters."""
    return _apply_box_blur(_apply_box_blur(x, 1), 1)


def convert_to_specimens(patches: Patches, rng: np.random.Generator) -> Patches:
    """Raise the contrast of all patches, and reduce 60% of them to smooth, bright structures on black.

    Args:
        patches: Clean, non-negative patches.
        rng: The source of all random choices.

    Returns:
        Patches in [0, 1], with the statistics of each patch in place of those of its scene.
    """
    (x,) = patches.exposures
    count = len(x)
    has_dark_background = rng.random(count) < 0.6
    relative_threshold, exponent, smoothing_weight = to_batch_tensor(
        [
            has_dark_background * rng.uniform(0.6, 1.3, count),
            rng.uniform(1, 2.2, count),
            has_dark_background * rng.uniform(0, 1.5, count).clip(0, 1),
        ],
        x,
    )
    x = (x - relative_threshold * x.mean((1, 2, 3), keepdim=True)).relu()
    x = (x / x.amax((1, 2, 3), keepdim=True).clamp_min(0.02)).pow(exponent)
    x = x.lerp(_smooth_patches(x), smoothing_weight)
    std, mean = torch.std_mean(x, (1, 2, 3), keepdim=True)
    return Patches(exposures=x[None], mean=mean, std=std.clamp_min(0.03))


def add_haze(patches: Patches, rng: np.random.Generator) -> Patches:
    """Add out-of-focus light and a uniform background to half of the patches.

    Args:
        patches: Clean, non-negative patches.
        rng: The source of all random choices.

    Returns:
        The hazy patches, with approximately updated statistics.
    """
    (x,) = patches.exposures
    count = len(x)
    haze, background = to_batch_tensor(rng.random((2, count)) ** 2 * (rng.random(count) < 0.5), x)
    defocused = x
    for radius in rng.integers(2, 8, 3).tolist():
        defocused = _apply_box_blur(defocused, radius)
    hazy = x.lerp(defocused, 0.6 * haze) + 1.5 * background * patches.mean
    return Patches(exposures=hazy[None], mean=patches.mean * (1 + 1.5 * background), std=patches.std * (1 - 0.3 * haze))


class _Detector(NamedTuple):
    """The parameters of one detector for each patch, each of shape (B, 1, 1, 1).

    Attributes:
        relative_sigma: The noise standard deviation at the scene's mean, divided by the scene's standard deviation.
        read_variance_ratio: The read-noise variance, divided by the shot-noise variance at the scene's mean.
        excess_noise: The relative standard deviation of a photomultiplier's gain from photon to photon.
        line_correlation: The weight of the previous pixel along the scan line, relative to that of the pixel itself.
        cross_line_correlation: The same, across the scan lines.
        log_gain_std: The standard deviation of the logarithm of a smooth spatial variation of the noise level.
        estimation_factor: The ratio of the estimated noise level to the true one.
        has_uniform_estimate: 1 if the estimate is a single level instead of a map, and otherwise 0.
    """

    relative_sigma: Tensor
    read_variance_ratio: Tensor
    excess_noise: Tensor
    line_correlation: Tensor
    cross_line_correlation: Tensor
    log_gain_std: Tensor
    estimation_factor: Tensor
    has_uniform_estimate: Tensor


def _draw_detector(clean: Tensor, rng: np.random.Generator) -> _Detector:
    """Draw a detector for each patch of `clean`, and copy all parameters to its device in one transfer."""
    count = len(clean)
    is_correlated = rng.random(count) < 0.4
    parameters = {
        "relative_sigma": np.exp(rng.normal(np.log(0.45), 0.9, count)),
        "read_variance_ratio": np.exp(rng.uniform(np.log(0.005), np.log(1), count)),
        "excess_noise": rng.uniform(0, 1, count),
        "line_correlation": is_correlated * rng.uniform(0, 0.45, count),
        "cross_line_correlation": is_correlated * rng.uniform(-0.3, 0.3, count).clip(0),
        "log_gain_std": rng.uniform(0, 0.5, count) * (rng.random(count) < 0.2),
        "estimation_factor": np.exp(rng.normal(-0.05, 0.15, count)),
        "has_uniform_estimate": rng.random(count) < 0.2,
    }
    return _Detector._make(to_batch_tensor([parameters[name] for name in _Detector._fields], clean))


def simulate_photon_counts(patches: Patches, rng: np.random.Generator) -> PhotonMeasurement:
    """Measure each patch with a different random photon detector.

    Args:
        patches: Clean, non-negative patches.
        rng: The source of the detector parameters and the noise.

    Returns:
        The noisy patches and an estimate of their noise level.
    """
    (clean,) = patches.exposures
    detector = _draw_detector(clean, rng)
    brightness = patches.mean.clamp_min(0.02)
    excess_variance = detector.excess_noise.square()
    variance_factor = 1 + excess_variance + detector.read_variance_ratio
    photon_gain = (detector.relative_sigma * patches.std).square() / (brightness * variance_factor)
    read_level = detector.read_variance_ratio * brightness

    photons = torch.poisson(clean / photon_gain, create_torch_generator(clean, rng))
    gaussian_std = (excess_variance * photons + read_level / photon_gain).sqrt()
    gain_map = (detector.log_gain_std * draw_smooth_noise_like(clean[:, :1], 4, rng)).exp()
    noise = gain_map * (photon_gain * photons.addcmul(gaussian_std, draw_normal_like(clean, rng)) - clean)
    # The electronics of a scanning microscope correlate the noise along the scan line.
    line_axis, cross_line_axis = rng.permutation([2, 3]).tolist()
    for axis, weight in ((line_axis, detector.line_correlation), (cross_line_axis, detector.cross_line_correlation)):
        noise = noise.lerp(noise.roll(1, axis), weight / (1 + weight))
    noisy = clean + noise

    local_mean = _smooth_patches(noisy.mean(1, keepdim=True)).relu()
    sigma = gain_map * (photon_gain * ((1 + excess_variance) * local_mean + read_level)).sqrt()
    sigma = sigma.lerp(rms(sigma), detector.has_uniform_estimate)
    # The estimator measures high frequencies, so it underestimates correlated noise.
    underestimation = ((1 + detector.line_correlation) * (1 + detector.cross_line_correlation)) ** 1.5
    return PhotonMeasurement(noisy=noisy, estimated_sigma=sigma * detector.estimation_factor / underestimation)
