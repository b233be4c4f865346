"""Residual blocks with oneDNN's fused kernels and prepacked weights, which save up to a third on a small image."""

import functools

import torch
from torch import Tensor, nn

from ._unet import ResidualBlock

# Padding, stride, dilation and groups.
_CONVOLUTION_GEOMETRY = ([1, 1], [1, 1], [1, 1], 1)
# Enough for the convolutions of a bundled prior at about 8 input shapes, which take about 50 MB.
_MAX_PACKED_WEIGHT_COUNT = 256


@functools.lru_cache(maxsize=_MAX_PACKED_WEIGHT_COUNT)
def _pack_parameters(convolution: nn.Conv2d, input_shape: torch.Size) -> tuple[Tensor, Tensor | None]:
    """Return the weight of `convolution` in oneDNN's blocked layout for `input_shape`, and its bias.

    The layout depends on the shape. oneDNN would convert a weight packed for another shape at every call, in
    unoptimized code that takes up to 20 times as long as the network itself.
    """
    weight = torch.ops.mkldnn._reorder_convolution_weight(convolution.weight, *_CONVOLUTION_GEOMETRY, input_shape)
    return weight, convolution.bias


class _FusedResidualBlock(nn.Module):
    """A `ResidualBlock` that calls the operators `torch.compile` would emit, without minutes of compilation."""

    def __init__(self, block: ResidualBlock) -> None:
        super().__init__()
        self.block = block
        self._dtype = block.first.weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        # The fused kernels support neither autograd, nor tracing, nor autocast.
        is_supported = not x.requires_grad and type(x) is Tensor and x.dtype == self._dtype
        # For a single pixel the channels-last layout is ambiguous, and PyTorch 2.11 then rejects the packed weights.
        if not is_supported or x.shape[2:] == (1, 1):
            unfused_output: Tensor = self.block(x)
            return unfused_output
        first_parameters = _pack_parameters(self.block.first, x.shape)
        second_parameters = _pack_parameters(self.block.second, x.shape)
        convolve = torch.ops.mkldnn._convolution_pointwise
        hidden = convolve(x, *first_parameters, *_CONVOLUTION_GEOMETRY, "relu", [], "")
        output: Tensor = convolve.binary(
            hidden, x, *second_parameters, *_CONVOLUTION_GEOMETRY, "add", None, None, [], None
        )
        return output


def fuse_cpu_convolutions(network: nn.Module) -> None:
    """Replace each `ResidualBlock` by its fused form, in place. Without oneDNN, the network is left unchanged.

    Args:
        network: A module on the CPU. Afterwards its weights must not be modified, moved or saved.
    """
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_convolution_pointwise")):
        return
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, ResidualBlock):
                setattr(parent, name, _FusedResidualBlock(child))
