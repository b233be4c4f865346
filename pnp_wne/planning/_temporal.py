"""How a time series uses its neighboring frames: once on the measurement, or before each denoiser call."""

from dataclasses import replace
from typing import Any

from ..modalities import MeasurementAnalysis, Modality
from ..operators import divide_or_zero, generate_probe_noise
from ..priors import WHITE_SCALE_VARIANCES, FusionSettings, TemporalTransform, shrink_images
from ..samplers import rms

_PROBE_SEED = 6


def _build_transform(
    modality: Modality[Any], analysis: MeasurementAnalysis, settings: FusionSettings
) -> TemporalTransform:
    """Build the fusion for the units of the normalized problem."""
    assert modality.frame_axis is not None
    problem = analysis.problem
    return TemporalTransform(
        frame_axis=modality.frame_axis, scale=problem.scale, phase=problem.phase, settings=settings
    )


def _build_measurement_settings(analysis: MeasurementAnalysis) -> FusionSettings:
    """Measure the variance of correlated noise at each scale, on a simulated draw."""
    correlation = analysis.precision.correlation
    if correlation is None:
        return FusionSettings()
    y = analysis.problem.y
    noise = generate_probe_noise(y.shape[1:], y, _PROBE_SEED)
    planes = correlation.replace_eigenvalues(correlation.eigenvalues.relu().sqrt()).multiply(noise).flatten(1, -3)
    variances = [
        shrink_images(planes, 2**scale).detach().square().mean() for scale in range(len(WHITE_SCALE_VARIANCES))
    ]
    return FusionSettings(scale_variances=variances)


def fuse_measurement(modality: Modality[Any], analysis: MeasurementAnalysis) -> MeasurementAnalysis:
    """Replace a time series of measured images by their motion-compensated means, and lower their noise accordingly.

    A blur commutes with a local translation, so the mean of aligned frames is a measurement of the same image. Fusing
    the iterates instead would repeat each error of the flow at every step.

    Args:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.

    Returns:
        The analysis on which to iterate. It is `analysis` itself unless the measurement is a series of images.
    """
    if modality.frame_axis is None or not modality.can_fuse_measurement:
        return analysis
    problem = analysis.problem
    precision = analysis.precision
    sigma = precision.rms_sigma
    if precision.relative_sigma is not None:
        sigma = sigma * precision.relative_sigma.square().mean(1, keepdim=True).sqrt()
    fused = _build_transform(modality, analysis, _build_measurement_settings(analysis)).fuse_batch(problem.y, sigma)
    reduction = rms(fused.relative_sigma)
    relative_sigma = divide_or_zero(fused.relative_sigma, reduction).where(reduction > 0, 1)
    problem = replace(
        problem,
        y=fused.frames,
        initial_image=problem.initial_image + modality.estimate_initial_image(fused.frames - problem.y),
    )
    precision = replace(precision, rms_sigma=reduction * precision.rms_sigma)

    weighting = analysis.weighting
    dynamic_range = None
    if analysis.is_annealed:
        response = relative_sigma.expand_as(problem.y) * problem.operator.constant_response
        profile = modality.estimate_initial_image(response)[:, :1]
        if weighting.sigma_profile is not None:
            profile = profile * weighting.sigma_profile
        weighting = replace(weighting, sigma_profile=profile)
        dynamic_range = modality.estimate_dynamic_range(problem, precision.rms_sigma, profile)
    else:
        weights = relative_sigma.square().reciprocal().expand_as(problem.y)
        weighting = replace(
            weighting, data_weights=weights if weighting.data_weights is None else weights * weighting.data_weights
        )
    return replace(analysis, problem=problem, precision=precision, weighting=weighting, dynamic_range=dynamic_range)


def build_temporal_transform(modality: Modality[Any], analysis: MeasurementAnalysis) -> TemporalTransform | None:
    """Configure the fusion of the iterates, for a time series whose measurement cannot be fused.

    Args:
        modality: The modality of the operator.
        analysis: The analysis of the measurement.

    Returns:
        The transform, or None if there is nothing to fuse.
    """
    if modality.frame_axis is None or modality.can_fuse_measurement:
        return None
    return _build_transform(modality, analysis, modality.get_fusion_settings())
