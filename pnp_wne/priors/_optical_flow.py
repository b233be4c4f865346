"""Dense optical flow between noisy frames, by a pyramidal Lucas-Kanade method with a significance test.

A flow has the shape (N, 2, h, w), with the column component first, in the coordinates of `grid_sample`: the image spans
[-1, 1] on both axes. It therefore applies to images of any resolution.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..operators import divide_or_zero

# The pyramid ends before its shorter side falls below this many pixels.
_MIN_PYRAMID_LENGTH = 12
_ITERATIONS_PER_COARSE_LEVEL = 2
# The flow has one vector for each square cell of this many pixels.
_CELL_LENGTH = 4
# Each update is estimated over the whole image, and then over windows of cells of these lengths.
_WINDOW_CELL_LENGTHS = (4, 2, 1)
# The sum of the weights of `blur_binomial` if its central weight were 1.
_WINDOW_CELL_COUNT = 4
# The prior standard deviation of one update, in pixels of its pyramid level.
_UPDATE_STD = 0.7
# An update is discarded below this chi-squared value, so that noise does not move a static scene.
_MIN_CHI_SQUARED = 0.7


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resample (N, C, H, W) `images` to `size`, by averaging areas to shrink them and bilinearly to enlarge them."""
    if tuple(size) == images.shape[-2:]:
        return images
    if size[0] > images.shape[-2] or size[1] > images.shape[-1]:
        return functional.interpolate(images, tuple(size), mode="bilinear")
    return functional.adaptive_avg_pool2d(images, (size[0], size[1]))


def shrink_images(images: Tensor, factor: int) -> Tensor:
    """Average (N, C, H, W) `images` over blocks of about `factor` x `factor` pixels."""
    return resize_images(images, [math.ceil(length / factor) for length in images.shape[-2:]])


def blur_binomial(images: Tensor) -> Tensor:
    """Filter (N, C, H, W) `images` with `[1, 2, 1] / 4` along both axes, repeating the edge values."""
    images = functional.pad(images, [1] * 4, mode="replicate")
    for _ in range(2):
        images = images[..., 1:, :] + images[..., :-1, :]
        images = images[..., 1:] + images[..., :-1]
    return images / 16


def _build_sampling_grid(flow: Tensor, size: Sequence[int]) -> Tensor:
    """Return the positions `p + flow(p)` on a grid of the given `size`, shape (N, 2, H, W)."""
    rows, columns = ((2 * torch.arange(length).to(flow) + 1) / length - 1 for length in size)
    return resize_images(flow, size) + torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def warp_images(images: Tensor, flow: Tensor, mode: str = "bicubic") -> Tensor:
    """Sample images at `p + flow(p)`.

    Args:
        images: Shape (N, C, H, W).
        flow: Shape (N, 2, h, w).
        mode: The interpolation, as in `grid_sample`.

    Returns:
        The warped images, with the shape of `images`. Positions outside them take the nearest edge value.
    """
    grid = _build_sampling_grid(flow, images.shape[-2:]).movedim(1, -1)
    return functional.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def compute_overlap(flow: Tensor, size: Sequence[int]) -> Tensor:
    """Return 1 where `p + flow(p)` lies inside the image and 0 elsewhere, shape (N, 1, *size)."""
    return (_build_sampling_grid(flow, size).abs().amax(1, keepdim=True) < 1).to(flow)


def compose_flows(first: Tensor, second: Tensor) -> Tensor:
    """Return the flow that follows `first`, and then `second` from where that ends."""
    return first + warp_images(second, first, "bilinear")


def invert_flow(flow: Tensor) -> Tensor:
    """Approximate the flow in the opposite direction, by one fixed-point iteration."""
    return -warp_images(flow, -flow, "bilinear")


def _compute_cell_moments(reference: Tensor, warped: Tensor, noise_variance: Tensor, overlap: Tensor) -> Tensor:
    """Return the normal equations `M u = b` of each cell, as the channels Mxx, Mxy, Myy, bx and by.

    A cell is weighted by its inverse residual variance, so one that changes for another reason has little influence.
    """
    mean = functional.pad(reference + warped, [1] * 4, mode="replicate") / 4
    x_gradient = mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]
    y_gradient = mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]
    residual = reference - warped
    residual = residual - residual.mean((2, 3), keepdim=True)
    factor_pairs = (
        (x_gradient, x_gradient),
        (x_gradient, y_gradient),
        (y_gradient, y_gradient),
        (x_gradient, residual),
        (y_gradient, residual),
        (residual, residual),
    )
    products = [shrink_images(first * second, _CELL_LENGTH).mean(1, keepdim=True) for first, second in factor_pairs]
    variance = blur_binomial(products.pop()).maximum(noise_variance)
    sample_count = reference.shape[1] * _CELL_LENGTH**2
    return torch.cat(products, 1) * divide_or_zero(sample_count * overlap, variance)


def _solve_significant_update(moments: Tensor) -> Tensor:
    """Solve the 2 x 2 systems `moments` under a Gaussian prior, and shrink each solution by its significance."""
    xx, xy, yy, x_target, y_target = moments.split(1, dim=1)
    xx = xx + _UPDATE_STD**-2
    yy = yy + _UPDATE_STD**-2
    # Rounding can make the determinant of a nearly singular matrix smaller than the prior allows.
    determinant = (xx * yy - xy.square()).maximum((xx + yy) * _UPDATE_STD**-2 / 2)
    x_update = (yy * x_target - xy * y_target) / determinant
    y_update = (xx * y_target - xy * x_target) / determinant
    chi_squared = blur_binomial(x_update * x_target + y_update * y_target)
    return torch.cat([x_update, y_update], 1) * (1 - _MIN_CHI_SQUARED / chi_squared.clamp_min(_MIN_CHI_SQUARED))


def _estimate_update(moments: Tensor) -> Tensor:
    """Estimate a displacement in pixels for each cell. Each smaller window corrects the result of the larger ones."""
    cell_grid = moments.shape[-2:]
    matrix = moments[:, :3]
    update = _solve_significant_update(moments.sum((2, 3), keepdim=True)).expand(-1, -1, *cell_grid)
    for length in _WINDOW_CELL_LENGTHS:
        target = moments[:, 3:] - matrix[:, :2] * update[:, :1] - matrix[:, 1:] * update[:, 1:]
        window_means = blur_binomial(shrink_images(torch.cat([matrix, target], 1), length))
        correction = _solve_significant_update(_WINDOW_CELL_COUNT * length**2 * window_means)
        update = update + resize_images(correction, cell_grid)
    return update


def refine_flow(references: Tensor, moved: Tensor, noise_variance: Tensor, flow: Tensor) -> Tensor:
    """Take one Gauss-Newton step from `flow`, at the resolution of the images. See `estimate_flow`."""
    height, width = references.shape[-2:]
    cell_grid = [math.ceil(length / _CELL_LENGTH) for length in (height, width)]
    warped = warp_images(moved, flow)
    moments = _compute_cell_moments(references, warped, noise_variance, compute_overlap(flow, cell_grid))
    pixel_size = flow.new_tensor([2 / width, 2 / height]).view(2, 1, 1)
    return resize_images(flow, cell_grid) + pixel_size * _estimate_update(moments)


def estimate_flow(references: Tensor, moved: Tensor, noise_variance: Tensor) -> Tensor:
    """Estimate the flow for which `warp_images(moved, flow)` matches `references`.

    The method is that of Lucas and Kanade (IJCAI 1981), coarse to fine. It follows displacements of up to about a
    tenth of the shorter side of the image.

    Args:
        references: Images of shape (N, C, H, W).
        moved: The same scenes after the motion, in the same units.
        noise_variance: The variance of the noise in `references - moved`, shape (N, 1, 1, 1).

    Returns:
        The flow, shape (N, 2, ceil(H / 4), ceil(W / 4)).
    """
    pyramid = [torch.cat([references, moved], 1)]
    while min(pyramid[-1].shape[-2:]) >= 2 * _MIN_PYRAMID_LENGTH:
        pyramid.append(shrink_images(blur_binomial(pyramid[-1]), 2))
    flow = references.new_zeros(len(references), 2, 1, 1)
    for level, pair in reversed(list(enumerate(pyramid))):
        level_references, level_moved = pair.chunk(2, dim=1)
        for _ in range(_ITERATIONS_PER_COARSE_LEVEL if level else 1):
            flow = refine_flow(level_references, level_moved, noise_variance / 4**level, flow)
    return flow
