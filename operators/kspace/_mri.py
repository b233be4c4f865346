"""The public constructor of MRI operators."""

from collections.abc import Sequence

import deepinv
import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ..linear import KSpaceAxes
from ._cartesian import build_cartesian_operator
from ._non_cartesian import build_non_cartesian_operator


def mri(
    kspace: ArrayLike | Tensor,
    *,
    axes: str | None = None,
    mask: ArrayLike | Tensor | None = None,
    maps: ArrayLike | Tensor | None = None,
    calibration: ArrayLike | Tensor | None = None,
    noise: ArrayLike | Tensor | None = None,
    trajectory: ArrayLike | Tensor | None = None,
    size: int | Sequence[int] | None = None,
) -> deepinv.physics.LinearPhysics:
    """Build an MRI operator from raw k-space, inferring every omitted argument from the data.

    The model for coil `c` is `y_c = M F (S_c x) + n_c`, with the sampling pattern `M`, the Fourier transform `F` and
    the sensitivity map `S_c`. Omitted maps are estimated by ESPIRiT (Uecker et al., MRM 2014). If the anatomy of a
    Cartesian scan exceeds the field of view, there are two sets of maps (soft SENSE). Cartesian samples that are
    corrupted by spikes are removed from `M`. Pass the same `kspace` to `solve`.

    Args:
        kspace: Complex samples of shape `(coils, H, W)` or `(H, W)`, centered, and zero where unsampled; or a real
            tensor in deepinv's layout. With a `trajectory`, the shape is `(coils, ...)`.
        axes: One letter for each axis of a complex `kspace`, such as "TCYX": Y and X for the samples, C for the coils,
            T for time, and Z for Cartesian slices. The frames of a slice share the coil maps of their time average,
            and are solved jointly. The image has the axes of `kspace` without C, with Y and X last.
        mask: Nonzero where k-space was sampled. Shape `(H, W)`, one row `(W,)`, or one column `(H, 1)`; or with
            `axes`, one for each frame, such as `(T, H, W)` or `(T, H, 1)`.
        maps: Coil sensitivities of shape `(coils, H, W)`, or `(sets, coils, H, W)` for aliased anatomy.
        calibration: K-space of a reference scan with the same field of view, shape `(coils, h, w)`. It is used only
            to estimate the maps.
        noise: Samples of a noise scan, shape `(coils, ...)`, from which the coils' noise covariance is computed.
        trajectory: Coordinates of non-Cartesian samples, shape `(..., 2)`, with the row coordinate first. They are in
            cycles per field of view, from `-size / 2` to `size / 2`, as in SigPy and BART. Shape `(T, ..., 2)`
            gives each frame its own.
        size: Image size in pixels for a `trajectory`: one integer, or `(H, W)`. The default is the size of `maps`, or
            else twice the trajectory's largest coordinates.

    Returns:
        A deepinv operator for `solve` and `sample`.

    Raises:
        TypeError: If an array is not numeric.
        ValueError: If both `maps` and `calibration`, or both `mask` and `trajectory`, are specified; if an array has
            the wrong shape or type, or is not finite; if Cartesian k-space is not centered; or if the maps must be
            estimated and there is no calibration region.
    """
    if maps is not None and calibration is not None:
        raise ValueError("Both maps and calibration are specified. Pass coil maps or a calibration scan, not both.")
    if mask is not None and trajectory is not None:
        raise ValueError(
            "Both mask and trajectory are specified, but a mask applies only to Cartesian k-space. "
            "Remove the unwanted samples from kspace and trajectory instead."
        )
    kspace_axes = None
    if axes is not None:
        kspace_axes = KSpaceAxes.from_letters(axes, tuple(np.shape(kspace)), is_cartesian=trajectory is None)
    if trajectory is None:
        operator = build_cartesian_operator(
            kspace, axes=kspace_axes, mask=mask, maps=maps, calibration=calibration, noise=noise, size=size
        )
    else:
        operator = build_non_cartesian_operator(
            kspace, trajectory, axes=kspace_axes, maps=maps, calibration=calibration, noise=noise, size=size
        )
    operator.kspace_axes = kspace_axes
    return operator
