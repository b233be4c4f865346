"""Deblurring with a measured kernel, a computed point spread function (PSF), or an estimated kernel."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import io, operators
from .._doubts import ReconstructionWarning
from .._hypotheses import ToneCurve, is_blurred_in_linear_light
from ..api import detect_bayer_patterns
from ..blind import estimate_kernel
from ..io import Stack
from ..operators import ValidConvolution
from ._alpha import mark_missing
from ._array_solver import ArrayOutput, ArraySolver
from ._image_tasks import ImageTask
from ._options import DeblurOptions
from ._page_group import PageGroup
from ._results import PageMetrics
from ._srgb import SrgbCurve

_NANOMETERS_PER_MICROMETER = 1e3
_DEFAULT_PINHOLE_AIRY_UNITS = 1


def _select_for_channel[T](values: Sequence[T], group: PageGroup, option_name: str) -> T:
    """Return the element of `values` for the channel of `group`. A single element applies to all channels."""
    channel_count = group.stack.get_length("C")
    if len(values) == 1:
        return values[0]
    if len(values) != channel_count:
        raise ValueError(
            f"{option_name} has {len(values)} entries for {channel_count} channels: give one, or one each."
        )
    return values[group.stack.get_coordinate(group.page_indices[0], "C")]


def _read_kernels(options: DeblurOptions) -> list[tuple[NDArray[Any], tuple[float, ...] | None]]:
    """Return each channel's kernel from the files in `options`, with its voxel size if that covers all its axes."""
    kernels = []
    for path in options.kernel or ():
        channel_kernels, file_spacing = io.read_kernel(path, options.kernel_dataset)
        for kernel in channel_kernels:
            spacing = file_spacing[-kernel.ndim :] if file_spacing and len(file_spacing) >= kernel.ndim else None
            kernels.append((np.flip(kernel) if options.flip_kernel else kernel, spacing))
    return kernels


def _detect_linear_light(group: PageGroup, kernel: torch.Tensor) -> bool:
    """Return whether a page was blurred by the (h, w) `kernel` before it was encoded as sRGB."""
    curve = SrgbCurve.from_dtype(group.y.dtype)
    channels = np.atleast_3d(group.y)
    # The curve does not commute with an average of the channels. Green has the least noise.
    plane = mark_missing(channels[..., channels.shape[2] // 2].astype(np.float32), group.hidden_mask)
    tone_curve = ToneCurve(
        to_linear=lambda values: torch.from_numpy(curve.to_linear(values.numpy())),
        to_encoded=lambda values: torch.from_numpy(curve.to_encoded(values.numpy())),
    )
    return is_blurred_in_linear_light(torch.from_numpy(plane), kernel.cpu(), tone_curve)


class DeblurTask(ImageTask):
    """Deblurring with the kernels or the optics that the options specify."""

    options: DeblurOptions

    def __init__(self, options: DeblurOptions, solver: ArraySolver) -> None:
        super().__init__(options, solver)
        kernels = _read_kernels(options)
        self._kernels = [kernel for kernel, _ in kernels]
        # Measured kernels are cleaned once, and invalid ones are rejected before any input is read.
        self._measured_blurs = [operators.blur(kernel, "ZYX"[-kernel.ndim :], spacing) for kernel, spacing in kernels]
        self._get_optical_blur = functools.cache(self._compute_optical_blur)

    def get_spacing(self, stack: Stack) -> tuple[float, ...] | None:
        spacing = self.options.spacing
        if spacing is None:
            return stack.spacing
        return operators.validate_spacing(spacing, 2 if len(spacing) == 2 else 3)

    def select_depth_axis(self, stack: Stack) -> str:
        """Select Z; or, for a 3-D PSF, an unnamed axis if there is no Z."""
        options = self.options
        has_3d_kernel = any(kernel.ndim == 3 for kernel in self._kernels)
        if options.planes:
            if has_3d_kernel:
                raise ValueError("kernel is a volume, but planes (--planes) requires a 2-D kernel.")
            return ""
        has_3d_psf = has_3d_kernel or (options.psf is not None and len(options.spacing or ()) == 3)
        for axis in "Z" + io.UNNAMED_AXES if has_3d_psf else "Z":
            if stack.get_length(axis) > 1:
                return axis
        if has_3d_kernel:
            raise ValueError(f"kernel is a volume, but the image is {stack.axes}YX: name its depth, as in --axes ZYX.")
        return ""

    def _compute_optical_blur(self, wavelength_nm: float, spacing: tuple[float, ...]) -> ValidConvolution:
        """Return the blur of the microscope in the options, on a grid with `spacing` in micrometers."""
        options = self.options
        assert options.psf is not None
        psf = operators.psf(
            options.na,
            wavelength_nm / _NANOMETERS_PER_MICROMETER,
            spacing,
            kind=options.psf,
            index=options.index,
            pinhole=options.pinhole or _DEFAULT_PINHOLE_AIRY_UNITS,
        )
        return operators.blur(psf, "ZYX"[-psf.ndim :])

    def build_operator(self, group: PageGroup) -> ValidConvolution:
        spacing = self.get_spacing(group.stack)
        if self._measured_blurs:
            blur = _select_for_channel(self._measured_blurs, group, "kernel")
            resampled_blur: ValidConvolution = operators.bind_operator_axes(blur, None, spacing)
            return resampled_blur
        ndim = 3 if group.is_volume else 2
        if spacing is None or len(spacing) < ndim:
            element = "voxel" if group.is_volume else "pixel"
            raise ValueError(f"the file does not specify its {element} size: give spacing (--spacing), in micrometers.")
        wavelengths = self.options.wavelength or group.stack.wavelengths
        if not wavelengths:
            raise ValueError("the file does not specify its wavelength: give wavelength (--wavelength), in nanometers.")
        return self._get_optical_blur(_select_for_channel(wavelengths, group, "wavelength"), spacing[-ndim:])

    def require_tiling_support(self) -> None:
        if self.options.light == "linear":
            raise ValueError("light is 'linear', which is not supported for a volume that is solved in tiles.")

    def _find_mosaic_pattern(self, group: PageGroup) -> str | None:
        """Return the color pattern of a page that is the raw data of a color sensor, and None for any other."""
        mosaic = self.get_mosaic(group.stack)
        if mosaic != "auto":
            return mosaic
        if group.y.ndim != 2:
            return None
        return next(iter(detect_bayer_patterns(torch.from_numpy(group.y.astype(np.float32)))), None)

    def _should_use_linear_light(self, group: PageGroup, blur: ValidConvolution) -> bool:
        """Return whether to decode sRGB: as the options specify, or else as detected if the image is a photograph."""
        options = self.options
        if options.light is not None:
            return options.light == "linear"
        # Microscope files, photon counts, and signed or floating-point values are linear measurements.
        is_microscopy = group.stack.header is not None or group.is_volume or options.psf is not None
        if (
            is_microscopy
            or options.photons is not None
            or group.y.dtype.kind != "u"
            or self._find_mosaic_pattern(group)
        ):
            return False
        return _detect_linear_light(group, blur.filter[0, 0])

    def solve_group(self, group: PageGroup) -> ArrayOutput:
        blur = self.build_operator(group)
        in_linear_light = self._should_use_linear_light(group, blur)
        return self._solve_with_operator(blur, group, in_linear_light=in_linear_light)


class BlindDeblurTask(DeblurTask):
    """Deblurring with a kernel that is estimated from each page, optionally from an initial kernel."""

    supports_time_series = False

    def __init__(self, options: DeblurOptions, solver: ArraySolver) -> None:
        super().__init__(options, solver)
        if options.refine_kernel and [kernel.ndim for kernel in self._kernels] != [2]:
            raise ValueError("refine_kernel (--refine-kernel) requires exactly one 2-D kernel.")

    def select_depth_axis(self, stack: Stack) -> str:
        if stack.get_length("Z") > 1 and not self.options.planes:
            raise ValueError("the PSF of a volume cannot be estimated: give kernel (--kernel) or psf (--psf).")
        return ""

    def _estimate_kernel(
        self, group: PageGroup, initial_kernel: NDArray[Any] | None, *, in_linear_light: bool
    ) -> tuple[NDArray[Any], tuple[str, ...]]:
        """Return the kernel, which is 1 x 1 if none is found, and the messages of the estimator's warnings."""
        y = SrgbCurve.from_dtype(group.y.dtype).to_linear(group.y) if in_linear_light else group.y
        y = mark_missing(y, group.hidden_mask)
        if (pattern := self._find_mosaic_pattern(group)) is not None:
            y = self.solver.solve_array(operators.demosaicing(pattern), y, group.axes).x
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", ReconstructionWarning)
            kernel = estimate_kernel(y, self.options.kernel_size, initial_kernel, device=self.options.device)
        return np.asarray(kernel), tuple(str(warning.message) for warning in caught_warnings)

    def _build_unchanged_result(self, y: NDArray[Any], kernel: NDArray[Any], messages: tuple[str, ...]) -> ArrayOutput:
        """Return the input as the result, for an image that is sharp or that no kernel fits."""
        return ArrayOutput(
            x=y.astype(np.result_type(y, np.float32)),
            metrics=PageMetrics(sigma=0.0, iterations=0, converged=not messages, misfit=0.0),
            notes=("unchanged" if messages else "sharp already",),
            reconstruction_warnings=messages,
            std=np.zeros(y.shape, np.float32) if self.options.samples else None,
            kernel=kernel,
        )

    def solve_group(self, group: PageGroup) -> ArrayOutput:
        """Estimate the kernel in the stored values, and refine it in linear light if the blur occurred there."""
        light = self.options.light
        initial_kernel = self._kernels[0] if self._kernels else None
        kernel, messages = self._estimate_kernel(group, initial_kernel, in_linear_light=light == "linear")
        if kernel.size == 1:
            return self._build_unchanged_result(group.y, kernel, messages)
        in_linear_light = self._should_use_linear_light(group, operators.blur(kernel))
        if in_linear_light and light is None:
            refined_kernel, _ = self._estimate_kernel(group, kernel, in_linear_light=True)
            if refined_kernel.size > 1:
                kernel = refined_kernel
        result = self._solve_with_operator(operators.blur(kernel), group, in_linear_light=in_linear_light)
        kernel_note = f"estimated kernel {kernel.shape[0]} x {kernel.shape[1]}"
        return replace(result, kernel=kernel, notes=(*result.notes, kernel_note), reconstruction_warnings=messages)
