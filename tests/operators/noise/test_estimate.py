"""The noise that `solve` estimates, and the reconstructions that result from it."""

import itertools

import numpy as np
import pytest
import torch
from deepinv import physics
from deepinv.utils import TensorList
from scipy import ndimage, signal
from skimage import data

from pnp_wne import operators, simulation, solve
from pnp_wne.operators import PoissonGaussian, WhiteNoise
from tests.helpers import (
    OPERATOR_NAMES,
    add_noise,
    compute_psnr,
    compute_relative_error,
    generate_mask,
    generate_motion_kernel,
    load_photo,
    randn,
    simulate_problem,
)
from tests.operators.noise.fixtures import (
    AIRY_BLUR,
    AIRY_KERNEL,
    BLURRED_CELLS,
    CELLS,
    CROPPED_CELLS,
    add_correlated_noise,
    simulate_counts,
    simulate_point_sources,
    solve_one_step,
)


def estimate_sigma(operator, y):
    return torch.as_tensor(solve_one_step(operator, y).sigma).flatten()


def load_upsampled_photo(size):
    return torch.nn.functional.interpolate(load_photo(size // 2, True), scale_factor=2, mode="bicubic")


def simulate_camera_image():
    x = load_upsampled_photo(192)
    # Demosaicing correlates the noise between the colors too.
    noise = add_correlated_noise(x, 0.02, 1.2) - x
    return x + 0.8 * noise + 0.5 * noise.mean(1, keepdim=True), x


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_sigma_is_estimated_for_every_operator(name):
    operator, y, _ = simulate_problem(name, 128, sigma=0.05)
    assert 0.04 < float(estimate_sigma(operator, y)) < 0.066


@pytest.mark.parametrize("name", ["denoising", "inpainting", "open blur", "open downsampling"])
@pytest.mark.parametrize("sigma", [0.005, 0.05])
def test_white_noise_selects_white_model(name, sigma):
    operator, y, _ = simulate_problem(name, 128, sigma)
    assert isinstance(solve_one_step(operator, y).noise, WhiteNoise)


def test_sigma_is_estimated_per_image_from_observed_pixels_only():
    mask = generate_mask(128, 128, observed_fraction=0.4)
    sigmas = torch.tensor([0.02, 0.1])
    y = (load_photo(128) + 100 + sigmas.view(2, 1, 1, 1) * randn(2, 1, 128, 128)) * mask
    torch.testing.assert_close(estimate_sigma(operators.inpainting(mask), y), sigmas, rtol=0.15, atol=0)


def test_sigma_of_noiseless_blur_reflects_quantization_and_kernel_error():
    kernel = generate_motion_kernel(15)
    operator = operators.blur(kernel)
    y = 255 * operator.A(load_photo(200))
    noiseless_sigma = estimate_sigma(operator, y)
    assert noiseless_sigma < 0.4
    assert 0.28 < estimate_sigma(operator, y.round().byte()) < 0.5
    perturbed_operator = operators.blur(kernel * (1 + 0.4 * randn(15, 15)).relu())
    assert estimate_sigma(perturbed_operator, y) > 2 * noiseless_sigma


def test_saturated_regions_do_not_lower_sigma():
    y = add_noise(1.6 * load_photo(128), 0.04).clamp_max(1)
    assert 0.032 < float(estimate_sigma(physics.Denoising(), y)) < 0.055


@pytest.mark.parametrize("seed", range(4))
def test_sparse_component_does_not_determine_sigma_of_stacked_operator(seed):
    x = torch.tensor(data.camera()[::5, ::5][:96, :96] / 255).float()[None, None]
    mask = torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(seed)) < 0.07
    operator = physics.stack(
        physics.BlurFFT(x.shape[1:], generate_motion_kernel(7)), physics.Inpainting(x.shape[1:], mask.float())
    )
    blurred, masked = operator.A(x)
    y = TensorList([add_noise(blurred, 0.01, seed), mask * add_noise(masked, 0.01, seed + 9)])
    assert float(estimate_sigma(operator, y)) == pytest.approx(0.01, rel=0.15)


def test_denoising_preserves_fine_texture():
    grass = data.grass()[:128, :128] / 255
    assert compute_psnr(solve(physics.Denoising(), grass).x, grass) > 33


def test_quantization_alone_degrades_deblurring_less_than_added_noise():
    operator = operators.blur(simulation.build_gaussian_kernel(1.6))
    x = load_photo(160)
    blurred = 255 * operator.A(x)
    expected = 255 * operator.crop(x)
    quantized = solve(operator, blurred.round().byte())
    noisy = solve(operator, add_noise(blurred, 1).round().byte())
    assert compute_psnr(quantized.x, expected) > compute_psnr(noisy.x, expected)


def test_deblurring_with_estimated_noise_map_matches_specified_map():
    operator = operators.blur(generate_motion_kernel(9))
    x = load_photo(160)
    blurred = operator.A(x)
    sigma_map = torch.linspace(0.01, 0.08, blurred.shape[-1]).expand_as(blurred)
    y = blurred + sigma_map * randn(*blurred.shape)
    specified_psnr = compute_psnr(solve(operator, y, sigma=sigma_map).x, operator.crop(x))
    assert compute_psnr(solve(operator, y).x, operator.crop(x)) > specified_psnr - 0.3


def test_denoising_removes_correlated_color_noise():
    x = load_upsampled_photo(256)
    y = add_correlated_noise(x, 0.03, 0.9)
    assert compute_psnr(solve(physics.Denoising(), y).x, x) > compute_psnr(y, x) + 3


def test_deblurring_does_not_amplify_correlated_noise():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(BLURRED_CELLS.shape), 0.9)
    y = BLURRED_CELLS + 0.04 * noise / noise.std()
    assert compute_psnr(solve(AIRY_BLUR, y).x, CROPPED_CELLS) > compute_psnr(y, CROPPED_CELLS) + 1


def test_deblurring_does_not_amplify_correlated_color_noise():
    operator = operators.blur(generate_motion_kernel(13))
    x = load_photo(160, True)
    y = add_correlated_noise(operator.A(x), 0.02, 1.2)
    assert compute_psnr(solve(operator, y).x, operator.crop(x)) > compute_psnr(y, operator.crop(x)) + 2


def test_spectrum_beats_camera_prior_if_noise_is_independent_between_colors():
    x = load_upsampled_photo(192)
    y = add_correlated_noise(x, 0.02, 1.2)
    automatic_psnr = compute_psnr(solve(physics.Denoising(), y).x, x)
    assert automatic_psnr > compute_psnr(solve(physics.Denoising(), y, "camera").x, x)
    assert automatic_psnr > compute_psnr(y, x) + 4


def test_camera_prior_is_selected_per_image():
    camera_image, x = simulate_camera_image()
    y = torch.cat([camera_image, add_noise(x, 0.05)])
    automatic = solve(physics.Denoising(), y)
    with_color_prior = solve(physics.Denoising(), y, "colour")
    with_camera_prior = solve(physics.Denoising(), camera_image, "camera")
    assert compute_psnr(automatic.x[0], with_camera_prior.x) > 60
    assert compute_psnr(automatic.x[0], x) > compute_psnr(with_color_prior.x[0], x)
    assert compute_psnr(automatic.x[1], with_color_prior.x[1]) > 60
    # The equivalent white sigma lies between the RMS of the noise and its amplitude at the lowest frequencies.
    assert 0.02 < automatic.sigma[0] < 0.02 * 1.2 * (4 * np.pi) ** 0.5
    assert automatic.sigma[1] == pytest.approx(0.05, rel=0.1)
    rescaled = solve(physics.Denoising(), 1e6 * camera_image + 3e6)
    assert compute_psnr(rescaled.x / 1e6 - 3, automatic.x[:1]) > 60


@pytest.mark.parametrize("prior_name", ["grey", "colour", "camera", "photons"])
def test_denoising_removes_more_at_higher_strength(prior_name):
    if prior_name == "camera":
        y, _ = simulate_camera_image()
    elif prior_name == "photons":
        y = torch.tensor(np.random.default_rng(0).poisson(50 * load_photo(96).numpy() ** 3) / 50)
    else:
        y = add_noise(load_photo(96, prior_name == "colour"), 0.05)
    removed_rms = [(solve(physics.Denoising(), y, strength=strength).x - y).std() for strength in (0.4, 1, 3)]
    assert 1.3 * removed_rms[0] < removed_rms[1] < removed_rms[2] / 1.05


def test_denoising_removes_shot_noise_from_integer_counts():
    x = load_photo(192) ** 3
    y = np.random.default_rng(0).poisson(50 * x[0, 0].numpy()).astype(np.uint16)
    assert compute_psnr(solve(physics.Denoising(), y).x / 50, x) > compute_psnr(y / 50, x) + 4


def test_denoising_removes_shot_noise_on_dark_background():
    x = (load_photo(192) - 0.6).relu() ** 1.5 + 0.002
    y = torch.tensor(np.random.default_rng(0).poisson(100 * x.numpy()) / 100)
    assert compute_psnr(solve(physics.Denoising(), y).x, x) > compute_psnr(y, x) + 8


@pytest.mark.parametrize(("photons", "min_improvement"), [(0.8, 10), (5, 6), (50, 3), (500, 3)])
def test_deblurring_estimates_shot_noise_and_conserves_flux_without_ringing(photons, min_improvement):
    def measure_psnr(x):
        return compute_psnr((x - 100) / (2.3 * photons), CROPPED_CELLS)

    y = simulate_counts(photons * BLURRED_CELLS, read=0.3)
    estimated = solve(AIRY_BLUR, y)
    specified = solve(AIRY_BLUR, y, sigma=PoissonGaussian(2.3, 0.3, 100))
    assert measure_psnr(estimated.x) > measure_psnr(y) + min_improvement
    assert measure_psnr(estimated.x) > measure_psnr(specified.x) - 0.3
    assert estimated.noise.gain == pytest.approx(2.3, rel=0.25)
    assert estimated.x.min() > 99.5
    assert (estimated.x - 100).sum() == pytest.approx((y - 100).sum(), rel=0.02)
    repeated = solve(AIRY_BLUR, y, sigma=estimated.noise)
    assert compute_relative_error(repeated.x - 100, estimated.x - 100) < 1e-3


@pytest.mark.parametrize(
    ("mean", "axes"), [(BLURRED_CELLS, "YX"), (np.stack([BLURRED_CELLS[:48, :48]] * 8), "ZYX")], ids=["image", "volume"]
)
def test_shot_noise_selects_photon_prior(mean, axes):
    y = simulate_counts(20 * mean)
    automatic = solve(physics.Denoising(), y, axes=axes)
    np.testing.assert_array_equal(automatic.x, solve(physics.Denoising(), y, "photons", axes=axes).x)


def test_photon_prior_is_selected_per_image():
    gaussian_image = 100 * BLURRED_CELLS + np.random.default_rng(0).normal(0, 3, BLURRED_CELLS.shape)
    y = torch.tensor(np.stack([simulate_counts(20 * BLURRED_CELLS), gaussian_image])).float()[:, None]
    batched = solve(AIRY_BLUR, y, precision="float32").x
    for index, prior_name in enumerate(["photons", "grey"]):
        single = solve(AIRY_BLUR, y[index, None], prior_name, precision="float32").x
        assert compute_relative_error(batched[index, None], single) < 1e-3


@pytest.mark.parametrize("padding", ["valid", "constant"])
def test_shot_noise_estimate_is_equivariant_for_any_constant_response(padding):
    operator = physics.Blur(torch.tensor(AIRY_KERNEL).float()[None, None], padding)
    x = torch.tensor(CELLS).float()[None, None]
    y = torch.tensor(simulate_counts(40 * operator.A(x).relu().numpy(), offset=0)).float()
    original = solve(operator, y, precision="float32")
    transformed = solve(operator, 1e-3 * y + 0.5 * operator.A(torch.ones_like(x)), precision="float32")
    assert isinstance(original.noise, PoissonGaussian)
    assert compute_relative_error(1e3 * (transformed.x - 0.5), original.x) < 1e-3


def test_texture_in_noiseless_mosaic_is_not_classified_as_shot_noise():
    x = torch.tensor(data.rocket()[:192, 100:292] / 255).float().permute(2, 0, 1)[None]
    operator = operators.demosaicing()
    noiseless = solve_one_step(operator, operator.A(x))
    assert not isinstance(noiseless.noise, PoissonGaussian)
    assert noiseless.sigma < 1 / 255

    # The sky darkens from top to bottom, so a noise map and a Poisson model describe this noise equally well.
    mean = 30 * x**2
    y = operator.A(torch.poisson(mean, torch.Generator().manual_seed(0)))
    specified = solve(operator, y, sigma=PoissonGaussian(1, 0, 0))
    assert compute_psnr(solve(operator, y).x, mean) > compute_psnr(specified.x, mean) - 0.1


def test_shot_noise_is_detected_in_mosaic():
    counts = torch.poisson(30 * load_photo(160, True), torch.Generator().manual_seed(0))
    operator = operators.demosaicing()
    assert isinstance(solve_one_step(operator, operator.A(counts)).noise, PoissonGaussian)


@pytest.mark.parametrize("seed", range(3))
def test_shot_noise_of_point_sources_is_not_attributed_to_kernel_error(seed):
    y, _ = simulate_point_sources(3000, seed)
    noise = solve_one_step(AIRY_BLUR, y).noise
    # Background photons are equivalent to an offset, with a read noise variance equal to their count.
    assert noise.read**2 < 1.6 * noise.offset + 10


def test_gain_is_estimated_for_point_sources_near_full_well():
    images = [simulate_point_sources(50_000, seed)[0] for seed in range(20, 32)]
    noise = solve_one_step(AIRY_BLUR, torch.tensor(np.stack(images)).float()[:, None]).noise
    assert 0.5 < noise.gain.min() <= noise.gain.max() < 2


@pytest.mark.parametrize("photons", [1000, 20_000])
def test_estimated_black_level_does_not_clip_dark_detail(photons):
    kernel = generate_motion_kernel(13)[0, 0].numpy()
    scene = photons * (data.page()[40:136, 160:256] / 255)
    y = np.random.default_rng(0).poisson(signal.fftconvolve(scene, kernel, "valid"))
    estimated, specified = (
        solve(operators.blur(kernel), y, sigma=sigma).x / photons for sigma in (None, PoissonGaussian(1))
    )
    truth = scene[6:-6, 6:-6] / photons
    assert compute_psnr(estimated, truth) > compute_psnr(specified, truth) - 0.3


@pytest.mark.parametrize("std", [0.6, 0.8, 1.0])
def test_exact_mild_kernel_is_not_taken_for_a_wrong_one(std):
    operator = operators.blur(simulation.build_gaussian_kernel(std))
    y = add_noise(operator.A(torch.tensor(data.coins()[20:130, 20:130] / 255).float()[None, None]), 0.003)
    assert 0.002 < float(estimate_sigma(operator, y)) < 0.0045


def test_sigma_of_textured_frames_under_a_custom_operator_comes_from_the_residual():
    shifts = list(itertools.product((0, 1), repeat=2))

    def record_frames(x, **_):
        return torch.cat([torch.nn.functional.avg_pool2d(x.roll(shift, (2, 3)), 2) for shift in shifts], dim=1)

    def back_project(y, **_):
        frames = torch.nn.functional.interpolate(y, scale_factor=2).chunk(4, dim=1)
        return (
            sum(frame.roll((-rows, -columns), (2, 3)) for frame, (rows, columns) in zip(frames, shifts, strict=True))
            / 4
        )

    y = add_noise(record_frames(torch.tensor(data.gravel()[:64, :64] / 255).float()[None, None]), 0.01)
    assert float(estimate_sigma(physics.LinearPhysics(A=record_frames, A_adjoint=back_project), y)) == pytest.approx(
        0.01, rel=0.3
    )


def test_shot_noise_is_detected_in_dense_field_of_point_sources():
    kernel = simulation.build_gaussian_kernel(1.2)
    scenes = [simulation.generate_point_sources((104, 104), 1200, 20, np.random.default_rng(seed)) for seed in range(6)]
    counts = [np.random.default_rng(0).poisson(5e4 * signal.fftconvolve(scene, kernel, "valid")) for scene in scenes]
    noise = solve_one_step(operators.blur(kernel), torch.tensor(np.stack(counts)).float()[:, None]).noise
    assert 0.5 < noise.gain.min() <= noise.gain.max() < 2
