"""The units of length and time in microscopy files."""

from collections.abc import Mapping, Sequence

import numpy as np

# The exponent of each SI prefix. The case matters: Mm is a megameter.
_SI_EXPONENTS = {
    **{"Y": 24, "Z": 21, "E": 18, "P": 15, "T": 12, "G": 9, "M": 6, "k": 3, "h": 2, "da": 1, "": 0, "d": -1, "c": -2},
    **{"m": -3, "u": -6, "µ": -6, "μ": -6, "n": -9, "p": -12, "f": -15, "a": -18, "z": -21, "y": -24},
}
# The units of length of OME and OME-Zarr, and those that ImageJ users type. ImageJ escapes characters outside ASCII.
_MICROMETERS_PER_UNIT = {
    **{f"{prefix}m": 10.0 ** (exponent + 6) for prefix, exponent in _SI_EXPONENTS.items()},
    **dict.fromkeys(("\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("\u00c5", "\u212b", "\\u00c5", "\\u212b", "angstrom"), 1e-4),
    **dict.fromkeys(("picometer", "picometre"), 1e-6),
    **dict.fromkeys(("nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("meter", "metre"), 1e6),
    **dict.fromkeys(("in", "inch", "inches"), 25400.0),
    "thou": 25.4,
    "li": 25400 / 12,
    "pt": 25400 / 72,
    "ft": 304800.0,
    "yd": 914400.0,
    "mi": 1609344e3,
}
_SECONDS_PER_UNIT = {
    **{f"{prefix}s": 10.0**exponent for prefix, exponent in _SI_EXPONENTS.items()},
    **dict.fromkeys(("sec", "second"), 1.0),
    **dict.fromkeys(("msec", "millisecond"), 1e-3),
    "microsecond": 1e-6,
    "nanosecond": 1e-9,
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}


def _look_up_unit(scales: Mapping[str, float], unit: object) -> float:
    """Return the scale of `unit`, which may be capitalized or plural, or NaN if it is unknown."""
    name = str(unit).strip()
    spellings = (name, name.lower(), name.lower().removesuffix("s"))
    return next((scales[spelling] for spelling in spellings if spelling in scales), np.nan)


def to_micrometers(length: float, unit: object) -> float:
    """Convert a length in `unit`. The result is NaN if the unit is unknown."""
    return length * _look_up_unit(_MICROMETERS_PER_UNIT, unit)


def to_seconds(duration: float, unit: object) -> float:
    """Convert a duration in `unit`. The result is NaN if the unit is unknown."""
    return duration * _look_up_unit(_SECONDS_PER_UNIT, unit)


def to_positive_tuple(values: Sequence[float]) -> tuple[float, ...] | None:
    """Return `values` as a tuple, or None if there are none or any is NaN or not positive."""
    return tuple(map(float, values)) if len(values) and all(value > 0 for value in values) else None


def to_spacing(lengths: Sequence[float]) -> tuple[float, ...] | None:
    """Return the voxel size (Z, Y, X), or else (Y, X), or else None, as far as `lengths` are positive numbers."""
    return to_positive_tuple(lengths) or to_positive_tuple(lengths[-2:])
