"""The tiers of `solve(quality=...)`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import load_denoiser, operators, restore_file, solve
from pnp_wne.cli import main
from pnp_wne.priors import Prior, SymmetrizedDenoiser
from pnp_wne.samplers import HQS
from tests.helpers import CPU, add_noise, compute_psnr, load_photo, randn, simulate_problem


@pytest.mark.parametrize(
    ("name", "max_loss"), [("periodic blur", 1), ("open downsampling", 1), ("inpainting", 1), ("mri", 1.4)]
)
def test_fast_takes_about_half_the_steps_and_loses_about_a_decibel_at_most(name, max_loss):
    operator, y, truth = simulate_problem(name)
    truth = operators.crop_to_measurement(operator, truth)
    default = solve(operator, y, sigma=0.02)
    fast = solve(operator, y, sigma=0.02, quality="fast")
    assert fast.converged.all()
    assert 2 * fast.iterations <= default.iterations + 1
    assert compute_psnr(fast.x, truth) > compute_psnr(default.x, truth) - max_loss


def test_fast_schedule_outperforms_the_default_schedule_at_the_same_step_count():
    operator, y, truth = simulate_problem("periodic blur")
    fast = solve(operator, y, sigma=0.02, quality="fast")
    compressed = solve(operator, y, sigma=0.02, method=HQS(steps=int(fast.iterations), tol=1))
    assert compute_psnr(fast.x, truth) > compute_psnr(compressed.x, truth) + 0.2


def test_best_denoises_more_accurately_than_default():
    truth = load_photo(48)
    y = add_noise(truth, 0.1)
    default, best = (solve(physics.Denoising(), y, sigma=0.1, quality=quality).x for quality in ("default", "best"))
    assert compute_psnr(best, truth) > compute_psnr(default, truth) + 0.03


def test_symmetrized_denoiser_commutes_with_rotation_of_the_image_and_its_sigma_map():
    denoiser = SymmetrizedDenoiser(lambda x, sigma: (sigma * x).cumsum(-1).roll(1, -2))
    x = randn(2, 1, 5, 7)
    sigma = randn(2, 1, 5, 7, seed=1).abs()
    rotated_output = denoiser(x.rot90(1, (2, 3)), sigma.rot90(1, (2, 3)))
    torch.testing.assert_close(rotated_output, denoiser(x, sigma).rot90(1, (2, 3)))


def test_schedule_that_was_fitted_for_a_tier_applies_only_to_that_tier():
    denoiser = load_denoiser("grey")
    denoiser.schedule_models["hqs, best"] = replace(denoiser.schedule_models["hqs"], steps=(12, 30))
    assert Prior(denoiser, CPU, quality="best").get_schedule_model("hqs").steps == (12, 30)
    assert Prior(denoiser, CPU).get_schedule_model("hqs") is denoiser.schedule_models["hqs"]
    assert Prior(denoiser, CPU, quality="best").get_schedule_model("admm") is denoiser.schedule_models["admm"]


def test_fast_halves_the_step_counts_for_volumes():
    denoiser = load_denoiser("volumes")
    assert Prior(denoiser, CPU).get_schedule_model("hqs", for_volumes=True).steps == (13, 17)
    assert Prior(denoiser, CPU, quality="fast").get_schedule_model("hqs", for_volumes=True).steps == (7, 9)


def test_fast_uses_the_own_schedule_of_a_complex_prior():
    denoiser = load_denoiser("mri")
    model = Prior(denoiser, CPU, quality="fast").get_schedule_model("admm")
    assert model.knots is denoiser.schedule_models["admm"].knots
    assert model.steps == (4, 12)


def test_command_line_passes_quality_to_the_solver(tmp_path):
    y = add_noise(load_photo(24), 0.02)[0, 0].numpy()
    np.save(tmp_path / "y.npy", y)
    arguments = ["upscale", tmp_path / "y.npy", "-o", tmp_path / "x.npy", "--sigma", 0.02, "--quality", "fast"]
    assert main(list(map(str, arguments))) == 0
    expected = solve(operators.downsampling(2), y, sigma=0.02, quality="fast").x
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-5)


def test_invalid_quality_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="quality is 'high': give 'fast', 'default' or 'best'"):
        solve(physics.Denoising(), load_photo(16), quality="high")
    with pytest.raises(ValueError, match="samples cannot be combined with quality"):
        restore_file(tmp_path / "y.npy", tmp_path / "x.npy", "denoise", samples=4, quality="fast")
