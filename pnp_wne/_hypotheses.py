"""One score for competing models of a blurred image: the error with which each predicts held-out data.

The image `y`, whose noise has the variance `sigma^2`, is split into `y + s n` and `y - (sigma^2 / s) n`, where `n` is
white noise of unit variance. The two have independent noise (recorrupted-to-recorrupted). Each model reconstructs the
scene from the first with the bundled prior, and predicts the second. A wrong kernel or tone curve needs a scene with
ringing, which the prior removes; too narrow a kernel passes too much of the added noise. Both raise the error.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import signal
from torch import Tensor
from torch.nn import functional

from .operators import (
    PHOTO_STD,
    Convolution,
    Space,
    divide_or_zero,
    estimate_noise_floor,
    fill_by_pyramid,
    solve_conjugate_gradient,
)
from .priors import resolve_prior

MIN_SIGNIFICANCE = 1.5
"""The value of `compute_significance` above which an alternative replaces the simpler or the specified model."""

# In pixels per axis.
_MIN_CROP_SIZE = 32
_CROP_SIZE = 112
_CROP_TO_KERNEL_RATIO = 3
# A kernel whose correlation with its rotated version is higher gives nearly the same result either way.
_MAX_SYMMETRY = 0.98
# Noise levels are in units in which the image has the standard deviation `PHOTO_STD`.
_MIN_ADDED_SIGMA = 0.02
# The denoiser's level falls from the first value to this multiple of the total noise.
_INITIAL_DENOISER_SIGMA = 0.12
_FINAL_DENOISER_SIGMA_RATIO = 1.5
_STEP_COUNT = 4
_INNER_STEP_COUNT = 8
_PRIOR_WEIGHT = 0.5
# The step of the central difference of a tone curve.
_SLOPE_STEP = 0.02
# Errors are correlated over about this many pixels, so each block of this size counts as one observation.
_BLOCK_SIZE = 8
# These quantiles bound the range of the scene. A pixel beyond it by more than that range is an outlier.
_RANGE_QUANTILES = (0.01, 0.99)


class ToneCurve(NamedTuple):
    """The pointwise maps between the values of an image and the linear light on which a blur acts."""

    to_linear: Callable[[Tensor], Tensor]
    to_encoded: Callable[[Tensor], Tensor]


def _normalize_curve(curve: ToneCurve, mean: Tensor, scale: Tensor) -> ToneCurve:
    """Return `curve` for encoded values from which `mean` is subtracted, and which are then divided by `scale`."""
    return ToneCurve(
        to_linear=lambda values: curve.to_linear(mean + scale * values).float(),
        to_encoded=lambda light: ((curve.to_encoded(light) - mean) / scale).float(),
    )


class _ForwardModel(NamedTuple):
    """A batch of blurs whose kernels sum to 1, their tone curve if any, and the 0 or 1 weight of each measurement."""

    convolution: Convolution
    curve: ToneCurve | None
    weights: Tensor

    def predict_data(self, x: Tensor) -> Tensor:
        """Return the noiseless data of the images `x`."""
        if self.curve is None:
            return self.convolution.operator_norm * self.convolution.forward(x)
        light = self.convolution.operator_norm * self.convolution.forward(self.curve.to_linear(x))
        return self.curve.to_encoded(light)

    def _compute_slope(self, values: Tensor) -> Tensor:
        """Return the derivative of linear light with respect to encoded `values`, up to a constant factor."""
        if self.curve is None:
            return values.new_ones(())
        return self.curve.to_linear(values + _SLOPE_STEP) - self.curve.to_linear(values - _SLOPE_STEP)

    def fit_data(self, x: Tensor, y: Tensor, ridge: float) -> Tensor:
        """Take the Gauss-Newton step `x + J' (J J' + ridge)^-1 (y - predict_data(x))`, with the Jacobian `J` at `x`."""
        prediction = self.predict_data(x)
        image_slope = self._compute_slope(x)
        data_slope = self.weights * self.convolution.operator_norm / self._compute_slope(prediction)

        def apply_adjoint(values: Tensor) -> Tensor:
            return image_slope * self.convolution.adjoint(data_slope * values)

        def apply_matrix(values: Tensor) -> Tensor:
            return data_slope * self.convolution.forward(image_slope * apply_adjoint(values)) + ridge * values

        dual = solve_conjugate_gradient(apply_matrix, self.weights * (y - prediction), _INNER_STEP_COUNT)
        return x + apply_adjoint(dual.x)


def _find_valid_pixels(image: Tensor) -> Tensor:
    """Return the mask of the finite pixels of `image` that are not outliers."""
    low, high = image.where(image.isfinite(), torch.nan).nanquantile(image.new_tensor(_RANGE_QUANTILES))
    is_in_range: Tensor = (image >= 2 * low - high) & (image <= 2 * high - low)
    return is_in_range


def select_detailed_crop(image: Tensor, size: int) -> Tensor:
    """Crop the square of an image that has the most edges.

    Args:
        image: Shape (H, W). Non-finite pixels count as flat.
        size: Maximum height and width of the result, in pixels.

    Returns:
        A view of `image`.
    """
    height, width = (min(size, length) for length in image.shape)
    window = (height // _BLOCK_SIZE - 1, width // _BLOCK_SIZE - 1)
    if min(window) < 1:
        return image[:height, :width]
    cells = functional.avg_pool2d(image[None], _BLOCK_SIZE)[0]
    # The square root favors many edges over one lamp or defect.
    edges = (cells.diff(1, 0)[:, 1:].abs() + cells.diff(1, 1)[1:].abs()).nan_to_num(0, 0, 0).sqrt()
    totals = functional.avg_pool2d(edges[None], window, 1)[0]
    row, column = divmod(int(totals.argmax()), totals.shape[1])
    top = min(row * _BLOCK_SIZE, image.shape[0] - height)
    left = min(column * _BLOCK_SIZE, image.shape[1] - width)
    return image[top : top + height, left : left + width]


def _stack_kernels(kernels: Sequence[Tensor]) -> Tensor:
    """Pad (h, w) kernels around their origins to one odd size, and normalize them. The result is (N, 1, h, w)."""
    radii = np.max([kernel.shape for kernel in kernels], axis=0) // 2
    padded = []
    for kernel in kernels:
        top, left = (radii - np.array(kernel.shape) // 2).tolist()
        bottom, right = (2 * radii + 1 - kernel.shape - (top, left)).tolist()
        padded.append(functional.pad(kernel / kernel.sum(), (left, right, top, bottom)))
    return torch.stack(padded)[:, None]


@torch.no_grad()
def compute_prediction_errors(image: Tensor, kernels: Sequence[Tensor], curve: ToneCurve | None = None) -> Tensor:
    """Score models `y = to_encoded(kernel * to_linear(x)) + noise` of one image. Calls share their random numbers.

    Args:
        image: The blurred image `y` in any units, shape (H, W). Non-finite pixels and extreme outliers are ignored.
        kernels: The kernel of each model, shape (h, w), with its origin at index `length // 2`.
        curve: The tone curve of all these models, or None if the blur acts on the values of `image`.

    Returns:
        The variance of each model's prediction error in each block of pixels, relative to that of the noise in the
        data that it saw. Shape (N, rows, columns).
    """
    is_valid = _find_valid_pixels(image)[None, None]
    mean = image[is_valid[0, 0]].mean()
    scale = image[is_valid[0, 0]].std() / PHOTO_STD
    y = divide_or_zero(image - mean, scale).float().where(is_valid, 0)
    weights = is_valid.float()
    sigma = estimate_noise_floor(y[0], weights[0]).nan_to_num(posinf=0)
    added_sigma = sigma.clamp_min(_MIN_ADDED_SIGMA)
    total_sigma = added_sigma.hypot(sigma)
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    training_data = y + added_sigma * noise
    held_out_data = y - sigma.square() / added_sigma * noise

    kernel = _stack_kernels(kernels).to(y)
    row_margin, column_margin = (length // 2 for length in kernel.shape[2:])
    x = fill_by_pyramid(training_data * weights, weights)
    x = functional.pad(x, (column_margin, column_margin, row_margin, row_margin), "replicate")
    x = x.expand(len(kernels), -1, -1, -1)
    space = Space(1, tuple(x.shape[2:]))
    if curve is not None:
        curve = _normalize_curve(curve, mean, scale)
    model = _ForwardModel(Convolution(kernel, space, factor=1, periodic=False, like=x), curve, weights)
    prior = resolve_prior(None, space, y.device, use_half_precision=True)

    final_sigma = _FINAL_DENOISER_SIGMA_RATIO * float(total_sigma)
    for step, level in enumerate(np.geomspace(max(_INITIAL_DENOISER_SIGMA, final_sigma), final_sigma, _STEP_COUNT)):
        x = model.fit_data(x, training_data, float(_PRIOR_WEIGHT * (total_sigma / level) ** 2))
        flipped_axes = (2, 3) if step % 2 else ()
        x = prior(x.flip(flipped_axes), x.new_full((len(x), 1, 1, 1), level)).flip(flipped_axes)
    errors = ((held_out_data - model.predict_data(x)) * weights / total_sigma)[:, 0]
    # In 16 bits the prior has a slight error of gain. It would dominate the means of bright and dark blocks.
    return functional.avg_pool2d(errors.square(), _BLOCK_SIZE) - functional.avg_pool2d(errors, _BLOCK_SIZE).square()


def compute_significance(errors: Tensor, alternative_errors: Tensor) -> float:
    """Return by how many standard errors a model predicts better than an alternative, in a paired test over blocks.

    Args:
        errors: One model's entry in the result of `compute_prediction_errors`.
        alternative_errors: The alternative's entry, for the same image.

    Returns:
        The statistic, which is negative if the alternative is better and zero if the two are equal.
    """
    differences = alternative_errors - errors
    return float(divide_or_zero(differences.sum(), differences.norm()))


def compute_symmetry(kernel: Tensor) -> float:
    """Return the correlation of an (h, w) kernel with its version rotated by 180 degrees, at the best shift."""
    values = kernel.double().numpy(force=True)
    return float(signal.fftconvolve(values, values).max() / np.square(values).sum())


def crop_for_kernels(image: Tensor, kernels: Sequence[Tensor], size: int = _CROP_SIZE) -> Tensor | None:
    """Select the region of an image on which to compare kernels.

    Args:
        image: Shape (H, W), with NaN at missing pixels.
        kernels: The kernels, each of shape (h, w).
        size: The height and width of the region, unless a kernel needs more.

    Returns:
        The region with the most edges; None if that is too small, constant or mostly missing.
    """
    max_length = max(max(kernel.shape) for kernel in kernels)
    crop = select_detailed_crop(image, max(size, _CROP_TO_KERNEL_RATIO * max_length))
    values = crop[_find_valid_pixels(crop)]
    if min(crop.shape) < _MIN_CROP_SIZE or len(values) < crop.numel() / 2 or values.min() == values.max():
        return None
    return crop


def is_blurred_in_linear_light(image: Tensor, kernel: Tensor, curve: ToneCurve) -> bool:
    """Decide whether a blur acted on linear light, or on the values that an image stores.

    Args:
        image: One channel as it is stored, shape (H, W), with NaN at missing pixels.
        kernel: The blur kernel, shape (h, w).
        curve: The tone curve that the image may have.

    Returns:
        True if linear light predicts significantly better. Where neither does, the choice matters little.
    """
    crop = crop_for_kernels(image, [kernel])
    if crop is None:
        return False
    (linear_errors,) = compute_prediction_errors(crop, [kernel], curve)
    (stored_errors,) = compute_prediction_errors(crop, [kernel])
    return compute_significance(linear_errors, stored_errors) > MIN_SIGNIFICANCE


def is_kernel_flipped(image: Tensor, kernel: Tensor) -> bool:
    """Decide whether a blur kernel is rotated by 180 degrees.

    Args:
        image: The blurred image, shape (H, W), with NaN at missing pixels.
        kernel: The specified kernel, shape (h, w).

    Returns:
        True if the rotated kernel differs from it by more than a shift, and predicts significantly better.
    """
    if compute_symmetry(kernel) > _MAX_SYMMETRY:
        return False
    crop = crop_for_kernels(image, [kernel])
    if crop is None:
        return False
    errors, flipped_errors = compute_prediction_errors(crop, [kernel, kernel.flip(0, 1)])
    return compute_significance(flipped_errors, errors) > MIN_SIGNIFICANCE
