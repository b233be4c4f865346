"""The training images of the bundled priors, with a fixed split into training and validation.

The data directory contains `natural/*/*.{jpg,png}`, `lossless/*.png`, `fluorescence/*.png` and `mri/*.h5`.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from specimens import generate_stained_cells
from synthetic_scenes import generate_scene, to_unit_range
from torch import Tensor
from torch.nn import functional

from pnp_wne import io

# The weights of red, green and blue in luma (ITU-R BT.601).
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Downscaling hides JPEG artifacts, and upscaling gives the softness of a high-resolution photograph.
PHOTOGRAPH_ZOOMS = (1.3, 1.0, 0.85, 0.7, 0.55)
_MICROGRAPH_ZOOMS = (1.0, 0.7, 0.5)
# Scanners export interpolated images, which are smoother than a reconstruction from raw k-space. So each slice is
# also downscaled until its shorter axis has these lengths, in pixels.
_MRI_SIZES = (200, 140)

# One photograph in this many is held out for validation.
_VALIDATION_STRIDE = 24
_VALIDATION_EXPERIMENT = "Speckles"
_VALIDATION_SUBJECTS = ("ms_patient20", "torchio_fpg")
_SYNTHETIC_TRAINING_COUNT = 4000
_SYNTHETIC_VALIDATION_COUNT = 300


class Split[T](NamedTuple):
    """A data set in two disjoint subsets.

    Attributes:
        training: The subset that is trained on.
        validation: The subset that is held out.
    """

    training: T
    validation: T


class SceneDistribution(NamedTuple):
    """The composition of the scenes that supplement the photographs.

    Attributes:
        scientific_fraction: The fraction of the synthetic scenes that show cells or point sources.
        micrograph_ratio: The number of real micrographs for each synthetic scene. They are repeated to reach it.
        micrograph_zooms: The scale factors at which each micrograph is included.
        stained_cell_ratio: The number of simulated cell cultures for each synthetic scene.
    """

    scientific_fraction: float
    micrograph_ratio: float = 0.11
    micrograph_zooms: Sequence[float] = _MICROGRAPH_ZOOMS
    stained_cell_ratio: float = 0.0


def _resize_image(image: Tensor, zoom: float) -> Tensor:
    """Scale a (C, H, W) image by `zoom`, and return it in float16, clipped to [0, 1]."""
    shape = [round(length * zoom) for length in image.shape[1:]]
    resized: Tensor = functional.interpolate(image[None], shape, mode="bicubic", antialias=True)
    return resized[0].clamp(0, 1).half()


def _read_rgb(path: Path) -> NDArray[np.uint8]:
    """Decode an image file to shape (H, W, 3)."""
    return np.array(Image.open(path).convert("RGB"))


def load_photographs(
    directory: Path, is_color: bool, device: torch.device, zooms: Sequence[float] = PHOTOGRAPH_ZOOMS
) -> Split[list[Tensor]]:
    """Load the images under `natural/` and `lossless/`, and hold out every 24th.

    Args:
        directory: The data directory.
        is_color: Whether to return RGB images instead of their luma.
        device: The device of the result.
        zooms: The scale factors at which each image is included.

    Returns:
        Images of shape (C, H, W) in float16 and in [0, 1].

    Raises:
        SystemExit: If `natural/` has no images.
    """
    paths = sorted(path for path in (directory / "natural").glob("*/*") if path.suffix in (".jpg", ".png"))
    if not paths:
        raise SystemExit(f"There are no .jpg or .png images in {directory / 'natural'}/*/.")
    paths += sorted((directory / "lossless").glob("*.png"))
    split = Split[list[Tensor]](training=[], validation=[])
    luma_weights = torch.tensor(LUMA_WEIGHTS, device=device)[:, None]
    with ThreadPoolExecutor() as pool:
        for index, pixels in enumerate(pool.map(_read_rgb, paths)):
            rgb = torch.from_numpy(pixels).to(device) / 255
            image = (rgb if is_color else rgb @ luma_weights).permute(2, 0, 1).contiguous()
            subset = split.validation if index % _VALIDATION_STRIDE == 0 else split.training
            subset.extend(_resize_image(image, zoom) for zoom in zooms)
    return split


def load_micrographs(directory: Path, zooms: Sequence[float] = _MICROGRAPH_ZOOMS) -> Split[list[Tensor]]:
    """Load the images under `fluorescence/`, and hold out one experiment.

    They are smoothed, so that a prior does not learn their noise as detail.

    Args:
        directory: The data directory.
        zooms: The scale factors at which each image is included.

    Returns:
        Images of shape (1, H, W) in float16 and in [0, 1], on the CPU.
    """
    split = Split[list[Tensor]](training=[], validation=[])
    for path in sorted((directory / "fluorescence").glob("*.png")):
        pixels = to_unit_range(next(io.read_pages(path)).pixels.astype(float))
        image = torch.from_numpy(ndimage.gaussian_filter(pixels, 1.0)).float()[None]
        subset = split.validation if path.name.startswith(_VALIDATION_EXPERIMENT) else split.training
        subset.extend(_resize_image(image, zoom) for zoom in zooms)
    return split


def _build_supplementary_subset(
    micrographs: list[Tensor], synthetic_count: int, size: int, distribution: SceneDistribution, seed: int
) -> list[Tensor]:
    """Return the repeated `micrographs`, then `synthetic_count` synthetic scenes, then the cell cultures."""
    images = micrographs * int(synthetic_count * distribution.micrograph_ratio / max(1, len(micrographs)))
    culture_count = int(synthetic_count * distribution.stained_cell_ratio)
    for index in range(synthetic_count + culture_count):
        rng = np.random.default_rng([seed, index])
        if index < synthetic_count:
            scene = generate_scene(size, rng, distribution.scientific_fraction)
        else:
            scene = generate_stained_cells(size, rng)
        images.append(torch.from_numpy(scene).half()[None])
    return images


def build_supplementary_scenes(
    directory: Path, size: int, distribution: SceneDistribution, device: torch.device
) -> Split[list[Tensor]]:
    """Collect the kinds of scene that photographs lack: micrographs, synthetic patterns and simulated cells.

    Args:
        directory: The data directory.
        size: The height and width of a simulated scene, in pixels.
        distribution: The proportions of the kinds.
        device: The device of the result.

    Returns:
        Images of shape (1, H, W) in float16 and in [0, 1]. They are the same at every call.
    """
    micrographs = load_micrographs(directory, distribution.micrograph_zooms)
    training = _build_supplementary_subset(micrographs.training, _SYNTHETIC_TRAINING_COUNT, size, distribution, seed=0)
    validation = _build_supplementary_subset(
        micrographs.validation, _SYNTHETIC_VALIDATION_COUNT, size, distribution, seed=1
    )
    return Split(
        training=[image.to(device) for image in training], validation=[image.to(device) for image in validation]
    )


def load_mri_slices(directory: Path, device: torch.device) -> Split[list[Tensor]]:
    """Load the magnitude slices under `mri/`, and hold out two subjects.

    Args:
        directory: The data directory. Each HDF5 dataset is a (slices, H, W) volume with the attribute `subject`.
        device: The device of the result.

    Returns:
        Each slice at up to three sizes, with shape (1, H, W), in float16 and in [0, 1].
    """
    split = Split[list[Tensor]](training=[], validation=[])
    for path in sorted((directory / "mri").glob("*.h5")):
        with h5py.File(path) as file:
            for volume in file.values():
                subset = split.validation if volume.attrs["subject"] in _VALIDATION_SUBJECTS else split.training
                native_size = min(volume.shape[1:])
                sizes = [size for size in (native_size, *_MRI_SIZES) if size <= native_size]
                for image in torch.from_numpy(volume[()].astype(np.float32)).to(device):
                    subset.extend(_resize_image(image[None] / image.max(), size / native_size) for size in sizes)
    return split
