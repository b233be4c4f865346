"""Interpret a stored CT scan and the options of the task "ct" as an operator."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import io, operators
from ..io import Frames, Scan
from ._file_output import format_count
from ._options import CtOptions
from ._results import FileWarning

# Angles without a unit are in degrees if they span more than this, one turn in radians.
_MAX_RADIAN_SPAN = 2 * math.pi * 1.02
# The last view closes a scan if it differs from the first by less than this multiple of the step between views.
_MAX_CLOSING_DIFFERENCE = 1.5
_MIN_VIEW_COUNT_FOR_CLOSURE = 16
# Transmissions through air are within these bounds.
_AIR_TRANSMISSION_RANGE = (0.7, 1.3)
# A beam is parallel if its divergence displaces no point by more than this many pixels.
_MAX_DIVERGENCE_ERROR = 0.5
# A full turn with the axis further than this fraction of the detector from its middle extends the field of view.
_MIN_HALF_ACQUISITION_OFFSET = 0.15


@dataclass(frozen=True, kw_only=True)
class ScanSetup:
    """Everything that the rows of a scan share.

    Attributes:
        scan: The frames, with the flats and darks that apply.
        rows: The detector rows to reconstruct.
        operator: The calibrated operator. Its flat and dark fields are those of the rows that calibrated it.
        spacing: The voxel size (Z, Y, X) in millimeters, if it is known.
        notes: Phrases for `FileResult.notes`.
    """

    scan: Scan
    rows: NDArray[np.intp]
    operator: operators.Projection
    spacing: tuple[float, ...] | None
    notes: list[str]


def read_reference(frames: Frames | None, rows: NDArray[np.intp]) -> NDArray[np.float64] | None:
    """Average the `rows` of flat or dark frames, shape (len(rows), detector)."""
    if frames is None:
        return None
    return operators.average_frames(torch.from_numpy(frames.read_rows(rows).astype(np.float64))).numpy()


def _build_constant_frames(value: float, projections: Frames) -> Frames:
    """Return one frame of the shape of `projections` that holds `value` everywhere."""
    return io.ArrayFrames(np.broadcast_to(value, (1, *projections.shape[1:])))


def _apply_options(scan: Scan, options: CtOptions) -> Scan:
    """Override the content of the file by the options, and check that all frames have one shape."""
    if options.angles is not None:
        scan = replace(scan, angles=io.read_angles(options.angles), angle_unit=None)
    if options.angle_range is not None:
        scan = replace(scan, angles=np.linspace(*options.angle_range, scan.projections.shape[0]), angle_unit="degrees")
    if options.flat_level is not None:
        scan = replace(scan, flats=_build_constant_frames(options.flat_level, scan.projections))
    scan = replace(
        scan,
        flats=scan.flats if options.flat is None else io.open_frames(options.flat),
        darks=scan.darks if options.dark is None else io.open_frames(options.dark),
        pixel_size=options.pixel_size or scan.pixel_size,
        pixel_height=None if options.pixel_size else scan.pixel_height,
        source_distance=options.source_distance or scan.source_distance,
        detector_distance=scan.detector_distance if options.detector_distance is None else options.detector_distance,
    )
    if options.line_integrals:
        return replace(scan, flats=None, darks=None)
    for name, frames in (("flats", scan.flats), ("darks", scan.darks)):
        if frames is not None and frames.shape[1:] != scan.projections.shape[1:]:
            raise ValueError(
                f"the {name} have shape {frames.shape[1:]}, but the projections {scan.projections.shape[1:]}."
            )
    return scan


def _select_rows(row_count: int, options: CtOptions) -> NDArray[np.intp]:
    """Return the indices of the detector rows that `options` selects."""
    start, stop = options.rows or (0, row_count)
    if not 0 <= start < stop <= row_count:
        raise ValueError(f"rows is {start} {stop}, but the detector has the rows 0 to {row_count}, without the last.")
    return np.arange(start, stop)


def _resolve_flats(scan: Scan, sample: NDArray[Any], options: CtOptions) -> Scan:
    """Decide from the sinograms `sample` whether a scan without flats holds line integrals or transmissions."""
    if scan.flats is not None or options.line_integrals:
        return scan
    if scan.darks is None and not operators.are_intensities(torch.from_numpy(sample.astype(np.float64))):
        return scan
    if scan.darks is None and _AIR_TRANSMISSION_RANGE[0] < np.nanpercentile(sample, 99) < _AIR_TRANSMISSION_RANGE[1]:
        return replace(scan, flats=_build_constant_frames(1, scan.projections))
    raise ValueError(
        "the flat fields are missing, but the projections are raw intensities. Give the frames with no sample as flat "
        "(--flat FILE), or their uniform value as flat_level (--flat-level). If the projections are already "
        "logarithms, set line_integrals (--line-integrals)."
    )


def _infer_angles(line_integrals: NDArray[Any]) -> NDArray[np.float64]:
    """Recognize a half or a full turn from the first and last of evenly spaced views (angles, rows, detector)."""
    view_count, _, detector_count = line_integrals.shape
    if view_count >= _MIN_VIEW_COUNT_FOR_CLOSURE:
        first, last = line_integrals[[0, -1]]
        tolerance = _MAX_CLOSING_DIFFERENCE * np.nanmean(np.abs(np.diff(line_integrals, axis=0)), (1, 2)).max()
        margin = detector_count // 4
        mirror_differences = [
            np.nanmean(np.abs(first - np.roll(last[:, ::-1], shift, 1))[:, margin:-margin])
            for shift in range(-margin, margin)
        ]
        is_full_turn = np.nanmean(np.abs(first - last)) < tolerance
        if is_full_turn != (min(mirror_differences) < tolerance):
            span = 360 if is_full_turn else 180
            angles = np.linspace(0, span, view_count, endpoint=view_count % 2 == 1)
            warnings.warn(
                f"the scan has no angles, and its first and last projections suggest 0 to {angles[-1]:g} degrees. If "
                "that is wrong, give angles (--angles FILE) or angle_range (--angle-range FIRST LAST).",
                FileWarning,
                stacklevel=1,
            )
            return np.radians(angles)
    raise ValueError("the scan has no angles: give angles (--angles FILE) or angle_range (--angle-range FIRST LAST).")


def _convert_angles(angles: NDArray[np.float64], unit: str | None, view_count: int) -> NDArray[np.float64]:
    """Validate stored angles, and convert them to radians within one turn."""
    remedy = "Give the right ones as angles (--angles FILE) or angle_range (--angle-range FIRST LAST)."
    if len(angles) != view_count:
        raise ValueError(f"the scan has {len(angles)} angles for {view_count} projections. {remedy}")
    span = np.ptp(angles)
    if not 0 < span < np.inf:
        raise ValueError(f"the angles range from {angles.min():g} to {angles.max():g}. {remedy}")
    if unit is None:
        unit = "degrees" if span > _MAX_RADIAN_SPAN else "radians"
    if unit.startswith(("deg", "\u00b0")) and span > _MAX_RADIAN_SPAN:
        return np.radians(angles % 360)
    if unit.startswith("rad") and operators.are_plausible_radians(torch.from_numpy(angles)):
        return angles % (2 * np.pi)
    raise ValueError(
        f"the angles have the unit {unit!r}, but span {span:g}, so the unit seems wrong; expected degrees or radians. "
        f"{remedy}"
    )


def _resolve_beam(scan: Scan, options: CtOptions) -> dict[str, Any]:
    """Return the arguments of `operators.tomography` that describe the beam."""
    if scan.source_distance is None:
        if options.geometry == "fan":
            raise ValueError("geometry is 'fan', which requires source_distance (--source-distance).")
        return {"detector_spacing": scan.pixel_size or 1.0}
    if scan.pixel_size is None:
        raise ValueError("the scan has a source distance, but no pixel size: give pixel_size (--pixel-size).")
    _, row_count, detector_count = scan.projections.shape
    detector_distance = scan.detector_distance or 0.0
    pitch_at_axis = scan.pixel_size / (1 + detector_distance / scan.source_distance)
    # The displacement in pixels at the rim of the field of view, for each detector pixel of distance from the middle.
    divergence = detector_count / 2 * pitch_at_axis / scan.source_distance
    if options.geometry is None and divergence * (row_count - 1) / 2 > _MAX_DIVERGENCE_ERROR:
        raise ValueError(
            f"the source is {scan.source_distance:g} mm from the axis and the detector has {row_count} rows, but "
            "cone-beam geometry is not supported. With geometry 'fan' (--geometry fan) each row is solved as a fan "
            "beam, which is exact only for the central row."
        )
    is_parallel = options.geometry is None and divergence * detector_count / 2 <= _MAX_DIVERGENCE_ERROR
    if is_parallel or options.geometry == "parallel":
        return {"detector_spacing": pitch_at_axis}
    return {
        "detector_spacing": scan.pixel_size,
        "source_distance": scan.source_distance,
        "detector_distance": detector_distance,
    }


def _select_size(operator: operators.Projection) -> int:
    """Return the width of the field of view, which a full turn about an offset axis extends."""
    geometry = operator.geometry
    offset = abs(geometry.center - geometry.detector_count / 2)
    is_full_turn = np.ptp(geometry.view_angles.numpy()) > 1.9 * np.pi
    if is_full_turn and offset > _MIN_HALF_ACQUISITION_OFFSET * geometry.detector_count:
        return geometry.detector_count + 2 * round(offset)
    return geometry.detector_count


def prepare_scan(scan: Scan, options: CtOptions) -> ScanSetup:
    """Validate a scan, and estimate its center of rotation from a few rows.

    Raises:
        ValueError: The scan lacks flats or angles, is inconsistent, or has a cone beam.
    """
    scan = _apply_options(scan, options)
    view_count, row_count, detector_count = scan.projections.shape
    rows = _select_rows(row_count, options)
    beam = _resolve_beam(scan, options)
    sample_rows = rows[operators.select_calibration_rows(len(rows)).numpy()]
    sample = scan.projections.read_rows(sample_rows).astype(np.float32)
    scan = _resolve_flats(scan, sample, options)
    flat = read_reference(scan.flats, sample_rows)
    dark = read_reference(scan.darks, sample_rows)
    if scan.angles is not None:
        angles = _convert_angles(scan.angles, scan.angle_unit, view_count)
    else:
        with np.errstate(all="ignore"):
            offset = 0 if dark is None else dark
            line_integrals = sample if flat is None else -np.log((sample - offset) / (flat - offset))
        angles = _infer_angles(np.where(np.isfinite(line_integrals), line_integrals, np.nan))

    def build_operator(center: float | None, size: int | None) -> operators.Projection:
        return operators.tomography(
            angles, detector_count, center=center, size=size, flat=flat, dark=dark, circle=True, **beam
        )

    sinograms = torch.from_numpy(sample).movedim(1, 0)[:, None]
    operator = build_operator(options.center, None)
    if not options.line_integrals:
        operators.require_scan(operator, sinograms)
    operator = operators.calibrate_scan(operator, sinograms)
    operator = build_operator(operator.geometry.center, _select_size(operator))

    spacing = None
    if scan.pixel_size is not None:
        height = operator.pixel_size * (scan.pixel_height or scan.pixel_size) / scan.pixel_size
        spacing = (height, operator.pixel_size, operator.pixel_size)
    notes = [
        format_count(len(rows), "slice"),
        f"{view_count} {'parallel' if operator.geometry.is_parallel else 'fan-beam'} views of "
        f"{'line integrals' if flat is None else 'counts'}",
        f"center of rotation {operator.geometry.center:.2f}",
        f"attenuation per {'pixel' if spacing is None else 'mm'}",
    ]
    return ScanSetup(scan=scan, rows=rows, operator=operator, spacing=spacing, notes=notes)
