"""Detection of outliers, and reconstruction in their presence."""

import functools

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import signal
from torch.utils._python_dispatch import TorchDispatchMode

from pnp_wne import operators, simulation, solve
from pnp_wne.operators.analysis import _outliers, detect_outliers
from tests.helpers import add_noise, compute_psnr, generate_mask, load_photo, randn

KERNEL = simulation.build_gaussian_kernel(1.5)
BLUR = operators.blur(KERNEL)
SCENE = load_photo(106)[0, 0].double().numpy()
TRUTH = SCENE[5:-5, 5:-5]
BLURRED = signal.fftconvolve(SCENE, KERNEL, "valid")
NOISE = 0.01 * np.random.default_rng(0).standard_normal(TRUTH.shape)
IS_CORRUPT = np.zeros(TRUTH.shape, bool)
IS_CORRUPT[[0, 20, 40, 41, 70], [3, 80, 40, 40, 15]] = True
PROBLEMS = {
    "blur": (BLUR, BLURRED),
    "denoising": (physics.Denoising(), TRUTH),
    "inpainting": (
        operators.inpainting(generate_mask(96, 96, observed_fraction=0.6).bool().numpy() | IS_CORRUPT),
        TRUTH,
    ),
}


class OperationCounter(TorchDispatchMode):
    """Counts tensor operations, which include the reads of single values by the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def detect_image_outliers(image, kernel=None, observed=True):
    """Run the detector on the last two axes of a NumPy array, as one batch of single-channel images."""
    raw = torch.tensor(image).float().reshape(-1, 1, *image.shape[-2:])
    psf = None if kernel is None else torch.tensor(kernel / kernel.sum()).float()[None, None]
    return detect_outliers(raw, torch.tensor(observed), is_image=True, psf=psf)


def measure_psnr_at_intact_pixels(x):
    return compute_psnr(x[~IS_CORRUPT], TRUTH[~IS_CORRUPT])


@functools.cache
def solve_intact_problem(name):
    operator, noiseless = PROBLEMS[name]
    return solve(operator, (noiseless + NOISE).astype(np.float32))


@pytest.mark.parametrize("kernel", [KERNEL, None], ids=["blur", "no blur"])
def test_clean_image_has_no_outliers(kernel):
    assert detect_image_outliers(BLURRED + NOISE, kernel) is None


@pytest.mark.parametrize("kernel", [KERNEL, None], ids=["blur", "no blur"])
def test_hot_pixels_are_flagged_per_plane_and_passed_through_only_without_blur(kernel):
    clean = BLURRED + NOISE
    outliers = detect_image_outliers(np.stack([clean, np.where(IS_CORRUPT, 6, clean)]), kernel)
    assert not outliers.missing[0].any()
    np.testing.assert_array_equal(outliers.missing[1, 0], IS_CORRUPT)
    np.testing.assert_array_equal(outliers.passthrough[1, 0], IS_CORRUPT & (kernel is None))
    assert not outliers.has_saturated


def test_saturation_is_flagged_only_under_blur():
    y = (BLURRED + NOISE).clip(max=0.8)
    outliers = detect_image_outliers(y, KERNEL)
    assert outliers.has_saturated
    np.testing.assert_array_equal(outliers.saturated[0, 0], y == 0.8)
    assert detect_image_outliers(y) is None


def test_blank_region_is_flagged_as_passthrough():
    y = BLURRED + NOISE + 1
    y[20:50, 30:60] = 0
    outliers = detect_image_outliers(y, KERNEL)
    np.testing.assert_array_equal(outliers.missing[0, 0], y == 0)
    np.testing.assert_array_equal(outliers.passthrough[0, 0], y == 0)


def test_operation_count_for_clean_planes_is_independent_of_their_number():
    def count_operations(plane_count):
        with OperationCounter() as counter:
            assert detect_image_outliers(np.stack([BLURRED + NOISE] * plane_count), KERNEL) is None
        return counter.count

    count_operations(1)  # Fills the cache of constants.
    assert count_operations(2) == count_operations(12)


@pytest.mark.parametrize("planes_per_chunk", [1, 2, 6])
def test_stacked_planes_give_same_outliers_as_separate_planes(planes_per_chunk, monkeypatch):
    clean = BLURRED + NOISE
    blanked = clean + 1
    blanked[20:50, 30:60] = 0
    # The hot pixels hide the saturation level until they are excluded.
    hot_and_saturated = np.where(IS_CORRUPT, 6 + NOISE, clean.clip(max=0.8))
    planes = [
        np.where(IS_CORRUPT, -3.4e38, blanked),
        clean * np.nan,
        hot_and_saturated,
        blanked,
        1e3 * hot_and_saturated,
    ]
    separate = [detect_image_outliers(plane, KERNEL) for plane in planes]
    assert separate[0].passthrough.any()
    assert separate[2].has_saturated

    monkeypatch.setattr(_outliers, "_CPU_CHUNK_PIXEL_COUNT", planes_per_chunk * clean.size)
    stacked = detect_image_outliers(np.stack(planes), KERNEL)
    for name in ("missing", "passthrough", "saturated"):
        assert torch.equal(getattr(stacked, name), torch.cat([getattr(outliers, name) for outliers in separate]))


def test_unobserved_entries_are_not_outliers():
    assert detect_image_outliers(np.where(IS_CORRUPT, np.nan, BLURRED + NOISE), KERNEL, ~IS_CORRUPT) is None


@pytest.mark.parametrize("photons", [0.5, 5, 1e3, 1e6])
@pytest.mark.parametrize(
    "kernel",
    [KERNEL, simulation.build_gaussian_kernel(0.6), simulation.generate_motion_kernel(11, np.random.default_rng(0))],
    ids=["wide", "narrow", "motion"],
)
def test_stars_and_isolated_photons_are_not_outliers(kernel, photons):
    rng = np.random.default_rng(0)
    stars = np.zeros((96, 96))
    stars[tuple(rng.integers(96, size=(2, 40)))] = 1e3 ** -rng.random(40)
    y = rng.poisson(photons * signal.fftconvolve(stars, kernel / kernel.max(), "same").clip(0) + 0.002)
    assert detect_image_outliers(y, kernel) is None or y.max() < 3


def test_isolated_sample_of_thin_line_is_not_outlier():
    y = np.linspace(0, 1, 96) * np.ones((96, 1)) + NOISE / 10
    y[40, 10] = 0.8
    observed = generate_mask(96, 96, observed_fraction=0.2).bool().numpy()
    observed[40, 10] = True
    assert detect_image_outliers(y, observed=observed) is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -3.4e38, 65535])
@pytest.mark.parametrize("name", PROBLEMS)
def test_non_finite_and_sentinel_values_are_treated_as_missing(name, value):
    operator, noiseless = PROBLEMS[name]
    intact = solve_intact_problem(name)
    corrupt = solve(operator, np.where(IS_CORRUPT, value, noiseless + NOISE).astype(np.float32))
    assert intact.bad_pixels == 0
    assert corrupt.bad_pixels == 5
    assert corrupt.sigma == pytest.approx(intact.sigma, rel=0.1)
    assert measure_psnr_at_intact_pixels(corrupt.x) > measure_psnr_at_intact_pixels(intact.x) - 0.1
    assert abs(corrupt.x - TRUTH)[IS_CORRUPT].max() < 0.25


def test_sentinel_is_detected_among_binary_counts():
    y = (np.random.default_rng(0).random((48, 48)) < 0.02).astype(np.float32)
    y[5, 7] = -3.4e38
    result = solve(physics.Denoising(), y)
    assert result.bad_pixels >= 1
    assert np.abs(result.x).max() < 2


def test_extreme_values_of_graphics_are_not_sentinels():
    graphic = np.repeat(np.uint8([0, 127, 128, 255]), 8) * np.ones((32, 1), np.uint8)
    result = solve(physics.Denoising(), graphic)
    assert result.bad_pixels == 0
    np.testing.assert_allclose(result.x, graphic, atol=2)


def test_nan_in_sinogram_is_treated_as_missing():
    operator = physics.Tomography(30, 32, normalize=True)
    x = load_photo(32)
    y = add_noise(operator.A(x), 0.003)
    intact = solve(operator, y, sigma=0.003)
    y[..., 20, :8] = torch.nan
    assert compute_psnr(solve(operator, y, sigma=0.003).x, x) > compute_psnr(intact.x, x) - 0.5


@pytest.mark.parametrize("value", [0, 6], ids=["dead", "hot"])
def test_deblurring_excludes_pixels_sharper_than_kernel(value):
    y = BLURRED + NOISE + 2
    intact = solve(BLUR, y)
    corrupt = solve(BLUR, np.where(IS_CORRUPT, value, y))
    assert corrupt.bad_pixels == 5
    assert compute_psnr(corrupt.x - 2, TRUTH) > compute_psnr(intact.x - 2, TRUTH) - 0.1


def test_dead_pixel_is_detected_on_steep_gradient():
    kernel = simulation.build_airy_kernel(4)
    cells = simulation.generate_cells((122, 122), np.random.default_rng(3))
    y = 3 + signal.fftconvolve(cells, kernel, "valid") + 1e-3 * randn(96, 96).numpy()
    steepest_index = np.abs(np.gradient(y, axis=0))[4:-4].argmax() + 4 * 96
    y.flat[steepest_index] -= 0.5
    assert solve(operators.blur(kernel), y).bad_pixels == 1


def test_denoising_preserves_hot_pixels_without_degrading_neighbors():
    intact = solve(physics.Denoising(), TRUTH + NOISE)
    corrupt = solve(physics.Denoising(), np.where(IS_CORRUPT, 6, TRUTH + NOISE))
    np.testing.assert_allclose(corrupt.x[IS_CORRUPT], 6)
    assert corrupt.bad_pixels == 0
    assert measure_psnr_at_intact_pixels(corrupt.x) > measure_psnr_at_intact_pixels(intact.x) - 0.1


def test_deblurring_preserves_blank_surround_and_interior_quality():
    is_inside = np.hypot(*(np.indices(TRUTH.shape) - 48)) < 27
    y = BLURRED + NOISE + 1
    intact = solve(BLUR, y)
    blanked = solve(BLUR, y * is_inside)
    np.testing.assert_allclose(blanked.x[~is_inside], 0, atol=1e-6)
    assert blanked.sigma == pytest.approx(0.01, rel=0.4)
    intact_psnr = compute_psnr(intact.x[is_inside] - 1, TRUTH[is_inside])
    assert compute_psnr(blanked.x[is_inside] - 1, TRUTH[is_inside]) > intact_psnr - 1


def test_deblurring_does_not_ring_around_saturated_source():
    scene = SCENE.copy()
    scene[49:52, 49:52] = 30
    is_outside_source = np.hypot(*(np.indices(TRUTH.shape) - 45)) >= 6
    y = (signal.fftconvolve(scene, KERNEL, "valid") + NOISE).clip(max=1)
    result = solve(BLUR, y)
    assert result.bad_pixels == (y == 1).sum()
    assert result.x[45, 45] > 1.5
    input_psnr = compute_psnr(y[is_outside_source], TRUTH[is_outside_source])
    assert compute_psnr(result.x[is_outside_source], TRUTH[is_outside_source]) > input_psnr + 2
