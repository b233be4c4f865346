"""The choice of the transforms that wrap the denoiser at each step."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from ..modalities import MeasurementAnalysis, Modality
from ..operators import apply_ramp, compute_source_mask, generate_probe_noise
from ..priors import Prior, RangeCompression

# In a thinner stack, every pixel of an axial section lies at its border.
_MIN_DEPTH_FOR_AXIAL_SLICES = 4
# Over this range of decreasing noise levels, in normalized units, a network's own errors start to exceed the noise.
_SHRINKAGE_SIGMA_RANGE = (0.008, 0.005)
_SHRINKAGE_PROBE_SEED = 5


def select_slicing_axes(
    modality: Modality[Any], prior: Prior, is_single_pass: bool
) -> tuple[int, ...] | Literal["all"]:
    """Choose how a 2-D denoiser is applied to a volume.

    Args:
        modality: The modality of the operator.
        prior: The prior.
        is_single_pass: The solve is one denoiser call.

    Returns:
        The value of `DenoiserTransforms.planes`; empty if the denoiser has the rank of the image.
    """
    space = modality.operator.space
    if prior.capabilities.rank == space.rank:
        return ()
    if space.size[0] < _MIN_DEPTH_FOR_AXIAL_SLICES:
        return (2,)
    return "all" if is_single_pass else modality.get_slicing_axes()


def build_range_compression(analysis: MeasurementAnalysis, prior: Prior) -> RangeCompression | None:
    """Build the attenuation of bright sources.

    Args:
        analysis: The analysis of the measurement.
        prior: The prior. The attenuation turns the noise level into a map, which it must accept.

    Returns:
        The compression, or None if there are no bright sources or the prior accepts no map.
    """
    dynamic_range = analysis.dynamic_range
    if dynamic_range is None or not prior.accepts_sigma_map:
        return None

    def get_weight(image_prior: Prior) -> Tensor:
        return dynamic_range.weight if image_prior.accepts_sigma_map else 0 * dynamic_range.weight

    weighted_range = dynamic_range._replace(weight=prior.select_per_image(get_weight))
    return RangeCompression.from_dynamic_range(weighted_range, analysis.weighting.sigma_profile)


def build_shrinkage(
    analysis: MeasurementAnalysis, prior: Prior, sigma: Tensor, strength: float
) -> tuple[Tensor, Tensor, Sequence[Tensor | float]] | None:
    """Configure the Stein shrinkage that keeps a single denoiser call from degrading a nearly noiseless image.

    Args:
        analysis: The analysis of the measurement.
        prior: The prior.
        sigma: The assumed noise level in normalized units, shape (B, 1, ...).
        strength: The factor on the noise level. Above 1, the caller asks for the extra smoothing.

    Returns:
        The value of `DenoiserTransforms.shrinkage`, or None if no image needs it.
    """
    if not prior.capabilities.learned or prior.runs_blind or strength > 1:
        return None
    weight = apply_ramp(sigma, *_SHRINKAGE_SIGMA_RANGE) * (sigma > 0)
    if not weight.any():
        return None
    image = analysis.problem.initial_image
    regions: Sequence[Tensor | float] = (1.0,)
    if analysis.dynamic_range is not None:
        source_mask = compute_source_mask(image, analysis.dynamic_range)
        regions = (1 - source_mask, source_mask)
    return generate_probe_noise(image.shape[1:], image, _SHRINKAGE_PROBE_SEED).contiguous(), weight, regions
