"""Read and write images, stacks, arrays and k-space. A file that cannot be used raises a `ValueError`."""

from ._camera_raw import CAMERA_RAW_SUFFIXES, ColorCalibration, read_camera_raw
from ._grid import GridRefinement
from ._image_reader import identify_format, is_collection, list_component_files, list_files, open_stacks, read_pages
from ._image_writer import require_writable, require_writable_metadata, write_pages, write_stacks
from ._jpeg import JpegMeasurement, read_jpeg
from ._kspace_reader import read_coil_maps, read_coil_samples, read_kspace, read_non_cartesian_kspace
from ._kspace_slice import KSpaceSlice
from ._masks_and_kernels import Kernel, read_kernel, read_mask, read_noise_map
from ._page import Page
from ._scan import ArrayFrames, Frames, Scan
from ._scan_reader import SCAN_SUFFIXES, is_scan_directory, list_scan_files, open_frames, open_scan, read_angles
from ._stack import UNNAMED_AXES, RegionReader, Stack
from ._suffixes import (
    DICOM_SUFFIXES,
    IMAGE_SUFFIXES,
    KSPACE_SUFFIXES,
    MICROSCOPE_SUFFIXES,
    ZARR_SUFFIX,
    get_suffix,
    is_array_output,
    is_fits,
    is_nifti,
    is_png_or_jpeg,
    is_zarr_output,
    supports_nodata,
)
from ._zarr_reader import get_dimension_letters, is_zarr_store
from ._zarr_writer import write_zarr

__all__ = [
    "CAMERA_RAW_SUFFIXES",
    "DICOM_SUFFIXES",
    "IMAGE_SUFFIXES",
    "KSPACE_SUFFIXES",
    "MICROSCOPE_SUFFIXES",
    "SCAN_SUFFIXES",
    "UNNAMED_AXES",
    "ZARR_SUFFIX",
    "ArrayFrames",
    "ColorCalibration",
    "Frames",
    "GridRefinement",
    "JpegMeasurement",
    "KSpaceSlice",
    "Kernel",
    "Page",
    "RegionReader",
    "Scan",
    "Stack",
    "get_dimension_letters",
    "get_suffix",
    "identify_format",
    "is_array_output",
    "is_collection",
    "is_fits",
    "is_nifti",
    "is_png_or_jpeg",
    "is_scan_directory",
    "is_zarr_output",
    "is_zarr_store",
    "list_component_files",
    "list_files",
    "list_scan_files",
    "open_frames",
    "open_scan",
    "open_stacks",
    "read_angles",
    "read_camera_raw",
    "read_coil_maps",
    "read_coil_samples",
    "read_jpeg",
    "read_kernel",
    "read_kspace",
    "read_mask",
    "read_noise_map",
    "read_non_cartesian_kspace",
    "read_pages",
    "require_writable",
    "require_writable_metadata",
    "supports_nodata",
    "write_pages",
    "write_stacks",
    "write_zarr",
]
