"""Simulated fluorescence microscopy volumes, as (Z, Y, X) NumPy arrays."""

import numpy as np
from scipy import ndimage, signal

from pnp_wne import operators, simulation
from tests.helpers import load_photo

_SCENE = simulation.generate_specimen((32, 56, 56), 1.5, np.random.default_rng(6))
# The scene extends beyond the field of view, so light from outside is blurred into the measurement.
_FIELD_OF_VIEW = (slice(8, -8), slice(12, -12), slice(12, -12))
_OPTICS = {"numerical_aperture": 1.3, "wavelength": 0.5, "spacing": (0.15, 0.08, 0.08)}

SPECIMEN = _SCENE[_FIELD_OF_VIEW]
SMOOTH_SPECIMEN = ndimage.gaussian_filter(_SCENE, 1)[_FIELD_OF_VIEW]
PSFS = {
    "confocal": operators.psf(**_OPTICS, kind="confocal", shape=(9, 11, 11)),
    # Larger than the field of view along every axis, as is common in widefield microscopy.
    "widefield": operators.psf(**_OPTICS, shape=(17, 33, 33)),
}

# The value of `MAX_VOXELS_PER_TILE` at which `load_elongated_volume` is divided into two tiles.
TILE_VOXEL_COUNT = 4 * 16 * 100


def simulate_photon_counts(psf, photon_count=300):
    """Measure `SPECIMEN` through `psf` in its own units, with `photon_count` photons per unit of intensity."""
    mean = photon_count * signal.fftconvolve(_SCENE, psf, "same")[_FIELD_OF_VIEW].clip(0)
    return np.random.default_rng(0).poisson(mean) / photon_count


def load_elongated_volume():
    """Return shifted strips of a photograph, shape (4, 16, 104): about the smallest volume that can be tiled."""
    photo = load_photo(104)[0, 0].numpy()
    return np.stack([photo[top : top + 16] for top in range(40, 44)])
