"""Read and write FITS files, preserving every header and table.

Astropy is imported inside the functions because its import takes half a second.
"""

import functools
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ._color_filter import FITS_MOSAIC_KEYWORDS, read_fits_pattern
from ._fits_header import is_flux_per_pixel, refine_header
from ._fits_roles import (
    UNCERTAINTY_POWERS,
    Role,
    assign_roles,
    convert_to_sigma,
    find_described_image,
    find_flagged_pixels,
)
from ._grid import GridRefinement
from ._page import Page
from ._stack import Stack

if TYPE_CHECKING:
    from astropy.io import fits

# These keywords describe the stored values of the input. Astropy derives the scaling of the new values.
_STALE_KEYWORDS = ("BLANK", "BSCALE", "BZERO", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")
_EXTENSION_SIGNATURE = b"XTENSION"
# The integer type that each pair of BITPIX and BZERO represents.
_INTEGER_DTYPES = {
    (8, 0): "uint8",
    (8, -(2**7)): "int8",
    (16, 0): "int16",
    (16, 2**15): "uint16",
    (32, 0): "int32",
    (32, 2**31): "uint32",
}


@dataclass(frozen=True)
class _FitsHeader:
    """The location of a stack among the header-data units (HDUs) of a file.

    Attributes:
        hdus: All HDUs of the file.
        hdu_index: The index of the one that holds the stack.
        companions: The role of each other HDU that describes its pixels, by index.
        refinement: The change from the grid of these HDUs to that of the stack, if there is one.
    """

    hdus: "fits.HDUList"
    hdu_index: int
    companions: dict[int, Role]
    refinement: GridRefinement | None = None

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Record `refinement`. It is applied only for a FITS output, because it can fail."""
        previous_factor = 1 if self.refinement is None else self.refinement.factor
        return replace(self, refinement=GridRefinement(previous_factor * refinement.factor))

    def build_output_header(self, hdu_index: int) -> "fits.Header":
        """Return the header of one HDU, for new values on the grid of the stack."""
        header = self.hdus[hdu_index].header.copy()
        for card in header.cards:
            # Reading the value of a nonstandard card raises an error until it is repaired.
            card.verify("silentfix+ignore")
        for keyword in _STALE_KEYWORDS:
            header.remove(keyword, ignore_missing=True)
        return header if self.refinement is None else refine_header(header, self.hdus, self.refinement)


def _require_complete(hdus: "fits.HDUList") -> None:
    """Raise a `ValueError` if the file ends inside an HDU. Astropy only warns, and omits that HDU."""
    from astropy.io import fits

    location = hdus[-1].fileinfo()
    file = location["file"]
    with warnings.catch_warnings():
        # Astropy warns of each seek past the end.
        warnings.simplefilter("ignore")
        # Some programs omit the padding after the last array, which loses nothing. The header is read again because
        # astropy replaces that of a compressed image.
        file.seek(location["hdrLoc"])
        file.seek(location["datLoc"] + fits.Header.fromfile(file).data_size - 1)
        if not file.read(1):
            raise ValueError(f"the file is truncated inside the data of HDU {len(hdus) - 1}: copy it again.")
        file.seek(location["datLoc"] + location["datSpan"])
        remainder = file.read(len(_EXTENSION_SIGNATURE))
    if remainder and _EXTENSION_SIGNATURE.startswith(remainder):
        raise ValueError(f"the file is truncated or corrupt inside the header of HDU {len(hdus)}: copy it again.")
    extension_count = hdus[0].header.get("NEXTEND")
    # A file from which extensions were removed on purpose often keeps its NEXTEND, so this is not an error.
    if isinstance(extension_count, int) and extension_count >= len(hdus):
        message = f"NEXTEND is {extension_count}, but the file has {len(hdus) - 1} extensions: it may be truncated."
        warnings.warn(message, stacklevel=1)


def _open_array(hdu: "fits.ImageHDU") -> Stack:
    """Return the pages of `hdu`, as astropy scales them."""
    return Stack.from_array(hdu.section, "Q" * (len(hdu.shape) - 2) + "YX")


def _open_image(hdu: "fits.ImageHDU") -> Stack:
    """Return the pages of `hdu`, with NaN where an integer image has the value BLANK."""
    stack = _open_array(hdu)
    header = hdu.header
    if not isinstance(header.get("BLANK"), int) or header["BITPIX"] < 0:
        return stack
    bit_depth = header["BITPIX"]
    offset = header.get("BZERO", 0)
    dtype_name = _INTEGER_DTYPES.get((bit_depth, offset)) if header.get("BSCALE", 1) == 1 else None
    nodata = header["BLANK"] + offset

    def read_page(page_index: int) -> Page:
        # Astropy has already converted the values to floating point, and BLANK to NaN.
        page = stack.read_page(page_index)
        if dtype_name is None:
            return page.mark_nodata(math.nan)
        return replace(page.mark_nodata(nodata), dtype=np.dtype(dtype_name))

    return replace(stack, read_page=read_page)


def _attach_roles(stack: Stack, header: _FitsHeader, hdus: "fits.HDUList") -> Stack:
    """Add the first uncertainty and the first mask that have the shape of the image, or of one of its pages."""
    image_shape = hdus[header.hdu_index].shape

    def read_plane(hdu_index: int, page_index: int) -> NDArray[Any]:
        pages = _open_array(hdus[hdu_index])
        return pages.read_page(page_index % len(pages)).pixels

    def read_sigma(hdu_index: int, page_index: int) -> NDArray[Any]:
        return convert_to_sigma(read_plane(hdu_index, page_index), header.companions[hdu_index])

    def read_bad_pixels(hdu_index: int, page_index: int) -> NDArray[np.bool_]:
        return find_flagged_pixels(read_plane(hdu_index, page_index), hdus[hdu_index].header, hdus[0].header)

    for hdu_index, role in header.companions.items():
        if hdus[hdu_index].shape not in (image_shape, image_shape[-2:]):
            continue
        if role in UNCERTAINTY_POWERS and stack.read_sigma is None:
            stack = replace(stack, read_sigma=functools.partial(read_sigma, hdu_index))
        elif role is Role.MASK and stack.read_bad_pixels is None:
            stack = replace(stack, read_bad_pixels=functools.partial(read_bad_pixels, hdu_index))
    return stack


def _has_flux_per_pixel(hdus: "fits.HDUList", hdu_index: int) -> bool:
    """Return whether the unit of an image, which it may inherit from the primary header, is a flux per pixel."""
    return is_flux_per_pixel(str(hdus[hdu_index].header.get("BUNIT", hdus[0].header.get("BUNIT", ""))))


@contextmanager
def open_fits_stacks(path: Path) -> Iterator[list[Stack]]:
    """Yield a stack for each image of `path`, with the uncertainty and the bad pixels that other HDUs give.

    Raises:
        ValueError: The file is truncated, or has no image HDU.
    """
    from astropy.io import fits

    # Without `decompress_in_memory`, each backward seek in a gzip file decompresses it from the start.
    # The output copies from `unread_hdus`, because astropy 8.0 corrupts a compressed HDU whose section was read.
    with (
        fits.open(path, memmap=False, lazy_load_hdus=False, decompress_in_memory=True) as hdus,
        fits.open(path, memmap=False) as unread_hdus,
    ):
        _require_complete(hdus)
        roles = assign_roles(hdus)
        companions: dict[int, dict[int, Role]] = {index: {} for index, role in roles.items() if role is Role.IMAGE}
        if not companions:
            raise ValueError("the file contains no image HDU.")
        for hdu_index, role in roles.items():
            if role is not Role.IMAGE and (image_index := find_described_image(hdus, roles, hdu_index)) is not None:
                companions[image_index][hdu_index] = role
        stacks = []
        for hdu_index, image_companions in companions.items():
            header = _FitsHeader(hdus=unread_hdus, hdu_index=hdu_index, companions=image_companions)
            stack = replace(_open_image(hdus[hdu_index]), header=header, is_flux=_has_flux_per_pixel(hdus, hdu_index))
            stack = replace(stack, mosaic=read_fits_pattern(hdus[hdu_index].header, hdus[hdu_index].shape[-2]))
            stacks.append(_attach_roles(stack, header, hdus))
        yield stacks


def require_fits_headers(stacks: Sequence[Stack]) -> None:
    """Raise a `ValueError` if a FITS header of `stacks` cannot describe the grid of its stack."""
    for stack in stacks:
        if isinstance(stack.header, _FitsHeader):
            for hdu_index in (stack.header.hdu_index, *stack.header.companions, *_list_empty_hdus(stack.header.hdus)):
                stack.header.build_output_header(hdu_index)


def _build_hdu(hdu_index: int, values: NDArray[Any] | None, header: "fits.Header") -> "fits.ImageHDU":
    """Return an uncompressed HDU of the class that its position requires."""
    from astropy.io import fits

    return fits.PrimaryHDU(values, header) if hdu_index == 0 else fits.ImageHDU(values, header)


def _build_image_hdu(hdu_index: int, stack: Stack, header: "fits.Header") -> "fits.ImageHDU":
    """Return the HDU of a restored image. Undefined pixels are BLANK in an integer type, and otherwise NaN."""
    first_page = stack.read_page(0)
    nodata = first_page.stored_nodata
    is_integer = first_page.storage_dtype.kind in "iu"
    planes = [(page if is_integer else page.clear_nodata()).to_stored() for page in stack]
    values = replace(stack, storage_axes=None).assemble_array(planes)
    if first_page.pixels.ndim == 3:
        # A demosaiced image is a cube of three color planes.
        values = np.moveaxis(values, -1, -3)
        for keyword in FITS_MOSAIC_KEYWORDS:
            header.remove(keyword, ignore_missing=True)
    elif stack.mosaic is not None:
        header.setdefault("BAYERPAT", stack.mosaic)
    hdu = _build_hdu(hdu_index, values, header)
    if is_integer and nodata is not None:
        hdu.header["BLANK"] = int(nodata) - int(hdu.header.get("BZERO", 0))
    return hdu


def _refine_companions(header: _FitsHeader, is_flux: bool) -> Iterator[tuple[int, "fits.ImageHDU"]]:
    """Yield the index and the replacement of each companion, with each of its pixels repeated on the finer grid."""
    refinement = header.refinement
    if refinement is None:
        return
    for hdu_index, role in header.companions.items():
        hdu = header.hdus[hdu_index]
        output_header = header.build_output_header(hdu_index)
        values = hdu.data.repeat(refinement.factor, axis=-2).repeat(refinement.factor, axis=-1)
        power = UNCERTAINTY_POWERS.get(role, 0)
        # JWST stores the components of the variance under names such as VAR_POISSON.
        if hdu.name.startswith("VAR_"):
            power = UNCERTAINTY_POWERS[Role.VARIANCE]
        if is_flux and power:
            values = values * np.float32(refinement.map_quantity(1, -2 * power))
        yield hdu_index, _build_hdu(hdu_index, values, output_header)


def _list_empty_hdus(hdus: "fits.HDUList") -> list[int]:
    """Return the indices of the HDUs without an array, which may describe a constant array or an inherited WCS."""
    return [hdu_index for hdu_index, hdu in enumerate(hdus) if hdu.is_image and not hdu.shape]


def _compress_tiles(hdus: "fits.HDUList") -> "fits.HDUList":
    """Return `hdus` with each image compressed losslessly. A primary image becomes the first extension."""
    from astropy.io import fits

    compressed = [fits.PrimaryHDU()] if hdus[0].shape else []
    for hdu in hdus:
        if hdu.is_image and hdu.shape and not isinstance(hdu, fits.CompImageHDU):
            compressed.append(fits.CompImageHDU(hdu.data, hdu.header, compression_type="GZIP_2", quantize_level=0))
        else:
            compressed.append(hdu)
    return fits.HDUList(compressed)


def encode_fits(stacks: Sequence[Stack], *, compress_tiles: bool) -> memoryview:
    """Encode `stacks` as a FITS file. Stacks that were read from FITS replace their HDUs, and the others are copied."""
    from astropy.io import fits

    first_header = stacks[0].header
    hdus = [None] * len(stacks)
    if isinstance(first_header, _FitsHeader):
        hdus = list(first_header.hdus)
        if first_header.refinement is not None:
            for hdu_index in _list_empty_hdus(first_header.hdus):
                hdus[hdu_index] = _build_hdu(hdu_index, None, first_header.build_output_header(hdu_index))
    for stack_index, stack in enumerate(stacks):
        header = stack.header
        if isinstance(header, _FitsHeader):
            output_header = header.build_output_header(header.hdu_index)
            hdus[header.hdu_index] = _build_image_hdu(header.hdu_index, stack, output_header)
            for hdu_index, hdu in _refine_companions(header, stack.is_flux):
                hdus[hdu_index] = hdu
        else:
            hdus[stack_index] = _build_image_hdu(stack_index, stack, fits.Header())
    buffer = io.BytesIO()
    output = _compress_tiles(fits.HDUList(hdus)) if compress_tiles else fits.HDUList(hdus)
    output.writeto(buffer, output_verify="silentfix+ignore")
    return buffer.getbuffer()
