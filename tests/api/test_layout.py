"""The array conventions of `y`, `start` and `Result`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import operators, sample, samplers, solve
from tests.helpers import compute_psnr, compute_relative_error, load_photo, simulate_problem
from tests.modalities.volume_data import simulate_photon_counts


class InitialImageMethod(samplers.Method):
    """Stops after one step that leaves the initial image unchanged."""

    def begin(self, task):
        all_true = task.per_image(1).bool()
        return samplers.State(x=task.start, residuals=task.per_image(0), done=~all_true, settled=all_true)

    def step(self, task, state, index):
        return replace(state, done=state.settled)


def test_numpy_images_follow_the_scikit_image_layout():
    rgb = (255 * load_photo(30, is_rgb=True))[0].permute(1, 2, 0)[:, :27].byte().numpy()
    assert solve(operators.downsampling(3), rgb).x.shape == (90, 81, 3)
    assert solve(operators.demosaicing("GBRG"), rgb[..., 0]).x.shape == (30, 27, 3)
    assert solve(physics.Denoising(), np.dstack([rgb, rgb[..., :2]])).x.shape == (30, 27, 5)

    result = solve(operators.blur([[1, 2, 1]]), rgb[::-1, :, 0].astype(">u2"))
    assert result.x.shape == (30, 27)
    assert result.x.dtype == np.float32
    assert np.ndim(result.sigma) == 0


@pytest.mark.parametrize(
    ("shape", "axes"), [((8, 32, 32), None), ((2, 8, 32, 32), None), ((8, 32, 32), "YX"), ((8, 32, 32), "ZZX")]
)
def test_ambiguous_shape_or_invalid_axes_raises_an_error_that_names_axes(shape, axes):
    with pytest.raises(ValueError, match="axes"):
        solve(physics.Denoising(), np.ones(shape), axes=axes)


def test_named_axes_give_each_channel_its_psf_and_solve_time_points_separately():
    psfs = np.stack([operators.psf(sigma=(1, width, width), shape=(5, 7, 7)) for width in (0.8, 1.6)])
    operator = operators.blur(psfs, "CZYX")
    first_frame = np.stack([simulate_photon_counts(psf)[:4, :20, :20] for psf in psfs], axis=1)
    y = np.stack([first_frame, 50 * first_frame])
    result = solve(operator, y, axes="TZCYX")

    single_volume_x = solve(operators.blur(psfs[1]), y[1, :, 1]).x
    assert compute_relative_error(result.x[1, :, 1], single_volume_x) < 3e-3
    assert result.sigma[1] == pytest.approx(50 * result.sigma[0], rel=1e-3)
    specified_noise_x = solve(operator, y, axes="TZCYX", sigma=result.noise).x
    assert compute_relative_error(specified_noise_x, result.x) < 3e-3


@pytest.mark.parametrize(
    ("function", "image_field", "min_improvement"),
    [(solve, "x", 2), (partial(sample, n=4), "mean", 0.5)],
    ids=["solve", "sample"],
)
def test_accurate_start_improves_a_large_hole(function, image_field, min_improvement):
    x = 1000 + 200 * load_photo(48)[0, 0].numpy()
    observed_mask = np.ones((48, 48), bool)
    observed_mask[8:40, 8:40] = False

    def compute_psnr_with_start(start):
        result = function(operators.inpainting(observed_mask), x * observed_mask, sigma=0, start=start)
        return compute_psnr(getattr(result, image_field), x)

    assert compute_psnr_with_start(x) > compute_psnr_with_start(None) + min_improvement


@pytest.mark.parametrize("name", ["open blur", "open downsampling", "mosaic", "coils", "plain coils"])
def test_result_is_accepted_as_start_without_change(name):
    operator, y, _ = simulate_problem(name, 32)
    start = solve(operator, y).x
    iterates = []
    solve(operator, y, start=start, method=InitialImageMethod(), callback=lambda _, x: iterates.append(x))
    torch.testing.assert_close(iterates[0], start)
