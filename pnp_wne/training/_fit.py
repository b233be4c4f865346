"""The training loop, with limits on time and steps, validation, checkpoints and data parallelism."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from tqdm.auto import tqdm

from ..runtime import get_rank, get_world_size, join_process_group, use_device
from ._checkpoint import read_checkpoint, write_checkpoint
from ._trainer import LossTerm, Trainer

type TrainingLoss = Callable[[np.random.Generator], Tensor | Sequence[LossTerm]]
type ValidationLoss = Callable[[np.random.Generator], Tensor]

_WARMUP_STEP_COUNT = 50
# A run is validated and checkpointed about this many times, and at least once in the interval below.
_VALIDATION_COUNT = 20
_MAX_CHECKPOINT_INTERVAL_SECONDS = 120
# Of the steps between two validations. Above this the run is treated as diverged.
_MAX_NON_FINITE_FRACTION = 0.02


@dataclass
class Progress:
    """The progress of a training run. The field names are keys in checkpoints and in `WNE.record`.

    Attributes:
        seconds: The elapsed training time, including that before a resumption.
        steps: The number of optimizer steps taken.
        curve: One row for each validation: seconds, steps, mean training loss since the previous row, and
            validation loss.
    """

    seconds: float = 0.0
    steps: int = 0
    curve: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class TrainingLimits:
    """The limits of a run, which ends when it reaches either.

    With `steps` alone the weights do not depend on the clock, so a seed reproduces the run.

    Attributes:
        minutes: The maximum training time, or None for no limit.
        steps: The maximum number of optimizer steps, or None for no limit.

    Raises:
        ValueError: If both are None, or if either is not positive.
    """

    minutes: float | None
    steps: int | None

    def __post_init__(self) -> None:
        if self.minutes is None and self.steps is None:
            raise ValueError("minutes and steps are both None: specify at least one limit.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise ValueError(f"minutes is {self.minutes}: specify a positive, finite number.")
        if self.steps is not None and (not isinstance(self.steps, Integral) or self.steps < 1):
            raise ValueError(f"steps is {self.steps!r}: specify an integer of at least 1.")

    def compute_completed_fraction(self, progress: Progress) -> float:
        """Return the fraction, from 0 to 1, that `progress` has reached of the nearer limit."""
        time_fraction = 0.0 if self.minutes is None else progress.seconds / (60 * self.minutes)
        step_fraction = 0.0 if self.steps is None else progress.steps / self.steps
        return min(1.0, max(time_fraction, step_fraction))


def _broadcast_elapsed_time(seconds: float, device: torch.device) -> float:
    """Return the elapsed time of rank 0, so that all ranks take the same steps at the same learning rate."""
    if get_world_size() == 1:
        return seconds
    elapsed_time = torch.tensor(seconds, device=device)
    distributed.broadcast(elapsed_time, 0)
    return float(elapsed_time)


def _broadcast_weights(model: nn.Module) -> None:
    """Overwrite the parameters and buffers on every rank with those of rank 0."""
    if get_world_size() == 1:
        return
    for tensor in model.state_dict().values():
        buffer = tensor.contiguous()
        distributed.broadcast(buffer, 0)
        tensor.copy_(buffer)


def _create_progress_bar(completed_fraction: float, is_visible: bool | None) -> tqdm:
    """Create a bar in percent that only rank 0 shows. If `is_visible` is None, it is shown on a terminal."""
    disable = None if is_visible is None else not is_visible
    if get_rank() > 0:
        disable = True
    return tqdm(total=100, initial=round(100 * completed_fraction), unit="%", disable=disable)


def _check_gradients(trainer: Trainer, step_count: int) -> None:
    """Raise if too many of the last `step_count` gradients were not finite; otherwise reset the counter."""
    non_finite_count = int(trainer.non_finite_count)
    if non_finite_count > _MAX_NON_FINITE_FRACTION * step_count:
        raise FloatingPointError(
            f"The gradient was not finite in {non_finite_count} of the last {step_count} steps. "
            "The last checkpoint is intact."
        )
    trainer.non_finite_count.zero_()


@torch.no_grad()
def _validate_model(model: nn.Module, validation_loss: ValidationLoss, seed: int) -> float:
    """Return the validation loss in evaluation mode, with the same random draws at every call."""
    model.eval()
    return float(validation_loss(np.random.default_rng(seed)))


def fit(
    model: nn.Module,
    loss: TrainingLoss,
    validation_loss: ValidationLoss,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    rate: float = 0.005,
    tables: Sequence[Tensor] = (),
    checkpoint: Path | None = None,
    job: object = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Progress:
    """Minimize `loss` with Muon and Adam, at a learning rate that warms up and then falls linearly to zero.

    Under `torchrun` the run is data-parallel: each rank draws different batches, and the gradients are averaged.

    Args:
        model: The module to train in place, on the device where it is. It is left in evaluation mode.
        loss: Draws a batch from the given generator and returns the scalar loss. It may instead return a sequence of
            `LossTerm`s, which a GPU evaluates as CUDA graphs.
        validation_loss: Returns the scalar loss on held-out data. Its generator has the same seed at every call.
        minutes: The maximum training time.
        steps: The maximum number of optimizer steps. The run ends at whichever limit it reaches first.
        rate: The peak learning rate of Muon. Those of Adam are derived from it.
        tables: Schedule coefficients to optimize together with the weights.
        checkpoint: A file that is written at every validation. If it exists, the run resumes from it.
        job: JSON value that distinguishes this run's checkpoint from that of another run.
        seed: Seeds the generator of each step, together with the rank and the step index.
        progress: Whether to show a progress bar. By default it is shown on a terminal.

    Returns:
        The elapsed time, the step count and the loss curve.

    Raises:
        ValueError: If neither limit is given, if a limit is not positive, or if `checkpoint` has a different `job`.
        FloatingPointError: If more than 2% of the gradients between two validations are not finite.
    """
    device = next(model.parameters()).device
    limits = TrainingLimits(minutes=minutes, steps=steps)
    trainer = Trainer(model, tables, rate, device)
    history = Progress()
    stored = read_checkpoint(checkpoint, job, model, device)
    if stored is not None:
        trainer.load_state_dict(stored.tensors)
        history = Progress(**stored.header["progress"])

    join_process_group(device)
    completed_fraction = limits.compute_completed_fraction(history)
    with use_device(device), _create_progress_bar(completed_fraction, progress) as bar:
        _broadcast_weights(model)
        start_time = time.monotonic() - history.seconds
        while completed_fraction < 1:
            validation_fraction = min(1, completed_fraction + 1 / _VALIDATION_COUNT)
            validation_seconds = history.seconds + _MAX_CHECKPOINT_INTERVAL_SECONDS
            training_losses = []
            while completed_fraction < validation_fraction and history.seconds < validation_seconds:
                model.train()
                batch_loss = loss(np.random.default_rng([seed, get_rank(), history.steps]))
                history.steps += 1
                warmup_factor = min(1, history.steps / _WARMUP_STEP_COUNT)
                training_losses.append(trainer.step(batch_loss, warmup_factor * (1 - completed_fraction)))
                history.seconds = _broadcast_elapsed_time(time.monotonic() - start_time, device)
                completed_fraction = limits.compute_completed_fraction(history)
                if not bar.disable:
                    bar.update(round(100 * completed_fraction) - bar.n)

            _check_gradients(trainer, len(training_losses))
            validation_value = _validate_model(model, validation_loss, seed)
            training_value = float(torch.stack(training_losses).nanmean())
            history.curve.append([round(history.seconds, 1), history.steps, training_value, validation_value])
            bar.set_postfix(steps=history.steps, validation=f"{validation_value:.4f}")
            if checkpoint is not None:
                write_checkpoint(checkpoint, job, model, asdict(history), trainer.state_dict())
    model.eval().zero_grad()
    return history
