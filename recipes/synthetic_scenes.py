"""Square grayscale scenes of kinds that photographs lack: textures, gratings, drawings, cells and point sources.

Where one uniform `selector` chooses among several cases, the thresholds are cumulative probabilities.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from pnp_wne import simulation
from pnp_wne.simulation import FloatArray, draw_log_uniform


def to_unit_range(scene: FloatArray) -> FloatArray:
    """Map the minimum of `scene` to 0 and its maximum to 1. A constant scene becomes zero."""
    return np.asarray((scene - scene.min()) / float(np.ptp(scene) or 1))


def _generate_power_law_field(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a unit-variance Gaussian field with a power-law spectrum, which may be anisotropic or have a peak."""
    frequency = np.fft.fftfreq(size)[:, None] + 1j * np.fft.fftfreq(size)
    rotated_frequency = frequency * np.exp(2j * np.pi * rng.random())
    anisotropy = draw_log_uniform(1, 5, rng) if rng.random() < 0.5 else 1
    radius = np.hypot(rotated_frequency.real, rotated_frequency.imag * anisotropy)
    corner_frequency = draw_log_uniform(0.005, 0.15, rng)
    amplitude = (radius + corner_frequency) ** -rng.uniform(0.8, 2.6)
    if rng.random() < 0.25:
        peak_height = draw_log_uniform(2, 20, rng)
        peak_frequency = rng.uniform(0.05, 0.35)
        amplitude *= 1 + peak_height * np.exp(-(((radius - peak_frequency) / 0.03) ** 2))
    field: FloatArray = np.fft.ifft2(np.fft.fft2(rng.standard_normal((size, size))) * amplitude).real
    return np.asarray(field / field.std())


def _generate_texture(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a power-law field that is modulated, softly thresholded, exponentiated, rectified or left Gaussian."""
    field = _generate_power_law_field(size, rng)
    selector = rng.random()
    if selector < 0.25:
        modulation_depth = rng.uniform(0.1, 0.8)
        envelope = simulation.generate_smooth_field((size, size), draw_log_uniform(1, 20, rng), rng)
        return field * np.exp(modulation_depth * envelope)
    if selector < 0.4:
        steepness = draw_log_uniform(1, 10, rng)
        return np.tanh(steepness * (field - rng.normal(0, 0.5)))
    if selector < 0.5:
        return np.exp(rng.uniform(0.2, 1) * field)
    if selector < 0.55:
        return np.abs(field)
    return field


def _generate_gratings(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate one warped grating, or two perpendicular ones, as in cloth, brick walls and test charts."""
    warp = rng.uniform(0, 3) * simulation.generate_smooth_field((size, size), 3, rng)
    rows, columns = np.indices((size, size)) + warp
    angle = rng.uniform(0, np.pi)
    if rng.random() >= 0.6:
        angle = 0.0
    scene = rng.random() ** 3 * _generate_power_law_field(size, rng)
    for index in range(rng.integers(1, 3)):
        direction = angle + index * np.pi / 2
        position = rows * np.cos(direction) + columns * np.sin(direction)
        steepness = draw_log_uniform(0.5, 8, rng)
        period = draw_log_uniform(2.5, 24, rng)
        scene += np.tanh(steepness * np.sin(2 * np.pi * position / period))
    return scene


def _draw_text(canvas: ImageDraw.ImageDraw, size: int, supersampling: int, rng: np.random.Generator) -> None:
    """Fill `canvas` with lines of random characters."""
    font_size = supersampling * rng.uniform(8, 24)
    gray_level = int(rng.integers(256))
    lines = []
    for _ in range(size // 8):
        code_points = rng.integers(ord("U"), ord("z") + 1, size // 3)
        lines.append("".join(map(chr, code_points)).replace("_", " "))
    canvas.text((0, 0), "\n".join(lines), gray_level, ImageFont.load_default(font_size))


def _generate_drawing(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate text, lines and disks, with or without antialiasing."""
    supersampling = int(rng.integers(1, 3))
    background = int(rng.choice([0, 255, int(rng.integers(256))]))
    image = Image.new("L", (supersampling * size, supersampling * size), background)
    canvas = ImageDraw.Draw(image)
    disk_probability = rng.random()
    # Drawings that consist mostly of lines get text, and then only a few shapes.
    has_text = disk_probability < 0.35
    if has_text:
        _draw_text(canvas, size, supersampling, rng)
    shape_count = int(draw_log_uniform(3, 20 if has_text else 1500, rng))
    for _ in range(shape_count):
        position = rng.uniform(0, supersampling * size, 2)
        extent = supersampling * draw_log_uniform(2, size / 3, rng)
        if rng.random() < disk_probability:
            canvas.ellipse([*(position - extent / 2), *(position + extent / 2)], fill=int(rng.integers(256)))
        else:
            end = position + rng.normal(0, extent, 2)
            canvas.line([*position, *end], fill=int(rng.integers(256)), width=int(rng.integers(1, 5)))
    return np.asarray(image.reduce(supersampling), float)


def _generate_point_sources(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate spots or stars at half-pixel positions, in 40% of scenes on a background of cells or a nebula."""
    count = max(1, int(size**2 * draw_log_uniform(3e-4, 0.04, rng)))
    dynamic_range = draw_log_uniform(3, 1e4, rng)
    fluxes = dynamic_range ** (rng.random(count) ** rng.choice([1, 1, 3]))
    supersampled = np.zeros((2 * size, 2 * size))
    np.add.at(supersampled, tuple(rng.integers(2 * size, size=(2, count))), fluxes)
    psf_std = draw_log_uniform(0.3, 1.6, rng)
    points = 4 * ndimage.gaussian_filter(supersampled, 2 * psf_std)[::2, ::2]

    if rng.random() < 0.5:
        background = simulation.generate_cells((size, size), rng)
    else:
        background = np.exp(0.6 * _generate_power_law_field(size, rng))
    has_background = rng.random() < 0.4
    background_level = draw_log_uniform(0.003, 1, rng)
    if has_background:
        points += background_level * ndimage.gaussian_filter(background, 1)
    return np.asarray(points)


def generate_scene(size: int, rng: np.random.Generator, scientific_probability: float = 0.45) -> FloatArray:
    """Generate a scene of a random kind.

    Args:
        size: The height and width, in pixels.
        rng: The source of all random choices.
        scientific_probability: The probability of point sources or cells, as opposed to a pattern or a drawing.

    Returns:
        An array of shape (size, size) that spans [0, 1].
    """
    selector = rng.random()
    is_scientific = rng.random() < scientific_probability
    if is_scientific and selector < 0.65:
        scene = _generate_point_sources(size, rng)
    elif is_scientific:
        scene = simulation.generate_cells((size, size), rng)
    elif selector < 0.5:
        scene = _generate_texture(size, rng)
    elif selector < 0.6:
        scene = _generate_gratings(size, rng)
    elif selector < 0.85:
        scene = _generate_drawing(size, rng)
    else:
        scene = simulation.generate_graphic((size, size), rng)
    return to_unit_range(scene)
