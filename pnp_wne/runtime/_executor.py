"""Execution of independent tasks, in this process or on the workers of a Dask cluster."""

import functools
import io
import pickle
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import torch

from ._extras import require_extra

# Submitted tasks for each worker. A longer queue would only hold more items and results in memory.
_QUEUE_LENGTH_PER_WORKER = 4

_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_DEVICE_LOCK = threading.RLock()


class Executor(Protocol):
    """Applies a function to independent items."""

    @property
    def is_remote(self) -> bool:
        """Whether the function runs in other processes, so that it must be picklable and cannot modify the caller."""

    def count_workers(self) -> int:
        """Return the number of items that can be processed at a time."""

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `function(item)` for each item, in order.

        `items` is consumed only a few entries ahead of the results. Exceptions and warnings reach the caller.

        Args:
            function: It is pickled once, and unpickled once on each worker, where it may cache what items share. It
                must be idempotent, because the items of a lost worker are processed again.
            items: Picklable arguments.
        """


class LocalExecutor:
    """The `Executor` that runs one item at a time in this process, where PyTorch already uses all cores."""

    is_remote = False

    def count_workers(self) -> int:
        """Return 1."""
        return 1

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Call the built-in `map`."""
        return map(function, items)


def get_current_worker() -> Any:
    """Return the `distributed.Worker` that runs the calling task, or None outside a cluster."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None


@functools.cache
def _select_gpu_index(worker_address: str) -> int:
    """Assign the GPUs of a host to its workers in turn."""
    import distributed

    workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"]
    host = workers[worker_address]["host"]
    local_rank = sorted(address for address in workers if workers[address]["host"] == host).index(worker_address)
    # The UUID gives all workers one order, even if CUDA_VISIBLE_DEVICES is permuted for each of them.
    indices = sorted(
        range(torch.cuda.device_count()), key=lambda index: str(torch.cuda.get_device_properties(index).uuid)
    )
    return indices[local_rank % len(indices)]


@contextmanager
def reserve_device() -> Iterator[None]:
    """Give the calling task exclusive use of this process's device.

    Dask runs several tasks at a time in threads, which would multiply the memory of a solve without making it faster.
    On a worker of a cluster, the task gets as many PyTorch threads as the worker has, and the worker's own GPU.
    """
    with _DEVICE_LOCK, ExitStack() as cleanup:
        if (worker := get_current_worker()) is not None:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(worker.state.nthreads)
            if torch.cuda.device_count() > 1:
                cleanup.enter_context(torch.cuda.device(_select_gpu_index(worker.address)))
        yield


def _serialize(value: object) -> bytes:
    """Cloudpickle `value`. PyTorch cannot unpickle its wider unsigned types, so they travel as signed views."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, entry: object) -> Any:
            if isinstance(entry, torch.Tensor) and entry.dtype in _SIGNED_DTYPES:
                return _view_as_dtype, (entry.view(_SIGNED_DTYPES[entry.dtype]), entry.dtype)
            return super().reducer_override(entry)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def _view_as_dtype(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reinterpret the bytes of `values`."""
    return values.view(dtype)


class _SharedFunction:
    """A pickled function that each worker unpickles at its first use, and keeps until the `map` ends."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._payload,)

    @functools.cached_property
    def _function(self) -> Any:
        return pickle.loads(self._payload)

    def process_item(self, item_payload: bytes) -> tuple[Any, list[Warning | str]]:
        """Return the function's result for a pickled item, and the warnings that it emitted."""
        with reserve_device(), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", UserWarning)
            result = self._function(pickle.loads(item_payload))
        return result, [warning.message for warning in caught_warnings]


class DaskExecutor:
    """The `Executor` that runs one item at a time on each worker of a cluster.

    Args:
        client: A connected `distributed.Client`.
    """

    is_remote = True

    def __init__(self, client: Any) -> None:
        self._client = client

    def count_workers(self) -> int:
        """Return the current number of workers, or 1 for an adaptive cluster that waits for its first task."""
        return max(1, len(self._client.nthreads()))

    def _gather_result(self, future: Any) -> Any:
        """Wait for one item, and repeat its warnings in this process."""
        import distributed

        try:
            result, messages = future.result()
        except distributed.KilledWorker as error:
            raise RuntimeError(
                "A task ended several workers in turn, most likely by exceeding their memory limit: "
                "start fewer workers with more memory each."
            ) from error
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return result

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Submit the items, with a bounded queue; see `Executor.map`."""
        # Unlike scattered data, the result of a task is restored if the worker that holds it is lost.
        shared_function = self._client.submit(_SharedFunction, _serialize(function), pure=False)
        futures: deque[Any] = deque()
        try:
            for item in items:
                # As bytes, an item is not searched for task keys, and the scheduler does not unpickle it.
                payload = _serialize(item)
                futures.append(self._client.submit(_SharedFunction.process_item, shared_function, payload, pure=False))
                while len(futures) >= _QUEUE_LENGTH_PER_WORKER * self.count_workers():
                    yield self._gather_result(futures.popleft())
            while futures:
                yield self._gather_result(futures.popleft())
        finally:
            for future in (*futures, shared_function):
                future.release()


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor]:
    """Provide an executor for the duration of a `with` block.

    Args:
        scheduler: The address of a Dask scheduler, such as "tcp://10.0.0.1:8786", or None to run in this process.

    Yields:
        The executor.

    Raises:
        ImportError: `scheduler` is specified, but Dask is not installed.
        OSError: The scheduler does not answer.
    """
    if scheduler is None:
        yield LocalExecutor()
        return
    with require_extra("dask", "scheduler (--scheduler)"):
        import distributed
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(
            f"scheduler is {scheduler!r}, but no Dask scheduler answers there ({error}): "
            "give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from error
    with client:
        yield DaskExecutor(client)
