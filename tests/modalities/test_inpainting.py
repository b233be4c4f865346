"""Inpainting of 2-D images."""

import numpy as np
import pytest
from skimage.restoration import inpaint_biharmonic

from pnp_wne import operators, solve
from tests.helpers import compute_psnr, generate_mask, load_photo


def test_sparse_inpainting_preserves_observed_pixels_and_outperforms_biharmonic_interpolation():
    x = load_photo(128)[0, 0].numpy()
    observed_mask = generate_mask(128, 128, observed_fraction=0.1).bool().numpy()
    result = solve(operators.inpainting(observed_mask), x * observed_mask, sigma=0)
    assert int(result.iterations) <= 20
    np.testing.assert_allclose(result.x[observed_mask], x[observed_mask], atol=1e-6)
    assert compute_psnr(result.x, x) > compute_psnr(inpaint_biharmonic(x, ~observed_mask), x) + 0.5


@pytest.mark.parametrize("mask_dtype", [bool, np.uint8, np.float64])
def test_result_is_independent_of_the_mask_dtype_and_the_unobserved_values(mask_dtype):
    x = load_photo(32)[0, 0].numpy()
    mask = generate_mask(32, 32).numpy()
    expected = solve(operators.inpainting(mask), x * mask).x
    invalid_values = np.where(x > 0.5, np.nan, 1e30)
    y = np.where(mask, x, invalid_values).astype(np.float32)
    np.testing.assert_array_equal(solve(operators.inpainting((255 * mask).astype(mask_dtype)), y).x, expected)
