"""The table of backbone names. Model files store these names and the keyword arguments of their builders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import deepinv
from torch import nn

from ._dncnn import DnCNN, NormalizationEquivariantCNN
from ._unet import FastUNet


def _build_swinir(channels: int, width: int = 60, depths: tuple[int, ...] = (6, 6, 6, 6)) -> nn.Module:
    """Construct deepinv's SwinIR with embedding dimension `width` and `depths[i]` layers in stage `i`."""
    network: nn.Module = deepinv.models.SwinIR(
        img_size=64,
        in_chans=channels,
        embed_dim=width,
        depths=depths,
        num_heads=[6] * len(depths),
        window_size=8,
        mlp_ratio=2,
        pretrained=None,
    )
    return network


def _build_restormer(
    channels: int, width: int = 48, blocks: tuple[int, ...] = (4, 6, 6, 8), refinement: int = 4
) -> nn.Module:
    """Construct deepinv's Restormer with `blocks[i]` blocks at scale `i` and `refinement` refinement blocks."""
    network: nn.Module = deepinv.models.Restormer(
        channels, channels, dim=width, num_blocks=blocks, num_refinement_blocks=refinement, pretrained=None
    )
    return network


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "unet": FastUNet,
    "dncnn": DnCNN,
    "fdncnn": partial(DnCNN, batch_norm=False),
    "se-arch": partial(DnCNN, batch_norm=False, bias=False),
    "ne-arch": NormalizationEquivariantCNN,
    "swinir": _build_swinir,
    "restormer": _build_restormer,
}

NAMES = tuple(_BUILDERS)
"""The architecture names that `build` accepts."""


def build(name: str, channels: int = 1, **options: Any) -> nn.Module:
    """Construct an untrained backbone.

    Args:
        name: One of `NAMES`.
        channels: The number of image channels.
        **options: The network size: `widths` and `blocks` for "unet", `width` and `depths` for "swinir", `width`,
            `blocks` and `refinement` for "restormer", and `depth` and `width` for the others. By default, all but
            "unet" have the size used by Saied and Fleuret (arXiv 2605.08193).

    Returns:
        A module that maps noisy images, (B, channels, H, W), to clean images of the same shape.

    Raises:
        ValueError: `name` is not in `NAMES`.
    """
    if name not in _BUILDERS:
        raise ValueError(f"There is no backbone {name!r}. Choose one of {', '.join(NAMES)}.")
    return _BUILDERS[name](channels, **options)
