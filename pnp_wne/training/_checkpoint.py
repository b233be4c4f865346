"""Training checkpoints: the job description, the model, the optimizer state and the progress of one run."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..priors import (
    WNE,
    Container,
    build_denoiser,
    describe_denoiser,
    migrate_checkpoint,
    migrate_checkpoint_tensors,
    read_container,
    write_container,
)
from ..runtime import broadcast_from_rank_zero, get_rank


def _describe_model(model: nn.Module) -> dict[str, Any] | None:
    """Return the JSON description that rebuilds a `WNE`, or None for any other module."""
    return describe_denoiser(model) if isinstance(model, WNE) else None


def read_checkpoint(path: Path | None, job: object, model: nn.Module, device: torch.device) -> Container | None:
    """Read a checkpoint on rank 0 and broadcast it, since the other ranks may not have access to that file system.

    Args:
        path: The checkpoint file, or None for a run without checkpoints.
        job: JSON value that identifies the current run.
        model: The model of the current run. It supplies the description that format version 1 lacks.
        device: The device of this process, for the broadcast.

    Returns:
        The checkpoint migrated to the current format, or None if there is no file.

    Raises:
        ValueError: If the file is not a checkpoint, or was written for a different `job`.
    """
    checkpoint = None
    if get_rank() == 0 and path is not None and path.exists():
        checkpoint = read_container(path, "checkpoint")
    checkpoint = broadcast_from_rank_zero(checkpoint, device)
    if checkpoint is None:
        return None
    header = migrate_checkpoint(checkpoint, job, _describe_model(model))
    if header["job"] != job:
        raise ValueError(
            f"The checkpoint {path} belongs to a run with different data, settings or initial model "
            f"(job={header['job']}, expected {job}): delete it, or change the output."
        )
    return Container(header=header, tensors=migrate_checkpoint_tensors(checkpoint))


def write_checkpoint(
    path: Path, job: object, model: nn.Module, progress: dict[str, Any], state: dict[str, Tensor]
) -> None:
    """Write a checkpoint atomically on rank 0; do nothing on the other ranks.

    Args:
        path: The checkpoint file.
        job: JSON value that identifies the run.
        model: The model, whose description is stored if it is a `WNE`.
        progress: The fields of `Progress`.
        state: The weights, schedule tables and optimizer state, from `Trainer.state_dict`.
    """
    if get_rank() == 0:
        header = {"job": job, "model": _describe_model(model), "progress": progress}
        write_container(path, "checkpoint", header, state)


def select_initial_model(path: Path | None, job: object, default_model: WNE, device: torch.device) -> WNE:
    """Return the model to pass to `fit`: that of the checkpoint if one exists, and otherwise `default_model`.

    The two can differ in architecture, for example if the bundled prior has changed size since the run started.

    Args:
        path: The checkpoint file, or None for a run without checkpoints.
        job: JSON value that identifies the current run.
        default_model: The model that a new run starts from. Its backbone is reused if the checkpoint was written
            for a user-defined module, whose architecture is not stored.
        device: The device of this process.

    Returns:
        `default_model`, or a model with the checkpoint's architecture, into which `fit` loads the stored weights.

    Raises:
        ValueError: If the checkpoint was written for a different `job`.
    """
    checkpoint = read_checkpoint(path, job, default_model, device)
    if checkpoint is None:
        return default_model
    description = checkpoint.header["model"]
    if description["architecture"]:
        return build_denoiser(description)
    return build_denoiser(description, default_model.get_submodule("backbone"))
