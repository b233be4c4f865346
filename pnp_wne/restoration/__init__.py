"""Restore image and k-space files: everything that the `pnp-wne` restoration commands do, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._options import (
    DEFAULT_DEMO_OUTPUT,
    CtOptions,
    DeblurOptions,
    DemosaicOptions,
    ImageOptions,
    InpaintOptions,
    MriOptions,
    RestoreOptions,
    Task,
    UpscaleOptions,
    get_option_choices,
)

if TYPE_CHECKING:
    from ._demo import DemoResult, run_demo
    from ._restore_file import restore_file
    from ._results import FileResult, FileStatus, FileWarning, PageMetrics, RestorationResult

__all__ = [
    "DEFAULT_DEMO_OUTPUT",
    "CtOptions",
    "DeblurOptions",
    "DemoResult",
    "DemosaicOptions",
    "FileResult",
    "FileStatus",
    "FileWarning",
    "ImageOptions",
    "InpaintOptions",
    "MriOptions",
    "PageMetrics",
    "RestorationResult",
    "RestoreOptions",
    "Task",
    "UpscaleOptions",
    "get_option_choices",
    "restore_file",
    "run_demo",
]

# These modules import PyTorch, which takes seconds. `pnp-wne --help` needs only the options.
_LAZY_MODULES = {
    "DemoResult": "._demo",
    "FileResult": "._results",
    "FileStatus": "._results",
    "FileWarning": "._results",
    "PageMetrics": "._results",
    "RestorationResult": "._results",
    "restore_file": "._restore_file",
    "run_demo": "._demo",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
