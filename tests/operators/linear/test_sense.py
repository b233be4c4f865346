import numpy as np
import pytest
from skimage import data, transform

from pnp_wne import operators, solve
from tests.helpers import compute_psnr, compute_relative_error, simulate_kspace


def load_phantom(height, width):
    return transform.resize(data.shepp_logan_phantom(), (height, width), anti_aliasing=True)


@pytest.mark.parametrize(("coil_count", "size"), [(1, (64, 64)), (1, (63, 57)), (6, (64, 64)), (6, (61, 55))])
def test_mri_solve_exceeds_zero_filling_and_is_equivariant_to_complex_scale(coil_count, size):
    image = load_phantom(*size)
    kspace = simulate_kspace(image * np.exp(1j * np.linspace(0, 2, size[1])), coil_count, 3, sigma=0.003)
    zero_filled = np.linalg.norm(np.fft.fftshift(np.fft.ifft2(kspace, norm="ortho"), (1, 2)), axis=0)
    x = solve(operators.mri(kspace), kspace).x
    assert x.shape == size
    assert compute_psnr(abs(x), image) > compute_psnr(zero_filled, image) + 3
    scaled_kspace = (kspace * 3e-8 * np.exp(2j)).astype(np.complex64)
    assert compute_relative_error(solve(operators.mri(scaled_kspace), scaled_kspace).x / (3e-8 * np.exp(2j)), x) < 1e-3


def test_mri_solve_preserves_phase():
    image = load_phantom(64, 64) * np.exp(1j * np.linspace(0, 3, 64))
    (kspace,) = simulate_kspace(image, 1, 1)
    assert compute_relative_error(solve(operators.mri(kspace), kspace, sigma=0).x, image) < 1e-3


def test_mri_solve_ignores_nan_at_unsampled_positions():
    kspace = simulate_kspace(load_phantom(48, 48), 4, sigma=0.003)
    kspace_with_nan = np.where(kspace == 0, np.nan, kspace)
    np.testing.assert_array_equal(
        solve(operators.mri(kspace_with_nan), kspace_with_nan).x, solve(operators.mri(kspace), kspace).x
    )
