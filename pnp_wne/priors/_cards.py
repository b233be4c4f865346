"""The table of bundled priors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"

type NoiseType = Literal["gaussian", "poisson", "camera"]
type Quality = Literal["fast", "default", "best"]


@dataclass(frozen=True, kw_only=True)
class PriorCard:
    """One bundled prior, and the problems for which `solve` selects it.

    Attributes:
        name: The name that `load_denoiser` accepts, and the stem of the model file.
        domain: The images that it models, as `Modality.get_prior_domain` names them. None if `solve` never
            selects it automatically.
        noise_type: The measurement noise that it was trained for.
        aliases: Other accepted spellings of `name`.
        bfloat16_module: The submodule that runs in bfloat16 on a CPU that supports it.
    """

    name: str
    domain: str | None
    noise_type: NoiseType = "gaussian"
    aliases: tuple[str, ...] = ()
    bfloat16_module: str = "backbone.body"

    @property
    def path(self) -> Path:
        """The model file."""
        return WEIGHTS_DIRECTORY / f"{self.name}.safetensors"


PRIOR_CARDS = (
    PriorCard(name="grey", domain="grey", aliases=("gray",)),
    PriorCard(name="colour", domain="rgb", aliases=("color",)),
    # Unsampled frequencies accumulate the rounding errors of all steps, most of which arise at the finest scale.
    PriorCard(name="mri", domain="complex", bfloat16_module="backbone.body.coarser"),
    PriorCard(name="noise2noise", domain=None),
    PriorCard(name="camera", domain="rgb", noise_type="camera"),
    PriorCard(name="photons", domain="grey", noise_type="poisson"),
    PriorCard(name="volumes", domain="volume"),
)


def find_prior_card(domain: str, noise_type: NoiseType = "gaussian") -> PriorCard | None:
    """Look up the bundled prior for an image domain and a noise type.

    Args:
        domain: A value of `PriorCard.domain`.
        noise_type: A value of `PriorCard.noise_type`.

    Returns:
        The first matching row of `PRIOR_CARDS`, or None if there is none.
    """
    return next((card for card in PRIOR_CARDS if card.domain == domain and card.noise_type == noise_type), None)
