"""`Jacobian` agrees with the dense derivative."""

import pytest
import torch

from pnp_wne.operators import Jacobian
from tests.helpers import randn


class Sine(torch.autograd.Function):
    """A function with no second backward pass."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


@pytest.mark.parametrize("sine", [torch.sin, Sine.apply], ids=["autograd", "central difference"])
@torch.no_grad()
def test_products_equal_those_of_the_dense_jacobian(sine):
    matrix = randn(5, 7, dtype=torch.float64)
    x, u = randn(2, 1, 5, seed=1, dtype=torch.float64)
    v = randn(1, 7, seed=2, dtype=torch.float64)
    dense = matrix * (x @ matrix).cos()
    jacobian = Jacobian(lambda point: sine(point @ matrix), x)
    torch.testing.assert_close(jacobian.forward(u), u @ dense, atol=1e-8, rtol=1e-7)
    torch.testing.assert_close(jacobian.adjoint(v), v @ dense.T)
    assert not jacobian.value.requires_grad


def test_products_are_differentiable_in_grad_mode():
    def apply_normal(x, u):
        jacobian = Jacobian(lambda point: point.cumsum(1).tanh(), x)
        return jacobian.adjoint(jacobian.forward(u))

    inputs = [randn(1, 3, seed=seed, dtype=torch.float64).requires_grad_() for seed in range(2)]
    assert torch.autograd.gradcheck(apply_normal, inputs)
