"""The joint solution of the frames along an axis T."""

import numpy as np
import pytest
import torch
from deepinv.physics import Denoising
from scipy import ndimage

from pnp_wne import operators, sample, simulation, solve
from pnp_wne.execution import _frame_windows
from tests.helpers import compute_psnr, compute_relative_error, generate_motion_kernel, load_photo

PHOTO = load_photo(96)[0, 0].double().numpy()
SIGMA = 0.1


def generate_frames(speed, frame_count=5, length=48):
    return simulation.generate_moving_sequence(PHOTO, (length, length), frame_count, speed, np.random.default_rng(0))


def add_noise(frames, sigma=SIGMA):
    return frames + sigma * np.random.default_rng(1).standard_normal(frames.shape)


def denoise_frames(y, axes="TYX", **options):
    return solve(Denoising(), y, axes=axes, sigma=SIGMA, **options).x


def measure_gain(operator, y, truth, **options):
    """Return the PSNR of the joint solution minus that of separate frames."""
    x, separate_x = (solve(operator, y, axes="TYX", temporal=temporal, **options).x for temporal in (None, False))
    return compute_psnr(x, truth) - compute_psnr(separate_x, truth)


FRAMES = generate_frames(0.5)
NOISY_FRAMES = add_noise(FRAMES)


def test_slow_motion_gains_under_gaussian_and_photon_noise():
    assert measure_gain(Denoising(), NOISY_FRAMES, FRAMES) > 2
    counts = np.random.default_rng(0).poisson(10 * FRAMES)
    assert measure_gain(Denoising(), counts, 10 * FRAMES) > 2


def test_deblurring_and_inpainting_gain():
    frames = generate_frames(0.5, length=32)
    kernel = generate_motion_kernel(7)[0].numpy()
    blurred = add_noise(ndimage.convolve(frames, kernel), 0.03)
    assert measure_gain(operators.blur(kernel[0]), blurred, frames, sigma=0.03) > 1
    masks = np.random.default_rng(0).random(frames.shape) < 0.3
    assert measure_gain(operators.inpainting(masks, "TYX"), masks * add_noise(frames, 0.01), frames, sigma=0.01) > 2


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param(np.stack([np.rot90(FRAMES[0], turns) for turns in range(4)]), id="unrelated"),
        pytest.param(generate_frames(12), id="fast"),
        pytest.param(np.concatenate([FRAMES[:2], 1 - FRAMES[2:].mT]), id="scene cut"),
        pytest.param(FRAMES * np.reshape([1, 1, 0, 1, 1], (5, 1, 1)), id="dark frame"),
    ],
)
def test_no_frame_is_worse_than_when_solved_alone(frames):
    y = add_noise(frames)
    for x, separate_x, truth in zip(denoise_frames(y), denoise_frames(y, temporal=False), frames, strict=True):
        assert compute_psnr(x, truth) > compute_psnr(separate_x, truth) - 0.1


def test_noise_that_all_frames_share_is_still_removed():
    truth = FRAMES[[0, 0, 0]]
    assert measure_gain(Denoising(), NOISY_FRAMES[[0, 0, 0]], truth, sigma=SIGMA) > -0.1


def test_transient_stays_in_its_frame():
    y = NOISY_FRAMES.copy()
    y[2, 20:25, 20:25] += 5 * SIGMA
    response = (denoise_frames(y) - denoise_frames(NOISY_FRAMES))[:, 20:25, 20:25].mean((1, 2)) / (5 * SIGMA)
    assert response[2] > 0.9
    assert abs(np.delete(response, 2)).max() < 0.05


def test_bleaching_and_the_time_course_of_a_region_are_preserved():
    frames = (0.3 + generate_frames(0)) * 0.85 ** np.arange(5)[:, None, None]
    frames[:, 10:26, 10:26] *= np.reshape([1, 1, 1.4, 1.2, 1], (5, 1, 1))
    x = denoise_frames(add_noise(frames))
    for region in (np.s_[:, 10:26, 10:26], np.s_[:, 30:]):
        np.testing.assert_allclose(x[region].mean((1, 2)), frames[region].mean((1, 2)), rtol=0.03)


def test_channels_and_other_axes_are_separate_sequences_in_any_units():
    y = NOISY_FRAMES[:3, :32, :32]
    sequences = np.stack([np.stack([y, 1e6 * y + 5]), np.stack([y.mT, y[::-1]])])
    x = solve(Denoising(), sequences.transpose(1, 2, 0, 3, 4), axes="CTPYX").x
    expected = solve(Denoising(), y, axes="TYX").x
    assert compute_relative_error(x[0, :, 0], expected) < 2e-3
    assert compute_relative_error((x[1, :, 0] - 5) / 1e6, expected) < 2e-3


def test_volumes_gain():
    volumes = np.stack([generate_frames(0.5, 3, 24), generate_frames(0.5, 3, 24).mT], axis=1)
    x, separate_x = (denoise_frames(add_noise(volumes), "TZYX", temporal=temporal) for temporal in (None, False))
    assert compute_psnr(x, volumes) > compute_psnr(separate_x, volumes) + 1


def test_tensor_batch_is_time_only_on_request():
    batch = torch.tensor(NOISY_FRAMES)[:, None]
    assert compute_relative_error(denoise_frames(batch, None, temporal=True)[:, 0], denoise_frames(NOISY_FRAMES)) < 1e-6
    assert compute_relative_error(denoise_frames(batch, None)[:, 0], denoise_frames(NOISY_FRAMES, "IYX")) < 1e-6
    with pytest.raises(ValueError, match="label its time axis T"):
        denoise_frames(NOISY_FRAMES, "IYX", temporal=True)


def test_samples_use_the_neighboring_frames():
    frames = generate_frames(0, 4, 24)
    joint, separate = (
        sample(Denoising(), add_noise(frames), axes="TYX", sigma=SIGMA, n=2, temporal=temporal)
        for temporal in (None, False)
    )
    assert compute_psnr(joint.mean, frames) > compute_psnr(separate.mean, frames) + 1.5
    assert joint.std.mean() < 0.85 * separate.std.mean()


def test_windows_match_the_whole_series(monkeypatch):
    frames = np.stack([generate_frames(0.3, 12, 24), generate_frames(0, 12, 24).mT], axis=1)
    y = add_noise(frames) * np.reshape([1, 2], (2, 1, 1))
    whole = solve(Denoising(), y, axes="TPYX")
    monkeypatch.setattr(_frame_windows, "MAX_FRAMES_PER_WINDOW", 10)
    windowed = solve(Denoising(), y, axes="TPYX")
    np.testing.assert_allclose(windowed.sigma, whole.sigma, rtol=1e-3)
    assert 0 < compute_relative_error(windowed.x, whole.x) < 0.03


@pytest.mark.parametrize("frame_size", [64**2, 512**2, 2048**2])
def test_window_length_does_not_grow_with_the_series(frame_size):
    for frame_count in (37, 370, 3700):
        spans = [window.input_window[0] for window in _frame_windows.compute_frame_windows(frame_count, frame_size)]
        assert max(span.stop - span.start for span in spans) <= max(8, min(36, 2**23 // frame_size))
