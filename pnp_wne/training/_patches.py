"""Training scenes, and random patches of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._random import draw_normal_like


class Scene(NamedTuple):
    """One clean image, or several registered noisy exposures of the same subject.

    Attributes:
        exposures: The exposures, shape (exposures, C, H, W).
        mean: The mean of the first exposure.
        std: The standard deviation of the first exposure.
    """

    exposures: NDArray[np.floating]
    mean: float
    std: float

    @classmethod
    def from_exposures(cls, exposures: NDArray[np.floating]) -> "Scene":
        """Create a scene and compute its statistics.

        Args:
            exposures: The exposures, shape (exposures, C, H, W).

        Returns:
            A scene that refers to `exposures` without copying it.
        """
        return cls(
            exposures=exposures,
            mean=float(exposures[0].mean(dtype=np.float64)),
            std=float(exposures[0].std(dtype=np.float64)),
        )


class Patches(NamedTuple):
    """A batch of square patches, with the statistics of the whole scenes that they were cropped from.

    Attributes:
        exposures: Shape (exposures, B, C, size, size), with one exposure if the patches are clean and two if noisy.
        mean: The mean of each patch's scene, shape (B, 1, 1, 1).
        std: The standard deviation of each patch's scene, shape (B, 1, 1, 1).
    """

    exposures: Tensor
    mean: Tensor
    std: Tensor

    def simulate_noisy_pair(self, sigma: float, rng: np.random.Generator) -> "Patches":
        """Simulate two exposures of clean patches, with independent Gaussian noise.

        Args:
            sigma: The standard deviation of the noise, in the units of the patches.
            rng: The source of the noise.

        Returns:
            Patches with two exposures and unchanged statistics.
        """
        copies = self.exposures.expand(2, -1, -1, -1, -1)
        return self._replace(exposures=copies + sigma * draw_normal_like(copies, rng))


def _draw_patch(scene: Scene, size: int, rng: np.random.Generator) -> NDArray[np.floating]:
    """Crop, rotate and flip up to two exposures of `scene` at random, giving (exposures, C, size, size)."""
    height, width = scene.exposures.shape[-2:]
    top = rng.integers(height - size + 1)
    left = rng.integers(width - size + 1)
    exposure_indices = rng.permutation(len(scene.exposures))[:2]
    crop = scene.exposures[exposure_indices, :, top : top + size, left : left + size]
    rotated = np.rot90(crop, int(rng.integers(4)), axes=(2, 3))
    return rotated[..., ::-1] if rng.integers(2) else rotated


def draw_patches(
    scenes: Sequence[Scene], count: int, size: int, rng: np.random.Generator, device: torch.device
) -> Patches:
    """Crop patches from random scenes at random positions, each in one of the eight rotations and reflections.

    Args:
        scenes: Scenes with equal channel counts. Either all have one exposure, or all have several.
        count: The number of patches.
        size: The height and width of a patch, in pixels; at most that of the smallest scene.
        rng: The source of all random choices.
        device: The device of the result.

    Returns:
        Patches in float32. A scene with several exposures contributes two of them, in random order.
    """
    selected_scenes = [scenes[index] for index in rng.integers(len(scenes), size=count).tolist()]
    crops = np.stack([_draw_patch(scene, size, rng) for scene in selected_scenes], axis=1, dtype=np.float32)
    statistics = torch.tensor([(scene.mean, scene.std) for scene in selected_scenes], device=device)
    mean, std = statistics.T[..., None, None, None]
    return Patches(exposures=torch.from_numpy(crops).to(device), mean=mean, std=std)
