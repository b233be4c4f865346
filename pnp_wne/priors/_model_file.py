"""Model files: a prior's weights, and the description from which it is rebuilt."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import backbones
from ..samplers import ScheduleModel
from ._container import read_container, write_container
from ._migrations import migrate_model
from ._wne import WNE


def describe_denoiser(denoiser: WNE) -> dict[str, Any]:
    """Serialize everything about a denoiser except its weights.

    Args:
        denoiser: The denoiser.

    Returns:
        The JSON-serializable entries of a model file's header: "architecture", "wrapper", "specification" (the
        capabilities), "tunings" (the schedule models) and "record" (the training metadata).
    """
    return {
        "architecture": denoiser.architecture,
        "wrapper": {"predicts_noise": denoiser.predicts_noise, "pretrained": denoiser.pretrained},
        "specification": asdict(denoiser.capabilities),
        "tunings": {key: model.to_json() for key, model in denoiser.schedule_models.items()},
        "record": denoiser.record,
    }


def build_denoiser(description: dict[str, Any], backbone: nn.Module | None = None) -> WNE:
    """Construct a denoiser from its description, without loading weights.

    Args:
        description: The output of `describe_denoiser`.
        backbone: The module to wrap. By default, an untrained one of the described architecture is built.

    Returns:
        The denoiser, with the described capabilities, schedule models and training metadata.
    """
    if backbone is None:
        # Initializing the weights must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]):
            backbone = backbones.build(**description["architecture"])
    denoiser = WNE(backbone, **description["wrapper"])
    denoiser.capabilities = replace(denoiser.capabilities, **description["specification"])
    denoiser.architecture = description["architecture"]
    denoiser.record = description["record"]
    denoiser.schedule_models = {key: ScheduleModel.from_json(stored) for key, stored in description["tunings"].items()}
    return denoiser


def save_denoiser(denoiser: WNE, path: str | Path, *, half_precision: bool = False) -> None:
    """Write a denoiser's weights, architecture, capabilities, schedule models and training metadata to one file.

    Args:
        denoiser: A `WNE` whose backbone is a `torch.nn.Module`.
        path: The target file, conventionally `*.safetensors`. An existing file is replaced atomically.
        half_precision: Store floating-point tensors as float16, which halves the file size.

    Raises:
        TypeError: `denoiser` is not a `WNE`, or its backbone is not a module.
        OSError: The file cannot be written.
    """
    if not isinstance(denoiser, WNE) or not isinstance(denoiser.backbone, nn.Module):
        actual = type(denoiser).__name__
        if isinstance(denoiser, WNE):
            actual += f" around a {type(denoiser.backbone).__name__}"
        raise TypeError(f"denoiser is a {actual}. Only a WNE around a torch module can be saved.")
    weights = denoiser.backbone.state_dict()
    if half_precision:
        weights = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    write_container(Path(path), "model", describe_denoiser(denoiser), weights)


def read_model(path: Path, backbone: nn.Module | None) -> WNE:
    """Load a model file of any supported version.

    Args:
        path: The file.
        backbone: The module to load the weights into, or None to build the stored architecture.

    Returns:
        The denoiser, on the CPU unless `backbone` is elsewhere, in evaluation mode.

    Raises:
        ValueError: The file is invalid, requires a `backbone`, or has weights that do not match the backbone.
    """
    stored = read_container(path, "model")
    description = migrate_model(stored)
    if backbone is None and not description["architecture"]:
        raise ValueError(f"{path} was trained on a custom backbone: call load_denoiser(path, backbone=...).")
    denoiser = build_denoiser(description, backbone)
    try:
        denoiser.get_submodule("backbone").load_state_dict(stored.tensors)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit {type(denoiser.backbone).__name__}: {error}") from error
    denoiser.eval()
    return denoiser
