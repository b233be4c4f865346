"""Tensor primitives shared by all operators: image spaces, axes, reductions, validation and linear solvers."""

from ._axes import Axes, FrameAxis, is_image_shape
from ._channels import ChannelSplit
from ._conjugate_gradient import Iterate, solve_conjugate_gradient
from ._cropping import crop_broadcastable
from ._nufft import Nufft
from ._reductions import (
    apply_ramp,
    average_per_image,
    broadcast_per_image,
    compute_masked_rms,
    compute_peak,
    compute_power,
    divide_or_zero,
    dot,
    generate_probe_noise,
    get_image_axes,
    is_close,
    norm,
    sum_per_image,
)
from ._space import Space, compute_fast_length, crop_to_shape, pad_edges, slice_last_axes, to_channels, to_complex
from ._tensors import as_tensor, get_float64_device
from ._units import PHOTO_MEAN, PHOTO_STD
from ._validation import (
    MAX_PIXEL_COUNT,
    require_broadcastable,
    require_finite,
    require_images,
    require_signal,
    require_size,
    validate_spacing,
    zero_unobserved,
)
from ._windows import (
    build_tukey_window,
    compute_local_mean,
    compute_power_spectrum,
    compute_windowed_power_response,
    crop_center,
)

__all__ = [
    "MAX_PIXEL_COUNT",
    "PHOTO_MEAN",
    "PHOTO_STD",
    "Axes",
    "ChannelSplit",
    "FrameAxis",
    "Iterate",
    "Nufft",
    "Space",
    "apply_ramp",
    "as_tensor",
    "average_per_image",
    "broadcast_per_image",
    "build_tukey_window",
    "compute_fast_length",
    "compute_local_mean",
    "compute_masked_rms",
    "compute_peak",
    "compute_power",
    "compute_power_spectrum",
    "compute_windowed_power_response",
    "crop_broadcastable",
    "crop_center",
    "crop_to_shape",
    "divide_or_zero",
    "dot",
    "generate_probe_noise",
    "get_float64_device",
    "get_image_axes",
    "is_close",
    "is_image_shape",
    "norm",
    "pad_edges",
    "require_broadcastable",
    "require_finite",
    "require_images",
    "require_signal",
    "require_size",
    "slice_last_axes",
    "solve_conjugate_gradient",
    "sum_per_image",
    "to_channels",
    "to_complex",
    "validate_spacing",
    "zero_unobserved",
]
