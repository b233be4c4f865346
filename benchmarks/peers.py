"""The methods of other libraries that the benchmarks compare with, each configured as its documentation recommends.

A function named `create_*_runners` returns a dictionary from method name to runner. It is empty unless `--ffdnet` gives
the location of FFDNet's weights.
"""

import copy
import functools
from argparse import Namespace

import deepinv
import numpy as np
import torch
from deepinv.physics import Physics
from harness import Runner
from scipy import ndimage
from torch import Tensor, nn

from pnp_wne.backbones import pad_to_multiple
from pnp_wne.runtime import has_fast_bfloat16, use_mixed_precision

_DPIR_CALL_COUNT = 8
# DPIR returns NaN for noiseless data.
_MIN_DPIR_SIGMA = 1e-3

# ADMM for inpainting. The denoiser's noise levels were tuned on training photographs with 10% of the pixels observed.
_ADMM_INITIAL_SIGMA = 0.3
_ADMM_FINAL_SIGMA = 0.03
_ADMM_CALL_COUNT = 40
_ADMM_DUAL_DECAY = 0.5


class EvenSizePadding(nn.Module):
    """Extends deepinv's FFDNet, which requires an even height and width, to images of any size."""

    def __init__(self, network: nn.Module) -> None:
        """Wrap a network.

        Args:
            network: A denoiser that is called as `network(x, sigma)`.
        """
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Pad, denoise and crop images.

        Args:
            x: Noisy images, shape (B, C, H, W).
            sigma: Noise standard deviation.

        Returns:
            The denoised images, with the shape of `x`.
        """
        output: Tensor = self.network(pad_to_multiple(x, 2), sigma)
        return output[..., : x.shape[-2], : x.shape[-1]]


@functools.cache
def load_ffdnet(source: str, channel_count: int, device: torch.device) -> EvenSizePadding:
    """Load the pretrained FFDNet, once for each set of arguments.

    Args:
        source: The directory with `ffdnet_gray.pt` and `ffdnet_color.pt`, or `"download"`.
        channel_count: 1 or 3.
        device: Device of the weights.

    Returns:
        The network, in evaluation mode.
    """
    if channel_count == 1:
        depth = 15
        width = 64
        file_name = "ffdnet_gray.pt"
    else:
        depth = 12
        width = 96
        file_name = "ffdnet_color.pt"
    weights = source if source == "download" else f"{source}/{file_name}"
    network = deepinv.models.FFDNet(depth, width, channel_count, pretrained=weights, device=device)
    return EvenSizePadding(network).eval()


@functools.cache
def build_untrained_drunet(channel_count: int, device: torch.device) -> nn.Module:
    """Build DRUNet with random weights. It takes the same time as the trained network and needs no download.

    Args:
        channel_count: Number of image channels.
        device: Device of the weights.

    Returns:
        The network, in evaluation mode.
    """
    network: nn.Module = deepinv.models.DRUNet(channel_count, channel_count, pretrained=None, device=device).eval()
    return network


def create_dpir_runner(denoiser: nn.Module, operator: Physics, y: Tensor, sigma: float) -> Runner:
    """Set up deepinv's DPIR.

    Args:
        denoiser: A network that is called as `denoiser(x, sigma)`.
        operator: The forward operator.
        y: The measurement, shape (B, C, H, W).
        sigma: Noise standard deviation, for images in [0, 1].

    Returns:
        A runner that reconstructs `y`.
    """
    model = deepinv.optim.DPIR(max(sigma, _MIN_DPIR_SIGMA), denoiser, y.device)
    return lambda: (model(y, operator), _DPIR_CALL_COUNT)


def create_dpir_ffdnet_runners(arguments: Namespace, operator: Physics, y: Tensor, sigma: float) -> dict[str, Runner]:
    """Set up DPIR with FFDNet in float32, as deepinv runs it.

    Args:
        arguments: The command line, for `--ffdnet`.
        operator: The forward operator.
        y: The measurement, shape (B, C, H, W).
        sigma: Noise standard deviation, for images in [0, 1].

    Returns:
        The method `DPIR, FFDNet`, if the weights are available.
    """
    if arguments.ffdnet is None:
        return {}
    network = load_ffdnet(arguments.ffdnet, y.shape[1], y.device)
    return {"DPIR, FFDNet": create_dpir_runner(network, operator, y, sigma)}


def create_dpir_bfloat16_runners(arguments: Namespace, operator: Physics, y: Tensor, sigma: float) -> dict[str, Runner]:
    """Set up DPIR with FFDNet in bfloat16 and the channels-last layout, which is faster than deepinv's default.

    Args:
        arguments: The command line, for `--ffdnet`.
        operator: The forward operator.
        y: The measurement, shape (B, C, H, W).
        sigma: Noise standard deviation, for images in [0, 1].

    Returns:
        The method `DPIR, FFDNet in bfloat16`, if the weights are available and the device has native bfloat16.
    """
    if arguments.ffdnet is None or not has_fast_bfloat16(y.device):
        return {}
    network = copy.deepcopy(load_ffdnet(arguments.ffdnet, y.shape[1], y.device))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    autocast_forward = use_mixed_precision(y.device)(network.forward)
    vars(network)["forward"] = lambda x, sigma: autocast_forward(x, sigma).float()
    return {"DPIR, FFDNet in bfloat16": create_dpir_runner(network, operator, y, sigma)}


def create_admm_ffdnet_runners(arguments: Namespace, y: Tensor, mask: Tensor, sigma: float) -> dict[str, Runner]:
    """Set up plug-and-play ADMM with FFDNet for inpainting, initialized by nearest-neighbor interpolation.

    Args:
        arguments: The command line, for `--ffdnet`.
        y: The masked image, shape (B, C, H, W).
        mask: True at observed pixels, shape (H, W).
        sigma: Noise standard deviation, for images in [0, 1].

    Returns:
        The method `FFDNet in ADMM`, if the weights are available.
    """
    if arguments.ffdnet is None:
        return {}
    network = load_ffdnet(arguments.ffdnet, y.shape[1], y.device)

    def run_admm() -> tuple[Tensor, int]:
        is_missing = ~mask.numpy(force=True)
        rows, columns = ndimage.distance_transform_edt(is_missing, return_distances=False, return_indices=True)
        z = y[:, :, rows, columns]
        dual = torch.zeros_like(y)
        denoiser_sigmas = np.geomspace(_ADMM_INITIAL_SIGMA, max(sigma, _ADMM_FINAL_SIGMA), _ADMM_CALL_COUNT)
        for denoiser_sigma in denoiser_sigmas.tolist():
            x = network(z + dual, denoiser_sigma)
            dual = _ADMM_DUAL_DECAY * (z + dual - x)
            data_weight = denoiser_sigma**2 / (denoiser_sigma**2 + sigma**2)
            z = (x - dual).lerp(y, mask * data_weight)
        if sigma == 0:
            x = torch.where(mask, y, x)
        return x, _ADMM_CALL_COUNT

    return {"FFDNet in ADMM": run_admm}


def create_ffdnet_runners(arguments: Namespace, y: Tensor, sigma: float | None) -> dict[str, Runner]:
    """Set up one call of FFDNet, for denoising.

    Args:
        arguments: The command line, for `--ffdnet`.
        y: Noisy images, shape (B, C, H, W).
        sigma: Noise standard deviation, for images in [0, 1]. `None` uses deepinv's estimator, whose time counts.

    Returns:
        The method `FFDNet`, if the weights are available.
    """
    if arguments.ffdnet is None:
        return {}
    network = load_ffdnet(arguments.ffdnet, y.shape[1], y.device)
    estimator = deepinv.models.PatchCovarianceNoiseEstimator()

    def run_ffdnet() -> tuple[Tensor, int]:
        denoiser_sigma = estimator(y) if sigma is None else sigma
        return network(y, denoiser_sigma), 1

    return {"FFDNet": run_ffdnet}
