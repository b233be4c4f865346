"""MRI operators for Cartesian k-space."""

from collections.abc import Sequence

import deepinv
import numpy as np
import torch
from torch import Tensor

from ..core import FrameAxis, require_finite, require_signal
from ..linear import (
    KSpaceAxes,
    SoftSenseMRI,
    compute_noise_to_signal_ratio,
    compute_root_sum_of_squares,
    estimate_coil_covariance,
)
from ._calibration import estimate_coil_maps, extract_calibration_region, parse_calibration_scan
from ._inputs import (
    ArrayOrTensor,
    compute_noise_scan_covariance,
    parse_cartesian_kspace,
    parse_coil_maps,
    parse_complex_array,
    parse_mask,
)
from ._sampling import (
    compute_distance_from_echo,
    detect_sampling_mask,
    detect_spikes,
    locate_echo,
    require_centered_cartesian,
)


def _find_sampled_entries(frames: Tensor, masks: Tensor | None) -> Tensor:
    """Return where (T, coils, H, W) `frames` hold samples, shape (T, H, W), within the specified `masks`."""
    # Some exporters write NaN at unsampled positions. A position that is NaN in only some coils is corrupt.
    magnitudes = compute_root_sum_of_squares(frames.nan_to_num(0, 0, 0), 1)
    if masks is None:
        is_sampled = torch.stack([detect_sampling_mask(magnitude) for magnitude in magnitudes])
    else:
        is_sampled = masks & (magnitudes > 0)
    require_signal(is_sampled.any(), "the k-space is all zeros")
    if empty_frames := (~is_sampled.flatten(1).any(1)).nonzero().flatten().tolist():
        raise ValueError(f"The k-space has no samples in the frames with the indices {empty_frames}: remove them.")
    return is_sampled


def _average_frames(frames: Tensor, is_sampled: Tensor) -> Tensor:
    """Average each position of (T, coils, H, W) `frames` over those that sampled it; zero if none did."""
    return torch.where(is_sampled[:, None], frames, 0).div(is_sampled.sum(0).clamp_min(1)).sum(0)


def _calibrate_slice(
    frames: Tensor,
    *,
    masks: Tensor | None,
    maps: ArrayOrTensor | None,
    calibration: ArrayOrTensor | None,
    covariance: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the (T, H, W) masks and the (sets, coils, H, W) maps for the (T, coils, H, W) `frames` of one slice.

    The echo and the maps come from the time average. The maps are None for a single coil, unless `maps` specifies them.
    """
    coil_count = frames.shape[1]
    size = tuple(frames.shape[2:])
    is_sampled = _find_sampled_entries(frames, masks)
    frames = torch.where(is_sampled[:, None], frames, 0)
    require_finite("sampled k-space", frames)
    mean_magnitude = compute_root_sum_of_squares(_average_frames(frames, is_sampled))
    require_centered_cartesian(mean_magnitude)

    echo = locate_echo(mean_magnitude)
    spikes = [detect_spikes(magnitude, echo) for magnitude in compute_root_sum_of_squares(frames, 1)]
    is_sampled = is_sampled & ~torch.stack(spikes)
    if maps is not None:
        return is_sampled, parse_coil_maps(maps, coil_count, size).to(frames.device)
    if coil_count == 1:
        return is_sampled, None

    if covariance is None:
        radius = compute_distance_from_echo(mean_magnitude, echo).expand_as(is_sampled)
        covariance = estimate_coil_covariance(frames.transpose(0, 1)[:, is_sampled], radius[is_sampled])
    average = _average_frames(frames, is_sampled)
    ratio = compute_noise_to_signal_ratio(covariance, average, mean_magnitude.numel())
    if calibration is None:
        region = extract_calibration_region(average, is_sampled.any(0), echo)
    else:
        region = parse_calibration_scan(calibration, coil_count).to(frames.device)
    return is_sampled, estimate_coil_maps(region, covariance, size, noise_to_signal_ratio=ratio, allow_aliasing=True)


def build_cartesian_operator(
    kspace: ArrayOrTensor,
    *,
    axes: KSpaceAxes | None,
    mask: ArrayOrTensor | None,
    maps: ArrayOrTensor | None,
    calibration: ArrayOrTensor | None,
    noise: ArrayOrTensor | None,
    size: int | Sequence[int] | None,
) -> deepinv.physics.LinearPhysics:
    """Build the operator for Cartesian k-space, calibrating each slice of a batch separately.

    Args:
        kspace: Centered samples, in a layout that `parse_cartesian_kspace` accepts.
        axes: The named axes of `kspace`, or None.
        mask: Sampling mask, or None to detect it.
        maps: Coil sensitivity maps, or None to estimate them.
        calibration: Reference scan for the maps, or None to use the center of `kspace`.
        noise: Noise scan, or None.
        size: Image size, which must equal the size of `kspace`; or None.

    Returns:
        deepinv's `MRI` for a single coil without maps, `SoftSenseMRI` for several sets of maps, and deepinv's
        `MultiCoilMRI` otherwise.

    Raises:
        ValueError: If an argument is invalid, or the maps cannot be estimated.
    """
    slices = parse_cartesian_kspace(kspace) if axes is None else axes.to_batch(parse_complex_array(kspace, "k-space"))
    image_size = tuple(slices.shape[2:])
    covariance = compute_noise_scan_covariance(noise, slices.shape[1])
    if size is not None and tuple(np.resize(size, 2)) != image_size:
        raise ValueError(
            f"size is {size!r}, but Cartesian k-space of size {image_size} gives an image of the same size. "
            "Pad or crop the k-space."
        )

    frame_axis = (axes and axes.get_image_axes(image_size).frame_axis) or FrameAxis(1)
    masks = None if mask is None else frame_axis.to_sequences(parse_mask(mask, slices, axes))
    slice_masks = []
    slice_maps = []
    for index, frames in enumerate(frame_axis.to_sequences(slices).unbind(1)):
        is_sampled, map_sets = _calibrate_slice(
            frames,
            masks=None if masks is None else masks[:, index],
            maps=maps,
            calibration=calibration,
            covariance=covariance,
        )
        slice_masks.append(is_sampled)
        slice_maps.append(map_sets)
    batch_mask = frame_axis.from_sequences(torch.stack(slice_masks, dim=1))[:, None].float()

    has_deepinv_coil_axis = axes is None and isinstance(kspace, Tensor) and kspace.ndim == 5
    if slice_maps[0] is None and not has_deepinv_coil_axis:
        return deepinv.physics.MRI(batch_mask, img_size=image_size, device=slices.device)

    uniform_map = slices.new_ones(1, 1, *image_size)
    # Slices with fewer sets of maps than others are padded with zero maps.
    batch_maps = torch.nn.utils.rnn.pad_sequence(
        [uniform_map if map_sets is None else map_sets for map_sets in slice_maps], batch_first=True
    ).to(torch.complex64)
    if len(batch_maps) > 1:
        batch_maps = frame_axis.from_sequences(batch_maps.expand(frame_axis.frame_count, *batch_maps.shape))
    operator: deepinv.physics.LinearPhysics
    if batch_maps.shape[1] > 1:
        operator = SoftSenseMRI(batch_mask, batch_maps)
    else:
        operator = deepinv.physics.MultiCoilMRI(batch_mask, batch_maps[:, 0], img_size=image_size, device=slices.device)
    operator.covariance = covariance
    return operator
