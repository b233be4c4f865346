"""Detection of out-of-memory errors, which each allocator reports differently."""

# PyTorch has an exception class only for GPU allocations, and the FFT libraries have none.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    """Check whether an exception reports a failed allocation.

    Args:
        error: Any exception.

    Returns:
        True for a `MemoryError`, and for a `RuntimeError` with the message of a CPU, GPU or FFT allocator.
    """
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_MESSAGES)
