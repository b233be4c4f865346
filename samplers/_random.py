"""Random draws that depend neither on the global generator nor on an image's index in the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def draw_normal_noise(like: Tensor, key: Sequence[int], sample_numbers: Sequence[int] = (0,)) -> Tensor:
    """Draw one image of standard normal noise for each sample number.

    Args:
        like: A batch, (B, C, *spatial), that supplies the image shape, dtype and device.
        key: Non-negative integers, such as `(seed, stream, step)`, that seed the draw.
        sample_numbers: One identifier for each image. Equal `key` and identifier give equal noise.

    Returns:
        The noise, (len(sample_numbers), C, *spatial).
    """
    device = like.device if like.is_cuda else torch.device("cpu")
    noise_images = []
    for sample_number in sample_numbers:
        (seed,) = np.random.SeedSequence([sample_number, *key]).generate_state(1)
        generator = torch.Generator(device).manual_seed(int(seed))
        noise_images.append(torch.randn(like.shape[1:], generator=generator, dtype=like.dtype, device=device))
    return torch.stack(noise_images).to(like.device)
