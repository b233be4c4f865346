"""Read the quantized coefficients of a JPEG file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image

from .. import operators
from ._errors import wrap_decoding_errors
from ._page import Page, PageMetadata

_JPEG_SIGNATURE = b"\xff\xd8\xff"
# The default of jpeglib is libjpeg 6b, which lacks arithmetic coding.
_LIBJPEG_VERSION = "turbo210"


class JpegMeasurement(NamedTuple):
    """A JPEG file as the arguments of `solve`, in the orientation in which it is stored.

    Attributes:
        operator: The compression, with the file's quantization tables and chroma subsampling.
        y: The decoded image from 0 to 255, before rounding and clipping; float32 of shape (H, W) or (H, W, 3).
        orientation: The EXIF orientation, from 1 to 8.
    """

    operator: operators.JpegCompression
    y: NDArray[np.float32]
    orientation: int

    def orient_image(self, image: NDArray[Any]) -> NDArray[Any]:
        """Rotate and flip an image with the shape of `y` to the orientation in which the file is displayed."""
        return Page.from_stored(image, has_alpha=False, orientation=self.orientation, metadata=PageMetadata()).pixels


def is_jpeg(path: Path) -> bool:
    """Test whether a file starts with the signature of JPEG."""
    with path.open("rb") as file:
        return file.read(len(_JPEG_SIGNATURE)) == _JPEG_SIGNATURE


def _require_supported_encoding(image: Image.Image) -> None:
    """Raise `ValueError` unless `image` is a JPEG of grayscale, or of YCbCr with one subsampling of both chromas."""
    if image.format not in ("JPEG", "MPO"):
        raise ValueError(f"its format is {image.format}, and not JPEG.")
    if image.mode not in ("L", "RGB") or not getattr(image, "quantization", None):
        raise ValueError(f"its mode is {image.mode} or it is lossless, but only quantized gray or YCbCr is supported.")
    operators.require_size(image.height, image.width)


def _get_subsampling(sampling_factors: NDArray[Any]) -> tuple[int, int]:
    """Convert the vertical and horizontal sampling factors of the components, shape (C, 2), or raise `ValueError`."""
    ratios = sampling_factors[0] / sampling_factors
    if (ratios % 1).any() or (ratios[1:] != ratios[-1]).any():
        raise ValueError(f"its sampling factors are {sampling_factors.tolist()}, which is not supported.")
    return int(ratios[-1, 0]), int(ratios[-1, 1])


def read_jpeg(path: str | Path) -> JpegMeasurement:
    """Read a JPEG file without the rounding and clipping of a decoder, so that its coefficients are known exactly.

    Args:
        path: A baseline or progressive JPEG of 8-bit grayscale or YCbCr.

    Returns:
        The operator, its measurement, and the orientation.

    Raises:
        ValueError: The file is damaged, is no JPEG, or has another color space such as CMYK.
    """
    import jpeglib

    path = Path(path)
    with wrap_decoding_errors(path):
        with Image.open(path) as image:
            _require_supported_encoding(image)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            # Pillow raises an exception for a truncated file, whose missing blocks libjpeg would fill with gray.
            image.draft(None, (1, 1))
            image.load()
        with jpeglib.version(_LIBJPEG_VERSION):
            file = jpeglib.read_dct(str(path))
            if file.jpeg_color_space.name not in ("JCS_GRAYSCALE", "JCS_YCbCr"):
                raise ValueError(f"its color space is {file.jpeg_color_space.name}, and not grayscale or YCbCr.")
            subsampling = _get_subsampling(np.asarray(file.samp_factor))
            components = [file.Y, file.Cb, file.Cr] if file.has_chrominance else [file.Y]
            tables = file.qt[file.quant_tbl_no]
        operator = operators.jpeg(tables.astype(np.float64), subsampling=subsampling)
    indices = [torch.from_numpy(component).float()[None] for component in components]
    y = operator.decode_indices(indices, (file.height, file.width))[0]
    return JpegMeasurement(operator, (y[0] if len(y) == 1 else y.permute(1, 2, 0)).contiguous().numpy(), orientation)
