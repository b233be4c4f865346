"""`Prior`, which adapts a denoiser to the call that the samplers make, and the default fitted settings."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..backbones import pad_to_multiple
from ..operators import crop_to_shape
from ..samplers import Schedule, ScheduleModel, rms
from ._capabilities import DenoiserCapabilities
from ._cards import WEIGHTS_DIRECTORY, Quality
from ._tiling import TileExtractor, denoise_in_tiles
from ._wne import WNE, Statistics

SETTINGS_FILE = WEIGHTS_DIRECTORY / "tunings.json"
"""The fitted settings that belong to no single prior. `recipes/settings.py` writes this file."""


def load_fitted_settings(kind: str) -> dict[str, Any]:
    """Read one entry of `SETTINGS_FILE`.

    Args:
        kind: The entry's key, such as "sampler" or "volumes".

    Returns:
        The decoded JSON object.
    """
    settings: dict[str, Any] = json.loads(SETTINGS_FILE.read_text(encoding="utf-8"))[kind]
    return settings


@functools.cache
def load_default_schedule_models(kind: str) -> dict[str, ScheduleModel]:
    """Load the schedule models for a denoiser that has no fitted ones.

    Args:
        kind: "given" for a denoiser that takes `sigma`, "blind" for one that is controlled by noise injection,
            "volumes" for the deconvolution of volumes, or "fast" for `quality="fast"`.

    Returns:
        The models by schedule key, "hqs" and "admm". All callers share this cached dictionary.
    """
    return {key: ScheduleModel.from_json(stored) for key, stored in load_fitted_settings(kind).items()}


@dataclass(frozen=True)
class Prior:
    """A denoiser that accepts images of any size, on any device.

    Attributes:
        denoiser: The normalization-equivariant denoiser.
        device: The denoiser's device.
        is_bundled: It is the registry's private copy of a bundled prior, so its weights never change.
        use_half_precision: 16-bit arithmetic was requested, for the devices on which it is faster.
        runs_blind: `sigma` is not passed to the denoiser, which then infers the noise level itself.
        quality: The tier whose schedules are used.
    """

    denoiser: WNE
    device: torch.device
    is_bundled: bool = False
    use_half_precision: bool = False
    runs_blind: bool = False
    quality: Quality = "default"

    @property
    def capabilities(self) -> DenoiserCapabilities:
        """The denoiser's capabilities."""
        return self.denoiser.capabilities

    @property
    def needs_noise_injection(self) -> bool:
        """Whether the denoiser's strength is set by adding noise to its input.

        A blind network trained inside `WNE` removes noise of any level. One trained without it would not remove the
        injected noise.
        """
        return self.denoiser.blind and not self.denoiser.pretrained

    @property
    def accepts_sigma_map(self) -> bool:
        """Whether the denoiser uses a spatially varying noise level."""
        return self.capabilities.sigma == "map" and not self.runs_blind

    def get_schedule_model(self, method: str, for_volumes: bool = False) -> ScheduleModel:
        """Look up the schedule model that was fitted to this denoiser, or else the default one.

        A model that was fitted for `quality` has a key such as "hqs, fast". Without one, "fast" uses a general
        model for networks of real images that take `sigma`. Any other prior then takes half of its default steps.

        Args:
            method: The schedule key, "hqs" or "admm".
            for_volumes: Select the model for the deconvolution of volumes. It is ignored under noise injection.

        Returns:
            The schedule model.
        """
        key = method
        if self.needs_noise_injection:
            default_kind = "blind"
        elif for_volumes:
            key = f"{method} in volumes"
            default_kind = "volumes"
        else:
            default_kind = "given"
        fitted_models = self.denoiser.schedule_models
        if tier_model := fitted_models.get(f"{key}, {self.quality}"):
            return tier_model
        # The general model was fitted on real images. On MRI it is up to 1.5 dB below half of the prior's own steps.
        suits_general_model = default_kind == "given" and self.capabilities.learned and self.capabilities.channels != 2
        if self.quality == "fast" and suits_general_model:
            return load_default_schedule_models("fast")[method]
        return self.scale_step_counts(fitted_models.get(key) or load_default_schedule_models(default_kind)[method])

    def scale_step_counts(self, model: ScheduleModel) -> ScheduleModel:
        """Adapt a schedule model that was fitted for the default tier to `quality`.

        Args:
            model: The schedule model.

        Returns:
            For "fast", a model of half the steps. Otherwise `model`, because more steps than were fitted gain nothing.
        """
        if self.quality != "fast":
            return model
        min_steps, max_steps = model.steps
        return replace(model, steps=(math.ceil(min_steps / 2), math.ceil(max_steps / 2)))

    def select_per_image[Setting: (Tensor, Schedule)](self, get_setting: Callable[["Prior"], Setting]) -> Setting:
        """Take each image's setting from the prior that denoises it, which differs only in a blend of priors.

        Args:
            get_setting: Maps a prior to its setting for the whole batch: a (B, 1, 1, 1) tensor or a schedule.

        Returns:
            The setting of the batch.
        """
        return get_setting(self)

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Denoise a batch, in tiles if it is large. All tiles of an image are normalized by the same statistics.

        Args:
            x: The noisy images, (B, C, *spatial), on any device.
            sigma: The noise standard deviation in the units of `x`, (B, 1, 1, 1) or a (B, 1, *spatial) map. A map is
                reduced to its RMS if the denoiser does not accept one.

        Returns:
            The denoised images, with the shape and device of `x`.
        """
        if self.capabilities.sigma != "map" and sigma[0].numel() > 1:
            sigma = rms(sigma)
        input_device = x.device
        x = x.to(self.device)
        sigma = sigma.to(self.device)
        statistics = self._compute_statistics(x, sigma)
        size_divisor = self.capabilities.multiple

        def denoise_tiles(extract_tiles: TileExtractor) -> Tensor:
            tiles = extract_tiles(x)
            tile_sigma = extract_tiles(sigma)
            if sigma[0].numel() > 1:
                tile_sigma = pad_to_multiple(tile_sigma, size_divisor)
            output: Tensor = self.denoiser(
                pad_to_multiple(tiles, size_divisor),
                None if self.runs_blind else tile_sigma,
                statistics=Statistics(mean=extract_tiles(statistics.mean), std=extract_tiles(statistics.std)),
            )
            return crop_to_shape(output, tiles.shape[2:])

        return denoise_in_tiles(denoise_tiles, x, halo=self.capabilities.reach).to(input_device)

    def _compute_statistics(self, x: Tensor, sigma: Tensor) -> Statistics:
        """Compute the offset and scale by which each whole image is normalized."""
        # In normalized units nothing overflows, so on a GPU one kernel can replace the 16 of the general computation.
        if x.is_cuda and not self.denoiser.pretrained and not x.requires_grad:
            std, mean = torch.std_mean(x, tuple(range(1, x.ndim)), correction=0, keepdim=True)
            return Statistics(mean=mean, std=std)
        return self.denoiser.compute_statistics(x, sigma)
