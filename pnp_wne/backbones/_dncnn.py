"""The DnCNN family, including the two architectures that are equivariant by construction."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DnCNN(nn.Module):
    """A blind denoiser made of 3 x 3 convolutions and ReLUs (Zhang et al., IEEE TIP 2017).

    Args:
        channels: The number of image channels.
        depth: The number of convolutions.
        width: The number of hidden channels.
        batch_norm: Use batch normalization and predict the noise, as DnCNN does. Otherwise the layers predict the
            image, as in FDnCNN.
        bias: Use biases. With neither biases nor batch normalization, the network is scale-equivariant.
    """

    def __init__(
        self, channels: int = 1, depth: int = 20, width: int = 64, batch_norm: bool = True, bias: bool = True
    ) -> None:
        """Create the layers, with random weights."""
        super().__init__()
        self.channels = channels
        self._predicts_noise = batch_norm
        layers: list[nn.Module] = [nn.Conv2d(channels, width, 3, padding=1, bias=bias), nn.ReLU(inplace=True)]
        for _ in range(depth - 2):
            convolution = nn.Conv2d(width, width, 3, padding=1, bias=bias and not batch_norm)
            nn.init.kaiming_normal_(convolution.weight)
            layers.append(convolution)
            if batch_norm:
                layers.append(nn.BatchNorm2d(width))
            layers.append(nn.ReLU(inplace=True))
        layers.append(nn.Conv2d(width, channels, 3, padding=1, bias=bias))
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        """Denoise a batch.

        Args:
            x: The noisy images, (B, channels, H, W).

        Returns:
            The denoised images, shaped like `x`.
        """
        output: Tensor = self.layers(x.contiguous(memory_format=torch.channels_last))
        return x - output if self._predicts_noise else output


class _AffineConvolution(nn.Conv2d):
    """A 3 x 3 convolution whose weights sum to 1 for each output channel, so that it preserves constant images."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True) + 1 / self.weight[0].numel()
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), mode="reflect"), weight)


class _PairwiseSort(nn.Module):
    """A normalization-equivariant activation: the minimum and the maximum of each pair of channels."""

    def forward(self, x: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, dim=1)
        return torch.cat([first_half.minimum(second_half), first_half.maximum(second_half)], dim=1)


class NormalizationEquivariantCNN(nn.Sequential):
    """FDnCNN with layers that are each equivariant to scale and offset (Herbreteau et al., NeurIPS 2023).

    Args:
        channels: The number of image channels.
        depth: The number of convolutions.
        width: The number of hidden channels, which must be even.
    """

    def __init__(self, channels: int = 1, depth: int = 20, width: int = 64) -> None:
        """Create the layers, with random weights."""
        layers: list[nn.Module] = [_AffineConvolution(channels, width), _PairwiseSort()]
        for _ in range(depth - 2):
            layers += [_AffineConvolution(width, width), _PairwiseSort()]
        super().__init__(*layers, _AffineConvolution(width, channels))
        self.channels = channels
