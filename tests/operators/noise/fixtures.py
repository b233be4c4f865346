"""Simulated data that the noise tests share."""

import warnings

import numpy as np
import torch
from scipy import ndimage, signal

from pnp_wne import ReconstructionWarning, operators, simulation, solve
from tests.helpers import randn

AIRY_KERNEL = simulation.build_airy_kernel(3.5)
AIRY_BLUR = operators.blur(AIRY_KERNEL)
CELLS = simulation.generate_cells((152, 152), np.random.default_rng(3))
# The valid convolution, and the part of the scene that is aligned with it.
BLURRED_CELLS = signal.fftconvolve(CELLS, AIRY_KERNEL, "valid").clip(0)
CROPPED_CELLS = CELLS[12:-12, 12:-12]


def simulate_counts(mean, gain=2.3, read=1.0, offset=100):
    rng = np.random.default_rng(0)
    return gain * rng.poisson(mean) + rng.normal(offset, read, mean.shape)


def simulate_point_sources(peak, seed):
    """Return the photon counts of a blurred field of point sources, and the sharp scene in the same units."""
    scene = simulation.generate_point_sources((152, 152), 70, 20, np.random.default_rng(seed))
    blurred = signal.fftconvolve(scene, AIRY_KERNEL, "valid").clip(0)
    counts = simulate_counts(peak * blurred / blurred.max(), gain=1, read=0, offset=0)
    return counts, peak * scene[12:-12, 12:-12] / blurred.max()


def add_correlated_noise(x, sigma, correlation_length):
    white_noise = randn(*x.shape).numpy()
    noise = torch.tensor(ndimage.gaussian_filter(white_noise, (0, 0, correlation_length, correlation_length)))
    return x + sigma * noise / noise.std()


def solve_one_step(operator, y):
    """Return a result whose noise estimate is that of a full solve, without the cost of the iteration."""
    with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
        return solve(operator, y, method="hqs", max_iter=1)
