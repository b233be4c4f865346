"""In training mode, the gradients of `Reconstructor` equal finite differences."""

import pytest
import torch
from deepinv import physics

from pnp_wne import Reconstructor, operators
from tests.helpers import add_noise, generate_mask, load_photo, randn, wrap_as_generic

LENGTH = 24
SIGMA = 0.02
IMAGE = load_photo(LENGTH)
RAMP = torch.linspace(0, 1, LENGTH).expand(1, 1, LENGTH, LENGTH)


def denoise_smoothly(x, sigma):
    """A Wiener filter. Unlike a ReLU network it has no kinks, so finite differences are accurate."""
    frequency = torch.fft.fftfreq(x.shape[2])[:, None].hypot(torch.fft.fftfreq(x.shape[3])).to(x)
    return torch.fft.ifft2(torch.fft.fft2(x) / (1 + 2e4 * sigma**2 * frequency**2.5)).real


def build_gaussian_kernel(width):
    profile = (-((torch.arange(5) - 2) / width).square() / 2).exp()
    return (torch.outer(profile, profile) / profile.sum() ** 2)[None, None]


def build_shading(gain):
    return physics.LinearPhysics(A=lambda x, **_: (1 + gain * RAMP) * x, A_adjoint=lambda y, **_: (1 + gain * RAMP) * y)


def build_periodic_blur(width):
    return physics.Blur(build_gaussian_kernel(width), "circular")


def build_masked_blur(width):
    mask = physics.Inpainting((1, LENGTH, LENGTH), generate_mask(1, LENGTH, LENGTH))
    return wrap_as_generic(physics.compose(build_periodic_blur(width), mask))


OPERATOR_BUILDERS = {
    "shading": build_shading,
    "periodic blur": build_periodic_blur,
    "blur with an unknown boundary": lambda width: operators.blur(build_gaussian_kernel(width)),
    "detected blur": lambda width: wrap_as_generic(build_periodic_blur(width)),
    "generic": build_masked_blur,
}


def compute_loss(operator, y, sigma=SIGMA):
    x = Reconstructor(denoise_smoothly, sigma=sigma, device="cpu")(y, operator)
    return (x - IMAGE).square().sum()


def assert_gradient_matches_finite_difference(compute, value):
    parameter = torch.tensor(value, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute(parameter), parameter)
    step = 0.01 * value
    with torch.no_grad():
        expected = (compute(parameter + step) - compute(parameter - step)) / (2 * step)
    assert abs(expected) * value > 0.01
    assert float(gradient) == pytest.approx(float(expected), rel=0.02)


@pytest.mark.parametrize("name", OPERATOR_BUILDERS)
def test_gradient_with_respect_to_an_operator_parameter(name):
    build_operator = OPERATOR_BUILDERS[name]
    y = add_noise(build_operator(torch.tensor(1.0)).A(IMAGE), SIGMA)
    assert_gradient_matches_finite_difference(lambda parameter: compute_loss(build_operator(parameter), y), 0.7)


@pytest.mark.parametrize(
    "build_noise",
    [lambda sigma: sigma, lambda sigma: sigma * (0.5 + RAMP)],
    ids=["white", "map"],
)
@pytest.mark.parametrize("operator", [physics.Denoising(), build_periodic_blur(1.0)], ids=["denoising", "blur"])
def test_gradient_with_respect_to_sigma(operator, build_noise):
    y = add_noise(operator.A(IMAGE), SIGMA)
    assert_gradient_matches_finite_difference(lambda sigma: compute_loss(operator, y, build_noise(sigma)), 0.06)


def test_gradient_with_respect_to_the_measurement():
    operator = build_periodic_blur(1.0)
    y = add_noise(operator.A(IMAGE), SIGMA)
    direction = y + 0.02 * randn(*y.shape, seed=1)
    assert_gradient_matches_finite_difference(lambda factor: compute_loss(operator, factor * direction), 1.2)


def test_sigma_parameter_is_registered_with_the_model():
    sigma = torch.nn.Parameter(torch.tensor(SIGMA))
    assert [parameter is sigma for parameter in Reconstructor(denoise_smoothly, sigma=sigma).parameters()] == [True]


def test_constant_measurement_has_a_finite_gradient():
    y = torch.ones_like(IMAGE, requires_grad=True)
    compute_loss(build_periodic_blur(1.0), y).backward()
    assert float(y.grad.sum()) == pytest.approx(float(2 * (1 - IMAGE).sum()), rel=1e-3)
