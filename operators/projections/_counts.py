"""The conversion of raw detector counts to line integrals."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import divide_or_zero
from ..noise import PoissonGaussian
from ._filters import apply_mean_filter, apply_median_filter, compute_unit_differences, estimate_robust_sigma
from ._physics import Projection, require_sinogram_shape

# A column whose open-beam signal is below this fraction of the median is dead, or outside the beam.
_MIN_RELATIVE_OPEN_BEAM = 0.01
# Bounds the line integrals of noiseless data.
_MIN_TRANSMISSION = 1e-7
# A count of zero has a probability of 2e-9 at this mean, so it is a dropout of the detector.
_MIN_PHOTONS_FOR_DROPOUT = 20
# The brightest part of a scan is within these multiples of the flat field.
_PEAK_TRANSMISSION_RANGE = (0.001, 3.0)
# Line integrals are smaller than this, and a flat field in counts is larger.
_MAX_LINE_INTEGRAL = 16
# The ends of the detector exceed its middle by this factor only in intensities. Line integrals would need a hollow
# object whose wall lies at both ends.
_MIN_INTENSITY_CONTRAST = 1.02
# Dark subtraction makes a few intensities negative, but noise makes far more of the line integrals through air.
_MAX_NEGATIVE_FRACTION = 0.02
_MAX_CHECKED_ROW_COUNT = 8


class LineIntegrals(NamedTuple):
    """The result of `convert_counts`. Each field has the shape of the counts.

    Attributes:
        values: `-log(transmission)`, with NaN at dead columns and dropouts.
        signal: The locally averaged counts above the dark level. The variance of `values` is proportional to its
            reciprocal.
    """

    values: Tensor
    signal: Tensor


def _compare_ends_with_middle(values: Tensor) -> tuple[float, float]:
    """Average sinograms (..., detector) at the two ends of the detector, and over its middle half."""
    profile = apply_median_filter(values.flatten(0, -2).nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(0), 2)
    return float(profile[[0, -1]].nanmean()), float(profile[len(profile) // 4 : -(len(profile) // 4)].nanmean())


def are_intensities(y: Tensor) -> bool:
    """Test whether sinograms `y`, shape (..., detector), are positive and darkened by the object, not increased."""
    ends, middle = _compare_ends_with_middle(y)
    return ends > _MIN_INTENSITY_CONTRAST * middle > 0 and bool((y < 0).float().mean() < _MAX_NEGATIVE_FRACTION)


def _require_counts(counts: Tensor, flat: Tensor, dark: Tensor) -> None:
    """Raise a `ValueError` unless the sinograms `counts` and their flat field are intensities in one unit."""
    open_beam = float((flat - dark).nanmedian())
    if not open_beam > 0:
        raise ValueError(
            f"flat is not above dark: the median of flat - dark is {open_beam:g}. Check that they are not exchanged, "
            "and that flat was recorded with the beam on."
        )
    counts = counts.nan_to_num(torch.nan, torch.nan, torch.nan)
    remedy = "If they are already logarithms (line integrals), omit flat and dark, or give --line-integrals."
    if counts.nan_to_num().max() < _MAX_LINE_INTEGRAL and counts.frac().nan_to_num().any():
        ends, middle = _compare_ends_with_middle((counts - dark) / (flat - dark))
        if open_beam > _MAX_LINE_INTEGRAL**2 or ends < middle / 2:
            raise ValueError(f"The projections are small fractions that do not match the flat field. {remedy}")
    signal = apply_median_filter((counts.nanmean(-2, keepdim=True) - dark).nan_to_num(), 2)
    peak_transmission = max(0, float(signal.max() / apply_median_filter((flat - dark).nan_to_num(), 2).max()))
    if not _PEAK_TRANSMISSION_RANGE[0] < peak_transmission < _PEAK_TRANSMISSION_RANGE[1]:
        raise ValueError(
            f"The projections reach {peak_transmission:.3g} times the flat field, which must have their exposure and "
            f"units. {remedy}"
        )


def _require_line_integrals(y: Tensor) -> None:
    """Raise a `ValueError` if the sinograms `y` are intensities."""
    if are_intensities(y):
        raise ValueError(
            "y is larger at the ends of the detector than in its middle, so it holds intensities, but flat is missing. "
            "Pass flat and dark to operators.tomography (flat=1 for transmissions), or pass the line integrals, "
            "-log(transmission). If these are line integrals, pass nonnegative=False."
        )


def require_scan(physics: Projection, y: Tensor) -> None:
    """Check that a measurement has the shape of a scan, and holds counts if and only if the scan has a flat field.

    Args:
        physics: The scan.
        y: The measurement, shape (B, C, views, detector).

    Raises:
        ValueError: It does not.
    """
    if y.ndim != 4 or y.is_complex():
        raise ValueError(f"y is {y.dtype} of shape {tuple(y.shape)}; expected real sinograms (B, C, angles, detector).")
    require_sinogram_shape(physics.geometry, tuple(y.shape[2:]))
    if physics.flat is not None and len(physics.flat) not in (1, len(y)):
        raise ValueError(
            f"flat has {len(physics.flat)} rows, but y has {len(y)}. Give several frames of one row with the shape "
            "(frames, 1, detector)."
        )
    if physics.is_validated:
        return
    rows = slice(None, None, 1 + len(y) // _MAX_CHECKED_ROW_COUNT)
    sample = y.detach()[rows].cpu().double()
    physics = physics.select_rows(rows)
    if physics.flat is not None and physics.dark is not None:
        _require_counts(sample, physics.flat, physics.dark)
    elif physics.nonnegative is not False:
        _require_line_integrals(sample)


def compute_count_sigma(physics: Projection, counts: Tensor, noise: PoissonGaussian) -> Tensor:
    """Propagate the `noise` of `counts`, shape (B, C, views, detector), to their line integrals."""
    assert physics.dark is not None
    noise = noise.map_parameters(lambda values: values.to(counts))
    signal = apply_mean_filter(
        apply_median_filter((counts.detach() - physics.dark.to(counts)).nan_to_num().relu(), 2), 1
    )
    signal = signal + noise.gain / 2
    return divide_or_zero((noise.gain * signal + noise.read**2).sqrt(), signal)


def convert_counts(counts: Tensor, flat: Tensor, dark: Tensor) -> LineIntegrals:
    """Apply the Beer-Lambert law, `-log((counts - dark + gain / 2) / (flat - dark + gain / 2))`.

    `gain` is the increase of the counts per photon, estimated from their variance. Half a photon removes the leading
    bias of the logarithm of a Poisson variable, and keeps it finite at zero counts.

    Args:
        counts: Floating-point sinograms (..., views, detector).
        flat: The open-beam counts, which broadcast against them.
        dark: The counts without a beam, likewise.

    Returns:
        The line integrals and their signal level.
    """
    open_beam = flat - dark
    typical_open_beam = open_beam.nanmedian(-1, keepdim=True).values
    is_dead = ~(open_beam > _MIN_RELATIVE_OPEN_BEAM * typical_open_beam)
    is_missing = is_dead | ~counts.isfinite()
    signal = (counts - dark).masked_fill(is_missing, 0).relu()

    # The variance of 2 sqrt(signal) is the gain. Differences between views cancel the fixed pattern of the columns.
    roots = (2 * signal.detach().sqrt()).masked_fill(is_missing, torch.nan)
    differences = compute_unit_differences(compute_unit_differences(roots, 3, -1), 2, -2)
    gain = estimate_robust_sigma(differences, -2).square().unsqueeze(-1)
    half_photon = (gain / 2).maximum(_MIN_TRANSMISSION * typical_open_beam.nan_to_num())

    transmission = divide_or_zero(signal + half_photon, open_beam.masked_fill(is_dead, 0) + half_photon)
    median_signal = apply_median_filter(signal.detach(), 2)
    is_dropout = (signal == 0) & (median_signal > 2 * _MIN_PHOTONS_FOR_DROPOUT * half_photon)
    values = -transmission.masked_fill(is_dead, 1).log().masked_fill(is_missing | is_dropout, torch.nan)
    return LineIntegrals(values=values, signal=apply_mean_filter(median_signal, 1) + half_photon)
