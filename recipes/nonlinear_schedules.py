"""Fit the ADMM schedules of JPEG and phase retrieval through unrolled solves, starting from the current ones.

python recipes/nonlinear_schedules.py "jpeg grey" DATA/train
python recipes/nonlinear_schedules.py "jpeg rgb" DATA/train
python recipes/nonlinear_schedules.py "phase retrieval" DATA/train
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from deepinv.physics import Physics
from PIL import Image
from torch import Tensor

from pnp_wne import Reconstructor, load_denoiser, operators
from pnp_wne.modalities import NONLINEAR_SCHEDULES_FILE, load_nonlinear_schedule_model
from pnp_wne.runtime import write_atomically
from pnp_wne.samplers import ScheduleModel
from pnp_wne.simulation import build_coded_diffraction, simulate_intensities

_JPEG_CROP_SIZE = 80
_QUALITIES = (5, 10, 10, 15, 20, 30, 30, 50, 75, 90, 95)
_SUBSAMPLINGS = ((2, 2), (2, 2), (1, 2), (1, 1))
_NOISY_FRACTION = 0.15
_MAX_NOISE_LEVEL = 12

_DIFFRACTION_CROP_SIZE = 48
# The number of patterns, and the measured fraction of each.
_PATTERN_SETTINGS = ((1, 0.3), (1, 0.6), (1, 1), (2, 1), (4, 1), (4, 1), (4, 1), (4, 1))
_SHOT_NOISE_RANGE = (4, 90)

# The sources that were stored as JPEG before are reduced by this factor, which hides their own block grid.
_ZOOM = 0.75
# In 8-bit levels. The solver normalizes by the contrast, which is far lower in a flat crop than in a whole image.
_MIN_CROP_STD = 20
_BATCH_SIZE = 2
_MAX_GRADIENT_NORM = 0.2
_REPORT_INTERVAL = 25


class Example(NamedTuple):
    """A simulated problem in 8-bit levels.

    Attributes:
        x: The image, shape (1, C, H, W).
        physics: The operator.
        y: The measurement.
        sigma: The argument of `solve`.
    """

    x: Tensor
    physics: Physics
    y: Tensor
    sigma: float | None


def load_images(directory: Path, mode: str) -> list[Tensor]:
    """Read the PNG photographs of the training data in Pillow's `mode`, as 8-bit tensors of shape (1, C, H, W)."""
    images = []
    for path in sorted([*directory.glob("lossless/*.png"), *directory.glob("natural/*/*.png")]):
        with Image.open(path) as file:
            image = file.convert(mode)
        if path.parent.name != "lossless":
            image = image.resize((round(_ZOOM * image.width), round(_ZOOM * image.height)), Image.Resampling.LANCZOS)
        images.append(torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None])
    return images


def draw_crop(images: Sequence[Tensor], size: int, rng: np.random.Generator) -> Tensor:
    """Draw a square crop with enough contrast, in floating point."""
    while True:
        image = images[int(rng.integers(len(images)))]
        top, left = (rng.integers(length - size) for length in image.shape[2:])
        crop = image[..., top : top + size, left : left + size].float()
        if crop.mean(1).std() >= _MIN_CROP_STD:
            return crop


def simulate_jpeg(images: Sequence[Tensor], rng: np.random.Generator) -> Example:
    """Compress a crop with random settings, sometimes after adding noise."""
    x = draw_crop(images, _JPEG_CROP_SIZE, rng)
    physics = operators.jpeg(int(rng.choice(_QUALITIES)), subsampling=_SUBSAMPLINGS[rng.integers(len(_SUBSAMPLINGS))])
    sigma = rng.uniform(0, _MAX_NOISE_LEVEL) if rng.random() < _NOISY_FRACTION else 0.0
    y = physics.A(x + sigma * torch.from_numpy(rng.standard_normal(x.shape)).float())
    return Example(x=x, physics=physics, y=y, sigma=sigma)


def simulate_diffraction(images: Sequence[Tensor], rng: np.random.Generator) -> Example:
    """Measure coded diffraction patterns of a crop at half its resolution. The noise is left to the estimator."""
    x = torch.nn.functional.avg_pool2d(draw_crop(images, 2 * _DIFFRACTION_CROP_SIZE, rng), 2)
    pattern_count, measured_fraction = _PATTERN_SETTINGS[rng.integers(len(_PATTERN_SETTINGS))]
    physics = build_coded_diffraction(x.shape[2:], pattern_count, rng, measured_fraction=measured_fraction)
    alpha = np.exp(rng.uniform(*np.log(_SHOT_NOISE_RANGE))) * min(1, pattern_count / 4) ** 0.5
    return Example(x=x, physics=physics, y=simulate_intensities(physics.A(x), alpha, rng), sigma=None)


def fit_schedule(name: str, directory: Path, step_count: int, learning_rate: float, seed: int) -> ScheduleModel:
    """Minimize the mean logarithm of the squared error with Adam, whose learning rate falls linearly to zero.

    Args:
        name: The schedule.
        directory: The training data.
        step_count: The number of Adam steps.
        learning_rate: The initial learning rate.
        seed: Seed of the examples.

    Returns:
        The fitted model.
    """
    rng = np.random.default_rng(seed)
    is_rgb = name.endswith("rgb")
    images = load_images(directory, "RGB" if is_rgb else "L")
    denoiser = load_denoiser("colour" if is_rgb else "grey").requires_grad_(False)
    simulate_example = simulate_jpeg if name.startswith("jpeg") else simulate_diffraction
    # The loader caches its result, so these are the tensors that the solver reads.
    model = load_nonlinear_schedule_model(name)
    tables = [model.knots.requires_grad_(), model.closing.requires_grad_()]
    optimizer = torch.optim.Adam(tables, betas=(0.8, 0.99))
    losses = []
    for step in range(step_count):
        optimizer.zero_grad()
        for _ in range(_BATCH_SIZE):
            x, physics, y, sigma = simulate_example(images, rng)
            loss = (Reconstructor(denoiser, sigma=sigma)(y, physics) - x).abs().square().mean().log()
            (loss / _BATCH_SIZE).backward()
            losses.append(loss.item())
        if torch.nn.utils.clip_grad_norm_(tables, _MAX_GRADIENT_NORM).isfinite():
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / step_count)
            optimizer.step()
        if (step + 1) % _REPORT_INTERVAL == 0:
            print(f"step {step + 1}: {10 * np.log10(255**2 / np.exp(np.mean(losses))):.2f} dB", flush=True)
            losses.clear()
    return model


def main() -> None:
    """Fit one schedule, and replace it in its file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=["jpeg grey", "jpeg rgb", "phase retrieval"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=0.04)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    model = fit_schedule(arguments.name, arguments.data, arguments.steps, arguments.learning_rate, arguments.seed)
    stored = json.loads(NONLINEAR_SCHEDULES_FILE.read_text(encoding="utf-8"))
    stored["schedules"][arguments.name] = model.to_json()
    write_atomically(NONLINEAR_SCHEDULES_FILE, json.dumps(stored).encode() + b"\n")


if __name__ == "__main__":
    main()
