"""Read masks, blur kernels and noise maps, in the forms in which image editors and microscopes save them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._bart import is_bart, read_bart_pattern
from ._errors import wrap_decoding_errors
from ._image_reader import open_stacks
from ._page import Page
from ._stack import Stack
from ._suffixes import JPEG_SUFFIXES, TEXT_SUFFIXES
from ._text import read_text_matrix

# The amplitude of JPEG ringing next to a painted stroke, as a fraction of the mask's range.
_JPEG_RINGING_TOLERANCE = 0.15


class Kernel(NamedTuple):
    """The blur kernels in a file.

    Attributes:
        values: One kernel for each channel, shape (C, H, W) or (C, Z, H, W), not normalized.
        spacing: Their voxel size in micrometers, if the file specifies it.
    """

    values: NDArray[Any]
    spacing: tuple[float, ...] | None


def _restore_nodata(page: Page) -> Page:
    """Make a declared marker of 0 for undefined pixels a value again, because GIS programs write masks that way."""
    if page.metadata.nodata != 0:
        return page
    return replace(page, pixels=np.nan_to_num(page.pixels, posinf=np.inf, neginf=-np.inf))


def _open_stacks_or_text(path: Path, dataset: str | None) -> AbstractContextManager[list[Stack]]:
    """Open an image file, or a matrix in a text file."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return open_stacks(path, dataset)
    with wrap_decoding_errors(path):
        return nullcontext([Stack.from_array(read_text_matrix(path), "YX")])


def _read_single_stack(path: Path, dataset: str | None = None) -> tuple[Stack, list[Page]]:
    """Return the only stack in a file and all its pages, which must be finite."""
    with _open_stacks_or_text(path, dataset) as stacks:
        if len(stacks) > 1:
            raise ValueError(f"{path} contains {len(stacks)} images of different sizes; expected one.")
        pages = [_restore_nodata(page) for page in stacks[0]]
    if not all(np.isfinite(page.pixels).all() for page in pages):
        raise ValueError(f"{path} contains NaN or infinite values: replace them.")
    return stacks[0], pages


def _convert_alpha_to_mask(pixels: NDArray[Any], alpha: NDArray[Any], path: Path, invert: bool) -> NDArray[np.bool_]:
    """Interpret strokes of one color on a transparent layer as missing pixels, or with `invert` as observed ones."""
    is_opaque: NDArray[np.bool_] = alpha == alpha.max()
    has_several_colors = np.ptp(pixels[is_opaque], axis=0).any()
    # A mostly opaque layer could equally be an image in which the missing pixels were erased.
    if has_several_colors or (not invert and (alpha > 0).mean() > 0.5):
        raise ValueError(f"The transparency in {path} is ambiguous: flatten it to black strokes on white.")
    return is_opaque if invert else np.asarray(alpha == 0)


def _convert_intensity_to_mask(pixels: NDArray[Any], path: Path, invert: bool) -> NDArray[np.bool_]:
    """Mark the pixels of an (H, W, C) image whose channels are all at the maximum, or with `invert` the minimum."""
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    if minimum == maximum:
        return np.full(pixels.shape[:2], (minimum != 0) != invert)
    tolerance = _JPEG_RINGING_TOLERANCE * (maximum - minimum) if path.suffix.lower() in JPEG_SUFFIXES else 0
    is_observed = pixels <= minimum + tolerance if invert else pixels >= maximum - tolerance
    return np.asarray(is_observed.all(2))


def read_mask(path: Path, invert: bool = False) -> NDArray[np.bool_]:
    """Read a mask of observed pixels. The intermediate values of an antialiased edge count as missing.

    Args:
        path: An image or array that is brightest where pixels are observed, or a transparent layer with strokes of one
            color where they are missing, or a BART sampling pattern.
        invert: Whether the file marks the opposite.

    Returns:
        True where pixels are observed, shape (H, W) or (pages, H, W).

    Raises:
        ValueError: The file cannot be read, is not finite, or has ambiguous transparency.
    """
    if is_bart(path):
        with wrap_decoding_errors(path):
            return np.asarray(read_bart_pattern(path) != invert)
    _, pages = _read_single_stack(path)
    # All pages are thresholded together, because a single page may be entirely observed or entirely missing.
    pixels = np.atleast_3d(np.concatenate([page.pixels for page in pages]))
    if pages[0].metadata.is_inverted and pixels.dtype.kind == "u":
        # A mask is read as it is displayed.
        pixels = ~pixels
    alpha_planes = [page.alpha for page in pages if page.alpha is not None]
    alpha = np.concatenate(alpha_planes) if alpha_planes else None
    if alpha is not None and alpha.min() < alpha.max():
        mask = _convert_alpha_to_mask(pixels, alpha, path, invert)
    else:
        mask = _convert_intensity_to_mask(pixels, path, invert)
    return mask if len(pages) == 1 else mask.reshape(len(pages), -1, mask.shape[1])


def read_noise_map(path: Path) -> NDArray[Any]:
    """Read the noise standard deviation of each pixel.

    Args:
        path: An image or array of one page.

    Returns:
        The values, shape (H, W) or (H, W, C).

    Raises:
        ValueError: The file cannot be read, is not finite, or has several pages.
    """
    _, pages = _read_single_stack(path)
    if len(pages) > 1:
        raise ValueError(f"The noise map {path} has {len(pages)} pages; expected one, which applies to every page.")
    return pages[0].pixels


def _convert_to_kernel_plane(page: Page) -> NDArray[Any]:
    """Average the channels of `page`, and weight them by its alpha."""
    plane: NDArray[Any] = np.atleast_3d(page.pixels).mean(2, dtype=np.float64)
    return plane if page.alpha is None else plane * page.alpha


def read_kernel(path: Path, dataset: str | None = None) -> Kernel:
    """Read a blur kernel that is bright on a dark background.

    Args:
        path: An image, array or stack. Its pages are depths, except along an axis named C.
        dataset: The name of the array in an HDF5 or MATLAB file.

    Returns:
        One kernel for each channel.

    Raises:
        ValueError: The file cannot be read, is not finite, has a bright background, or has other axes than CZYX.
    """
    stack, pages = _read_single_stack(path, dataset)
    planes = np.array([_convert_to_kernel_plane(page) for page in pages])
    corners = planes[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    if planes.min() < planes.max() and (corners == planes.max()).all():
        raise ValueError(f"The kernel in {path} is dark on a bright background: invert it, so that the corners are 0.")
    if len(stack.axes.replace("C", "")) > 1:
        raise ValueError(f"The kernel in {path} has the axes {stack.axes}YX; expected ZYX, or CZYX for each channel.")
    values = planes[stack.group_pages_along("C").T]
    return Kernel(values=values if values.shape[1] > 1 else values[:, 0], spacing=stack.spacing)
