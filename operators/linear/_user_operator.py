"""An adapter that presents any deepinv operator as two functions between real tensors, with flattened data."""

import copy
from types import MethodType
from typing import Any

import torch
from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor, nn

from ..core import Space, generate_probe_noise, to_channels, to_complex
from ._gradients import find_leaf_tensors, has_same_gradients

# Maximum relative difference between the parameter gradients of A and A_adjoint. It admits an approximate adjoint.
_ADJOINT_GRADIENT_TOLERANCE = 0.05


def _list_components(y: Tensor | TensorList) -> list[Tensor]:
    """List the tensors of a measurement: one, or one per operator of a stack."""
    return list(y) if isinstance(y, TensorList) else [y]


def _to_real(component: Tensor) -> Tensor:
    """Stack the real and imaginary parts of a complex tensor along a new axis 1. A real tensor is unchanged."""
    return torch.stack([component.real, component.imag], dim=1) if component.is_complex() else component


def flatten_measurement(y: Tensor | TensorList) -> Tensor:
    """Flatten a measurement to one real vector per image.

    Args:
        y: A real or complex tensor (B, ...), or the `TensorList` of a stacked operator.

    Returns:
        Tensor (B, M). The real parts of a complex tensor precede its imaginary parts.
    """
    return torch.cat([_to_real(component).reshape(len(component), -1) for component in _list_components(y)], dim=1)


def _copy_to_device(value: Any, device: torch.device, module_copies: dict[int, nn.Module]) -> Any:
    """Recursively copy the modules and tensors in `value`, because deepinv operators modify themselves when called.

    In grad mode, the copy of a tensor stays connected to the original. Other objects are not copied: `deepcopy` fails
    on FFT plans and on non-leaf tensors. `module_copies` maps the `id` of each visited module to its copy.
    """
    if isinstance(value, nn.Module):
        if id(value) not in module_copies:
            module_copy = copy.copy(value)
            module_copies[id(value)] = module_copy
            vars(module_copy).update(_copy_to_device(vars(value), device, module_copies))
        return module_copies[id(value)]
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy_to_device(value.__self__, device, module_copies))
    if isinstance(value, dict):
        dict_copy = copy.copy(value)
        dict_copy.update({key: _copy_to_device(item, device, module_copies) for key, item in value.items()})
        return dict_copy
    if type(value) in (list, tuple):
        return type(value)(_copy_to_device(item, device, module_copies) for item in value)
    return value


class UserOperator:
    """A private copy of the user's operator, in physical units, between real images and flattened real data.

    The operator is called in the precision of `like` if it accepts that, and otherwise in float32 or float64.

    Args:
        operator: The deepinv operator.
        y: Its measurement, which determines the shapes.
        like: Real tensor with the batch size, precision and device of the measurement.

    Attributes:
        name: Class name of the operator, for error messages.
        space: Space of the images. It is complex only if they have a complex dtype, not if they have two channels.
        shapes: Shape of each component of the data, without the batch axis. A complex one has a first axis of 2.
        flat_field: Flattened response to an image of ones, in the precision of `like`.
        parameters: The leaf tensors that require a gradient and on which `A` depends. Empty outside grad mode.

    Raises:
        TypeError: If only one of `y` and the operator's output is complex.
        ValueError: If the operator does not map images to the shape of `y`, or is learnable but not differentiable.
    """

    def __init__(self, operator: LinearPhysics, y: Tensor | TensorList, like: Tensor) -> None:
        """Infer the image space from the adjoint, and validate the operator's output against `y`."""
        self.name = type(operator).__name__
        self._physics = _copy_to_device(operator, like.device, {})
        components = _list_components(y)
        self._is_stacked = isinstance(y, TensorList)
        self._is_component_complex = [component.is_complex() for component in components]
        self.shapes = [_to_real(component).shape[1:] for component in components]
        self._probe_and_measurement: tuple[Tensor, Tensor] | None = None
        self._should_derive_adjoint_gradient = False

        expected_shapes = [tuple(component.shape) for component in components]
        x, response = self._select_dtype(like, expected_shapes)
        self._validate_response(response, expected_shapes)
        if x.ndim < 4:
            raise ValueError(f"{self.name} takes images of shape {tuple(x.shape)}, but images must be (B, C, H, W).")
        channels = 2 * x.shape[1] if x.is_complex() else x.shape[1]
        self.space = Space(channels, tuple(x.shape[2:]), is_complex=x.is_complex())
        self.flat_field = self.to_data_layout(flatten_measurement(response)).to(like)
        self.parameters = find_leaf_tensors(self.flat_field)
        if self.parameters or x.requires_grad:
            self._configure_gradients(like)

    def forward(self, x: Tensor) -> Tensor:
        """Apply `A`.

        Args:
            x: Real images (B, *space.shape).

        Returns:
            Data (B, 1, ..., M) in the dtype of `x`.
        """
        return self.to_data_layout(flatten_measurement(self._call_forward(x))).to(x.dtype)

    def adjoint(self, y: Tensor) -> Tensor:
        """Apply `A_adjoint`.

        Args:
            y: Data (B, 1, ..., M).

        Returns:
            Real images (B, *space.shape) in the dtype of `y`.
        """
        x = self._call_adjoint(y)
        x = (to_channels(x) if x.is_complex() else x).to(y.dtype)
        if not (self._should_derive_adjoint_gradient and torch.is_grad_enabled()):
            return x
        # The value remains the user's. The derivative is that of the vector-Jacobian product of A, which equals A' y.
        origin = torch.zeros_like(x, requires_grad=True)
        (derived,) = torch.autograd.grad(self.forward(origin), origin, y, create_graph=True)
        return x.detach() + (derived - derived.detach())

    def measure_probe(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Apply an operator whose data is one real tensor to white noise. The first result is cached.

        Args:
            like: Tensor with the batch size, dtype and device of the computation.

        Returns:
            The noise images (B, *space.shape), and their measurement in the operator's deepinv layout.
        """
        if self._probe_and_measurement is None:
            probe = generate_probe_noise(self.space.shape, like)
            self._probe_and_measurement = (probe, self._call_forward(probe).to(like))
        return self._probe_and_measurement

    def to_data_layout(self, flattened: Tensor) -> Tensor:
        """View a tensor (B, M) as (B, 1, ..., M), with as many axes as the images have."""
        return flattened.view(len(flattened), *[1] * self.space.rank, -1)

    def split_components(self, y: Tensor) -> list[Tensor]:
        """Split flattened data into its components.

        Args:
            y: Data (B, M) or (B, 1, ..., M).

        Returns:
            One real tensor (B, *shape) per entry of `shapes`.
        """
        segments = y.flatten(1).split([shape.numel() for shape in self.shapes], dim=1)
        return [segment.reshape(len(y), *shape) for segment, shape in zip(segments, self.shapes, strict=True)]

    def _call_forward(self, x: Tensor) -> Tensor | TensorList:
        """Call the operator's `A` on real images, and return its output unchanged."""
        x = x.to(self._dtype).contiguous()
        return self._physics.A(to_complex(x) if self.space.is_complex else x)

    def _call_adjoint(self, y: Tensor) -> Tensor:
        """Call the operator's `A_adjoint` on flattened data, and return its output unchanged."""
        components = [
            torch.complex(component[:, 0], component[:, 1]) if is_complex else component.contiguous()
            for component, is_complex in zip(
                self.split_components(y.to(self._dtype)), self._is_component_complex, strict=True
            )
        ]
        x: Tensor = self._physics.A_adjoint(TensorList(components) if self._is_stacked else components[0])
        return x

    def _select_dtype(self, like: Tensor, y_shapes: list[tuple[int, ...]]) -> tuple[Tensor, Tensor | TensorList]:
        """Set `_dtype` to the first precision that the operator accepts, and return `A_adjoint(0)` and `A(1)`."""
        zeros = like.new_zeros(len(like), sum(shape.numel() for shape in self.shapes))
        errors = []
        for dtype in dict.fromkeys([like.dtype, torch.float32, torch.float64]):
            self._dtype = dtype
            try:
                x = self._call_adjoint(zeros)
                return x, self._physics.A(torch.full_like(x, 1 + 1j if x.is_complex() else 1))
            except (RuntimeError, IndexError, ValueError) as error:
                errors.append(error)
        raise ValueError(f"{self.name} fails on data of shape {y_shapes}: {errors[0]}") from errors[0]

    def _validate_response(self, response: Tensor | TensorList, y_shapes: list[tuple[int, ...]]) -> None:
        """Raise an error unless an output of `A` has the shapes of `y`, and is complex exactly where `y` is."""
        components = _list_components(response)
        output_shapes = [tuple(component.shape) for component in components]
        if output_shapes != y_shapes:
            raise ValueError(
                f"{self.name} returns data of shape {output_shapes}, but y has shape {y_shapes}. "
                "Build the operator for this image size."
            )
        if [component.is_complex() for component in components] != self._is_component_complex:
            number_type = "complex" if any(self._is_component_complex) else "real"
            raise TypeError(f"y is {number_type}, but the output of {self.name} is not.")

    def _configure_gradients(self, like: Tensor) -> None:
        """Require that `A` is differentiable, and decide whether the graph of `A_adjoint` can be used.

        `<A x, y>` and `<x, A' y>` are the same function of the parameters, so their gradients must agree. They do not
        for deepinv's automatic adjoint, which is differentiable only with respect to `y`.
        """
        x = generate_probe_noise(self.space.shape, like, seed=4).clone().requires_grad_()
        y = generate_probe_noise(self.flat_field.shape[1:], like, seed=5).clone().requires_grad_()
        forward_terms = self.forward(x) * y.detach()
        adjoint_terms = self.adjoint(y) * x.detach()
        forward_leaf_ids = {id(leaf) for leaf in find_leaf_tensors(forward_terms)}
        adjoint_leaf_ids = {id(leaf) for leaf in find_leaf_tensors(adjoint_terms)}
        if id(x) not in forward_leaf_ids or not adjoint_leaf_ids - {id(y)} <= forward_leaf_ids:
            raise ValueError(
                f"{self.name} has tensors that require a gradient, but its A is not differentiable with respect to "
                "them and its input. Write A with PyTorch operations, or detach these tensors."
            )
        self._should_derive_adjoint_gradient = id(y) not in adjoint_leaf_ids or not has_same_gradients(
            adjoint_terms, forward_terms, self.parameters, _ADJOINT_GRADIENT_TOLERANCE
        )
