"""The training configuration of each bundled prior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from corpus import PHOTOGRAPH_ZOOMS, SceneDistribution

from pnp_wne.priors import Quality

# For each method, the number of annealing steps when no pixel is missing, and when nearly all are.
_DEFAULT_STEP_COUNTS = {"hqs": (7, 24), "admm": (8, 20)}
_TIER_STEP_COUNTS = {
    "fast": {"hqs, fast": (3, 10), "admm, fast": (4, 10)},
    "best": {"hqs, best": (12, 24), "admm, best": (12, 24)},
}
_RGB_DIRECTION = (1.0, 1.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class PriorConfig:
    """Everything in which the training of one prior differs from that of the others.

    Attributes:
        grayscale_direction: One weight for each channel: the combination that a grayscale initial model processes.
        domain: The images that the prior is for. "mri" adds MRI slices and a random phase. "specimens" is trained
            mostly on photon counts, and has no `denoise` stage because it starts from the "grey" prior.
        noise: The noise of the `denoise` stage. "camera" and "pairs" give a blind prior. "pairs" is Noise2Noise
            training, which rules out the `in-loop` stage because that uses clean targets.
        quality: The tier whose schedules the solves with Gaussian noise follow.
        has_bias: Whether the convolutions have biases.
        photograph_zooms: The scale factors at which each photograph is included.
        supplementary_scenes: The composition of the scenes that are mixed with the photographs, or None for none.
        step_counts: For each schedule key, the number of annealing steps when no pixel is missing, and when nearly
            all are.
        has_volume_schedule: Whether the prior gets a separate HQS schedule for volumes.
        volume_probability: The default probability that an unrolled solve deconvolves a volume.
        photon_counting_probability: The probability that any other unrolled solve deblurs photon counts.
    """

    grayscale_direction: Sequence[float] = (1.0,)
    domain: Literal["photographs", "specimens", "mri"] = "photographs"
    noise: Literal["gaussian", "camera", "pairs"] = "gaussian"
    quality: Quality = "default"
    has_bias: bool = False
    photograph_zooms: Sequence[float] = PHOTOGRAPH_ZOOMS
    supplementary_scenes: SceneDistribution | None = None
    step_counts: Mapping[str, tuple[int, int]] = field(default_factory=_DEFAULT_STEP_COUNTS.copy)
    has_volume_schedule: bool = False
    volume_probability: float = 0.0
    photon_counting_probability: float = 0.0

    @property
    def channel_count(self) -> int:
        """The number of image channels."""
        return len(self.grayscale_direction)

    @property
    def is_color(self) -> bool:
        """Whether the channels are red, green and blue."""
        return self.channel_count == 3

    @property
    def is_blind(self) -> bool:
        """Whether the prior receives no noise level."""
        return self.noise != "gaussian"

    def select_quality(self, quality: Quality) -> "PriorConfig":
        """Adapt the configuration to a tier.

        Args:
            quality: The tier to train for.

        Returns:
            For "default", this configuration. Otherwise one that unrolls only that tier's schedules, and only on
            images with Gaussian noise.
        """
        if quality == "default":
            return self
        return replace(
            self,
            quality=quality,
            step_counts=_TIER_STEP_COUNTS[quality],
            volume_probability=0.0,
            photon_counting_probability=0.0,
        )


PRIOR_CONFIGS = {
    "grey": PriorConfig(
        supplementary_scenes=SceneDistribution(scientific_fraction=0.8),
        volume_probability=0.14,
        photon_counting_probability=0.33,
    ),
    "colour": PriorConfig(
        grayscale_direction=_RGB_DIRECTION,
        supplementary_scenes=SceneDistribution(scientific_fraction=0.8),
        step_counts=_DEFAULT_STEP_COUNTS | {"hqs": (8, 24)},
        photon_counting_probability=0.12,
    ),
    "camera": PriorConfig(
        grayscale_direction=_RGB_DIRECTION,
        noise="camera",
        photograph_zooms=(1.8, 1.3, 0.9, 0.6),
    ),
    "mri": PriorConfig(
        grayscale_direction=(1.0, 0.0),
        domain="mri",
        photograph_zooms=(0.75, 0.5),
        step_counts=_DEFAULT_STEP_COUNTS | {"admm": (7, 24)},
    ),
    "noise2noise": PriorConfig(
        noise="pairs",
        has_bias=True,
        step_counts={"hqs": (24, 40), "admm": (24, 40)},
    ),
    "photons": PriorConfig(
        domain="specimens",
        supplementary_scenes=SceneDistribution(
            scientific_fraction=0.95,
            micrograph_ratio=0.3,
            # The micrographs were taken at low magnification, so they are also upscaled.
            micrograph_zooms=(3.0, 2.2, 1.5, 1.0, 0.7, 0.5),
            stained_cell_ratio=1.25,
        ),
        photon_counting_probability=1.0,
    ),
    "volumes": PriorConfig(
        domain="specimens",
        supplementary_scenes=SceneDistribution(scientific_fraction=0.95),
        has_volume_schedule=True,
        volume_probability=0.28,
        photon_counting_probability=1.0,
    ),
}
