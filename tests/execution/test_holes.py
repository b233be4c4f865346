"""Large images that are inpainted only in the patches around their holes."""

import numpy as np
import pytest

from pnp_wne import operators, solve
from pnp_wne.execution import _holes
from tests.helpers import compute_psnr, load_photo, randn


@pytest.mark.parametrize(("true_sigma", "sigma"), [(0, 0), (0.02, None)], ids=["noiseless", "estimated noise"])
def test_inpainting_in_patches_is_as_accurate_as_on_the_whole_image(true_sigma, sigma, monkeypatch):
    x = load_photo(144, is_rgb=True).repeat(1, 1, 1, 2)[0].permute(1, 2, 0).numpy()
    hole_mask = np.zeros(x.shape[:2], bool)
    hole_mask[:3, 100:140] = True
    hole_mask[70:74, 250:] = True
    observed_mask = ~hole_mask
    operator = operators.inpainting(observed_mask)
    y = (x + true_sigma * randn(*x.shape).numpy()) * observed_mask[..., None]
    whole_image_x = solve(operator, y, sigma=sigma).x

    monkeypatch.setattr(_holes, "MIN_PIXEL_COUNT", 1000)
    result = solve(operator, y, sigma=sigma)
    assert not np.array_equal(result.x, whole_image_x)
    assert compute_psnr(result.x[hole_mask], x[hole_mask]) > compute_psnr(whole_image_x[hole_mask], x[hole_mask]) - 0.7
    if true_sigma == 0:
        assert np.array_equal(result.x[observed_mask], y[observed_mask])
    else:
        assert compute_psnr(result.x, x) > compute_psnr(whole_image_x, x) - 0.2
    assert result.converged
    assert result.doubts == ()
    assert result.residuals.shape == (result.iterations,)
