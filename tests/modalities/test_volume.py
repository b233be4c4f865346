"""Deconvolution, denoising and inpainting of volumes."""

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage, signal
from skimage import restoration

from pnp_wne import Reconstructor, operators, sample, simulation, solve
from tests.helpers import add_noise, compute_psnr, compute_relative_error, generate_mask, load_photo
from tests.modalities.volume_data import PSFS, SMOOTH_SPECIMEN, SPECIMEN, simulate_photon_counts


def run_richardson_lucy(y, psf, iteration_count):
    """Deconvolve `y` with scikit-image, after padding it with its edge values to limit boundary artifacts."""
    pad_widths = [(length // 2, length // 2) for length in psf.shape]
    x = restoration.richardson_lucy(np.pad(y, pad_widths, "edge"), psf, iteration_count, clip=False)
    return x[tuple(slice(width, -width) for width, _ in pad_widths)]


@pytest.mark.parametrize("kind", PSFS)
def test_deconvolution_outperforms_richardson_lucy_in_any_units_and_axis_order(kind):
    psf = PSFS[kind]
    y = simulate_photon_counts(psf)
    baseline_psnr = max(compute_psnr(run_richardson_lucy(y, psf, count), SPECIMEN) for count in (4, 15))
    result = solve(operators.blur(psf), y)
    assert compute_psnr(result.x, SPECIMEN) > baseline_psnr + 1
    assert result.noise.gain == pytest.approx(1 / 300, rel=0.2)

    transformed_x = solve(operators.blur(psf, "ZYX"), 300 * y.transpose(1, 2, 0) + 100, axes="YXZ").x
    assert compute_relative_error((transformed_x.transpose(2, 0, 1) - 100) / 300, result.x) < 3e-3


def test_default_prior_for_deconvolution_is_the_volume_prior():
    operator = operators.blur(PSFS["confocal"])
    y = simulate_photon_counts(PSFS["confocal"])[:4, :12, :12]
    np.testing.assert_array_equal(solve(operator, y, axes="ZYX").x, solve(operator, y, "volumes", axes="ZYX").x)


def test_noiseless_deconvolution_is_more_accurate_than_a_noisy_one():
    psf = operators.psf(sigma=(1.5, 1, 1))
    field_of_view = (slice(8, -8),) * 3
    scene = simulation.generate_specimen((32, 40, 40), 1, np.random.default_rng(0))
    blurred = signal.fftconvolve(scene, psf, "same")[field_of_view]

    def compute_psnr_at(sigma):
        y = blurred + np.random.default_rng(0).normal(0, sigma, blurred.shape)
        return compute_psnr(solve(operators.blur(psf, "ZYX"), y, sigma=sigma).x, scene[field_of_view])

    assert compute_psnr_at(0.0) > compute_psnr_at(0.04 * blurred.std())


def test_object_that_crosses_the_boundary_leaves_no_bright_edge():
    psf = operators.psf(1.45, 0.46, (0.3, 0.13, 0.13), kind="widefield")
    scene = np.zeros((20, 110, 56))
    scene[6:14, 12:, 8:48] = 3e4
    mean = signal.fftconvolve(ndimage.gaussian_filter(scene, 1), psf, "same")[:, :32].clip(0)
    x = solve(operators.blur(psf), np.random.default_rng(0).poisson(mean)).x
    row_means = x[8:12, :, 16:40].mean((0, 2))
    assert row_means[-1] == pytest.approx(row_means[-8], rel=0.05)


def test_posterior_mean_of_a_deconvolution_improves_on_the_measurement():
    window = (slice(4, 10), slice(8, 24), slice(8, 24))
    psf = operators.psf(sigma=(0.7, 1, 1), shape=(3, 5, 5))
    y = simulate_photon_counts(psf)[window]
    posterior = sample(operators.blur(psf, "ZYX"), y, n=2)
    assert posterior.samples.shape == (2, *y.shape)
    assert compute_psnr(posterior.mean, SPECIMEN[window]) > compute_psnr(y, SPECIMEN[window])


@pytest.mark.parametrize("name", ["circular", "valid", "reflect", "unknown boundary", "mask"])
def test_reconstructor_inverts_deepinv_operators_on_volumes(name):
    x = torch.tensor(SPECIMEN[2:14, 4:28, 4:28]).float()[None, None]
    kernel = torch.tensor(operators.psf(sigma=(1, 1, 1), shape=(5, 5, 5))).float()[None, None]
    if name == "unknown boundary":
        operator = operators.blur(kernel)
    elif name == "mask":
        operator = physics.Inpainting(x.shape[1:], generate_mask(*x.shape[1:]))
    else:
        operator = physics.Blur(kernel, padding=name)
    y = add_noise(operator.A(x), 0.005)
    interior = (..., *[slice(2, -2)] * 3)
    measured_interior = y[interior] if y.shape == x.shape else y
    reconstruction = Reconstructor()(y, operator)
    assert compute_psnr(reconstruction[interior], x[interior]) > compute_psnr(measured_interior, x[interior]) + 3


def test_denoising_a_volume_outperforms_denoising_its_planes():
    peak = SMOOTH_SPECIMEN.max()
    y = np.random.default_rng(0).poisson(15 * SMOOTH_SPECIMEN / peak) * peak / 15
    volume_result = solve(physics.Denoising(), y, axes="ZYX")
    planar_result = solve(physics.Denoising(), y, axes="TYX", temporal=False)
    assert compute_psnr(volume_result.x, SMOOTH_SPECIMEN) > compute_psnr(planar_result.x, SMOOTH_SPECIMEN) + 1
    assert np.shape(volume_result.sigma) == ()
    assert planar_result.sigma.shape == (16,)
    assert planar_result.doubts == ()


def test_denoising_uncorrelated_planes_as_a_volume_loses_little():
    photo = load_photo(96)[0, 0].numpy()
    x = np.stack([np.rot90(photo[8 * index : 8 * index + 32, 32:64], index) for index in range(8)])
    y = add_noise(torch.tensor(x), 0.05).numpy()
    volume_x = solve(physics.Denoising(), y, axes="ZYX", sigma=0.05).x
    planar_x = solve(physics.Denoising(), y, axes="TYX", temporal=False, sigma=0.05).x
    assert compute_psnr(volume_x, x) > compute_psnr(planar_x, x) - 0.4


@pytest.mark.parametrize(
    "mask",
    [
        generate_mask(*SMOOTH_SPECIMEN.shape, observed_fraction=0.3).numpy(),
        np.ones_like(SMOOTH_SPECIMEN) * (np.arange(16) % 3 != 1)[:, None, None],
    ],
    ids=["missing voxels", "missing planes"],
)
def test_inpainting_outperforms_nearest_neighbor_interpolation(mask):
    nearest_indices = ndimage.distance_transform_edt(mask == 0, return_distances=False, return_indices=True)
    interpolated = SMOOTH_SPECIMEN[tuple(nearest_indices)]
    x = solve(operators.inpainting(mask), SMOOTH_SPECIMEN * mask, axes="ZYX").x
    assert compute_psnr(x, SMOOTH_SPECIMEN) > compute_psnr(interpolated, SMOOTH_SPECIMEN) + 5


def test_3d_denoiser_receives_the_volume_and_2d_denoiser_receives_planes():
    input_ranks = []

    def record_input_rank(x, sigma=None):
        input_ranks.append(x.ndim)
        return x

    # The hook replaces the output, so this is an identity that is recognized as 3-D by its layer type.
    volume_denoiser = torch.nn.Conv3d(1, 1, 3, padding=1)
    volume_denoiser.register_forward_hook(lambda module, inputs, output: record_input_rank(inputs[0]))
    for denoiser in (volume_denoiser, record_input_rank):
        solve(physics.Denoising(), SMOOTH_SPECIMEN, denoiser, axes="ZYX", sigma=0.05)
    assert input_ranks == [5, 4, 4, 4, 4]
