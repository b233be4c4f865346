"""Fit the ADMM schedule of tomography through unrolled reconstructions of simulated scans.

python recipes/ct_schedule.py DATA/train

It starts from the current schedule, and replaces it.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from ct_phantoms import generate_phantom
from torch import Tensor
from torch.nn import functional

from pnp_wne import Reconstructor, load_denoiser, operators
from pnp_wne.modalities import TOMOGRAPHY_SCHEDULE_FILE, load_tomography_schedule
from pnp_wne.runtime import write_atomically
from pnp_wne.simulation import simulate_projections

_IMAGE_SIZE = 80
_VIEW_COUNT_RANGE = (8, 130)
# The noise of a back-projection, relative to the peak attenuation.
_IMAGE_NOISE_RANGE = (0.004, 0.3)
# The line integral through the middle of a uniform object of the peak attenuation.
_OPTICAL_DEPTH_RANGE = (1, 8)
_LIMITED_ANGLE_PROBABILITY = 0.15
_LEARNING_RATE = 0.04
_MAX_GRADIENT_NORM = 0.3


def _draw_log_uniform(bounds: tuple[float, float], generator: np.random.Generator) -> float:
    """Draw a number whose logarithm is uniform between those of `bounds`."""
    return math.exp(generator.uniform(*np.log(bounds)))


def compute_scan_loss(model: Reconstructor, directory: Path, generator: np.random.Generator) -> Tensor:
    """Simulate one scan, with white or photon noise, and return the log of the squared error of its reconstruction."""
    phantom = generate_phantom(directory, 2 * _IMAGE_SIZE, generator)
    view_count = round(_draw_log_uniform(_VIEW_COUNT_RANGE, generator))
    coverage = generator.uniform(0.5, 0.9) if generator.random() < _LIMITED_ANGLE_PROBABILITY else 1
    angles = generator.uniform(0, math.pi) + torch.arange(view_count) * coverage * math.pi / view_count
    line_integrals = simulate_projections(phantom, angles, _IMAGE_SIZE).numpy()
    sigma = _draw_log_uniform(_IMAGE_NOISE_RANGE, generator) * math.sqrt(view_count)

    if generator.random() < 0.5:
        operator = operators.tomography(angles, _IMAGE_SIZE, center=_IMAGE_SIZE // 2)
        y = line_integrals + sigma * generator.standard_normal(line_integrals.shape)
    else:
        spacing = generator.uniform(*_OPTICAL_DEPTH_RANGE) / _IMAGE_SIZE
        flat = math.exp(spacing * line_integrals.mean()) / (sigma * spacing) ** 2
        operator = operators.tomography(
            angles, _IMAGE_SIZE, center=_IMAGE_SIZE // 2, flat=flat, detector_spacing=spacing
        )
        y = generator.poisson(flat * np.exp(-spacing * line_integrals))
    x = model(torch.from_numpy(y).float()[None, None], operator)
    return functional.mse_loss(x[0], functional.avg_pool2d(phantom[None], 2)).log()


def main() -> None:
    """Optimize the schedule with Adam, whose learning rate falls linearly to zero, and write it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()

    generator = np.random.default_rng(0)
    model = Reconstructor(load_denoiser("grey").requires_grad_(False))
    schedule = load_tomography_schedule()
    tables = [schedule.knots.requires_grad_(), schedule.closing.requires_grad_()]
    optimizer = torch.optim.Adam(tables, lr=_LEARNING_RATE, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.steps)
    for _ in range(arguments.steps):
        optimizer.zero_grad()
        compute_scan_loss(model, arguments.data, generator).backward()
        torch.nn.utils.clip_grad_norm_(tables, _MAX_GRADIENT_NORM, error_if_nonfinite=True)
        optimizer.step()
        decay.step()
    write_atomically(TOMOGRAPHY_SCHEDULE_FILE, json.dumps(schedule.to_json()).encode() + b"\n")


if __name__ == "__main__":
    main()
