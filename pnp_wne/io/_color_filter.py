"""The pattern of a color filter array (CFA) in TIFF tags and FITS headers, in the notation of `build_color_filter`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from ..operators import is_color_filter_pattern
from ._page import Page, PageMetadata

FITS_MOSAIC_KEYWORDS = ("BAYERPAT", "COLORTYP", "XBAYROFF", "YBAYROFF", "BAYOFFX", "BAYOFFY")

_CFA_SIZE_TAG = 33421
_CFA_PATTERN_TAG = 33422
_DNG_ACTIVE_AREA_TAG = 50829
# The colors that the values of the pattern tag stand for.
_TIFF_COLORS = "RGBCMYW"


def _to_grid(pattern: str) -> NDArray[np.str_]:
    """Return the letters of `pattern` as a square."""
    return np.array(list(pattern)).reshape(-1, math.isqrt(len(pattern)))


def _to_pattern(grid: NDArray[np.str_]) -> str | None:
    """Return the letters of a square, or None unless they are a valid pattern."""
    pattern = "".join(grid.flat)
    return pattern if is_color_filter_pattern(pattern) else None


def orient_pattern(pattern: str, shape: tuple[int, ...], orientation: int) -> str | None:
    """Return the pattern of an image of `shape`, (H, W), after an EXIF `orientation` is applied to it."""
    grid = _to_grid(pattern)
    period = len(grid)
    # A small image with the same remainders has the same pattern in each corner.
    image = np.tile(grid, (2, 2))[: period + shape[0] % period, : period + shape[1] % period]
    oriented = Page.from_stored(image, has_alpha=False, orientation=orientation, metadata=PageMetadata())
    return _to_pattern(oriented.pixels[:period, :period])


def read_tiff_pattern(tiff_page: tifffile.TiffPage) -> str | None:
    """Return the pattern of a TIFF or DNG page in display orientation, or None unless it has a square one in RGB."""
    tags = tiff_page.tags
    codes = list(tags.valueof(_CFA_PATTERN_TAG, ()))
    period = math.isqrt(len(codes))
    if tiff_page.samplesperpixel != 1 or tuple(tags.valueof(_CFA_SIZE_TAG, (2, 2))) != (period, period):
        return None
    pattern = "".join(_TIFF_COLORS[min(code, len(_TIFF_COLORS) - 1)] for code in codes)
    if not is_color_filter_pattern(pattern):
        return None
    # The pattern of a DNG starts at the top left corner of its active area.
    origin = tags.valueof(_DNG_ACTIVE_AREA_TAG, (0, 0))[:2]
    pattern = "".join(np.roll(_to_grid(pattern), origin, (0, 1)).flat)
    return orient_pattern(pattern, tiff_page.shape, tags.valueof("Orientation", 1))


def build_pattern_tags(pattern: str) -> list[tuple[int, str, int, object, bool]]:
    """Return the tags that declare `pattern`, in the form of tifffile's `extratags`."""
    period = math.isqrt(len(pattern))
    codes = bytes(map(_TIFF_COLORS.index, pattern))
    return [(_CFA_SIZE_TAG, "H", 2, (period, period), False), (_CFA_PATTERN_TAG, "B", len(codes), codes, False)]


def read_fits_pattern(header: Mapping[str, Any], height: int) -> str | None:
    """Return the pattern of the stored rows of a FITS image with `height` rows, or None if it declares none.

    `BAYERPAT` and its offsets describe the image from its top row. That is the first stored row, as capture programs
    write it, unless `ROWORDER` is "BOTTOM-UP".
    """
    names = (str(header.get(keyword, "")).strip().upper() for keyword in ("BAYERPAT", "COLORTYP"))
    pattern = next(filter(is_color_filter_pattern, names), None)
    if pattern is None:
        return None
    offsets = [header.get(f"{axis}BAYROFF", header.get(f"BAYOFF{axis}", 0)) for axis in "YX"]
    grid = np.roll(_to_grid(pattern), [-int(float(offset or 0)) for offset in offsets], (0, 1))
    if str(header.get("ROWORDER", "")).strip().upper() == "BOTTOM-UP":
        grid = grid[(height - 1 - np.arange(len(grid))) % len(grid)]
    return _to_pattern(grid)
