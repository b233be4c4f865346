"""The loss terms of each training stage of the bundled priors."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import augmentation
import fluorescence
import numpy as np
import torch
from batch_operations import to_batch_tensor
from camera_noise import simulate_camera
from patch_dataset import PatchDataset
from prior_configs import PriorConfig
from torch import Tensor
from volume_deconvolution import TRAINING_VOLUME_SHAPE, deconvolution_loss

from pnp_wne import WNE, training
from pnp_wne.samplers import rms
from pnp_wne.training import LossTerm, Patches

# The noise standard deviation of the Noise2Noise pairs, for images in [0, 1].
_PAIR_SIGMA = 10 / 255
# Probability that a batch of the "camera" prior has white Gaussian noise instead.
_CAMERA_WHITE_NOISE_PROBABILITY = 0.1
# The weight of the denoising loss for the noise type, Gaussian or Poisson, that a prior is not primarily for.
_SECONDARY_NOISE_WEIGHT = 0.25
# Default probability that a patch is from the supplementary scenes, for a prior that has them.
_SUPPLEMENTARY_PROBABILITY = 0.25


class PriorDatasets(NamedTuple):
    """The training images or the validation images of a prior.

    Attributes:
        primary: Photographs or MRI slices.
        supplementary: Grayscale scenes of the kinds that photographs lack, if the prior uses them.
    """

    primary: PatchDataset
    supplementary: PatchDataset | None = None


def _evaluate_weighted_term(term: LossTerm, weight: float) -> Tensor:
    """Return `weight * term()`. It is a module-level function, because a captured loss term must be picklable."""
    return weight * term()


@dataclass(frozen=True, kw_only=True)
class LossTerms:
    """Draws the loss terms of one step, with one public method for each stage.

    Attributes:
        config: The configuration of the prior.
        denoiser: The model to train.
        datasets: The images to draw patches from.
        batch_size: The number of patches in a batch.
        patch_size: Their height and width, in pixels.
        volume_probability: The probability that an unrolled solve deconvolves a volume.
        rng: The generator of this step.
    """

    config: PriorConfig
    denoiser: WNE
    datasets: PriorDatasets
    batch_size: int
    patch_size: int
    volume_probability: float
    rng: np.random.Generator

    def draw_denoising_terms(self) -> list[LossTerm]:
        """Return the term of the `denoise` stage, for the prior's type of noise."""
        if self.config.noise == "pairs":
            candidates = self._draw_patches(batch_count=3).simulate_noisy_pair(_PAIR_SIGMA, self.rng)
            pairs = augmentation.select_low_contrast_patches(candidates, self.batch_size)
            return [training.noise2noise_loss(self.denoiser, pairs)]
        if self.config.noise == "camera" and self.rng.random() > _CAMERA_WHITE_NOISE_PROBABILITY:
            patches, noisy = simulate_camera(self._draw_patches(), self.rng)
            return [training.sensor_loss(self.denoiser, patches, noisy, rms(noisy - patches.exposures[0]), self.rng)]
        return [training.supervised_loss(self.denoiser, self._draw_patches(), self.rng)]

    def draw_schedule_terms(self) -> list[LossTerm]:
        """Return the term of the `schedules` stage: the error of one unrolled solve."""
        if self.config.domain == "specimens":
            return [self._draw_solver_term()]
        return [self._draw_gaussian_solver_term()]

    def draw_in_loop_terms(self) -> list[LossTerm]:
        """Return the terms of the `in-loop` stage: an unrolled solve first, then terms that preserve denoising."""
        if self.config.domain == "specimens":
            photon_term = self._draw_photon_denoising_term(self._draw_specimens())
            gaussian_term = training.supervised_loss(self.denoiser, self._draw_patches(0.6), self.rng)
            return [
                self._draw_solver_term(),
                partial(_evaluate_weighted_term, photon_term, 0.5),
                partial(_evaluate_weighted_term, gaussian_term, _SECONDARY_NOISE_WEIGHT),
            ]
        terms = [self._draw_solver_term()]
        terms.append(training.supervised_loss(self.denoiser, self._draw_patches(batch_count=2), self.rng))
        if self.config.domain != "mri":
            specimens = fluorescence.convert_to_specimens(self._draw_patches(2 * _SUPPLEMENTARY_PROBABILITY), self.rng)
            photon_term = self._draw_photon_denoising_term(specimens)
            terms.append(partial(_evaluate_weighted_term, photon_term, _SECONDARY_NOISE_WEIGHT))
        return terms

    def _draw_patches(
        self, supplementary_probability: float = _SUPPLEMENTARY_PROBABILITY, batch_count: int = 1
    ) -> Patches:
        """Draw `batch_count` batches of clean, augmented patches with the prior's channels."""
        patches = self.datasets.primary.draw_patches(batch_count * self.batch_size, self.patch_size, self.rng)
        if self.config.is_color:
            patches = augmentation.augment_colors(patches, self.rng)
        if self.datasets.supplementary is not None:
            patches = self._substitute_patches(patches, self.datasets.supplementary, supplementary_probability)
        if self.config.domain == "mri":
            patches = augmentation.add_mri_phase(patches, self.rng)
        return patches

    def _substitute_patches(self, patches: Patches, dataset: PatchDataset, probability: float) -> Patches:
        """Replace each patch, with the given probability, by one from the grayscale `dataset`."""
        count, channel_count = patches.exposures.shape[1:3]
        substitutes = dataset.draw_patches(count * channel_count, self.patch_size, self.rng)
        if self.config.is_color:
            substitutes = augmentation.compose_color_patches(substitutes, self.rng)
        # A flat patch gives the schedule no gradient.
        has_contrast = substitutes.exposures[0].std((1, 2, 3), keepdim=True) > 0.01 * substitutes.std
        is_replaced = has_contrast & to_batch_tensor(self.rng.random(count) < probability, patches.std).bool()
        return Patches(
            exposures=torch.where(is_replaced, substitutes.exposures, patches.exposures),
            mean=torch.where(is_replaced, substitutes.mean, patches.mean),
            std=torch.where(is_replaced, substitutes.std, patches.std),
        )

    def _draw_specimens(self) -> Patches:
        """Draw hazy patches: mostly supplementary scenes, and in one batch of ten, converted photographs."""
        if self.rng.random() < 0.1:
            patches = fluorescence.convert_to_specimens(self._draw_patches(supplementary_probability=0), self.rng)
        else:
            patches = self._draw_patches(supplementary_probability=0.9)
        return fluorescence.add_haze(patches, self.rng)

    def _draw_photon_denoising_term(self, patches: Patches) -> LossTerm:
        """Return the loss of denoising `patches` as a photon detector measures them."""
        measurement = fluorescence.simulate_photon_counts(patches, self.rng)
        return training.sensor_loss(self.denoiser, patches, measurement.noisy, measurement.estimated_sigma, self.rng)

    def _draw_gaussian_solver_term(self) -> LossTerm:
        """Return the error of an unrolled solve of a random 2-D problem with Gaussian noise."""
        patches = self._draw_patches(_SUPPLEMENTARY_PROBABILITY / 2)
        return training.in_loop_loss(self.denoiser, patches, self.rng, self.config.quality)

    def _draw_solver_term(self) -> LossTerm:
        """Return the error of an unrolled solve of a volume, of photon counts, or of data with Gaussian noise."""
        if self.rng.random() < self.volume_probability:
            return partial(deconvolution_loss, self.denoiser, "hqs", TRAINING_VOLUME_SHAPE, self.rng)
        if self.rng.random() < self.config.photon_counting_probability:
            return training.photon_counting_loss(self.denoiser, self._draw_specimens(), self.rng)
        return self._draw_gaussian_solver_term()


STAGES = {
    "denoise": LossTerms.draw_denoising_terms,
    "in-loop": LossTerms.draw_in_loop_terms,
    "schedules": LossTerms.draw_schedule_terms,
}


def sum_terms(terms: list[LossTerm]) -> Tensor:
    """Evaluate `terms` in order, without CUDA graphs, and return their scalar sum."""
    return torch.stack([term() for term in terms]).sum()


def can_capture_solver_term(term: LossTerm, denoiser: WNE) -> bool:
    """Return whether a CUDA graph can capture the unrolled solve `term` of `denoiser`.

    It cannot capture the noise that the solvers inject for a blind prior, nor the simulation of a volume.
    """
    is_volume = isinstance(term, partial) and term.func is deconvolution_loss
    return not denoiser.blind and not is_volume
