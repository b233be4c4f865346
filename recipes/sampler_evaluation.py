"""Inverse problems on validation images, and the scores of a posterior sampler on them."""

from pathlib import Path
from typing import NamedTuple

import corpus
import numpy as np
import torch
from deepinv import physics
from patch_dataset import PatchDataset
from torch import Tensor

from pnp_wne import operators, sample, simulation
from pnp_wne.samplers import KadkhodaieSimoncelli

# Height and width, in pixels.
_PATCH_SIZE = 64
_PATCH_COUNT = 6
_SAMPLE_COUNT = 3
# For images in [0, 1].
_NOISE_SIGMA = 0.01
_CPU = torch.device("cpu")


class ValidationProblem(NamedTuple):
    """A batch of measurements with their ground truth.

    Attributes:
        operator: The forward operator.
        y: The measurements.
        sigma: The true noise model, as `sample` takes it.
        ground_truth: The images, shape (B, C, H, W), cropped like the samples.
    """

    operator: physics.LinearPhysics
    y: Tensor
    sigma: float | operators.PoissonGaussian
    ground_truth: Tensor


class SamplerScore(NamedTuple):
    """The quality of posterior samples, averaged over a batch.

    Attributes:
        log_crps: The logarithm of the continuous ranked probability score, which the true posterior minimizes.
        calibration_ratio: The standard deviation of the samples divided by the RMS error of the posterior mean. It is
            1 for a calibrated sampler.
    """

    log_crps: float
    calibration_ratio: float


def _draw_high_contrast_patches(images: list[Tensor], rng: np.random.Generator) -> Tensor:
    """Draw twice the required patches and return the half with more contrast, since flat ones are uninformative."""
    candidates = PatchDataset(images).draw_patches(2 * _PATCH_COUNT, _PATCH_SIZE, rng).exposures[0]
    return candidates[candidates.std((1, 2, 3)).argsort()[_PATCH_COUNT:]]


def _draw_noise_like(y: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw standard normal noise with the shape and type of `y`, directly from the NumPy generator."""
    return torch.from_numpy(rng.standard_normal(y.shape)).to(y)


def _build_inpainting_problem(x: Tensor, rng: np.random.Generator) -> ValidationProblem:
    """Observe 20% of the pixels of `x`, without noise."""
    operator = operators.inpainting(torch.from_numpy(rng.random(x.shape) < 0.2))
    return ValidationProblem(operator=operator, y=operator.A(x), sigma=0.0, ground_truth=x)


def _build_deblurring_problem(x: Tensor, rng: np.random.Generator) -> ValidationProblem:
    """Blur each patch of `x` with a different motion kernel, and add Gaussian noise."""
    kernels = np.stack([simulation.generate_motion_kernel(15, rng) for _ in x], dtype=np.float32)
    operator = operators.blur(torch.from_numpy(kernels)[:, None])
    blurred = operator.A(x)
    y = blurred + _NOISE_SIGMA * _draw_noise_like(blurred, rng)
    return ValidationProblem(operator=operator, y=y, sigma=_NOISE_SIGMA, ground_truth=operator.crop(x))


def _build_microscopy_problem(x: Tensor, rng: np.random.Generator) -> ValidationProblem:
    """Blur `x` with an Airy pattern, and count up to 50 photons per pixel with a read noise of one photon."""
    intensity = 50 * x
    operator = operators.blur(torch.from_numpy(simulation.build_airy_kernel(3.5)).float()[None, None])
    counts = torch.from_numpy(rng.poisson(operator.A(intensity).relu())).float()
    return ValidationProblem(
        operator=operator,
        y=counts + _draw_noise_like(counts, rng),
        sigma=operators.PoissonGaussian(gain=1, read=1, offset=0),
        ground_truth=operator.crop(intensity),
    )


def _build_mri_problem(magnitude: Tensor, rng: np.random.Generator) -> ValidationProblem:
    """Give `magnitude` a smooth phase, and sample it with four coils at fourfold acceleration."""
    shape = (_PATCH_SIZE, _PATCH_SIZE)
    phases = np.stack([simulation.generate_smooth_field(shape, 2, rng) for _ in magnitude])
    phase = torch.from_numpy(phases).float()[:, None]
    x = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=1)
    mask = torch.from_numpy(simulation.build_line_mask(shape, 4, 12))
    coil_maps = torch.from_numpy(simulation.generate_coil_maps(4, shape, rng))
    operator = physics.MultiCoilMRI(mask.float(), coil_maps, img_size=shape)
    kspace = operator.A(x)
    y = kspace + _NOISE_SIGMA * _draw_noise_like(kspace, rng) * mask
    return ValidationProblem(operator=operator, y=y, sigma=_NOISE_SIGMA, ground_truth=x)


def build_validation_problems(directory: Path) -> list[ValidationProblem]:
    """Build an inpainting, a deblurring, a microscopy and an MRI problem from images that no prior was trained on.

    Args:
        directory: The data directory that `corpus` reads.

    Returns:
        The four problems, which are the same at every call.
    """
    rng = np.random.default_rng(0)
    photographs = corpus.load_photographs(directory, is_color=False, device=_CPU, zooms=(0.7,)).validation
    micrographs = corpus.load_micrographs(directory).validation
    slices = [image for image in corpus.load_mri_slices(directory, _CPU).validation if min(image.shape[1:]) == 140]
    photograph_patches = _draw_high_contrast_patches(photographs, rng)
    return [
        _build_inpainting_problem(photograph_patches, rng),
        _build_deblurring_problem(photograph_patches, rng),
        _build_microscopy_problem(_draw_high_contrast_patches(micrographs, rng), rng),
        _build_mri_problem(_draw_high_contrast_patches(slices, rng), rng),
    ]


def score_sampler(method: KadkhodaieSimoncelli, problem: ValidationProblem) -> SamplerScore:
    """Draw three uncalibrated samples for each image, and score them against the ground truth.

    The CRPS of a pixel is `E|X - truth| - E|X - X'| / 2` for independent samples `X` and `X'`.

    Args:
        method: The sampler.
        problem: The measurements and their ground truth.

    Returns:
        The scores, from estimators that are corrected for the small number of samples.
    """
    result = sample(problem.operator, problem.y, n=_SAMPLE_COUNT, sigma=problem.sigma, method=method, calibrate=False)
    samples = result.samples
    image_axes = (1, 2, 3)
    pair_count = _SAMPLE_COUNT * (_SAMPLE_COUNT - 1)
    absolute_error = (samples - problem.ground_truth).abs().mean(0)
    crps = absolute_error - (samples - samples[:, None]).abs().sum((0, 1)) / (2 * pair_count)
    variance = samples.var(0).mean(image_axes)
    squared_error = (samples.mean(0) - problem.ground_truth).square().mean(image_axes) - variance / _SAMPLE_COUNT
    return SamplerScore(
        log_crps=float(crps.mean(image_axes).log().mean()),
        calibration_ratio=float((variance / squared_error).sqrt().mean()),
    )
