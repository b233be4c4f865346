"""Read a DICOM image or series through pydicom, in patient order and in the units of its modality."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..operators import require_size
from ..runtime import require_extra
from ._dicom_codecs import register_decoders
from ._errors import wrap_decoding_errors
from ._page import Page, PageMetadata
from ._stack import Stack
from ._units import to_micrometers, to_seconds, to_spacing

# Positions are decimal strings, which scanners round. In millimeters, and as a fraction of the slice spacing.
_SAME_POSITION_TOLERANCE = 1e-2
_REGULAR_SPACING_TOLERANCE = 0.05
_ORIENTATION_TOLERANCE = 1e-3
# DICOM's patient axes point left, posterior and superior; NIfTI's point right, anterior and superior.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"
# These order the images at one position.
_TIME_KEYWORDS = ("TemporalPositionIdentifier", "EchoNumbers", "InstanceNumber")


def _import_pydicom() -> Any:
    """Return the module `pydicom`."""
    with require_extra("formats", "A DICOM file"):
        import pydicom
    return pydicom


def _read_header(path: Path) -> Any:
    """Read all but the pixels of a file, which may lack the preamble."""
    return _import_pydicom().dcmread(path, stop_before_pixels=True, force=True)


def has_multifile_series(paths: Sequence[Path]) -> bool:
    """Return whether any two of the DICOM files `paths` belong to one series, or whether that is unknown."""
    series_ids = set()
    for path in paths if len(paths) > 1 else ():
        try:
            with wrap_decoding_errors(path):
                series_id = _read_header(path).get("SeriesInstanceUID")
        except (ImportError, ValueError):
            # Reading the series reports the error, without stopping the other inputs of a directory.
            return True
        if series_id in series_ids:
            return True
        series_ids.add(series_id)
    return False


@dataclass(frozen=True, kw_only=True)
class _Frame:
    """One 2-D image of a file.

    Attributes:
        path: The file.
        header: Its attributes.
        index: The index of the frame in it.
    """

    path: Path
    header: Any
    index: int

    def get_value(self, keyword: str, group_keyword: str = "", default: Any = None) -> Any:
        """Look up an attribute in the functional group `group_keyword` of an enhanced file, or at the top level."""
        frame_groups = self.header.get("PerFrameFunctionalGroupsSequence", [])[self.index : self.index + 1]
        groups = [*frame_groups, *self.header.get("SharedFunctionalGroupsSequence", [])] if group_keyword else []
        datasets = [dataset for group in groups for dataset in group.get(group_keyword, [])]
        values = (dataset.get(keyword) for dataset in (*datasets, self.header))
        return next((value for value in values if value not in (None, "")), default)

    @property
    def rescaling(self) -> tuple[float, float]:
        """The slope and the intercept that convert stored values, for example to Hounsfield units."""
        group = "PixelValueTransformationSequence"
        return float(self.get_value("RescaleSlope", group, 1)), float(self.get_value("RescaleIntercept", group, 0))

    @property
    def orientation(self) -> NDArray[np.float64]:
        """The unit vectors along which the column index and the row index increase, shape (2, 3); NaN if unknown."""
        cosines = self.get_value("ImageOrientationPatient", "PlaneOrientationSequence", [np.nan] * 6)
        return np.array(cosines, float).reshape(2, 3)

    @property
    def position(self) -> NDArray[np.float64]:
        """The center of the first pixel in millimeters; NaN if it is unknown."""
        position = np.array(self.get_value("ImagePositionPatient", "PlanePositionSequence", [np.nan] * 3), float)
        # A dose grid has the position of its first frame, and the offsets of the others.
        offsets = np.atleast_1d(np.array(self.header.get("GridFrameOffsetVector") or 0, float))
        if self.index < len(offsets):
            position += (offsets[self.index] - offsets[0]) * np.cross(*self.orientation)
        return position

    @property
    def acquisition_order(self) -> tuple[float, ...]:
        """A sort key for the frames of one position."""
        return (*(float(np.ravel(self.get_value(keyword, default=0))[0]) for keyword in _TIME_KEYWORDS), self.index)


def _select_series(paths: Sequence[Path], series_number: str | None) -> list[_Frame]:
    """Return the frames of the only series of images in `paths`, or of the one with `series_number`."""
    series = defaultdict(list)
    instance_ids = set()
    for path in paths:
        header = _read_header(path)
        instance_id = header.get("SOPInstanceUID", path)
        # Reports and structure sets have no pixels, and exports often hold a file twice.
        if "Rows" in header and (instance_id, header.get("InstanceNumber")) not in instance_ids:
            instance_ids.add((instance_id, header.get("InstanceNumber")))
            frames = [
                _Frame(path=path, header=header, index=index) for index in range(int(header.get("NumberOfFrames") or 1))
            ]
            series[header.get("SeriesInstanceUID")].extend(frames)
    if not series:
        raise ValueError("it holds no DICOM image.")
    numbers = [str(frames[0].header.get("SeriesNumber")) for frames in series.values()]
    # Series that share a number are identified by their UIDs.
    series_by_name = {
        number if numbers.count(number) == 1 else str(series_id): frames
        for number, (series_id, frames) in zip(numbers, series.items(), strict=True)
    }
    selected = [frames for name, frames in series_by_name.items() if series_number in (None, name)]
    if len(selected) != 1:
        descriptions = ", ".join(
            f"{name} ({frames[0].header.get('SeriesDescription', 'unnamed')})"
            for name, frames in series_by_name.items()
        )
        raise ValueError(f"it holds the series {descriptions}: select one with dataset (--dataset).")
    frames = selected[0]
    # A CT series often includes the projection image on which it was planned.
    return [frame for frame in frames if "LOCALIZER" not in frame.header.get("ImageType", ())] or frames


def _arrange_frames(frames: list[_Frame]) -> tuple[str, NDArray[Any]]:
    """Return the axes and the array of the frames: sorted along the slice normal, with repeated positions as time."""
    frames = sorted(frames, key=lambda frame: frame.acquisition_order)
    grid = np.array(frames, object)
    orientation = frames[0].orientation
    depths = np.array([frame.position @ np.cross(*orientation) for frame in frames])
    is_parallel = all(np.allclose(frame.orientation, orientation, atol=_ORIENTATION_TOLERANCE) for frame in frames)
    if len(frames) == 1:
        return "", grid.reshape(())
    if not is_parallel or np.isnan(depths).any():
        return "T" if "FrameTime" in frames[0].header else "I", grid
    order = np.argsort(depths)
    slices = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_POSITION_TOLERANCE) + 1)
    counts = sorted({len(indices) for indices in slices})
    if len(counts) > 1:
        raise ValueError(f"the slices have {counts[0]} to {counts[-1]} images each: the series is incomplete.")
    grid = grid[np.sort(slices, axis=1).T]
    return "".join(letter for letter, length in zip("TZ", grid.shape, strict=True) if length > 1), grid.squeeze()


def _attach_geometry(stack: Stack, frames: NDArray[Any]) -> Stack:
    """Add the voxel size, the time step and the patient coordinates, as far as they are known."""
    first_frame: _Frame = frames.flat[0]
    pixel_size = np.array(first_frame.get_value("PixelSpacing", "PixelMeasuresSequence", [np.nan] * 2), float)
    column_direction, row_direction = first_frame.orientation
    normal = np.cross(column_direction, row_direction)
    slice_step = np.full(3, np.nan)
    if "Z" in stack.axes:
        steps = np.diff([frame.position for frame in frames.ravel()[: stack.get_length("Z")]], axis=0)
        slice_step = steps.mean(0)
        if np.abs(steps - slice_step).max() > _REGULAR_SPACING_TOLERANCE * np.linalg.norm(slice_step):
            distances = steps @ normal
            warnings.warn(
                f"the slices are {distances.min():.4g} to {distances.max():.4g} mm apart, so the output has no slice "
                "spacing and no patient coordinates. Check whether a file is missing.",
                stacklevel=1,
            )
            slice_step = np.full(3, np.nan)
    elif "I" not in stack.axes:
        slice_step = normal * (float(first_frame.get_value("SliceThickness", "PixelMeasuresSequence", 1)) or 1)
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [pixel_size[0] * row_direction, pixel_size[1] * column_direction, slice_step, first_frame.position]
    )
    frame_time = float(first_frame.get_value("FrameTime", default=0))
    return replace(
        stack,
        spacing=to_spacing([to_micrometers(length, "mm") for length in (slice_step @ normal, *pixel_size)]),
        time_step=to_seconds(frame_time, "ms") if frame_time > 0 else None,
        affine=_LPS_TO_RAS @ affine if np.isfinite(affine).all() else None,
    )


def _select_rescaled_dtype(frames: Sequence[_Frame]) -> np.dtype[Any] | None:
    """Return the type of the rescaled values, or None if no frame is rescaled."""
    rescalings = {frame.rescaling for frame in frames}
    if rescalings == {(1, 0)}:
        return None
    header = frames[0].header
    value_count = 2 ** int(header.get("BitsStored", header.BitsAllocated))
    minimum = -value_count // 2 if header.get("PixelRepresentation") else 0
    limits = np.iinfo(np.int16)
    is_integer = all(
        slope == 1 and intercept.is_integer() and limits.min <= minimum + intercept <= limits.max + 1 - value_count
        for slope, intercept in rescalings
    )
    return np.dtype(np.int16 if is_integer else np.float32)


def read_dicom_stack(paths: Sequence[Path], series_number: str | None) -> Stack:
    """Read one series, whose pixels are decoded on demand.

    Args:
        paths: DICOM files, each with one frame or several.
        series_number: Selects the series if there are several.

    Raises:
        ValueError: There is no such series, or it is ambiguous or incomplete, or its images differ in size.
    """
    pixels_module = _import_pydicom().pixels
    register_decoders(pixels_module)
    frames = _select_series(paths, series_number)
    sizes = sorted({(frame.header.Rows, frame.header.Columns) for frame in frames})
    if len(sizes) > 1:
        raise ValueError(f"the images of the series have the sizes {sizes}: move them to separate directories.")
    require_size(*sizes[0])
    rescaled_dtype = _select_rescaled_dtype(frames)
    axes, grid = _arrange_frames(frames)

    def read_page(page_index: int) -> Page:
        frame: _Frame = grid.flat[page_index]
        # Given a path, pydicom reads only the frame, but it cannot seek in a deflated file.
        is_deflated = frame.header.file_meta.get("TransferSyntaxUID") == _DEFLATED_SYNTAX
        source = _import_pydicom().dcmread(frame.path) if is_deflated else frame.path
        values = pixels_module.pixel_array(source, index=frame.index)
        if frame.header.get("PhotometricInterpretation") == "PALETTE COLOR":
            values = pixels_module.apply_color_lut(values, frame.header)
        elif rescaled_dtype is not None:
            slope, intercept = frame.rescaling
            values = (slope * values + intercept).astype(rescaled_dtype)
        return Page(values, metadata=PageMetadata(is_rgb=values.ndim == 3))

    return _attach_geometry(Stack(axes=axes, shape=grid.shape, read_page=read_page), grid)
