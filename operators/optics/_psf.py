"""The point spread function of a microscope, computed from its optical parameters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from deepinv.physics.generator import DiffractionBlurGenerator3D
from numpy.typing import NDArray
from scipy import ndimage, signal

# deepinv's diffraction model requires a pupil radius of at most this many cycles per sample.
_MAX_PUPIL_RADIUS = 0.25
# In pixels per axis.
_MAX_KERNEL_SIZE = 257
# In samples per axis. The maximum is exceeded only if the kernel itself has more samples.
_MIN_PUPIL_GRID_SIZE = 256
_MAX_PUPIL_GRID_SIZE = 512
# Default half-width of the kernel for each kind of microscope, in units of `wavelength / aperture`.
_LATERAL_RADIUS = {"widefield": 10, "confocal": 2.5}
# Default half-depth of the kernel, in units of `wavelength * index / aperture**2`.
_AXIAL_RADIUS = {"widefield": 12, "confocal": 4}
# Typical ratio of a fluorescent dye's excitation wavelength to its emission wavelength (the Stokes shift).
_EXCITATION_RATIO = 0.93
# Radius of the Airy disk, in units of `wavelength / aperture`.
_AIRY_RADIUS = 0.61
# Refractive indices of the immersion media.
_OIL_INDEX = 1.515
_WATER_INDEX = 1.33
_AIR_INDEX = 1.0
# An objective with a larger numerical aperture is assumed to use oil.
_MAX_WATER_APERTURE = 1.27


class _Objective(NamedTuple):
    """The numerical aperture of an objective, and the refractive index of its immersion medium."""

    aperture: float
    refractive_index: float


def _parse_positive_values(
    name: str, values: float | Sequence[float] | None, allowed_counts: tuple[int, ...]
) -> NDArray[np.float64]:
    """Convert the argument `name` to a 1-D array of positive, finite values whose length is in `allowed_counts`."""
    array = np.atleast_1d(np.asarray(np.nan if values is None else values, float))
    if array.ndim > 1 or len(array) not in allowed_counts or not (np.isfinite(array) & (array > 0)).all():
        expected = "a positive number" if allowed_counts == (1,) else "positive numbers for (Y, X) or (Z, Y, X)"
        raise ValueError(f"{name} is {values!r}, but must be {expected}.")
    return array


def _parse_positive_scalar(name: str, value: float | None) -> float:
    """Convert the argument `name` to one positive, finite number."""
    return float(_parse_positive_values(name, value, (1,))[0])


def _expand_to_axes(values: NDArray[np.float64], shape: Sequence[int] | None) -> NDArray[np.float64]:
    """Repeat a single value for (Y, X), and check that `shape`, if specified, has one valid length per axis."""
    values = np.resize(values, max(2, len(values)))
    if shape is not None and (len(shape) != len(values) or not all(0 < length <= _MAX_KERNEL_SIZE for length in shape)):
        raise ValueError(f"shape is {shape!r}, but must be {len(values)} integers from 1 to {_MAX_KERNEL_SIZE}.")
    return values


def _parse_objective(aperture: float, index: float | None) -> _Objective:
    """Validate the refractive `index`, or choose the usual immersion medium for the `aperture` if it is None."""
    if index is not None:
        refractive_index = _parse_positive_scalar("index", index)
    elif aperture > _MAX_WATER_APERTURE:
        refractive_index = _OIL_INDEX
    elif aperture >= _AIR_INDEX:
        refractive_index = _WATER_INDEX
    else:
        refractive_index = _AIR_INDEX
    if aperture >= refractive_index:
        raise ValueError(
            f"numerical_aperture is {aperture:g}, but must be below the refractive index, {refractive_index:g}."
        )
    return _Objective(aperture=aperture, refractive_index=refractive_index)


def _build_gaussian_psf(widths: NDArray[np.float64], shape: Sequence[int] | None) -> NDArray[np.float64]:
    """Sample a Gaussian with the standard deviations `widths`, in pixels, and normalize its sum to 1."""
    if shape is None:
        shape = [min(2 * math.ceil(4 * width) + 1, _MAX_KERNEL_SIZE) for width in widths]
    positions = np.ogrid[tuple(slice(-(length // 2), length - length // 2) for length in shape)]
    squared_distance = sum((position / width) ** 2 for position, width in zip(positions, widths, strict=True))
    kernel = np.asarray(np.exp(-squared_distance / 2))
    return kernel / float(kernel.sum())


def _compute_default_shape(
    kind: str, objective: _Objective, axial_step: float, lateral_step: float, rank: int
) -> list[int]:
    """Return the default odd kernel shape with `rank` axes, for a voxel whose steps are in wavelengths."""
    lateral_radius = _LATERAL_RADIUS[kind] / objective.aperture / lateral_step
    axial_radius = _AXIAL_RADIUS[kind] * objective.refractive_index / objective.aperture**2 / axial_step
    radii = [axial_radius, lateral_radius, lateral_radius][-rank:]
    return [2 * min(math.ceil(radius), _MAX_KERNEL_SIZE // 4) + 1 for radius in radii]


def _compute_intensity(
    shape: tuple[int, int, int], axial_step: float, lateral_step: float, objective: _Objective
) -> NDArray[np.float64]:
    """Compute the scalar diffraction pattern on an odd (Z, Y, X) grid whose steps are in wavelengths."""
    plane_count, width, _ = shape
    # The model is periodic, so its grid must contain the defocused cone of light.
    cone_slope = min(3, math.tan(math.asin(objective.aperture / objective.refractive_index)))
    cone_width = plane_count * axial_step / lateral_step * cone_slope
    required_size = max(2 * width, width + cone_width)
    grid_size = int(np.clip(required_size, _MIN_PUPIL_GRID_SIZE, max(_MAX_PUPIL_GRID_SIZE, width + 2))) // 2 * 2
    # The model distributes n planes over n steps, not over n - 1.
    plane_step = axial_step / lateral_step * (plane_count - 1) / plane_count
    generator = DiffractionBlurGenerator3D(
        shape,
        (4,),
        objective.aperture * lateral_step,
        objective.refractive_index * lateral_step,
        pupil_size=(grid_size, grid_size),
        stepz_pixel=plane_step,
    )
    intensity: NDArray[np.float64] = generator.step(coeff=torch.zeros(1, 1))["filter"][0, 0].double().numpy()
    return intensity


def _convolve_with_pinhole(intensity: NDArray[np.float64], radius: float) -> NDArray[np.float64]:
    """Convolve each plane of a (Z, Y, X) `intensity` with an antialiased disk whose `radius` is in samples."""
    offsets = np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    disk = (radius + 0.5 - np.hypot(offsets[:, None], offsets)).clip(0, 1)
    detected: NDArray[np.float64] = signal.fftconvolve(intensity, disk[None], "same").clip(0)
    return detected


def _integrate_over_pixels(intensity: NDArray[np.float64], oversampling: int) -> NDArray[np.float64]:
    """Integrate a laterally oversampled (Z, Y, X) `intensity` over the area of each pixel."""
    # These weights have the variance of a box that is one sample wide.
    for axis in (1, 2):
        intensity = ndimage.convolve1d(intensity, np.array([1, 22, 1]) / 24, axis)
    width = intensity.shape[1] // oversampling
    return np.asarray(intensity.reshape(len(intensity), width, oversampling, width, oversampling).sum((2, 4)))


def _build_diffraction_psf(
    shape: Sequence[int],
    objective: _Objective,
    *,
    axial_step: float,
    lateral_step: float,
    excitation_ratio: float,
    pinhole: float | None,
) -> NDArray[np.float64]:
    """Compute a normalized PSF for a voxel whose steps are in emission wavelengths.

    `excitation_ratio` is the excitation wavelength over the emission wavelength. `pinhole` is a diameter in Airy units
    for a confocal microscope, and None for a widefield microscope.
    """
    # An odd oversampling factor keeps a sample at the center of each pixel.
    oversampling = math.ceil(objective.aperture * lateral_step / min(excitation_ratio, 1) / _MAX_PUPIL_RADIUS) | 1
    volume_shape = (1, *shape)[-3:]
    plane_count = max(3, volume_shape[0] | 1)
    sample_count = oversampling * (max(volume_shape[1:]) | 1)
    fine_shape = (plane_count, sample_count, sample_count)
    fine_step = lateral_step / oversampling

    intensity = _compute_intensity(fine_shape, axial_step, fine_step, objective)
    if pinhole is not None:
        intensity = _convolve_with_pinhole(intensity, pinhole * _AIRY_RADIUS / objective.aperture / fine_step)
        intensity *= _compute_intensity(
            fine_shape, axial_step / excitation_ratio, fine_step / excitation_ratio, objective
        )
    kernel = _integrate_over_pixels(intensity, oversampling)

    window = []
    for computed_length, length in zip(kernel.shape, volume_shape, strict=True):
        start = computed_length // 2 - length // 2
        window.append(slice(start, start + length))
    kernel = kernel[tuple(window)]
    return np.asarray(kernel.reshape(shape) / float(kernel.sum()))


def psf(
    numerical_aperture: float | None = None,
    wavelength: float | None = None,
    spacing: float | Sequence[float] | None = None,
    *,
    index: float | None = None,
    kind: str = "widefield",
    pinhole: float = 1.0,
    excitation: float | None = None,
    sigma: float | Sequence[float] | None = None,
    shape: Sequence[int] | None = None,
) -> NDArray[np.float64]:
    """Compute the point spread function (PSF) of a microscope, or a Gaussian one, for use with `blur`.

    The model is scalar diffraction with no aberration, integrated over the area of each pixel. A confocal PSF is the
    excitation PSF times the convolution of the emission PSF with the pinhole. All lengths are in one unit of your
    choice.

    Args:
        numerical_aperture: Numerical aperture of the objective.
        wavelength: Vacuum wavelength of the recorded light.
        spacing: Voxel size `(Z, Y, X)`; or, for the focal plane only, pixel size `(Y, X)` or one number.
        index: Refractive index of the immersion medium. The default is that of air for a numerical aperture below 1,
            water (1.33) up to 1.27, and oil (1.515) above that.
        kind: `"widefield"` or `"confocal"`.
        pinhole: Pinhole diameter of a confocal microscope, in Airy units.
        excitation: Laser wavelength of a confocal microscope. The default is 0.93 times `wavelength`.
        sigma: Standard deviation of a Gaussian PSF, as one number or one per axis. It replaces `numerical_aperture`
            and `wavelength`. Without `spacing`, it is in pixels.
        shape: Shape of the result, at most 257 per axis. The default contains nearly all of a confocal spot, and the
            part of the widefield cones that is near the focus.

    Returns:
        An array of shape `(Z, Y, X)` or `(Y, X)`, with its peak at index `length // 2` of each axis and a sum of 1.

    Raises:
        ValueError: If a parameter is missing or not positive; if `sigma` is combined with `numerical_aperture` or
            `wavelength`; if `kind` or `shape` is invalid; if the numerical aperture is not below `index`; if the
            pixels are not square; or if `spacing` and `wavelength` appear to be in different units.
    """
    if sigma is not None:
        voxel_size = _parse_positive_values("spacing", 1 if spacing is None else spacing, (1, 2, 3))
        if numerical_aperture is not None or wavelength is not None:
            raise ValueError(
                f"sigma is {sigma!r}, numerical_aperture is {numerical_aperture!r} and wavelength is {wavelength!r}. "
                "Pass either sigma, for a Gaussian, or the other two."
            )
        allowed_counts = (1, 2, 3) if len(voxel_size) == 1 else (1, len(voxel_size))
        widths = _parse_positive_values("sigma", sigma, allowed_counts) / voxel_size
        return _build_gaussian_psf(_expand_to_axes(widths, shape), shape)

    voxel_size = _expand_to_axes(_parse_positive_values("spacing", spacing, (1, 2, 3)), shape)
    aperture = _parse_positive_scalar("numerical_aperture", numerical_aperture)
    emission = _parse_positive_scalar("wavelength", wavelength)
    objective = _parse_objective(aperture, index)
    if kind not in _LATERAL_RADIUS:
        raise ValueError(f"kind is {kind!r}, but must be 'widefield' or 'confocal'.")
    if abs(voxel_size[-1] / voxel_size[-2] - 1) > 0.01:
        raise ValueError(f"spacing is {spacing!r}, but the pixels must be square. The order is (Z, Y, X).")
    axial_step = float(voxel_size[0]) / emission
    lateral_step = float(voxel_size[-1]) / emission
    if not 0.02 < aperture * lateral_step < 4:
        raise ValueError(
            f"A pixel spacing of {voxel_size[-1]:g} is implausible for a wavelength of {emission:g}. "
            "Express both in one unit."
        )
    if shape is None:
        shape = _compute_default_shape(kind, objective, axial_step, lateral_step, len(voxel_size))
    if excitation is None:
        excitation = _EXCITATION_RATIO * emission
    return _build_diffraction_psf(
        shape,
        objective,
        axial_step=axial_step,
        lateral_step=lateral_step,
        excitation_ratio=_parse_positive_scalar("excitation", excitation) / emission,
        pinhole=_parse_positive_scalar("pinhole", pinhole) if kind == "confocal" else None,
    )
