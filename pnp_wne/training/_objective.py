"""The training and validation losses of `train`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..priors import WNE
from ..samplers import rms
from ._in_loop import MIN_IN_LOOP_PATCH_SIZE, in_loop_loss
from ._patches import Patches, Scene, draw_patches
from ._trainer import LossTerm

# Height and width, in pixels. Smaller scenes get the largest multiple of 8 that fits.
_MAX_PATCH_SIZE = 64
_CUDA_BATCH_SIZE = 64
_DEFAULT_BATCH_SIZE = 12
_VALIDATION_BATCH_COUNT = 8
# Probability that a step also trains through a solver.
_IN_LOOP_PROBABILITY = 0.15


def can_train_in_loop(denoiser: WNE) -> bool:
    """Return whether `denoiser` accepts a noise level and has a backbone that a CUDA graph can capture."""
    return denoiser.capabilities.graph_safe and not denoiser.blind


@torch.no_grad()
def _estimate_clean_patches(denoiser: WNE, patches: Patches) -> Patches:
    """Return the first quarter of the patches: unchanged if clean, or else the denoised mean of two exposures."""
    count = len(patches.std) // 4
    exposures = patches.exposures[:, :count]
    if len(exposures) == 1:
        clean = exposures[0]
    else:
        sigma_of_mean = rms(exposures[0] - exposures[1]) / 2
        clean = denoiser(exposures.mean(0), sigma_of_mean)
    return Patches(exposures=clean[None], mean=patches.mean[:count], std=patches.std[:count])


@dataclass(frozen=True)
class Objective:
    """The two loss functions that `train` passes to `fit`.

    Attributes:
        denoiser: The model to train.
        denoising_loss: Builds the loss term of a batch of patches.
        training_scenes: The source of the training patches.
        validation_scenes: The source of the validation patches.
        device: The device of `denoiser`.
    """

    denoiser: WNE
    denoising_loss: Callable[[WNE, Patches, np.random.Generator], LossTerm]
    training_scenes: list[Scene]
    validation_scenes: list[Scene]
    device: torch.device

    def draw_training_loss(self, rng: np.random.Generator) -> Tensor | list[LossTerm]:
        """Draw a training batch from `rng`, and return its loss or the terms of its loss."""
        patches = self._draw_batch(self.training_scenes, rng)
        denoising_term = self.denoising_loss(self.denoiser, patches, rng)
        if not can_train_in_loop(self.denoiser):
            # The term is evaluated here, so that it is never captured in a CUDA graph.
            return denoising_term()
        terms = [denoising_term]
        # A prior that is trained only to denoise gradually gets worse inside the solvers.
        if patches.exposures.shape[-1] >= MIN_IN_LOOP_PATCH_SIZE and rng.random() < _IN_LOOP_PROBABILITY:
            terms.append(in_loop_loss(self.denoiser, _estimate_clean_patches(self.denoiser, patches), rng))
        return terms

    def compute_validation_loss(self, rng: np.random.Generator) -> Tensor:
        """Return the mean denoising loss of several validation batches that are drawn from `rng`."""
        losses = []
        for _ in range(_VALIDATION_BATCH_COUNT):
            patches = self._draw_batch(self.validation_scenes, rng)
            losses.append(self.denoising_loss(self.denoiser, patches, rng)())
        return torch.stack(losses).mean()

    def _draw_batch(self, scenes: list[Scene], rng: np.random.Generator) -> Patches:
        """Draw as many patches as suit the device, of a size that fits into every scene."""
        min_scene_size = min(min(scene.exposures.shape[2:]) for scene in scenes)
        patch_size = min(_MAX_PATCH_SIZE, min_scene_size) // 8 * 8
        batch_size = _CUDA_BATCH_SIZE if self.device.type == "cuda" else _DEFAULT_BATCH_SIZE
        return draw_patches(scenes, batch_size, patch_size, rng, self.device)
