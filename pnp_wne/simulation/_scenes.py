"""Synthetic images with statistics that photographs lack. Each has values in [0, 1]."""

import numpy as np
from scipy import ndimage

from ._random import generate_smooth_field
from ._types import FloatArray


def _normalize_peak(scene: FloatArray) -> FloatArray:
    """Scale `scene` so that its maximum is 1."""
    return scene / float(scene.max())


def generate_texture(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Generate a Gaussian random field with a power-law spectrum, which has no smooth region.

    Args:
        shape: (H, W) in pixels.
        rng: Random number generator.

    Returns:
        The image, shape (H, W), in [0, 1].
    """
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    white_spectrum = np.fft.rfft2(rng.standard_normal(shape))
    corner_frequency = rng.uniform(0.01, 0.1)
    decay_exponent = rng.uniform(1, 2.5)
    field = np.fft.irfft2(white_spectrum / (frequency + corner_frequency) ** decay_exponent, shape)
    return _normalize_peak(field - field.min())


def generate_graphic(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Generate a piecewise-constant image of overlapping rectangles and thin lines.

    Args:
        shape: (H, W) in pixels.
        rng: Random number generator.

    Returns:
        The image, shape (H, W), in [0, 1].
    """
    scene = np.full(shape, rng.random())
    for _ in range(rng.integers(10, 80)):
        top, left = rng.integers(shape)
        height, width = np.exp(rng.uniform(0, np.log(min(shape) / 2), 2)).astype(int)
        scene[top : top + height, left : left + width] = rng.random()
    return _normalize_peak(scene)


def generate_point_sources(
    shape: tuple[int, int], source_count: int, flux_range: float, rng: np.random.Generator
) -> FloatArray:
    """Generate narrow Gaussian sources, such as fluorescent spots or stars, on a low uniform background.

    Args:
        shape: (H, W) in pixels.
        source_count: Number of sources.
        flux_range: Ratio of the largest possible flux to the smallest. Fluxes are log-uniform.
        rng: Random number generator.

    Returns:
        The image, shape (H, W), in [0, 1].
    """
    rows, columns = rng.integers(shape, size=(source_count, 2)).T
    fluxes = flux_range ** rng.random(source_count)
    impulses = np.zeros(shape)
    np.add.at(impulses, (rows, columns), fluxes)
    sources = ndimage.gaussian_filter(impulses, rng.uniform(0.5, 1.2))
    background = rng.uniform(0, 0.03)
    return _normalize_peak(sources + background)


def generate_cells(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Generate a fluorescence image of textured cell bodies with filaments, on a zero background.

    Args:
        shape: (H, W) in pixels.
        rng: Random number generator.

    Returns:
        The image, shape (H, W), in [0, 1].
    """
    level_set = generate_smooth_field(shape, rng.uniform(2, 5), rng) - rng.uniform(0, 0.8)
    body_mask = 1 / (1 + np.exp(-8 * level_set))

    body_intensity = rng.uniform(0.1, 0.6)
    texture = generate_smooth_field(shape, rng.uniform(0.05, 0.2) * max(shape), rng)
    intensity = body_intensity * np.exp(0.4 * texture)

    # Filaments follow the zero contours of smooth fields. To first order, field / |gradient| is the distance to them.
    for _ in range(rng.integers(1, 5)):
        field = generate_smooth_field(shape, rng.uniform(0.01, 0.05) * max(shape), rng)
        filament_intensity = rng.random()
        filament_width = rng.uniform(0.7, 2)
        relative_distance = field / (filament_width * np.hypot(*np.gradient(field)) + 1e-9)
        intensity += filament_intensity * np.exp(-(relative_distance**2))
    return _normalize_peak(body_mask * intensity)
