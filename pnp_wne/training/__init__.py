"""Training of priors: `train` for the user's images, and the loop and losses that the recipes build on."""

from ._checkpoint import select_initial_model
from ._corruptions import CORRUPTIONS, corrupt
from ._fit import Progress, fit
from ._in_loop import in_loop_loss, photon_counting_loss
from ._initialization import build_untrained_denoiser, expand_channels
from ._losses import noise2noise_loss, sensor_loss, supervised_loss
from ._patches import Patches, Scene, draw_patches
from ._random import create_torch_generator, draw_normal_like, draw_smooth_noise_like
from ._train import train
from ._trainer import LossTerm
from ._variants import VARIANTS, variant_loss, variant_of

__all__ = [
    "CORRUPTIONS",
    "VARIANTS",
    "LossTerm",
    "Patches",
    "Progress",
    "Scene",
    "build_untrained_denoiser",
    "corrupt",
    "create_torch_generator",
    "draw_normal_like",
    "draw_patches",
    "draw_smooth_noise_like",
    "expand_channels",
    "fit",
    "in_loop_loss",
    "noise2noise_loss",
    "photon_counting_loss",
    "select_initial_model",
    "sensor_loss",
    "supervised_loss",
    "train",
    "variant_loss",
    "variant_of",
]
