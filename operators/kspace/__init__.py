"""MRI operators from raw k-space: sampling masks and coil maps."""

from ._calibration import MIN_CALIBRATION_SIZE
from ._mri import mri

__all__ = ["MIN_CALIBRATION_SIZE", "mri"]
