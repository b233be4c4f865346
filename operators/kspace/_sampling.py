"""Properties of one slice of Cartesian k-space, inferred from its magnitude: sampling mask, echo and spikes."""

import torch
from torch import Tensor
from torch.nn import functional

# Rounding in a float32 FFT leaves less than this fraction of the RMS magnitude at unsampled positions.
_MAX_RELATIVE_ROUNDING_ERROR = 3e-5
# Such small values count as unsampled if more than this fraction of all positions are small but nonzero...
_MIN_ROUNDING_FRACTION = 0.05
# ...and less than this fraction are small or zero.
_MAX_UNSAMPLED_FRACTION = 0.98
# Half-width in samples of the window in which the echo is located, and with which a spike is compared.
_WINDOW_RADIUS = 4
# A spike exceeds its neighbors and its conjugate-symmetric sample by this factor.
_MIN_SPIKE_RATIO = 5
# Shorter axes are not tested for centering or for a non-Cartesian layout.
_MIN_CHECKED_LENGTH = 16


def detect_sampling_mask(magnitude: Tensor) -> Tensor:
    """Detect the sampled positions, given that the others hold zeros or the rounding errors of an FFT.

    Args:
        magnitude: Root sum of squares of k-space over the coils, shape (H, W).

    Returns:
        A boolean mask, shape (H, W).
    """
    relative_magnitude = magnitude / magnitude.amax().clamp_min(torch.finfo(magnitude.dtype).tiny)
    is_negligible = relative_magnitude <= _MAX_RELATIVE_ROUNDING_ERROR * relative_magnitude.square().mean().sqrt()
    is_nonzero = magnitude > 0
    rounding_fraction = (is_negligible & is_nonzero).float().mean()
    if rounding_fraction > _MIN_ROUNDING_FRACTION and is_negligible.float().mean() < _MAX_UNSAMPLED_FRACTION:
        return ~is_negligible
    return is_nonzero


def locate_echo(magnitude: Tensor) -> tuple[int, int]:
    """Locate the k-space peak: the largest sample in the strongest neighborhood, which excludes isolated spikes.

    Args:
        magnitude: Root sum of squares of k-space over the coils, shape (H, W).

    Returns:
        The row and column of the peak.
    """
    local_mean = functional.avg_pool2d((magnitude / magnitude.amax()).pow(0.25)[None], 5, 1, 2)[0]
    row, column = divmod(int(local_mean.argmax()), magnitude.shape[1])
    top = max(0, row - _WINDOW_RADIUS)
    left = max(0, column - _WINDOW_RADIUS)
    window = magnitude[top : row + _WINDOW_RADIUS + 1, left : column + _WINDOW_RADIUS + 1]
    row_offset, column_offset = divmod(int(window.argmax()), window.shape[1])
    return top + row_offset, left + column_offset


def compute_distance_from_echo(magnitude: Tensor, echo: tuple[int, int]) -> Tensor:
    """Compute the radial frequency of each k-space position relative to the echo.

    Args:
        magnitude: Supplies the shape (H, W) and the device.
        echo: Row and column of the k-space peak.

    Returns:
        Distances in cycles per pixel, shape (H, W).
    """
    height, width = magnitude.shape
    row_frequencies = (torch.arange(height, device=magnitude.device) - echo[0]) / height
    column_frequencies = (torch.arange(width, device=magnitude.device) - echo[1]) / width
    return row_frequencies[:, None].hypot(column_frequencies)


def detect_spikes(magnitude: Tensor, echo: tuple[int, int]) -> Tensor:
    """Detect spike noise from electrical discharges.

    A spike is one or two samples, away from the echo, that far exceed both their neighbors and the sample at the
    conjugate-symmetric position.

    Args:
        magnitude: Root sum of squares of k-space over the coils, zero where unsampled, shape (H, W).
        echo: Row and column of the k-space peak.

    Returns:
        A boolean mask of the spikes, shape (H, W).
    """
    height, width = magnitude.shape
    is_sampled = (magnitude > 0).to(magnitude)
    local_mean, local_density = functional.avg_pool2d(torch.stack([magnitude, is_sampled]), 5, 1, 2)
    rows, columns = (magnitude > 3 * local_mean / local_density).nonzero(as_tuple=True)

    window_size = 2 * _WINDOW_RADIUS + 1
    windows = functional.pad(magnitude, (_WINDOW_RADIUS,) * 4).unfold(0, window_size, 1).unfold(1, window_size, 1)
    third_largest = windows[rows, columns].flatten(1).topk(3).values[:, 2]
    mirrored = magnitude[(2 * echo[0] - rows) % height, (2 * echo[1] - columns) % width]
    is_far_from_echo = ((rows - echo[0]).abs() > _WINDOW_RADIUS) | ((columns - echo[1]).abs() > _WINDOW_RADIUS)
    is_prominent = magnitude[rows, columns] > _MIN_SPIKE_RATIO * third_largest.maximum(mirrored)

    spikes = torch.zeros_like(magnitude, dtype=torch.bool)
    spikes[rows, columns] = is_far_from_echo & (third_largest > 0) & is_prominent
    return spikes


def _has_peak_at_edge(profile: Tensor) -> bool:
    """Return whether a 1-D magnitude `profile` peaks at its ends, as k-space in FFT order does."""
    length = len(profile)
    if length < _MIN_CHECKED_LENGTH:
        return False
    central_peak = profile[length // 4 : -length // 4].max()
    return bool(profile[[0, 1, -1]].max() > 5 * central_peak and profile[-1] > 0.02 * profile.max())


def require_centered_cartesian(magnitude: Tensor) -> None:
    """Check that k-space has a single interior peak. In a radial or spiral scan, every readout has a peak.

    Args:
        magnitude: Root sum of squares of k-space over the coils, zero where unsampled, shape (H, W).

    Raises:
        ValueError: If the data appears to be non-Cartesian, or to be in FFT order.
    """
    profiles = [magnitude.amax(1), magnitude.amax(0)]
    if min(magnitude.shape) >= _MIN_CHECKED_LENGTH and all(profile.all() for profile in profiles):
        peak_ratios = [float(profile.quantile(0.99) / profile.quantile(0.2)) for profile in profiles]
        if min(peak_ratios) < 1.7 and max(peak_ratios) > 15:
            raise ValueError(
                "Every readout of the k-space has the same peak, as in a radial or spiral scan. Pass the trajectory."
            )
    if any(_has_peak_at_edge(profile) for profile in profiles):
        raise ValueError("The k-space has its peak at the edge, so it is not centred. Apply `np.fft.fftshift`.")
