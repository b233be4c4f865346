"""Detection of the entries of a measurement that neither the operator nor the noise can explain."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._fixed_values import (
    BLANK_WINDOW_SIZE,
    compute_extrema,
    detect_blank_regions,
    detect_saturation,
    detect_sentinel_values,
    detect_stuck_lines,
    screen_blank_regions,
    screen_saturation,
    screen_sentinel_values,
)
from ._unexplained_pixels import apply_undershoot_test, detect_unexplained_pixels

# If the operator has no blur, the image of a point source is assumed to have at least this profile along each axis.
_SHARP_PROFILE = (0.25, 1.0, 0.25)
# Planes are processed in chunks of about this many pixels: few enough for a CPU's cache, or for a GPU's memory.
_CPU_CHUNK_PIXEL_COUNT = 2**18
_GPU_CHUNK_PIXEL_COUNT = 2**24


class Outliers(NamedTuple):
    """Boolean masks of the outliers in a measurement, each with the shape of the measurement.

    Attributes:
        missing: Observed entries that carry no information about the image around them.
        passthrough: The subset of `missing` that is copied unchanged into the result: blank regions, and isolated
            extreme pixels that may be signal.
        saturated: Entries that are only a lower bound on the true value.
        has_saturated: Whether any entry is saturated.
    """

    missing: Tensor
    passthrough: Tensor
    saturated: Tensor
    has_saturated: bool


def _classify_pixels(
    planes: Tensor, valid: Tensor, kernels: Tensor, is_blurred: bool, has_undershoot: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the detectors on (planes, H, W) data. Return the masks of the excluded, passthrough and saturated pixels."""
    excluded = torch.zeros_like(valid)
    passthrough = torch.zeros_like(valid)
    saturated = torch.zeros_like(valid)
    low, high = compute_extrema(planes, valid)
    screens = [screen_sentinel_values(planes, valid, low, high), screen_blank_regions(planes, valid, low)]
    for index, (may_have_sentinels, may_have_blanks) in enumerate(torch.stack(screens, dim=1).tolist()):
        if may_have_sentinels:
            excluded[index] = detect_sentinel_values(planes[index], valid[index])
        # Removing a sentinel can change the minimum, which invalidates the other screen.
        if may_have_sentinels or may_have_blanks:
            passthrough[index] = detect_blank_regions(planes[index], valid[index] & ~excluded[index])
    excluded |= passthrough

    remaining = valid & ~excluded
    defects = detect_stuck_lines(planes, remaining)
    remaining &= ~defects
    unexplained = detect_unexplained_pixels(planes, remaining, kernels, is_blurred)
    defects |= apply_undershoot_test(planes, remaining, unexplained) if has_undershoot else unexplained
    excluded |= defects
    if not is_blurred:
        return excluded, passthrough | defects, saturated

    # Excluding pixels can change the maximum, which invalidates the screen.
    may_be_saturated = screen_saturation(planes, valid, high) | excluded.amax((1, 2))
    for index, should_test in enumerate(may_be_saturated.tolist()):
        if should_test:
            saturated[index] = detect_saturation(planes[index], valid[index] & ~excluded[index])
    return excluded, passthrough, saturated


def _broadcast_plane_kernels(psf: Tensor | None, raw: Tensor) -> Tensor:
    """Return (planes, h, w) kernels for the planes of `raw`. A 3-D `psf` is represented by the plane of its peak."""
    profile = raw.new_tensor(_SHARP_PROFILE)
    kernels = torch.outer(profile, profile) if psf is None else psf.detach()
    if kernels.ndim == 5:
        focal_index = int(kernels.amax((0, 1, 3, 4)).argmax())
        kernels = kernels[:, :, focal_index, None]
    return kernels.expand(*raw.shape[:-2], -1, -1).flatten(0, -3)


def detect_outliers(
    raw: Tensor, observed: Tensor, *, is_image: bool, psf: Tensor | None, has_undershoot: bool = False
) -> Outliers | None:
    """Detect non-finite values and, in image-domain data, sentinels, blank regions, defects and saturation.

    Each plane of the last two axes is tested separately. Without a `psf` nothing bounds the sharpness of the scene, so
    defects are passed through to the result, and saturation is not detected.

    Args:
        raw: Measurement in the user's units, shape (B, C, ...).
        observed: Boolean mask of the measured entries, broadcastable to `raw`.
        is_image: Whether the last two axes of `raw` form an image. If not, only non-finite values are detected.
        psf: Blur kernel, shape (B or 1, C or 1, h, w) or (B or 1, C or 1, d, h, w); or None if there is no blur.
        has_undershoot: Whether the operator downsamples with a filter that has negative lobes.

    Returns:
        The masks of the outliers, or None if there are none.
    """
    raw = raw.detach()
    missing = torch.zeros(raw.shape, dtype=torch.bool, device=raw.device)
    passthrough = torch.zeros_like(missing)
    saturated = torch.zeros_like(missing)
    if not raw.sum().isfinite():
        missing |= observed & ~raw.isfinite()

    if is_image and min(raw.shape[-2:]) > 2 * BLANK_WINDOW_SIZE:
        planes = raw.flatten(0, -3)
        valid = (observed & ~missing).flatten(0, -3)
        kernels = _broadcast_plane_kernels(psf, raw)
        chunk_pixel_count = _CPU_CHUNK_PIXEL_COUNT if raw.is_cpu else _GPU_CHUNK_PIXEL_COUNT
        chunk_size = max(1, chunk_pixel_count // planes[0].numel())
        for start in range(0, len(planes), chunk_size):
            chunk = slice(start, start + chunk_size)
            if not valid[chunk].amax():
                continue
            excluded, copied, clipped = _classify_pixels(
                planes[chunk], valid[chunk], kernels[chunk], psf is not None, has_undershoot
            )
            missing.view(planes.shape)[chunk] |= excluded
            passthrough.view(planes.shape)[chunk] = copied
            saturated.view(planes.shape)[chunk] = clipped

        if psf is None and raw.shape[1] == 3:
            # An interpolated value in one color would distort the other two.
            passthrough |= passthrough.any(1, keepdim=True) & observed & ~missing
            missing |= passthrough

    has_missing, has_saturated = torch.stack([missing.amax(), saturated.amax()]).tolist()
    if not has_missing and not has_saturated:
        return None
    return Outliers(missing=missing, passthrough=passthrough, saturated=saturated, has_saturated=has_saturated)
