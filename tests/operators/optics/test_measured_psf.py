import numpy as np
import pytest
from scipy import ndimage, signal

from pnp_wne import operators, simulation, solve
from pnp_wne.operators.optics import preprocess_psf
from tests.helpers import add_noise, compute_psnr, compute_relative_error, load_photo

AIRY_KERNEL = simulation.build_airy_kernel(3.5)
AIRY_BLUR = operators.blur(AIRY_KERNEL)
BLURRED = add_noise(AIRY_BLUR.A(load_photo(128)), 0.01)
TRUTH = AIRY_BLUR.crop(load_photo(128))


def simulate_measured_kernels():
    rng = np.random.default_rng(0)
    bead = np.pad(2000 * AIRY_KERNEL / AIRY_KERNEL.max(), 4)
    return {
        "noisy bead": rng.poisson(bead + 100),
        "noiseless bead": bead + 100,
        "background subtracted": rng.poisson(bead + 100) - 100.0,
        "off center": rng.poisson(np.roll(bead, (3, -4), (0, 1)) + 100),
        "fft order": np.fft.ifftshift(bead),
    }


def list_exact_kernels():
    rng = np.random.default_rng(0)
    return [
        *(simulation.generate_motion_kernel(size, rng) for size in range(7, 32, 2) for _ in range(3)),
        *(simulation.build_gaussian_kernel(sigma, sigma, 0, size) for sigma in (0.5, 1.6, 4) for size in (5, 9, 25)),
        np.ones((9, 9)),
        np.eye(9),
        np.array([[1.0, 0, 0, 0, 1]]),
        np.roll(np.pad(AIRY_KERNEL, 4), 3, 0),
        simulation.build_disk_kernel(4),
        AIRY_KERNEL,
        np.pad([[1.0]], (0, 8)),
        rng.random((9, 9)),
        operators.psf(1.2, 0.5, (0.2, 0.1, 0.1), shape=(21, 15, 21)),
    ]


def crop_core(kernel):
    row = kernel.shape[0] // 2
    column = kernel.shape[1] // 2
    return kernel[row - 4 : row + 5, column - 4 : column + 5]


MEASURED_KERNELS = simulate_measured_kernels()


@pytest.fixture(scope="module")
def exact_kernel_psnr():
    return compute_psnr(solve(AIRY_BLUR, BLURRED).x, TRUTH)


@pytest.mark.parametrize("name", MEASURED_KERNELS)
def test_preprocessing_recovers_centered_kernel(name):
    kernel = preprocess_psf(MEASURED_KERNELS[name].astype(float))
    assert compute_relative_error(crop_core(kernel / kernel.sum()), crop_core(AIRY_KERNEL)) < 0.1


@pytest.mark.parametrize("name", MEASURED_KERNELS)
def test_deblurring_with_measured_kernel_matches_exact_kernel(name, exact_kernel_psnr):
    result = solve(operators.blur(MEASURED_KERNELS[name]), BLURRED)
    assert compute_psnr(result.x, TRUTH) > exact_kernel_psnr - 0.7


@pytest.mark.parametrize("kernel", list_exact_kernels())
def test_exact_kernel_is_only_normalized(kernel):
    np.testing.assert_allclose(operators.blur(kernel).filter[0, 0].numpy(), kernel / kernel.sum(), atol=1e-6)


@pytest.mark.parametrize("kernel_spacing", [(0.05, 0.04, 0.04), (0.3, 0.13, 0.13)])
def test_kernel_is_resampled_to_image_spacing(kernel_spacing):
    widths = (0.5, 0.2, 0.2)
    image_spacing = (0.2, 0.1, 0.1)
    operator = operators.blur(operators.psf(sigma=widths, spacing=kernel_spacing), "ZYX", kernel_spacing)
    kernel = operators.bind_operator_axes(operator, None, image_spacing).filter[0, 0].numpy()
    expected = operators.psf(sigma=widths, spacing=image_spacing, shape=kernel.shape)
    assert compute_relative_error(kernel, expected) < 0.03


def simulate_beads(bead, shape, positions, heights):
    """Place copies of a centered `bead` at subpixel `positions` of an image of `shape`."""
    canvas = np.zeros(shape)
    canvas[tuple(map(slice, bead.shape))] = bead / bead.max()
    shifts = np.subtract(positions, np.array(bead.shape) // 2)
    return sum(height * ndimage.shift(canvas, shift) for shift, height in zip(shifts, heights, strict=True)).clip(0)


def compute_centered_error(kernel, expected):
    """Compare two kernels of unit sum, aligned at their origins."""
    radii = np.maximum(kernel.shape, expected.shape) // 2
    padded = [np.pad(array, (radii - np.array(array.shape) // 2)[:, None]) for array in (kernel, expected)]
    return compute_relative_error(padded[0] / kernel.sum(), padded[1] / expected.sum())


@pytest.mark.parametrize("background", [100, 0.5, None], ids=["offset", "photon counts", "noiseless"])
def test_beads_of_a_stack_are_centered_and_averaged(background):
    psf = operators.psf(1.2, 0.5, (0.25, 0.1, 0.1), shape=(13, 25, 25))
    positions = [(7.4, 18.3, 20.6), (10.8, 22.5, 58.2), (6.1, 55.7, 17.4), (9.5, 60.2, 61.9)]
    stack = simulate_beads(psf, (18, 80, 80), positions, [3000, 2400, 2700, 1900])
    if background is not None:
        stack = np.random.default_rng(0).poisson(stack + background)
    assert compute_centered_error(operators.blur(stack).filter[0, 0].numpy(), psf) < 0.12


def test_cluster_hot_pixel_and_cropped_bead_do_not_distort_the_mean_bead():
    positions = [(20.3, 20.6), (22.5, 70.2), (65.7, 17.4), (97.6, 50.1), (60, 60), (62, 63)]
    image = simulate_beads(AIRY_KERNEL, (100, 100), positions, [2000, 1700, 2200, 2000, 2500, 2500])
    image = np.random.default_rng(0).poisson(image + 100)
    image[40, 90] = 60000
    assert compute_centered_error(preprocess_psf(image.astype(float)), AIRY_KERNEL) < 0.1


def test_photographed_motion_trail_is_not_split_into_beads():
    for seed in range(8):
        trail = simulation.generate_motion_kernel(25, np.random.default_rng(seed))
        image = np.random.default_rng(0).poisson(np.pad(3000 * trail / trail.max(), 8) + 100)
        kernel = preprocess_psf(image.astype(float))
        assert signal.correlate(kernel, trail).max() > 0.97 * np.linalg.norm(kernel) * np.linalg.norm(trail)
