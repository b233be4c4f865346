"""Estimation of white noise from the periphery of k-space."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core import FrameAxis, broadcast_per_image, divide_or_zero, dot, generate_probe_noise, solve_conjugate_gradient
from ..linear import SenseOperator, unpack_complex

# The periphery is this fraction of the samples, at the largest radii.
_PERIPHERY_FRACTION = 0.2
_CONJUGATE_GRADIENT_STEP_COUNT = 6
# Tikhonov weight of the fit, for an operator of norm 1.
_RIDGE = 0.001
# If less than this fraction of the noise remains after a fit, too few samples are repeated to measure it.
_MIN_RESIDUAL_FRACTION = 0.1


def _select_periphery(kspace: SenseOperator, y: Tensor) -> Tensor:
    """Return a mask of the outermost complex samples of each image in `y`."""
    radius = kspace.radius
    min_radius = radius.flatten(1).nanquantile(1 - _PERIPHERY_FRACTION, dim=1)
    return radius >= broadcast_per_image(min_radius, y)


def estimate_kspace_noise(kspace: SenseOperator, y: Tensor) -> Tensor:
    """Estimate the noise level from the outermost samples of k-space, where the signal is weak.

    An image is fitted to those samples. The estimate is the median magnitude of the residual, divided by that of the
    same fit to white noise of unit variance. A single coil would be fitted exactly, so its samples are used directly.

    Args:
        kspace: The MRI operator.
        y: Batch of measurements in the operator's layout, with interleaved real and imaginary parts.

    Returns:
        The standard deviation of each real component, one value per image, broadcastable to `y`.
    """
    is_peripheral = _select_periphery(kspace, y)
    is_peripheral_component = is_peripheral.repeat_interleave(2, dim=-1)
    apply_peripheral_normal = kspace.build_partial_normal(is_peripheral)

    def apply_system(x: Tensor) -> Tensor:
        return apply_peripheral_normal(x) + _RIDGE * x

    def compute_median_residual(samples: Tensor) -> Tensor:
        residual = samples
        if kspace.coil_count > 1:
            right_hand_side = kspace.adjoint(is_peripheral_component * samples)
            fit = solve_conjugate_gradient(apply_system, right_hand_side, _CONJUGATE_GRADIENT_STEP_COUNT)
            residual = samples - kspace.forward(fit.x)
        power = torch.view_as_real(unpack_complex(residual)).square().sum(-1)
        return torch.where(is_peripheral, power, torch.nan).flatten(1).nanmedian(1).values.sqrt()

    unit_noise = generate_probe_noise(y.shape[1:], y)
    return broadcast_per_image(divide_or_zero(compute_median_residual(y), compute_median_residual(unit_noise)), y)


def estimate_dynamic_kspace_noise(
    kspace: SenseOperator, y: Tensor, frame_axis: FrameAxis, fit_static_image: Callable[[Tensor], Tensor]
) -> Tensor:
    """Estimate the noise level of a time series from the part of its outermost samples that changes between frames.

    Unlike `estimate_kspace_noise`, this does not mistake the static detail of a single coil for noise.

    Args:
        kspace: The MRI operator.
        y: The frames in the operator's layout, with the same units in each sequence.
        frame_axis: The position of time in the batch.
        fit_static_image: Maps the adjoint of the frames to the image that fits all of them.

    Returns:
        The standard deviation of each real component, shape (B, 1, ...); infinite if the fit leaves no residual.
    """
    is_peripheral = _select_periphery(kspace, y).repeat_interleave(2, dim=-1)

    def compute_residual_power(samples: Tensor) -> Tensor:
        residual = is_peripheral * (samples - kspace.forward(fit_static_image(kspace.adjoint(samples))))
        return frame_axis.pool_frames(dot(residual, residual))

    unit_noise = generate_probe_noise(y.shape, y[:1])[0] * kspace.observed
    unit_power = compute_residual_power(unit_noise)
    total_power = frame_axis.pool_frames(dot(is_peripheral * unit_noise, unit_noise))
    sigma = divide_or_zero(compute_residual_power(y), unit_power).sqrt()
    return sigma.where(unit_power > _MIN_RESIDUAL_FRACTION * total_power, torch.inf)
