"""The bundled priors and `Reconstructor` in deepinv's algorithms, and deepinv's denoisers in `solve`."""

import deepinv
import numpy as np
import pytest
import torch
from deepinv import loss, optim, physics, sampling
from torch.utils.data import DataLoader

from pnp_wne import WNE, ReconstructionWarning, Reconstructor, backbones, load_denoiser, operators, save_denoiser, solve
from tests.helpers import (
    add_noise,
    compute_psnr,
    compute_relative_error,
    generate_mask,
    generate_motion_kernel,
    load_photo,
)

SIGMA = 0.03

ALGORITHM_BUILDERS = {
    "PnP": lambda denoiser: optim.PGD(optim.L2(), optim.PnP(denoiser), stepsize=1.0, g_param=SIGMA, max_iter=20),
    "RED": lambda denoiser: optim.GD(
        optim.L2(), optim.RED(denoiser), lambda_reg=0.3, stepsize=1.0, g_param=0.05, max_iter=30
    ),
    "DPIR": lambda denoiser: optim.DPIR(SIGMA, denoiser),
    "DDRM": lambda denoiser: sampling.DDRM(denoiser, sigmas=torch.linspace(1, 0, 30).double().numpy()),
    "DiffPIR": lambda denoiser: sampling.DiffPIR(denoiser, optim.L2(), sigma=SIGMA),
}


def simulate_periodic_blur(length=48):
    """Return a periodic motion blur, its measurement with noise of level `SIGMA`, and the true image."""
    x = load_photo(length)
    operator = physics.BlurFFT(x.shape[1:], generate_motion_kernel(9), noise_model=physics.GaussianNoise(SIGMA))
    return operator, add_noise(operator.A(x), SIGMA), x


def apply_wiener_filter(x, sigma):
    """Denoise under a Gaussian prior with a power-law spectrum."""
    frequency = torch.fft.fftfreq(x.shape[2])[:, None].hypot(torch.fft.fftfreq(x.shape[3])).to(x)
    return torch.fft.ifft2(torch.fft.fft2(x) / (1 + 2e4 * sigma**2 * frequency**2.5)).real


@pytest.mark.parametrize("name", ALGORITHM_BUILDERS)
def test_bundled_prior_deblurs_in_deepinv_algorithms(name):
    operator, y, x = simulate_periodic_blur()
    algorithm = ALGORITHM_BUILDERS[name](load_denoiser("grey"))
    assert compute_psnr(algorithm(y, operator).detach(), x) > compute_psnr(y, x) + 2


@pytest.mark.parametrize("name", ["grey", "colour"])
@pytest.mark.parametrize("sigma", [0.01, 0.04])
def test_bundled_prior_in_dpir_nearly_matches_solve(name, sigma):
    x = load_photo(96, is_rgb=name == "colour")
    operator = physics.BlurFFT(x.shape[1:], generate_motion_kernel(15, seed=3))
    y = add_noise(operator.A(x), sigma)
    dpir_x = optim.DPIR(sigma, load_denoiser(name))(y, operator).detach()
    assert compute_psnr(dpir_x, x) > compute_psnr(solve(operator, y, sigma=sigma, device="cpu").x, x) - 0.8


@pytest.mark.parametrize("name", ["grey", "colour"])
def test_gradient_of_a_bundled_prior_guides_dps(name):
    x = load_photo(64, is_rgb=name == "colour")
    operator = physics.Inpainting(x.shape[1:], generate_mask(1, 64, 64), noise_model=physics.GaussianNoise(SIGMA))
    y = operator(x)
    sampler = sampling.DPS(load_denoiser(name), num_steps=150)
    assert compute_psnr(sampler(y, operator).detach(), x) > compute_psnr(y, x) + 3


def test_unfolded_hqs_has_gradients_for_sigma_and_the_prior_weights():
    operator, y, x = simulate_periodic_blur(32)
    model = optim.HQS(
        optim.L2(),
        optim.PnP(load_denoiser("grey")),
        stepsize=2.0,
        g_param=0.05,
        max_iter=2,
        unfold=True,
        trainable_params=["g_param"],
    )
    (model(y, operator) - x).square().mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert any("g_param" in name for name in gradients)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients.values())


def test_reconstructor_equals_solve_on_the_whole_domain():
    operator = operators.blur(generate_motion_kernel(9))
    y = add_noise(operator.A(load_photo(40)), SIGMA)
    x = Reconstructor(method="admm")(y, operator)
    assert x.shape == (1, 1, 40, 40)
    assert torch.equal(operator.crop(x), solve(operator, y, method="admm").x)


@pytest.mark.parametrize("name", ["grey", "gray", "file"])
def test_reconstructor_with_a_name_or_path_behaves_like_the_default(name, tmp_path):
    operator, y, _ = simulate_periodic_blur(32)
    denoiser = name
    if name == "file":
        denoiser = tmp_path / name
        save_denoiser(load_denoiser("grey"), denoiser)
    expected = Reconstructor(device="cpu", precision="float32")(y, operator)
    model = Reconstructor(denoiser, device="cpu", precision="float32")
    np.testing.assert_allclose(model(y, operator).numpy(), expected, atol=1e-5)
    with pytest.warns(ReconstructionWarning):
        Reconstructor(denoiser, max_iter=2)(y, operator)


@pytest.mark.parametrize("plot_metrics", [False, True])
def test_deepinv_test_reports_the_psnr_of_solve(plot_metrics, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    operator, y, x = simulate_periodic_blur()
    loader = DataLoader(deepinv.datasets.TensorDataset(x=x, y=y))
    metrics = deepinv.test(
        Reconstructor(), loader, operator, plot_convergence_metrics=plot_metrics, save_folder=tmp_path, verbose=False
    )
    assert metrics["PSNR"] == pytest.approx(compute_psnr(solve(operator, y).x, x), abs=1e-3)


@pytest.mark.parametrize("build_loss", [loss.SupLoss, lambda: loss.SureGaussianLoss(SIGMA)], ids=["supervised", "SURE"])
def test_deepinv_trainer_improves_a_reconstructor(build_loss):
    operator, y, x = simulate_periodic_blur(32)
    model = Reconstructor(WNE(backbones.build("unet", widths=(8, 8), blocks=(1, 1))), sigma=SIGMA)
    initial_psnr = compute_psnr(model(y, operator).detach(), x)
    loader = DataLoader(deepinv.datasets.TensorDataset(x=x, y=y))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    trainer = deepinv.Trainer(
        model, operator, optimizer, loader, epochs=25, losses=build_loss(), save_path=None, verbose=False, device="cpu"
    )
    trainer.train()
    assert compute_psnr(model.train()(y, operator).detach(), x) > initial_psnr + 1


@pytest.mark.parametrize(
    "build_denoiser",
    [
        lambda: apply_wiener_filter,
        lambda: deepinv.models.TVDenoiser(n_it_max=30),
        lambda: load_denoiser("grey").backbone,
    ],
    ids=["function", "TV", "backbone"],
)
def test_third_party_denoiser_matches_dpir_and_is_scale_equivariant(build_denoiser):
    operator, y, x = simulate_periodic_blur(64)
    denoiser = build_denoiser()
    solve_x = solve(operator, y, denoiser, sigma=SIGMA).x
    dpir_x = optim.DPIR(SIGMA, denoiser)(y, operator).detach()
    assert compute_psnr(solve_x, x) > compute_psnr(dpir_x, x) - 0.05
    scaled_x = solve(operator, 1e-6 * y, denoiser, sigma=1e-6 * SIGMA).x
    assert compute_relative_error(1e6 * scaled_x, solve_x) < 1e-2


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_single_channel_ffdnet_accepts_an_rgb_image_of_odd_size():
    y = load_photo(31, is_rgb=True)
    denoiser = deepinv.models.FFDNet(3, 8, 1, pretrained=None)
    assert solve(physics.Denoising(), y, denoiser, sigma=0.1).x.shape == y.shape
