"""Comparison of a trained model with the bundled prior on the validation scenes."""

import math
import warnings

import numpy as np
import torch
from deepinv.physics import Denoising
from torch import Tensor

from .._doubts import ReconstructionWarning
from ..api import solve
from ..priors import WNE
from ._patches import Scene
from ._random import draw_normal_like

_MAX_SCENE_COUNT = 8
# Height and width of the evaluated crop, in pixels.
_MAX_CROP_SIZE = 256
# Standard deviation of the noise that is added to a clean scene, in normalized units.
_ADDED_NOISE_SIGMA = 0.1


def _build_input_and_target(scene: Scene, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return a noisy (1, C, H, W) center crop and its (C, H, W) target: a second exposure, or the clean image."""
    height, width = scene.exposures.shape[2:]
    top = max(0, (height - _MAX_CROP_SIZE) // 2)
    left = max(0, (width - _MAX_CROP_SIZE) // 2)
    exposures = torch.tensor(scene.exposures[:2, :, top : top + _MAX_CROP_SIZE, left : left + _MAX_CROP_SIZE])
    if len(exposures) > 1:
        return exposures[:1], exposures[1]
    return exposures + _ADDED_NOISE_SIGMA * draw_normal_like(exposures, rng), exposures[0]


def _compute_denoising_error(denoiser: WNE | None, noisy: Tensor, target: Tensor, device: torch.device) -> float:
    """Return the mean squared error of `solve` with `denoiser`, or with the bundled prior for None."""
    with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
        estimate = solve(Denoising(), noisy, denoiser, device=device, progress=False).x
    return float((estimate - target).square().mean())


def measure_gain_over_bundled_prior(denoiser: WNE, scenes: list[Scene], device: torch.device) -> float:
    """Measure how much better `solve` denoises with `denoiser` than with the bundled prior.

    The noise of a noisy target adds to both errors, so the result then underestimates the true difference.

    Args:
        denoiser: The trained model.
        scenes: The validation scenes. At most 8 evenly spaced ones are evaluated.
        device: The device to solve on.

    Returns:
        The PSNR improvement in dB; negative if the bundled prior is better.
    """
    rng = np.random.default_rng(0)
    stride = math.ceil(len(scenes) / _MAX_SCENE_COUNT)
    # NumPy scalars, so that an error of zero does not raise ZeroDivisionError at the end of a run.
    bundled_error = np.float64(0)
    trained_error = np.float64(0)
    for scene in scenes[::stride]:
        noisy, target = _build_input_and_target(scene, rng)
        bundled_error += _compute_denoising_error(None, noisy, target, device)
        trained_error += _compute_denoising_error(denoiser, noisy, target, device)
    return float(10 * np.log10(bundled_error / trained_error))
