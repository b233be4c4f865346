"""The training variants that Saied and Fleuret (arXiv 2605.08193) compare with the WNE wrapper."""

import numpy as np
import torch
from torch import Tensor, nn

from ..priors import WNE, Statistics
from ..runtime import use_mixed_precision
from ._corruptions import corrupt

VARIANTS = ("bare", "wne", "input-only", "multi-noise", "soft-ne")

# For images in [0, 1].
_MAX_MULTI_NOISE_SIGMA = 55 / 255


class InputNormalization(nn.Module):
    """The ablation of WNE that normalizes the input but does not denormalize the output: `g((y - mean) / std)`.

    Args:
        backbone: The network `g`.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, y: Tensor) -> Tensor:
        """Apply the backbone to (B, C, H, W) images, each normalized to zero mean and unit variance."""
        mean, std = Statistics.from_images(y)
        output: Tensor = self.backbone((y - mean) / torch.where(std > 0, std, 1))
        return output


def variant_of(backbone: nn.Module, variant: str) -> nn.Module:
    """Build the blind denoiser of a training variant.

    Args:
        backbone: A network that maps noisy (B, C, H, W) images to clean ones.
        variant: "wne" wraps `backbone` in `WNE`, and "input-only" normalizes only its input. "bare", "multi-noise"
            and "soft-ne" use it unchanged, and differ only in `variant_loss`.

    Returns:
        A module that contains `backbone` itself, not a copy.

    Raises:
        ValueError: If `variant` is not in `VARIANTS`.
    """
    if variant not in VARIANTS:
        raise ValueError(f"variant is {variant!r}. Choose one of {', '.join(VARIANTS)}.")
    if variant == "wne":
        return WNE(backbone, blind=True)
    if variant == "input-only":
        return InputNormalization(backbone)
    return backbone


def variant_loss(
    model: nn.Module, variant: str, clean: Tensor, sigma: float, rng: np.random.Generator, corruption: str = "gaussian"
) -> Tensor:
    """Corrupt a batch as a training variant prescribes, and compute the mean squared error of denoising it.

    Args:
        model: The result of `variant_of`.
        variant: One of `VARIANTS`. "multi-noise" replaces `sigma` by a uniform draw from [0, 55/255] for each patch.
            "soft-ne" applies a random scale and shift, each from [0, 1], to both the input and the target.
        clean: Patches in [0, 1], shape (B, C, H, W).
        sigma: The `level` that is passed to `corrupt`.
        rng: The source of all random draws.
        corruption: One of `CORRUPTIONS`.

    Returns:
        The scalar loss, in squared units of `clean`.

    Raises:
        ValueError: If `corruption` is not in `CORRUPTIONS`.
    """
    # Every variant draws all three, so that the variants get the same noise from the same seed.
    scale, shift, sigma_fraction = torch.from_numpy(rng.random((3, len(clean), 1, 1, 1))).to(clean)
    level = sigma_fraction * _MAX_MULTI_NOISE_SIGMA if variant == "multi-noise" else sigma
    noisy = corrupt(clean, corruption, level, rng)
    if variant == "soft-ne":
        noisy = scale * noisy + shift
        clean = scale * clean + shift
    with use_mixed_precision(clean.device):
        estimate = model(noisy)
    return nn.functional.mse_loss(estimate.float(), clean)
