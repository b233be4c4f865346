"""Denoising network architectures, and `build`, which constructs one by name."""

from ._dncnn import DnCNN, NormalizationEquivariantCNN
from ._fused import fuse_cpu_convolutions
from ._noise_levels import broadcast_sigma
from ._padding import pad_to_multiple
from ._registry import NAMES, build
from ._unet import FastUNet

__all__ = [
    "NAMES",
    "DnCNN",
    "FastUNet",
    "NormalizationEquivariantCNN",
    "broadcast_sigma",
    "build",
    "fuse_cpu_convolutions",
    "pad_to_multiple",
]
