"""Inspection of autograd graphs, for verifying that two forms of an operator have the same derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import is_close


def find_leaf_tensors(output: Tensor) -> list[Tensor]:
    """Find the learnable parameters on which a tensor depends, including those that a closure captures.

    Args:
        output: Result of a computation.

    Returns:
        The leaves of its autograd graph that require a gradient, each once.
    """
    if output.grad_fn is None:
        return [output] if output.requires_grad else []
    leaves = []
    visited_nodes = {output.grad_fn}
    pending_nodes = [output.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in visited_nodes:
                visited_nodes.add(parent)
                pending_nodes.append(parent)
    return leaves


def has_same_gradients(actual: Tensor, expected: Tensor, parameters: Sequence[Tensor], tolerance: float) -> bool:
    """Test whether the sums of two tensors have the same gradients. Their graphs and all `grad` fields are preserved.

    Args:
        actual: Real tensor.
        expected: Real reference tensor.
        parameters: Tensors to differentiate with respect to.
        tolerance: Maximum relative error of the gradient of each parameter.

    Returns:
        The result of the test.
    """
    gradient_pairs = zip(_compute_gradients(actual, parameters), _compute_gradients(expected, parameters), strict=True)
    return all(is_close(gradient, reference, tolerance) for gradient, reference in gradient_pairs)


def _compute_gradients(output: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Differentiate `output.sum()`, and return each parameter's gradient as a real row vector (1, N)."""
    if output.requires_grad:
        gradients = torch.autograd.grad(output.sum(), parameters, retain_graph=True, materialize_grads=True)
    else:
        gradients = tuple(torch.zeros_like(parameter) for parameter in parameters)
    rows = []
    for gradient in gradients:
        real_gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
        rows.append(real_gradient.reshape(1, -1))
    return rows
