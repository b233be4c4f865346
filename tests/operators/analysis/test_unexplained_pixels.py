"""Defects that are larger than a pixel, and sharp sources that are not defects."""

import itertools

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage, signal
from skimage import data

from pnp_wne import operators, simulation, solve
from pnp_wne.operators.analysis import detect_outliers
from tests.helpers import compute_psnr

SCENE = data.camera()[60:140, 160:240] / 255
KERNELS = {
    "mild": simulation.build_gaussian_kernel(0.7),
    "wide": simulation.build_gaussian_kernel(2),
    "motion": simulation.generate_motion_kernel(13, np.random.default_rng(1)),
}
DEFECTS = {
    "dead column": (np.s_[:, 30], 0),
    "two dead rows": (np.s_[30:32], 0),
    "hot column": (np.s_[:, 0], 1.5),
    "cluster": (np.s_[30:32, 40:42], 1.5),
    "cosmic ray": ((np.arange(20, 28), np.arange(30, 38)), np.linspace(2, 9, 8)),
}


def blur_scene(kernel):
    blurred = signal.fftconvolve(SCENE, kernel, "valid")
    return blurred + 0.005 * np.random.default_rng(0).standard_normal(blurred.shape)


# Under the mild blur, a cluster is almost the image of a point.
@pytest.mark.parametrize(
    ("kernel_name", "defect"), sorted(set(itertools.product(KERNELS, DEFECTS)) - {("mild", "cluster")})
)
def test_exactly_the_defective_pixels_are_missing(kernel_name, defect):
    y = blur_scene(KERNELS[kernel_name])
    index, value = DEFECTS[defect]
    y[index] = value
    expected = np.zeros(y.shape, bool)
    expected[index] = True
    psf = torch.tensor(KERNELS[kernel_name])[None, None]
    outliers = detect_outliers(torch.tensor(y)[None, None], torch.tensor(True), is_image=True, psf=psf)
    np.testing.assert_array_equal(outliers.missing[0, 0], expected)
    assert not outliers.has_saturated


@pytest.mark.parametrize("value", [0, 255])
def test_stuck_line_is_detected_among_sparse_counts(value):
    y = 10.0 + np.random.default_rng(0).poisson(0.2, (48, 48))
    y[20] = value
    psf = torch.tensor(KERNELS["mild"])[None, None]
    outliers = detect_outliers(torch.tensor(y)[None, None], torch.tensor(True), is_image=True, psf=psf)
    np.testing.assert_array_equal(outliers.missing[0, 0], y == value)


def test_dead_column_gives_the_same_image_as_a_column_of_nan():
    operator = operators.blur(KERNELS["motion"])
    y = blur_scene(KERNELS["motion"])
    is_dead = np.arange(y.shape[1]) == 30
    dead, marked = (solve(operator, np.where(is_dead, value, y)).x for value in (0, np.nan))
    np.testing.assert_allclose(dead, marked, atol=1e-6)


@pytest.mark.parametrize("std", [0.3, 0.35, 0.5])
def test_denoising_preserves_an_undersampled_star(std):
    star = np.zeros((48, 48))
    star[20, 20] = 1e5
    y = np.random.default_rng(0).poisson(ndimage.gaussian_filter(star, std) + 100)
    assert solve(physics.Denoising(), y).x[20, 20] == pytest.approx(y[20, 20], rel=0.01)


def test_hot_pixels_among_sharp_points_do_not_spread_under_a_sparse_mask():
    rng = np.random.default_rng(0)
    truth = simulation.generate_point_sources((64, 64), 100, 20, rng)
    mask = rng.random(truth.shape) < 0.2
    is_hot = np.zeros(truth.shape, bool)
    is_hot.flat[rng.choice(np.flatnonzero(mask), 5, replace=False)] = True
    y = np.where(is_hot, rng.uniform(2, 10, truth.shape), truth + 0.005 * rng.standard_normal(truth.shape)) * mask
    default, masked = (solve(operators.inpainting(observed), y).x[~is_hot] for observed in (mask, mask & ~is_hot))
    assert compute_psnr(default, truth[~is_hot]) > compute_psnr(masked, truth[~is_hot]) - 0.5


@pytest.mark.parametrize("peak", [50, 5000])
def test_enlarged_highlights_do_not_ring(peak):
    distance = np.hypot(*(np.indices(SCENE.shape) - 40)) - 3
    scene = 0.02 + SCENE
    highlight = peak * (0.5 - distance).clip(0, 1)
    plain, bright = (
        solve(operators.downsampling(2), image.reshape(40, 2, 40, 2).mean((1, 3))).x
        for image in (scene, scene + highlight)
    )
    is_distant = distance > 8
    assert bright.min() > -0.05
    assert bright.sum() == pytest.approx((scene + highlight).sum(), rel=0.15)
    assert (
        compute_psnr(bright[is_distant], scene[is_distant]) > compute_psnr(plain[is_distant], scene[is_distant]) - 0.5
    )


def test_star_with_the_undershoot_of_the_downsampling_filter_is_not_an_outlier():
    scene = torch.tensor(SCENE).float()[None, None]
    scene[..., 41, 41] = 500
    y = operators.downsampling(2).A(scene)
    kwargs = {"observed": torch.tensor(True), "is_image": True, "psf": None}
    assert detect_outliers(y, has_undershoot=True, **kwargs) is None
    assert detect_outliers(y.clamp_min(0), has_undershoot=True, **kwargs).passthrough.any()
