"""Hot and dead pixels, their clusters and cosmic rays: the residual of a robust fit, where it exceeds the noise."""

import torch
from torch import Tensor
from torch.nn import functional

from ..core import compute_fast_length, divide_or_zero
from ._initialization import fill_by_pyramid
from ._robust_fit import fit_robustly

# An outlier exceeds this multiple of the upper quartile of the plane's local contrast, and this multiple of the
# contrast around it. For white noise they are 9 and 5 standard deviations.
_PLANE_CONTRAST_FACTOR = 8
_NEIGHBOR_CONTRAST_FACTOR = 5
# Without a blur an outlier is kept with its noise, and a weak one harms nothing.
_PLANE_CONTRAST_FACTOR_WITHOUT_BLUR = 20
# The weights of the total variation under a known blur, and under the slight blur that is assumed otherwise.
_SMOOTHNESS = 0.13
_SMOOTHNESS_WITHOUT_BLUR = 0.22
# A highlight lies this many ranges of its plane above that range. Its undershoot is at least this fraction of it.
_MIN_HIGHLIGHT_EXCESS = 5
_MIN_RELATIVE_UNDERSHOOT = 0.005
# A tile's fit uses the data up to this many pixels beyond the tile.
_CONTEXT_WIDTH = 6
_MAX_TILE_BATCH_PIXEL_COUNT = 2**18


def subsample_planes(planes: Tensor) -> Tensor:
    """Return a strided sample (..., 1, N) of 8,000 or more pixels of (..., H, W) `planes`, with an odd stride."""
    pixels = planes.flatten(-2)
    return pixels[..., None, :: pixels.shape[-1] // 8000 | 1]


def _sum_neighborhoods(planes: Tensor) -> Tensor:
    """Sum each 3 x 3 neighborhood of (..., H, W) `planes`, with zero padding."""
    padded = functional.pad(planes, (1,) * 4)
    column_sums = (padded[..., :-2, :] + padded[..., 1:-1, :]).add_(padded[..., 2:, :])
    return (column_sums[..., :-2] + column_sums[..., 1:-1]).add_(column_sums[..., 2:])


def _compute_local_contrast(planes: Tensor, valid: Tensor) -> Tensor:
    """Return the distance of each pixel of (..., H, W) `planes` from the mean of its valid neighbors, or else NaN."""
    values = torch.where(valid, planes, 0)
    neighbor_count = _sum_neighborhoods(valid.to(planes)).sub_(1).mul_(valid)
    contrast = _sum_neighborhoods(values).sub_(values).div_(neighbor_count).sub_(values).abs_()
    return contrast.masked_fill_(neighbor_count == 0, torch.nan)


def _estimate_typical_contrast(planes: Tensor, valid: Tensor, contrast: Tensor) -> Tensor:
    """Return the (planes, 1, 1) upper quartiles of the local `contrast`; NaN for a constant plane.

    Pixels with no contrast are ignored, and the result is at least one quantization step, so that isolated photons
    on a black background are typical.
    """
    peak = torch.where(subsample_planes(valid), subsample_planes(planes).abs(), 0).amax(2, keepdim=True)
    sample = subsample_planes(contrast)
    rounding_error = 8 * torch.finfo(planes.dtype).eps * peak
    sample = torch.where(sample > rounding_error, sample, torch.nan)
    minimum, quartile, tail = sample.nanquantile(sample.new_tensor([0, 0.75, 0.99]), dim=2, keepdim=True)
    # Photons above weak read noise form a heavy tail. So does a defective line, which must not hide itself.
    quartile = (tail / 3).clamp(quartile, 5 * quartile)
    # One count gives its 8 neighbors the smallest possible contrast.
    typical_contrast: Tensor = quartile.maximum(8 * minimum)
    return typical_contrast


def _extract_windows(planes: Tensor, indices: Tensor, size: int, margin: int, fill_value: float) -> Tensor:
    """Return the (N, size, size) windows that start `margin` pixels before the (N, 3) `indices` of `planes`."""
    plane_indices, tops, lefts = indices.T
    offsets = torch.arange(size, device=planes.device) - margin
    rows = (tops[:, None] + offsets)[:, :, None]
    columns = (lefts[:, None] + offsets)[:, None, :]
    _, height, width = planes.shape
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    windows = planes[plane_indices[:, None, None], rows.clamp(0, height - 1), columns.clamp(0, width - 1)]
    return windows.masked_fill(~is_inside, fill_value)


def _compute_range_excess(planes: Tensor, valid: Tensor) -> Tensor:
    """Return the signed distance of each valid pixel from the central 96% of its plane, in units of that range."""
    sample = torch.where(subsample_planes(valid), subsample_planes(planes), torch.nan)
    low, high = sample.nanquantile(planes.new_tensor([0.02, 0.98]), dim=-1, keepdim=True)
    return torch.where(valid & (high > low), (planes - planes.clamp(low, high)) / (high - low), 0)


def _test_tiles(tiles: Tensor, weights: Tensor, kernels: Tensor, thresholds: Tensor, is_blurred: bool) -> Tensor:
    """Fit (N, size, size) `tiles`, which are NaN where their `weights` are 0, and return the mask of the outliers."""
    # Centering and scaling keep the precision of float32 for any offset and any unit.
    centered = (tiles - tiles.flatten(1).nanmedian(1).values[:, None, None]) / thresholds
    centered = fill_by_pyramid(centered.nan_to_num(0).float()[:, None], weights[:, None])[:, 0]
    amplitudes = centered.abs().amax((1, 2), keepdim=True).clamp_min(1)
    fitted = fit_robustly(
        centered,
        weights,
        kernels.float(),
        smoothness=_SMOOTHNESS if is_blurred else _SMOOTHNESS_WITHOUT_BLUR,
        is_relative=is_blurred,
        largest_scale=amplitudes / 2,
        smallest_scale=torch.full_like(amplitudes, 0.05),
    )
    residual = (centered - fitted).abs() * weights
    # Shot noise and texture raise the contrast of all pixels in a region, and a defect only its own.
    contrast = _compute_local_contrast(torch.where(residual > 1, fitted, centered), weights > 0)
    sums = functional.avg_pool2d(torch.stack([contrast.square().nan_to_num(0), contrast.isfinite().float()]), 5, 1, 2)
    is_outlier = residual > (_NEIGHBOR_CONTRAST_FACTOR * divide_or_zero(sums[0], sums[1]).sqrt()).clamp_min(1)
    # A pixel that the fit explains in large part is the peak of a point source.
    return is_outlier & (residual > (0.7 if is_blurred else 2) * fitted.abs())


def detect_unexplained_pixels(planes: Tensor, valid: Tensor, kernels: Tensor, is_blurred: bool) -> Tensor:
    """Detect pixels that exceed the noise, and that the blurred image of a scene cannot fit.

    Only the tiles that contain a pixel of unusual contrast are fitted, so a clean image costs almost nothing.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.
        kernels: Image of a point source in each plane, shape (planes, h, w).
        is_blurred: Whether `kernels` are the true blur of the data. Otherwise a pixel within the range of the others
            is never an outlier: it may be detail, and is harmless as data.

    Returns:
        A boolean mask, shape (planes, H, W).
    """
    outliers = torch.zeros_like(valid)
    is_eligible = valid if is_blurred else valid & (_compute_range_excess(planes, valid).abs() > 0.5)
    if not is_blurred and not is_eligible.any():
        return outliers
    contrast = _compute_local_contrast(planes, valid)
    contrast_factor = _PLANE_CONTRAST_FACTOR if is_blurred else _PLANE_CONTRAST_FACTOR_WITHOUT_BLUR
    thresholds = contrast_factor * _estimate_typical_contrast(planes, valid, contrast)
    # A pixel with no neighbor has a contrast of NaN, and is a candidate only by its value.
    is_unusual = contrast > thresholds if is_blurred else ~(contrast <= thresholds) & (thresholds > 0)
    candidates = (is_eligible & is_unusual).nonzero()
    if len(candidates) == 0:
        return outliers
    neighborhoods = _extract_windows(contrast, candidates, 7, 3, torch.nan).flatten(1)
    is_typical = neighborhoods[:, 24] <= (_NEIGHBOR_CONTRAST_FACTOR - 1) * neighborhoods.nanmedian(1).values
    candidates = candidates[~is_typical]

    radius = max(kernels.shape[1:]) // 2
    margin = radius + _CONTEXT_WIDTH
    size = compute_fast_length(4 * margin)
    core_size = size - 2 * margin
    grid_steps = candidates.new_tensor([1, core_size, core_size])
    corners = (candidates // grid_steps).unique(dim=0) * grid_steps
    core = (slice(None), slice(margin, -margin), slice(margin, -margin))
    # The fit is periodic, so the pixels whose kernel would wrap around are not fitted.
    is_fitted = functional.pad(valid.new_ones(size - 2 * radius, size - 2 * radius), (radius,) * 4)
    unit_kernels = kernels / kernels.sum((1, 2), keepdim=True)
    for batch_corners in corners.split(max(1, _MAX_TILE_BATCH_PIXEL_COUNT // size**2)):
        if len(batch_corners) == 0:
            continue
        is_used = _extract_windows(valid, batch_corners, size, margin, False) & is_fitted
        tiles = _extract_windows(planes, batch_corners, size, margin, torch.nan).masked_fill(~is_used, torch.nan)
        plane_indices = batch_corners[:, 0]
        is_outlier = _test_tiles(
            tiles, is_used.float(), unit_kernels[plane_indices], thresholds[plane_indices], is_blurred
        )
        tile_indices, rows, columns = is_outlier[core].nonzero(as_tuple=True)
        plane_indices, tops, lefts = batch_corners[tile_indices].T
        outliers[plane_indices, tops + rows, lefts + columns] = True
    return outliers & is_eligible


def apply_undershoot_test(planes: Tensor, valid: Tensor, unexplained: Tensor) -> Tensor:
    """Correct the outliers of data that was downsampled by a filter with negative lobes, as the bicubic filter has.

    Such a filter renders a bright source with an undershoot beside it. A peak that has one is therefore a source,
    however sharp. If an abrupt highlight has none, the data was made by another filter, and every solution would ring.

    Args:
        planes: Data, shape (planes, H, W).
        valid: Boolean mask of the pixels to consider, of the same shape.
        unexplained: The result of `detect_unexplained_pixels`.

    Returns:
        `unexplained` without the peaks that have an undershoot, and with all highlights of a plane that has none.
    """
    excess = _compute_range_excess(planes, valid)
    if not unexplained.any() and excess.amax() < _MIN_HIGHLIGHT_EXCESS:
        return unexplained
    has_undershoot = functional.max_pool2d(-excess, 5, 1, 2) > _MIN_RELATIVE_UNDERSHOOT * excess
    is_abrupt = (excess > _MIN_HIGHLIGHT_EXCESS) & (functional.max_pool2d(-excess, 3, 1, 1) > -1)
    has_other_filter = (is_abrupt & ~has_undershoot).sum((1, 2), keepdim=True) > (is_abrupt & has_undershoot).sum(
        (1, 2), keepdim=True
    )
    source_excess = functional.max_pool2d(excess * has_undershoot, 5, 1, 2)
    return (unexplained & (excess.abs() > source_excess)) | (has_other_filter & (excess > 1))
