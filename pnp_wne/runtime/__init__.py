"""Runtime support: devices, processes, executors, reduced precision, CUDA graphs and atomic file writes."""

from ._atomic import create_directory_atomically, open_atomic, remove_stale_temporary_files, write_atomically
from ._devices import resolve_device, use_device
from ._executor import Executor, LocalExecutor, get_current_worker, open_executor, reserve_device
from ._extras import require_extra
from ._flattened import FlattenedObject
from ._graphs import CudaGraphFunction
from ._memory import is_out_of_memory
from ._precision import has_fast_bfloat16, use_mixed_precision
from ._processes import broadcast_from_rank_zero, get_rank, get_world_size, join_process_group, wait_at_barrier

__all__ = [
    "CudaGraphFunction",
    "Executor",
    "FlattenedObject",
    "LocalExecutor",
    "broadcast_from_rank_zero",
    "create_directory_atomically",
    "get_current_worker",
    "get_rank",
    "get_world_size",
    "has_fast_bfloat16",
    "is_out_of_memory",
    "join_process_group",
    "open_atomic",
    "open_executor",
    "remove_stale_temporary_files",
    "require_extra",
    "reserve_device",
    "resolve_device",
    "use_device",
    "use_mixed_precision",
    "wait_at_barrier",
    "write_atomically",
]
