"""The normalization-equivariant wrapper."""

from collections.abc import Callable
from typing import Any, NamedTuple

import deepinv
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from ..backbones import broadcast_sigma
from ..operators import PHOTO_MEAN, PHOTO_STD
from ..samplers import ScheduleModel
from ._adapter import DenoiserAdapter
from ._signatures import is_noise_level_name

# An image's range is measured after smoothing, which removes noise but also lowers the peaks of the finest detail.
_RANGE_HEADROOM = 1.15
# A lower bound on the estimated fraction of an image's variance that is signal.
_MIN_SIGNAL_VARIANCE_FRACTION = 0.25


class Statistics(NamedTuple):
    """The offset and scale that normalize each image of a batch.

    Attributes:
        mean: The offset, (B, 1, 1, 1).
        std: The scale, (B, 1, 1, 1).
    """

    mean: Tensor
    std: Tensor

    @classmethod
    def from_images(cls, y: Tensor) -> "Statistics":
        """Compute each image's mean and population standard deviation over all its channels and pixels.

        Args:
            y: A batch, (B, C, *spatial), in any units.

        Returns:
            The statistics. For a constant image, `std` is exactly 0 and the gradients are finite.
        """
        image_axes = tuple(range(1, y.ndim))
        minimum = y.detach().amin(image_axes, keepdim=True)
        value_range = y.detach().amax(image_axes, keepdim=True) - minimum
        is_varying = value_range > 0
        divisor = torch.where(is_varying, value_range, 1)
        # The squares are computed in [0, 1], where no choice of units makes them overflow or underflow.
        rescaled = (y - minimum).div_(divisor)
        mean = rescaled.mean(image_axes, keepdim=True)
        variance = (rescaled - mean).square_().mean(image_axes, keepdim=True)
        return cls(mean=minimum + divisor * mean, std=value_range * torch.where(is_varying, variance, 1).sqrt())


class WNE(deepinv.models.Denoiser):  # type: ignore[misc]
    """Make any backbone `g` normalization-equivariant: `f(a y + b, a sigma) = a f(y, sigma) + b` for `a > 0`.

    The wrapper computes `f(y, sigma) = s g((y - m) / s, sigma / s) + m`, where `m` and `s` are the mean and standard
    deviation of each image (Saied and Fleuret, arXiv 2605.08193). A constant image maps to itself.

    Args:
        backbone: A module or function of `(x)` or `(x, sigma)` that returns the clean image.
        blind: Whether the backbone ignores the noise level. By default this is inferred from its signature.
        predicts_noise: Whether the backbone returns the noise in place of the image.
        channels: The number of channels that the backbone takes, if it is fixed. A single-channel backbone is then
            applied to each channel of any image separately.
        pretrained: Use the normalization that `from_pretrained` describes.

    Attributes:
        capabilities: The inputs and execution modes that this denoiser supports.
        schedule_models: The schedule models fitted to this denoiser, by schedule key ("hqs", "admm"). It may be empty.
        architecture: The arguments of `backbones.build` that rebuild the backbone. It is empty for a custom backbone.
        record: The training metadata.

    Raises:
        TypeError: `backbone` is not callable.
    """

    def __init__(
        self,
        backbone: Callable[..., Tensor],
        *,
        blind: bool | None = None,
        predicts_noise: bool = False,
        channels: int | None = None,
        pretrained: bool = False,
    ) -> None:
        """Wrap the backbone, without copying it, and infer its capabilities."""
        super().__init__()
        if not callable(backbone):
            raise TypeError(f"backbone must be a module or a function, not {type(backbone).__name__}.")
        self.backbone = backbone
        self.adapter = DenoiserAdapter.from_denoiser(backbone)
        self.capabilities = self.adapter.capabilities.apply_overrides(blind=blind, channels=channels)
        self.predicts_noise = predicts_noise
        self.pretrained = pretrained
        self.schedule_models: dict[str, ScheduleModel] = {}
        self.architecture: dict[str, Any] = {}
        self.record: dict[str, Any] = {}

    @classmethod
    def from_pretrained(cls, denoiser: Callable[..., Tensor]) -> "WNE":
        """Make a denoiser that was trained on images in [0, 1], without this wrapper, exactly equivariant.

        No retraining is needed: each image is normalized to the mean and contrast of a typical photograph, within
        [0, 1], in place of zero mean and unit variance.

        Args:
            denoiser: A module or function of `(x)` or `(x, sigma)`, such as any of deepinv's denoisers.

        Returns:
            The wrapped denoiser, which accepts images in any units.
        """
        return cls(denoiser, pretrained=True)

    @property
    def blind(self) -> bool:
        """Whether the backbone ignores the noise level."""
        return self.capabilities.sigma == "none"

    @property
    def channels(self) -> int | None:
        """The number of channels that the backbone takes, or None for any."""
        return self.capabilities.channels

    def forward(
        self,
        y: Tensor,
        sigma: ArrayLike | Tensor | None = None,
        *,
        statistics: Statistics | None = None,
        **ignored_arguments: object,
    ) -> Tensor:
        """Denoise a batch.

        Args:
            y: The noisy images, (B, C, H, W), real-valued and in any units.
            sigma: The noise standard deviation in the units of `y`: one value, one for each image, a (B, 1, H, W) map,
                or None for blind use.
            statistics: The normalization to use in place of that of `y`, for example when `y` is a tile.
            **ignored_arguments: Keyword arguments that deepinv passes to every denoiser but intends for others.

        Returns:
            The denoised images, with the shape and units of `y`.

        Raises:
            TypeError: `y` is complex, or the noise level is passed under a name other than `sigma`.
            ValueError: `sigma` is required but missing or has an invalid shape, `y` has an unsupported number of
                channels, or the backbone returns another shape.
        """
        for name in ignored_arguments:
            if is_noise_level_name(name):
                raise TypeError(f"There is no argument {name!r}: pass the noise standard deviation as `sigma`.")
        if y.is_complex():
            raise TypeError(f"y is complex ({y.dtype}): pass its real and imaginary parts as two channels.")
        if sigma is None and not self.blind and self.adapter.needs_sigma:
            raise ValueError("This backbone needs a noise level: pass sigma, or build WNE(backbone, blind=True).")
        if not y.is_floating_point():
            y = y.float()
        noise_level = None if sigma is None or self.blind else broadcast_sigma(sigma, y)
        mean, std = statistics or self.compute_statistics(y, noise_level)
        divisor = torch.where(std > 0, std, 1)
        normalized = (y - mean) / divisor
        normalized_sigma = None if noise_level is None else noise_level / divisor
        output = self.adapter.call_denoiser(self.backbone, normalized, normalized_sigma, self.channels)
        return torch.addcmul(mean, std, normalized - output if self.predicts_noise else output)

    def compute_statistics(self, y: Tensor, sigma: Tensor | None) -> Statistics:
        """Compute the normalization: the backbone receives `(y - mean) / std`.

        Args:
            y: The noisy images, (B, C, H, W).
            sigma: The noise standard deviation, (B, 1, 1, 1) or (B, 1, H, W), or None if it is unknown. Only a
                pretrained backbone that is not blind uses it.

        Returns:
            The offset and scale of each image.
        """
        moments = Statistics.from_images(y)
        if not self.pretrained:
            return moments
        return _compute_unit_range_statistics(y, moments, None if self.blind else sigma)


def _compute_unit_range_statistics(y: Tensor, moments: Statistics, sigma: Tensor | None) -> Statistics:
    """Find the normalization that gives the clean image the mean and contrast of a typical photograph.

    Networks trained without the wrapper fail outside [0, 1], so keeping the image in that range takes precedence.
    """
    image_axes = tuple(range(1, y.ndim))
    signal_std = moments.std
    if sigma is not None:
        noise_ratio = sigma.mean(image_axes, keepdim=True) / torch.where(moments.std > 0, moments.std, 1)
        signal_fraction = (1 - noise_ratio.clamp_max(1).square()).clamp_min(_MIN_SIGNAL_VARIANCE_FRACTION)
        signal_std = moments.std * signal_fraction.sqrt()
    centered_planes = (y - moments.mean).flatten(1, -3)
    smoothed = functional.avg_pool2d(centered_planes, kernel_size=3, stride=1, padding=1).view(y.shape)
    minimum = smoothed.amin(image_axes, keepdim=True)
    maximum = smoothed.amax(image_axes, keepdim=True)
    value_range = maximum - minimum
    scale = (signal_std / PHOTO_STD).maximum(_RANGE_HEADROOM * value_range)
    margin = (_RANGE_HEADROOM - 1) / 2 * value_range
    offset = (-PHOTO_MEAN * scale).clamp(maximum - scale + margin, minimum - margin)
    return Statistics(mean=moments.mean + offset, std=scale)
