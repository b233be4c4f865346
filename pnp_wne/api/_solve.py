"""The `solve` function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import torch
from deepinv.physics import Physics
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._doubts import emit_warnings
from ..execution import ArrayResult, Result, TensorResult, solve_problem
from ..operators import can_crop_physics
from ..planning import Callback, MethodLike, NoiseLike, SolveOptions
from ..priors import DenoiserLike, Quality
from ._lazy import ChunkedArray, import_dask_array, is_lazy_array, solve_lazily
from ._mosaic import convert_mosaic
from ._parsing import parse_problem


class SharedArguments(TypedDict, total=False):
    """The types of the keyword arguments that `solve` and `sample` share, for their overloads."""

    sigma: NoiseLike
    axes: str | None
    temporal: bool | None
    spacing: Sequence[float] | None
    mosaic: str | None
    start: ArrayLike | Tensor | None
    seed: int
    device: torch.device | str | None
    precision: str
    progress: bool | None


class SolveArguments(SharedArguments, total=False):
    """The types of the keyword arguments of `solve`, for its overloads."""

    method: MethodLike
    quality: Quality
    strength: float
    tol: float | None
    max_iter: int | None
    callback: Callback | None
    scheduler: str | None


def solve_with_options(
    operator: Physics, y: Any, denoiser: DenoiserLike | None, options: SolveOptions, *, whole_domain: bool = False
) -> Result[Any, Any]:
    """Run the pipeline of `solve`.

    Args:
        operator: As in `solve`.
        y: As in `solve`.
        denoiser: As in `solve`.
        options: The keyword arguments of `solve`.
        whole_domain: Keep the unmeasured margin of an operator with an unknown boundary.

    Returns:
        The result in the convention of `y`.
    """
    if is_lazy_array(y):
        if can_crop_physics(operator, whole_domain):
            return solve_lazily(operator, y, denoiser, options)
        loaded_result = solve_with_options(operator, np.asarray(y), denoiser, options, whole_domain=whole_domain)
        return replace(loaded_result, x=import_dask_array().from_array(loaded_result.x))
    problem, layout = parse_problem(operator, y, denoiser, options, whole_domain=whole_domain)
    problem, layout = convert_mosaic(problem, layout)
    callback = options.callback
    if callback is None:
        result = solve_problem(problem)
    else:
        result = solve_problem(problem, lambda step, x: callback(step, layout.export_image(x)))
    emit_warnings(result.doubts)
    return layout.export_result(result)


@overload
def solve(
    operator: Physics,
    y: Tensor,
    denoiser: DenoiserLike | None = None,
    **options: Unpack[SolveArguments],
) -> TensorResult: ...


@overload
def solve(
    operator: Physics,
    y: NDArray[Any],
    denoiser: DenoiserLike | None = None,
    **options: Unpack[SolveArguments],
) -> ArrayResult: ...


@overload
def solve(
    operator: Physics,
    y: ChunkedArray,
    denoiser: DenoiserLike | None = None,
    **options: Unpack[SolveArguments],
) -> Result[Any, Any]: ...


def solve(
    operator: Physics,
    y: Any,
    denoiser: DenoiserLike | None = None,
    *,
    method: MethodLike = "auto",
    quality: Quality = "default",
    sigma: NoiseLike = None,
    axes: str | None = None,
    temporal: bool | None = None,
    spacing: Sequence[float] | None = None,
    mosaic: str | None = "auto",
    start: ArrayLike | Tensor | None = None,
    strength: float = 1.0,
    tol: float | None = None,
    max_iter: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    precision: str = "auto",
    progress: bool | None = None,
    callback: Callback | None = None,
    scheduler: str | None = None,
) -> Result[Any, Any]:
    """Reconstruct the image `x` from `y = operator(x) + noise`, in any units.

    For a linear operator, scaling `y` by `a > 0` and adding the measurement of a constant `b` gives `a x + b`.
    No gradients are kept; use `Reconstructor` for training.

    Args:
        operator: A deepinv operator, such as one from `pnp_wne.operators`. It is linear or differentiable, or JPEG.
        y: The measurement: a tensor or `TensorList` in deepinv's layout, (B, C, H, W) or (B, C, D, H, W); a NumPy
            image, (H, W) or (H, W, C); a NumPy array with `axes`; or complex k-space. NaN marks a missing entry.
            A Dask or Zarr array is treated like a NumPy one, but is read tile by tile, and the result is lazy.
        denoiser: A module or function of `(x)` or `(x, sigma)`, or a name or path that `load_denoiser` accepts.
            By default, the bundled prior that suits the data.
        method: "hqs", "admm", "ks", "auto", or an instance of `pnp_wne.samplers.Method`.
        quality: "fast" takes half the steps of "default" or fewer, and loses 0.2 to 1.3 dB. "best" averages the
            denoiser over 8 flips and rotations, which takes up to 8 times as long and gains up to 0.2 dB.
        sigma: The noise standard deviation in the units of `y`: one value, one per image, or a map with the shape
            of `y`. Alternatively a noise model such as `operators.PoissonGaussian` or `operators.CorrelatedNoise`, or
            "operator" for the operator's own `noise_model`. By default the model is estimated from `y`.
        axes: One letter for each axis of a NumPy `y`, as in tifffile: for example "ZYX" or "TZCYX". Z, Y and X are
            solved together, and S holds RGB. T is time. C and all other letters index separate problems.
        temporal: Whether each frame also uses its neighbors, where they match it after motion compensation. By
            default it does if `axes` has a T. For a tensor, True declares the batch axis to be time.
        spacing: The voxel size, (Z, Y, X) or (Y, X), in the unit of the `spacing` of the operator's PSF.
        mosaic: The color pattern of a single-channel `y` from a color sensor, such as "RGGB". The result is a mosaic
            too; for RGB, use `operators.demosaicing`. With "auto" a Bayer mosaic is recognized, and with None never.
        start: An initial image with the layout and units of `Result.x`. By default it is computed from `y`.
        strength: Factor on the denoiser's noise level. Values above 1 smooth more, and values below 1 less.
        tol: Stopping threshold on the residuals, in normalized units: 0.01 is 1% of the range of a photograph.
        max_iter: Maximum number of denoiser calls.
        seed: Seed of the random numbers that a sampler or a blind denoiser uses.
        device: Where to iterate; by default a GPU if there is one. The result is returned on the device of `y`.
        precision: With "auto", a bundled prior runs in 16 bits where that is faster, and results agree across units
            and batches to about 1e-3. With "float32" they agree to 1e-4.
        progress: Whether to show a progress bar. By default, only for a long run on a terminal.
        callback: Called after each step with the step number and the estimate, in the form of `Result.x`. It does
            not change the result. When a large input is solved in tiles, the numbering continues across them.
        scheduler: The address of a Dask scheduler, whose workers solve the tiles of a large volume in memory.

    Returns:
        The image, the noise model, convergence metrics and any doubts.

    Raises:
        TypeError: An argument has an unsupported type. This is raised before any iteration.
        ValueError: An argument has an invalid value or shape. This is raised before any iteration.
        FloatingPointError: An iterate is not finite.

    Warns:
        ReconstructionWarning: Once for each entry of `Result.doubts`.
    """
    options = SolveOptions(
        method=method,
        quality=quality,
        sigma=sigma,
        axes=axes,
        temporal=temporal,
        spacing=spacing,
        mosaic=mosaic,
        start=start,
        strength=strength,
        tol=tol,
        max_iter=max_iter,
        seed=seed,
        device=device,
        precision=precision,
        progress=progress,
        callback=callback,
        scheduler=scheduler,
    )
    return solve_with_options(operator, y, denoiser, options)
