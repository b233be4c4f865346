"""Training and caching of the models that the experiments in `paper.py` compare."""

import functools
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from benchmark_data import read_image
from torch import Tensor, nn

from pnp_wne import WNE, backbones, io, load_denoiser, save_denoiser, training


class _BatchShape(NamedTuple):
    """The number of patches in a training batch, and their height and width in pixels."""

    patch_count: int
    patch_size: int


_CNN_BATCH_SHAPES = {
    "small": _BatchShape(patch_count=8, patch_size=40),
    "paper": _BatchShape(patch_count=128, patch_size=70),
}
_TRANSFORMER_BATCH_SHAPES = {
    "small": _BatchShape(patch_count=4, patch_size=32),
    "paper": _BatchShape(patch_count=32, patch_size=64),
}
_NOISE2NOISE_BATCH_SHAPE = _BatchShape(patch_count=24, patch_size=48)
_NOISE2NOISE_SIGMA = 10 / 255

# Arguments of `backbones.build` for `--scale small`. Its defaults are the paper's sizes.
_SMALL_CNN_OPTIONS = {"depth": 8, "width": 32}
_SMALL_TRANSFORMER_OPTIONS: dict[str, dict[str, Any]] = {
    "swinir": {"width": 24, "depths": (2, 2)},
    "restormer": {"width": 16, "blocks": (1, 1, 1, 1), "refinement": 1},
}


class ModelCache:
    """Trains each model on first use, and stores it in the output directory for later experiments."""

    def __init__(self, arguments: Namespace) -> None:
        """Create the cache without reading any file.

        Args:
            arguments: The command line, for `--train`, `--scale`, `--minutes`, `--output` and `--device`.
        """
        self._arguments = arguments

    @functools.cached_property
    def _scenes(self) -> list[training.Scene]:
        """The training images, in grayscale."""
        if self._arguments.train is None:
            raise SystemExit("This experiment trains models: pass --train DIRECTORY.")
        paths = io.list_files(Path(self._arguments.train), io.IMAGE_SUFFIXES)
        return [training.Scene.from_exposures(read_image(path).mean(1, keepdim=True).half().numpy()) for path in paths]

    def draw_patches(self, patch_count: int, rng: np.random.Generator, patch_size: int = 70) -> Tensor:
        """Draw clean patches from the training images.

        Args:
            patch_count: Number of patches.
            rng: Random number generator.
            patch_size: Height and width in pixels.

        Returns:
            The patches, shape (patch_count, 1, patch_size, patch_size).

        Raises:
            SystemExit: `--train` was not given.
        """
        return training.draw_patches(self._scenes, patch_count, patch_size, rng, self._arguments.device).exposures[0]

    def get_model(self, backbone_name: str, variant: str, level: float, corruption: str = "gaussian") -> nn.Module:
        """Load or train a blind denoiser for one noise level.

        Args:
            backbone_name: One of `backbones.NAMES`.
            variant: One of `training.VARIANTS`.
            level: Standard deviation of the training noise, in 8-bit units.
            corruption: Distribution of the training noise.

        Returns:
            The model, in evaluation mode.

        Raises:
            SystemExit: The model is not cached, and `--train` was not given.
        """
        scale = self._arguments.scale
        if backbone_name in _SMALL_TRANSFORMER_OPTIONS:
            small_options = _SMALL_TRANSFORMER_OPTIONS[backbone_name]
            batch_shape = _TRANSFORMER_BATCH_SHAPES[scale]
        else:
            small_options = _SMALL_CNN_OPTIONS
            batch_shape = _CNN_BATCH_SHAPES[scale]
        backbone_options = small_options if scale == "small" else {}

        torch.manual_seed(0)
        backbone = backbones.build(backbone_name, **backbone_options)
        model = training.variant_of(backbone, variant).to(self._arguments.device)

        def compute_loss(rng: np.random.Generator) -> Tensor:
            patches = self.draw_patches(batch_shape.patch_count, rng, batch_shape.patch_size)
            return training.variant_loss(model, variant, patches, level / 255, rng, corruption)

        self._load_or_train_weights(backbone, compute_loss, f"{backbone_name}-{variant}-{corruption}-{level:g}")
        return model.eval()

    def get_bare_noise2noise_model(self) -> nn.Module:
        """Load or train the backbone of the bundled Noise2Noise prior, with the same loss but without the wrapper.

        Returns:
            The model, in evaluation mode.

        Raises:
            SystemExit: The model is not cached, and `--train` was not given.
        """
        device = self._arguments.device
        torch.manual_seed(0)
        backbone = backbones.build(**load_denoiser("noise2noise").architecture).to(device)

        def compute_loss(rng: np.random.Generator) -> Tensor:
            patch_count, patch_size = _NOISE2NOISE_BATCH_SHAPE
            clean = training.draw_patches(self._scenes, patch_count, patch_size, rng, device)
            return training.noise2noise_loss(backbone, clean.simulate_noisy_pair(_NOISE2NOISE_SIGMA, rng))()

        self._load_or_train_weights(backbone, compute_loss, "unet-bare-noise2noise")
        return backbone.eval()

    def _load_or_train_weights(
        self, backbone: nn.Module, compute_loss: Callable[[np.random.Generator], Tensor], model_name: str
    ) -> None:
        """Load the cached weights into `backbone`, or train it in place and cache them."""
        minutes = self._arguments.minutes
        path = self._arguments.output / "models" / f"{model_name}-{self._arguments.scale}-{minutes:g}min.safetensors"
        if path.exists():
            load_denoiser(path, backbone)
            return
        checkpoint_path = path.with_suffix(".checkpoint")
        # No model is selected by its validation loss, so that loss can use the training images.
        training.fit(backbone, compute_loss, compute_loss, minutes=minutes, checkpoint=checkpoint_path)
        save_denoiser(WNE(backbone), path)
        checkpoint_path.unlink()
