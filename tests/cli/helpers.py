"""Helpers for tests that run commands and restore files."""

import numpy as np
from PIL import Image

from pnp_wne.cli import main
from tests.helpers import add_noise, load_photo

CLEAN_GRAY = 255 * load_photo(64)[0, 0].numpy()
NOISY_GRAY = (255 * add_noise(load_photo(64), 0.06))[0, 0].round().clamp(0, 255).byte().numpy()


def run_command(line):
    """Run a command line without the program name, and return its exit status."""
    return main(line.split())


def load_color_photo(size):
    """Return an (H, W, 3) photograph with values from 0 to 1."""
    return load_photo(size, True)[0].permute(1, 2, 0).numpy()


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(float)
