"""The input of an iterative method: a denoiser, a data step and an initial estimate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

type Denoiser = Callable[[Tensor, Tensor], Tensor]
"""Maps `(x, sigma)`, with `x` of shape (B, C, H, W) and `sigma` of shape (B, 1, 1, 1), to the clean image."""

type DataStep = Callable[[Tensor, Tensor], Tensor]
"""Maps `(z, gamma)`, with `gamma` of shape (B, 1, 1, 1), to the minimizer of `gamma/2 |A x - y|^2 + 1/2 |x - z|^2`."""

type WarmDataStep = Callable[[Tensor, Tensor, int, Tensor | None], tuple[Tensor, Tensor | None]]
"""Maps `(z, gamma, step, memory)` to the same minimizer and the warm-start state `memory` for the next call."""

MAX_GAMMA = 1e6
"""The weight that represents an exact constraint. Above it, a float32 data step amplifies its rounding errors."""


@dataclass(frozen=True)
class Task:
    """A batch of reconstruction problems. Shapes are given for two spatial axes, but any number is allowed.

    Attributes:
        denoiser: The prior.
        data_step: The proximal operator of the data-fidelity term. `lambda z, gamma: z` means no measurement
            (`P = 0` in the notation of Kadkhodaie and Simoncelli).
        start: The initial estimate, (B, C, H, W).
        noise: The standard deviation of the measurement noise: a number, or (B, 1, 1, 1).
        seed: Determines every random draw, together with the sample number and the step index.
        sample_numbers: One identifier for each image, or one for all.
        transform_denoiser: Maps `(denoiser, step)` to the denoiser for that step, for example to flip the image
            or inject noise.
        warm_data_step: A faster, warm-started form of `data_step`, which `prox` uses if it is given.
    """

    denoiser: Denoiser
    data_step: DataStep
    start: Tensor
    noise: Tensor | float = 0.0
    seed: int = 0
    sample_numbers: Sequence[int] = (0,)
    transform_denoiser: Callable[[Denoiser, int], Denoiser] | None = None
    warm_data_step: WarmDataStep | None = None

    def denoise(self, x: Tensor, sigma: Tensor, step: int) -> Tensor:
        """Apply the denoiser, transformed by `transform_denoiser` for this step.

        Args:
            x: The noisy images, (B, C, H, W).
            sigma: Their noise level, (B, 1, 1, 1).
            step: The zero-based step index.

        Returns:
            The denoised images, shaped like `x`.
        """
        denoiser = self.denoiser if self.transform_denoiser is None else self.transform_denoiser(self.denoiser, step)
        return denoiser(x, sigma)

    def prox(self, z: Tensor, gamma: Tensor, step: int, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Take the data step: minimize `gamma/2 |A x - y|^2 + 1/2 |x - z|^2` over `x`.

        Args:
            z: The current estimate, (B, C, H, W).
            gamma: The data-fidelity weight, (B, 1, 1, 1).
            step: The number of denoiser calls made so far.
            memory: The warm-start state that the previous call returned, or None.

        Returns:
            The minimizer, and the warm-start state to store in `State.memory`.
        """
        if self.warm_data_step is None:
            return self.data_step(z, gamma), None
        return self.warm_data_step(z, gamma, step, memory)

    def per_image(self, value: float) -> Tensor:
        """Repeat a number for each image.

        Args:
            value: The fill value.

        Returns:
            A tensor of shape (B, 1, 1, 1), with the dtype and device of `start`.
        """
        return self.start.new_full((len(self.start), *[1] * (self.start.ndim - 1)), value)


def rms(x: Tensor) -> Tensor:
    """Compute the root mean square of each image over its channels and pixels.

    Args:
        x: A batch, (B, C, H, W).

    Returns:
        A tensor of shape (B, 1, 1, 1).
    """
    norm: Tensor = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    return norm / math.sqrt(x[0].numel())


def gamma_for(level: Tensor, noise: Tensor | float) -> Tensor:
    """Compute the data-fidelity weight `(level / noise)^2`.

    Args:
        level: The standard deviation of the error of the current estimate.
        noise: The standard deviation of the measurement noise, in the same units. It may be 0.

    Returns:
        The weight, limited to [1 / MAX_GAMMA, MAX_GAMMA], with the broadcast shape of the arguments.
    """
    min_noise = (level / math.sqrt(MAX_GAMMA)).clamp_min(torch.finfo(level.dtype).tiny)
    return (level / min_noise.clamp_min(noise)).square().clamp_min(1 / MAX_GAMMA)
