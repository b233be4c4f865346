"""Gradients of converted operators with respect to the parameters of the deepinv operator."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import operators
from pnp_wne.operators.linear import (
    CartesianSense,
    Convolution,
    GenericOperator,
    Masking,
    PaddedConvolution,
    convert_physics,
)
from tests.helpers import generate_mask, randn, wrap_as_generic
from tests.operators.gradient_checks import assert_gradients_match_finite_differences

SIZE = (10, 12)
SHAPE = (1, *SIZE)
LIKE = torch.empty(0, dtype=torch.float64)
KERNEL = randn(1, 1, 3, 3, dtype=torch.float64).abs() + 0.1
GAIN = randn(1, *SHAPE, seed=1, dtype=torch.float64).abs() + 0.5
MASK = generate_mask(1, *SHAPE).double()
SCALAR = torch.tensor(1.0, dtype=torch.float64)
COIL_MAPS = randn(1, 14, *SIZE, dtype=torch.complex128)
TRAJECTORY = 2 * randn(40, 2)
BLUR = physics.Blur(KERNEL, "circular")


class ShadedBlur(physics.Blur):
    def __init__(self, gain):
        super().__init__(KERNEL, "circular")
        self.gain = gain

    def A(self, x, **_):
        return self.gain * super().A(x)

    def A_adjoint(self, y, **_):
        return super().A_adjoint(self.gain * y)


class BlurSubclass(physics.Blur):
    pass


def build_gain(gain):
    return physics.LinearPhysics(A=lambda x, **_: gain * x, A_adjoint=lambda y, **_: gain * y)


def build_gaussian_kernel(width):
    profile = torch.exp(-0.5 * (torch.arange(-2, 3) / width) ** 2)
    return torch.outer(profile, profile)


def build_multicoil_mri(mask, coil_maps):
    operator = physics.MultiCoilMRI(mask, coil_maps, img_size=SIZE)
    # deepinv's constructor may reduce the precision.
    operator.coil_maps = coil_maps
    return operator


def compute_operator_outputs(deepinv_operator, channels=1):
    """Evaluate every differentiable member of the converted operator, for a measurement that is held constant."""
    with torch.no_grad():
        y = deepinv_operator.A(randn(1, channels, *SIZE, dtype=torch.float64))
    y = randn(*y.shape, seed=1, dtype=torch.float64)
    operator, data = convert_physics(deepinv_operator, y, LIKE)
    x = randn(1, *operator.space.shape, seed=2, dtype=torch.float64)
    outputs = {"data": data, "forward": operator.forward(x), "adjoint": operator.adjoint(data)}
    outputs["normal"] = operator.normal(x)
    for name in ("flat_field", "operator_norm", "mean_eigenvalue", "dc_energy_loss"):
        outputs[name] = getattr(operator, name)
    if operator.psf is not None:
        outputs["psf"] = operator.psf
    if operator.has_closed_form:
        outputs["inverse"] = operator.apply_regularized_inverse(data, torch.full_like(operator.operator_norm, 3))
    return operator, outputs


# Each case has a function that builds the operator, the value of its parameter, and the expected converted class.
CASES = {
    "mask": (lambda gain: physics.Inpainting(SHAPE, gain), GAIN, Masking),
    "periodic blur": (lambda kernel: physics.BlurFFT(SHAPE, kernel), KERNEL, Convolution),
    "valid blur": (physics.Blur, KERNEL, Convolution),
    "reflected blur": (lambda kernel: physics.Blur(kernel, "reflect"), KERNEL, PaddedConvolution),
    "zero-padded blur": (lambda kernel: physics.Blur(kernel, "constant"), KERNEL, PaddedConvolution),
    "downsampling": (lambda kernel: physics.Downsampling(SHAPE, kernel, 2), KERNEL, Convolution),
    "subclass": (BlurSubclass, KERNEL, Convolution),
    "detected gain": (build_gain, GAIN, Masking),
    "detected gain with zeros": (lambda gain: build_gain(gain * MASK), GAIN, Masking),
    "detected scalar gain": (build_gain, SCALAR, Masking),
    "detected blur": (lambda kernel: wrap_as_generic(physics.Blur(kernel, "circular")), KERNEL, Convolution),
    "subclass with a scalar gain of 1": (ShadedBlur, SCALAR, Convolution),
    "subclass with shading": (ShadedBlur, GAIN, GenericOperator),
    "subclass with uniform shading": (ShadedBlur, torch.ones_like(GAIN), GenericOperator),
    "identity kernel": (
        lambda kernel: wrap_as_generic(physics.Blur(kernel, "circular")),
        torch.nn.functional.pad(SCALAR.view(1, 1, 1, 1), [1] * 4),
        GenericOperator,
    ),
    "mri mask": (lambda mask: physics.MRI(mask, img_size=SIZE), GAIN, CartesianSense),
    "multicoil mask": (lambda mask: build_multicoil_mri(mask, COIL_MAPS[:, :3]), GAIN, CartesianSense),
    "coil maps": (lambda maps: build_multicoil_mri(MASK, maps), COIL_MAPS[:, :3], CartesianSense),
    "many coil maps": (lambda maps: build_multicoil_mri(MASK, maps), COIL_MAPS, CartesianSense),
}


@pytest.mark.parametrize("name", [name for name in CASES if name != "identity kernel"])
def test_converted_operator_gradients_match_finite_differences(name):
    build_physics, value, expected_class = CASES[name]

    def compute_outputs(parameter):
        operator, outputs = compute_operator_outputs(
            build_physics(parameter), 2 if expected_class is CartesianSense else 1
        )
        assert type(operator) is expected_class
        assert operator.is_learnable
        return outputs

    assert_gradients_match_finite_differences(compute_outputs, value)


@pytest.mark.parametrize("name", CASES)
def test_conversion_without_grad_mode_has_no_graph(name):
    build_physics, value, expected_class = CASES[name]
    deepinv_operator = build_physics(torch.nn.Parameter(value))
    with torch.no_grad():
        operator, outputs = compute_operator_outputs(deepinv_operator, 2 if expected_class is CartesianSense else 1)
    assert not operator.is_learnable
    assert not any(output.requires_grad for output in outputs.values())


def test_learnable_identity_kernel_is_not_converted_to_a_mask():
    build_physics, value, _ = CASES["identity kernel"]
    kernel = torch.nn.Parameter(value)
    x = randn(1, *SHAPE, dtype=torch.float64)
    operator, _ = convert_physics(build_physics(kernel), x, LIKE)
    (actual,) = torch.autograd.grad((operator.operator_norm * operator.forward(x)).square().sum(), kernel)
    (expected,) = torch.autograd.grad(build_physics(kernel).A(x).square().sum(), kernel)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("value", "expected"), [(SCALAR, True), (torch.ones_like(GAIN), False)])
def test_learnable_gain_of_one_is_the_identity_only_if_it_is_a_scalar(value, expected):
    operator, _ = compute_operator_outputs(build_gain(torch.nn.Parameter(value)))
    assert operator.is_identity == expected


@pytest.mark.parametrize("inner_physics", [physics.Denoising(), BLUR], ids=["mask", "generic"])
def test_automatic_adjoint_gets_the_gradient_of_the_forward_operator(inner_physics):
    def compute_outputs(gain):
        # deepinv's automatic adjoint computes in float32, which requires the larger step below.
        operator = physics.LinearPhysics(A=lambda x, **_: gain * inner_physics.A(x.double()), img_size=SHAPE)
        return compute_operator_outputs(operator)[1]

    assert_gradients_match_finite_differences(compute_outputs, GAIN, step=3e-3, tolerance=3e-3)


def test_normal_operator_has_the_gradient_of_each_entry_of_a_line_mask():
    mask = torch.nn.Parameter(GAIN[..., :1, :].repeat(1, 1, SIZE[0], 1))
    x = randn(1, 2, *SIZE, dtype=torch.float64)
    operator, _ = convert_physics(physics.MRI(mask, img_size=SIZE), x, LIKE)
    (actual,) = torch.autograd.grad((x * operator.normal(x)).sum(), mask, retain_graph=True)
    (expected,) = torch.autograd.grad(operator.forward(x).square().sum(), mask)
    torch.testing.assert_close(actual, expected)


def test_non_cartesian_coil_map_gradients_match_finite_differences():
    def compute_outputs(coil_maps):
        return compute_operator_outputs(operators.NonCartesianMRI(TRAJECTORY, coil_maps), channels=2)[1]

    assert_gradients_match_finite_differences(compute_outputs, COIL_MAPS[None, :, :3], tolerance=1e-3)


def test_learnable_trajectory_is_rejected_only_in_grad_mode():
    operator = operators.NonCartesianMRI(torch.nn.Parameter(TRAJECTORY), COIL_MAPS[None, :, :3])
    with torch.no_grad():
        compute_operator_outputs(operator, channels=2)
    with pytest.raises(ValueError, match="trajectory requires a gradient"):
        compute_operator_outputs(operator, channels=2)
    with pytest.raises(ValueError, match="trajectory requires a gradient"):
        operator.A(randn(1, 2, *SIZE))


def test_learnable_operator_that_detaches_its_input_is_rejected():
    gain = torch.nn.Parameter(GAIN)
    operator = physics.LinearPhysics(A=lambda x, **_: gain * x.detach(), A_adjoint=lambda y, **_: gain * y)
    with pytest.raises(ValueError, match="not differentiable"):
        compute_operator_outputs(operator)


@pytest.mark.parametrize("variant", ["centered", "fft order", "resampled"])
def test_blur_has_the_gradient_of_a_learnable_width(variant):
    def build_blur(width):
        kernel = build_gaussian_kernel(width)
        if variant == "fft order":
            return operators.blur(torch.fft.ifftshift(kernel))
        if variant == "resampled":
            return operators.bind_operator_axes(operators.blur(kernel, spacing=(1, 1)), None, (2, 0.9))
        return operators.blur(kernel)

    def compute_outputs(width):
        operator = build_blur(width)
        torch.testing.assert_close(operator.filter, build_blur(width.detach()).filter)
        y = randn(1, *SHAPE, dtype=torch.float64)
        converted, _ = convert_physics(operator, y, LIKE)
        return {"psf": converted.psf, "adjoint": converted.adjoint(y)}

    # `blur` stores its kernel in float32, which requires a larger step.
    assert_gradients_match_finite_differences(compute_outputs, SCALAR, step=3e-3, tolerance=1e-3)


def test_blur_rejects_a_learnable_bead_image():
    bead = 100 + np.random.default_rng(0).standard_normal((15, 15))
    bead[5:10, 5:10] += 1000 * build_gaussian_kernel(1.0).numpy()
    with pytest.raises(ValueError, match="requires a gradient"):
        operators.blur(torch.tensor(bead, requires_grad=True))
