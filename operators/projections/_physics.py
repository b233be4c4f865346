"""The deepinv operator of a CT scan, and its public constructor."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self

import torch
from deepinv.physics import LinearPhysics
from numpy.typing import ArrayLike
from torch import Tensor

from ..core import as_tensor, require_finite, require_size
from ._geometry import ScanGeometry
from ._projector import get_projector

_MIN_DETECTOR_COUNT = 4
# Angles in radians span at most this many turns, unless they advance by a constant irrational step.
_MAX_TURN_COUNT = 2.05
# The fractions of a half turn, or of a turn, by which golden-angle scans advance.
_GOLDEN_STEPS = tuple(math.pi * factor * (5**0.5 - 1) ** power / 2**power for factor in (1, 2) for power in (1, 2))
_GOLDEN_STEP_TOLERANCE = 1e-3


class Projection(LinearPhysics):  # type: ignore[misc]
    """Line integrals (B, C, views, detector) of images (B, C, size, size); see `tomography`.

    Args:
        geometry: The scan. Its center is nominal unless `has_known_center` is set.
        has_known_center: `solve` does not estimate the center of rotation.
        pixel_size: The length of an image pixel.
        flat: The open-beam counts, shape (B or 1, 1, 1, detector); or None if measurements are line integrals.
        dark: The counts without a beam, with the shape of `flat`; or None likewise.
        nonnegative: Whether the image is non-negative, or None to infer that from the measurement.
        is_validated: The kind of the values was checked on the whole scan, for which one row is not representative.
    """

    def __init__(
        self,
        geometry: ScanGeometry,
        *,
        has_known_center: bool,
        pixel_size: float,
        flat: Tensor | None,
        dark: Tensor | None,
        nonnegative: bool | None,
        is_validated: bool = False,
    ) -> None:
        """Store the arguments."""
        super().__init__()
        self.geometry = geometry
        self.has_known_center = has_known_center
        self.pixel_size = pixel_size
        self.flat = flat
        self.dark = dark
        self.nonnegative = nonnegative
        self.is_validated = is_validated

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arguments, because the lambdas that deepinv stores in every operator cannot be pickled."""
        return _build_projection, (self._get_arguments(),)

    def _get_arguments(self) -> dict[str, Any]:
        names = ("geometry", "has_known_center", "pixel_size", "flat", "dark", "nonnegative", "is_validated")
        return {name: getattr(self, name) for name in names}

    def _replace_arguments(self, **changes: Any) -> Self:
        return type(self)(**self._get_arguments() | changes)

    def replace_center(self, center: float) -> Self:
        """Return the same scan with a known center of rotation, in detector columns."""
        return self._replace_arguments(geometry=replace(self.geometry, center=center), has_known_center=True)

    def replace_references(self, flat: ArrayLike | None, dark: ArrayLike | None) -> Self:
        """Return the operator of other rows of a scan that passed `require_scan`, with fields as in `tomography`."""
        flat_field, dark_field = _parse_references(flat, dark, self.geometry.detector_count)
        return self._replace_arguments(flat=flat_field, dark=dark_field, is_validated=True)

    def select_rows(self, rows: slice | Tensor) -> Self:
        """Return the operator of the measurement `y[rows]`."""
        if self.flat is None or self.dark is None or len(self.flat) == 1:
            return self
        return self._replace_arguments(flat=self.flat[rows].clone(), dark=self.dark[rows].clone())

    def _apply_support(self, x: Tensor) -> Tensor:
        if math.isinf(self.geometry.support_radius):
            return x
        return x * (self.geometry.compute_axis_distance() <= self.geometry.support_radius).to(x.device)

    def A(self, x: Tensor, **_: Any) -> Tensor:
        """Compute the line integrals (..., views, detector) of images (..., size, size), also if `flat` is given."""
        size = self.geometry.size
        if x.shape[-2:] != (size, size):
            raise ValueError(f"x has shape {tuple(x.shape)}, but the operator takes images of {size} x {size} pixels.")
        projector = get_projector(self.geometry, x.dtype, x.device)
        sinograms = projector.forward(self._apply_support(x).reshape(-1, size, size))
        return self.pixel_size * sinograms.reshape(*x.shape[:-2], *sinograms.shape[1:])

    def A_adjoint(self, y: Tensor, **_: Any) -> Tensor:
        """Back-project line integrals (..., views, detector), without a filter."""
        require_sinogram_shape(self.geometry, tuple(y.shape[-2:]))
        images = get_projector(self.geometry, y.dtype, y.device).adjoint(y.reshape(-1, *y.shape[-2:]))
        return self.pixel_size * self._apply_support(images).reshape(*y.shape[:-2], *images.shape[1:])


def _build_projection(arguments: dict[str, Any]) -> Projection:
    """Unpickle a `Projection`."""
    return Projection(**arguments)


def require_sinogram_shape(geometry: ScanGeometry, shape: tuple[int, ...]) -> None:
    """Raise a `ValueError` unless `shape` is the (views, detector) of `geometry`."""
    view_count = len(geometry.angles)
    if shape == (view_count, geometry.detector_count):
        return
    if shape[::-1] == (view_count, geometry.detector_count):
        cause = "transpose it, so that the angles come before the detector columns"
    elif shape[0] != view_count:
        cause = "give one angle for each view. A stack is (angles, rows, detector)"
    else:
        cause = "set detector_count to the length of its last axis"
    raise ValueError(
        f"y has {shape[0]} views of {shape[-1]} detector columns, but the operator has {view_count} angles and "
        f"detector_count={geometry.detector_count}: {cause}."
    )


def are_plausible_radians(angles: Tensor) -> bool:
    """Test whether `angles` span at most two turns, or advance by a golden angle in radians."""
    if angles.max() - angles.min() <= 2 * math.pi * _MAX_TURN_COUNT:
        return True
    step = float(angles.diff().abs().median())
    return any(abs(step - golden_step) < _GOLDEN_STEP_TOLERANCE for golden_step in _GOLDEN_STEPS)


def _parse_angles(angles: ArrayLike | Tensor) -> tuple[float, ...]:
    """Validate the angles of `tomography`."""
    values = as_tensor(angles, "angles").detach().cpu().double()
    if values.ndim != 1:
        raise ValueError(
            f"angles has shape {tuple(values.shape)}: give one angle in radians for each view, for example "
            "np.linspace(0, np.pi, view_count, endpoint=False)."
        )
    require_finite("angles", values)
    if not are_plausible_radians(values):
        raise ValueError(
            f"angles range from {values.min():g} to {values.max():g}, so they appear to be in degrees: pass "
            "np.radians(angles). If they are radians over more than two turns, pass angles % (2 * np.pi)."
        )
    return tuple(values.tolist())


def _parse_reference(name: str, values: ArrayLike | Tensor, detector_count: int) -> Tensor:
    """Convert a flat or dark field to shape (rows or 1, 1, 1, detector), averaging its frames if it has any."""
    field = as_tensor(values, name).detach().cpu().double()
    if field.ndim > 3 or (field.ndim > 0 and field.shape[-1] not in (1, detector_count)):
        raise ValueError(
            f"{name} has shape {tuple(field.shape)}: give a number, ({detector_count},), (rows, {detector_count}) or "
            f"(frames, rows, {detector_count})."
        )
    if field.ndim == 3:
        field = average_frames(field)
    field = torch.atleast_2d(field)
    fields: Tensor = field.expand(-1, detector_count)[:, None, None]
    return fields


def _parse_references(
    flat: ArrayLike | Tensor | None, dark: ArrayLike | Tensor | None, detector_count: int
) -> tuple[Tensor | None, Tensor | None]:
    """Convert the flat and dark fields of `tomography` to one shape; both are None for line integrals."""
    if flat is None:
        if dark is not None:
            raise ValueError("dark is given, but flat is missing: raw counts need flat, the counts with no sample.")
        return None, None
    flat_field = _parse_reference("flat", flat, detector_count)
    dark_field = _parse_reference("dark", 0 if dark is None else dark, detector_count)
    if len(flat_field) != len(dark_field) and min(len(flat_field), len(dark_field)) > 1:
        raise ValueError(
            f"flat has {len(flat_field)} rows, but dark has {len(dark_field)}. Give several frames of one row with the "
            "shape (frames, 1, detector)."
        )
    flat_field, dark_field = torch.broadcast_tensors(flat_field, dark_field)
    return flat_field, dark_field


def average_frames(frames: Tensor) -> Tensor:
    """Average flat or dark frames along the first axis, without the two extreme values, which may be zingers."""
    if len(frames) < 3:
        return frames.mean(0)
    return (frames.sum(0) - frames.amax(0) - frames.amin(0)) / (len(frames) - 2)


def _require_positive(**lengths: float | None) -> None:
    """Raise a `ValueError` for any of the named lengths that is given, and not positive and finite."""
    for name, length in lengths.items():
        if length is not None and not 0 < length < math.inf:
            raise ValueError(f"{name} is {length}: give a positive, finite length.")


def _require_beam_geometry(geometry: str | None, source_distance: float | None) -> None:
    """Raise a `ValueError` unless `geometry` is supported and matches `source_distance`."""
    if geometry is not None and geometry.lower().startswith("cone"):
        raise ValueError(
            f"geometry is {geometry!r}, but cone-beam geometry is not supported. The central detector row of a "
            "cone-beam scan is a fan beam: pass that row with geometry='fan'."
        )
    if geometry not in (None, "parallel", "fan"):
        raise ValueError(f"geometry is {geometry!r}; expected 'parallel' or 'fan'.")
    if geometry is not None and (geometry == "fan") != (source_distance is not None):
        raise ValueError(
            f"geometry is {geometry!r} and source_distance is {source_distance}: a fan beam requires source_distance, "
            "and a parallel beam has none."
        )


def tomography(
    angles: ArrayLike | Tensor,
    detector_count: int,
    *,
    center: float | None = None,
    size: int | None = None,
    flat: ArrayLike | Tensor | None = None,
    dark: ArrayLike | Tensor | None = None,
    detector_spacing: float = 1.0,
    pixel_size: float | None = None,
    geometry: Literal["parallel", "fan"] | None = None,
    source_distance: float | None = None,
    detector_distance: float = 0.0,
    circle: bool = False,
    nonnegative: bool | None = None,
) -> Projection:
    """Build the operator of a parallel-beam or fan-beam CT scan.

    `solve` takes a NumPy `y` of shape `(angles, detector)` or `(angles, rows, detector)`, and returns `(size, size)` or
    `(rows, size, size)`, oriented as scikit-image's `iradon`, with the rotation axis at pixel `size // 2`. Each row is
    an independent slice. Tensors are `(B, C, angles, detector)` and `(B, C, size, size)`.

    All lengths are in one unit of your choice, and the image is in attenuation per that unit.

    Args:
        angles: The rotation of each view in radians, in any order.
        detector_count: Number of detector columns.
        center: The detector column, counted from 0, onto which the rotation axis projects. By default `solve`
            estimates it, and `A` uses `detector_count // 2`.
        size: Height and width of the image in pixels. By default the image is as wide as the detector.
        flat: The counts with no sample: a number, `(detector,)`, `(rows, detector)` or `(frames, rows, detector)`.
            With it, `y` holds raw counts; otherwise it holds line integrals, `-log(transmission)`.
        dark: The counts with no beam, in the same forms. The default is 0.
        detector_spacing: The distance between adjacent detector columns.
        pixel_size: The length of an image pixel. The default is `detector_spacing` divided by the magnification.
        geometry: "parallel" or "fan". By default it is "fan" if `source_distance` is given.
        source_distance: The distance from the source of a fan beam to the rotation axis. At angle 0 the source is
            above the first image row, and the flat detector is below the last.
        detector_distance: The distance from the rotation axis to the detector of a fan beam.
        circle: Set the image to zero outside its inscribed circle.
        nonnegative: Whether to constrain the image to be non-negative. By default it is constrained unless the
            measurement shows negative values.

    Returns:
        A deepinv operator for `solve` and `sample`. Its `A` returns line integrals.

    Raises:
        TypeError: An array is not numeric.
        ValueError: `angles` appear to be in degrees; `dark` is given without `flat`; `geometry` is "cone"; or a
            shape, length or `center` is invalid.
    """
    _require_beam_geometry(geometry, source_distance)
    _require_positive(detector_spacing=detector_spacing, pixel_size=pixel_size, source_distance=source_distance)
    if not isinstance(detector_count, Integral) or detector_count < _MIN_DETECTOR_COUNT:
        raise ValueError(f"detector_count is {detector_count!r}: give an integer of at least {_MIN_DETECTOR_COUNT}.")
    if not 0 <= detector_distance < math.inf or (detector_distance > 0 and source_distance is None):
        raise ValueError(
            f"detector_distance is {detector_distance}: it must not be negative, and needs source_distance."
        )
    if center is not None and not 0 <= center <= detector_count - 1:
        raise ValueError(
            f"center is {center}, which is outside the detector: give a column from 0 to {detector_count - 1}, and "
            "not an offset from the middle."
        )

    pitch_at_axis = detector_spacing / (1 + detector_distance / (source_distance or math.inf))
    pixel_size = pixel_size or pitch_at_axis
    if size is None:
        size = max(1, round(detector_count * pitch_at_axis / pixel_size))
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"size is {size!r}: give the height and width of the image as one positive integer.")
    require_size(size, size)
    if source_distance is not None and source_distance <= size * pixel_size / 2:
        raise ValueError(
            f"source_distance is {source_distance:g}, which is inside the image of width {size * pixel_size:g}: give "
            "it in the unit of detector_spacing."
        )

    flat_field, dark_field = _parse_references(flat, dark, detector_count)
    scan = ScanGeometry(
        angles=_parse_angles(angles),
        detector_count=int(detector_count),
        center=float(detector_count // 2 if center is None else center),
        size=int(size),
        axis_position=int(size) // 2,
        detector_pitch=pitch_at_axis / pixel_size,
        source_distance=(source_distance or math.inf) / pixel_size,
        support_radius=int(size) // 2 if circle else math.inf,
    )
    return Projection(
        scan,
        has_known_center=center is not None,
        pixel_size=pixel_size,
        flat=flat_field,
        dark=dark_field,
        nonnegative=nonnegative,
    )
