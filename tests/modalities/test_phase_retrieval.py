"""Phase retrieval of real and complex objects, its noise estimate, and its doubt."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from deepinv.physics import Ptychography, RandomPhaseRetrieval
from deepinv.physics.phase_retrieval import build_probe, generate_shifts

from pnp_wne import Doubt, ReconstructionWarning, Reconstructor, load_denoiser, operators, sample, solve
from pnp_wne.planning import DEFAULT_SAMPLER
from pnp_wne.simulation import build_coded_diffraction, build_fourier_magnitudes, simulate_intensities
from tests.helpers import add_noise, compute_psnr, load_photo, plan_solve

X = load_photo(32)
COMPLEX_X = (0.5 + X.mT) * torch.exp(3j * X)
SHAPE = (1, 32, 32)


def simulate_patterns(x, pattern_count=4, alpha=0.1, measured_fraction=1):
    rng = np.random.default_rng(0)
    physics = build_coded_diffraction(x.shape[2:], pattern_count, rng, measured_fraction=measured_fraction)
    return physics, simulate_intensities(physics.A(x), alpha, rng)


def compute_aligned_psnr(x, truth):
    return compute_psnr(x * (x.conj() * truth).sum().sgn(), truth)


def test_real_object_is_returned_as_real_in_any_units():
    physics, y = simulate_patterns(X)
    result = solve(physics, y, precision="float32")
    assert not result.x.is_complex()
    # Least squares has an error of about alpha / sqrt(2 * pattern count), or 29 dB.
    assert compute_psnr(result.x, X) > 30
    assert result.iterations <= 20
    torch.testing.assert_close(solve(physics, 1e12 * y, precision="float32").x / 1e6, result.x, atol=2e-3, rtol=0)


def test_ptychography_recovers_a_complex_object():
    physics = Ptychography(SHAPE, build_probe(SHAPE, probe_radius=12), generate_shifts(SHAPE, n_img=9, fov=22))
    y = simulate_intensities(physics.A(COMPLEX_X), 0.02, np.random.default_rng(0))
    assert compute_aligned_psnr(solve(physics, y, sigma=operators.PoissonGaussian(gain=4e-4)).x, COMPLEX_X) > 30


def test_result_has_a_type_that_the_operator_accepts():
    x = load_photo(16) + 0j
    physics = RandomPhaseRetrieval(1200, (1, 16, 16))
    result = solve(physics, physics.A(x))
    assert result.x.is_complex()
    assert compute_psnr(result.x, x) > 40


@pytest.mark.parametrize(("alpha", "read", "parameter", "expected"), [(0.1, 0, "gain", 0.01), (0, 0.01, "read", 0.01)])
def test_shot_noise_and_read_noise_are_estimated(alpha, read, parameter, expected):
    physics, y = simulate_patterns(X, pattern_count=6, alpha=alpha)
    analysis = plan_solve(physics, add_noise(y, read)).analysis
    estimate = analysis.problem.denormalize_sigma(getattr(analysis.noise.model, parameter))
    assert float(estimate) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("physics", "x"),
    [
        (simulate_patterns(X, 1)[0], COMPLEX_X),
        (simulate_patterns(X, 1, measured_fraction=0.05)[0], X),
        (build_fourier_magnitudes((32, 32), (64, 64)), X),
        (Ptychography(SHAPE, build_probe(SHAPE, probe_radius=8), generate_shifts(SHAPE, n_img=4, fov=12)), X),
    ],
    ids=["complex from one pattern", "too few measurements", "Fourier magnitudes", "unlit margin"],
)
def test_failure_raises_a_doubt(physics, x):
    with pytest.warns(ReconstructionWarning):
        result = solve(physics, physics.A(x), quality="fast")
    assert Doubt.LOCAL_MINIMUM in result.doubts[0]
    assert not result.converged


def test_sample_and_reconstructor_accept_the_operator():
    x = load_photo(16)
    physics, y = simulate_patterns(x)
    assert compute_psnr(sample(physics, y, n=1, method=replace(DEFAULT_SAMPLER, beta=0.8)).mean, x) > 25
    model = Reconstructor(load_denoiser("grey"), max_iter=2)
    (model(y, physics) - x).square().mean().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    ("factor", "options", "message"),
    [
        (0, {}, "no positive intensity"),
        (1j, {}, "measures real intensities"),
        (1, {"start": X[..., :8]}, "start is"),
        (1, {"sigma": operators.PoissonGaussian(gain=1, offset=100)}, "subtract"),
    ],
)
def test_invalid_input_is_named(factor, options, message):
    physics, y = simulate_patterns(X)
    with pytest.raises((TypeError, ValueError), match=message):
        solve(physics, factor * y, **options)
