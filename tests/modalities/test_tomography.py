import functools

import deepinv
import numpy as np
import pytest
import torch
from skimage.transform import iradon
from torch.nn import functional

from pnp_wne import Reconstructor, load_denoiser, modalities, operators, sample, solve
from pnp_wne.execution import _slabs
from tests.ct_data import (
    ATTENUATION,
    FINE_PHANTOM,
    PHANTOM,
    PHOTON_COUNT,
    SIZE,
    add_sinogram_noise,
    build_angles,
    compute_phantom_psnr,
    draw_counts,
    project_phantom,
)
from tests.helpers import add_noise, compute_relative_error, load_photo

# deepinv rotates about the corner between four pixels.
SHIFTED_PHANTOM = functional.avg_pool2d(FINE_PHANTOM.roll((-1, -1), (0, 1))[None], 2)[0].numpy()
ANGLES = build_angles(48)
COUNT_OPERATOR = operators.tomography(ANGLES, SIZE, flat=PHOTON_COUNT, detector_spacing=ATTENUATION)


@functools.cache
def compute_perfect_detector_psnr():
    return compute_phantom_psnr(solve(COUNT_OPERATOR, draw_counts(project_phantom())).x)


def test_counts_give_attenuation_per_unit_length_far_above_back_projection():
    line_integrals = -np.log(draw_counts(project_phantom()) / PHOTON_COUNT) / ATTENUATION
    back_projection = iradon(line_integrals.T, np.degrees(ANGLES))
    assert compute_perfect_detector_psnr() > compute_phantom_psnr(back_projection) + 6


def test_faulty_detector_and_offset_axis_cost_little():
    gains = 1 + 0.01 * np.random.default_rng(1).standard_normal(SIZE)
    gains[[21, 40]] = 0
    counts = draw_counts(project_phantom(center=33.5), flat=PHOTON_COUNT * gains)
    counts[10, 30] = 50_000
    result = solve(COUNT_OPERATOR, counts)
    assert compute_phantom_psnr(result.x) > compute_perfect_detector_psnr() - 1.5
    assert result.bad_pixels >= 2 * len(ANGLES) + 1


@pytest.mark.parametrize(
    ("view_count", "span", "source_distance", "min_psnr"),
    [(12, 180, None, 33), (40, 120, None, 27), (36, 360, 100, 36)],
)
def test_sparse_limited_and_fan_beam_scans_are_reconstructed(view_count, span, source_distance, min_psnr):
    y = add_sinogram_noise(project_phantom(view_count, span, source_distance=source_distance or np.inf))
    order = np.random.default_rng(0).permutation(view_count)
    operator = operators.tomography(build_angles(view_count, span)[order], SIZE, source_distance=source_distance)
    result = solve(operator, y[order])
    assert compute_phantom_psnr(result.x) > min_psnr
    assert result.x.min() >= -1e-6


def test_truncated_object_has_no_bright_rim():
    x = solve(operators.tomography(ANGLES, 32), add_sinogram_noise(project_phantom(detector_count=32))).x
    error = x - PHANTOM[16:48, 16:48]
    radius = np.hypot(*np.mgrid[-16:16, -16:16])
    assert abs(error[(radius > 13) & (radius < 16)].mean() - error[radius < 10].mean()) < 0.03
    assert error[radius < 16].std() < 0.05


def test_result_is_equivariant_to_units():
    y = add_sinogram_noise(project_phantom(24))
    operator = operators.tomography(build_angles(24), SIZE)
    expected = solve(operator, y, precision="float32").x
    np.testing.assert_allclose(1e20 * solve(operator, 1e-20 * y, precision="float32").x, expected, atol=1e-3)


def test_signed_image_is_not_clipped():
    operator = operators.tomography(ANGLES, SIZE)
    truth = np.where(PHANTOM > 0.9, -0.5, PHANTOM)
    assert solve(operator, operator.A(torch.from_numpy(truth)).numpy()).x.min() < -0.4


def test_stack_is_solved_in_slabs_with_one_center(monkeypatch):
    sinogram = project_phantom(24, center=34.4)
    flat = np.array([[1e4], [2e4], [1e4]]) * np.ones(SIZE)
    counts = draw_counts(np.stack([sinogram, 0.5 * sinogram, 0 * sinogram], 1), flat=flat)
    operator = operators.tomography(build_angles(24), SIZE, flat=flat, detector_spacing=ATTENUATION)
    whole = solve(operator, counts, precision="float32")
    monkeypatch.setattr(_slabs, "MAX_PIXELS_PER_SLAB", 2 * SIZE**2)
    in_slabs = solve(operator, counts, precision="float32")
    assert compute_phantom_psnr(whole.x, np.multiply.outer([1, 0.5, 0], PHANTOM)) > 36
    np.testing.assert_allclose(in_slabs.x, whole.x, atol=2e-3)
    np.testing.assert_allclose(in_slabs.sigma, whole.sigma, rtol=1e-3)


def test_specified_photon_noise_refers_to_the_counts():
    result = solve(COUNT_OPERATOR, draw_counts(project_phantom()), sigma=operators.PoissonGaussian(gain=1))
    assert compute_phantom_psnr(result.x) > compute_perfect_detector_psnr() - 0.5


def test_standard_deviation_of_samples_is_near_their_error():
    operator = operators.tomography(build_angles(8), 16)
    x = functional.avg_pool2d(FINE_PHANTOM[None, None], 8)
    samples = sample(operator, add_noise(operator.A(x), 0.1).numpy()[0, 0], n=4)
    error = samples.mean - x.numpy()[0, 0]
    assert 0.5 < np.sqrt(np.mean(samples.std**2) / np.mean(error**2)) < 2


@pytest.mark.parametrize(
    ("y", "flat", "message"),
    [
        (draw_counts(project_phantom()), None, "flat is missing"),
        (draw_counts(project_phantom()) / PHOTON_COUNT, None, "flat is missing"),
        (ATTENUATION * project_phantom(), PHOTON_COUNT, "already logarithms"),
        (ATTENUATION * project_phantom(), 1, "already logarithms"),
        (draw_counts(project_phantom()), 1, "times the flat field"),
        (draw_counts(project_phantom()), 0, "flat is not above dark"),
        (project_phantom()[1:], None, "47 views .* 48 angles"),
        (project_phantom().T, None, "transpose"),
        (project_phantom()[None, None], None, r"\(angles, rows, detector\)"),
    ],
)
def test_inconsistent_measurement_is_rejected_with_its_cause(y, flat, message):
    with pytest.raises(ValueError, match=message):
        solve(operators.tomography(ANGLES, SIZE, flat=flat), y)


@pytest.mark.parametrize(("size", "circle"), [(32, False), (33, False), (32, True), (33, True)])
def test_deepinv_operator_takes_the_fast_path(size, circle):
    physics = deepinv.physics.Tomography(30, size, circle=circle, normalize=True)
    x = load_photo(size)
    y = physics.A(x)
    operator, _ = modalities.convert_physics(physics, y, torch.empty(0))
    assert isinstance(operator, operators.ProjectionOperator)
    assert operator.space.size == (size, size)
    assert (operator.operator_norm * operator.forward(x) - y).norm() < 0.01 * y.norm()


@pytest.mark.parametrize("fault", ["offset axis", "bad columns", "cropped detector"])
def test_faults_are_corrected_through_deepinv(fault):
    width = 42 if fault == "cropped detector" else SIZE
    center = (width - 1) / 2
    y = add_sinogram_noise(project_phantom(detector_count=width, center=center + 1.5 * (fault == "offset axis")))
    if fault == "bad columns":
        y[:, [25, 43]] += [3, -2]
    physics = deepinv.physics.Tomography(48, width, circle=True, normalize=False)
    x = solve(physics, torch.from_numpy(y).T[None, None]).x[0, 0].numpy()
    margin = (SIZE - width) // 2
    truth = SHIFTED_PHANTOM[margin : SIZE - margin, margin : SIZE - margin]
    is_inside = np.hypot(*np.mgrid[:width, :width] - center) < center
    assert compute_phantom_psnr(x[is_inside], truth[is_inside]) > 33


def test_reconstructor_is_differentiable_and_returns_the_requested_size():
    operator = operators.tomography(build_angles(12), 24)
    y = add_noise(operator.A(load_photo(24)), 0.05).requires_grad_()
    x = Reconstructor(load_denoiser("grey").requires_grad_(False), max_iter=2)(y, operator)
    x.sum().backward()
    assert x.shape == (1, 1, 24, 24)
    # The reconstruction is homogeneous in y, except for the estimated statistics, which are constants.
    assert compute_relative_error((y.grad * y).sum().detach()[None], x.sum().detach()[None]) < 0.2
