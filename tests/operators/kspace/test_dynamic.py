"""MRI with a time axis."""

import numpy as np
import pytest

from pnp_wne import operators, simulation, solve
from tests.helpers import compute_psnr, compute_relative_error
from tests.operators.kspace.test_mri import IMAGE, compute_centered_fft, compute_nonuniform_dft, generate_complex_noise

SIZE = (32, 32)
BACKGROUND = IMAGE.reshape(32, 3, 32, 3).mean((1, 3))
RADII = np.hypot(*(np.indices(SIZE) - 16))
# A disk that grows inside a static image.
FRAMES = np.stack([BACKGROUND + 0.15 * (1 - np.tanh(RADII - radius)) for radius in np.linspace(3, 4, 4)])
COIL_FRAMES = FRAMES[:, None] * simulation.generate_coil_maps(3, SIZE, np.random.default_rng(0))


def simulate_interleaved_kspace(images, calibration_width):
    masks = np.stack([simulation.build_line_mask(SIZE, 4, calibration_width, offset) for offset in (0, 2, 1, 3)])
    kspace = compute_centered_fft(images) + 0.002 * generate_complex_noise(*images.shape)
    return kspace * masks.reshape(4, *[1] * (images.ndim - 3), *SIZE)


def test_frames_share_their_samples_in_any_units_and_axis_order():
    kspace = simulate_interleaved_kspace(FRAMES, 4)
    operator = operators.mri(kspace, axes="TYX")
    x = solve(operator, kspace).x
    assert compute_psnr(abs(x), FRAMES) > compute_psnr(abs(solve(operator, kspace, temporal=False).x), FRAMES) + 4

    permuted = 1e-6j * np.moveaxis(kspace, 0, -1)
    permuted_x = solve(operators.mri(permuted, axes="YXT", mask=permuted[:1] != 0), permuted, axes="YXT").x
    assert compute_relative_error(permuted_x / 1e-6j, x) < 0.01


def test_maps_come_from_the_time_average_if_no_frame_has_central_lines():
    kspace = simulate_interleaved_kspace(COIL_FRAMES, 0)
    result = solve(operators.mri(kspace, axes="TCYX"), kspace)
    assert compute_psnr(abs(result.x), FRAMES) > 32
    assert result.sigma.shape == (4,)


def test_each_frame_may_have_its_own_trajectory():
    trajectory = simulation.build_trajectory(SIZE, 1).reshape(8, 4, -1, 2).swapaxes(0, 1)
    kspace = np.stack(list(map(compute_nonuniform_dft, FRAMES, trajectory)))
    operator = operators.mri(kspace, axes="TYX", trajectory=trajectory)
    x, separate_x = (abs(solve(operator, kspace, temporal=temporal).x) for temporal in (None, False))
    assert compute_psnr(x, FRAMES) > compute_psnr(separate_x, FRAMES) + 3


def test_unrelated_frames_lose_nothing():
    images = np.stack([np.rot90(BACKGROUND, turns) for turns in range(4)])
    kspace = simulate_interleaved_kspace(images, 8)
    operator = operators.mri(kspace, axes="TYX")
    x, separate_x = (abs(solve(operator, kspace, temporal=temporal).x) for temporal in (None, False))
    assert compute_psnr(x, images) > compute_psnr(separate_x, images) - 0.1


def test_each_slice_has_its_own_maps():
    kspace = simulate_interleaved_kspace(COIL_FRAMES, 0)
    maps = operators.mri(np.stack([kspace, kspace[:, ::-1]], axis=1), axes="TZCYX").coil_maps
    assert compute_relative_error(maps[1::2].abs(), maps[::2].flip(1).abs()) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": "TYX"}, "axes is 'TYX'"),
        ({"axes": "TCYX", "mask": np.ones((3, 32, 32))}, r"mask has shape \(3, 32, 32\)"),
        ({"axes": "TCYX", "mask": np.arange(4).reshape(4, 1, 1)}, r"no samples in the frames with the indices \[0\]"),
        ({"axes": "TCYX", "trajectory": np.ones((3, 32, 32, 2))}, r"\(4, 32, 32, 2\)"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        operators.mri(compute_centered_fft(COIL_FRAMES), **arguments)
