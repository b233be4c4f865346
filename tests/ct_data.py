"""A phantom, and its scans by a projector that is independent of the solver's."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional

from pnp_wne.simulation import simulate_projections

SIZE = 64
PHOTON_COUNT = 1e4
# The attenuation of the value 1 of the phantom, per detector column.
ATTENUATION = 0.06
# Row, column, the two semi-axes and the added value, relative to the half width of the image.
_ELLIPSES = [
    (0.03, -0.02, 0.72, 0.6, 0.5),
    (-0.25, 0.15, 0.2, 0.12, 0.5),
    (0.3, -0.2, 0.12, 0.22, -0.4),
    (0.25, 0.3, 0.08, 0.08, 0.3),
    (-0.3, -0.3, 0.05, 0.1, -0.3),
]


def _draw_phantom():
    coordinates = (torch.arange(2 * SIZE) + 0.5) / SIZE - 1
    image = torch.zeros(2 * SIZE, 2 * SIZE)
    for row, column, height, width, value in _ELLIPSES:
        image += value * (((coordinates[:, None] - row) / height).hypot((coordinates - column) / width) < 1)
    return image


FINE_PHANTOM = _draw_phantom()
PHANTOM = functional.avg_pool2d(FINE_PHANTOM[None], 2)[0].numpy()


def build_angles(view_count, span=180):
    return np.radians(np.arange(view_count) * span / view_count)


@functools.cache
def project_phantom(view_count=48, span=180, detector_count=SIZE, center=None, source_distance=math.inf):
    """Return the noiseless line integrals (angles, detector), in pixel lengths."""
    angles = torch.from_numpy(build_angles(view_count, span))
    sinogram = simulate_projections(
        FINE_PHANTOM, angles, detector_count, center=center, source_distance=source_distance
    )
    return sinogram.numpy()


def draw_counts(line_integrals, flat=PHOTON_COUNT, seed=0):
    return np.random.default_rng(seed).poisson(flat * np.exp(-ATTENUATION * line_integrals)).astype(np.uint16)


def add_sinogram_noise(line_integrals, sigma=0.15):
    return line_integrals + sigma * np.random.default_rng(0).standard_normal(line_integrals.shape, np.float32)


def compute_phantom_psnr(image, truth=PHANTOM):
    return -10 * np.log10(np.mean((np.asarray(image) - truth) ** 2))
