"""Start-up of the command's process, whose imports take several times as long as restoring a small image."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from types import ModuleType

# Packages that are imported at start-up but rarely used. Importing one has no side effect that other code relies on.
_LAZY_PACKAGES = frozenset(
    {
        # deepinv imports torchvision, and these two import PyTorch's compiler.
        "torchvision.models",
        "torchvision.ops",
        "scipy.io",
        "scipy.ndimage",
        "scipy.signal",
        "scipy.sparse",
    }
)


class _LazyPackageFinder(MetaPathFinder):
    """Defers the execution of each of `_LAZY_PACKAGES` until one of its attributes is read."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return a lazily loaded spec for one of `_LAZY_PACKAGES`, and None to leave a module to the other finders."""
        spec = PathFinder.find_spec(fullname, path, target) if fullname in _LAZY_PACKAGES else None
        if spec is not None and spec.loader is not None:
            spec.loader = LazyLoader(spec.loader)
        return spec


@contextmanager
def accelerate_imports() -> Iterator[None]:
    """Defer rarely used packages and suspend garbage collection, for the imports within a `with` block.

    Both affect the whole process. So nothing is changed if PyTorch is already imported, as it is when another program
    calls `main`.
    """
    if "torch" in sys.modules:
        yield
        return
    finder = _LazyPackageFinder()
    sys.meta_path.insert(0, finder)
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        # Modules live until the exit, so later collections need not traverse them.
        gc.freeze()
        gc.enable()
