import torch

from pnp_wne import operators
from pnp_wne.operators.noise._kernel_error import compute_kernel_error_map, estimate_kernel_error_variance
from tests.helpers import add_noise, generate_motion_kernel, load_photo, randn

KERNEL = generate_motion_kernel(15)
BLUR = operators.blur(KERNEL)


def test_kernel_error_variance_exceeds_noise_only_for_perturbed_kernel():
    sigma = 0.001
    y = add_noise(BLUR.A(load_photo(200)), sigma)[0]
    variances = torch.full_like(y, sigma**2)
    perturbed_kernel = KERNEL * (1 + 0.4 * randn(15, 15)).relu()
    perturbed_kernel /= perturbed_kernel.sum()
    assert estimate_kernel_error_variance(y, KERNEL[0], False, variances, None, torch.ones_like(y)) < 0.1 * sigma**2
    assert estimate_kernel_error_variance(y, perturbed_kernel[0], False, variances, None, torch.ones_like(y)) > sigma**2


def test_kernel_error_map_is_uniform_for_photograph():
    assert compute_kernel_error_map(BLUR.A(load_photo(96))[0], KERNEL[0]) == 1


def test_kernel_error_map_is_concentrated_around_point_source():
    x = torch.zeros(1, 1, 110, 110)
    x[..., 37, 67] = 1
    error_map = compute_kernel_error_map(BLUR.A(x)[0], KERNEL[0])
    torch.testing.assert_close(error_map.mean(), torch.tensor(1.0))
    assert error_map[:, 14:47, 44:77].sum() > 0.999 * error_map.sum()
