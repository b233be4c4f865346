"""Simulated 3-D specimens and microscopes, and the loss of deconvolving them with an unrolled solver."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor

from pnp_wne import WNE, operators, simulation
from pnp_wne.api import parse_problem
from pnp_wne.operators import PoissonGaussian
from pnp_wne.planning import SolveOptions, plan_problem
from pnp_wne.runtime import use_mixed_precision
from pnp_wne.simulation import FloatArray, draw_log_uniform

# (Z, Y, X), in voxels.
TRAINING_VOLUME_SHAPE = (16, 24, 24)

# The specimen extends this many voxels beyond the field of view on every side.
_MARGIN = 12
_FIELD_OF_VIEW = (slice(_MARGIN, -_MARGIN),) * 3
# A specimen with a lower standard deviation in the field of view is nearly empty, and is drawn again.
_MIN_SPECIMEN_STD = 0.015
_WIRE_PROBABILITY = 0.3
# Computing a PSF is slow, so training uses a fixed set of this many microscopes.
_MICROSCOPE_COUNT = 24


class Microscope(NamedTuple):
    """The optics and the sampling of a simulated microscope.

    Attributes:
        psf: The point spread function, shape (Z, Y, X).
        anisotropy: The axial voxel size divided by the lateral one.
    """

    psf: FloatArray
    anisotropy: float


class SimulatedVolume(NamedTuple):
    """A measured volume and its ground truth, both in photons and of shape (Z, Y, X).

    Attributes:
        y: The blurred and noisy volume.
        ground_truth: The specimen within the field of view.
        noise_model: The true noise model of `y`.
    """

    y: FloatArray
    ground_truth: FloatArray
    noise_model: PoissonGaussian


def draw_microscope(rng: np.random.Generator) -> Microscope:
    """Draw a microscope from `rng`, with a Gaussian (12%), confocal (30%) or widefield (58%) PSF."""
    anisotropy = draw_log_uniform(1, 3.5, rng)
    selector = rng.random()
    if selector < 0.12:
        lateral_std = rng.uniform(0.8, 2.2)
        axial_std = lateral_std * rng.uniform(1.5, 3.5) / anisotropy
        return Microscope(psf=operators.psf(sigma=(axial_std, lateral_std, lateral_std)), anisotropy=anisotropy)
    numerical_aperture = rng.uniform(0.8, 1.45)
    # In wavelengths.
    pixel_size = rng.uniform(0.1, 0.3) / numerical_aperture
    spacing = (anisotropy * pixel_size, pixel_size, pixel_size)
    if selector < 0.42:
        psf = operators.psf(numerical_aperture, 1, spacing, kind="confocal")
    else:
        slice_count = 2 * int(rng.integers(8, 18)) + 1
        psf = operators.psf(numerical_aperture, 1, spacing, kind="widefield", shape=(slice_count, 41, 41))
    return Microscope(psf=psf, anisotropy=anisotropy)


@functools.cache
def _get_microscope(index: int) -> Microscope:
    """Return the microscope with this index in the fixed set, computing it on first use."""
    return draw_microscope(np.random.default_rng([0, index]))


def _generate_scene(shape: tuple[int, ...], anisotropy: float, rng: np.random.Generator) -> FloatArray:
    """Generate a specimen of `shape` plus the margins. In 35% of scenes it ends axially inside the field of view."""
    scene = np.zeros([length + 2 * _MARGIN for length in shape])
    while scene[_FIELD_OF_VIEW].std() < _MIN_SPECIMEN_STD:
        scene = simulation.generate_specimen(scene.shape, min(anisotropy, rng.uniform(1, 2.5)), rng)
        if rng.random() < _WIRE_PROBABILITY:
            scene = simulation.generate_wires(scene.shape, rng)
    if rng.random() < 0.35:
        axial_window = np.zeros(len(scene))
        axial_window[_MARGIN + 3 : -_MARGIN - 3] = 1
        scene = scene * ndimage.gaussian_filter1d(axial_window, 1)[:, None, None]
    return scene


def simulate_volume(microscope: Microscope, shape: tuple[int, ...], rng: np.random.Generator) -> SimulatedVolume:
    """Image a random specimen, with a peak of 5 to 5000 photons and a read noise of up to 3.

    Args:
        microscope: Supplies the PSF.
        shape: The field of view (Z, Y, X), in voxels.
        rng: The source of the specimen and the noise.

    Returns:
        The measurement and its ground truth.
    """
    scene = _generate_scene(shape, microscope.anisotropy, rng)
    blurred = signal.fftconvolve(scene, microscope.psf, "same")[_FIELD_OF_VIEW].clip(0)
    photons_per_unit = draw_log_uniform(5, 5000, rng) / blurred.max()
    read_std = rng.uniform(0, 3)
    y = rng.poisson(photons_per_unit * blurred) + rng.normal(0, read_std, shape)
    return SimulatedVolume(
        y=y.astype(np.float32),
        ground_truth=photons_per_unit * scene[_FIELD_OF_VIEW],
        noise_model=PoissonGaussian(gain=1, read=read_std, offset=0),
    )


def deconvolution_loss(denoiser: WNE, method: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Simulate a volume, deconvolve it with an unrolled solver, and compute the log squared error.

    Half of the solves estimate the noise model, so that training accounts for the errors of that estimate.

    Args:
        denoiser: A grayscale prior. Gradients reach its weights and the schedule tables that require them.
        method: "hqs" or "admm".
        shape: The shape of the volume, (Z, Y, X).
        rng: The source of the microscope, the specimen and the noise.

    Returns:
        The scalar loss.
    """
    microscope = _get_microscope(int(rng.integers(_MICROSCOPE_COUNT)))
    volume = simulate_volume(microscope, shape, rng)
    options = SolveOptions(method=method, sigma=volume.noise_model if rng.random() < 0.5 else None)
    device = next(denoiser.parameters()).device
    y = torch.from_numpy(volume.y).to(device)[None, None]
    problem, _ = parse_problem(operators.blur(microscope.psf, "ZYX"), y, denoiser, options)
    plan, layout = plan_problem(problem, is_training=True)
    task = replace(plan.task, denoiser=use_mixed_precision(device)(plan.task.denoiser))
    x = layout.export_image(replace(plan, task=task).run_unrolled())
    return (x - torch.from_numpy(volume.ground_truth).to(y)).square().mean().log()
