"""The synthetic inputs of the stored runs. `generate.py` and the tests both use them, so they must not change."""

import numpy as np
import tifffile
import torch

TRAINING_STEP_COUNT = 12
# The arguments of `recipes/priors.py`. Its checkpoint stores the value of `--start`, so that is a relative path.
RECIPE_COMMAND = (
    "grey schedules unused --start model.safetensors --steps 3 --patches 1 --side 64 --rate 0.005 -o recipe.safetensors"
)


def generate_scene():
    """Return a (96, 96) checkerboard on a ramp, with integer values below 200."""
    rows, columns = np.indices((96, 96))
    return columns + 100 * ((rows // 12 + columns // 12) % 2)


def generate_image():
    """Return the scene as a (1, 96, 96) tensor in [0, 1]."""
    return torch.tensor(generate_scene() / 200).float()[None]


def generate_noisy_image():
    """Return a (1, 1, 16, 16) crop of the image, with noise of standard deviation 0.1."""
    noise = np.random.default_rng(0).standard_normal((16, 16))
    return generate_image()[None, :, :16, :16] + 0.1 * torch.tensor(noise).float()


def write_pairs(directory):
    """Write two noisy exposures of the scene, and return their two directories."""
    pairs = (directory / "a", directory / "b")
    for seed, exposure_directory in enumerate(pairs):
        exposure_directory.mkdir()
        noise = np.random.default_rng(seed).integers(0, 56, (96, 96))
        tifffile.imwrite(exposure_directory / "scene.tif", (generate_scene() + noise).astype(np.uint8))
    return pairs
