import torch
from scipy import ndimage
from torch.fft import irfft2, rfft2

from pnp_wne.operators import compute_transfer_function, update_kernel
from tests.helpers import add_noise, compute_relative_error, generate_asymmetric_kernel, generate_motion_kernel, randn


def convolve_periodic(x, kernel):
    size = x.shape[-2:]
    return irfft2(rfft2(x) * compute_transfer_function(kernel, size), size)


def test_transfer_function_gives_periodic_convolution():
    x = randn(12, 15)
    kernel = generate_asymmetric_kernel(3, 5)[0, 0]
    expected = torch.tensor(ndimage.convolve(x.numpy(), kernel.numpy(), mode="wrap"))
    torch.testing.assert_close(convolve_periodic(x, kernel), expected)


def test_kernel_updates_converge_for_known_scene():
    x = randn(1, 96, 96, seed=1)
    true_kernel = generate_motion_kernel(9)[0, 0]
    y = add_noise(convolve_periodic(x, true_kernel), 0.01)
    kernel = torch.full((9, 9), 1 / 81)
    for _ in range(8):
        kernel = update_kernel(y, x, convolve_periodic(x, kernel), kernel, 0.01**2, 0)
    assert kernel.min() >= 0
    torch.testing.assert_close(kernel.sum(), torch.tensor(1.0))
    assert compute_relative_error(kernel, true_kernel) < 0.05
