"""CUDA graphs, which launch the thousands of small kernels of a function in one call."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple

import torch

from ._flattened import FlattenedObject

# Starting a capture synchronizes the device, which would invalidate another thread's capture.
_GRAPH_LOCK = threading.RLock()


class _CapturedGraph(NamedTuple):
    """A graph, with the static tensors that a replay reads and writes."""

    graph: "torch.cuda.CUDAGraph"
    inputs: FlattenedObject
    outputs: FlattenedObject


class _CaptureStatus(Enum):
    """The reason why an argument signature has no graph."""

    SEEN_ONCE = auto()
    CAPTURE_FAILED = auto()


class _DeviceState:
    """The capture stream and the cuFFT plan bookkeeping that all graphs on one device share."""

    def __init__(self, device: torch.device) -> None:
        # Only graphs captured on the same stream can share a memory pool.
        self.stream = torch.cuda.Stream(device)
        # No other code transforms a tensor of this shape and dtype.
        self._sentinel = torch.zeros(3, 37, dtype=torch.complex128, device=device)
        self._plan_cache = torch.backends.cuda.cufft_plan_cache[device]
        self._fft_epoch = 0

    def update_fft_epoch(self) -> int:
        """Return a counter that increases whenever cuFFT plans, which graphs point into, may have been freed.

        PyTorch frees plans when its cache is full or cleared. Transforming the sentinel detects a cleared cache even
        if it has been refilled, because the sentinel's plan must then be created again.
        """
        previous_size = self._plan_cache.size
        torch.fft.fft(self._sentinel)
        size = self._plan_cache.size
        if size != previous_size or size >= self._plan_cache.max_size:
            self._fft_epoch += 1
        return self._fft_epoch


_get_device_state = functools.cache(_DeviceState)


def _can_replay_on(device: torch.device) -> bool:
    """Check for a GPU's default stream: graphs share a memory pool, so they must all be replayed on one stream."""
    return device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


class CudaGraphFunction[T]:
    """A function that is captured in a CUDA graph at its second call with one argument signature, then replayed.

    The signature is that of `FlattenedObject`: everything but the values of the tensors. The function runs eagerly
    on other devices, and after a failed capture.

    Args:
        function: Takes and returns picklable objects. It must not read values back to the host, draw random numbers
            or modify its arguments. The tensors of a module that it uses may only be modified in place.
        max_cache_size: The maximum number of cached signatures. The least recently used one is evicted.
    """

    def __init__(self, function: Callable[..., T], max_cache_size: int) -> None:
        """Start with an empty graph cache."""
        self._function = function
        self._max_cache_size = max_cache_size
        self._cache: OrderedDict[Hashable, _CapturedGraph | _CaptureStatus] = OrderedDict()

    def __call__(self, device: torch.device, *arguments: object) -> T:
        """Evaluate the function, by a graph replay where possible.

        Args:
            device: The device to run on. If any tensor in `arguments` is on another one, the function runs eagerly.
            *arguments: The function's positional arguments.

        Returns:
            The function's result. Later replays do not overwrite its tensors.
        """
        if not _can_replay_on(device):
            return self._function(*arguments)
        inputs = FlattenedObject.from_object(arguments)
        if any(tensor.device != device for tensor in inputs.tensors):
            return self._function(*arguments)
        with _GRAPH_LOCK, torch.cuda.device(device):
            entry = self._get_cache_entry(inputs, device)
            if isinstance(entry, _CaptureStatus):
                return self._function(*arguments)
            for static_tensor, tensor in zip(entry.inputs.tensors, inputs.tensors, strict=True):
                static_tensor.copy_(tensor)
            entry.graph.replay()
            result: T = entry.outputs.rebuild_object([tensor.clone() for tensor in entry.outputs.tensors])
            return result

    def _get_cache_entry(self, inputs: FlattenedObject, device: torch.device) -> _CapturedGraph | _CaptureStatus:
        """Look up the signature of `inputs`, capture its graph if this is the second call, and apply LRU eviction."""
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda"))
        key = (inputs.compute_signature(), device, modes, _get_device_state(device).update_fft_epoch())
        # The first call runs eagerly, because cuDNN and cuFFT cannot create their plans during a capture.
        if self._cache.get(key) is _CaptureStatus.SEEN_ONCE:
            self._cache[key] = self._capture_graph(inputs, device)
        entry = self._cache.setdefault(key, _CaptureStatus.SEEN_ONCE)
        self._cache.move_to_end(key)
        if len(self._cache) > self._max_cache_size:
            self._cache.popitem(last=False)
        return entry

    def _capture_graph(self, inputs: FlattenedObject, device: torch.device) -> _CapturedGraph | _CaptureStatus:
        """Record the function on copies of the input tensors, in the memory pool of the other cached graphs."""
        pools = (entry.graph.pool() for entry in self._cache.values() if isinstance(entry, _CapturedGraph))
        pool = next(pools, None)
        graph = torch.cuda.CUDAGraph()
        try:
            static_inputs = inputs._replace(tensors=[tensor.clone() for tensor in inputs.tensors])
            capture = torch.cuda.graph(graph, pool, _get_device_state(device).stream, capture_error_mode="thread_local")
            # A failed capture does not restore the current stream by itself.
            with torch.cuda.stream(torch.cuda.current_stream()), capture:
                outputs = self._function(*static_inputs.rebuild_object(static_inputs.tensors))
        except RuntimeError:
            return _CaptureStatus.CAPTURE_FAILED
        return _CapturedGraph(graph=graph, inputs=static_inputs, outputs=FlattenedObject.from_object(outputs))
