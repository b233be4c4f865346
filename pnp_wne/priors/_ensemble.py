"""The full geometric self-ensemble, for `quality="best"`."""

from dataclasses import dataclass

from torch import Tensor

from ..samplers import Denoiser
from ._transforms import add_self_ensemble

_SYMMETRY_COUNT = 8


@dataclass(frozen=True)
class SymmetrizedDenoiser:
    """The mean of a denoiser over the 8 flips and rotations of the square (Timofte et al., CVPR 2016).

    An iteration obtains most of this gain at no cost, by using one symmetry at each step.

    Attributes:
        denoiser: The denoiser to average.
    """

    denoiser: Denoiser

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Denoise a batch, in 8 calls.

        Args:
            x: The noisy images, (B, C, H, W).
            sigma: The noise level, (B, 1, 1, 1) or a (B, 1, H, W) map.

        Returns:
            The denoised images, shaped like `x`.
        """
        total = self.denoiser(x, sigma)
        for index in range(1, _SYMMETRY_COUNT):
            total = total + add_self_ensemble(self.denoiser, index)(x, sigma)
        return total / _SYMMETRY_COUNT
