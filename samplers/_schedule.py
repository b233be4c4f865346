"""The annealing schedules of HQS and ADMM, and the fitted model that predicts them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ._task import MAX_GAMMA, gamma_for

# These bounds keep the features of `ScheduleModel` within the range that it was fitted on.
_MIN_NOISE_LEVEL = 0.002
_MAX_NOISE_LEVEL = 0.5
_MIN_MEAN_EIGENVALUE = 0.005
# The logarithmic features are zero at these values.
_REFERENCE_NOISE_LEVEL = 0.02
_REFERENCE_MEAN_EIGENVALUE = 0.1
# Log sigma, log data weight, carry and relaxation.
_CURVE_COUNT = 4


def broadcast_to_batch(values: Tensor, batch: Tensor) -> Tensor:
    """Expand 1 or B `values` to shape (B, 1, 1, 1), with the dtype and device of `batch`."""
    singleton_axes = [1] * (batch.ndim - 1)
    return values.to(batch).reshape(-1, *singleton_axes).expand(len(batch), *singleton_axes)


@dataclass(frozen=True)
class Schedule:
    """The parameters of K annealing steps, one row for each. The last row applies to all later steps.

    The batch axis B may have length 1, for a schedule that all images share.

    Attributes:
        sigma: The noise level passed to the denoiser, (K, B, 1, 1, 1).
        gamma: The data-fidelity weight of the data step that precedes that denoiser call, (K, B, 1, 1, 1).
        carry: The momentum in HQS, or the retained fraction of the dual variable in ADMM, (K, B, 1, 1, 1).
        steps: Each image's number of annealing steps, (B, 1, 1, 1).
        final_gamma: The weight of a final data step on the result, (B, 1, 1, 1), or None for no such step.
        relaxation: The over-relaxation of the denoiser's update in HQS, (K, B, 1, 1, 1), or None for none.
    """

    sigma: Tensor
    gamma: Tensor
    carry: Tensor
    steps: Tensor
    final_gamma: Tensor | None = None
    relaxation: Tensor | None = None

    @classmethod
    def of(cls, sigma: Sequence[float], gamma: Sequence[float], carry: float) -> "Schedule":
        """Build a schedule that all images share from sequences of values.

        Args:
            sigma: The denoiser's noise level at each step, in the units of the image.
            gamma: The data-fidelity weight at each step. Values are clamped to `MAX_GAMMA`.
            carry: The momentum or dual decay of all steps: 0 for textbook HQS, 1 for textbook ADMM.

        Returns:
            A schedule of `len(sigma)` steps, with no final data step.

        Raises:
            ValueError: The sequences are empty or differ in length, or a value is out of range.
        """
        step_count = len(sigma)
        if len(gamma) != step_count or step_count == 0 or min(gamma) <= 0 or min(sigma) < 0:
            raise ValueError(
                f"sigma is {list(sigma)} and gamma is {list(gamma)}: "
                "a schedule needs at least one step, with one sigma >= 0 and one gamma > 0 for each."
            )
        table = torch.tensor([list(sigma), list(gamma), [carry] * step_count], dtype=torch.float64)
        sigma_column, gamma_column, carry_column = table.view(3, -1, 1, 1, 1, 1)
        return cls(
            sigma=sigma_column,
            gamma=gamma_column.clamp_max(MAX_GAMMA),
            carry=carry_column,
            steps=torch.full((1, 1, 1, 1), step_count),
        )

    @classmethod
    def from_single_step(cls, sigma: Tensor) -> "Schedule":
        """Build the schedule of plain denoising, in which the denoiser is applied once to the data itself.

        Args:
            sigma: The noise level, (B, 1, 1, 1).

        Returns:
            A one-step schedule whose data step is an exact constraint.
        """
        ones = torch.ones_like(sigma)
        return cls(sigma=sigma[None], gamma=MAX_GAMMA * ones[None], carry=0 * ones[None], steps=ones)

    def where(self, condition: Tensor, other: "Schedule") -> "Schedule":
        """Select between two schedules for each image, as `Tensor.where` does.

        Args:
            condition: True for the images that follow this schedule, (B, 1, 1, 1).
            other: The schedule of the remaining images. It has the same length and optional fields.

        Returns:
            The combined schedule.
        """
        selected_fields = {}
        for field in fields(self):
            values = getattr(self, field.name)
            if values is not None:
                selected_fields[field.name] = values.where(condition, getattr(other, field.name))
        return replace(self, **selected_fields)

    def get_row(self, index: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Look up the parameters of one step.

        Args:
            index: The zero-based step index. An index past the end selects the last row.
            like: A batch, (B, C, H, W), that supplies the batch size, dtype and device.

        Returns:
            `sigma`, `gamma` and `carry`, each (B, 1, 1, 1).
        """
        index = min(index, len(self.sigma) - 1)
        sigma = broadcast_to_batch(self.sigma[index], like)
        gamma = broadcast_to_batch(self.gamma[index], like)
        carry = broadcast_to_batch(self.carry[index], like)
        return sigma, gamma, carry


@dataclass(frozen=True)
class ScheduleModel:
    """A fitted, smooth map from the noise level and the operator to a schedule, for images in normalized units.

    Log sigma, log data weight, the logit of carry, and relaxation are each piecewise linear in the annealing
    progress, with evenly spaced knots. Every knot value, and the log weight of the final data step, is linear in
    8 features of the noise level and the operator.

    Attributes:
        knots: The coefficients of the knot values, (4, knot count, 8), or (3, knot count, 8) without relaxation.
        closing: The coefficients of the final data step, (8,).
        steps: The default number of annealing steps when no pixel is missing, and when nearly all are.
    """

    knots: Tensor
    closing: Tensor
    steps: tuple[int, int]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ScheduleModel":
        """Deserialize a model.

        Args:
            stored: A dictionary that `to_json` returned.

        Returns:
            The model, on the CPU.
        """
        return cls(
            knots=torch.tensor(stored["knots"]), closing=torch.tensor(stored["closing"]), steps=tuple(stored["steps"])
        )

    def to_json(self) -> dict[str, Any]:
        """Serialize the model.

        Returns:
            The lists "knots", "closing" and "steps", with coefficients rounded to 4 decimals.
        """
        return {
            "knots": _to_rounded_list(self.knots),
            "closing": _to_rounded_list(self.closing),
            "steps": [*self.steps],
        }

    def to(self, device: torch.device) -> "ScheduleModel":
        """Move the coefficients, as `Tensor.to` does.

        Args:
            device: The target device.

        Returns:
            A model whose coefficients are on `device`.
        """
        return ScheduleModel(knots=self.knots.to(device), closing=self.closing.to(device), steps=self.steps)

    def add_relaxation_row(self) -> "ScheduleModel":
        """Append zero relaxation coefficients, if there are none, so that they can be fitted.

        Returns:
            A model with 4 rows of `knots` that predicts the same schedules.
        """
        knots = torch.cat([self.knots, torch.zeros_like(self.knots[:1])])[:_CURVE_COUNT]
        return ScheduleModel(knots=knots, closing=self.closing, steps=self.steps)

    def get_default_step_count(self, dc_energy_loss: Tensor) -> Tensor:
        """Interpolate between the two values of `steps`, quadratically in `dc_energy_loss`.

        Args:
            dc_energy_loss: The fraction of the energy of a constant image that the operator removes, in [0, 1].

        Returns:
            The number of annealing steps, as a floating-point tensor shaped like `dc_energy_loss`.
        """
        min_steps, max_steps = self.steps
        return (min_steps + (max_steps - min_steps) * dc_energy_loss.square()).round()

    def build_schedule(
        self,
        noise: Tensor,
        mean_eigenvalue: Tensor,
        dc_energy_loss: Tensor,
        steps: Tensor,
        max_steps: int,
        strength: float = 1.0,
        contrast: Tensor | float = 1.0,
    ) -> Schedule:
        """Predict the schedule of a batch. Every tensor argument has shape (B, 1, 1, 1).

        Args:
            noise: The measurement noise level, with the operator scaled to unit norm.
            mean_eigenvalue: The mean eigenvalue of `A'A`: the fraction of the energy of white noise that `A` passes.
            dc_energy_loss: The fraction of the energy of a constant image that `A` removes.
            steps: The number of annealing steps.
            max_steps: The maximum of `steps`, passed separately so that no value is read back to the host.
            strength: A factor on the noise level passed to the denoiser.
            contrast: The ratio of the image contrast at which the annealing ends to that at which it starts.

        Returns:
            A schedule of `max_steps` rows.
        """
        features = _compute_features(noise / contrast, mean_eigenvalue, dc_energy_loss)
        knot_values = torch.tensordot(self.add_relaxation_row().knots.to(features), features, dims=1)

        step_indices = torch.arange(max_steps, device=steps.device).view(-1, *[1] * steps.ndim)
        progress = torch.where(step_indices + 1 >= steps, 1, step_indices / (steps - 1).clamp_min(1))
        log_sigma, log_weight, carry_logit, relaxation = _interpolate_knots(knot_values, progress)

        sigma = log_sigma.exp() * contrast**progress
        final_error = torch.tensordot(self.closing.to(features), features, dims=1).exp() * contrast
        gamma = gamma_for(sigma * log_weight.exp(), noise)
        final_gamma = gamma_for(final_error, noise)
        return Schedule(
            sigma=strength * sigma,
            gamma=gamma,
            carry=carry_logit.sigmoid(),
            steps=steps,
            final_gamma=final_gamma,
            relaxation=relaxation,
        )


def _to_rounded_list(coefficients: Tensor) -> list[Any]:
    """Convert a tensor to nested lists of values with 4 decimals."""
    return coefficients.detach().double().round(decimals=4).tolist()


def _compute_features(noise: Tensor, mean_eigenvalue: Tensor, dc_energy_loss: Tensor) -> Tensor:
    """Stack the 8 polynomial features that a `ScheduleModel` is linear in, (8, B, 1, 1, 1)."""
    bounded_noise = (noise.square() + _MIN_NOISE_LEVEL**2).sqrt().clamp_max(_MAX_NOISE_LEVEL)
    log_noise = (bounded_noise / _REFERENCE_NOISE_LEVEL).log() / 2
    log_eigenvalue = (mean_eigenvalue.clamp_min(_MIN_MEAN_EIGENVALUE) / _REFERENCE_MEAN_EIGENVALUE).log() / 2
    return torch.stack(
        [
            dc_energy_loss.new_ones(dc_energy_loss.shape),
            log_noise,
            log_eigenvalue,
            dc_energy_loss,
            log_noise.square(),
            log_noise * log_eigenvalue,
            log_noise * dc_energy_loss,
            log_eigenvalue * dc_energy_loss,
        ]
    )


def _interpolate_knots(knot_values: Tensor, progress: Tensor) -> Tensor:
    """Evaluate piecewise linear curves, (4, knot count, B, ...), at `progress` in [0, 1], (K, B, ...).

    The result has shape (4, K, B, ...).
    """
    knot_count = knot_values.shape[1]
    knot_indices = torch.arange(knot_count, device=progress.device).view(-1, *[1] * progress.ndim)
    weights = (1 - (progress * (knot_count - 1) - knot_indices).abs()).relu()
    return (knot_values.unsqueeze(2) * weights).sum(1)
