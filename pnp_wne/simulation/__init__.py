"""Synthetic scenes, blur kernels, masks and coil maps, for training, tests and benchmarks.

Functions named `build_*` are deterministic. The others draw only from the generator that they are given.
"""

from ._diffraction import build_coded_diffraction, build_fourier_magnitudes, simulate_intensities
from ._kernels import build_airy_kernel, build_disk_kernel, build_gaussian_kernel, generate_motion_kernel
from ._masks import generate_scratch_mask
from ._mri import build_line_mask, build_trajectory, generate_coil_maps, generate_kspace_mask
from ._projections import simulate_projections
from ._random import draw_log_uniform, generate_smooth_field
from ._scenes import generate_cells, generate_graphic, generate_point_sources, generate_texture
from ._sequences import generate_moving_sequence
from ._types import BoolArray, FloatArray
from ._volumes import generate_specimen, generate_wires

__all__ = [
    "BoolArray",
    "FloatArray",
    "build_airy_kernel",
    "build_coded_diffraction",
    "build_disk_kernel",
    "build_fourier_magnitudes",
    "build_gaussian_kernel",
    "build_line_mask",
    "build_trajectory",
    "draw_log_uniform",
    "generate_cells",
    "generate_coil_maps",
    "generate_graphic",
    "generate_kspace_mask",
    "generate_motion_kernel",
    "generate_moving_sequence",
    "generate_point_sources",
    "generate_scratch_mask",
    "generate_smooth_field",
    "generate_specimen",
    "generate_texture",
    "generate_wires",
    "simulate_intensities",
    "simulate_projections",
]
