"""The statistics that all tiles of an image share, estimated from a sample of its patches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..operators import (
    NoiseEstimate,
    NoiseModel,
    WhiteNoise,
    crop_broadcastable,
    resample_mask,
    restrict_to_focal_plane,
)
from ..planning import Problem, analyze_problem, create_prior_loader
from ..runtime import reserve_device, use_device
from ._subproblem import NoiseSummary, Window, find_blank_value, summarize_noise

type WindowReader = Callable[[Sequence[Window]], list[Tensor]]
"""Returns `y[window]` in deepinv's layout, for each of several windows of a measurement `y`."""

TILE_ALIGNMENT = 8
"""Tiles start on the grid of the network's coarsest scale; otherwise they would be downsampled with other phases."""

# An image with more values is sampled.
_MAX_SAMPLE_SIZE = 2**20
# The side length of a patch in pixels, by the number of spatial axes. Small patches find more of a sparse specimen.
# Those of a plane are joined side by side, and under a blur each join adds to the estimated noise, so they are few.
_PATCH_LENGTHS = {2: 512, 3: 128}
# The limit on the patches that are read in search of ones that are not blank, in multiples of the sample.
_MAX_ROUND_COUNT = 16

_ALL = slice(None)


@dataclass(frozen=True)
class _Regridding:
    """The `ParameterTransform` from the patches of a sample to a region of spatial shape `size`."""

    size: Sequence[int]

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return values

    map_image_sigma = map_sigma
    map_value = map_sigma

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        """Keep the autocovariance at each lag. The one at the largest lag continues, as that of a row offset does."""
        if len(self.size) == 3:
            # The planes of the sample are not adjacent.
            values = values.mean(2, keepdim=True)
        for axis in (-2, -1):
            sample_length = values.shape[axis]
            if sample_length > 1:
                lags = torch.fft.fftfreq(self.size[axis], 1 / self.size[axis], device=values.device).round().long()
                lags = lags.clamp(-(sample_length // 2), sample_length // 2) % sample_length
                autocovariance = torch.fft.ifft(values, dim=axis).index_select(axis, lags)
                values = torch.fft.fft(autocovariance, dim=axis).real
        return values.relu()


class _MapDetection:
    """The `ParameterTransform` that changes nothing, and records whether a parameter depends on the position."""

    has_map = False

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        self.has_map |= math.prod(values.shape[2:]) > 1
        return values

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        return values

    map_image_sigma = map_spectrum
    map_value = map_sigma


@dataclass(frozen=True, kw_only=True)
class ImageStatistics:
    """The outcome of the analysis of one image, in the caller's units.

    Attributes:
        scale: The normalization scale.
        noise_model: The estimated noise. None if it is specified, or if it is a map of patches, which says nothing
            about other positions; each tile then estimates its own part of the map.
        noise_estimate: The reliability and the type of that estimate, for `Problem.noise_estimate`.
        noise_summary: The noise, reduced to scalars.
        is_sampled: The parameters of `noise_model` are on the grid of the patches, and not on that of the image.
        mosaic: The pattern of the image's color filter array. With one, the other fields describe an RGB image.
    """

    scale: Tensor
    noise_model: NoiseModel | None
    noise_estimate: NoiseEstimate | None
    noise_summary: NoiseSummary
    is_sampled: bool
    mosaic: str | None = None

    def get_noise_model(self, window: Window) -> NoiseModel | None:
        """Return the estimated noise of a region, given as one slice with explicit bounds for each spatial axis."""
        if self.noise_model is None:
            return None
        if self.is_sampled:
            return self.noise_model.transform(_Regridding([span.stop - span.start for span in window]))
        return self.noise_model.crop((_ALL, _ALL, *window))


def select_patches(size: Sequence[int], max_value_count: int) -> list[list[Window]]:
    """Draw a stratified random sample of 2-D patches, which depends only on the arguments.

    Args:
        size: The spatial shape of the image or volume.
        max_value_count: The number of pixels in one round of patches.

    Returns:
        The spatial windows of each round. Each round covers the image evenly, and no patch occurs twice.
    """
    patch_shape = [1] * (len(size) - 2) + [
        min(length - length % TILE_ALIGNMENT or length, _PATCH_LENGTHS[len(size)]) for length in size[-2:]
    ]
    cell_counts = [length // patch_length for length, patch_length in zip(size, patch_shape, strict=True)]
    cell_count = math.prod(cell_counts)
    patch_count = min(cell_count, max(1, max_value_count // math.prod(patch_shape)))
    round_count = min(_MAX_ROUND_COUNT, cell_count // patch_count)
    strata = np.arange(round_count * patch_count + 1) * cell_count // (round_count * patch_count)
    cells = np.random.default_rng(0).integers(strata[:-1], strata[1:])
    windows = []
    for coordinates in zip(*np.unravel_index(cells, cell_counts), strict=True):
        starts = [
            int(cell) * length // count for cell, length, count in zip(coordinates, size, cell_counts, strict=True)
        ]
        # This keeps the phase of a color filter array.
        starts[-2:] = [start - start % TILE_ALIGNMENT for start in starts[-2:]]
        windows.append(tuple(slice(start, start + length) for start, length in zip(starts, patch_shape, strict=True)))
    return [windows[round_index::round_count] for round_index in range(round_count)]


def _sample_problem(problem: Problem, read_windows: WindowReader) -> Problem | None:
    """Join the patches that are not blank, as planes of a volume or side by side in a plane; None if there are none."""
    channel_count, *size = problem.y.shape[1:]
    windows = []
    patches = []
    for spatial_windows in select_patches(size, _MAX_SAMPLE_SIZE // channel_count):
        candidates = [(_ALL, _ALL, *window) for window in spatial_windows]
        for window, patch in zip(candidates, read_windows(candidates), strict=True):
            if find_blank_value(patch) is None:
                windows.append(window)
                patches.append(patch)
        # A later round is added whole, because a part of it would cover only a part of the image.
        if 2 * len(patches) >= len(candidates):
            break
    if not patches:
        return None
    joined_axis = 2 if len(size) == 3 else 3

    def sample_mask(mask: Tensor) -> Tensor:
        mask = mask[(None,) * (problem.y.ndim - mask.ndim)]
        masks = [crop_broadcastable(mask, window).expand(patches[0].shape) for window in windows]
        return torch.cat(masks, joined_axis)

    physics = resample_mask(problem.physics, sample_mask)
    return replace(
        problem,
        physics=restrict_to_focal_plane(physics) if len(size) == 3 else physics,
        y=torch.cat(patches, joined_axis),
        # With specified noise only the scale is needed, which does not depend on it.
        noise_model=None if problem.noise_model is None else WhiteNoise(torch.zeros(1, dtype=torch.float64)),
        start=None,
    )


class Sample(NamedTuple):
    """The part of an image from which its statistics are estimated.

    Attributes:
        problem: The problem of that part.
        is_sampled: It consists of patches, and is not the whole image.
    """

    problem: Problem
    is_sampled: bool


def read_sample(problem: Problem, read_windows: WindowReader) -> Sample | None:
    """Read a part of one image, in time and memory that do not depend on the image's size.

    Args:
        problem: A batch of one image. The values of its `y` are not used.
        read_windows: Reads those values.

    Returns:
        The sample, or None if all patches are blank.
    """
    if problem.y.numel() <= _MAX_SAMPLE_SIZE:
        return Sample(replace(problem, y=read_windows([(_ALL,) * problem.y.ndim])[0], start=None), is_sampled=False)
    patches = _sample_problem(problem, read_windows)
    return None if patches is None else Sample(patches, is_sampled=True)


def _detach_estimate(estimate: NoiseEstimate) -> NoiseEstimate:
    """Return the estimate of one image without its model, and with numbers that are valid on any device."""
    numbers: dict[str, Any] = {
        name: value.float().mean().item() for name, value in vars(estimate).items() if isinstance(value, Tensor)
    }
    return replace(estimate, model=WhiteNoise(0.0), **numbers)


@torch.no_grad()
def estimate_statistics(sample: Sample) -> ImageStatistics | None:
    """Analyze the sample of one image. The result is None if it is constant, so that each tile must be analyzed."""
    problem, is_sampled = sample
    with reserve_device(), use_device(problem.device):
        layout, analysis, _ = analyze_problem(problem, create_prior_loader(problem))
        normalized = analysis.problem
        estimate = layout.denormalize_noise_model(analysis.noise.model, normalized)
        sigma = normalized.denormalize_sigma(analysis.precision.rms_sigma).square().mean().sqrt()
    if not normalized.scale.all():
        return None
    detection = _MapDetection()
    estimate.transform(detection)
    is_transferable = problem.noise_model is None and not (is_sampled and detection.has_map)
    return ImageStatistics(
        scale=normalized.scale.cpu(),
        noise_model=estimate if is_transferable else None,
        noise_estimate=_detach_estimate(analysis.noise) if is_transferable else None,
        noise_summary=summarize_noise(estimate, float(sigma)),
        is_sampled=is_sampled,
    )
