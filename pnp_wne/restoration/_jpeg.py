"""Use the quantized coefficients of a JPEG input, where that is better than treating its artifacts as noise."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from deepinv.physics import Denoising, Physics
from numpy.typing import NDArray

from .. import io, operators
from ..api import parse_problem, solve
from ..planning import SolveOptions, analyze_problem, create_prior_loader
from ._array_solver import ArrayOutput, ArraySolver
from ._options import DeblurOptions, ImageOptions, UpscaleOptions
from ._page_group import PageGroup

_NOTE = "from the JPEG coefficients"
# Noise in the luma above both of these multiples has passed the quantization almost unchanged. It is then left to the
# estimators and priors for pixels, which also model the correlated noise of cameras.
_MAX_NOISE_TO_QUANTIZATION_ERROR_RATIO = 2
_MAX_NOISE_TO_STEP_RATIO = 0.8
# That step is the mean over this many of the lowest frequencies along each axis.
_LOW_FREQUENCY_COUNT = 3
# Between these steps, about qualities 88 and 55, the quantization keeps the low-frequency color noise of a camera, but
# hides it from the estimator for coefficients. The pixels are then used if they look noisier than this multiple of the
# quantization error.
_CAMERA_NOISE_STEP_RANGE = (3.2, 12)
_MAX_PIXEL_NOISE_TO_QUANTIZATION_ERROR_RATIO = 1.5


class _RemainingError(NamedTuple):
    """The white noise that stands for the error of a restored JPEG: `factor * quantization error + level`."""

    factor: float
    level: float


# In 8-bit levels, fitted on training images. The error has low frequencies, which deconvolution relies on most.
_REMAINING_ERRORS: dict[type[ImageOptions], _RemainingError] = {
    UpscaleOptions: _RemainingError(factor=1, level=0.3),
    DeblurOptions: _RemainingError(factor=2, level=1.7),
}


class _JpegInput(NamedTuple):
    """A JPEG file with the levels of its errors, in 8-bit levels.

    Attributes:
        measurement: The operator and the decoded image.
        sigma: The specified or estimated noise before the compression.
        quantization_error: The expected RMS error of the decoded luma.
    """

    measurement: io.JpegMeasurement
    sigma: float
    quantization_error: float


def _supports_options(options: ImageOptions) -> bool:
    """Test whether the task gains from the coefficients, and no option describes the decoded pixels instead."""
    if options.denoiser or options.sigma_map or options.photons or options.pattern not in (None, "none"):
        return False
    if type(options) in _REMAINING_ERRORS:
        return options.sigma is None
    return type(options) is ImageOptions and options.method in ("auto", "admm")


@torch.no_grad()
def _estimate_sigma(operator: Physics, y: NDArray[Any], options: ImageOptions) -> float:
    """Return the RMS noise level that `solve` would estimate, to a hundredth of an 8-bit level."""
    problem, _ = parse_problem(operator, y, None, SolveOptions(device=options.device, mosaic=None))
    analysis = analyze_problem(problem, create_prior_loader(problem)).analysis
    return round(float(analysis.problem.denormalize_sigma(analysis.precision.rms_sigma).square().mean().sqrt()), 2)


def _read_input(group: PageGroup, options: ImageOptions) -> _JpegInput | None:
    """Read the coefficients, or return None if there are none or the noise dominates the quantization."""
    if group.stack.jpeg_path is None or not _supports_options(options):
        return None
    try:
        measurement = io.read_jpeg(group.stack.jpeg_path)
    except ValueError:
        # The pixels have been decoded, so this is a valid file of another color space, such as CMYK.
        return None
    y = torch.from_numpy(np.atleast_3d(measurement.y)).permute(2, 0, 1)[None]
    operator = operators.JpegOperator(measurement.operator, y, y)
    quantization_error = float(operators.estimate_quantization_error(operator))
    step = float(operator.steps[0, :_LOW_FREQUENCY_COUNT, :_LOW_FREQUENCY_COUNT].mean())
    min_step, max_step = _CAMERA_NOISE_STEP_RANGE
    may_hide_camera_noise = y.shape[1] == 3 and min_step < step < max_step
    if may_hide_camera_noise and options.sigma is None and type(options) is ImageOptions:
        pixel_sigma = _estimate_sigma(Denoising(), group.y, options)
        if pixel_sigma > _MAX_PIXEL_NOISE_TO_QUANTIZATION_ERROR_RATIO * quantization_error:
            return None
    sigma = _estimate_sigma(measurement.operator, measurement.y, options) if options.sigma is None else options.sigma
    luma_sigma = sigma * operator.transform.compute_noise_gains(y.shape[1])[0]
    if luma_sigma > max(_MAX_NOISE_TO_QUANTIZATION_ERROR_RATIO * quantization_error, _MAX_NOISE_TO_STEP_RATIO * step):
        return None
    return _JpegInput(measurement=measurement, sigma=sigma, quantization_error=quantization_error)


def restore_jpeg(
    solver: ArraySolver, options: ImageOptions, operator: Physics, group: PageGroup, *, in_linear_light: bool
) -> ArrayOutput | None:
    """Denoise, upscale or deblur a JPEG file from its coefficients.

    Upscaling and deblurring first remove the compression artifacts, and then solve with the remaining error as noise.

    Args:
        solver: The solver that all files share.
        options: The options of the task.
        operator: The task's forward operator.
        group: The page.
        in_linear_light: As in `ArraySolver.solve_array`.

    Returns:
        The result in the orientation of `group`; or None if the page is to be solved from its pixels.
    """
    jpeg = _read_input(group, options)
    if jpeg is None:
        return None
    measurement = jpeg.measurement
    remaining_error = _REMAINING_ERRORS.get(type(options))
    if remaining_error is None:
        result = solver.solve_array(measurement.operator, measurement.y, group.axes, file_sigma=np.array(jpeg.sigma))
        result = result.transform_images(measurement.orient_image)
    else:
        restored = solve(
            measurement.operator,
            measurement.y,
            sigma=jpeg.sigma,
            quality=options.quality,
            device=options.device,
            precision=options.precision,
            progress=options.progress,
        )
        # The type determines the sRGB curve.
        y = measurement.orient_image(restored.x).round().astype(group.y.dtype)
        # The estimate includes the error of the kernel.
        sigma = max(
            remaining_error.factor * jpeg.quantization_error + remaining_error.level,
            _estimate_sigma(operator, y, options),
        )
        result = solver.solve_array(
            operator, y, group.axes, file_sigma=np.array(sigma), in_linear_light=in_linear_light
        )
    return replace(result, notes=(*result.notes, _NOTE))
