"""Reconstruction with operators that have no fast path."""

import threading

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import sample, solve
from pnp_wne.operators.linear import convert_physics
from pnp_wne.samplers import ADMM, KadkhodaieSimoncelli
from tests.helpers import (
    add_noise,
    compute_psnr,
    compute_relative_error,
    generate_asymmetric_kernel,
    generate_mask,
    load_photo,
    randn,
    wrap_as_generic,
)

X = load_photo(48)


def test_tomography_result_is_zero_outside_the_field_of_view():
    operator = physics.Tomography(24, 48, circle=True, normalize=True)
    support = operator.A_adjoint(operator.A(torch.ones_like(X))) != 0
    x = solve(operator, add_noise(operator.A(X), 0.002), sigma=0.002).x
    assert not x[~support].any()
    assert compute_psnr(x, X * support) > 29


def test_masked_boundary_of_a_blurred_image_is_inpainted():
    mask = torch.ones(1, 48, 48)
    mask[..., :6] = 0
    operator = physics.compose(
        physics.Blur(generate_asymmetric_kernel(3, 3), "reflect"), physics.Inpainting((1, 48, 48), mask)
    )
    assert compute_psnr(solve(operator, operator.A(X)).x[..., :4], X[..., :4]) > compute_psnr(X.mean(), X[..., :4]) + 4


def test_grayscale_measurement_of_rgb_image_gives_a_gray_result():
    operator = physics.Decolorize()
    rgb = load_photo(48, True)
    x = solve(operator, operator.A(rgb)).x
    assert x.diff(dim=1).abs().max() < 1e-6
    assert compute_psnr(x, rgb) > compute_psnr(operator.A(rgb).expand_as(x), rgb) - 0.01


@pytest.mark.parametrize("sigma", [0.01, 0.08])
@pytest.mark.parametrize(
    "build_operator",
    [lambda: physics.CompressedSensing(256, (1, 32, 32)), lambda: physics.SinglePixelCamera(400, (1, 32, 32))],
    ids=["compressed sensing", "single pixel"],
)
def test_estimated_sigma_is_nearly_as_good_as_the_true_one_for_compressive_data(build_operator, sigma):
    operator = build_operator()
    x = torch.nn.functional.interpolate(load_photo(16), 32, mode="bicubic")
    y = add_noise(operator.A(x), sigma)
    estimated = solve(operator, y)
    specified = solve(operator, y, sigma=sigma)
    assert compute_psnr(estimated.x, x) > compute_psnr(specified.x, x) - 0.7
    assert float(solve(operator, 1e-6 * y).sigma) == pytest.approx(1e-6 * float(estimated.sigma), rel=1e-2)


def test_default_step_count_suffices_for_sparse_compressed_sensing():
    operator = physics.CompressedSensing(230, (1, 48, 48))
    y = add_noise(operator.A(X), 0.01)
    default_result = solve(operator, y, sigma=0.01)
    long_result = solve(operator, y, sigma=0.01, method=ADMM(steps=100))
    assert compute_psnr(default_result.x, X) > compute_psnr(long_result.x, X) - 0.7


def test_tomography_exceeds_filtered_back_projection_in_under_120_operator_calls():
    tomography = physics.Tomography(60, 256, normalize=False)
    calls = []

    def apply_forward(x, **_):
        calls.append("A")
        return tomography.A(x)

    def apply_adjoint(y, **_):
        calls.append("A_adjoint")
        return tomography.A_adjoint(y)

    x = load_photo(256)
    y = add_noise(tomography.A(x), 0.3)
    result = solve(physics.LinearPhysics(A=apply_forward, A_adjoint=apply_adjoint), y)
    assert compute_psnr(result.x, x) > compute_psnr(tomography.A_dagger(y, fbp=True), x) + 2.5
    assert len(calls) < 120


def build_interferometer(is_real):
    """Build non-Cartesian Fourier sampling of a real or complex image, as in radio interferometry."""
    phases = 0.9 * randn(2, 700, 1) * (torch.arange(32) - 16)
    rows, columns = torch.exp(-1j * phases) / 32**0.5

    def apply_adjoint(y, **_):
        x = torch.einsum("bcm,mh,mw->bchw", y, rows.conj(), columns.conj())
        return x.real if is_real else x

    return physics.LinearPhysics(
        A=lambda x, **_: torch.einsum("bchw,mh,mw->bcm", x + 0j, rows, columns), A_adjoint=apply_adjoint
    )


@pytest.mark.parametrize("is_real", [True, False])
def test_complex_data_is_solved_for_real_and_complex_images(is_real):
    operator = build_interferometer(is_real)
    x = load_photo(32) * (1 if is_real else 0.6 + 0.8j)
    y = operator.A(x)
    y = y + 0.02 * torch.randn_like(y)
    operator.set_noise_model(physics.GaussianNoise(0.02))
    result = solve(operator, y, sigma="operator")
    assert result.x.dtype == x.dtype
    assert float(result.sigma) == pytest.approx(0.02 / 2**0.5)
    assert compute_psnr(result.x, x) > 27
    # Only the dtype is tested, so a sampler with large steps suffices.
    fast_sampler = KadkhodaieSimoncelli(h0=0.5, beta=1)
    assert sample(operator, y, n=2, sigma="operator", method=fast_sampler).std.dtype == torch.float32


def test_denoising_of_complex_array_is_equivariant_to_complex_scale():
    x = (X[0, 0] * torch.exp(1j * torch.linspace(0, 2, 48))).numpy()
    y = x + 0.05 * torch.view_as_complex(randn(48, 48, 2)).numpy()
    denoised = solve(physics.Denoising(), y).x
    assert compute_psnr(denoised, x) > compute_psnr(y, x) + 4
    assert compute_relative_error(solve(physics.Denoising(), 3e-5j * y).x / 3e-5j, denoised) < 1e-3


def test_operator_that_deepcopy_rejects_is_solved():
    weights = torch.rand(1, 1, 3, 3, requires_grad=True)
    blur = physics.Blur(weights / weights.sum(), "circular")
    operator = physics.compose(blur, physics.Inpainting((1, 48, 48), generate_mask(1, 48, 48)))
    operator.plan = threading.Lock()
    assert compute_psnr(solve(operator, operator.A(X).detach()).x, X) > 26


def test_two_independently_measured_channels_are_not_classified_as_complex():
    x = torch.cat([X, X.flip(3)], dim=1)
    operator = physics.compose(
        physics.Blur(generate_asymmetric_kernel(3, 3), "circular"),
        physics.Inpainting((1, 48, 48), generate_mask(1, 48, 48)),
    )
    converted, _ = convert_physics(wrap_as_generic(operator), operator.A(x), x)
    assert not converted.space.is_complex


def test_float64_operator_is_solved_despite_a_large_offset():
    matrix = torch.from_numpy(np.random.default_rng(0).standard_normal((24 * 24, 400)))
    operator = physics.LinearPhysics(
        A=lambda x, **_: x.flatten(1) @ matrix, A_adjoint=lambda y, **_: (y @ matrix.T).view(-1, 1, 24, 24)
    )
    x = load_photo(24).double()
    assert compute_psnr(solve(operator, operator.A(x + 1e6), sigma=0).x - 1e6, x) > 28
