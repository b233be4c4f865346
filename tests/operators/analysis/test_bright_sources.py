"""Deconvolution next to lamps and stars, which may be saturated or outside the field."""

import functools

import numpy as np
import pytest
from scipy import signal
from skimage import data

from pnp_wne import operators, simulation, solve
from tests.helpers import compute_psnr

SCENE = data.camera()[60:140, 160:240] / 255
GAUSSIAN = simulation.build_gaussian_kernel(1.5)
MOTION = simulation.generate_motion_kernel(11, np.random.default_rng(1))
TRUTH = SCENE[5:-5, 5:-5]
NOISE = np.random.default_rng(0).standard_normal(TRUTH.shape)
LAMP = np.zeros(SCENE.shape)
LAMP[39:42, 39:42] = 1
LAMP_DISTANCE = np.hypot(*(np.indices(TRUTH.shape) - 35))


@functools.cache
def measure_psnr_beside_lamp(amplitude):
    y = signal.fftconvolve(SCENE + amplitude * LAMP, GAUSSIAN, "valid") + 0.005 * NOISE
    is_scored = (LAMP_DISTANCE > 7) & (LAMP_DISTANCE < 20)
    return compute_psnr(solve(operators.blur(GAUSSIAN), y).x[is_scored], TRUTH[is_scored])


@pytest.mark.parametrize("amplitude", [30, 100, 200])
def test_lamp_does_not_degrade_the_scene_around_it(amplitude):
    assert measure_psnr_beside_lamp(amplitude) > measure_psnr_beside_lamp(0) - 2


@pytest.mark.parametrize("amplitude", [20, 100])
@pytest.mark.parametrize("kernel", [GAUSSIAN, MOTION], ids=["Gaussian", "motion"])
def test_clipped_lamp_leaves_no_negative_ring_in_an_8_bit_night_scene(kernel, amplitude):
    blurred = signal.fftconvolve(0.3 * SCENE + amplitude * LAMP, kernel, "valid")
    y = (255 * blurred + NOISE).round().clip(0, 255).astype(np.uint8)
    result = solve(operators.blur(kernel), y)
    is_scored = LAMP_DISTANCE > 4
    truth = 0.3 * TRUTH[is_scored]
    assert result.sigma == pytest.approx(1, rel=0.3)
    assert result.x.min() > -0.05 * 255
    assert result.x.max() > 5 * 255
    assert compute_psnr(result.x[is_scored] / 255, truth) > compute_psnr(y[is_scored] / 255, truth) + 3


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_deblurring_gains_beside_a_star_outside_the_field():
    kernel = simulation.build_gaussian_kernel(2)
    margin = len(kernel) // 2
    scene = 500 * simulation.generate_point_sources((80, 80), 40, 20, np.random.default_rng(0)) + 20
    truth = scene[margin:-margin, margin:-margin][:, 4:30] / 500
    scene[40, margin - 3] += 1e6
    y = np.random.default_rng(0).poisson(signal.fftconvolve(scene, kernel, "valid"))
    x = solve(operators.blur(kernel), y).x
    assert compute_psnr(x[:, 4:30] / 500, truth) > compute_psnr(y[:, 4:30] / 500, truth) + 3
