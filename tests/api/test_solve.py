"""Properties of `solve` that hold for every operator and method."""

import copy

import numpy as np
import pytest
import torch
from deepinv import physics
from deepinv.utils import TensorList

from pnp_wne import ReconstructionWarning, backbones, operators, solve
from tests.helpers import (
    OPERATOR_NAMES,
    add_noise,
    compute_psnr,
    compute_relative_error,
    generate_mask,
    load_photo,
    normalize_test_problem,
    randn,
    requires_cuda,
    simulate_problem,
)

METHOD_NAMES = ["hqs", "admm", "ks"]


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_every_method_improves_on_the_initial_image_for_every_operator(name, method):
    operator, y, x = simulate_problem(name)
    result = solve(operator, y, method=method, sigma=0.02)
    assert result.converged
    assert result.method == method

    truth = operators.crop_to_measurement(operator, x)
    problem = normalize_test_problem(operator, y)
    initial_image = operators.crop_to_measurement(operator, problem.denormalize_image(problem.initial_image))
    min_improvement = 3.3
    if method == "ks":
        # One sample has more error than a point estimate.
        min_improvement -= 1.1
    if name == "open downsampling":
        # Bicubic interpolation is already an accurate initial image.
        min_improvement -= 1.2
    assert compute_psnr(result.x, truth) > compute_psnr(initial_image, truth) + min_improvement
    assert compute_psnr(result.x, truth) > (22 if name == "decimation" else 23.5)


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("name", ["inpainting", "open blur", "composed"])
def test_result_is_equivariant_to_scale_and_offset(name, method):
    operator, y, x = simulate_problem(name, 24)
    constant_response = operator.A(torch.ones_like(x))
    expected = solve(operator, y, method=method, precision="float32")
    for scale, offset in [(1e-7, 0), (1e9, 0), (4000, 30000)]:
        transformed_y = scale * y + offset * constant_response
        result = solve(operator, transformed_y, method=method, precision="float32")
        assert ((result.x - offset) / scale - expected.x).abs().max() < 1e-3, (scale, offset)
        assert float(result.sigma / scale) == pytest.approx(float(expected.sigma), rel=1e-3), (scale, offset)
        if method != "ks" and offset != 0:
            auto_precision_x = solve(operator, y, method=method).x
            transformed_x = solve(operator, transformed_y, method=method).x
            assert compute_relative_error((transformed_x - offset) / scale, auto_precision_x) < 1e-3
            assert compute_psnr(auto_precision_x, expected.x) > 55


def test_float64_denoising_preserves_detail_under_a_large_offset():
    y = add_noise(load_photo(32), 0.05).double()
    expected = solve(physics.Denoising(), y).x
    assert (solve(physics.Denoising(), y + 1e9).x - 1e9 - expected).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["open blur", "zero-padded blur", "periodic blur", "gain", "composed"])
def test_float64_result_is_equivariant_to_a_large_offset(name):
    operator, y, x = simulate_problem(name, 32)
    if name == "periodic blur":
        # BlurFFT stores its transfer function in single precision.
        operator = physics.Blur(operator.filter, "circular")
    constant_response = 1 if name == "open blur" else operator.double().A(torch.ones_like(x).double())
    expected = solve(operator, y.double(), sigma=0.02, precision="float32").x
    for offset in (1e6, 1e7):
        result = solve(operator, y.double() + offset * constant_response, sigma=0.02, precision="float32")
        assert (result.x - offset - expected).abs().max() < 1e-3, offset


@pytest.mark.parametrize(("method", "denoiser"), [("hqs", None), ("admm", None), ("ks", None), ("admm", "noise2noise")])
@pytest.mark.parametrize(
    ("device", "precision", "max_error"),
    [
        ("cpu", "float32", 1e-4),
        ("cpu", "auto", 1e-3),
        # A GPU rounds the network's inputs to 11 bits, a relative error of 5e-4.
        pytest.param("cuda", "auto", 5e-4, marks=requires_cuda),
    ],
)
def test_each_image_of_a_batch_equals_its_separate_solve(method, denoiser, device, precision, max_error):
    options = {"method": method, "device": device, "precision": precision}
    x = load_photo(24)
    masks = torch.cat([generate_mask(1, 1, 24, 24, observed_fraction=fraction) for fraction in (0.15, 0.8, 1)])
    y = masks * torch.cat([add_noise(x, 0.01), 900 * add_noise(x.flip(2), 0.1), add_noise(x, 0.05)])
    batch_result = solve(operators.inpainting(masks), y, denoiser, **options)
    for index in range(3):
        expected = solve(operators.inpainting(masks[index]), y[index, None], denoiser, **options)
        assert compute_relative_error(batch_result.x[index], expected.x[0]) < max_error
        assert batch_result.iterations[index] == expected.iterations


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (1, 40), (9, 7)])
def test_images_of_a_few_pixels_are_solved(shape):
    y = randn(*shape).numpy()
    np.testing.assert_allclose(solve(physics.Denoising(), y, sigma=0).x, y, atol=1e-5)
    assert np.isfinite(solve(operators.downsampling(2), y).x).all()


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("name", ["inpainting", "open blur", "open downsampling", "reflected blur", "composed"])
@pytest.mark.parametrize("value", [0.0, 0.7])
def test_constant_image_is_recovered_exactly(name, method, value):
    operator, _, x = simulate_problem(name, 12)
    result = solve(operator, operator.A(torch.full_like(x, value)), method=method)
    assert (result.x - value).abs().max() < 1e-5


@pytest.mark.parametrize("name", ["inpainting", "periodic downsampling", "coils", "stacked"])
def test_arguments_and_global_random_state_are_not_modified(name):
    operator, y, _ = simulate_problem(name, 24)
    denoiser = backbones.build("dncnn", depth=3, width=4)

    def collect_argument_tensors():
        return operator.state_dict(), denoiser.state_dict(), list(y) if isinstance(y, TensorList) else y

    expected_tensors = copy.deepcopy(collect_argument_tensors())
    expected_random_state = torch.get_rng_state()
    with pytest.warns(ReconstructionWarning):
        solve(operator, y, denoiser, max_iter=2, tol=0)
    torch.testing.assert_close(collect_argument_tensors(), expected_tensors, rtol=0, atol=0)
    assert denoiser.training
    assert torch.equal(torch.get_rng_state(), expected_random_state)
