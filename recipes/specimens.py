"""Simulated fluorescence micrographs of stained cells, at magnifications from a whole culture to part of one cell.

Positions in the plane are complex numbers, `row + 1j * column`, in pixels.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial, special
from synthetic_scenes import to_unit_range

from pnp_wne.simulation import FloatArray, draw_log_uniform


def _generate_gaussian_field(size: int, feature_size: float, rng: np.random.Generator) -> FloatArray:
    """Generate white noise smoothed by a Gaussian of `feature_size` pixels, with zero mean and unit variance."""
    spectrum = ndimage.fourier_gaussian(np.fft.rfft2(rng.standard_normal((size, size))), feature_size, size)
    field = np.fft.irfft2(spectrum, (size, size))
    return np.asarray((field - field.mean()) / (field.std() + 1e-12))


def _generate_staining_variation(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a log-normal factor that varies the stain's intensity at three spatial scales."""
    fields = []
    for feature_size in (0.5, 1.5, 5):
        amplitude = rng.uniform(0, 0.3)
        fields.append(amplitude * _generate_gaussian_field(size, feature_size * rng.uniform(1, 2.5), rng))
    return np.asarray(np.exp(np.sum(fields, 0)))


@dataclass(frozen=True)
class _CellCulture:
    """The geometry of a layer of cells, as (size, size) maps that describe the cell nearest to each pixel.

    Attributes:
        diameter: The typical cell diameter, in pixels.
        depth: The distance from the cell's outline in pixels: positive inside, and negative outside.
        nuclear_distance: The elliptical distance from the cell's center, which is 1 at the edge of the nucleus.
        radial_angle: The direction from the cell's center to the pixel, in radians.
        axis_angle: The direction of the cell's long axis, in radians.
        brightness: The cell's relative intensity.
    """

    diameter: float
    depth: FloatArray
    nuclear_distance: FloatArray
    radial_angle: FloatArray
    axis_angle: FloatArray
    brightness: FloatArray

    @property
    def cell_mask(self) -> FloatArray:
        """1 inside the cells and 0 outside, with soft edges."""
        return np.asarray(special.expit(2 * self.depth))

    @property
    def nucleus_mask(self) -> FloatArray:
        """1 inside the nuclei and 0 outside, with soft edges."""
        return np.asarray(special.expit((1 - self.nuclear_distance) * self.diameter / 2) * self.cell_mask)


def _draw_cell_centers(size: int, diameter: float, rng: np.random.Generator) -> NDArray[np.complex128]:
    """Draw a random subset of a jittered grid with a spacing of `diameter`."""
    grid = np.arange(-1, size / diameter + 1)
    centers = (grid[:, None] + 1j * grid).ravel() + rng.random() + 1j * rng.random()
    row_jitter, column_jitter = rng.standard_normal((2, len(centers)))
    centers = rng.permutation(diameter * (centers + 0.25 * (row_jitter + 1j * column_jitter)))
    occupancy = min(1, draw_log_uniform(0.12, 2, rng))
    centers = centers[: max(4, round(len(centers) * occupancy))]
    # A sparse culture of large cells would often leave the image empty, so one cell is moved near its center.
    anchor = size * (rng.uniform(0.2, 0.8) + 1j * rng.uniform(0.2, 0.8))
    offsets = centers - anchor
    return np.asarray(centers - offsets[np.abs(offsets).argmin()])


def _generate_culture(size: int, rng: np.random.Generator) -> _CellCulture:
    """Generate warped elliptical cells that are clipped to their Voronoi regions."""
    diameter = draw_log_uniform(14, 1.4 * size, rng)
    centers = _draw_cell_centers(size, diameter, rng)
    warp_amplitude = 0.05 * rng.random()
    row_warp = _generate_gaussian_field(size, diameter / 7, rng)
    column_warp = _generate_gaussian_field(size, diameter / 7, rng)
    warp = warp_amplitude * (row_warp + 1j * column_warp)
    positions = np.arange(size)[:, None] + 1j * np.arange(size) + diameter * warp
    tree = spatial.KDTree(centers[:, None].view(float))
    center_distances, center_indices = tree.query(positions[..., None].view(float), 2)
    cell_index = center_indices[..., 0]

    # Four standard normal values for each cell, as maps.
    angle_score, elongation_score, size_score, brightness_score = rng.standard_normal((4, len(centers)))[:, cell_index]
    axis_angle = rng.uniform(0, np.pi) + rng.uniform(0.2, 3) * angle_score
    offset = positions - centers[cell_index]
    aligned_offset = offset * np.exp(-1j * axis_angle)
    elongation = np.exp(0.2 * np.abs(elongation_score))
    distance = np.hypot(aligned_offset.real / elongation, aligned_offset.imag * elongation) * np.exp(0.12 * size_score)

    mean_radius = diameter * rng.uniform(0.4, 0.9)
    outline_radius = mean_radius * (1 + rng.uniform(0, 0.2) * _generate_gaussian_field(size, diameter / 9, rng))
    voronoi_depth = np.diff(center_distances)[..., 0] / 2
    nucleus_radius = diameter * rng.uniform(0.15, 0.38)
    return _CellCulture(
        diameter=diameter,
        depth=np.minimum(voronoi_depth, outline_radius - distance),
        nuclear_distance=distance / nucleus_radius,
        radial_angle=np.angle(offset),
        axis_angle=axis_angle,
        brightness=np.exp(rng.uniform(0.1, 0.7) * brightness_score),
    )


def _render_filaments(
    density: FloatArray, direction: FloatArray, count: int, length: float, curvature: float, rng: np.random.Generator
) -> FloatArray:
    """Render `count` random walks of about `length` pixels, whose intensity tapers toward both ends.

    Their midpoints are drawn from the (size, size) map `density`. Each starts at the angle that the map `direction`
    has there, and turns by about `curvature` radians over its length.
    """
    size = len(density)
    step_count = max(1, round(3 * length))
    probabilities = (density.ravel() + 1e-9) / (density + 1e-9).sum()
    rows, columns = np.unravel_index(rng.choice(size**2, count, p=probabilities), (size, size))
    angle_changes = rng.normal(0, curvature / step_count**0.5, (count, step_count)).cumsum(1)
    paths = np.exp(1j * (direction[rows, columns][:, None] + angle_changes)).cumsum(1) / 2
    row_jitter, column_jitter = rng.random((2, count))
    midpoints = rows + 1j * columns + (row_jitter + 1j * column_jitter)
    paths += (midpoints - paths[:, step_count // 2])[:, None]

    taper = np.abs(np.linspace(-1, 1, step_count + 2)[1:-1]) / rng.uniform(0.3, 1, (count, 1))
    intensity = rng.lognormal(0, rng.uniform(0.2, 0.9), (count, 1)) * (1 - taper**4).clip(0)
    supersampled, _, _ = np.histogram2d(
        paths.real.ravel(), paths.imag.ravel(), bins=2 * size, range=[(0, size), (0, size)], weights=intensity.ravel()
    )
    return np.asarray(ndimage.gaussian_filter(supersampled, draw_log_uniform(1, 4, rng))[::2, ::2])


def _render_nuclei(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render nuclei that are brightest at the center and contain bright or dark spots."""
    profile = (1.05 - culture.nuclear_distance**2).clip(0) ** rng.uniform(0, 0.5)
    spot_size = max(1, culture.diameter * rng.uniform(0.01, 0.04))
    spots = special.expit(4 * (_generate_gaussian_field(len(profile), spot_size, rng) - 1.7))
    return np.asarray(culture.nucleus_mask * profile * (1 + rng.uniform(-0.7, 1.2) * spots))


def _render_cytoplasm(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render cell bodies that fade toward their outline, with a darker or brighter nucleus."""
    thickness = (culture.depth.clip(0) / culture.diameter) ** rng.uniform(0, 1)
    return np.asarray(culture.cell_mask * thickness * (1 + rng.uniform(-0.9, 0.6) * culture.nucleus_mask))


def _render_membranes(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render bright cell outlines around a weakly stained interior."""
    outlines = np.exp(-np.abs(culture.depth) / draw_log_uniform(0.7, 4, rng))
    return np.asarray(outlines + rng.uniform(0, 0.4) * culture.cell_mask)


def _render_cytoskeleton(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render stress fibers along the cell or around it, or microtubules that radiate from its center."""
    directions = [culture.axis_angle, culture.radial_angle + np.pi / 2, culture.radial_angle]
    direction = directions[rng.choice(3, p=[0.6, 0.2, 0.2])]
    direction = direction + rng.normal(0, draw_log_uniform(0.05, 0.6, rng), direction.shape)
    length = culture.diameter * rng.uniform(0.3, 0.9)
    cell_mask = culture.cell_mask
    count = 1 + int(cell_mask.sum() * draw_log_uniform(0.05, 0.7, rng) / length)
    curvature = draw_log_uniform(0.05, 0.9, rng)
    return cell_mask * _render_filaments(cell_mask, direction, count, length, curvature, rng)


def _render_organelles(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render vesicles or mitochondria, which are densest around the nucleus."""
    cytoplasm = culture.cell_mask - rng.uniform(0.6, 1) * culture.nucleus_mask
    density = cytoplasm * np.exp(-rng.uniform(0, 2) * culture.nuclear_distance)
    direction = culture.radial_angle + rng.normal(0, rng.uniform(0.3, 2), density.shape)
    length = draw_log_uniform(1, 4 + culture.diameter / 7, rng)
    count = 1 + int(culture.cell_mask.sum() * draw_log_uniform(0.015, 0.3, rng) / (length + 2))
    curvature = rng.uniform(0.3, 1.5)
    return _render_filaments(density, direction, count, length, curvature, rng)


def _render_neurites(culture: _CellCulture, rng: np.random.Generator) -> FloatArray:
    """Render long filaments that radiate from the cells, and their nuclei."""
    count = int(draw_log_uniform(4, 200, rng))
    length = draw_log_uniform(15, 150, rng)
    curvature = rng.uniform(0.3, 1.5)
    density = np.exp(-culture.nuclear_distance / 4)
    neurites = _render_filaments(density, culture.radial_angle, count, length, curvature, rng)
    return np.asarray(neurites + rng.random() * neurites.max() * culture.nucleus_mask)


_STAIN_PROBABILITIES = {
    _render_nuclei: 0.22,
    _render_cytoplasm: 0.2,
    _render_membranes: 0.1,
    _render_cytoskeleton: 0.2,
    _render_organelles: 0.2,
    _render_neurites: 0.08,
}


def generate_stained_cells(size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a noiseless micrograph with one main stain and up to two weaker ones.

    It is blurred to about the resolution of a well-focused microscope, and includes out-of-focus haze.

    Args:
        size: The height and width, in pixels.
        rng: The source of all random choices.

    Returns:
        An array of shape (size, size) that spans [0, 1].
    """
    culture = _generate_culture(size, rng)
    renderers = list(_STAIN_PROBABILITIES)
    secondary_weights = rng.random(rng.integers(3)) ** 2
    scene = np.zeros((size, size))
    for weight in (1, *secondary_weights):
        render_stain = renderers[rng.choice(len(renderers), p=list(_STAIN_PROBABILITIES.values()))]
        stain = render_stain(culture, rng)
        scene += weight * stain / (np.quantile(stain, 0.995) + 1e-6)

    has_autofluorescence = rng.random() < 0.6
    autofluorescence_level = rng.uniform(0, 0.3)
    autofluorescence_std = rng.uniform(0.5, 4)
    if has_autofluorescence:
        scene += autofluorescence_level * ndimage.gaussian_filter(culture.cell_mask, autofluorescence_std)
    scene *= _generate_staining_variation(size, rng) * ndimage.gaussian_filter(culture.brightness, 1)
    haze = rng.random() ** 2 * ndimage.gaussian_filter(scene, draw_log_uniform(3, 14, rng))
    return to_unit_range(ndimage.gaussian_filter(scene, draw_log_uniform(0.5, 2.2, rng)) + haze)
