"""Separation of a picklable object into its tensors and the structure that contains them."""

import io
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

# Most pickled objects have one of these types, and a set lookup is much faster than `isinstance(value, Tensor)`.
_BUILTIN_TYPES = frozenset({bool, dict, float, int, list, str, tuple, type})


class _StructurePickler(pickle.Pickler):
    """A pickler that writes an index in place of each tensor and module, and collects those objects by `id`.

    Index `i >= 0` refers to the i-th of `tensors`, and `-1 - i` to the i-th of `shared`.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}
        self.shared: dict[int, nn.Module | Tensor] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) in _BUILTIN_TYPES:
            return None
        if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.requires_grad):
            self.shared[id(value)] = value
            return -1 - list(self.shared).index(id(value))
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            return list(self.tensors).index(id(value))
        return None


class _StructureUnpickler(pickle.Unpickler):
    """An unpickler that resolves the indices that `_StructurePickler` wrote."""

    def __init__(self, structure: bytes, tensors: Sequence[Tensor], shared: Sequence[nn.Module | Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._objects = [*tensors, *reversed(shared)]

    def persistent_load(self, index: int) -> nn.Module | Tensor:
        return self._objects[index]


class FlattenedObject(NamedTuple):
    """An object split into structure and data. The structure is only ever unpickled by the process that created it.

    Attributes:
        structure: The pickled object, with references in place of its tensors and modules.
        tensors: Its distinct tensors that do not require gradients.
        shared: Its modules and trainable tensors, which are referenced and never copied.
    """

    structure: bytes
    tensors: list[Tensor]
    shared: list[nn.Module | Tensor]

    @classmethod
    def from_object(cls, value: object) -> "FlattenedObject":
        """Flatten an object without copying its tensors.

        Args:
            value: A picklable object, so it cannot contain closures.

        Returns:
            Its structure, tensors and shared objects.
        """
        buffer = io.BytesIO()
        pickler = _StructurePickler(buffer)
        pickler.dump(value)
        return cls(
            structure=buffer.getvalue(), tensors=list(pickler.tensors.values()), shared=list(pickler.shared.values())
        )

    def rebuild_object(self, tensors: Sequence[Tensor]) -> Any:
        """Rebuild the object around other tensors.

        Args:
            tensors: One replacement for each of `self.tensors`, in the same order.

        Returns:
            A new object that references `tensors` and the original shared objects.
        """
        return _StructureUnpickler(self.structure, tensors, self.shared).load()

    def compute_signature(self) -> Hashable:
        """Compute a cache key.

        Returns:
            A key that is equal for objects that differ only in the values of their tensors.
        """
        tensor_metadata = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in self.tensors)
        return self.structure, tensor_metadata, tuple(map(id, self.shared))
