"""Selection of the patches of a large image that constrain its blur kernel best."""

import torch
from torch import Tensor
from torch.nn import functional

# A patch, or a whole image, should be this many times as wide as the kernel.
IMAGE_TO_KERNEL_SIZE_RATIO = 7

# Approximate number of pixels in all selected patches together.
_MAX_PIXEL_COUNT = 1_100_000
_MIN_PATCH_SIZE = 256
# Candidates are scored on an image that is downsampled by this factor.
_DOWNSAMPLING_FACTOR = 4
# Number of candidate positions per patch width.
_CANDIDATES_PER_PATCH = 8
# Intensities above this value count as saturated. Gradients within this many downsampled pixels of them are ignored.
_SATURATION_THRESHOLD = 0.99
_SATURATION_MARGIN = 4


def _score_windows(image: Tensor, window_shape: tuple[int, int], stride: int) -> Tensor:
    """Compute the smaller eigenvalue of the structure tensor in each window of the downsampled `image` (H, W).

    It is large only where there are strong edges in all directions. `window_shape` and `stride` are in downsampled
    pixels.
    """
    is_saturated = (image > _SATURATION_THRESHOLD).to(image)
    downsampled, saturated_fraction = functional.avg_pool2d(torch.stack([image, is_saturated]), _DOWNSAMPLING_FACTOR)
    dilated = functional.max_pool2d(saturated_fraction[None], 2 * _SATURATION_MARGIN + 1, 1, _SATURATION_MARGIN)[0]
    is_unsaturated = dilated == 0

    vertical, horizontal = torch.gradient(downsampled)
    vertical = vertical * is_unsaturated
    horizontal = horizontal * is_unsaturated
    products = torch.stack([vertical * vertical, horizontal * horizontal, vertical * horizontal])
    vertical_energy, horizontal_energy, cross_term = functional.avg_pool2d(products, window_shape, stride)
    mean_eigenvalue: Tensor = (vertical_energy + horizontal_energy) / 2
    half_eigenvalue_gap: Tensor = ((vertical_energy - horizontal_energy) / 2).hypot(cross_term)
    return mean_eigenvalue - half_eigenvalue_gap


def select_edge_patches(image: Tensor, max_kernel_size: int) -> Tensor:
    """Greedily select patches that have strong, unsaturated edges in all directions and that hardly overlap.

    Args:
        image: Grayscale image with intensities of approximately 0 to 1, shape (H, W).
        max_kernel_size: Maximum height and width of the kernel in pixels, which determines the patch size.

    Returns:
        The patches, shape (N, h, w). An image that is small enough is returned whole, with N = 1.
    """
    if image.numel() <= _MAX_PIXEL_COUNT:
        return image[None]

    patch_size = max(_MIN_PATCH_SIZE, IMAGE_TO_KERNEL_SIZE_RATIO * max_kernel_size)
    window_height = min(image.shape[0], patch_size) // _DOWNSAMPLING_FACTOR
    window_width = min(image.shape[1], patch_size) // _DOWNSAMPLING_FACTOR
    stride = max(1, min(window_height, window_width) // _CANDIDATES_PER_PATCH)
    scores = _score_windows(image, (window_height, window_width), stride)

    patch_height = _DOWNSAMPLING_FACTOR * window_height
    patch_width = _DOWNSAMPLING_FACTOR * window_width
    patch_count = max(1, round(_MAX_PIXEL_COUNT / (patch_height * patch_width)))
    row_radius = window_height // stride
    column_radius = window_width // stride
    patches: list[Tensor] = []
    while len(patches) < patch_count and scores.max() > -torch.inf:
        row, column = divmod(int(scores.argmax()), scores.shape[1])
        top = _DOWNSAMPLING_FACTOR * stride * row
        left = _DOWNSAMPLING_FACTOR * stride * column
        patches.append(image[top : top + patch_height, left : left + patch_width])
        overlapping_rows = slice(max(0, row - row_radius + 1), row + row_radius)
        overlapping_columns = slice(max(0, column - column_radius + 1), column + column_radius)
        scores[overlapping_rows, overlapping_columns] = -torch.inf
    return torch.stack(patches)
