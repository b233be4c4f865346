"""The calibration region of Cartesian k-space, and the coil maps that are estimated from it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core import require_finite, require_signal
from ..linear import compute_compression_matrix, compute_root_sum_of_squares, compute_whitening_matrix, mix_coils
from ._espirit import compute_espirit_maps
from ._inputs import ArrayOrTensor, parse_complex_array
from ._sampling import detect_sampling_mask, locate_echo

# In k-space samples per axis.
MIN_CALIBRATION_SIZE = 8
MAX_CALIBRATION_SIZE = 24


def _grow_sampled_rectangle(mask: NDArray[np.bool_], row: int, column: int) -> tuple[slice, slice]:
    """Grow a fully sampled rectangle from one sample, one edge at a time. It is empty if that sample is missing."""

    def is_fully_sampled(top: int, bottom: int, left: int, right: int) -> bool:
        height = bottom - top
        width = right - left
        if min(top, left) < 0 or max(height, width) > MAX_CALIBRATION_SIZE:
            return False
        return int(mask[top:bottom, left:right].sum()) == height * width

    bounds = np.array([row, row + 1, column, column + 1])
    if not is_fully_sampled(*bounds):
        return slice(0), slice(0)
    edge_steps = np.diag([-1, 1, -1, 1])
    for _ in range(MAX_CALIBRATION_SIZE):
        for step in edge_steps:
            if is_fully_sampled(*(bounds + step)):
                bounds = bounds + step
    top, bottom, left, right = bounds.tolist()
    return slice(top, bottom), slice(left, right)


def extract_calibration_region(kspace: Tensor, mask: Tensor, echo: tuple[int, int]) -> Tensor:
    """Extract a fully sampled rectangle around the echo, or around the center of the array if that one is wider.

    Args:
        kspace: Complex samples, shape (coils, H, W).
        mask: Boolean sampling mask, shape (H, W).
        echo: Row and column of the k-space peak.

    Returns:
        A view of `kspace`, shape (coils, h, w), with `h` and `w` from 0 to `MAX_CALIBRATION_SIZE`.
    """
    mask_array = mask.numpy(force=True)

    def measure_usable_width(window: tuple[slice, slice]) -> int:
        return int(min(*mask_array[window].shape, 2 * MIN_CALIBRATION_SIZE))

    echo_window = _grow_sampled_rectangle(mask_array, *echo)
    center_window = _grow_sampled_rectangle(mask_array, mask.shape[0] // 2, mask.shape[1] // 2)
    rows, columns = max(echo_window, center_window, key=measure_usable_width)
    return kspace[:, rows, columns]


def parse_calibration_scan(calibration: ArrayOrTensor, coil_count: int) -> Tensor:
    """Validate the `calibration` argument of `mri`, and extract its calibration region.

    Args:
        calibration: Complex k-space of a reference scan, shape (coils, H, W).
        coil_count: Number of coils in the measurement.

    Returns:
        The fully sampled region, shape (coils, h, w).

    Raises:
        ValueError: If the scan is real, has another number of coils, is not finite, or is all zeros.
    """
    kspace = parse_complex_array(calibration, "calibration scan", coil_count)
    require_finite("calibration scan", kspace)
    magnitude = compute_root_sum_of_squares(kspace)
    require_signal(magnitude.amax(), "the calibration scan is all zeros")
    return extract_calibration_region(kspace, detect_sampling_mask(magnitude), locate_echo(magnitude))


def estimate_coil_maps(
    region: Tensor, covariance: Tensor, size: tuple[int, ...], *, noise_to_signal_ratio: float, allow_aliasing: bool
) -> Tensor:
    """Estimate coil maps by ESPIRiT on a few prewhitened virtual coils, and convert them back to the physical coils.

    Args:
        region: Complex, fully sampled k-space, shape (coils, h, w).
        covariance: Noise covariance of the coils, shape (coils, coils).
        size: Image size (H, W).
        noise_to_signal_ratio: That of the measurement, which limits the compression of the coils.
        allow_aliasing: Whether to return a second set of maps if the anatomy exceeds the field of view.

    Returns:
        Complex maps, shape (sets, coils, H, W). At each pixel, each set has a norm of 1 or 0 over the coils.

    Raises:
        ValueError: If `region` has fewer than `MIN_CALIBRATION_SIZE` samples along an axis.
    """
    if min(region.shape[1:]) < MIN_CALIBRATION_SIZE:
        raise ValueError(
            f"The k-space, read as {len(region)} coils of size {size}, has no calibration region: only "
            f"{region.shape[1]} x {region.shape[2]} samples at its centre are fully sampled, and coil maps require "
            f"{MIN_CALIBRATION_SIZE} x {MIN_CALIBRATION_SIZE}. Check that it is centred, "
            "or pass a calibration scan or maps."
        )
    whitening = compute_whitening_matrix(covariance.to(region.device))
    whitened = mix_coils(whitening, region).flatten(1)
    compression = compute_compression_matrix(whitened, noise_to_signal_ratio, whitened.shape[1] / math.prod(size))
    virtual_region = mix_coils(compression @ whitening, region)
    virtual_maps = compute_espirit_maps(virtual_region, size, allow_aliasing).to(region.device)
    virtual_to_physical = torch.linalg.pinv(whitening) @ compression.mH
    maps = torch.stack([mix_coils(virtual_to_physical, map_set) for map_set in virtual_maps])
    norms = compute_root_sum_of_squares(maps, 1)[:, None]
    return maps / torch.where(norms > 0, norms, 1)
