"""An operator gets the fast path that is equivalent to it, regardless of its class, and no other."""

import pytest
import torch
from deepinv import physics
from torch.nn import functional

from pnp_wne import operators, solve
from pnp_wne.operators.linear import GenericOperator, convert_physics
from tests.helpers import (
    OPERATOR_NAMES,
    add_noise,
    compute_psnr,
    compute_relative_error,
    generate_asymmetric_kernel,
    generate_mask,
    load_photo,
    simulate_problem,
    wrap_as_generic,
)

FAST_PATH_NAMES = [name for name in OPERATOR_NAMES if name not in ("composed", "stacked", "plain coils")]
X = load_photo(48)
ROW_MASK = (torch.arange(48) % 2 == 0).float()[:, None].expand(1, 48, 48)


@pytest.mark.parametrize("name", FAST_PATH_NAMES)
def test_equivalent_subclass_gives_the_result_of_its_base_class(name):
    if name == "replicated row blur":
        pytest.skip("deepinv's adjoint is wrong, and a subclass is probed through it")
    operator, y, _ = simulate_problem(name, 24)
    expected = solve(operator, y).x
    operator.__class__ = type("Subclass", (type(operator),), {})
    assert torch.equal(solve(operator, y).x, expected)


@pytest.mark.parametrize("sigma", [0.02, None])
@pytest.mark.parametrize("name", [name for name in FAST_PATH_NAMES if name != "replicated row blur"])
def test_operator_from_functions_matches_the_psnr_of_its_fast_path(name, sigma):
    operator, y, x = simulate_problem(name)
    estimate = operators.crop_to_measurement(operator, solve(wrap_as_generic(operator), y, sigma=sigma).x)
    reference = operators.crop_to_measurement(operator, x)
    assert compute_psnr(estimate, reference) > compute_psnr(solve(operator, y, sigma=sigma).x, reference) - 0.3


class ScaledInpainting(physics.Inpainting):
    def A(self, x, **_):
        return 2 * super().A(x)

    def A_adjoint(self, y, **_):
        return 2 * super().A_adjoint(y)


OBSERVED_INDICES = ROW_MASK.flatten().nonzero().flatten().flip(0)
ROW_SELECTIONS = {
    "slice": physics.LinearPhysics(A=lambda x, **_: x[..., ::2, :], img_size=(1, 48, 48)),
    "list": physics.LinearPhysics(A=lambda x, **_: x.flatten(1)[:, OBSERVED_INDICES], img_size=(1, 48, 48)),
    "denoising": physics.Denoising(mask=ROW_MASK),
    "broadcast column": physics.Inpainting((1, 48, 48), ROW_MASK[None, ..., :1]),
    "subclass with a gain": ScaledInpainting((1, 48, 48), ROW_MASK),
}


@pytest.fixture(scope="module")
def inpainted_rows():
    return solve(operators.inpainting(ROW_MASK), X, sigma=0).x


@pytest.mark.parametrize("name", ROW_SELECTIONS)
def test_every_form_of_row_selection_gives_the_inpainting_result(name, inpainted_rows):
    operator = ROW_SELECTIONS[name]
    assert compute_relative_error(solve(operator, operator.A(X), sigma=0).x, inpainted_rows) < 1e-3


@pytest.mark.parametrize(
    ("operator", "min_improvement"),
    [
        (physics.Downsampling((1, 48, 48), torch.ones(1, 1, 2, 2) / 4, 2, padding="valid"), 3),
        (physics.LinearPhysics(A=lambda x, **_: functional.avg_pool2d(x, 2), img_size=(1, 48, 48)), 3),
        (physics.Blur(torch.ones(1, 1, 1, 1)), 0.5),
        (operators.blur([[1]]), 0.5),
    ],
)
def test_convolution_without_margin_takes_a_fast_path(operator, min_improvement):
    y = add_noise(operator.A(X), 0.02)
    assert not isinstance(convert_physics(operator, y, y)[0], GenericOperator)
    baseline_psnr = compute_psnr(functional.interpolate(y, 48), X)
    assert compute_psnr(solve(operator, y, sigma=0.02).x, X) > baseline_psnr + min_improvement


@pytest.mark.parametrize(
    "operator",
    [
        physics.Upsampling((1, 96, 96), "bicubic", 2),
        physics.DownsamplingMatlab(2),
        physics.Denoising(
            U=physics.Blur(generate_asymmetric_kernel(3, 3), "circular").A,
            U_adjoint=physics.Blur(generate_asymmetric_kernel(3, 3), "circular").A_adjoint,
        ),
        physics.compose(
            physics.Inpainting((1, 48, 48), generate_mask(1, 48, 48, observed_fraction=0.99)),
            physics.Blur(generate_asymmetric_kernel(3, 3)),
        ),
    ],
    ids=["upsampling", "matlab", "denoising with a transform", "blur after a nearly full mask"],
)
def test_operator_that_only_resembles_a_fast_path_is_solved_consistently_with_its_data(operator):
    y = operator.A(X)
    assert compute_relative_error(operator.A(solve(operator, y, sigma=0).x), y) < 0.005
