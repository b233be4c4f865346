"""Inputs that several benchmarks share: readers for the data sets, and seeded noise and masks."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import torch
from torch import Tensor

from pnp_wne import io
from pnp_wne.simulation import FloatArray

# The training corpus has each MRI slice at several sizes. The benchmarks use this one, in pixels.
_MRI_SLICE_SIZE = 200


class LevinCapture(NamedTuple):
    """One photograph with real camera shake, from Levin's data set. Each tensor has shape (1, 1, height, width).

    Attributes:
        truth: The sharp image, which is aligned with `blurred` only up to a shift.
        blurred: The captured image.
        kernel: The measured kernel, flipped to the convention of `operators.blur`.
    """

    truth: Tensor
    blurred: Tensor
    kernel: Tensor


def read_image(path: Path) -> Tensor:
    """Read the first page of an image file.

    Args:
        path: A file in any format that `pnp_wne` reads.

    Returns:
        A float32 image of shape (1, C, H, W). Unsigned integers are scaled to [0, 1].
    """
    pixels = next(io.read_pages(path)).pixels
    peak = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    scaled = np.atleast_3d(pixels).astype(np.float32, order="C") / peak
    return torch.from_numpy(scaled).permute(2, 0, 1)[None].contiguous()


def read_levin_capture(path: Path, device: torch.device) -> LevinCapture:
    """Read one capture of Levin's data set.

    Args:
        path: A MATLAB file with the arrays `x` (sharp), `y` (blurred) and `f` (kernel).
        device: Device of the returned tensors.

    Returns:
        The capture, in float32.
    """
    arrays = scipy.io.loadmat(path)
    tensors = {name: torch.from_numpy(arrays[name].copy()).float()[None, None].to(device) for name in ("x", "y", "f")}
    return LevinCapture(truth=tensors["x"], blurred=tensors["y"], kernel=tensors["f"].flip(2, 3))


def read_held_out_slices(directory: Path) -> list[FloatArray]:
    """Read three MRI magnitude images of subjects that were excluded from the prior's training.

    Args:
        directory: The `mri` directory of the training data.

    Returns:
        The images, each of shape (H, W).
    """
    # The training recipe defines which subjects are held out.
    sys.path.append(str(Path(__file__).parents[1] / "recipes"))
    import corpus

    _, validation_images = corpus.load_mri_slices(directory.parent, torch.device("cpu"))
    slices = [image[0] for image in validation_images if min(image.shape[1:]) == _MRI_SLICE_SIZE]
    return [image.double().numpy() for image in slices[len(slices) // 6 :: len(slices) // 3]]


def add_noise(y: Tensor, sigma: float, seed: int) -> Tensor:
    """Add white Gaussian noise that is the same on every device.

    Args:
        y: A real tensor of any shape.
        sigma: Noise standard deviation, in the units of `y`.
        seed: Seed of the noise.

    Returns:
        The noisy tensor.
    """
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(seed))
    return y + sigma * noise.to(y)


def generate_random_mask(x: Tensor, observed_fraction: float, seed: int) -> Tensor:
    """Generate a mask of independently observed pixels that is the same on every device.

    Args:
        x: An image of shape (..., H, W), which determines the mask's shape and device.
        observed_fraction: Probability that a pixel is observed.
        seed: Seed of the mask.

    Returns:
        A boolean mask of shape (H, W), true at observed pixels.
    """
    uniform = torch.rand(x.shape[-2:], generator=torch.Generator().manual_seed(seed))
    return (uniform < observed_fraction).to(x.device)
