"""Deconvolution and super-resolution of 2-D images."""

import pytest
from deepinv import physics

from pnp_wne import operators, simulation, solve
from tests.helpers import add_noise, compute_psnr, generate_motion_kernel, load_photo

OPERATOR_BUILDERS = {
    "gaussian blur": lambda: operators.blur(simulation.build_gaussian_kernel(1.5, 1.5, 0, 11)),
    "periodic motion blur": lambda: physics.Blur(generate_motion_kernel(13), "circular", use_fft=True),
    "downsampling": lambda: physics.Downsampling((1, 96, 96), "gaussian", 2),
}


@pytest.mark.parametrize("name", OPERATOR_BUILDERS)
def test_final_data_step_does_not_amplify_low_variance_noise(name):
    operator = OPERATOR_BUILDERS[name]()
    x = load_photo(96)
    y = add_noise(operator.A(x), 8e-4)
    iterates = []
    result = solve(operator, y, sigma=8e-4, callback=lambda _, iterate: iterates.append(iterate))
    truth = operators.crop_to_measurement(operator, x)
    assert compute_psnr(result.x, truth) > compute_psnr(iterates[-1], truth) - 0.1


def test_unknown_boundary_causes_no_ringing():
    operator = operators.blur(generate_motion_kernel(15))
    x = load_photo(110)
    result = solve(operator, add_noise(operator.A(x), 0.005))
    squared_error = (result.x - operator.crop(x)).square()
    assert squared_error.mean() < 2 * squared_error[..., 12:-12, 12:-12].mean() < 2e-3
