"""The sRGB transfer function (IEC 61966-2-1). Blur is linear in light, but photographs store it through this curve."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# The step of the central difference, as a fraction of the white level.
_DERIVATIVE_STEP = 1e-3


@dataclass(frozen=True)
class SrgbCurve:
    """The conversion between encoded values and linear light, both of which range from 0 to `white_level`.

    The linear segment near black is extended to negative values.
    """

    white_level: float

    @classmethod
    def from_dtype(cls, dtype: np.dtype[Any]) -> Self:
        """Build the curve whose white level is the maximum of an integer `dtype`, or 1 for floating point."""
        return cls(float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0)

    def to_linear(self, encoded: NDArray[Any]) -> NDArray[Any]:
        """Convert encoded values to linear light."""
        normalized = encoded.astype(np.float32) / self.white_level
        power_segment = ((normalized.clip(0) + 0.055) / 1.055) ** 2.4
        return np.where(normalized <= 0.04045, self.white_level * normalized / 12.92, self.white_level * power_segment)

    def to_encoded(self, linear: NDArray[Any]) -> NDArray[Any]:
        """Convert linear light to encoded values."""
        normalized = linear / self.white_level
        power_segment = 1.055 * normalized.clip(0) ** (1 / 2.4) - 0.055
        return np.where(normalized <= 0.0031308, 12.92 * linear, self.white_level * power_segment)

    def compute_slope(self, encoded: NDArray[Any]) -> NDArray[Any]:
        """Return the derivative of `to_linear` at `encoded`, which scales standard deviations."""
        step = _DERIVATIVE_STEP * self.white_level
        slope: NDArray[Any] = (self.to_linear(encoded + step) - self.to_linear(encoded - step)) / (2 * step)
        return slope
