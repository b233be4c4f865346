"""CT-like images, made from photographs and MRI slices: a few materials with sharp boundaries and fine texture."""

from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor


def _resize(image: np.ndarray, size: int) -> np.ndarray:
    """Resample the central square of `image` to `size` pixels, with values from 0 to 1."""
    length = min(image.shape)
    top, left = ((extent - length) // 2 for extent in image.shape)
    square = Image.fromarray(image[top : top + length, left : left + length].astype(np.float32))
    resized = np.asarray(square.resize((size, size), Image.Resampling.BICUBIC)).clip(0)
    normalized: np.ndarray = resized / resized.max()
    return normalized


def _read_mri_slice(directory: Path, size: int, generator: np.random.Generator) -> np.ndarray:
    """Read a random magnitude slice."""
    paths = sorted((directory / "mri").glob("*.h5"))
    with h5py.File(paths[generator.integers(len(paths))]) as file:
        datasets: list[h5py.Dataset] = []
        file.visititems(lambda _, item: datasets.append(item) if getattr(item, "ndim", 0) >= 2 else None)
        dataset = datasets[generator.integers(len(datasets))]
        return _resize(dataset[generator.integers(len(dataset))] if dataset.ndim == 3 else dataset[()], size)


def _read_photograph(directory: Path, size: int, generator: np.random.Generator) -> np.ndarray:
    """Read a random photograph in grayscale."""
    paths = sorted((directory / "natural" / "bsds").glob("*.jpg"))
    return _resize(np.asarray(Image.open(paths[generator.integers(len(paths))]).convert("L")), size)


def generate_phantom(directory: Path, size: int, generator: np.random.Generator) -> Tensor:
    """Generate an object within the inscribed circle of an image.

    Args:
        directory: The training data, with the directories `natural/bsds` and `mri`.
        size: Height and width in pixels.
        generator: The source of randomness.

    Returns:
        Attenuation values from 0 to about 1.
    """
    is_anatomy = generator.random() < 0.4
    source = (_read_mri_slice if is_anatomy else _read_photograph)(directory, size, generator)
    rows, columns = (np.mgrid[:size, :size] - size / 2) / (size / 2)
    shifts = generator.uniform(-0.05, 0.05, 2)
    radii = generator.uniform(0.7, 0.92, 2)
    outline = np.hypot((rows - shifts[0]) / radii[0], (columns - shifts[1]) / radii[1]) < 1

    # Thresholds of the smoothed source give air, tissue and bone; the source itself adds texture to them.
    smoothed = ndimage.gaussian_filter(source, generator.uniform(1, 4))
    thresholds = np.quantile(smoothed[outline], [generator.uniform(0.05, 0.4), generator.uniform(0.8, 0.97)])
    levels = np.array([generator.uniform(0, 0.15), generator.uniform(0.4, 0.55), generator.uniform(0.7, 1)])
    texture_weight = generator.choice([0.1, 0.2, 0.4, 1.0])
    phantom = (1 - texture_weight) * levels[np.digitize(smoothed, thresholds)] + texture_weight * source
    return torch.from_numpy(ndimage.gaussian_filter(phantom * outline, generator.uniform(0.3, 1.6))).float()
