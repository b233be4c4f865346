"""Training examples of the spectrum network: the features of a measurement, and the spectra that determine its cost."""

from typing import NamedTuple

import numpy as np
import torch
from noisy_measurements import SceneDatasets
from spectrum_measurements import SpectrumMeasurement, simulate_spectrum_measurement
from torch import Tensor
from tqdm.auto import trange

from pnp_wne.operators import (
    PHOTO_MEAN,
    PHOTO_STD,
    SPECTRUM_SIZE,
    SpectrumFeatures,
    compute_patch_periodograms,
    estimate_independent_noise,
    extract_spectrum_features,
    fill_by_pyramid,
    to_opponent_planes,
)

# The patches are ordered by the power of the clean image, and divided into this many groups of equal size.
_SIGNAL_GROUP_COUNT = 4


class SpectrumTargets(NamedTuple):
    """The training targets of a batch. Powers are those of the luminance, in normalized units.

    Attributes:
        spectra: Shape (B, frequencies, 7): the power of the noise and of the kernel error, the power response of the
            kernel, and the power of the clean measurement in each group of patches.
        offset_variances: Of the rows and of the columns, shape (B, 2).
        scalars: Shape (B, 6): the mean variance that was estimated for independent noise, the width in pixels, and
            whether the noise is amplified, independent, stationary, and that of a camera.
    """

    spectra: Tensor
    offset_variances: Tensor
    scalars: Tensor


class SpectrumExamples(NamedTuple):
    """The inputs and targets of a batch of measurements."""

    features: SpectrumFeatures
    targets: SpectrumTargets


def _measure_spectrum(plane: Tensor) -> Tensor:
    """Return the Welch spectrum of an (H, W) plane on the network's grid, from windows of twice its patch size."""
    size = 2 * SPECTRUM_SIZE
    profile = torch.sin(torch.pi * (torch.arange(size) + 0.5) / size).to(plane)
    windows = plane.unfold(0, size, size // 2).unfold(1, size, size // 2) * (2 * torch.outer(profile, profile))
    power: Tensor = torch.fft.rfft2(windows, norm="ortho")[..., ::2, ::2].abs().square().mean((0, 1)).flatten()
    return power


def _measure_power_response(kernel: Tensor) -> Tensor:
    """Return the power response of an (h, w) kernel on the network's grid."""
    response: Tensor = torch.fft.rfft2(kernel, (4 * SPECTRUM_SIZE,) * 2)[::4, ::4].abs().square().flatten()
    return response


def build_spectrum_example(measurement: SpectrumMeasurement) -> SpectrumExamples | None:
    """Normalize a measurement as `solve` does, and compute its features and targets.

    Args:
        measurement: A simulated measurement.

    Returns:
        A batch of one, or None if the measurement is constant or has too few observed pixels.
    """
    y = torch.from_numpy(measurement.y).float()
    observed = torch.from_numpy(measurement.gains).float().expand_as(y)
    values = y[observed > 0]
    if len(values) < SPECTRUM_SIZE**2 or not values.std() > 1e-6:
        return None
    # Next to bright sources, the noise is estimated at the contrast of the background.
    scale = PHOTO_STD / values.std().minimum(
        4 * (values - values.median()).abs().quantile(0.9).maximum(values.std() / 400)
    )
    image = (scale * (y - values.mean()) + PHOTO_MEAN) * observed
    kernel = None if measurement.kernel is None else torch.from_numpy(measurement.kernel)[None].float()
    is_blurred = measurement.true_kernel is not None
    model, _ = estimate_independent_noise(image, observed, kernel, is_blurred)
    if not observed.all():
        image = fill_by_pyramid(image[None], observed[None])[0]
    variances = model.compute_variance(image)
    features = extract_spectrum_features(image, observed, kernel, is_blurred, variances)

    def to_luminance(array: np.ndarray) -> Tensor:
        return scale * to_opponent_planes(torch.from_numpy(array).float())[0]

    noise = to_luminance(measurement.noise)
    noise_power = _measure_spectrum(noise)
    if measurement.is_independent:
        noise_power = torch.full_like(noise_power, noise.square().mean().item())
    response = torch.ones_like(noise_power)
    if measurement.true_kernel is not None:
        response = _measure_power_response(torch.from_numpy(measurement.true_kernel).float())
    patch_powers = compute_patch_periodograms(to_luminance(measurement.clean)[None])[0]
    ordered_powers = patch_powers[(patch_powers + 1e-12).log().mean(1).argsort()]
    signal_powers = [group.mean(0) for group in ordered_powers.tensor_split(_SIGNAL_GROUP_COUNT)]
    error_power = _measure_spectrum(to_luminance(measurement.kernel_error))
    flags = [is_blurred, measurement.is_independent, measurement.is_stationary, measurement.is_camera_noise]
    targets = SpectrumTargets(
        spectra=torch.stack([noise_power, error_power, response, *signal_powers], dim=1)[None],
        offset_variances=scale**2 * torch.from_numpy(measurement.offset_variances).float()[None],
        scalars=torch.tensor([[variances.mean().item(), y.shape[2], *flags]]),
    )
    return SpectrumExamples(features=features, targets=targets)


def generate_spectrum_examples(datasets: SceneDatasets, count: int, seed: int) -> SpectrumExamples:
    """Simulate measurements, and stack their examples.

    Args:
        datasets: The scenes.
        count: The number of measurements. The few that give no example are discarded.
        seed: Seeds each measurement, together with its index.

    Returns:
        One batch.
    """
    examples = []
    for index in trange(count, disable=None):
        example = build_spectrum_example(simulate_spectrum_measurement(datasets, np.random.default_rng([seed, index])))
        if example is not None:
            examples.append(example)
    features, targets = zip(*examples, strict=True)
    return SpectrumExamples(
        features=SpectrumFeatures._make(map(torch.cat, zip(*features, strict=True))),
        targets=SpectrumTargets._make(map(torch.cat, zip(*targets, strict=True))),
    )
