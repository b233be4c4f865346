"""Reduced precision, used only where the hardware supports it."""

import torch


def has_fast_bfloat16(device: torch.device) -> bool:
    """Check for native bfloat16 arithmetic. Emulated bfloat16 is many times slower than float32.

    Args:
        device: Any device.

    Returns:
        True for a CUDA device with native support, and for a CPU with AVX512-BF16, which every CPU with AMX has.
    """
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Enable bfloat16 autocasting within a `with` block. Use it for network calls only.

    Data steps and schedules require float32.

    Args:
        device: The network's device.

    Returns:
        An autocast context, which is disabled unless `has_fast_bfloat16(device)`.
    """
    device_type = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(device_type, dtype=torch.bfloat16, enabled=has_fast_bfloat16(device))
