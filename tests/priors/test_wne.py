import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pnp_wne import WNE, backbones, diagnostics, load_denoiser
from tests.helpers import add_noise, compute_psnr, compute_relative_error, load_photo, randn

SMALL_CNN_OPTIONS = {"depth": 4, "width": 8}
SMALL_BACKBONE_OPTIONS = {
    "unet": {},
    "swinir": {"width": 12, "depths": (2,)},
    "restormer": {"width": 8, "blocks": (1, 1, 1, 1)},
}


def apply_non_equivariant_map(x, sigma):
    return torch.tanh(x + 0.3) * (1 + sigma) + x.roll(1, 3) ** 2


@functools.cache
def load_frozen_denoiser(name):
    return load_denoiser(name).requires_grad_(False)


@given(exponent=st.floats(-25, 25), offset=st.floats(-50, 50), seed=st.integers(0, 99))
def test_wrapper_is_equivariant_to_scale_and_offset(exponent, offset, seed):
    denoiser = WNE(apply_non_equivariant_map)
    y = randn(2, 3, 7, 9, seed=seed)
    scale = 10.0**exponent
    transformed_output = denoiser(scale * (y + offset), scale * 0.3)
    assert compute_relative_error(transformed_output.double() / scale - offset, denoiser(y, 0.3)) < 1e-4


@pytest.mark.parametrize("name", backbones.NAMES)
def test_every_wrapped_backbone_is_equivariant(name):
    backbone = backbones.build(name, **SMALL_BACKBONE_OPTIONS.get(name, SMALL_CNN_OPTIONS)).eval()
    assert diagnostics.equivariance_defect(WNE(backbone), add_noise(load_photo(24), 0.1), trials=2) < 1e-5


def test_output_matches_formula_for_image_and_noise_prediction():
    y = randn(2, 3, 8, 8) * 3 + 5
    mean = y.mean((1, 2, 3), keepdim=True)
    std = y.std((1, 2, 3), keepdim=True, correction=0)
    rescaled_output = std * torch.sin((y - mean) / std)
    torch.testing.assert_close(WNE(torch.sin)(y), rescaled_output + mean)
    torch.testing.assert_close(WNE(torch.sin, predicts_noise=True)(y), y - rescaled_output)


@pytest.mark.parametrize("wrap", [WNE, WNE.from_pretrained])
@pytest.mark.parametrize("value", [0.0, 0.1, -3e7, 1e-30])
def test_constant_image_maps_to_itself_with_finite_gradients(wrap, value):
    y = torch.full((1, 1, 9, 7), value, requires_grad=True)
    sigma = torch.tensor(0.1, requires_grad=True)
    output = wrap(apply_non_equivariant_map)(y, sigma)
    output.sum().backward()
    assert torch.equal(output, y)
    assert y.grad.isfinite().all()
    assert sigma.grad.isfinite()


@pytest.mark.parametrize("wrap", [WNE, WNE.from_pretrained])
def test_gradients_of_image_and_sigma_match_finite_differences(wrap):
    y = randn(2, 1, 4, 4, dtype=torch.float64).requires_grad_()
    sigma = torch.tensor([0.2, 0.4], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(wrap(apply_non_equivariant_map), (y, sigma))


@pytest.mark.parametrize(
    "sigma",
    [
        np.float32(0.1),
        np.float64(0.1),
        np.array([0.1, 0.1]),
        [0.1, 0.1],
        torch.tensor(0.1),
        torch.full((2,), 0.1),
        torch.full((2, 1, 1, 1), 0.1),
        torch.full((2, 1, 21, 21), 0.1),
    ],
)
def test_every_form_of_sigma_gives_same_output(sigma):
    denoiser = load_frozen_denoiser("grey")
    y = add_noise(load_photo(21).repeat(2, 1, 1, 1), 0.1)
    torch.testing.assert_close(denoiser(y, sigma), denoiser(y, 0.1))


def test_sigma_of_invalid_shape_is_rejected():
    with pytest.raises(ValueError, match="sigma has shape"):
        WNE(apply_non_equivariant_map)(randn(2, 1, 3, 3), torch.ones(3))


def test_missing_required_sigma_is_rejected():
    with pytest.raises(ValueError, match="needs a noise level"):
        WNE(apply_non_equivariant_map)(randn(2, 1, 3, 3))


@pytest.mark.parametrize("name", ["noise_level", "std", "sigma_noise", "noise"])
def test_noise_level_keyword_other_than_sigma_is_rejected(name):
    with pytest.raises(TypeError, match="`sigma`"):
        WNE(apply_non_equivariant_map)(randn(2, 1, 3, 3), 0.1, **{name: 0.5})


def test_pretrained_backbone_receives_mean_and_contrast_of_photograph():
    backbone_inputs = []

    def record_input(x):
        backbone_inputs.append(x)
        return x

    WNE.from_pretrained(record_input)(load_photo() * 1e4 + 3e4)
    assert float(backbone_inputs[0].mean()) == pytest.approx(0.46, abs=1e-4)
    assert float(backbone_inputs[0].std()) == pytest.approx(0.22, abs=1e-3)


@pytest.mark.parametrize("name", ["grey", "colour", "mri"])
@pytest.mark.parametrize(("sigma", "min_psnr_gain"), [(0.01, 0.5), (0.1, 6), (0.8, 16)])
def test_bundled_prior_improves_psnr_with_and_without_sigma(name, sigma, min_psnr_gain):
    x = load_photo(128, is_rgb=name == "colour")
    if name == "mri":
        x = torch.cat([x, 0.1 * x], 1)
    y = add_noise(x, sigma)
    denoiser = load_frozen_denoiser(name)
    psnr_with_sigma = compute_psnr(denoiser(y, sigma), x)
    assert psnr_with_sigma > compute_psnr(y, x) + min_psnr_gain
    assert compute_psnr(denoiser(y), x) > psnr_with_sigma - 2
    torch.testing.assert_close(denoiser(y, 0), y)


def test_large_black_background_does_not_degrade_bundled_prior():
    denoiser = load_frozen_denoiser("grey")
    x = load_photo(96)
    y = add_noise(torch.nn.functional.pad(x, (0, 288, 0, 288)), 0.05)
    psnr_with_background = compute_psnr(denoiser(y, 0.05)[..., :96, :96], x)
    psnr_without_background = compute_psnr(denoiser(y[..., :96, :96], 0.05), x)
    assert psnr_with_background > psnr_without_background - 0.3
