"""The file name suffixes of the supported formats, in lower case."""

from pathlib import Path

JPEG_SUFFIXES = (".jpg", ".jpeg")
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
FITS_SUFFIXES = tuple(
    suffix + compression for compression in ("", ".gz", ".fz") for suffix in (".fits", ".fit", ".fts")
)
NIFTI_SUFFIXES = (".nii", ".nii.gz")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
HDF5_SUFFIXES = (".h5", ".hdf5")
ARRAY_SUFFIXES = (".npy", ".mat", *HDF5_SUFFIXES)
MRC_SUFFIXES = (".mrc", ".mrcs", ".mrc.gz")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MICROSCOPE_SUFFIXES = (".czi", ".nd2", ".lif")
ZARR_SUFFIX = ".zarr"
IMAGE_SUFFIXES = (
    ".png",
    *JPEG_SUFFIXES,
    *TIFF_SUFFIXES,
    *FITS_SUFFIXES,
    *NIFTI_SUFFIXES,
    *ARRAY_SUFFIXES,
    *MRC_SUFFIXES,
    *DICOM_SUFFIXES,
    *MICROSCOPE_SUFFIXES,
    ZARR_SUFFIX,
)
KSPACE_SUFFIXES = (".cfl", ".mrd", *ARRAY_SUFFIXES)


def get_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case, including the one before a compression suffix, as in ".fits.gz"."""
    suffix_count = 2 if path.suffix.lower() in (".gz", ".fz") else 1
    return "".join(path.suffixes[-suffix_count:]).lower()


def is_png_or_jpeg(path: Path) -> bool:
    """Return whether `path` names a PNG or JPEG file, which holds one page of unsigned integers."""
    return path.suffix.lower() in (".png", *JPEG_SUFFIXES)


def is_array_output(path: Path) -> bool:
    """Return whether `path` names a `.npy` or HDF5 file, to which values are written without rounding or clipping."""
    return path.suffix.lower() in (".npy", *HDF5_SUFFIXES)


def supports_nodata(path: Path) -> bool:
    """Return whether `path` names a TIFF or FITS file, which can declare a value that marks undefined pixels."""
    return get_suffix(path) in (*TIFF_SUFFIXES, *FITS_SUFFIXES)


def is_fits(path: Path) -> bool:
    """Return whether `path` names a FITS file, compressed or not."""
    return get_suffix(path) in FITS_SUFFIXES


def is_nifti(path: Path) -> bool:
    """Return whether `path` names a NIfTI file, compressed or not."""
    return get_suffix(path) in NIFTI_SUFFIXES


def is_zarr_output(path: Path) -> bool:
    """Return whether `path` names a Zarr store, which is a directory."""
    return get_suffix(path) == ZARR_SUFFIX
