"""The U-Net backbone of the bundled priors. Its submodule names are the keys of the stored weights."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._noise_levels import broadcast_sigma
from ._padding import pad_to_multiple

# The bound on the predicted noise, in units of sigma. Gaussian noise never reaches it, and it makes sigma = 0 the
# identity.
_MAX_NOISE_DEVIATION = 8.0
# A hot pixel can be thousands of standard deviations from the mean, which would overflow float16 activations.
_MAX_FLOAT16_INPUT = 128.0


def _cast_for_module(module: nn.Module, x: Tensor) -> Tensor:
    """Cast `x` to bfloat16 if the weights of `module` are, since only a submodule of the network may be."""
    dtype = next(module.parameters()).dtype
    return x.to(dtype) if dtype == torch.bfloat16 else x


class ResidualBlock(nn.Module):
    """The block `x + conv(relu(conv(x)))`, with 3 x 3 convolutions.

    Args:
        width: The number of channels.
        bias: Whether the convolutions have biases.
    """

    def __init__(self, width: int, bias: bool) -> None:
        """Create the two convolutions, with random weights."""
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=bias)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block.

        Args:
            x: Feature maps, (B, width, H, W).

        Returns:
            The updated feature maps, shaped like `x`.
        """
        update: Tensor = self.second(self.first(x).relu_())
        return update.add_(x)


def _build_stage(width: int, block_count: int, bias: bool) -> nn.Sequential:
    """Chain `block_count` residual blocks of `width` channels."""
    return nn.Sequential(*(ResidualBlock(width, bias) for _ in range(block_count)))


class _UNetScale(nn.Module):
    """One resolution of the U-Net: an encoder stage, all coarser scales with a skip connection, and a decoder stage."""

    def __init__(self, widths: Sequence[int], blocks: Sequence[int], bias: bool) -> None:
        super().__init__()
        self.encode = _build_stage(widths[0], blocks[0], bias)
        downsample = nn.Conv2d(widths[0], widths[1], 2, stride=2, bias=bias)
        inner: nn.Module
        if len(widths) > 2:
            inner = _UNetScale(widths[1:], blocks[1:], bias)
        else:
            inner = _build_stage(widths[1], blocks[1], bias)
        upsample = nn.ConvTranspose2d(widths[1], widths[0], 2, stride=2, bias=bias)
        self.coarser = nn.Sequential(downsample, inner, upsample)
        self.decode = _build_stage(widths[0], blocks[0], bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        x = self.coarser(_cast_for_module(self.coarser, x)).to(x.dtype).add_(x)
        decoded: Tensor = self.decode(x)
        return decoded


class FastUNet(nn.Module):
    """A residual U-Net that works at half resolution, either blind or conditioned on the noise level.

    Without biases it is scale-equivariant by construction, so its output does not depend on whether `WNE` normalized
    by the contrast of a patch or of a whole image. Only the noise is estimated in the precision of the weights; the
    image keeps its dtype.

    Args:
        channels: The number of image channels.
        widths: The number of feature channels at each of at least two scales, finest first.
        blocks: The number of residual blocks in each stage of each scale.
        bias: Whether the convolutions have biases.
    """

    abilities: ClassVar[dict[str, object]] = {"sigma": "map", "multiple": 1, "any_precision": True, "graph_safe": True}

    def __init__(
        self,
        channels: int = 1,
        widths: Sequence[int] = (48, 96, 128),
        blocks: Sequence[int] = (1, 1, 3),
        bias: bool = False,
    ) -> None:
        """Create the layers, with random weights in channels-last memory format."""
        super().__init__()
        self.channels = channels
        self._size_divisor = 2 ** len(widths)
        # The input is the 2 x 2 pixel-unshuffled image, a noise level plane and a plane that flags blind use.
        self.head = nn.Conv2d(4 * channels + 2, widths[0], 3, padding=1, bias=bias)
        self.body = _UNetScale(widths, blocks, bias)
        self.tail = nn.Conv2d(widths[0], 4 * channels, 3, padding=1, bias=bias)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor, sigma: Tensor | float | None = None) -> Tensor:
        """Denoise a batch.

        Args:
            x: The noisy images, (B, channels, H, W), of any height and width.
            sigma: The noise standard deviation in the units of `x`: one value, one for each image, a (B, 1, H, W)
                map, or None for blind use.

        Returns:
            The denoised images, with the shape and dtype of `x`.
        """
        sigma = None if sigma is None else broadcast_sigma(sigma, x)
        weight_dtype = self.head.weight.dtype
        features = self._build_input(x, sigma)
        if weight_dtype == torch.float16:
            features = features.clamp(-_MAX_FLOAT16_INPUT, _MAX_FLOAT16_INPUT)
        features = features.to(weight_dtype).contiguous(memory_format=torch.channels_last)
        # Rounding the image itself to bfloat16 would add noise.
        with torch.autocast("cpu", enabled=False):
            features = self.head(features)
        features = self.body(_cast_for_module(self.body, features))
        noise = functional.pixel_shuffle(self.tail(features.to(weight_dtype)), 2)
        noise = noise[..., : x.shape[-2], : x.shape[-1]].to(x.dtype)
        if sigma is not None:
            noise = noise.clamp(-_MAX_NOISE_DEVIATION * sigma, _MAX_NOISE_DEVIATION * sigma)
        return x - noise

    def _build_input(self, x: Tensor, sigma: Tensor | None) -> Tensor:
        """Stack the padded, pixel-unshuffled image and the two conditioning planes, (B, 4 C + 2, H / 2, W / 2)."""
        unshuffled = functional.pixel_unshuffle(pad_to_multiple(x, self._size_divisor), 2)
        ones = torch.ones_like(unshuffled[:, :1])
        zeros = 0 * ones
        if sigma is None:
            return torch.cat([unshuffled, zeros, ones], dim=1)
        if sigma.shape[-2:] == (1, 1):
            sigma_plane = sigma * ones
        else:
            sigma_plane = functional.avg_pool2d(pad_to_multiple(sigma, self._size_divisor), 2)
        return torch.cat([unshuffled, sigma_plane, zeros], dim=1)
