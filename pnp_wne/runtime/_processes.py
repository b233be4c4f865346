"""Ranks and collective operations for processes that `torchrun` started. All of them work in a single process too."""

import atexit
import os
from datetime import timedelta

import torch
from torch import distributed

# One process's subset of the input files can take far longer than another's.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


def get_torchrun_variable(name: str, default: int) -> int:
    """Read the integer environment variable `name` under `torchrun`, and otherwise return `default`.

    Cluster schedulers leave these variables set in shells that start only one process.
    """
    return int(os.environ[name]) if distributed.is_torchelastic_launched() else default


def get_rank() -> int:
    """Return the zero-based index of this process, whether or not it has joined the process group."""
    return distributed.get_rank() if distributed.is_initialized() else get_torchrun_variable("RANK", default=0)


def get_world_size() -> int:
    """Return the number of processes, whether or not they have formed the process group."""
    if distributed.is_initialized():
        return distributed.get_world_size()
    return get_torchrun_variable("WORLD_SIZE", default=1)


def _destroy_process_group() -> None:
    """Release the process group, unless the application has already done so."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def join_process_group(device: torch.device) -> None:
    """Form the process group, if there are several processes. It lasts until exit, since it cannot be formed twice.

    Args:
        device: This process's device. A GPU becomes the current one and selects NCCL; otherwise Gloo is used.
    """
    if get_world_size() <= 1:
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        atexit.register(_destroy_process_group)


def broadcast_from_rank_zero[T](value: T, device: torch.device) -> T:
    """Send a value from rank 0 to all processes. Every process must call this.

    Args:
        value: A picklable object. It is ignored on other ranks.
        device: This process's device.

    Returns:
        The `value` of rank 0.
    """
    join_process_group(device)
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values, src=0, device=device)
    return values[0]


def wait_at_barrier() -> None:
    """Block until all processes arrive. Call it before a failing exit, at which `torchrun` kills the others."""
    if get_world_size() > 1:
        join_process_group(torch.device("cpu"))
        distributed.barrier()
