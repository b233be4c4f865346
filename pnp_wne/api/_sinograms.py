"""The caller's convention for `operators.tomography`: stacks of sinograms, and raw counts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from deepinv.physics import LinearPhysics
from numpy.typing import ArrayLike
from torch import Tensor

from ..modalities import get_projection
from ..operators import NoiseMap, as_tensor, compute_count_sigma, require_scan
from ..planning import Problem
from ._layout import Layout

# The views and the detector columns take the roles of Y and X, and each row R is a separate problem.
_SINOGRAM_AXES = {2: "YX", 3: "YRX"}


def resolve_sinogram_axes(physics: LinearPhysics, y: Any, axes: str | None) -> str | None:
    """Return the axis letters of a NumPy measurement of `operators.tomography`, or `axes` for any other.

    Raises:
        ValueError: `axes` is given, or `y` is not a sinogram or a stack of them.
    """
    if get_projection(physics) is None or isinstance(y, Tensor):
        return axes
    if axes is not None or np.ndim(y) not in _SINOGRAM_AXES:
        raise ValueError(
            f"y has shape {np.shape(y)} and axes is {axes!r}, but operators.tomography takes (angles, detector) or "
            "(angles, rows, detector), with no axes."
        )
    return _SINOGRAM_AXES[np.ndim(y)]


@dataclass(frozen=True, kw_only=True)
class SinogramStackLayout(Layout):
    """The convention of a NumPy measurement (angles, rows, detector), whose image is (rows, size, size)."""

    def import_image(self, name: str, image: ArrayLike | Tensor) -> Tensor:
        """Convert a volume, or one slice for all rows, to a batch."""
        x = as_tensor(image, name).detach()
        return x[:, None] if x.ndim == 3 else super().import_image(name, image)

    def export_image(self, x: Tensor) -> Any:
        """Convert a batch of slices to a volume."""
        return x[:, 0].contiguous().numpy(force=True)


def select_layout_class(physics: LinearPhysics, y: Any) -> type[Layout]:
    """Return the class that describes the convention of the caller's measurement `y`."""
    is_stack = get_projection(physics) is not None and not isinstance(y, Tensor) and np.ndim(y) == 3
    return SinogramStackLayout if is_stack else Layout


def validate_scan(problem: Problem) -> Problem:
    """Check the measurement of `operators.tomography` as a whole, before it is divided into slabs.

    Args:
        problem: Any parsed problem.

    Returns:
        The problem. If it holds raw counts, they have a floating-point type, because the rounding of integers says
        nothing about their logarithms, and a specified photon noise is converted to the noise of those logarithms.

    Raises:
        ValueError: The measurement does not match the scan, or is not what `flat` implies.
    """
    projection = get_projection(problem.physics)
    if projection is None:
        return problem
    require_scan(projection, problem.y)
    if projection.flat is None:
        return problem
    counts = problem.y if problem.y.is_floating_point() else problem.y.to(torch.float32)
    noise_model = problem.noise_model
    if noise_model is not None and noise_model.shot_noise is not None:
        noise_model = NoiseMap(compute_count_sigma(projection, counts, noise_model.shot_noise))
    return replace(problem, y=counts, noise_model=noise_model)
