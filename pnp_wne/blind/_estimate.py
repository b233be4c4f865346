"""The entry point `estimate_kernel`: input validation, normalization, and acceptance of the fitted kernel."""

import warnings
from numbers import Integral
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .. import operators
from .._doubts import ReconstructionWarning
from ..operators import PHOTO_STD, Axes, as_tensor, estimate_noise_floor
from ..planning import select_device
from ._patches import IMAGE_TO_KERNEL_SIZE_RATIO, select_edge_patches
from ._pyramid import ALL_EDGES, STRONG_EDGES, fit_kernel_coarse_to_fine
from ._selection import select_kernel
from ._validation import measure_blur_coverage

# All sizes are heights and widths in pixels.
_MIN_IMAGE_SIZE = 48
_MIN_KERNEL_SIZE = 3
_MAX_KERNEL_SIZE = 201
_MIN_DEFAULT_KERNEL_SIZE = 15
_MAX_DEFAULT_KERNEL_SIZE = 101
# By default a refined kernel may be this much larger than the initial one.
_MAX_KERNEL_GROWTH = 6

# These quantiles of the intensity are mapped to 0 and 1. They are computed from approximately this many pixels.
_INTENSITY_QUANTILES = (0.002, 0.998)
_QUANTILE_SAMPLE_COUNT = 1_000_000
# After that mapping, an image with no more than this standard deviation is constant.
_MAX_CONSTANT_IMAGE_STD = 1e-6

_NO_KERNEL_MESSAGE = (
    "No single kernel fits the whole image y, so the returned kernel is the identity. The image has too few edges, "
    "or its blur varies in space, as with a moving subject or a limited depth of field."
)


def _convert_to_grayscale(y: ArrayLike | Tensor) -> Tensor:
    """Validate `y` and average its channels, which gives a float64 image (H, W)."""
    image = as_tensor(y, "image y").detach()
    if not isinstance(y, Tensor) or image.ndim == 2:
        image = Axes.from_letters(None, tuple(image.shape), "image y").to_batch(image)
    if image.is_complex() or image.ndim != 4 or len(image) != 1:
        raise ValueError(
            f"y has dtype {image.dtype} and shape {tuple(image.shape)}; estimate_kernel requires one real image. "
            "Pass a tensor with shape (1, C, H, W)."
        )
    if min(image.shape[2:]) < _MIN_IMAGE_SIZE:
        raise ValueError(
            f"y has spatial shape {tuple(image.shape[2:])}; estimate_kernel requires a height and width of at least "
            f"{_MIN_IMAGE_SIZE} pixels."
        )
    return image[0].mean(0, dtype=torch.float64)


def _normalize_intensity(image: Tensor) -> Tensor:
    """Map the intensities of `image` (H, W) to approximately [0, 1] in float32, and interpolate its outliers.

    Hot pixels and no-data values must determine neither the scale nor the edges.
    """
    is_finite = image.isfinite()
    if not is_finite.any():
        raise ValueError("y contains only NaN or infinite values.")
    finite_values = image[is_finite]
    stride = len(finite_values) // _QUANTILE_SAMPLE_COUNT | 1
    low, high = finite_values[::stride].quantile(image.new_tensor(_INTENSITY_QUANTILES))

    is_valid = is_finite & (image > 2 * low - high) & (image < 2 * high - low)
    intensity_range = torch.where(high > low, high - low, 1)
    normalized = torch.where(is_valid, (image - low) / intensity_range, 0).float()
    if is_valid.all():
        return normalized
    return operators.fill_by_pyramid(normalized[None, None], is_valid.float()[None, None])[0, 0]


def _parse_initial_kernel(start: ArrayLike | Tensor) -> Tensor:
    """Convert `start` to a nonnegative kernel (h, w), averaged over its channels."""
    kernel: Tensor = operators.blur(start).filter.mean((0, 1)).relu()
    if kernel.ndim != 2:
        raise ValueError(f"start is a volume of shape {tuple(kernel.shape)}; pass a 2-D kernel.")
    return kernel


def _resolve_max_kernel_size(size: int | None, initial_kernel: Tensor | None, image_shape: tuple[int, ...]) -> int:
    """Validate `size` or choose its default, and round it down to an odd integer."""
    size_limit = min(_MAX_KERNEL_SIZE, min(image_shape) // 3)
    if size is None:
        if initial_kernel is None:
            size = min(image_shape) // IMAGE_TO_KERNEL_SIZE_RATIO
            size = min(_MAX_DEFAULT_KERNEL_SIZE, max(_MIN_DEFAULT_KERNEL_SIZE, size))
        else:
            size = max(initial_kernel.shape) + _MAX_KERNEL_GROWTH
        size = min(size, size_limit)
    if not isinstance(size, Integral) or not _MIN_KERNEL_SIZE <= size <= size_limit:
        raise ValueError(
            f"size is {size!r}; for an image of shape {image_shape}, pass an integer from {_MIN_KERNEL_SIZE} to "
            f"{size_limit}."
        )
    return (int(size) - 1) | 1


def _fit_and_validate_kernel(image: Tensor, size: int | None, initial_kernel: Tensor | None) -> Tensor:
    """Fit a kernel to a normalized `image` (H, W), or return the identity if none explains the whole image."""
    max_size = _resolve_max_kernel_size(size, initial_kernel, tuple(image.shape))
    identity = image.new_ones(1, 1)
    patches = select_edge_patches(image, max_size)
    patch_std = patches.std()
    if patch_std <= _MAX_CONSTANT_IMAGE_STD:
        return identity

    scale = PHOTO_STD / patch_std
    patches = (patches - patches.mean()) * scale
    sigma = float(estimate_noise_floor(patches[:1], torch.ones_like(patches[:1])))
    image = (image - image.mean()) * scale
    if initial_kernel is None:
        fits = [fit_kernel_coarse_to_fine(patches, max_size, sigma, None, edges) for edges in (ALL_EDGES, STRONG_EDGES)]
        kernel = select_kernel(image, patches, fits, max_size)
    else:
        fits = [fit_kernel_coarse_to_fine(patches, max_size, sigma, initial_kernel, ALL_EDGES)]
        kernel = fits[0]

    coverage = measure_blur_coverage(image, fits[0] if kernel is None else kernel, sigma)
    if kernel is not None and not coverage.has_sharp_regions:
        return kernel
    if coverage.has_blurred_regions or not coverage.has_sharp_regions:
        # The caller is above this function, `estimate_kernel`, and the wrapper of `torch.no_grad`.
        warnings.warn(_NO_KERNEL_MESSAGE, ReconstructionWarning, stacklevel=4)
    return identity


@overload
def estimate_kernel(
    y: Tensor,
    size: int | None = None,
    start: ArrayLike | Tensor | None = None,
    *,
    device: torch.device | str | None = None,
) -> Tensor: ...


@overload
def estimate_kernel(
    y: ArrayLike,
    size: int | None = None,
    start: ArrayLike | Tensor | None = None,
    *,
    device: torch.device | str | None = None,
) -> NDArray[np.float64]: ...


@torch.no_grad()
def estimate_kernel(
    y: ArrayLike | Tensor,
    size: int | None = None,
    start: ArrayLike | Tensor | None = None,
    *,
    device: torch.device | str | None = None,
) -> NDArray[np.float64] | Tensor:
    """Estimate the spatially invariant blur kernel `k` of an image `y = k * x + n`, for use with `operators.blur`.

    The candidates are a Gaussian and a defocus disk, fitted to the power spectrum, and two free-form kernels, fitted
    to a latent image with an L0 penalty on its gradients (Xu et al., CVPR 2013). The one that best predicts held-out
    data is returned. The data does not determine the kernel's position, so its origin is the center of its support.

    Args:
        y: Image in any units: an array of shape (H, W) or (H, W, C), or a tensor of shape (1, C, H, W). Non-finite
            values and extreme outliers are ignored.
        size: Maximum height and width of the kernel in pixels, at most 201 and a third of the image's shorter axis.
            The default is a seventh of that axis, limited to the range 15 to 101; with `start`, it is the size of
            `start` plus 6.
        start: Approximate 2-D kernel to refine. No other candidate is then considered.
        device: Device for the computation. The default is a GPU if one is available.

    Returns:
        The kernel, nonnegative and summing to 1: a tensor of shape (1, 1, h, w) if `y` is a tensor, and otherwise an
        array of shape (h, w). It is the 1 x 1 identity if the image is sharp or if no single kernel fits it.

    Raises:
        ValueError: `y` is not one real image of at least 48 x 48 pixels with a finite value, `size` is out of range,
            or `start` is not a 2-D kernel.

    Warns:
        ReconstructionWarning: No single kernel fits the whole image.
    """
    image = _normalize_intensity(_convert_to_grayscale(y))
    image = image.to(operators.get_float64_device(select_device(y, device)))
    initial_kernel = None if start is None else _parse_initial_kernel(start).to(image)
    kernel = _fit_and_validate_kernel(image, size, initial_kernel)
    if isinstance(y, Tensor):
        return kernel[None, None].to(y.device)
    return kernel.numpy(force=True).astype(np.float64)
