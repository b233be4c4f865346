"""Operators that have no fast path."""

import pytest
import torch
from deepinv import physics

from pnp_wne import solve
from tests.helpers import add_noise, compute_psnr, generate_motion_kernel, load_photo


def build_space_varying_blur():
    kernels = torch.stack([generate_motion_kernel(7), generate_motion_kernel(7, seed=1)], dim=2)
    kernel_weights = torch.rand(1, 1, 2, 32, 32).softmax(2)
    return physics.SpaceVaryingBlur(kernels, kernel_weights, "reflect")


OPERATOR_BUILDERS = {
    "tomography": lambda: physics.Tomography(12, 32, normalize=False),
    "compressed sensing": lambda: physics.CompressedSensing(400, (1, 32, 32)),
    "space-varying blur": build_space_varying_blur,
}


@pytest.mark.parametrize("name", OPERATOR_BUILDERS)
def test_solve_outperforms_the_pseudo_inverse(name):
    operator = OPERATOR_BUILDERS[name]()
    x = load_photo(32)
    noiseless_y = operator.A(x)
    y = add_noise(noiseless_y, 0.03 * float(noiseless_y.std()))
    assert compute_psnr(solve(operator, y).x, x) > compute_psnr(operator.A_dagger(y), x) + 2
