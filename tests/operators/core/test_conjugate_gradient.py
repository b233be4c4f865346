import pytest
import torch

from pnp_wne.operators.core import solve_conjugate_gradient
from tests.helpers import randn


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_conjugate_gradient_solves_each_image_independently_at_any_scale(scale):
    diagonal = torch.linspace(1, 9, 16).view(1, 1, 4, 4)
    target = randn(3, 1, 4, 4)
    scales = torch.tensor([scale, 1, 0]).view(3, 1, 1, 1)
    x = solve_conjugate_gradient(lambda x: diagonal * x, target * scales, 40).x
    torch.testing.assert_close(x[:2] / scales[:2], target[:2] / diagonal)
    assert not x[2].any()


def test_conjugate_gradient_has_the_exact_gradient_when_it_converges_in_one_step():
    diagonal = torch.ones(1, 1, 3, 3, dtype=torch.float64, requires_grad=True)
    target = randn(2, 1, 3, 3, dtype=torch.float64)
    target[1] = 0

    def solve_system(diagonal, target):
        return solve_conjugate_gradient(lambda x: diagonal * x, target, 5, is_matrix_learnable=True).x

    assert torch.autograd.gradcheck(solve_system, (diagonal, target.requires_grad_()))
