"""Files with an axis T."""

import h5py
import numpy as np
import tifffile
from deepinv.physics import Denoising

from pnp_wne import solve
from pnp_wne.execution import _frame_windows
from tests.api.test_time_series import add_noise, generate_frames
from tests.cli.helpers import run_command
from tests.helpers import compute_psnr, compute_relative_error

FRAMES = generate_frames(0.3, 9, 24)


def test_each_channel_is_solved_in_the_windows_of_solve(monkeypatch, capsys):
    monkeypatch.setattr(_frame_windows, "MAX_FRAMES_PER_WINDOW", 8)
    y = add_noise(np.stack([FRAMES, 2 * FRAMES.mT], axis=1)).astype(np.float32)
    np.save("a.npy", y)
    assert run_command("denoise a.npy --axes TCYX -o b.h5 --report") == 0
    assert "T solved together" in capsys.readouterr().out
    expected = solve(Denoising(), y[:, 1], axes="TYX")
    with h5py.File("b.h5") as file:
        assert compute_relative_error(file["x"][:, 1], expected.x) < 1e-4
        np.testing.assert_allclose(file["sigma"][1::2], expected.sigma, rtol=1e-4)


def test_no_temporal_solves_each_frame_alone():
    y = add_noise(FRAMES[:2]).astype(np.float32)
    np.save("a.npy", y)
    assert run_command("denoise a.npy --axes TYX --no-temporal -o b.npy") == 0
    np.testing.assert_array_equal(np.load("b.npy")[1], solve(Denoising(), y[1]).x)


def test_each_frame_is_inpainted_under_its_own_mask():
    masks = np.random.default_rng(0).random(FRAMES[:3].shape) < 0.5
    tifffile.imwrite("mask.tif", np.uint8(255 * masks), photometric="minisblack")
    np.save("a.npy", np.float32(masks * FRAMES[:3]))
    assert run_command("inpaint a.npy --axes TYX --mask mask.tif -o b.npy") == 0
    assert compute_psnr(np.load("b.npy"), FRAMES[:3]) > 30
