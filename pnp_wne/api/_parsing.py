"""From the caller's arguments to a `Problem`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from ..modalities import declare_white_coil_noise, whiten_coil_noise
from ..operators import (
    CoilCovariance,
    bind_operator_axes,
    is_raw_kspace,
    parse_axes,
    require_physics,
    to_deepinv_layout,
    validate_spacing,
)
from ..planning import Problem, SolveOptions
from ..priors import DenoiserLike, preload_denoiser
from ._layout import Layout
from ._noise_parsing import NoiseImport, parse_noise_model
from ._sinograms import resolve_sinogram_axes, select_layout_class, validate_scan


def parse_problem(
    operator: LinearPhysics,
    y: Any,
    denoiser: DenoiserLike | None,
    options: SolveOptions,
    *,
    whole_domain: bool = False,
    placeholder: Tensor | None = None,
) -> tuple[Problem, Layout]:
    """Validate the arguments of `solve`, and convert its arrays to deepinv's layout.

    Args:
        operator: The caller's operator.
        y: The caller's measurement.
        denoiser: The caller's denoiser, or None.
        options: The remaining arguments.
        whole_domain: Keep the unmeasured margin of an operator with an unknown boundary in the result.
        placeholder: Stands for `y` in deepinv's layout, if the values of `y` are not to be read.

    Returns:
        The problem, and the layout that converts results back to the caller's convention.

    Raises:
        TypeError: The operator is not a deepinv `Physics`, or `y` is not a numeric array.
        ValueError: `axes`, `spacing`, `sigma` or `start` does not match `y`.
    """
    require_physics(operator)
    axes = parse_axes(operator, y, resolve_sinogram_axes(operator, y, options.axes))
    batch = to_deepinv_layout(operator, y, axes) if placeholder is None else placeholder
    image_count = len(batch if isinstance(batch, Tensor) else batch[0])
    spacing_rank = 2 if options.spacing is not None and np.size(options.spacing) == 2 else 3
    physics = bind_operator_axes(operator, axes, validate_spacing(options.spacing, spacing_rank))

    specified_noise = parse_noise_model(options.sigma, physics, batch, image_count)
    layout = select_layout_class(operator, y)(
        shape=() if isinstance(y, TensorList) else tuple(np.shape(y)),
        axes=axes,
        is_tensor=isinstance(y, Tensor | TensorList),
        is_raw_kspace=is_raw_kspace(operator, y),
        specified_noise=specified_noise,
        kspace_axes=getattr(operator, "kspace_axes", None) if is_raw_kspace(operator, y) else None,
    )
    noise_model = specified_noise
    if isinstance(noise_model, CoilCovariance):
        physics, noise_model = whiten_coil_noise(physics, batch, noise_model)
    elif noise_model is not None:
        physics = declare_white_coil_noise(physics, batch)

    problem = Problem(
        physics=physics,
        y=batch,
        denoiser=preload_denoiser(denoiser) if isinstance(denoiser, str | Path) else denoiser,
        options=replace(options, sigma=None, start=None, axes=None, callback=None),
        noise_model=None if noise_model is None else noise_model.transform(NoiseImport(layout, image_count)),
        start=None if options.start is None else layout.import_image("start", options.start),
        has_independent_channels=axes is not None and axes.channel == "C",
        frame_axis=layout.find_frame_axis(options.temporal, image_count),
        whole_domain=whole_domain,
    )
    return validate_scan(problem), layout
