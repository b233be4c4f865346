import functools

import numpy as np

from pnp_wne import training
from tests.helpers import add_noise, load_photo


@functools.cache
def _load_scene(size):
    return load_photo(size)


def simulate_exposure(seed, size=64):
    """Return a noisy (size, size) exposure of one fixed scene, in the units of a 16-bit camera."""
    return (20000 * add_noise(_load_scene(size), 0.1, seed) + 12000)[0, 0].numpy().astype(np.uint16)


def build_small_unet():
    """Build a grayscale U-Net of another size than the bundled priors, with both Muon and Adam layers."""
    return training.build_untrained_denoiser("unet", 1, widths=[16, 24, 8], blocks=[1, 0, 2])
