"""CT scans in the HDF5 layouts of Data Exchange and of NeXus (NXtomo)."""

import warnings

import h5py
import numpy as np

from ._scan import ArrayFrames, Scan

_MILLIMETERS_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}
# The values of NXtomo's `image_key`. Any other marks an invalid frame or one for alignment.
_PROJECTION_KEY = 0
_FLAT_KEY = 1
_DARK_KEY = 2

# Below `measurement/instrument` of Data Exchange: the size of a pixel at the sample, and then on the sensor.
_SAMPLE_PIXEL_NAMES = (
    "detector/actual_pixel_size_x",
    "detector/x_actual_pixel_size",
    "objective/resolution",
    "detection_system/objective/resolution",
)
_SENSOR_PIXEL_NAMES = ("detector/pixel_size_x", "detector/x_pixel_size", "detector/pixel_size")
_MAGNIFICATION_NAMES = ("objective/magnification", "detection_system/objective/magnification")


def _read_unit(dataset: h5py.Dataset) -> str | None:
    """Return the unit attribute of `dataset` in lower case."""
    unit = dataset.attrs.get("units", dataset.attrs.get("unit"))
    if unit is None:
        return None
    unit = np.ravel(unit)[0]
    return (unit.decode(errors="replace") if isinstance(unit, bytes) else str(unit)).strip().lower() or None


def _find_number(group: h5py.Group, *names: str) -> h5py.Dataset | None:
    """Return the first of the datasets `names` that holds a finite, nonzero number."""
    for name in names:
        dataset = group.get(name)
        is_numeric = isinstance(dataset, h5py.Dataset) and dataset.dtype.kind in "iuf" and dataset.size
        if is_numeric and 0 < abs(np.ravel(dataset[()])[0]) < np.inf:
            return dataset
    return None


def _read_length(group: h5py.Group, *names: str) -> float | None:
    """Read the magnitude of the first of the lengths `names` in millimeters. One without a known unit is ignored."""
    dataset = _find_number(group, *names)
    if dataset is None:
        return None
    unit = _read_unit(dataset)
    scale = _MILLIMETERS_PER_UNIT.get((unit or "").removesuffix("s"))
    if scale is None:
        warnings.warn(f"{dataset.name} is ignored, because its unit is {unit or 'missing'}.", stacklevel=1)
        return None
    return scale * abs(float(np.ravel(dataset[()])[0]))


def _require_frames(dataset: object, name: str) -> h5py.Dataset:
    """Return `dataset`, or raise a `ValueError` unless it holds readable detector images."""
    if not isinstance(dataset, h5py.Dataset):
        raise ValueError(f"{name} is missing, or links to a file that is.")
    if dataset.ndim not in (2, 3) or dataset.dtype.kind not in "iuf" or not dataset.size:
        raise ValueError(f"{name} is {dataset.dtype} of shape {dataset.shape}; expected (frames, rows, columns).")
    return dataset


def _read_exchange_frames(group: h5py.Group, name: str, frame_shape: tuple[int, ...] | None) -> ArrayFrames | None:
    """Open the projections, or the optional flats or darks for projections of `frame_shape`."""
    if frame_shape is not None and not getattr(group.get(name), "size", 0):
        return None
    if group[name].shape == frame_shape:
        return ArrayFrames(group[name][()][None])
    dataset = _require_frames(group.get(name), f"{group.name}/{name}")
    axes = dataset.attrs.get("axes", "")
    if dataset.ndim == 3 and (axes.decode() if isinstance(axes, bytes) else str(axes)).startswith("y:"):
        return ArrayFrames(_SinogramOrder(dataset))
    return ArrayFrames(dataset)


class _SinogramOrder:
    """Presents a dataset (rows, frames, columns) as (frames, rows, columns)."""

    ndim = 3

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self.shape = (dataset.shape[1], dataset.shape[0], dataset.shape[2])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: tuple[object, object]) -> object:
        return self._dataset[index[::-1]].swapaxes(0, 1)


def _read_data_exchange(group: h5py.Group) -> Scan:
    """Read the scan in an `exchange` group (De Carlo et al., Journal of Synchrotron Radiation 2014)."""
    projections = _read_exchange_frames(group, "data", None)
    assert projections is not None
    frame_shape = tuple(projections.values.shape[1:])
    angles = group.get("theta")
    instrument = group.file.get("measurement/instrument", group)
    pixel_size = _read_length(instrument, *_SAMPLE_PIXEL_NAMES)
    if pixel_size is None and (pixel_size := _read_length(instrument, *_SENSOR_PIXEL_NAMES)) is not None:
        magnification = _find_number(instrument, *_MAGNIFICATION_NAMES)
        pixel_size /= 1 if magnification is None else float(np.ravel(magnification[()])[0])
    return Scan(
        projections=projections,
        flats=_read_exchange_frames(group, "data_white", frame_shape),
        darks=_read_exchange_frames(group, "data_dark", frame_shape),
        angles=None if angles is None else np.ravel(angles[()]).astype(np.float64),
        angle_unit=None if angles is None else _read_unit(angles),
        pixel_size=pixel_size,
    )


def _read_nxtomo(entry: h5py.Group) -> Scan:
    """Read the scan in an NXtomo entry."""
    detector = entry["instrument/detector"]
    frames = _require_frames(detector.get("data"), f"{detector.name}/data")
    # ESRF's `image_key_control` also distinguishes the projections that were taken for alignment.
    keys = np.ravel(detector.get("image_key_control", detector["image_key"])[()])
    angles = entry.get("sample/rotation_angle", entry.get("data/rotation_angle"))
    if len(keys) != len(frames):
        raise ValueError(f"image_key has {len(keys)} values for {len(frames)} frames.")
    is_projection = keys == _PROJECTION_KEY
    if not is_projection.any():
        raise ValueError(f"image_key marks none of the {len(keys)} frames as a projection (0).")
    if angles is not None and angles.size not in (len(keys), is_projection.sum()):
        raise ValueError(f"rotation_angle has {angles.size} angles for {len(keys)} frames.")

    def select_frames(key: int) -> ArrayFrames | None:
        return ArrayFrames(frames, np.flatnonzero(keys == key)) if key in keys else None

    angle_values = None if angles is None else np.ravel(angles[()]).astype(np.float64)
    if angle_values is not None and len(angle_values) == len(keys):
        angle_values = angle_values[is_projection]
    # A pixel size in the sample group includes every magnification.
    pixel_group = entry["sample"] if _find_number(entry, "sample/x_pixel_size") is not None else detector
    source_distance = _read_length(entry, "instrument/source/distance")
    has_magnification = source_distance is not None and pixel_group is detector
    return Scan(
        projections=ArrayFrames(frames, np.flatnonzero(is_projection)),
        flats=select_frames(_FLAT_KEY),
        darks=select_frames(_DARK_KEY),
        angles=angle_values,
        angle_unit=None if angles is None else _read_unit(angles),
        pixel_size=_read_length(pixel_group, "x_pixel_size"),
        pixel_height=_read_length(pixel_group, "y_pixel_size"),
        source_distance=source_distance,
        detector_distance=_read_length(detector, "distance") if has_magnification else None,
    )


def _is_nxtomo_entry(group: object) -> bool:
    """Test whether `group` has the detector of NXtomo."""
    return isinstance(group, h5py.Group) and "instrument/detector/image_key" in group


def _is_exchange_group(group: object) -> bool:
    """Test whether `group` holds the projections of Data Exchange."""
    return isinstance(group, h5py.Group) and "data" in group and ("exchange" in group.name or "theta" in group)


def read_hdf5_scan(file: h5py.File, group_name: str | None) -> Scan:
    """Read the scan in `file`, or in its group `group_name`. The frames can be read while the file is open.

    Raises:
        ValueError: The file holds no scan or several, or the scan is inconsistent.
    """
    if group_name is None:
        groups = [group for group in map(file.get, file) if isinstance(group, h5py.Group)]
        # Diamond's files have the NXtomo entry one level down, and may link its detector into the parent.
        subentries = [child for group in groups for child in map(group.get, group) if _is_nxtomo_entry(child)]
        scans = subentries or [group for group in groups if _is_nxtomo_entry(group) or _is_exchange_group(group)]
    else:
        scans = [group for group in [file.get(group_name)] if _is_nxtomo_entry(group) or _is_exchange_group(group)]
    if not scans:
        raise ValueError(
            f"{group_name or 'it'} is neither Data Exchange (exchange/data) nor NXtomo (ENTRY/instrument/detector, "
            f"with data and image_key). The top level holds {', '.join(file) or 'nothing'}."
        )
    if len(scans) > 1:
        names = ", ".join(group.name for group in scans)
        raise ValueError(f"it holds several scans: select one of {names} with dataset (--dataset).")
    return _read_nxtomo(scans[0]) if _is_nxtomo_entry(scans[0]) else _read_data_exchange(scans[0])
