"""Averaging of the beads in a calibration image or stack into one point spread function."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial

type Image = NDArray[np.float64]

# As fractions of the brightest bead's height: the level below which beads are separate, and the dimmest one's height.
# A motion trail or the rings of one bead stay connected at that level.
_SEPARATION_LEVEL = 0.1
_MIN_RELATIVE_HEIGHT = 0.2
# In standard deviations of the noise of one pixel.
_MIN_SIGNIFICANCE = 5
# No bead that is wider than a pixel exceeds its neighbors by this factor.
_HOT_PIXEL_RATIO = 8
# A bead is a cluster or debris if it is this much brighter than the median one, or less correlated with it than this.
_MAX_RELATIVE_FLUX = 1.7
_MIN_CORRELATION = 0.9


def _remove_hot_pixels(image: Image, sigma: float) -> Image:
    """Set the pixels to zero that are far brighter than all their lateral neighbors."""
    neighbors = ndimage.maximum_filter(image, footprint=np.arange(9).reshape(3, 3) != 4, mode="mirror", axes=(-2, -1))
    return np.where(image > _HOT_PIXEL_RATIO * np.maximum(neighbors, sigma), 0, image)


def _locate_beads(image: Image, sigma: float) -> tuple[Image, NDArray[np.intp]]:
    """Return the subpixel centers of the beads, shape (N, ndim), and the radius of a typical core along each axis."""
    smoothed = ndimage.gaussian_filter(image, 0.7)
    projection = smoothed.reshape(-1, *image.shape[-2:]).max(0)
    min_height = max(_MIN_RELATIVE_HEIGHT * projection.max(), _MIN_SIGNIFICANCE * sigma)
    labels, _ = ndimage.label(projection > max(_SEPARATION_LEVEL * projection.max(), 2 * sigma), np.ones((3, 3)))
    centers = []
    radii = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        values = smoothed[..., rows, columns] * (labels[rows, columns] == label)
        if values.max() > min_height:
            core = (values - values.max() / 2).clip(0)
            corner = (0, rows.start, columns.start)[-image.ndim :]
            centers.append(np.add(ndimage.center_of_mass(core), corner))
            radii.append(np.ptp(np.argwhere(core), axis=0) + 1)
    return np.array(centers), np.median(radii or [np.zeros(1, np.intp)], axis=0).astype(np.intp)


def _extract_bead(image: Image, centers: Image, index: int, radii: NDArray[np.intp]) -> tuple[Image, NDArray[np.bool_]]:
    """Resample `image` around one center. Also return where the result is inside `image` and nearest to that bead."""
    offsets = np.indices((2 * radii + 1).tolist()) - radii.reshape(-1, *[1] * image.ndim)
    coordinates = offsets + centers[index].reshape(-1, *[1] * image.ndim)
    # The spline's prefilter would otherwise run over the whole image for each bead.
    start = np.maximum(centers[index].astype(int) - radii - 3, 0)
    window = tuple(map(slice, start, start + 2 * radii + 8))
    values = ndimage.map_coordinates(image[window], coordinates - start.reshape(-1, *[1] * image.ndim), mode="nearest")
    positions = np.moveaxis(coordinates, 0, -1)
    is_inside = ((positions > -0.5) & (positions < np.array(image.shape) - 0.5)).all(-1)
    lateral_positions = positions.reshape(-1, *positions.shape[-3:])[0, ..., -2:]
    is_nearest = spatial.KDTree(centers[:, -2:]).query(lateral_positions)[1] == index
    return values, is_inside & is_nearest


def average_beads(image: Image, sigma: float, min_count: int) -> tuple[Image, int] | None:
    """Find the beads of an image, align them to a fraction of a pixel, and average them.

    Each voxel counts for its nearest bead only. Clusters and debris are left out.

    Args:
        image: Shape (H, W) or (D, H, W), without its background.
        sigma: The standard deviation of its noise.
        min_count: The least number of similar beads.

    Returns:
        The bead, centered and as bright as the mean one, and the number of beads; or None if there are too few.
    """
    image = _remove_hot_pixels(image, sigma)
    centers, core_radii = _locate_beads(image, sigma)
    if len(centers) < min_count:
        return None
    cores = np.array([_extract_bead(image, centers, index, core_radii)[0].ravel() for index in range(len(centers))])
    directions = cores / np.linalg.norm(cores, axis=1, keepdims=True)
    typical = directions[np.median(directions @ directions.T, axis=1).argmax()]
    fluxes = cores @ typical
    is_single = (directions @ typical > _MIN_CORRELATION) & (fluxes < _MAX_RELATIVE_FLUX * np.median(fluxes))
    if is_single.sum() < min_count:
        return None

    neighbor_distances = spatial.KDTree(centers[:, -2:]).query(centers[is_single, -2:], 2)[0][:, 1]
    radii = np.array(image.shape) // 2
    radii[-2:] = np.minimum(radii[-2:], np.maximum(core_radii[-2:], int(neighbor_distances.max() / 2)))
    total = np.zeros(2 * radii + 1)
    total_flux = np.zeros_like(total)
    for index in np.flatnonzero(is_single):
        values, is_valid = _extract_bead(image, centers, int(index), radii)
        total += values * is_valid
        total_flux += fluxes[index] * is_valid
    bead = np.divide(total, total_flux, out=np.zeros_like(total), where=total_flux > 0)
    return bead * fluxes[is_single].mean(), int(is_single.sum())
