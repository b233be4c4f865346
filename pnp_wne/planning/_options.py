"""The keyword arguments of `solve`, and the methods that their names select."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..operators import CoilCovariance, NoiseModel
from ..priors import Quality, load_fitted_settings
from ..samplers import ADMM, HQS, KadkhodaieSimoncelli, Method

type Callback = Callable[[int, Any], None]
type MethodLike = str | Method[Any]
type NoiseLike = ArrayLike | Tensor | NoiseModel | CoilCovariance | None

DEFAULT_SAMPLER = KadkhodaieSimoncelli(
    tol=0.004,
    sigma0=0.5,
    h0=0.3,
    largest_step=0.3,
    extrapolation=0.5,
    by_level=True,
    full_last_step=True,
    **load_fitted_settings("sampler"),
)
"""The method of `sample`. For a Gaussian prior it has the posterior's variance, in a quarter of the usual steps."""

# For `method="ks"`. Its result is closer to the posterior mean than a true sample, and so has less error.
_LOW_VARIANCE_SAMPLER = KadkhodaieSimoncelli(
    sigma0=0.5, h0=0.05, beta=0.1, carry=0.85, caution=1.15, full_last_step=True
)

_METHODS: dict[str, Method[Any]] = {"hqs": HQS(), "admm": ADMM(), "ks": _LOW_VARIANCE_SAMPLER}
# The last step of a short schedule still changes the image by more than the default tolerance.
_FAST_TOLERANCE = 0.05
_FAST_METHODS = _METHODS | {"hqs": HQS(tol=_FAST_TOLERANCE), "admm": ADMM(tol=_FAST_TOLERANCE)}


@dataclass(frozen=True, kw_only=True)
class SolveOptions:
    """The validated keyword arguments of `solve`, which documents them.

    Attributes:
        preserve_observed_pixels: The caller uses only the pixels that a mask hides, so the others need no denoising.
    """

    method: MethodLike = "auto"
    quality: Quality = "default"
    sigma: NoiseLike = None
    axes: str | None = None
    temporal: bool | None = None
    spacing: Sequence[float] | None = None
    mosaic: str | None = "auto"
    start: ArrayLike | Tensor | None = None
    strength: float = 1.0
    tol: float | None = None
    max_iter: int | None = None
    seed: int = 0
    device: torch.device | str | None = None
    precision: str = "auto"
    scheduler: str | None = None
    progress: bool | None = None
    callback: Callback | None = None
    preserve_observed_pixels: bool = False

    def __post_init__(self) -> None:
        """Raise `ValueError` for an invalid value that can be recognized without the data."""
        if not isinstance(self.method, Method) and self.method not in ("auto", *_METHODS):
            raise ValueError(
                f"method is {self.method!r}: give 'auto', 'hqs', 'admm', 'ks', or an instance of samplers.Method."
            )
        if self.quality not in ("fast", "default", "best"):
            raise ValueError(f"quality is {self.quality!r}: give 'fast', 'default' or 'best'.")
        if self.precision not in ("auto", "float32"):
            raise ValueError(f"precision is {self.precision!r}: give 'auto' or 'float32'.")
        if not 0 < self.strength < math.inf:
            raise ValueError(f"strength is {self.strength}: give a positive number; the default is 1.")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise ValueError(f"seed is {self.seed!r}: give a non-negative integer.")
        if self.scheduler is not None and self.callback is not None:
            raise ValueError(f"callback cannot observe the workers of scheduler {self.scheduler!r}: omit one of them.")

    def resolve_method(self, default_name: str) -> Method[Any]:
        """Build the iterative method.

        Args:
            default_name: The name that "auto" stands for.

        Returns:
            The method, with `tol` and `max_iter` applied.
        """
        method = self.method
        if isinstance(method, str):
            methods = _FAST_METHODS if self.quality == "fast" else _METHODS
            method = methods[default_name if method == "auto" else method]
        if self.tol is not None:
            method = replace(method, tol=self.tol)
        if self.max_iter is not None:
            method = replace(method, max_iter=self.max_iter)
        return method
