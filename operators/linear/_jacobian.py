"""Products with the Jacobian of a function between real tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..core import compute_peak, divide_or_zero


def _zero_non_finite(values: Tensor) -> Tensor:
    """Replace NaN and infinities by 0. They arise at isolated singular points, such as `sqrt(0)`."""
    return values.nan_to_num(0, 0, 0)


class Jacobian:
    """The derivative `J` of a function at one point, as a linear map. The function is evaluated once.

    `J' v` is a backward pass. `J u` is the derivative of that pass with respect to `v`, or a central difference if an
    operation has no second backward pass. Built in grad mode, all results are differentiable themselves.

    Args:
        function: Maps a real batch to a real batch, and each image independently.
        x: The point, shape (B, ...).

    Attributes:
        value: `function(x)`.

    Raises:
        RuntimeError: Autograd cannot follow `function`.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        """Record the graph of `function` at `x`."""
        self._function = function
        self._keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            self._input = x.clone() if self._keeps_graph and x.requires_grad else x.detach().requires_grad_()
            self._output = function(self._input)
        self.value = self._output if self._keeps_graph else self._output.detach()

    def _run_backward(self, output: Tensor, leaf: Tensor, vector: Tensor) -> Tensor:
        """Multiply `vector` by the transposed derivative of `output` with respect to `leaf`."""
        create_graph = self._keeps_graph and torch.is_grad_enabled()
        (product,) = torch.autograd.grad(output, leaf, vector, retain_graph=True, create_graph=create_graph)
        return _zero_non_finite(product)

    @functools.cached_property
    def _backward_graph(self) -> tuple[Tensor, Tensor] | None:
        """`J' v` with its graph, and the placeholder `v`; or None if that graph cannot be differentiated."""
        placeholder = torch.zeros_like(self._output, requires_grad=True)
        try:
            with torch.enable_grad():
                (product,) = torch.autograd.grad(self._output, self._input, placeholder, create_graph=True)
            self._run_backward(product, placeholder, torch.zeros_like(product))
        except RuntimeError:
            return None
        return product, placeholder

    def forward(self, u: Tensor) -> Tensor:
        """Compute `J u` for `u` with the shape of `x`."""
        if self._backward_graph is not None:
            return self._run_backward(*self._backward_graph, u)
        x = self._input.detach()
        magnitude = compute_peak(x)
        # This relative step balances the truncation error and the rounding error.
        step_size = torch.finfo(x.dtype).eps ** (1 / 3) * magnitude.where(magnitude > 0, 1)
        step_size = divide_or_zero(step_size, compute_peak(u.detach()))
        difference = self._function(x + step_size * u) - self._function(x - step_size * u)
        return _zero_non_finite(divide_or_zero(difference, 2 * step_size))

    def adjoint(self, v: Tensor) -> Tensor:
        """Compute `J' v` for `v` with the shape of `value`."""
        return self._run_backward(self._output, self._input, v.expand_as(self._output))
