"""Estimation of the noise spectrum of one image, and of the effect of an inexact kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis import fill_by_pyramid
from ._model_selection import MIN_PLANE_COUNT, select_observed_planes
from ._models import PoissonGaussian
from ._network import load_bundled_network
from ._spectrum_features import SPECTRUM_SIZE, SpectrumFeatures, extract_spectrum_features
from ._spectrum_network import SpectrumNetwork, SpectrumPrediction

# A spectrum counts as flat if its mean exceeds its geometric mean by less than this factor, and its line offsets add
# less than its mean at their frequencies.
_MAX_FLAT_MEAN_RATIO = 1.1
# Interpolating unobserved pixels correlates any noise. The benefit falls by this multiple of their fraction.
_INTERPOLATION_PENALTY = 0.3
# Demosaicing correlates the noise of the colors, so that its luminance has at least this multiple of their power.
_MIN_CAMERA_LUMINANCE_RATIO = 1.4


def _build_interpolation_matrix(length: int, like: Tensor) -> Tensor:
    """Return the (length, SPECTRUM_SIZE) matrix that interpolates linearly between two periodic frequency grids."""
    positions = torch.arange(length, device=like.device) * (SPECTRUM_SIZE / length)
    distances = (positions[:, None] - torch.arange(SPECTRUM_SIZE, device=like.device)).abs()
    return (1 - distances.minimum(SPECTRUM_SIZE - distances)).relu().to(like)


class SpectrumEstimate(NamedTuple):
    """The noise of one image, in normalized units. For RGB it is that of the luminance, which is the largest.

    Attributes:
        log_power: Log power on a coarse FFT grid, without the kernel error and the line offsets.
        offset_variances: The variance of an offset in each row, and in each column; shape (2,).
        kernel_error: The scalar variance of the white noise that is equivalent to the error of the blur kernel.
        benefit: The expected fall of the log squared error if this estimate replaces that of independent noise.
        is_flat: Only the level differs from independent noise.
        is_stationary: The variance is the same at every pixel.
        is_camera_noise: The noise is that of a color camera.
    """

    log_power: Tensor
    offset_variances: Tensor
    kernel_error: Tensor
    benefit: float
    is_flat: bool
    is_stationary: bool
    is_camera_noise: bool

    def evaluate(self, size: Sequence[int]) -> Tensor:
        """Return the power on the full FFT grid of an image of `size`, (H, W)."""
        height, width = size
        rows, columns = (_build_interpolation_matrix(length, self.log_power) for length in size)
        power = (rows @ self.log_power @ columns.T).exp_()
        if not self.is_flat:
            power[:, 0] += width * self.offset_variances[0]
            power[0] += height * self.offset_variances[1]
        return power

    def fit_envelope(self, model: PoissonGaussian, model_variance: Tensor, variance: Tensor) -> PoissonGaussian:
        """Rescale an independent `model` from its mean `model_variance` to `variance`; make it white if stationary."""
        if self.is_stationary:
            zero = variance.new_zeros(1, 1, 1)
            return PoissonGaussian(gain=zero, read=zero + variance.sqrt(), offset=zero)
        ratio = variance / model_variance
        return PoissonGaussian(gain=ratio * model.gain, read=ratio.sqrt() * model.read, offset=model.offset)


def estimate_spectrum(
    image: Tensor, gains: Tensor, kernel: Tensor | None, amplifies_noise: bool, model: PoissonGaussian
) -> SpectrumEstimate | None:
    """Run the spectrum network on an image, or on several planes of a volume, whose noise is independent.

    Args:
        image: Data in normalized units, shape (C, H, W) or (C, D, H, W).
        gains: Mask weight of each entry, zero if it is unusable. It has the shape of `image`.
        kernel: Blur kernel of a 2-D image, shape (C or 1, h, w); or None.
        amplifies_noise: Whether the reconstruction amplifies noise that the estimate misses, as deconvolution does.
        model: The result of `estimate_independent_noise`.

    Returns:
        The estimate, or None if the image is too small, or `model` has no noise because the image is constant.
    """
    if min(image.shape[-2:]) < 2 * SPECTRUM_SIZE or not (model.read.any() or model.gain.any()):
        return None
    if image.ndim == 4:
        indices = select_observed_planes(gains, MIN_PLANE_COUNT)
        planes, plane_gains = image[:, indices].movedim(1, 0), gains[:, indices].movedim(1, 0)
    else:
        planes, plane_gains = image[None], gains[None]
    if not (plane_gains == 1).all():
        planes = fill_by_pyramid(plane_gains * planes, plane_gains.square())
    plane_features = [
        extract_spectrum_features(plane, weights != 0, kernel, amplifies_noise, model.compute_variance(plane))
        for plane, weights in zip(planes, plane_gains, strict=True)
    ]
    features = SpectrumFeatures._make(map(torch.cat, zip(*plane_features, strict=True)))
    outputs = load_bundled_network(SpectrumNetwork, image.device)(features)
    if plane_gains.all():
        # The noise cannot exceed the mean power of the data.
        max_log_spectrum = features.reference_log_variance + 4 * features.frequency_features[..., 5]
        outputs = outputs._replace(log_spectrum=outputs.log_spectrum.minimum(max_log_spectrum + 0.2))
    prediction = SpectrumPrediction._make(output.mean(0) for output in outputs)

    kernel_error = (prediction.log_kernel_error.exp() * (kernel is not None)).to(image)
    half_power = prediction.log_spectrum.view(SPECTRUM_SIZE, -1).exp()
    # A real signal has the same power at opposite frequencies.
    power = torch.cat([half_power, half_power[:, 1:-1].flip(0, 1).roll(1, 0)], dim=1)
    offset_variances = prediction.log_offset_variances.exp()
    is_flat = power.mean() < _MAX_FLAT_MEAN_RATIO * power.log().mean().exp()
    is_flat &= max(image.shape[-2:]) * offset_variances.max() < power.mean()
    luminance_ratio = (4 * (features.frequency_features[..., 0] - features.frequency_features[..., 6]).median()).exp()
    return SpectrumEstimate(
        log_power=power.log(),
        offset_variances=offset_variances,
        kernel_error=kernel_error,
        benefit=float(prediction.benefit - _INTERPOLATION_PENALTY * (plane_gains == 0).float().mean()),
        is_flat=bool(is_flat),
        is_stationary=bool(prediction.stationary_logit > 0),
        is_camera_noise=bool((prediction.camera_logit > 0) | (luminance_ratio > _MIN_CAMERA_LUMINANCE_RATIO)),
    )
