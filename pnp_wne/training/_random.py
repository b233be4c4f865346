"""Random tensors that are drawn on the device, but seeded by a NumPy generator, so that a step is reproducible."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def create_torch_generator(x: Tensor, rng: np.random.Generator) -> torch.Generator:
    """Create a PyTorch generator.

    Args:
        x: A tensor on the generator's device.
        rng: Supplies the seed, in one draw.

    Returns:
        The seeded generator.
    """
    return torch.Generator(x.device).manual_seed(int(rng.integers(2**62)))


def draw_normal_like(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw standard normal noise.

    Args:
        x: Supplies the shape, type and device.
        rng: Supplies the seed, in one draw.

    Returns:
        Independent samples with the shape of `x`.
    """
    return torch.randn(x.shape, generator=create_torch_generator(x, rng), dtype=x.dtype, device=x.device)


def draw_smooth_noise_like(x: Tensor, knot_count: int, rng: np.random.Generator) -> Tensor:
    """Draw a smooth random field by bicubic interpolation of a coarse grid of standard normal values.

    Args:
        x: Supplies the shape (B, C, H, W), type and device.
        knot_count: The number of grid points along each spatial axis.
        rng: Supplies the seed, in one draw.

    Returns:
        A field of approximately unit variance, with the shape of `x`.
    """
    knots = draw_normal_like(x[..., :knot_count, :knot_count], rng)
    return functional.interpolate(knots, x.shape[2:], mode="bicubic")
