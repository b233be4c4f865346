"""Noise of the types that the noise network must distinguish, with its true variance, and sensor defects.

Images are float64 arrays of shape (C, H, W) with values of about [0, 1]. Where one uniform `selector` chooses among
several cases, the thresholds are cumulative probabilities.
"""

import io
from typing import NamedTuple

import numpy as np
import torch
from camera_noise import simulate_camera
from corpus import LUMA_WEIGHTS
from PIL import Image
from scipy import signal

from pnp_wne import simulation
from pnp_wne.simulation import FloatArray, draw_log_uniform
from pnp_wne.training import Patches

# The number of photoelectrons that saturate a pixel of a scientific camera.
_FULL_WELL_CAPACITY = 1e5
# For each noise type, the probability of a weak correlation between adjacent pixels.
_WEAK_CORRELATION_PROBABILITIES = {"photons": 0.2, "white": 0.05}


class SyntheticNoise(NamedTuple):
    """A realization of noise.

    Attributes:
        values: The noise, shape (C, H, W).
        variance: Its variance, shape (C, H, W).
        is_correlated: Whether neighboring pixels are correlated at all.
        is_strongly_correlated: Whether they are correlated enough that the network should report it.
    """

    values: FloatArray
    variance: FloatArray
    is_correlated: bool
    is_strongly_correlated: bool


def _draw_sigma_profile(size: int, rng: np.random.Generator) -> FloatArray:
    """Draw a (size, size) factor on the noise level: a smooth field, a linear ramp, or a step along a line."""
    selector = rng.random()
    projection = np.tensordot(rng.standard_normal(2), np.indices((size, size)) - size / 2, 1)
    if selector < 0.6:
        log_std = rng.uniform(0.15, 0.9)
        return np.exp(log_std * simulation.generate_smooth_field((size, size), rng.uniform(0.5, 1.9), rng))
    ramp = (projection - projection.min()) / np.ptp(projection)
    amplitude = draw_log_uniform(0.7, 8, rng)
    if selector < 0.85:
        return np.asarray(1 + amplitude * ramp)
    return np.where(ramp > rng.uniform(0.3, 0.7), 1 + amplitude, 1.0)


def _draw_channel_factors(channel_count: int, probability: float, rng: np.random.Generator) -> FloatArray:
    """Draw (C, 1, 1) factors that are log-normal with the given probability, and otherwise all 1."""
    log_factors = rng.normal(0, 0.6, (channel_count, 1, 1))
    if rng.random() < probability:
        return np.exp(log_factors)
    return np.ones_like(log_factors)


def _draw_photon_noise(clean: FloatArray, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Return Poisson-Gaussian noise for `clean` and its variance, both in the units of `clean`."""
    # A blur reduces the peak of a point source, which a longer exposure compensates.
    exposure = draw_log_uniform(0.4, _FULL_WELL_CAPACITY / max(clean.max(), 0.05), rng)
    photons_per_unit = exposure * _draw_channel_factors(len(clean), 0.4, rng)
    read_std = rng.choice([0, rng.uniform(0, 3), draw_log_uniform(0.05, 12, rng)])
    # The gain of a photomultiplier varies from photon to photon, with this relative standard deviation.
    excess_noise = rng.uniform(0, 0.9)
    if rng.random() >= 0.3:
        excess_noise = 0.0
    background = draw_log_uniform(0.01, 100, rng)
    if rng.random() >= 0.25:
        background = 0.0
    expected_photons = photons_per_unit * clean.clip(0) + background
    photons = rng.poisson(expected_photons)
    gaussian_std = np.sqrt(excess_noise**2 * photons + read_std**2)
    noise = photons - expected_photons + gaussian_std * rng.standard_normal(clean.shape)
    variance = ((1 + excess_noise**2) * expected_photons + read_std**2).clip(0.02)
    return noise / photons_per_unit, variance / photons_per_unit**2


def _draw_gaussian_noise(
    noise_type: str, shape: tuple[int, ...], contrast: float, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return independent Gaussian noise and its variance. The level is drawn relative to `contrast`."""
    min_relative_sigma = 0.002 if rng.random() < 0.6 else 0.02
    overall_sigma = contrast * draw_log_uniform(min_relative_sigma, 2, rng)
    if noise_type == "none":
        overall_sigma = 0.0
    channel_sigma = overall_sigma * _draw_channel_factors(shape[0], 0.25, rng)
    profile = _draw_sigma_profile(shape[1], rng) if noise_type == "nonuniform" else np.ones(shape[1:])
    sigma = channel_sigma * profile
    return sigma * rng.standard_normal(shape), sigma**2


def _draw_strong_correlation_kernel(rng: np.random.Generator) -> FloatArray:
    """Draw a 9 x 9 Gaussian kernel, as from optics or interpolation. It may be anisotropic or have a central spike."""
    std = rng.uniform(0.38, 1.35)
    log_anisotropy = rng.normal(0, 0.3, 2)
    if rng.random() >= 0.25:
        log_anisotropy = np.zeros(2)
    first_std, second_std = std * np.exp(log_anisotropy)
    kernel = simulation.build_gaussian_kernel(first_std, second_std, 0.0, 9)
    spike_height = draw_log_uniform(0.1, 3, rng)
    if rng.random() < 0.3:
        kernel[4, 4] += kernel[4, 4] * spike_height
    return kernel


def _draw_weak_correlation_kernel(rng: np.random.Generator) -> FloatArray:
    """Draw a 2 x 2 kernel that correlates noise mainly along the scan line, as a scanner's electronics do."""
    cross_line_weight = max(0.0, rng.uniform(-0.3, 0.3))
    line_weight = rng.uniform(0.05, 0.6)
    kernel = np.outer([1, cross_line_weight], [1, line_weight])
    return kernel.T if rng.random() < 0.5 else kernel


def draw_noise(noise_type: str, clean: FloatArray, contrast: float, rng: np.random.Generator) -> SyntheticNoise:
    """Draw additive noise for an image.

    Args:
        noise_type: "none", "white", "photons", "nonuniform" or "correlated". Photon noise and white noise are
            sometimes correlated too.
        clean: The noiseless measurement, shape (C, size, size).
        contrast: The standard deviation of the scene. The level of Gaussian noise is 0.002 to 2 times this.
        rng: The source of the parameters and the noise.

    Returns:
        The noise and its properties.
    """
    if noise_type == "photons":
        noise, variance = _draw_photon_noise(clean, rng)
    else:
        noise, variance = _draw_gaussian_noise(noise_type, clean.shape, contrast, rng)
    is_strong = noise_type == "correlated" or (noise_type == "photons" and rng.random() < 0.17)
    is_correlated = is_strong or rng.random() < _WEAK_CORRELATION_PROBABILITIES.get(noise_type, 0)
    if is_correlated:
        kernel = _draw_strong_correlation_kernel(rng) if is_strong else _draw_weak_correlation_kernel(rng)
        # A kernel of unit norm preserves the variance.
        noise = signal.convolve(noise, kernel[None] / np.linalg.norm(kernel), "same")
    return SyntheticNoise(
        values=noise, variance=variance, is_correlated=is_correlated, is_strongly_correlated=is_strong
    )


def _fill_constant_region(
    y: FloatArray, clean: FloatArray, variance: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Set `y` and `variance` in a random region to the clean value and variance of the darkest or brightest pixel."""
    region = simulation.generate_smooth_field(y.shape[1:], 0.7, rng) < rng.normal(0, 0.5)
    intensity = clean.mean(0)
    pixel_index = intensity.argmin() if rng.random() < 0.7 else intensity.argmax()
    fill_value = clean.reshape(len(y), -1)[:, pixel_index, None, None]
    fill_variance = variance.reshape(len(y), -1)[:, pixel_index, None, None]
    return np.where(region, fill_value, y), np.where(region, fill_variance, variance)


def apply_sensor_defects(
    y: FloatArray, clean: FloatArray, variance: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Apply, each with a small probability, saturation, black clipping, a constant region, quantization and outliers.

    Args:
        y: The noisy measurement, shape (C, H, W).
        clean: The noiseless measurement, with the same shape.
        variance: The noise variance, with the same shape.
        rng: The source of all random choices.

    Returns:
        The degraded measurement, and the variance that the network should report. It includes the quantization noise.
        Where values are clipped or replaced, it is the variance that they would otherwise have.
    """
    if rng.random() < 0.1:
        saturated_fraction = draw_log_uniform(1e-3, 0.5, rng)
        y = y.clip(None, np.quantile(y, 1 - saturated_fraction))
    if rng.random() < 0.1:
        y = y.clip(clean.min())
    if rng.random() < 0.06:
        y, variance = _fill_constant_region(y, clean, variance, rng)
    if rng.random() < 0.2:
        step = draw_log_uniform(1, 4, rng) / 255 if rng.random() < 0.4 else 1 / 255
        y = step * np.round(y / step)
        variance = variance + step**2 / 12
    if rng.random() < 0.08:
        is_outlier = rng.random(y.shape) < draw_log_uniform(1e-4, 5e-3, rng)
        y = np.where(is_outlier, rng.choice([y.min(), y.max()]), y)
    return y, variance


def _compress_jpeg(image: FloatArray, quality: int, subsampling: int) -> FloatArray:
    """Encode a (3, H, W) image as JPEG with Pillow's chroma `subsampling` mode, and return the decoded image."""
    file = io.BytesIO()
    pixels = (255 * image.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=subsampling)
    return np.asarray(np.asarray(Image.open(file)).transpose(2, 0, 1) / 255)


def simulate_photograph(scene: FloatArray, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Photograph a scene with a random camera.

    70% of the results have reduced chroma noise and pass through a real JPEG encoder. The clean training photographs
    are JPEG files, so the network could otherwise take JPEG artifacts as evidence that an image has no noise.

    Args:
        scene: Shape (3, size, size), where `size` is a multiple of 8.
        rng: The source of the camera parameters and the noise.

    Returns:
        The mean of many photographs, and one photograph.
    """
    unit = torch.ones(1, 1, 1, 1)
    patches = Patches(exposures=torch.from_numpy(scene).float().clamp(0, 1)[None, None], mean=unit, std=unit)
    target, photograph = simulate_camera(patches, rng)
    clean = target.exposures[0, 0].double().numpy()
    y = photograph[0].double().numpy()
    if rng.random() < 0.3:
        return clean, y
    luma_noise = np.tensordot(LUMA_WEIGHTS, y - clean, 1)
    chroma_noise = y - clean - luma_noise
    y = clean + luma_noise + draw_log_uniform(0.15, 1, rng) * chroma_noise
    subsampling = int(rng.integers(3))
    quality = int(rng.integers(85, 100))
    return _compress_jpeg(clean, 100, subsampling), _compress_jpeg(y, quality, subsampling)
