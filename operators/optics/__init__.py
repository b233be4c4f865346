"""Point spread functions: simulated, measured and estimated."""

from ._kernel_update import compute_transfer_function, update_kernel
from ._measured_psf import preprocess_psf, resample_kernel
from ._psf import psf

__all__ = ["compute_transfer_function", "preprocess_psf", "psf", "resample_kernel", "update_kernel"]
