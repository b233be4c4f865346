"""Decide whether storing a result as integers would lose it, as happens at a few photons per pixel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..io import Page

# As a fraction of the result's RMS deviation from its median.
_MAX_RMS_ERROR = 0.04
# As a fraction of the result's flux relative to its median.
_MAX_FLUX_ERROR = 0.01
# A larger result is subsampled.
_MAX_SAMPLE_COUNT = 1_000_000


class QuantizationStatistics(NamedTuple):
    """Sums over a result, which add up across tiles. The signal is the deviation from the median."""

    squared_error: float
    squared_signal: float
    error: float
    absolute_signal: float


def compute_quantization_statistics(x: NDArray[Any], dtype: np.dtype[Any]) -> QuantizationStatistics:
    """Measure the error of rounding and clipping `x` to `dtype`."""
    # An odd stride does not lock onto the columns of an image of even width.
    stride = (x.size // _MAX_SAMPLE_COUNT) | 1
    values = x.reshape(-1)[::stride].astype(np.float64)
    # A tile without data is NaN.
    values = np.nan_to_num(values)
    error = Page(values, dtype=dtype).to_stored() - values
    signal = values - np.median(values)
    return QuantizationStatistics(
        squared_error=float(np.mean(error**2) * x.size),
        squared_signal=float(np.mean(signal**2) * x.size),
        error=float(np.mean(error) * x.size),
        absolute_signal=float(np.mean(np.abs(signal)) * x.size),
    )


def exceeds_quantization_tolerance(statistics: Sequence[QuantizationStatistics]) -> bool:
    """Return whether the RMS error or the flux error of the results with these `statistics` is too large in total."""
    total = QuantizationStatistics._make(np.sum(statistics, axis=0))
    has_rms_error = total.squared_error > _MAX_RMS_ERROR**2 * total.squared_signal
    has_flux_error = abs(total.error) > _MAX_FLUX_ERROR * total.absolute_signal
    return bool(has_rms_error or has_flux_error)
