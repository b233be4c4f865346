"""Training examples of the noise network: the features of a measurement, and the cost of each possible estimate.

The cost of an estimate is the logarithm of the reconstruction error that it causes. The solver is modeled as a
Wiener filter in each frequency band of each patch: it removes the fraction `estimated variance / band power`.
A *plane* is one channel of one measurement. Variances are in normalized units.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from noisy_measurements import NoisyMeasurement, SceneDatasets, simulate_measurement
from torch import Tensor
from tqdm.auto import trange

from pnp_wne.operators import PHOTO_MEAN, PHOTO_STD, NoiseFeatures, PatchGrid, extract_noise_features

# The values of log(estimated variance / true variance) at which the cost is tabulated.
LOG_VARIANCE_ERRORS = torch.arange(-8, 14.1, 0.25)

_MAX_PATCH_COUNT = 400
# Examples are padded to one of these patch counts, so that those of equal count can be stacked.
_PADDED_PATCH_COUNTS = (25, 49, 121, 225, 289, _MAX_PATCH_COUNT)
# The cost is evaluated on about this many patches of a plane.
_COST_PATCH_COUNT = 100
# The number of DCT coefficients in each of the 24 frequency bands of a patch, which exclude the mean.
_AXIS_BAND_SIZES = torch.tensor([1.0, 1, 2, 2, 2])
_BAND_SIZES = torch.outer(_AXIS_BAND_SIZES, _AXIS_BAND_SIZES).flatten()[1:]

# Noise of this variance changes no reconstruction, without and with a blur.
_NEGLIGIBLE_VARIANCE = 1e-4**2
_NEGLIGIBLE_VARIANCE_WITH_BLUR = 7e-4**2
# A solver's squared error is at least this constant plus this fraction of the noise variance.
_MIN_SQUARED_ERROR = 3e-4**2
_MIN_RESIDUAL_NOISE_FRACTION = 0.02
# Added to the power response of a kernel, to bound the noise amplification of its inverse.
_POWER_RESPONSE_OFFSET = 0.03
# An estimate fails if its cost exceeds that of not denoising by the first margin or, with a blur, exceeds the
# minimum cost by the second.
_FAILURE_MARGIN = 0.3
_FAILURE_MARGIN_WITH_BLUR = 0.8

# The index of the variance model in the network's output. Index 0 is white noise.
_MODEL_INDICES = {"photons": 1, "nonuniform": 2}
# Noise is labeled as white unless its largest variance is this many times its 5% quantile.
_MIN_VARIANCE_RATIOS = {"photons": 1.4, "nonuniform": 1.7}
# The fields of `NoiseFeatures` that have no patch axis.
_PLANE_FIELDS = ("plane_features", "reference_log_variance")


class NoiseTargets(NamedTuple):
    """The training targets, with one row for each plane.

    Attributes:
        log_variance: The true log variance, shape (planes, patches).
        cost_table: The cost at each of `LOG_VARIANCE_ERRORS`, shape (planes, errors).
        optimal_error: The log variance error of least cost, shape (planes,). It is zero for independent noise.
        failure_cost: The cost above which an estimate counts as a failure, shape (planes,).
        model_index: The variance model, shape (planes,): 0 for white noise, 1 for photon noise and 2 for a map.
        is_correlated: 1 for strongly correlated noise and otherwise 0, shape (planes,).
    """

    log_variance: Tensor
    cost_table: Tensor
    optimal_error: Tensor
    failure_cost: Tensor
    model_index: Tensor
    is_correlated: Tensor


class NoiseExamples(NamedTuple):
    """The inputs and targets of planes that have equal patch counts.

    Attributes:
        features: The inputs of the network. The patch features are stored in float16.
        targets: The corresponding targets.
    """

    features: NoiseFeatures
    targets: NoiseTargets


def _measure_power_response(kernel: Tensor) -> Tensor:
    """Return the power gain of an (H, W) kernel in each frequency band, measured on blurred white noise."""
    white_noise = torch.randn(1, 96, 96, dtype=kernel.dtype, generator=torch.Generator().manual_seed(0))
    blurred = torch.fft.irfft2(torch.fft.rfft2(white_noise) * torch.fft.rfft2(kernel, (96, 96)))
    grid = PatchGrid.from_weights(torch.ones_like(white_noise), _MAX_PATCH_COUNT // 2)
    assert grid is not None
    return _compute_band_powers(blurred, grid).mean((0, 1))


def _compute_band_powers(image: Tensor, grid: PatchGrid) -> Tensor:
    """Return the power of a (C, H, W) image in each band of each patch, shape (C, patches, bands)."""
    return grid.compute_spectra(grid.extract_patches(image)).cells


def _measure_noise_spectrum(noise: Tensor, variance: Tensor, valid_mask: Tensor, grid: PatchGrid) -> Tensor:
    """Return the mean ratio of the band powers of `noise` to the (planes, patches) `variance`: (planes, 1, bands)."""
    relative_powers = _compute_band_powers(noise, grid).float() / variance.clamp_min(1e-14)[..., None]
    total = relative_powers.mul(valid_mask[..., None]).sum(1, keepdim=True)
    return total / valid_mask.sum(1).clamp_min(1)[:, None, None]


def _tabulate_cost(
    signal_power: Tensor, noise_power: Tensor, variance: Tensor, valid_mask: Tensor, kernel: Tensor | None
) -> Tensor:
    """Return the log reconstruction error at each of `LOG_VARIANCE_ERRORS`, shape (planes, errors).

    The powers have shape (planes, patches, bands), and `variance` and `valid_mask` have shape (planes, patches).
    """
    weights = _BAND_SIZES / _BAND_SIZES.sum() * valid_mask[..., None] / valid_mask.sum(1).clamp_min(1)[:, None, None]
    if kernel is not None:
        # Deconvolution amplifies the error in each band by the inverse of the kernel's power response.
        weights = weights / (_measure_power_response(kernel).float() + _POWER_RESPONSE_OFFSET)
    # The stride is made odd, so that it is never zero.
    stride = valid_mask.shape[1] // _COST_PATCH_COUNT | 1
    noise_fraction = (variance[..., None] / (signal_power + noise_power))[:, ::stride]
    attenuation = (LOG_VARIANCE_ERRORS.exp()[:, None, None, None] * noise_fraction).clamp_max_(1)
    lost_signal = attenuation.square() * signal_power[:, ::stride]
    remaining_noise = (1 - attenuation).square() * noise_power[:, ::stride]
    squared_error = stride * (weights[:, ::stride] * (lost_signal + remaining_noise)).sum((2, 3)).T
    return (squared_error + _MIN_RESIDUAL_NOISE_FRACTION * variance.mean(1, keepdim=True) + _MIN_SQUARED_ERROR).log()


def _label_variance_model(noise_type: str, variance: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the model index of each plane, which is that of white noise if its `variance` is nearly uniform."""
    low, high = torch.where(valid_mask, variance, torch.nan).nanquantile(torch.tensor([0.05, 1]), 1)
    is_nonuniform = high > _MIN_VARIANCE_RATIOS.get(noise_type, 1) * low
    return torch.where(is_nonuniform, _MODEL_INDICES.get(noise_type, 0), 0)


def _compute_targets(
    measurement: NoisyMeasurement, normalized_clean: Tensor, scale: Tensor, grid: PatchGrid, valid_mask: Tensor
) -> NoiseTargets:
    """Compute the targets of a measurement that was normalized by the factor `scale`."""
    kernel = None if measurement.true_kernel is None else torch.from_numpy(measurement.true_kernel)
    variance = (scale**2 * grid.compute_means(grid.extract_patches(torch.from_numpy(measurement.variance)))).float()
    if measurement.correlated_noise is None:
        noise_spectrum = torch.ones(len(normalized_clean), 1, len(_BAND_SIZES))
    else:
        noise = scale * torch.from_numpy(measurement.correlated_noise)
        noise_spectrum = _measure_noise_spectrum(noise, variance, valid_mask, grid)
    negligible_variance = _NEGLIGIBLE_VARIANCE if kernel is None else _NEGLIGIBLE_VARIANCE_WITH_BLUR
    noise_power = variance[..., None] * noise_spectrum + negligible_variance
    variance = variance + negligible_variance
    signal_power = _compute_band_powers(normalized_clean, grid).float()
    cost_table = _tabulate_cost(signal_power, noise_power, variance, valid_mask, kernel)

    # Where the cost is flat, the small penalty selects the true variance.
    optimal_error = LOG_VARIANCE_ERRORS[(cost_table + 2e-3 * LOG_VARIANCE_ERRORS.abs()).argmin(1)]
    has_colored_spectrum = (noise_spectrum != 1).any(2)[:, 0]
    if kernel is None:
        failure_cost = cost_table[:, 0] + _FAILURE_MARGIN
    else:
        failure_cost = cost_table.amin(1) + _FAILURE_MARGIN_WITH_BLUR
    return NoiseTargets(
        log_variance=variance.log(),
        cost_table=cost_table,
        optimal_error=optimal_error * has_colored_spectrum,
        failure_cost=failure_cost,
        model_index=_label_variance_model(measurement.noise_type, variance, valid_mask),
        is_correlated=torch.full_like(optimal_error, measurement.is_strongly_correlated),
    )


def build_example(measurement: NoisyMeasurement) -> NoiseExamples | None:
    """Normalize a measurement as `solve` does, and compute its features and targets.

    Args:
        measurement: A simulated measurement.

    Returns:
        One row for each channel, or None if the measurement is constant or has too few observed pixels.
    """
    y = torch.from_numpy(measurement.y)
    gains = torch.from_numpy(measurement.gains)
    observed_mask = (gains != 0).expand_as(y)
    grid = PatchGrid.from_weights(gains, _MAX_PATCH_COUNT)
    if grid is None or not y[observed_mask].std() > 1e-6:
        return None
    nonzero_gains = torch.where(gains > 0, gains, 1)
    intensities = (y / nonzero_gains)[observed_mask]
    scale = PHOTO_STD / intensities.std()
    mean = intensities.mean()

    def normalize_image(image: Tensor) -> Tensor:
        """Convert to normalized units, and set the unobserved pixels to zero."""
        return (scale * (image - mean * nonzero_gains) + PHOTO_MEAN * nonzero_gains) * observed_mask

    assumed_kernel = None
    if measurement.assumed_kernel is not None:
        assumed_kernel = torch.from_numpy(measurement.assumed_kernel)[None].float()
    is_blurred = measurement.true_kernel is not None
    features = extract_noise_features(normalize_image(y).float(), grid, assumed_kernel, is_blurred)
    normalized_clean = normalize_image(torch.from_numpy(measurement.clean))
    targets = _compute_targets(measurement, normalized_clean, scale, grid, features.valid_mask)
    return NoiseExamples(features=features._replace(patch_features=features.patch_features.half()), targets=targets)


def _pad_patches(example: NoiseExamples) -> NoiseExamples:
    """Repeat the patches cyclically up to the next of `_PADDED_PATCH_COUNTS`, and mark the copies as invalid."""
    patch_count = example.features.valid_mask.shape[1]
    padded_count = next(count for count in _PADDED_PATCH_COUNTS if count >= patch_count)
    indices = torch.arange(padded_count) % patch_count
    padded_fields = {
        name: tensor[:, indices] for name, tensor in example.features._asdict().items() if name not in _PLANE_FIELDS
    }
    features = example.features._replace(**padded_fields)
    features.valid_mask[:, patch_count:] = False
    targets = example.targets._replace(log_variance=example.targets.log_variance[:, indices])
    return NoiseExamples(features=features, targets=targets)


def _concatenate_examples(examples: Sequence[NoiseExamples]) -> NoiseExamples:
    """Concatenate every field along the plane axis."""
    feature_columns = zip(*[example.features for example in examples], strict=True)
    target_columns = zip(*[example.targets for example in examples], strict=True)
    return NoiseExamples(
        features=NoiseFeatures._make(torch.cat(column) for column in feature_columns),
        targets=NoiseTargets._make(torch.cat(column) for column in target_columns),
    )


def generate_examples(datasets: SceneDatasets, count: int, seed: int) -> list[NoiseExamples]:
    """Simulate measurements, and stack their examples by patch count.

    Args:
        datasets: The scenes.
        count: The number of measurements. The few in which a plane has no valid patch are discarded.
        seed: Seeds each measurement, together with its index.

    Returns:
        One group of planes for each padded patch count that occurs.
    """
    examples_by_patch_count = defaultdict(list)
    for index in trange(count, disable=None):
        example = build_example(simulate_measurement(datasets, np.random.default_rng([seed, index])))
        if example is not None and example.features.valid_mask.any(1).all():
            padded = _pad_patches(example)
            examples_by_patch_count[padded.features.valid_mask.shape[1]].append(padded)
    groups = []
    # Each list is released once it is stacked, which limits the peak memory.
    while examples_by_patch_count:
        groups.append(_concatenate_examples(examples_by_patch_count.popitem()[1]))
    return groups
