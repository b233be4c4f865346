"""An inverse problem as plain data, in deepinv's layout and the caller's units."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from ..operators import FrameAxis, NoiseEstimate, NoiseModel, crop_broadcastable, crop_physics
from ..priors import DenoiserLike
from ..runtime import resolve_device
from ._options import SolveOptions


def select_device(y: object, requested: torch.device | str | None) -> torch.device:
    """Choose the device on which to iterate.

    Args:
        y: The measurement.
        requested: The `device` argument of `solve`.

    Returns:
        `requested` if it is given, else the GPU that holds `y`, else this process's GPU, else the CPU.
    """
    if requested is None and isinstance(y, Tensor) and y.is_cuda:
        return resolve_device(y.device)
    return resolve_device(requested)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A batch of inverse problems.

    Attributes:
        physics: The deepinv operator.
        y: The measurement, with a leading batch axis.
        denoiser: The caller's denoiser, or None to select a bundled prior.
        options: The solver's settings. Its `sigma`, `start`, `axes` and `callback` are unset: the first three have
            been parsed into the fields below.
        noise_model: The specified noise, with tensor parameters; or None to estimate it.
        start: The specified initial image, shape (B or 1, C, *spatial); or None.
        has_independent_channels: The channels are separate images, such as fluorescent stains, and not RGB.
        frame_axis: The position of time in the batch, or None if the images are independent.
        whole_domain: The result includes the unmeasured margin of an operator with an unknown boundary.
        scale: The normalization scale of the larger scene of which this is a tile, or None.
        noise_estimate: If `noise_model` was estimated on that scene, the estimate. Its own `model` is not used.
    """

    physics: LinearPhysics
    y: Tensor | TensorList
    denoiser: DenoiserLike | None
    options: SolveOptions
    noise_model: NoiseModel | None = None
    start: Tensor | None = None
    has_independent_channels: bool = False
    frame_axis: FrameAxis | None = None
    whole_domain: bool = False
    scale: Tensor | None = None
    noise_estimate: NoiseEstimate | None = None

    @property
    def image_count(self) -> int:
        """The batch size."""
        return len(self.y if isinstance(self.y, Tensor) else self.y[0])

    @property
    def image_dtype(self) -> torch.dtype:
        """The type of a real result: float64 if float32 cannot represent every value of the type of `y`."""
        y = self.y[0]
        max_item_size = 4 if y.is_floating_point() else 2
        return torch.float64 if y.itemsize > max_item_size else torch.float32

    @property
    def input_device(self) -> torch.device:
        """The device of `y`, to which results are returned."""
        device: torch.device = self.y[0].device
        return device

    @property
    def device(self) -> torch.device:
        """The device on which to iterate."""
        return select_device(self.y, self.options.device)

    def crop(self, window: tuple[slice, ...]) -> Self:
        """Restrict a problem to a region, without copying the measurement.

        Args:
            window: One slice for each axis of `y`, (B, C, *spatial).

        Returns:
            The problem whose measurement is `y[window]`.
        """
        return replace(
            self,
            physics=crop_physics(self.physics, window),
            y=self.y[window],
            frame_axis=self.frame_axis if window[0] == slice(None) else None,
            noise_model=None if self.noise_model is None else self.noise_model.crop(window),
            start=None if self.start is None else crop_broadcastable(self.start, window),
        )
