"""Image reconstruction with normalization-equivariant priors, over deepinv operators."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# In a checkout `operators/` and `samplers/` are siblings of this package; in a wheel they are inside it.
if not (Path(__file__).parent / "operators").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from . import backbones, diagnostics, modalities, operators, restoration, samplers
    from ._doubts import Doubt, ReconstructionWarning
    from .api import Reconstructor, Samples, sample, sample_prior, solve
    from .blind import estimate_kernel
    from .execution import Result
    from .priors import WNE, load_denoiser, save_denoiser
    from .restoration import (
        DemoResult,
        FileResult,
        FileStatus,
        FileWarning,
        PageMetrics,
        RestorationResult,
        restore_file,
        run_demo,
    )
    from .training import train

__all__ = [
    "WNE",
    "DemoResult",
    "Doubt",
    "FileResult",
    "FileStatus",
    "FileWarning",
    "PageMetrics",
    "ReconstructionWarning",
    "Reconstructor",
    "RestorationResult",
    "Result",
    "Samples",
    "backbones",
    "diagnostics",
    "estimate_kernel",
    "load_denoiser",
    "modalities",
    "operators",
    "restoration",
    "restore_file",
    "run_demo",
    "sample",
    "sample_prior",
    "samplers",
    "save_denoiser",
    "solve",
    "train",
]

_EXPORTS = {
    "blind": ("estimate_kernel",),
    "priors": ("WNE", "load_denoiser", "save_denoiser"),
    "_doubts": ("Doubt", "ReconstructionWarning"),
    "api": ("Reconstructor", "Samples", "sample", "sample_prior", "solve"),
    "execution": ("Result",),
    "restoration": (
        "DemoResult",
        "FileResult",
        "FileStatus",
        "FileWarning",
        "PageMetrics",
        "RestorationResult",
        "restore_file",
        "run_demo",
    ),
    "training": ("train",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    # Importing torch and deepinv takes seconds, so the exports are lazy and `pnp-wne --help` stays fast.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f".{_MODULE_BY_NAME.get(name, name)}", __name__)
        return getattr(module, name) if name in _MODULE_BY_NAME else module

    def __dir__() -> list[str]:
        return __all__
