"""Device selection."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ._processes import get_torchrun_variable


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Validate a device, or select the default one.

    Args:
        device: The requested device. None selects the GPU of this process's local rank under `torchrun`, otherwise
            the current GPU, or the CPU if CUDA is unavailable.

    Returns:
        The device. A GPU has an explicit index, so that it compares equal to the `device` of its tensors.

    Raises:
        ValueError: `device` is unknown or unavailable.
    """
    if device is None and torch.cuda.is_available():
        index = get_torchrun_variable("LOCAL_RANK", default=torch.cuda.current_device())
        return torch.device("cuda", index % torch.cuda.device_count())
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from error


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU current within a `with` block; otherwise libraries create their streams and plans on GPU 0.

    Args:
        device: Any device.

    Returns:
        A context manager, which does nothing unless `device` is a CUDA device.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
