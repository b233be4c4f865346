"""Defocus disks and Gaussians, fitted to the radial power spectrum of a blurred image.

The model is `P(f) = a f^-b |K(f)|^2 exp(-(2 pi t f)^2) + n`: a power law, the kernel, the softness `t` of the scene and
the lens, and white noise. A disk shows in the zeros of `K`, and a Gaussian only as the softness.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, optimize, signal, special
from torch import Tensor

from ..simulation import FloatArray

# The fitted band in cycles per pixel, and the number of rings into which it is divided.
_BAND = (0.015, 0.45)
_MAX_RING_COUNT = 128
_TAPER_FRACTION = 0.4
# The mean and the standard deviation of the exponent `b` among sharp images.
_EXPONENT_PRIOR = (2.4, 0.3)
# The scatter of the logarithm of a scene's spectrum around the model.
_LOG_SPECTRUM_STD = 0.25
# In pixels. A smaller disk has no zero within the band.
_MIN_DISK_RADIUS = 1.5
_RADIUS_RATIO = 1.04


class _RadialSpectrum(NamedTuple):
    """The frequency of each ring in cycles per pixel, and the logarithm of its mean power."""

    frequency: FloatArray
    log_power: FloatArray


def _compute_radial_spectrum(patches: Tensor) -> _RadialSpectrum:
    """Average the log periodogram of (N, H, W) patches in rings. Straight edges then have little weight."""
    values = patches.double().numpy(force=True)
    _, height, width = values.shape
    window = np.outer(signal.windows.tukey(height, _TAPER_FRACTION), signal.windows.tukey(width, _TAPER_FRACTION))
    power = np.square(np.abs(fft.rfft2((values - values.mean((1, 2), keepdims=True)) * window))).mean(0)
    log_power = np.log(power + np.finfo(float).eps * power.max())
    radius = np.hypot(fft.fftfreq(height)[:, None], fft.rfftfreq(width))
    ring_count = min(_MAX_RING_COUNT, min(height, width) // 3)
    counts = np.histogram(radius, ring_count, _BAND)[0]
    frequency = np.histogram(radius, ring_count, _BAND, weights=radius)[0]
    totals = np.histogram(radius, ring_count, _BAND, weights=log_power)[0]
    is_filled = counts > 0
    return _RadialSpectrum(frequency[is_filled] / counts[is_filled], totals[is_filled] / counts[is_filled])


def _fit_spectrum(spectrum: _RadialSpectrum, power_response: FloatArray) -> tuple[float, float]:
    """Fit the model for one kernel by least squares on the logarithm. Return its cost, and `t` in pixels."""
    frequency, log_power = spectrum
    log_response = np.log(power_response)
    design = np.c_[np.ones_like(frequency), -np.log(frequency), -np.square(2 * np.pi * frequency)]
    exponent_mean, exponent_std = _EXPONENT_PRIOR
    prior_gradient = np.array([0, _LOG_SPECTRUM_STD / exponent_std, 0, 0])

    def compute_residuals(parameters: FloatArray) -> FloatArray:
        model = np.logaddexp(design @ parameters[:3] + log_response, parameters[3])
        return np.append(model - log_power, prior_gradient[1] * (parameters[1] - exponent_mean))

    def compute_jacobian(parameters: FloatArray) -> FloatArray:
        signal_share = special.expit(design @ parameters[:3] + log_response - parameters[3])
        return np.vstack([np.c_[design * signal_share[:, None], 1 - signal_share], prior_gradient])

    amplitude = log_power[0] - log_response[0] + exponent_mean * np.log(frequency[0])
    initial = [amplitude, exponent_mean, 0.5, log_power.min()]
    bounds = ([-np.inf, 0, 0, -np.inf], np.inf)
    fit = optimize.least_squares(compute_residuals, initial, compute_jacobian, bounds, ftol=1e-3)
    return float(fit.cost), float(np.sqrt(fit.x[2]))


def _compute_disk_response(radius: float, frequency: FloatArray, ring_width: float) -> FloatArray:
    """Return the power response of a disk, averaged over the width of each ring."""
    phase = 2 * np.pi * radius * (frequency + ring_width * np.linspace(-1, 1, 5)[:, None]).clip(1e-6)
    return np.asarray(np.square(2 * special.j1(phase) / phase).mean(0))


def fit_disk_radius(patches: Tensor, max_size: int) -> float:
    """Return the radius of the disk that best explains the spectrum of (N, H, W) patches, up to `max_size / 2 - 1`."""
    spectrum = _compute_radial_spectrum(patches)
    ring_width = float(np.diff(spectrum.frequency).min())

    def compute_cost(radius: float) -> float:
        return _fit_spectrum(spectrum, _compute_disk_response(radius, spectrum.frequency, ring_width))[0]

    max_radius = max(_MIN_DISK_RADIUS, max_size // 2 - 0.01)
    count = int(np.log(max_radius / _MIN_DISK_RADIUS) / np.log(_RADIUS_RATIO)) + 1
    return float(min(np.geomspace(_MIN_DISK_RADIUS, max_radius, count), key=compute_cost))


def fit_gaussian_std(patches: Tensor) -> float:
    """Return the standard deviation of the Gaussian that accounts for all the softness of (N, H, W) patches."""
    spectrum = _compute_radial_spectrum(patches)
    return _fit_spectrum(spectrum, np.ones_like(spectrum.frequency))[1]
