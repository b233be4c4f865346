"""`solve`, `sample` and `Reconstructor` with the JPEG operator."""

import pytest
import torch

from pnp_wne import Reconstructor, load_denoiser, operators, sample, solve
from tests.helpers import add_noise, compute_psnr, load_photo


@pytest.mark.parametrize(("is_rgb", "quality", "min_gain"), [(False, 10, 1.2), (True, 15, 1.3), (True, 95, 0.5)])
def test_solve_exceeds_the_decoded_image(is_rgb, quality, min_gain):
    x = load_photo(64, is_rgb)[..., :59, :61]
    physics = operators.jpeg(quality, peak=1)
    y = physics.A(x)
    assert compute_psnr(solve(physics, y).x, x) > compute_psnr(y.clamp(0, 1), x) + min_gain


def test_result_scales_with_the_peak():
    x = load_photo(32)
    results = []
    for peak in (1, 65535):
        physics = operators.jpeg(20, peak=peak)
        results.append(solve(physics, physics.A(peak * x), precision="float32").x / peak)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_noise_before_the_compression_is_removed():
    x = load_photo(64)
    physics = operators.jpeg(85, peak=1)
    y = physics.A(add_noise(x, 0.06))
    assert compute_psnr(solve(physics, y).x, x) > compute_psnr(solve(physics, y, sigma=0).x, x) + 3


def test_constant_image_is_unchanged():
    physics = operators.jpeg(50)
    y = physics.A(torch.full((1, 1, 16, 16), 77.0))
    torch.testing.assert_close(solve(physics, y).x, y, atol=1e-3, rtol=0)


def test_samples_differ_within_the_quantization_intervals():
    physics = operators.jpeg(10, peak=1)
    y = physics.A(0.25 + load_photo(32) / 2)
    samples = sample(physics, y, n=2, sigma=0, calibrate=False)
    assert samples.std.mean() > 0.003
    torch.testing.assert_close(physics.A(samples.samples[:, 0]), y.expand(2, -1, -1, -1), atol=1e-4, rtol=0)


def test_gradient_reaches_the_denoiser():
    x = load_photo(16)
    physics = operators.jpeg(10, peak=1)
    model = Reconstructor(load_denoiser("grey"), sigma=0)
    (model(physics.A(x), physics) - x).square().mean().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("factor", [1, 1 / 255], ids=["uncompressed", "wrong peak"])
def test_measurement_of_another_operator_is_rejected(factor):
    with pytest.raises(ValueError, match="not an output of this JPEG operator"):
        solve(operators.jpeg(20), factor * 255 * load_photo(32))
