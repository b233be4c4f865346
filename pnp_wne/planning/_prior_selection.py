"""Selection of the prior, once the measurement has been analyzed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..modalities import MeasurementAnalysis, Modality
from ..operators import Space
from ..priors import DenoiserLike, Prior, PriorCard, blend_priors, find_prior_card, resolve_prior
from ..samplers import rms
from ._options import SolveOptions


@dataclass(frozen=True, kw_only=True)
class _BlindPriorWithStrength(Prior):
    """A blind prior that honors `strength`, although it ignores the noise level.

    Below 1, a fraction of the removed noise is restored. Above 1, a second prior applies the additional smoothing.

    Attributes:
        gaussian_prior: The second prior.
        strength: The factor on the noise level.
    """

    gaussian_prior: Prior
    strength: float

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        denoised = super().__call__(x, sigma)
        if self.strength <= 1:
            return x.lerp(denoised, self.strength**2)
        return self.gaussian_prior(denoised, rms(sigma) * (1 - self.strength**-2) ** 0.5)


@dataclass(frozen=True, kw_only=True)
class PriorLoader:
    """Loads priors for one device and precision.

    Attributes:
        options: The solver's settings.
        device: The device on which to iterate.
        is_training: Gradients must reach the denoiser's weights.
    """

    options: SolveOptions
    device: torch.device
    is_training: bool

    def load_prior(self, denoiser: DenoiserLike, space: Space) -> Prior:
        """Return the prior that applies `denoiser`, a module, function, name or path, to images of `space`."""
        prior = resolve_prior(denoiser, space, self.device, self.is_training, self.options.precision == "auto")
        return replace(prior, quality=self.options.quality)

    def load_default_prior(self, modality: Modality[Any]) -> Prior:
        """Load the bundled prior for a modality's images under Gaussian noise.

        Args:
            modality: The modality of the operator.

        Returns:
            The prior.

        Raises:
            ValueError: No bundled prior has the modality's domain.
        """
        domain = modality.get_prior_domain()
        card = find_prior_card(domain)
        if card is None:
            raise ValueError(f"No bundled prior has the domain {domain!r}: pass a denoiser.")
        return self.load_prior(card.name, modality.operator.space)


def _load_specialized_prior(card: PriorCard, space: Space, loader: PriorLoader, gaussian_prior: Prior) -> Prior:
    """Load the prior of `card`, and make it honor `strength` if it is blind."""
    prior = loader.load_prior(card.name, space)
    if not prior.denoiser.blind:
        return prior
    return _BlindPriorWithStrength(**vars(prior), gaussian_prior=gaussian_prior, strength=loader.options.strength)


def select_prior(
    modality: Modality[Any],
    analysis: MeasurementAnalysis,
    loader: PriorLoader,
    *,
    specified_prior: Prior | None,
    is_noise_estimated: bool,
) -> Prior:
    """Choose the prior for each image of a batch.

    Args:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.
        loader: Loads the bundled priors.
        specified_prior: The caller's prior, or None to use the bundled ones.
        is_noise_estimated: The caller gave no `sigma`.

    Returns:
        The prior. Where images differ in their type of noise, it dispatches each to its own network.
    """
    options = loader.options
    prior = specified_prior or loader.load_default_prior(modality)
    if loader.is_training:
        return prior
    # In one pass over the data, a network that knows the sensor judges the noise better than any estimate.
    may_run_blind = is_noise_estimated and modality.allows_single_pass and options.method == "auto"
    if specified_prior is not None:
        is_sensor_specific = prior.capabilities.knows_its_sensor and prior.capabilities.sigma == "map"
        if may_run_blind and is_sensor_specific and options.strength == 1:
            return replace(prior, runs_blind=True)
        return prior

    for noise_type, weight in modality.get_noise_type_weights(analysis).items():
        card = find_prior_card(modality.get_prior_domain(), noise_type)
        if card is not None and (may_run_blind or noise_type != "camera"):
            load_alternative = partial(_load_specialized_prior, card, modality.operator.space, loader, prior)
            prior = blend_priors(prior, load_alternative, weight)
    return prior
