"""Synthetic three-dimensional fluorescence specimens."""

import numpy as np
from scipy import ndimage

from ._types import FloatArray


def _generate_gaussian_field(
    shape: tuple[int, ...], filter_std: float, anisotropy: float, rng: np.random.Generator
) -> FloatArray:
    """Generate periodic unit-variance noise of `shape` (Z, Y, X), smoothed over `filter_std` lateral voxels."""
    white_spectrum = np.fft.rfftn(rng.standard_normal(shape))
    spectrum = ndimage.fourier_gaussian(white_spectrum, (filter_std / anisotropy, filter_std, filter_std), shape[2])
    field = np.fft.irfftn(spectrum, shape, (0, 1, 2))
    return field / float(field.std())


def _estimate_signed_distance(field: FloatArray, anisotropy: float) -> FloatArray:
    """Estimate to first order each voxel's signed distance to the surface `field = 0`, in lateral voxels."""
    gradient_norm = np.linalg.norm(np.gradient(field, anisotropy, 1, 1), axis=0)
    return np.asarray(field / (gradient_norm + 0.1 * gradient_norm.mean()))


def _generate_curve_distance(shape: tuple[int, ...], anisotropy: float, rng: np.random.Generator) -> FloatArray:
    """Generate each voxel's distance to random curves, the intersection of the zero surfaces of two fields."""
    filter_std = rng.uniform(5, 16)
    first_field = _generate_gaussian_field(shape, filter_std, anisotropy, rng)
    second_field = _generate_gaussian_field(shape, filter_std, anisotropy, rng)
    distance: FloatArray = np.hypot(
        _estimate_signed_distance(first_field, anisotropy), _estimate_signed_distance(second_field, anisotropy)
    )
    return distance


def _generate_spots(shape: tuple[int, ...], anisotropy: float, rng: np.random.Generator) -> FloatArray:
    """Generate sparse Gaussian spots whose fluxes span a factor of 10, with a maximum of 2 if there are any."""
    is_source = rng.random(shape) < 10 ** rng.uniform(-4, -2.5)
    impulses = is_source * 10 ** rng.random(shape)
    spot_std = rng.uniform(0.5, 1.5) * np.array([1 / anisotropy, 1, 1])
    spots: FloatArray = ndimage.gaussian_filter(impulses, spot_std)
    return 2 * spots / float(spots.max() or 1)


def generate_wires(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Generate straight fibers and points that are narrower than a voxel, on a zero background.

    Args:
        shape: (Z, Y, X) in voxels.
        rng: Random number generator.

    Returns:
        The volume, of that shape, in [0, 1].
    """
    scene = np.zeros(shape)
    lengths = np.array(shape)
    fibers_per_voxel = 10 ** rng.uniform(-4.3, -3.3)
    for _ in range(max(2, int(fibers_per_voxel * scene.size))):
        # Zeroing components aligns some fibers with the axes, and reduces a few to points.
        direction = rng.standard_normal(3) * (rng.random(3) < 0.7) * [0.5, 1, 1]
        half_length = rng.uniform(0, 30)
        offsets = np.arange(-1, 1, 1 / 100)[:, None] * half_length * direction / (np.linalg.norm(direction) or 1)
        intensity = rng.uniform(0.3, 1)
        center = rng.random(3) * lengths
        indices = np.rint(center + offsets).astype(int).T % lengths[:, None]
        scene[tuple(indices)] = intensity
    smoothed: FloatArray = ndimage.gaussian_filter(scene, rng.uniform(0, 0.6))
    return smoothed / float(smoothed.max())


def generate_specimen(shape: tuple[int, ...], anisotropy: float, rng: np.random.Generator) -> FloatArray:
    """Generate a specimen with one to three of four structures: cell bodies, membranes, filaments and spots.

    Args:
        shape: (Z, Y, X) in voxels.
        anisotropy: Axial voxel size divided by lateral voxel size.
        rng: Random number generator.

    Returns:
        The volume, of that shape, in [0, 1].
    """
    level_set = _generate_gaussian_field(shape, rng.uniform(5, 14), anisotropy, rng) - rng.uniform(0.2, 1.5)
    surface_distance = _estimate_signed_distance(level_set, anisotropy)
    edge_width = rng.uniform(0.4, 1.2)
    body_mask = (1 + np.tanh(surface_distance / edge_width)) / 2

    texture_contrast = rng.uniform(0, 0.6)
    texture = np.exp(texture_contrast * _generate_gaussian_field(shape, rng.uniform(0.8, 3), anisotropy, rng))
    bodies = 0.5 * body_mask * texture
    membranes = np.exp(-((surface_distance / (1.3 * edge_width)) ** 2)) * texture

    curve_distance = _generate_curve_distance(shape, anisotropy, rng)
    spots = _generate_spots(shape, anisotropy, rng)
    filament_radius = rng.uniform(0.7, 2.5)
    profile_exponent = rng.choice([2, 4])
    filaments = np.exp(-((curve_distance / filament_radius) ** profile_exponent))
    if rng.random() >= 0.5:
        filaments = filaments * body_mask

    structures = [bodies, membranes, filaments, spots]
    order = rng.permutation(len(structures))
    structure_count = rng.choice([1, 1, 2, 2, 3])
    weighted_structures = [rng.uniform(0.3, 1) * structures[index] for index in order[:structure_count]]
    scene: FloatArray = np.sum(weighted_structures, axis=0)
    background = 0.02 * rng.random() ** 3
    return scene / float(scene.max() or 1) * 0.98 + background
