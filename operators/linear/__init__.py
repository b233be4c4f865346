"""deepinv physics and their conversion to unit-norm linear operators."""

from ._coil_mixing import (
    compute_compression_matrix,
    compute_covariance,
    compute_noise_to_signal_ratio,
    compute_root_sum_of_squares,
    compute_whitening_matrix,
    estimate_coil_covariance,
    mix_coils,
)
from ._color_filter import (
    build_color_filter,
    build_color_mask,
    compose_color_filter,
    get_sensor_mask,
    is_color_filter_pattern,
)
from ._constructors import bind_operator_axes, blur, demosaicing, downsampling, inpainting
from ._convolution import Convolution
from ._dispatch import convert_physics, to_floating_point
from ._generic import GenericOperator
from ._jacobian import Jacobian
from ._linear_operator import LinearOperator
from ._linearization import LinearizedOperator, fit_constant_image, require_correct_derivative
from ._masking import Masking
from ._measurement_layout import is_raw_kspace, parse_axes, require_physics, to_deepinv_layout
from ._padded_convolution import PaddedConvolution
from ._physics import (
    MRI_PHYSICS,
    Mosaic,
    NonCartesianMRI,
    SoftSenseMRI,
    ValidConvolution,
    attach_coil_covariance,
    crop_to_measurement,
)
from ._plain_physics import AutogradPhysics, DomainPhysics, PlainOperator
from ._regions import (
    build_mask_physics,
    can_crop_physics,
    crop_physics,
    get_downsampling_factor,
    get_kernel_extent,
    get_planar_mask,
    resample_mask,
    restrict_to_focal_plane,
    to_physics_factory,
)
from ._sense import CartesianSense, SenseOperator, unpack_complex
from ._sense_layout import KSpaceAxes
from ._user_operator import UserOperator, flatten_measurement

__all__ = [
    "MRI_PHYSICS",
    "AutogradPhysics",
    "CartesianSense",
    "Convolution",
    "DomainPhysics",
    "GenericOperator",
    "Jacobian",
    "KSpaceAxes",
    "LinearOperator",
    "LinearizedOperator",
    "Masking",
    "Mosaic",
    "NonCartesianMRI",
    "PaddedConvolution",
    "PlainOperator",
    "SenseOperator",
    "SoftSenseMRI",
    "UserOperator",
    "ValidConvolution",
    "attach_coil_covariance",
    "bind_operator_axes",
    "blur",
    "build_color_filter",
    "build_color_mask",
    "build_mask_physics",
    "can_crop_physics",
    "compose_color_filter",
    "compute_compression_matrix",
    "compute_covariance",
    "compute_noise_to_signal_ratio",
    "compute_root_sum_of_squares",
    "compute_whitening_matrix",
    "convert_physics",
    "crop_physics",
    "crop_to_measurement",
    "demosaicing",
    "downsampling",
    "estimate_coil_covariance",
    "fit_constant_image",
    "flatten_measurement",
    "get_downsampling_factor",
    "get_kernel_extent",
    "get_planar_mask",
    "get_sensor_mask",
    "inpainting",
    "is_color_filter_pattern",
    "is_raw_kspace",
    "mix_coils",
    "parse_axes",
    "require_correct_derivative",
    "require_physics",
    "resample_mask",
    "restrict_to_focal_plane",
    "to_deepinv_layout",
    "to_floating_point",
    "to_physics_factory",
    "unpack_complex",
]
