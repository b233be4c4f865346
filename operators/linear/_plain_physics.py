"""A deepinv `Physics` that has only `A`: the shape of its images, and its adjoint if it is linear."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepinv.physics import ComposedPhysics, LinearPhysics, Physics, StackedPhysics
from deepinv.utils import TensorList
from torch import Tensor

from ..core import Space, compute_peak, divide_or_zero, generate_probe_noise, is_close
from ._user_operator import UserOperator, _copy_to_device, _list_components

# The exceptions by which an operator rejects the shape or the type of its input.
_INPUT_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
_LINEARITY_TOLERANCE = 1e-4
_MAX_SIZE_SEARCH_STEP_COUNT = 4


class DomainPhysics(LinearPhysics):  # type: ignore[misc]
    """Gives an operator the `A_adjoint` from which `UserOperator` reads the shape of the images. It returns zeros.

    Args:
        physics: The caller's operator.
        space: The space of its images.
        casts_to_complex: The images are real, but `physics` accepts only a complex type.
    """

    def __init__(self, physics: Physics, space: Space, casts_to_complex: bool = False) -> None:
        """Wrap `physics`."""
        super().__init__()
        self.physics = physics
        self.space = space
        self.casts_to_complex = casts_to_complex

    def A(self, x: Tensor, **_: Any) -> Any:
        """Apply the caller's operator."""
        return self.physics.A(x + 0j if self.casts_to_complex else x)

    def A_adjoint(self, y: Tensor | TensorList, **_: Any) -> Tensor:
        """Return a batch of zero images in the precision of `y`."""
        like = _list_components(y)[0].real
        if self.space.is_complex:
            return like.new_zeros(len(like), self.space.channels // 2, *self.space.size) + 0j
        return like.new_zeros(len(like), *self.space.shape)


class _Adjoint(torch.autograd.Function):
    """The backward pass of a linear operator at the origin, whose own backward pass is the operator."""

    @staticmethod
    def forward(context: Any, y: Tensor, physics: DomainPhysics, origin: Tensor) -> Tensor:
        context.physics = physics
        with torch.enable_grad():
            origin = origin.detach().requires_grad_()
            return torch.autograd.grad(physics.A(origin), origin, y)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.physics.A(gradient), None, None


class AutogradPhysics(DomainPhysics):
    """A linear operator whose adjoint is the backward pass of `A`."""

    def A_adjoint(self, y: Tensor | TensorList, **_: Any) -> Tensor:
        """Compute the vector-Jacobian product at the origin."""
        x: Tensor = _Adjoint.apply(y, self, super().A_adjoint(y))
        return x


def _build_space(image: Tensor) -> Space:
    """Return the space of a real or complex batch (B, C, *size)."""
    channel_count = image.shape[1] * (2 if image.is_complex() else 1)
    return Space(channel_count, tuple(image.shape[2:]), is_complex=image.is_complex())


def _list_declared_shapes(physics: Physics) -> Iterator[tuple[int, ...]]:
    """Yield the `img_size` of an operator, and of those of its parts that act on the image."""
    shape = getattr(physics, "img_size", None)
    if isinstance(shape, tuple | list) and len(shape) >= 3:
        yield tuple(shape)
    if isinstance(physics, ComposedPhysics | StackedPhysics):
        for part in physics.physics_list[: 1 if isinstance(physics, ComposedPhysics) else None]:
            yield from _list_declared_shapes(part)


def _search_size(physics: Physics, y: Tensor, channel_count: int) -> tuple[int, ...]:
    """Find the image size for which the output has the size of `y`, by the secant method along each axis."""
    target = torch.tensor(y.shape[2:], dtype=torch.float64)

    def measure_output_size(size: Tensor) -> Tensor:
        output = _list_components(physics.A(y.real.new_ones(len(y), channel_count, *map(int, size))))[0]
        return torch.tensor(output.shape[2:]).to(target)

    previous_size = previous_output_size = torch.zeros_like(target)
    size = target
    slope = torch.ones_like(target)
    for _ in range(_MAX_SIZE_SEARCH_STEP_COUNT):
        output_size = measure_output_size(size)
        if output_size.equal(target):
            break
        slope = divide_or_zero(size - previous_size, output_size - previous_output_size)
        previous_size, previous_output_size = size, output_size
        size = (size + slope * (target - output_size)).round()
    # With a stride, several sizes have the same output. The multiple of the stride is the usual one.
    multiple = size - size % slope.round().clamp_min(1)
    return tuple(map(int, multiple if measure_output_size(multiple).equal(target) else size))


def _propose_spaces(physics: Physics, y: Tensor | TensorList, start: Tensor | None, like: Tensor) -> Iterator[Space]:
    """Yield candidates for the image space, from the most to the least explicit source."""
    if start is not None:
        yield _build_space(start)
        return
    physics = _copy_to_device(physics, like.device, {})
    components = [like.new_zeros(part.shape) + (0j if part.is_complex() else 0) for part in _list_components(y)]
    with contextlib.suppress(AttributeError, *_INPUT_ERRORS):
        yield _build_space(physics.A_adjoint(TensorList(components) if isinstance(y, TensorList) else components[0]))
    for shape in _list_declared_shapes(physics):
        yield Space(shape[0], shape[1:])
        yield Space(2 * shape[0], shape[1:], is_complex=True)
    first_component = components[0]
    if first_component.ndim in (4, 5):
        for channel_count in dict.fromkeys([first_component.shape[1], 1, 3]):
            size = tuple(first_component.shape[2:])
            with contextlib.suppress(*_INPUT_ERRORS):
                size = _search_size(physics, first_component, channel_count)
            yield Space(channel_count, size)
            yield Space(2 * channel_count, size, is_complex=True)


class PlainOperator(UserOperator):
    """A `UserOperator` of a `DomainPhysics`, of which only `forward` is meaningful. It need not be linear.

    Attributes:
        domain_physics: The wrapped operator, before it is copied.
    """

    def __init__(self, physics: DomainPhysics, y: Tensor | TensorList, like: Tensor) -> None:
        """Validate the output of `physics` against `y`."""
        name = type(physics.physics).__name__
        try:
            super().__init__(physics, y, like)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace(type(physics).__name__, name)) from error
        self.name = name
        self.domain_physics = physics

    @classmethod
    def from_physics(
        cls, physics: Physics, y: Tensor | TensorList, like: Tensor, start: Tensor | None
    ) -> "PlainOperator":
        """Determine the image space from `start`, `A_adjoint`, `img_size` or the shape of `y`, in this order.

        Args:
            physics: The caller's operator.
            y: Its measurement.
            like: Real tensor with the batch size, precision and device of the measurement.
            start: The caller's initial image, shape (B or 1, C, *size); or None.

        Returns:
            The operator on the first space that it maps to the shape and type of `y`.

        Raises:
            ValueError: There is no such space.
        """
        errors = []
        for space in _propose_spaces(physics, y, start, like):
            try:
                return cls(DomainPhysics(physics, space), y, like)
            except _INPUT_ERRORS as error:
                errors.append(error)
        if start is not None:
            raise ValueError(f"start has shape {tuple(start.shape)}, and on such images {errors[0]}") from errors[0]
        cause = f" On images like y, {errors[0]}" if errors else ""
        raise ValueError(
            f"the image shape of {type(physics).__name__} is unknown: give an initial image as start, or set "
            f"operator.img_size = (C, H, W). Its A must take one tensor (B, C, H, W).{cause}"
        )

    def _configure_gradients(self, like: Tensor) -> None:
        """Do nothing, because there is no adjoint whose gradient could be wrong."""

    @torch.no_grad()
    def is_linear(self, y: Tensor) -> bool:
        """Test whether `A` preserves linear combinations, from unit amplitude to beyond that of the flattened `y`."""
        probe = generate_probe_noise(self.space.shape, y)
        probe_data = self.forward(probe)
        gain = compute_peak(probe_data).maximum(compute_peak(self.flat_field))
        amplitude = divide_or_zero(compute_peak(y.nan_to_num(0, 0, 0)), gain)
        for factor in (torch.ones_like(amplitude), amplitude, -amplitude):
            expected = factor * (2 * probe_data + 3 * self.flat_field)
            if not is_close(self.forward(factor * (2 * probe + 3)), expected, _LINEARITY_TOLERANCE):
                return False
        return True
