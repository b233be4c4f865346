"""The demonstration that `pnp-wne demo` runs."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skimage import data, metrics

from .. import io, operators
from ..api import solve
from ..priors import DenoiserLike
from ._options import DEFAULT_DEMO_OUTPUT, RestoreOptions

_OBSERVED_FRACTION = 0.2


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    """The outcome of `run_demo`.

    Attributes:
        output_path: The image that shows the input and the reconstruction side by side.
        observed_fraction: The fraction of the pixels that the input retains.
        input_psnr: The PSNR of the input, in dB.
        output_psnr: The PSNR of the reconstruction, in dB.
        iterations: The number of denoiser calls.
        seconds: The wall-clock time of the reconstruction.
    """

    output_path: Path
    observed_fraction: float
    input_psnr: float
    output_psnr: float
    iterations: int
    seconds: float


def _compute_psnr(image: NDArray[Any], reference: NDArray[Any]) -> float:
    """Return the PSNR in dB of an image whose peak is 255."""
    return float(metrics.peak_signal_noise_ratio(reference.astype(float), image.astype(float), data_range=255))


def run_demo(
    output_path: str | os.PathLike[str] = DEFAULT_DEMO_OUTPUT,
    *,
    denoiser: DenoiserLike | None = None,
    device: torch.device | str | None = None,
    seed: int = RestoreOptions.seed,
    overwrite: bool = False,
) -> DemoResult:
    """Remove 80% of the pixels of scikit-image's astronaut photograph (NASA), and reconstruct it.

    Args:
        output_path: The image file to write.
        denoiser: The prior, as in `solve`.
        device: Where to compute. By default it is a GPU if there is one.
        seed: The seed of the random mask.
        overwrite: Whether to replace an existing file.

    Returns:
        The quality and the cost of the reconstruction.

    Raises:
        ValueError: `output_path` exists and `overwrite` is not set, or its format cannot hold a color image.
    """
    output_path = Path(output_path)
    if output_path.exists(follow_symlinks=False) and not overwrite:
        raise ValueError(f"{output_path} already exists: set overwrite (--overwrite) to replace it.")
    photograph = data.astronaut()
    observed_mask = np.random.default_rng(seed).random(photograph.shape[:2]) < _OBSERVED_FRACTION
    y = photograph * observed_mask[..., None]
    io.require_writable(output_path, [io.Page(y)])

    start_time = time.perf_counter()
    result = solve(operators.inpainting(observed_mask), y, denoiser, sigma=0, device=device)
    seconds = time.perf_counter() - start_time

    io.write_pages(output_path, [io.Page(np.hstack([y, result.x]))], [photograph.dtype])
    return DemoResult(
        output_path=output_path,
        observed_fraction=_OBSERVED_FRACTION,
        input_psnr=_compute_psnr(y, photograph),
        output_psnr=_compute_psnr(result.x, photograph),
        iterations=int(result.iterations),
        seconds=seconds,
    )
