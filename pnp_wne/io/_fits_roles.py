"""Find which header-data units (HDUs) of a FITS file are images, and which give their uncertainty and bad pixels."""

import re
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from astropy.io import fits


class Role(Enum):
    """What the array of an HDU means. Only an `IMAGE` is restored, and an `ANCILLARY` array is not used."""

    IMAGE = auto()
    SIGMA = auto()
    VARIANCE = auto()
    INVERSE_VARIANCE = auto()
    MASK = auto()
    ANCILLARY = auto()


UNCERTAINTY_POWERS = {Role.SIGMA: 1, Role.VARIANCE: 2, Role.INVERSE_VARIANCE: -2}
"""The power of the noise standard deviation that each kind of uncertainty stores."""

# Each pattern matches an EXTNAME, or its end after a prefix such as "CHIP1.".
_NAME_PATTERNS = {
    Role.SIGMA: r"ERR|ERRS|ERROR|SIGMA|UNC|UNCERT|UNCERTAINTY",
    Role.VARIANCE: r"VAR|VARIANCE|STAT",
    Role.INVERSE_VARIANCE: r"IVAR|INVVAR",
    Role.MASK: r"DQ|MASK|BPM|QUAL|QUALITY|FLAGS",
    Role.ANCILLARY: r"WHT|WEIGHTS?|CON|CTX|PSF|PSFIMAGE|WCSDVARR|D2IMARR",
}
# The values of UTYPE that astropy's `CCDData` writes.
_UNCERTAINTY_TYPES = {"VarianceUncertainty": Role.VARIANCE, "InverseVariance": Role.INVERSE_VARIANCE}
# The Rubin Observatory's pipeline names each bit in the header. Its other bits mark valid data, such as detections.
_DEFECT_BIT_KEYWORDS = ("MP_BAD", "MP_SAT", "MP_CR", "MP_NO_DATA")
# JWST's other bits are informational.
_JWST_DO_NOT_USE_BIT = 1


def _infer_role(hdu: "fits.ImageHDU", has_science_extension: bool) -> Role:
    """Return the role that the name of `hdu` implies."""
    name = hdu.name.upper()
    for role, pattern in _NAME_PATTERNS.items():
        if re.fullmatch(rf"(?:.*[._ -])?(?:{pattern})", name):
            return _UNCERTAINTY_TYPES.get(hdu.header.get("UTYPE"), role)
    return Role.ANCILLARY if has_science_extension and name not in ("SCI", "PRIMARY", "") else Role.IMAGE


def assign_roles(hdus: "fits.HDUList") -> dict[int, Role]:
    """Return the role of each HDU that has an array of at least two axes, by its index."""
    arrays = {index: hdu for index, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) >= 2}
    has_science_extension = any(hdu.name.upper() == "SCI" for hdu in arrays.values())
    roles = {index: _infer_role(hdu, has_science_extension) for index, hdu in arrays.items()}
    # A file that holds only a mask or a noise map is read for that array.
    return roles if Role.IMAGE in roles.values() else dict.fromkeys(roles, Role.IMAGE)


def find_described_image(hdus: "fits.HDUList", roles: dict[int, Role], hdu_index: int) -> int | None:
    """Return the index of the image that the HDU `hdu_index` describes, if one has the same height and width.

    An image with the same EXTVER is preferred, then one with the same prefix in its name, then the last preceding one.
    """
    hdu = hdus[hdu_index]
    prefix = re.sub(r"[^._ -]*$", "", hdu.name).rstrip("._ -")

    def rank_image(index: int) -> tuple[bool, bool, bool, int]:
        has_prefix = bool(prefix) and prefix in (hdus[index].name, re.sub(r"[._ -][^._ -]*$", "", hdus[index].name))
        return hdus[index].ver == hdu.ver, has_prefix, index < hdu_index, -abs(index - hdu_index)

    candidates = [
        index for index, role in roles.items() if role is Role.IMAGE and hdus[index].shape[-2:] == hdu.shape[-2:]
    ]
    return max(candidates, key=rank_image, default=None)


def convert_to_sigma(values: NDArray[Any], role: Role) -> NDArray[np.float64]:
    """Convert an uncertainty to a standard deviation, which is not finite where the uncertainty is invalid."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.where(values >= 0, values, np.nan).astype(float) ** (1 / UNCERTAINTY_POWERS[role]))


def find_flagged_pixels(flags: NDArray[Any], header: "fits.Header", primary_header: "fits.Header") -> NDArray[np.bool_]:
    """Return where the `flags` of a data quality HDU with `header` mark a pixel as unusable."""
    defect_bits = sum(1 << header[keyword] for keyword in _DEFECT_BIT_KEYWORDS if keyword in header)
    if primary_header.get("TELESCOP") == "JWST":
        defect_bits = _JWST_DO_NOT_USE_BIT
    if defect_bits and flags.dtype.kind in "iu":
        flags = flags.astype(np.int64) & defect_bits
    return np.asarray(flags != 0)
