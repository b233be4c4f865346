import pytest
import torch
from torch.nn import functional

from pnp_wne import backbones, diagnostics, load_denoiser
from tests.helpers import add_noise, compute_psnr, load_photo


def apply_identity(x):
    return x


def apply_box_filter(x):
    return functional.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)


@pytest.fixture
def noisy_image():
    return add_noise(load_photo(24), 0.1)


def test_mismatch_curve_of_identity_equals_input_metrics():
    curve = diagnostics.mismatch_curve(apply_identity, load_photo(128), [0.01, 0.1])
    assert curve.psnr == curve.input_psnr == pytest.approx([40, 20], abs=0.1)
    assert curve.ssim == curve.input_ssim
    # The label is invalid as a Matplotlib formula.
    figure = diagnostics.plot_mismatch({"$\\bad$": curve})
    assert figure.axes[0].lines[0].get_ydata().tolist() == curve.psnr


def test_equivariance_defect_distinguishes_normalization_from_scale_equivariance(noisy_image):
    assert diagnostics.equivariance_defect(backbones.build("ne-arch", depth=4, width=8), noisy_image) < 1e-5
    assert diagnostics.equivariance_defect(backbones.build("se-arch", depth=4, width=8), noisy_image) > 1e-2


def test_adaptive_filters_of_linear_filter_equal_its_kernel(noisy_image):
    filters = diagnostics.adaptive_filters(apply_box_filter, noisy_image, [(5, 9)])
    torch.testing.assert_close(filters.rows[0, 0, 4:7, 8:11], torch.full((3, 3), 1 / 9))


def test_adaptive_filters_of_equivariant_prior_sum_to_one(noisy_image):
    filters = diagnostics.adaptive_filters(load_denoiser("noise2noise"), noisy_image, [(5, 9), (12, 12)])
    torch.testing.assert_close(filters.rows.sum((1, 2, 3)), torch.ones(2), atol=1e-4, rtol=0)
    assert filters.remainder < 1e-4
    assert len(diagnostics.plot_filters(noisy_image, filters).axes) == 3


def test_difficulty_overlap_is_small_between_distant_noise_levels():
    patches = functional.unfold(load_photo(256), 16, stride=16)[0].T.reshape(-1, 1, 16, 16)
    low_noise = diagnostics.difficulty(apply_identity, patches, 0.02)
    high_noise = diagnostics.difficulty(apply_identity, patches, 0.5)
    torch.testing.assert_close(low_noise.quality, -20 * low_noise.delta.log10())
    assert diagnostics.difficulty_overlap(low_noise, low_noise) == pytest.approx(0.95, abs=0.01)
    assert diagnostics.difficulty_overlap(high_noise, low_noise) < 0.5
    assert len(diagnostics.plot_difficulty({0.02: low_noise, 0.5: high_noise}).axes[0].lines) == 2


def test_noise2noise_prior_generalizes_to_five_times_its_training_noise():
    x = load_photo(192)
    denoised = load_denoiser("noise2noise")(add_noise(x, 50 / 255)).detach()
    assert compute_psnr(denoised, x) > 23
