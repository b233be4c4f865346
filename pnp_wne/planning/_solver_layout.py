"""Conversion between deepinv's layout and the solver's, in which channels may be batch elements."""

from dataclasses import dataclass
from typing import Any

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from ..modalities import Modality
from ..operators import (
    ChannelSplit,
    NoiseMap,
    NoiseModel,
    NormalizedProblem,
    Space,
    WhiteNoise,
    broadcast_per_image,
    divide_or_zero,
    pad_edges,
    require_finite,
    to_channels,
)


@dataclass(frozen=True, kw_only=True)
class SolverLayout:
    """Maps images, metrics and noise models between a `Problem` and the solver.

    Attributes:
        physics: The deepinv operator.
        modality: The modality of the converted operator.
        space: The image space before any channel split.
        split: How channels became batch elements, or None if they did not.
        whole_domain: Images keep the unmeasured margin of an operator with an unknown boundary.
        output_device: The device of exported tensors.
    """

    physics: LinearPhysics
    modality: Modality[Any]
    space: Space
    split: ChannelSplit | None
    whole_domain: bool
    output_device: torch.device

    def fold_channels(self, values: Tensor) -> Tensor:
        """Apply the channel split to values that broadcast against the batch."""
        return values if self.split is None else self.split.fold(values)

    def unfold_channels(self, values: Tensor) -> Tensor:
        """Undo `fold_channels` on values with one row per solver batch element, and move them to `output_device`."""
        values = values.to(self.output_device)
        return values if self.split is None else self.split.unfold(values)

    def group_by_image(self, metrics: Tensor) -> Tensor:
        """Reshape metrics from (..., solver batch) to (..., B, problems per image), on `output_device`."""
        group_size = 1 if self.split is None else self.split.distinct_channel_count
        return torch.unflatten(metrics.to(self.output_device), -1, (-1, group_size))

    def export_image(self, x: Tensor) -> Tensor:
        """Convert a batch of the solver's images, already in the caller's units, to deepinv's layout."""
        x = self.unfold_channels(x)
        if not self.whole_domain:
            x = self.modality.crop_image(self.physics, x)
        return self.modality.to_physics_dtype(x).contiguous()

    def import_image(self, start: Tensor, image_count: int) -> Tensor:
        """Convert the caller's initial image to the solver's layout.

        Args:
            start: Shape (`image_count` or 1, C, *spatial), with or without the unmeasured margin.
            image_count: The batch size of the problem.

        Returns:
            A float64 batch in the caller's units. A missing margin repeats the edge values.

        Raises:
            ValueError: `start` is not finite, or does not have the shape of the result.
        """
        space = self.space
        x = start
        if space.is_complex and (x.is_complex() or 2 * x.shape[1] == space.channels):
            x = to_channels(x + 0j)
        if space.is_complex and x.shape[1] == 2:
            # Further sets of coil maps start from zero.
            x = torch.cat([x, x.new_zeros(len(x), space.channels - 2, *x.shape[2:])], dim=1)
        cropped_size = tuple(self.modality.crop_image(self.physics, torch.empty(space.size, device="meta")).shape)
        has_valid_shape = x.shape[1:] in ((space.channels, *cropped_size), space.shape) and len(x) in (1, image_count)
        if x.is_complex() or not has_valid_shape:
            raise ValueError(
                f"start is {start.dtype} of shape {tuple(start.shape)}, read as (B, C, ...). It must be like the "
                f"result, {(image_count, space.channels, *cropped_size)}."
            )
        require_finite("start", x)
        offsets = [(length - given) // 2 for length, given in zip(space.size, x.shape[2:], strict=True)]
        return self.fold_channels(pad_edges(x.cpu().double(), space, offsets).expand(image_count, *space.shape))

    def normalize_noise_model(self, model: NoiseModel, problem: NormalizedProblem) -> NoiseModel:
        """Convert a specified noise model to the units and layout of `problem`.

        Args:
            model: Tensor parameters in the caller's units and deepinv's layout.
            problem: The normalized problem.

        Returns:
            The converted model.

        Raises:
            ValueError: The model counts photons, but the image is complex.
        """
        if model.shot_noise is not None and not self.modality.accepts_photon_noise:
            raise ValueError("sigma is a model of photon noise, but the image is complex.")
        return model.transform(_Normalization(self, problem))

    def denormalize_noise_model(self, model: NoiseModel, problem: NormalizedProblem) -> NoiseModel:
        """Convert an estimated noise model to a form that `solve` accepts as `sigma`.

        Args:
            model: A model in the units and layout of `problem`.
            problem: The normalized problem.

        Returns:
            The model in the caller's units and deepinv's layout.
        """
        if isinstance(model, WhiteNoise) and self.split is not None and self.split.distinct_channel_count > 1:
            # Each channel has its own level.
            model = NoiseMap(model.sigma)
        return model.transform(_Denormalization(self, problem))


@dataclass(frozen=True)
class _Normalization:
    """The `ParameterTransform` from the caller's units to normalized units."""

    layout: SolverLayout
    problem: NormalizedProblem

    def _arrange_entries(self, values: Tensor) -> Tensor:
        """Reorder values that broadcast against the measurement in the same way as the measurement."""
        values = values.to(self.problem.y.device)
        if values.numel() == 1:
            return broadcast_per_image(values, self.problem.y)
        return self.layout.fold_channels(self.problem.operator.arrange_values(values))

    def map_image_sigma(self, name: str, values: Tensor) -> Tensor:
        sigma = broadcast_per_image(values.to(self.problem.y.device), self.problem.y)
        return self.problem.normalize_sigma(self.layout.fold_channels(sigma))

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return self.problem.normalize_sigma(self._arrange_entries(values))

    def map_value(self, name: str, values: Tensor) -> Tensor:
        return self.problem.normalize_value(self._arrange_entries(values))

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        problem = self.problem
        size = self.layout.modality.get_measurement_size(problem.y)
        spectrum = self.layout.fold_channels(values.to(problem.y.device))
        # The square of the unit may be outside the range of float32.
        unit = broadcast_per_image(problem.denormalize_sigma(torch.ones_like(problem.scale)).double(), spectrum)
        return divide_or_zero(divide_or_zero(spectrum, unit), unit).to(problem.y.dtype).expand(-1, -1, *size)


@dataclass(frozen=True)
class _Denormalization:
    """The `ParameterTransform` from normalized units to the caller's units."""

    layout: SolverLayout
    problem: NormalizedProblem

    def map_image_sigma(self, name: str, values: Tensor) -> Tensor:
        return self.problem.denormalize_sigma(values).flatten().to(self.layout.output_device)

    def map_sigma(self, name: str, values: Tensor) -> Tensor:
        return self.layout.unfold_channels(self.problem.denormalize_sigma(values))

    def map_value(self, name: str, values: Tensor) -> Tensor:
        values = self.problem.denormalize_value(values)
        operator = self.problem.operator
        is_measured = operator.flat_field != 0
        if (operator.flat_field[is_measured] == operator.flat_field.amax()).all():
            # A binary mask zeroes the value at unobserved pixels; report the one value of the observed pixels.
            values = torch.where(is_measured, values, -torch.inf).amax(operator.space.axes, keepdim=True)
        return self.layout.unfold_channels(values)

    def map_spectrum(self, name: str, values: Tensor) -> Tensor:
        unit = self.problem.denormalize_sigma(torch.ones_like(self.problem.scale)).double()
        return self.layout.unfold_channels(values * broadcast_per_image(unit, values).square())
