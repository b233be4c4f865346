"""Migration of model files and checkpoints to the current format. No other module depends on earlier versions."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._container import Container

# Version 3 of checkpoints renamed the layers of the noise estimation network.
_NOISE_NETWORK_LAYER_NAMES = {
    "of_blocks": "patch_embedding",
    "of_plane": "plane_embedding",
    "mix": "input_projection",
    "rounds": "layers",
    "level": "variance_head",
    "verdicts": "classifier_head",
    "offer": "attention_projection",
    "own": "patch_projection",
    "whole": "plane_update",
    "shared": "plane_projection",
    "update": "patch_update",
}


def migrate_model(stored: Container) -> dict[str, Any]:
    """Convert the header of a model file to the current version.

    Version 1 has no "specification" entry. It stores `channels` and `blind` under "wrapper", and `knows_its_sensor`
    follows from the training record.

    Args:
        stored: A model file of any supported version.

    Returns:
        A header that `build_denoiser` accepts.
    """
    header = stored.header
    if header["version"] > 1:
        return header
    wrapper = dict(header["wrapper"])
    channels = wrapper.pop("channels")
    is_blind = wrapper.pop("blind")
    is_unet = "head.weight" in stored.tensors and "body.coarser.0.weight" in stored.tensors
    if is_blind:
        sigma_support = "none"
    elif is_unet:
        sigma_support = "map"
    else:
        sigma_support = "level"
    capabilities = {
        "channels": channels,
        "sigma": sigma_support,
        "knows_its_sensor": is_unet and "noisy" in header["record"].get("data", ""),
    }
    return header | {"wrapper": wrapper, "specification": capabilities}


def migrate_checkpoint(stored: Container, job: Any, model: dict[str, Any] | None) -> dict[str, Any]:
    """Convert the header of a checkpoint to the current version.

    Version 1 stores no model description and only some of the job's settings. The missing values are taken from the
    resuming run, except that the size of a U-Net is read from the stored weights. The initial model is unknown, so the
    training record is left empty.

    Args:
        stored: A checkpoint of any supported version.
        job: The JSON-serializable settings that identify the resuming run.
        model: The resuming run's `describe_denoiser` output, or None if it does not train a `WNE`.

    Returns:
        A header with "job" and "model" entries.
    """
    header = stored.header
    if header["version"] > 1:
        return header
    architecture: dict[str, Any] = {}
    if model is not None:
        architecture = model["architecture"]
        if architecture.get("name") == "unet":
            architecture = architecture | _infer_unet_size(stored.tensors)
        model = model | {"architecture": architecture, "record": {}}
    return header | {"job": _complete_job(header["job"], job, architecture), "model": model}


def migrate_checkpoint_tensors(stored: Container) -> dict[str, Tensor]:
    """Convert the tensor names of a checkpoint to the current version.

    Args:
        stored: A checkpoint of any supported version.

    Returns:
        The same tensors. Only the names in a checkpoint of the noise estimation network change.
    """
    is_noise_network = {"model/of_blocks.weight", "model/verdicts.0.weight"} <= stored.tensors.keys()
    if stored.header["version"] > 2 or not is_noise_network:
        return stored.tensors
    return {
        re.sub(r"\w+", lambda word: _NOISE_NETWORK_LAYER_NAMES.get(word[0], word[0]), name): tensor
        for name, tensor in stored.tensors.items()
    }


def _complete_job(stored_job: Any, job: Any, architecture: dict[str, Any]) -> Any:
    """Fill the settings missing from `stored_job` from `job`, if both train the same backbone type and channels."""
    if not (isinstance(job, dict) and isinstance(stored_job, dict) and job.keys() & stored_job.keys()):
        return stored_job
    stored_architecture = stored_job.get("architecture", architecture)
    if any(stored_architecture.get(key) != architecture.get(key) for key in ("name", "channels")):
        return stored_job
    return {name: stored_job.get(name, value) for name, value in job.items()}


def _infer_unet_size(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Read the `widths` and `blocks` of a `FastUNet` from a checkpoint's tensors; the result is empty without one."""
    widths = []
    blocks = []
    input_weight_key = "model/backbone.head.weight"
    scale_prefix = "model/backbone.body."
    while input_weight_key in tensors:
        block_pattern = re.compile(re.escape(scale_prefix) + r"(encode\.)?\d+\.first\.weight")
        widths.append(len(tensors[input_weight_key]))
        blocks.append(len([key for key in tensors if block_pattern.fullmatch(key)]))
        input_weight_key = f"{scale_prefix}coarser.0.weight"
        scale_prefix = f"{scale_prefix}coarser.1."
    return {"widths": widths, "blocks": blocks} if widths else {}
