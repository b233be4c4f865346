"""The fallback for any linear deepinv operator, whose properties are estimated from its response to probe images."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from ..core import (
    average_per_image,
    compute_peak,
    divide_or_zero,
    dot,
    generate_probe_noise,
    is_close,
    norm,
    require_signal,
    to_channels,
    to_complex,
)
from ._linear_operator import LinearOperator
from ._user_operator import UserOperator

# The approximate adjoints of tomography have errors of a few percent, and the solvers still converge.
_ADJOINT_TOLERANCE = 0.1
_LINEARITY_TOLERANCE = 1e-3
# Relative to the peak. Smaller values are rounding errors of a float32 transform.
_ROUNDING_THRESHOLD = 1e-5
# Relative to the peak. A point response is local if it is smaller outside the central half of the image.
_MAX_FAR_RESPONSE = 100 * _ROUNDING_THRESHOLD
_MAX_POWER_ITERATIONS = 12
# Power iteration stops when the squared norm grows by less than this fraction.
_NORM_TOLERANCE = 0.005


def _mark_enclosed_entries(mask: Tensor, axis: int) -> Tensor:
    """Mark the entries from the first True along `axis` up to, but excluding, the last True."""
    counts = mask.cumsum(axis)
    return (counts > 0) & (counts < mask.sum(axis, keepdim=True))


def _has_rank_one_channels(x: Tensor) -> bool:
    """Test whether, in every image of a batch, all channels are multiples of one plane."""
    singular_values = torch.linalg.svdvals(x.detach().flatten(2))
    return bool((singular_values[:, 1] <= _LINEARITY_TOLERANCE * singular_values[:, 0]).all())


class GenericOperator(LinearOperator):
    """A wrapper that calls the user's `A` and `A_adjoint`. Its data is flattened to (B, 1, ..., M).

    Args:
        operator: The user's operator.
        like: Tensor with the batch size, dtype and device of the computation.

    Attributes:
        operator: The user's operator, without normalization.
        probe: White noise images (B, *space.shape).
        normal_of_probe: `A'A probe`.
        normal_of_constant: `A'A 1`.

    Raises:
        ValueError: If the operator is zero or not linear, or if its adjoint is wrong.
    """

    is_generic = True

    def __init__(self, operator: UserOperator, like: Tensor) -> None:
        """Validate the operator, and estimate its norm."""
        self.operator = operator
        self.space = operator.space
        self.has_complex_dtype = operator.space.is_complex
        self._measures_only_gray = False
        self.probe = generate_probe_noise(self.space.shape, like, seed=1)
        probe_data = operator.forward(self.probe)
        # A provisional norm prevents overflow in the squares below.
        provisional_norm = compute_peak(probe_data)
        require_signal(provisional_norm, f"{operator.name} maps every image to zero")
        self.observed = (probe_data != 0) | (operator.flat_field != 0)
        self.operator_norm = provisional_norm
        probe_data = probe_data / provisional_norm
        normal_of_probe = self.adjoint(probe_data)
        self._validate_linearity(probe_data)
        self._validate_adjoint(probe_data, normal_of_probe)
        if self.space.is_rgb and _has_rank_one_channels(normal_of_probe) and operator.flat_field.any():
            self._measures_only_gray = True
            normal_of_probe = self.normal(self.probe)

        # A constant is close to the leading eigenvector of most blurs and projections.
        normal_of_constant = self.adjoint(self.constant_response)
        remaining_norm = self._estimate_norm(normal_of_probe + normal_of_constant)
        self.operator_norm = provisional_norm * remaining_norm
        self.normal_of_probe = normal_of_probe / remaining_norm.square()
        self.normal_of_constant = normal_of_constant / remaining_norm.square()
        if self._is_complex_in_two_channels():
            self.space = replace(self.space, is_complex=True)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the user's `A` to the images `x`, and normalize and flatten the result."""
        return self.operator.forward(self._project_colors(x)) / self.operator_norm

    def adjoint(self, y: Tensor) -> Tensor:
        """Apply the user's `A_adjoint` to the flattened data `y`, and normalize the result."""
        return self._project_colors(self.operator.adjoint(y)) / self.operator_norm

    def arrange_values(self, values: Tensor) -> Tensor:
        """Flatten per-measurement `values`. For complex data, each applies to the real and the imaginary part."""
        (shape,) = self.operator.shapes
        if values.ndim == len(shape):
            values = values[:, None]
        return self.operator.to_data_layout(values.expand(-1, *shape).flatten(1).contiguous())

    def restrict_to_support(self, x: Tensor) -> Tensor:
        """Zero the images `x` outside the field of view, and make them gray if no color is measured."""
        return self._project_colors(x) * self._support

    @property
    def flat_field(self) -> Tensor:
        """Flattened response of the user's operator to an image of ones."""
        return self.operator.flat_field

    @property
    def mean_eigenvalue(self) -> Tensor:
        """Hutchinson's estimate of the mean eigenvalue of `A'A`, from one probe."""
        return dot(self.probe, self.normal_of_probe) / dot(self.probe, self.probe)

    @property
    def dc_energy_loss(self) -> Tensor:
        """Fraction of a constant image's energy that is lost; for complex images, an estimate as for MRI."""
        if not self.space.is_complex:
            return (1 - average_per_image(self.normal_of_constant)).clamp(0, 1)
        # This ratio of spectral moments is 1 for a projection. It is lower if the eigenvalues are dispersed, as with
        # several coils, which recover some of what a projection with the same mean eigenvalue would lose.
        typical_eigenvalue = divide_or_zero(
            dot(self.normal_of_probe, self.normal_of_probe), dot(self.probe, self.normal_of_probe)
        )
        null_space_fraction = (1 - self.mean_eigenvalue / typical_eigenvalue).clamp(0, 1)
        return null_space_fraction * typical_eigenvalue.square().square().clamp_max(1)

    @functools.cached_property
    def point_response(self) -> Tensor:
        """`A'A` applied to a real unit impulse at the center of every channel, shape (B, *space.shape)."""
        impulse = torch.zeros_like(self.probe)
        real_channels = slice(None, None, 2) if self.space.is_complex else slice(None)
        impulse[:, real_channels, *(slice(length // 2, length // 2 + 1) for length in self.space.size)] = 1
        # The value is cached, so its graph must not depend on the grad mode of the first access.
        with torch.set_grad_enabled(self.is_learnable):
            return self.normal(impulse)

    @functools.cached_property
    def _support(self) -> Tensor | bool:
        """Mask (B, 1, *size) of the pixels that may be non-zero, or True if all may.

        A non-local operator assumes that the image is zero outside its field of view, as with tomography in a circle
        or coil maps that end at the head. Enclosed holes, and the margin of a mask or blur, are only unobserved.
        """
        sensitivity = (self.normal_of_probe.abs() + self.normal_of_constant.abs()).sum(1, keepdim=True)
        is_measured = sensitivity > _ROUNDING_THRESHOLD * compute_peak(sensitivity)
        if is_measured.all():
            return True
        response = self.point_response.detach().abs().sum(1, keepdim=True)
        response_peak = compute_peak(response)
        response[:, :, *(slice(length // 4, length - length // 4) for length in self.space.size)] = 0
        is_local = compute_peak(response) <= _MAX_FAR_RESPONSE * response_peak
        is_enclosed = torch.stack([_mark_enclosed_entries(is_measured, axis) for axis in self.space.axes]).any(0)
        return is_measured | is_enclosed | is_local

    def _project_colors(self, x: Tensor) -> Tensor:
        """Project onto gray if only one combination of colors is measured, since a step along it would add a tint."""
        return x.mean(1, keepdim=True).expand_as(x) if self._measures_only_gray else x

    @torch.no_grad()
    def _validate_linearity(self, probe_data: Tensor) -> None:
        """Raise ValueError unless `A` preserves a linear combination of the probe and a constant."""
        expected = 2 * probe_data - 3 * self.constant_response
        if not is_close(self.forward(2 * self.probe - 3), expected, _LINEARITY_TOLERANCE):
            raise ValueError(
                f"{self.operator.name} is not linear: A(2 u - 3 v) is not 2 A(u) - 3 A(v). "
                "Derive a nonlinear operator from Physics instead of LinearPhysics."
            )

    @torch.no_grad()
    def _validate_adjoint(self, probe_data: Tensor, normal_of_probe: Tensor) -> None:
        """Raise ValueError unless `<A probe, y> = <probe, A' y>` for two choices of `y`."""
        energy = dot(probe_data, probe_data)
        random_data = generate_probe_noise(probe_data.shape[1:], probe_data, seed=3)
        # The first case detects a wrong gain, and the second an error that is orthogonal to the true adjoint.
        cases = ((probe_data, normal_of_probe, energy / 2), (random_data, self.adjoint(random_data), energy.sqrt()))
        for y, adjoint_of_y, scale in cases:
            error = (dot(probe_data, y) - dot(self.probe, adjoint_of_y)).abs()
            if not (error <= _ADJOINT_TOLERANCE * scale).all():
                raise ValueError(
                    f"{self.operator.name}.A_adjoint is not the adjoint of its A: <A x, y> differs from "
                    "<x, A_adjoint y>. `deepinv.physics.adjoint_function` derives a correct one."
                )

    def _estimate_norm(self, x: Tensor) -> Tensor:
        """Estimate the spectral norm by power iteration from `x`, stopping each image independently."""
        squared_norm = torch.zeros_like(self.operator_norm)
        has_converged = torch.zeros_like(self.operator_norm, dtype=torch.bool)
        for _ in range(_MAX_POWER_ITERATIONS):
            x = self.normal(divide_or_zero(x, norm(x)))
            previous_squared_norm = squared_norm
            squared_norm = torch.where(has_converged, squared_norm, norm(x))
            has_converged = squared_norm <= (1 + _NORM_TOLERANCE) * previous_squared_norm
            if has_converged.all():
                break
        return squared_norm.sqrt()

    @torch.no_grad()
    def _is_complex_in_two_channels(self) -> bool:
        """Test whether two channels contribute to the same data entries, and `A'A` commutes with the factor `i`."""
        if self.space.is_complex or self.space.channels != 2:
            return False
        real_probe = to_channels(self.probe[:, :1] + 0j)
        imaginary_probe = self.probe - real_probe
        if not (self.forward(real_probe) * self.forward(imaginary_probe)).any():
            return False
        rotated_probe = to_channels(1j * to_complex(self.probe))
        expected = to_channels(1j * to_complex(self.normal_of_probe))
        return is_close(self.normal(rotated_probe), expected, _LINEARITY_TOLERANCE)
