"""Measurement operators: constructors for users, and the standard form that the solvers work on."""

from ._axes import Axes, is_an_image
from ._channels import ChannelSplit
from ._checks import LARGEST_PIXEL_COUNT, checked_spacing, require_size
from ._coils import covariance_in
from ._constructors import blur, demosaicing, downsampling, inpainting, labelled
from ._highlights import Highlights
from ._layout import Layout, as_tensor, axes_of, device_with_float64, to_deepinv
from ._likelihood import Likelihood
from ._mri import mri
from ._nufft import Nufft
from ._photometry import refitted
from ._physics import FoldedMRI, OffGridMRI, OpenBlur, under_measurement, with_covariance
from ._problem import PHOTO_MEAN, PHOTO_STD, Measurement, Problem, as_map
from ._reductions import average, dot, each_image, probe, ramp, ratio
from ._space import Space, corner, fast_length, trailing
from ._start import pyramid_fill
from ._windows import local_mean
from .calibration import SMALLEST_CALIBRATION, kernel_step, mismatch_of, psf, transfer, was_blurred_in_linear_light
from .maps import Coils, LinearMap
from .noise import (
    Blocks,
    CoilCovariance,
    Evidence,
    Fits,
    Noise,
    NoiseMap,
    NoiseModel,
    NoiseNetwork,
    PoissonGaussian,
    WhiteNoise,
    evidence,
    noise_in_the_data,
    quiet_level,
    rms_over,
)

__all__ = [
    "LARGEST_PIXEL_COUNT",
    "PHOTO_MEAN",
    "PHOTO_STD",
    "SMALLEST_CALIBRATION",
    "Axes",
    "Blocks",
    "ChannelSplit",
    "CoilCovariance",
    "Coils",
    "Evidence",
    "Fits",
    "FoldedMRI",
    "Highlights",
    "Layout",
    "Likelihood",
    "LinearMap",
    "Measurement",
    "Noise",
    "NoiseMap",
    "NoiseModel",
    "NoiseNetwork",
    "Nufft",
    "OffGridMRI",
    "OpenBlur",
    "PoissonGaussian",
    "Problem",
    "Space",
    "WhiteNoise",
    "as_map",
    "as_tensor",
    "average",
    "axes_of",
    "blur",
    "checked_spacing",
    "corner",
    "covariance_in",
    "demosaicing",
    "device_with_float64",
    "dot",
    "downsampling",
    "each_image",
    "evidence",
    "fast_length",
    "inpainting",
    "is_an_image",
    "kernel_step",
    "labelled",
    "local_mean",
    "mismatch_of",
    "mri",
    "noise_in_the_data",
    "probe",
    "psf",
    "pyramid_fill",
    "quiet_level",
    "ramp",
    "ratio",
    "refitted",
    "require_size",
    "rms_over",
    "to_deepinv",
    "trailing",
    "transfer",
    "under_measurement",
    "was_blurred_in_linear_light",
    "with_covariance",
]
