"""The noise distributions and JPEG compression that Saied and Fleuret (arXiv 2605.08193) evaluate."""

import io
import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

CORRUPTIONS = ("gaussian", "uniform", "laplace", "rayleigh", "jpeg")


def _compress_jpeg(image: Tensor, quality: int) -> Tensor:
    """Encode a (C, H, W) image in [0, 1] as JPEG, and return the decoded image."""
    buffer = io.BytesIO()
    pixels = image.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy(force=True)
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    decoded = np.atleast_3d(np.asarray(Image.open(buffer)))
    return torch.tensor(decoded).permute(2, 0, 1).to(image) / 255


def _draw_unit_noise(distribution: str, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw independent noise of unit variance from one of the four distributions in `CORRUPTIONS`."""
    if distribution == "gaussian":
        return rng.standard_normal(shape)
    if distribution == "uniform":
        return rng.uniform(-math.sqrt(3), math.sqrt(3), shape)
    if distribution == "laplace":
        return rng.laplace(0, math.sqrt(0.5), shape)
    return rng.rayleigh(math.sqrt(2 / (4 - math.pi)), shape)


def corrupt(x: Tensor, kind: str, level: float | Tensor, rng: np.random.Generator) -> Tensor:
    """Add noise to images, or compress them as JPEG.

    Rayleigh noise is not centered: its mean is 1.91 times `level`.

    Args:
        x: Images of shape (B, C, H, W). For "jpeg" they must be in [0, 1], with 1 or 3 channels.
        kind: "gaussian", "uniform", "laplace", "rayleigh" or "jpeg".
        level: The standard deviation of the noise, in the units of `x`: a number, or a tensor that broadcasts against
            `x`. For "jpeg" it is the quality, up to 100.
        rng: The source of the noise. "jpeg" does not use it.

    Returns:
        The corrupted images, with the shape, type and device of `x`.

    Raises:
        ValueError: If `kind` is not in `CORRUPTIONS`.
    """
    if kind not in CORRUPTIONS:
        raise ValueError(f"kind is {kind!r}, which is not a corruption. Choose one of {', '.join(CORRUPTIONS)}.")
    if kind == "jpeg":
        return torch.stack([_compress_jpeg(image, int(level)) for image in x])
    return x + level * torch.from_numpy(_draw_unit_noise(kind, x.shape, rng)).to(x)
