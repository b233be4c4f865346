"""A test of an estimated kernel: if it blurred the whole image, no patch has energy in its stopband."""

from dataclasses import dataclass

from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

from ..operators import Space, compute_transfer_function
from ._edges import pad_periodic

# The bands in which the passband and the stopband are measured, in cycles per pixel.
_LOW_FREQUENCY_BAND = (0.02, 0.12)
_HIGH_FREQUENCY_BAND = (0.06, 0.3)
# The stopband is this fraction of the high-frequency band: the frequencies at which the kernel has the least power.
_STOPBAND_FRACTION = 0.3
# Kernel power at which the passband's weight is one half.
_PASSBAND_POWER_THRESHOLD = 0.05
# The stopband's threshold is a quantile of approximately this many frequencies.
_QUANTILE_SAMPLE_COUNT = 100_000

_MIN_PATCH_SIZE = 40
# Width of the excluded image border, in pixels.
_BORDER_WIDTH = 8
# This multiple of the expected noise energy is subtracted from each patch's energy.
_NOISE_ENERGY_FACTOR = 1.5

# Thresholds on log(stopband energy / passband energy) of a patch's gradients. On validation images, some patch of a
# sharp image exceeds the first, and most patches of a blurred image are below the second.
_MIN_SHARP_LOG_RATIO = -2.2
_MAX_BLURRED_LOG_RATIO = -3.2
# The fraction of patches that may be sharp, and of passband energy that may be in blurred patches, without a flag.
_MAX_SHARP_FRACTION = 0.03
_MAX_BLURRED_FRACTION = 0.2


@dataclass(frozen=True)
class BlurCoverage:
    """Which regions of an image are consistent with a kernel. Both flags are set where the blur varies in space.

    Attributes:
        has_sharp_regions: Some patches have too much stopband energy to have been blurred by the kernel.
        has_blurred_regions: Some textured patches lack stopband energy, as blur by the kernel predicts.
    """

    has_sharp_regions: bool
    has_blurred_regions: bool


def _is_in_band(frequency: Tensor, band: tuple[float, float]) -> Tensor:
    """Test which frequencies lie strictly between the two limits of `band`."""
    return (frequency > band[0]) & (frequency < band[1])


def _compute_band_weights(frequency: Tensor, kernel_power: Tensor) -> tuple[Tensor, Tensor]:
    """Compute soft indicator functions of the kernel's stopband and passband, on the grid of `frequency`."""
    is_high_frequency = _is_in_band(frequency, _HIGH_FREQUENCY_BAND)
    high_frequency_power = kernel_power[is_high_frequency]
    stride = len(high_frequency_power) // _QUANTILE_SAMPLE_COUNT | 1
    stopband_threshold = high_frequency_power[::stride].quantile(_STOPBAND_FRACTION) + 1e-9
    stopband = is_high_frequency / (1 + (kernel_power / stopband_threshold).square())

    is_low_frequency = _is_in_band(frequency, _LOW_FREQUENCY_BAND)
    passband = is_low_frequency * kernel_power / (kernel_power + _PASSBAND_POWER_THRESHOLD)
    return stopband, passband


def measure_blur_coverage(y: Tensor, kernel: Tensor, sigma: float) -> BlurCoverage:
    """Compare each patch's gradient energy in the kernel's stopband with that in its passband.

    Args:
        y: Image in normalized units, shape (H, W).
        kernel: Estimated kernel, shape (h, w).
        sigma: Noise standard deviation in normalized units.

    Returns:
        Whether the image has sharp regions, and whether it has regions that the kernel can have blurred.
    """
    height, width = y.shape
    padded = pad_periodic(y[None], 2 * max(kernel.shape))
    fft_shape = tuple(padded.shape[1:])
    spectrum = rfft2(padded)
    frequency = Space(1, fft_shape).compute_radial_frequency(padded)
    patch_size = min(max(_MIN_PATCH_SIZE, *kernel.shape), min(height, width) - 2 * _BORDER_WIDTH)

    def compute_patch_energies(band_weight: Tensor) -> Tensor:
        """Compute each patch's gradient energy above the noise, per unit of bandwidth."""
        response = band_weight * frequency
        filtered = irfft2(spectrum * response, fft_shape)
        interior = filtered[:, _BORDER_WIDTH : height - _BORDER_WIDTH, _BORDER_WIDTH : width - _BORDER_WIDTH]
        energies = functional.avg_pool2d(interior.square(), patch_size, patch_size // 2).flatten()
        noise_energy = _NOISE_ENERGY_FACTOR * sigma**2 * response.square().mean()
        return (energies - noise_energy).clamp_min(1e-12) / band_weight.square().mean()

    kernel_power = compute_transfer_function(kernel, fft_shape).abs().square()
    stopband, passband = _compute_band_weights(frequency, kernel_power)
    stopband_energy = compute_patch_energies(stopband)
    passband_energy = compute_patch_energies(passband)

    # A patch with little texture is evidence for neither case: the first ratio is regularized by the mean energy, and
    # the second test is weighted by energy.
    is_sharp = (stopband_energy / (passband_energy + passband_energy.mean() / 2)).log() > _MIN_SHARP_LOG_RATIO
    is_blurred = (stopband_energy / passband_energy).log() < _MAX_BLURRED_LOG_RATIO
    blurred_fraction = passband_energy[is_blurred].sum() / passband_energy.sum()
    return BlurCoverage(
        has_sharp_regions=bool(is_sharp.float().mean() > _MAX_SHARP_FRACTION),
        has_blurred_regions=bool(blurred_fraction > _MAX_BLURRED_FRACTION),
    )
