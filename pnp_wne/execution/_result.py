"""The result of a reconstruction."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from .._doubts import Doubts
from ..operators import CoilCovariance, NoiseModel


@dataclass(frozen=True)
class Result[ArrayT: (Tensor, NDArray[Any]), DoubtsT: (Doubts, tuple[Doubts, ...])]:
    """A reconstruction with its metrics.

    For a tensor `y`, every array is a tensor on the device of `y`, and a metric has shape (B,). For a NumPy `y`, a
    metric is a NumPy scalar, or an array over T and the axes that index separate problems.

    Attributes:
        x: The image, in the layout and units of `y`. It is never clipped.
        sigma: RMS standard deviation of `noise`, in the units of `y`.
        iterations: Number of denoiser calls.
        converged: True if the residuals fell to `tol`, were small before averaging, and `x` fits the data.
        misfit: RMS of `A x - y` in the units of `y`, over the entries that were fitted. That excludes unobserved
            and bad pixels, and blank regions and isolated peaks that were copied to `x` unchanged.
        residuals: The values that were compared with `tol`; shape (steps, B), or (steps,) for one NumPy image.
        method: "hqs", "admm", "ks", or the `name` of a custom method.
        doubts: Reasons why the image may be wrong: a tuple of `Doubt` for a NumPy `y`, and one such tuple per image
            for a tensor `y`.
        noise: The specified or estimated noise model, which `solve` accepts as `sigma`.
        bad_pixels: Number of entries of `y` that were excluded as missing or saturated.
        misfit_map: The residual of the denoiser's last output, divided by the noise level at each entry, with the
            shape of `y`. It should look like white noise of unit variance. None unless `y` is a real image that was
            solved in one piece.
    """

    x: ArrayT
    sigma: ArrayT
    iterations: ArrayT
    converged: ArrayT
    misfit: ArrayT
    residuals: ArrayT
    method: str
    doubts: DoubtsT
    noise: NoiseModel | CoilCovariance
    bad_pixels: ArrayT
    misfit_map: ArrayT | None


type TensorResult = Result[Tensor, tuple[Doubts, ...]]
"""The result for a batch of tensors, which is also the form that the pipeline uses internally."""

type ArrayResult = Result[NDArray[Any], Doubts]
"""The result for a NumPy measurement."""
