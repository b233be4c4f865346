"""Adapt a FITS header to a finer pixel grid, and verify its world coordinate systems (WCS) with `astropy.wcs`.

The keywords are edited in place, because `WCS.to_header` changes units and drops plate solutions and comments.
"""

import itertools
import re
import warnings
from typing import TYPE_CHECKING

import numpy as np

from ._grid import ONE_BASED_EDGE, GridRefinement

if TYPE_CHECKING:
    from astropy.io import fits

# The power of the pixel's side length in the unit of the keywords that match each pattern.
_PIXEL_POWERS = {
    r"CDELT[12][A-Z]?|CD\d+_[12][A-Z]?|CD\d{3}00[12]": -1,
    # CDELT1 and CDELT2 scale whole rows of the PC matrix, which is compensated where it couples other axes.
    r"PC[3-9]_[12][A-Z]?": -1,
    r"PC[12]_[3-9][A-Z]?": 1,
    # The plate solution of the Digitized Sky Survey.
    r"[XY]PIXELSZ": -1,
    r"CNPIX[12]": 1,
    # IRAF's transform from detector pixels, the bounds of a SIP distortion, and the size of a constant array.
    r"LTM[12]_[12]|[AB]_DMAX|NPIX[12]": 1,
    # Pixel sizes and areas that observatories and capture programs record.
    r"PIXSCAL[E12]?|SECPIX[12]?|[XY]PIXSZ|PIXSIZE[12]": -1,
    r"PIXAR_SR|PIXAR_A2": -2,
}
_COORDINATE_PATTERN = r"CRPIX[12][A-Z]?|LTV[12]"
_SIP_COEFFICIENT_PATTERN = r"[AB]P?_(\d+)_(\d+)"
_SECTION_KEYWORDS = ("DATASEC", "TRIMSEC", "BIASSEC")
_LOOKUP_TABLE_PATTERN = r"(?:C[PQ]DIS|D2IMDIS)\d[A-Z]?|AXISCORR"
# The last group is the letter of an alternate WCS.
_WCS_KEYWORD_PATTERN = r"(?:(?:CTYPE|CRPIX|CRVAL|CDELT)[12]|(?:CD|PC)[12]_[12])([A-Z]?)"
# The rounding of header values causes errors below a thousandth of this.
_WCS_TOLERANCE_PIXELS = 1e-3
_REMEDY = "remove it from the file, or write a .tif, which has no WCS"

_PER_PIXEL_PATTERN = r"/[\s(]*(?:\w+[\s.*]+)*pix(?:els?)?\b|\bpix(?:els?)?\s*(?:\^|\*\*)?\(?-1|\bper pix"
_PER_SOLID_ANGLE_PATTERN = r"\b(?:sr|ster\w*|beam|arcsec|arcmin|deg)(?![a-z])|mag\b"
_FLUX_PATTERN = (
    r"\b(?:adus?|dn|counts?|cts?|cps|electrons?|e|photons?|ph|[mun]?jy|nmgy|nanomagg(?:y|ies)|erg)(?![a-z\d]|-\d)"
)


def is_flux_per_pixel(unit: str) -> bool:
    """Return whether a BUNIT is integrated over the pixel, like Jy/pixel or electrons/s, and unlike MJy/sr."""
    unit = unit.lower()
    if re.search(_PER_SOLID_ANGLE_PATTERN, unit):
        return False
    return bool(re.search(_PER_PIXEL_PATTERN, unit) or re.search(_FLUX_PATTERN, unit))


def _list_wcs_keys(header: "fits.Header") -> set[str]:
    """Return the letter of each WCS in `header`, with "" for the primary one."""
    keys = {match[1] for keyword in header if (match := re.fullmatch(_WCS_KEYWORD_PATTERN, keyword))}
    return keys | {""} if "PLTRAH" in header else keys


def _write_defaults(header: "fits.Header") -> None:
    """Add the omitted keywords whose default values hold only on the old grid."""
    for key, axis in itertools.product(_list_wcs_keys(header), (1, 2)):
        header.setdefault(f"CRPIX{axis}{key}", 0.0)
        has_cd_matrix = any(re.fullmatch(rf"CD(?:\d+_\d+|\d{{6}}){key}", keyword) for keyword in header)
        has_pc_matrix = any(re.fullmatch(rf"PC\d+_\d+{key}", keyword) for keyword in header)
        if has_pc_matrix or not has_cd_matrix:
            header.setdefault(f"CDELT{axis}{key}", 1.0)
    if any(re.fullmatch(r"LTV[12]|LTM[12]_[12]", keyword) for keyword in header):
        for axis in (1, 2):
            header.setdefault(f"LTV{axis}", 0.0)
            header.setdefault(f"LTM{axis}_{axis}", 1.0)


def _refine_number(keyword: str, value: float, refinement: GridRefinement) -> float:
    """Return the value of a numeric keyword on the new grid."""
    if re.fullmatch(_COORDINATE_PATTERN, keyword):
        return refinement.map_coordinate(value, ONE_BASED_EDGE)
    if match := re.fullmatch(_SIP_COEFFICIENT_PATTERN, keyword):
        # The term A_p_q u^p v^q is an offset in pixels, as u and v are.
        return refinement.map_quantity(value, 1 - int(match[1]) - int(match[2]))
    for pattern, pixel_power in _PIXEL_POWERS.items():
        if re.fullmatch(pattern, keyword):
            return refinement.map_quantity(value, pixel_power)
    return value


def _refine_section(section: str, refinement: GridRefinement) -> str:
    """Convert a section such as "[1:100,5:80]", whose bounds are inclusive and may be in descending order."""

    def refine_range(match: re.Match[str]) -> str:
        first, last = sorted(map(int, match.groups()))
        bounds = [refinement.factor * (first - 1) + 1, refinement.factor * last]
        return ":".join(map(str, bounds if int(match[1]) == first else reversed(bounds)))

    return re.sub(r"(\d+):(\d+)", refine_range, section, count=2)


def _is_wcs_preserved(
    old_header: "fits.Header", new_header: "fits.Header", key: str, hdus: "fits.HDUList", refinement: GridRefinement
) -> bool:
    """Return whether both headers give the same world coordinates at the corners, edges and center of the image."""
    from astropy.wcs import WCS

    with warnings.catch_warnings():
        # Astropy reports each nonstandard keyword that it repairs.
        warnings.simplefilter("ignore")
        # Astropy evaluates a SIP distortion only for a WCS with two axes.
        axis_count = 2 if "A_ORDER" in old_header else None
        old_wcs = WCS(old_header, hdus, key=key or " ", naxis=axis_count)
        new_wcs = WCS(new_header, hdus, key=key or " ", naxis=axis_count)
    if old_wcs.naxis < 2:
        return True
    coordinates = [np.linspace(1, old_header.get(f"NAXIS{axis + 1}", 1), 3) for axis in range(old_wcs.naxis)]
    old_pixels = np.array(list(itertools.product(*coordinates)))
    new_pixels = old_pixels.copy()
    new_pixels[:, :2] = np.vectorize(refinement.map_coordinate)(old_pixels[:, :2], ONE_BASED_EDGE)
    expected = old_wcs.all_pix2world(old_pixels, 1)
    actual = new_wcs.all_pix2world(new_pixels, 1)
    # The change of each world coordinate over one pixel converts the tolerance to its unit.
    steps = [np.abs(old_wcs.all_pix2world(old_pixels + shift, 1) - expected) for shift in np.eye(old_wcs.naxis)[:2]]
    tolerance = _WCS_TOLERANCE_PIXELS * np.nan_to_num(np.fmax(*steps))
    return bool(np.isclose(actual, expected, rtol=1e-13, atol=tolerance, equal_nan=True).all())


def refine_header(header: "fits.Header", hdus: "fits.HDUList", refinement: GridRefinement) -> "fits.Header":
    """Return a copy of `header`, which belongs to one of `hdus`, for a finer grid.

    Raises:
        ValueError: A WCS cannot be transferred to that grid exactly.
    """
    if any(hdu.name == "ASDF" for hdu in hdus):
        raise ValueError(f"the WCS in the ASDF extension cannot be rescaled: {_REMEDY}.")
    for keyword, value in header.items():
        if re.fullmatch(_LOOKUP_TABLE_PATTERN, keyword):
            raise ValueError(f"the WCS distortion {keyword} = {value!r} cannot be rescaled: {_REMEDY}.")
    refined = header.copy()
    _write_defaults(refined)
    for card in refined.cards:
        if card.keyword in _SECTION_KEYWORDS and isinstance(card.value, str):
            card.value = _refine_section(card.value, refinement)
        elif type(card.value) in (int, float):
            refined_value = _refine_number(card.keyword, card.value, refinement)
            if refined_value != card.value:
                card.value = refined_value
    for key in sorted(_list_wcs_keys(header)):
        name = f"alternate WCS {key}" if key else "primary WCS"
        try:
            is_preserved = _is_wcs_preserved(header, refined, key, hdus, refinement)
        except (ValueError, KeyError, MemoryError) as error:
            # Astropy raises `MemoryError` for several invalid distortion keywords.
            raise ValueError(f"astropy cannot evaluate the {name} ({str(error).strip()}): {_REMEDY}.") from error
        if not is_preserved:
            raise ValueError(f"the {name} cannot be rescaled exactly: {_REMEDY}.")
    return refined
