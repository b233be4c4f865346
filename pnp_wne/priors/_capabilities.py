"""The inputs and execution modes that a denoiser supports."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class DenoiserCapabilities:
    """A denoiser's requirements and supported modes. The defaults are safe for an unknown denoiser.

    Model files store these fields by name, and a denoiser can declare them in a dictionary attribute `abilities`.

    Attributes:
        channels: The number of image channels that it takes, or None for any.
        rank: The number of spatial axes.
        sigma: Whether it ignores the noise level ("none"), takes one value for each image ("level"), or also takes
            one for each pixel ("map").
        multiple: The size divisor: it must divide every spatial length of the input. FFDNet needs 2, and a U-Net of
            four scales needs 8.
        reach: The tile halo: the context, in pixels, that a tile needs beyond each edge.
        any_precision: It takes a float32 image whatever the dtype of its weights, which may then be 16-bit.
        graph_safe: It reads no values back to the host and draws no random numbers, so a CUDA graph can capture it.
        learned: It is a trained network, and not a classical filter.
        knows_its_sensor: It was trained on exposures from one sensor, and handles that noise better blind than with
            an estimated sigma.
    """

    channels: int | None = None
    rank: int = 2
    sigma: Literal["none", "level", "map"] = "level"
    multiple: int = 8
    reach: int = 32
    any_precision: bool = False
    graph_safe: bool = False
    learned: bool = True
    knows_its_sensor: bool = False

    def apply_overrides(self, *, blind: bool | None = None, channels: int | None = None) -> "DenoiserCapabilities":
        """Override inferred capabilities with specified ones.

        Args:
            blind: Whether the denoiser ignores the noise level. None keeps `sigma`.
            channels: The number of image channels. None keeps `channels`.

        Returns:
            A modified copy.
        """
        sigma = self.sigma
        if blind:
            sigma = "none"
        elif blind is False and sigma == "none":
            sigma = "level"
        return replace(self, sigma=sigma, channels=channels or self.channels)
