"""The container format of model files and checkpoints: safetensors with a JSON header, so loading never runs code."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..runtime import remove_stale_temporary_files, write_atomically

_HEADER_KEY = "pnp_wne"
_FORMAT_VERSIONS = {"model": 2, "checkpoint": 3}


class Container(NamedTuple):
    """The content of a model file or checkpoint.

    Attributes:
        header: The decoded JSON header, including "kind" and "version".
        tensors: The tensors by name, on the CPU.
    """

    header: dict[str, Any]
    tensors: dict[str, Tensor]


def write_container(path: Path, kind: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write a file atomically, in the current format version.

    Args:
        path: The target file.
        kind: "model" or "checkpoint".
        header: JSON-serializable metadata.
        tensors: The tensors by name, on any device.

    Raises:
        OSError: The file cannot be written.
    """
    metadata = {_HEADER_KEY: json.dumps({"kind": kind, "version": _FORMAT_VERSIONS[kind], **header})}
    # Cloning separates tied weights, which safetensors rejects.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    remove_stale_temporary_files(path.parent)
    write_atomically(path, save(copies, metadata))


def read_container(path: Path, kind: str) -> Container:
    """Read a file of the current or an earlier format version, without migrating it.

    Args:
        path: The file.
        kind: The expected kind, "model" or "checkpoint".

    Returns:
        Its header and tensors.

    Raises:
        ValueError: The file is truncated, is not of this kind, or has a newer format version.
    """
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
            # Without a copy the file would stay memory-mapped, and Windows could not replace it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a valid safetensors file ({error}). Pass a file that `train` wrote."
        ) from error
    if header.get("kind") != kind:
        raise ValueError(f"{path} is not a pnp_wne {kind} file. Pass a file that `train` wrote.")
    if header["version"] > _FORMAT_VERSIONS[kind]:
        raise ValueError(f"{path} has format version {header['version']}, newer than this release: upgrade pnp_wne.")
    return Container(header=header, tensors=tensors)
