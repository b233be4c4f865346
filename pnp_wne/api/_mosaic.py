"""Restoration of a raw color mosaic: it is solved as an RGB image with missing colors, and sampled again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..execution import Result, TensorResult
from ..operators import (
    Mosaic,
    Space,
    build_color_filter,
    build_color_mask,
    compose_color_filter,
    find_bayer_patterns,
    get_sensor_mask,
    list_tile_windows,
)
from ..planning import Problem, create_prior_loader
from ._layout import Layout


def _sample_colors(color_filter: Mosaic, values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Select each pixel's own color from `values`, which broadcast against (B, 3, *size)."""
    if values.ndim < 2 or values.shape[1] == 1:
        return values
    values = values.expand(-1, -1, *size)
    return values.where(build_color_mask(color_filter, values), 0).sum(1, keepdim=True)


@dataclass(frozen=True)
class _NoiseSampling:
    """The `ParameterTransform` from the noise of three colors to that of their mosaic of spatial size `size`."""

    color_filter: Mosaic
    size: tuple[int, ...]

    def map_image_sigma(self, name: str, values: Tensor) -> Tensor:
        return values

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        if values.ndim > 1 and (values == values[:, :1]).all():
            return values[:, :1]
        return _sample_colors(self.color_filter, values, self.size)

    map_value = map_sigma

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        return values.mean(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class MosaicLayout(Layout):
    """The convention of a caller whose single-channel measurement is solved in RGB.

    Attributes:
        color_filter: The filter array, which also applies to a result on a finer grid.
        measurement_size: The spatial size of the measurement.
        unsampled_count: The number of entries of each RGB measurement that are NaN because of the filter array.
    """

    color_filter: Mosaic
    measurement_size: tuple[int, ...]
    unsampled_count: int

    def export_image(self, x: Tensor) -> Any:
        """Sample RGB images through the filter array, and convert them to the caller's convention."""
        return super().export_image(_sample_colors(self.color_filter, x, x.shape[2:]))

    def export_result(self, result: TensorResult) -> Result[Any, Any]:
        """Restrict the fields that describe the measurement to the sampled colors, and convert them all."""
        sampling = _NoiseSampling(self.color_filter, self.measurement_size)
        misfit_map = result.misfit_map
        if misfit_map is not None:
            misfit_map = _sample_colors(self.color_filter, misfit_map, self.measurement_size)
        noise = result.noise
        if self.specified_noise is None and hasattr(noise, "transform"):
            noise = noise.transform(sampling)
        bad_pixels = (result.bad_pixels - self.unsampled_count).clamp_min(0)
        return super().export_result(replace(result, noise=noise, misfit_map=misfit_map, bad_pixels=bad_pixels))


def detect_bayer_patterns(y: Tensor, observed_mask: Tensor | None = None) -> tuple[str, ...]:
    """Recognize a Bayer mosaic from a few tiles. All planes are taken to come from one sensor.

    Args:
        y: Single-channel data of shape (..., H, W).
        observed_mask: True where it was observed, with the same shape; by default everywhere.

    Returns:
        The result of `find_bayer_patterns`.
    """
    tiles = []
    for plane_index, rows, columns in list_tile_windows((y.shape[:-2].numel(), y.shape[-2], y.shape[-1])):
        window: tuple[Any, ...] = (*map(int, np.unravel_index(plane_index, y.shape[:-2])), rows, columns)
        tile = y[window].detach().cpu().double()
        tiles.append(tile if observed_mask is None else tile.where(observed_mask[window].cpu(), torch.nan))
    return find_bayer_patterns(torch.stack(tiles).numpy()) if tiles else ()


def _is_prior_trained_on_sensor(problem: Problem) -> bool:
    """Return whether the caller's prior was trained on this sensor's exposures, and so on its mosaic."""
    if problem.denoiser is None:
        return False
    prior = create_prior_loader(problem).load_prior(problem.denoiser, Space(1, tuple(problem.y.shape[2:])))
    return prior.capabilities.channels == 1 and prior.capabilities.knows_its_sensor


def resolve_mosaic_pattern(problem: Problem) -> str | None:
    """Return the pattern that the option `mosaic` specifies or that the data shows, or None for no mosaic.

    Raises:
        ValueError: A pattern is specified for data that cannot be a mosaic.
    """
    mosaic = problem.options.mosaic
    if mosaic is None:
        return None
    observed_mask = get_sensor_mask(problem.physics, problem.y) if isinstance(problem.y, Tensor) else None
    if mosaic != "auto":
        if observed_mask is None:
            raise ValueError(
                f"mosaic is {mosaic!r}, which requires a real single-channel image y, and an operator for denoising, "
                "a mask of its size, a blur or a downsampling: omit mosaic."
            )
        return mosaic
    if observed_mask is None:
        return None
    patterns = detect_bayer_patterns(problem.y, observed_mask)
    return patterns[0] if patterns and not _is_prior_trained_on_sensor(problem) else None


def convert_mosaic(problem: Problem, layout: Layout) -> tuple[Problem, Layout]:
    """Convert the problem of a mosaic to that of an RGB image with missing colors.

    Args:
        problem: The parsed problem.
        layout: The caller's convention.

    Returns:
        The RGB problem, with a layout that exports mosaics; or the arguments themselves if there is no mosaic.

    Raises:
        ValueError: The option `mosaic` is invalid, or does not apply to the data.
    """
    pattern = resolve_mosaic_pattern(problem)
    if pattern is None:
        return problem, layout
    color_filter = build_color_filter(pattern, "mosaic")
    physics, y = compose_color_filter(problem.physics, problem.y, color_filter)
    start = problem.start
    if start is not None and start.shape[1] == 1:
        start = start.expand(-1, 3, *start.shape[2:])
    mosaic_layout = MosaicLayout(
        **vars(layout),
        color_filter=color_filter,
        measurement_size=tuple(y.shape[2:]),
        unsampled_count=2 * problem.y[0].numel() if physics is problem.physics else 0,
    )
    return replace(problem, physics=physics, y=y, start=start, has_independent_channels=False), mosaic_layout
