"""Deterministic images, operators and metrics that several test modules share."""

import numpy as np
import pytest
import torch
from deepinv import physics
from deepinv.utils import TensorList
from skimage import data, transform

from pnp_wne import operators, simulation
from pnp_wne.api import parse_problem
from pnp_wne.modalities import select_modality
from pnp_wne.planning import SolveOptions, analyze_measurement, normalize_simulated_problem, plan_problem

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def load_photo(length=64, is_rgb=False):
    """Return a crop of a scikit-image photograph with values in [0, 1], shape (1, 3 or 1, length, length)."""
    crop = data.astronaut()[:256, 100:356] if is_rgb else data.camera()[60:316, 130:386, None]
    resized = transform.resize(crop, (length, length), anti_aliasing=True)
    return torch.tensor(resized).permute(2, 0, 1)[None].float().contiguous()


def randn(*shape, seed=0, dtype=torch.float32):
    """Draw standard normal values without using the global generator."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def add_noise(y, sigma, seed=0):
    """Add white Gaussian noise to a tensor, or independently to each tensor of a `TensorList`."""
    if isinstance(y, TensorList):
        return TensorList([add_noise(tensor, sigma, seed + index) for index, tensor in enumerate(y)])
    return y + sigma * randn(*y.shape, seed=seed)


def generate_mask(*shape, observed_fraction=0.5, seed=0):
    """Draw a float mask whose entries are 1 with probability `observed_fraction`, and otherwise 0."""
    # The offset keeps the mask independent of noise that is drawn with the same seed.
    generator = torch.Generator().manual_seed(1000 + seed)
    return (torch.rand(*shape, generator=generator) < observed_fraction).float()


def generate_motion_kernel(length=9, seed=0):
    """Draw a motion blur kernel of shape (1, 1, length, length)."""
    kernel = simulation.generate_motion_kernel(length, np.random.default_rng(seed))
    return torch.tensor(kernel).float()[None, None]


def generate_asymmetric_kernel(height, width):
    """Draw a positive kernel of unit sum, shape (1, 1, height, width), on which a flip or a shift is detectable."""
    kernel = randn(1, 1, height, width, seed=5).abs() + 0.1
    return kernel / kernel.sum()


def compute_psnr(x, truth):
    """Compute the PSNR in dB of a real or complex array or tensor, for a peak value of 1."""
    error = torch.as_tensor(x) - torch.as_tensor(truth)
    return float(-10 * error.abs().square().mean().log10())


def compute_relative_error(x, truth):
    """Compute `|x - truth| / |truth|` in the Euclidean norm."""
    x = torch.as_tensor(x)
    truth = torch.as_tensor(truth)
    return float((x - truth).abs().double().norm() / truth.abs().double().norm())


def simulate_kspace(image, coil_count, acceleration=2, calibration_width=16, sigma=0.0):
    """Simulate an undersampled Cartesian MRI scan.

    Args:
        image: A real or complex array of shape (H, W).
        coil_count: Number of receive coils.
        acceleration: The acceleration factor: the stride between the sampled lines.
        calibration_width: Number of fully sampled lines at the center of k-space.
        sigma: Standard deviation of the real and of the imaginary component of the noise.

    Returns:
        Complex k-space of shape (coil_count, H, W), which is zero where it was not sampled.
    """
    rng = np.random.default_rng(0)
    coil_maps = simulation.generate_coil_maps(coil_count, image.shape, rng) if coil_count > 1 else np.ones((1, 1, 1))
    coil_images = np.fft.ifftshift(coil_maps * image, (1, 2))
    kspace = np.fft.fftshift(np.fft.fft2(coil_images, norm="ortho"), (1, 2))
    noise = rng.standard_normal(kspace.shape) + 1j * rng.standard_normal(kspace.shape)
    line_mask = simulation.build_line_mask(image.shape, acceleration, calibration_width)
    return ((kspace + sigma * noise) * line_mask).astype(np.complex64)


def wrap_as_generic(operator):
    """Express `operator` as a plain `LinearPhysics` of two functions, so that its class selects no fast path."""
    return physics.LinearPhysics(A=lambda x, **_: operator.A(x), A_adjoint=lambda y, **_: operator.A_adjoint(y))


def list_test_operators(height, width):
    """Map the name of each test operator to a function that builds it, and to the channel count of its images."""
    shape = (1, height, width)
    line_mask = torch.tensor(simulation.build_line_mask((height, width), 2, height // 3)).float()
    coil_maps = torch.tensor(simulation.generate_coil_maps(3, (height, width), np.random.default_rng(0)))
    return {
        "denoising": (physics.Denoising, 1),
        "inpainting": (lambda: physics.Inpainting(shape, generate_mask(*shape)), 1),
        "gain": (lambda: physics.Inpainting(shape, generate_mask(*shape) * (1 + generate_mask(*shape, seed=1))), 1),
        "periodic blur": (lambda: physics.BlurFFT(shape, generate_asymmetric_kernel(3, 4)), 1),
        "circular blur": (lambda: physics.Blur(generate_asymmetric_kernel(4, 3), "circular"), 1),
        "open blur": (lambda: operators.blur(generate_asymmetric_kernel(4, 5)), 1),
        "reflected blur": (lambda: physics.Blur(generate_asymmetric_kernel(3, 4), "reflect"), 1),
        "replicated row blur": (lambda: physics.Blur(generate_asymmetric_kernel(1, 5), "replicate"), 1),
        "zero-padded blur": (lambda: physics.Blur(generate_asymmetric_kernel(3, 3), "constant"), 1),
        "periodic downsampling": (lambda: physics.Downsampling(shape, "bilinear", 2), 1),
        "decimation": (lambda: physics.Downsampling(shape, None, 2), 1),
        "open downsampling": (lambda: operators.downsampling(2), 1),
        "mosaic": (operators.demosaicing, 3),
        "mri": (lambda: physics.MRI(line_mask, img_size=(height, width)), 2),
        "coils": (lambda: physics.MultiCoilMRI(line_mask, coil_maps, img_size=(height, width)), 2),
        "composed": (
            lambda: physics.compose(
                physics.BlurFFT(shape, generate_asymmetric_kernel(3, 3)),
                physics.Inpainting(shape, generate_mask(*shape)),
            ),
            1,
        ),
        "plain coils": (
            lambda: wrap_as_generic(physics.MultiCoilMRI(line_mask, coil_maps, img_size=(height, width))),
            2,
        ),
        "stacked": (
            lambda: physics.stack(
                physics.BlurFFT(shape, generate_asymmetric_kernel(3, 3)),
                physics.Inpainting(shape, generate_mask(*shape)),
            ),
            1,
        ),
    }


OPERATOR_NAMES = list(list_test_operators(16, 16))


def simulate_problem(name, length=48, sigma=0.02):
    """Measure a photograph with one of the test operators.

    Args:
        name: A member of `OPERATOR_NAMES`.
        length: Height and width of the image, in pixels.
        sigma: Standard deviation of the white Gaussian noise.

    Returns:
        The operator, the noisy measurement, and the true image on the operator's whole domain.
    """
    build_operator, channel_count = list_test_operators(length, length)[name]
    x = load_photo(length, is_rgb=channel_count == 3)
    if channel_count == 2:
        # The real and imaginary components of an image with a constant phase.
        x = torch.cat([0.8 * x, 0.6 * x], 1)
    operator = build_operator()
    return operator, add_noise(operator.A(x), sigma), x


def build_test_plan(name, method="auto", denoiser=None, length=24, sigma=0.02, **options):
    """Return the CPU plan for `simulate_problem(name, length, sigma)`, with the true `sigma` specified."""
    operator, y, _ = simulate_problem(name, length, sigma)
    return plan_solve(operator, y, denoiser, method=method, sigma=sigma, **options)


def plan_solve(operator, y, denoiser=None, **options):
    """Return the plan that `solve` would execute on the CPU."""
    problem, _ = parse_problem(operator, y, denoiser, SolveOptions(device="cpu", **options))
    return plan_problem(problem)[0]


def normalize_test_problem(operator, y, dtype=torch.float32):
    """Return the `NormalizedProblem` on the operator's whole domain."""
    return normalize_simulated_problem(operator, y, CPU, dtype)[1]


def build_white_fidelity(problem, sigma=0.02, is_annealed=False):
    """Return the data term of a `NormalizedProblem` under white noise of the normalized level `sigma`."""
    modality = select_modality(problem.operator)
    noise = operators.NoiseEstimate(operators.WhiteNoise(torch.full_like(problem.scale, sigma)))
    return modality.build_fidelity(analyze_measurement(modality, problem, noise, is_annealed=is_annealed))
