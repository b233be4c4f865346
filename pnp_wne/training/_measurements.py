"""Random forward operators, and noiseless measurements of training patches.

Kernel sizes and coil counts come from short lists, because a GPU captures one CUDA graph for each set of shapes.
Where one uniform `selector` chooses among several cases, the thresholds are cumulative probabilities.
"""

from typing import NamedTuple

import numpy as np
import torch
from deepinv import physics
from torch import Tensor

from .. import operators, simulation
from ..simulation import FloatArray, draw_log_uniform
from ._random import draw_normal_like, draw_smooth_noise_like

# Height and width of the kernels, in pixels.
_KERNEL_SIZES = (13, 21, 29)
_OPTICAL_KERNEL_SIZES = (13, 21)
# A repeated value is drawn twice as often.
_COIL_COUNTS = (2, 4, 8, 8, 12, 32)
# The scratch masks of a batch repeat after this many patches.
_SCRATCH_MASK_COUNT = 3
_MULTI_COIL_PROBABILITY = 0.75
# Of multi-coil measurements.
_NON_CARTESIAN_PROBABILITY = 0.2


class SimulatedMeasurement(NamedTuple):
    """A measurement of a batch of patches, before noise is added.

    Attributes:
        operator: The forward operator to give to the solver. For multi-coil MRI its sensitivity maps are inexact.
        y: The noiseless measurement.
        noiseless_probability: The probability that a patch should remain without noise.
    """

    operator: physics.LinearPhysics
    y: Tensor
    noiseless_probability: float


def _draw_camera_kernel(size: int, rng: np.random.Generator) -> FloatArray:
    """Draw a motion, Gaussian or defocus kernel, padded to (size, size)."""
    selector = rng.random()
    if selector < 0.72:
        kernel = simulation.generate_motion_kernel(size - 2 * int(rng.integers(4)), rng)
    elif selector < 0.9:
        std = rng.uniform(0.6, min(2.6, size / 7))
        other_std = std * rng.uniform(0.6, 1.3)
        angle = rng.uniform(0, np.pi)
        kernel = simulation.build_gaussian_kernel(std, other_std, angle, size)
    else:
        kernel = simulation.build_disk_kernel(rng.uniform(1, min(7, size // 2 - 1)))
    return np.pad(kernel, (size - len(kernel)) // 2)


def _stack_kernels(kernels: list[FloatArray]) -> Tensor:
    """Convert one kernel for each patch to a float32 tensor of shape (B, 1, size, size)."""
    return torch.from_numpy(np.stack(kernels, dtype=np.float32))[:, None]


def _draw_image_operator(clean: Tensor, rng: np.random.Generator) -> tuple[physics.LinearPhysics, float]:
    """Draw a blur, a downsampling, a mosaic or a mask, and return it with the probability of noiseless data."""
    count, channel_count, height, width = clean.shape
    selector = rng.random()
    if selector < 0.5:
        size = int(rng.choice(_KERNEL_SIZES))
        kernels = _stack_kernels([_draw_camera_kernel(size, rng) for _ in range(count)])
        is_periodic = rng.random() < 0.6
        blur = physics.Blur(kernels, "circular", use_fft=True) if is_periodic else operators.blur(kernels)
        return blur, 0.03
    if selector < 0.61:
        return operators.downsampling(int(rng.integers(2, 5))), 0.4
    if selector < 0.68:
        scratches = [simulation.generate_scratch_mask((height, width), rng) for _ in range(_SCRATCH_MASK_COUNT)]
        masks = torch.from_numpy(np.stack(scratches)).to(clean.device)[:, None].repeat(count, 1, 1, 1)
        return operators.inpainting(masks[:count]), 0.5
    if selector < 0.76 and channel_count == 3:
        return operators.demosaicing(), 0.4
    observed_fraction = draw_log_uniform(0.05, 0.3, rng) if rng.random() < 0.6 else rng.uniform(0.3, 1)
    uniform_noise = torch.special.ndtr(draw_normal_like(clean[:, :1], rng))
    return operators.inpainting(uniform_noise < observed_fraction), 0.5


def _build_cropped_airy_kernel(std: float, size: int) -> FloatArray:
    """Build an Airy pattern about as wide as a Gaussian of `std` pixels, cropped or padded to (size, size)."""
    padded = np.pad(simulation.build_airy_kernel(2.3 * std), size)
    window = slice((len(padded) - size) // 2, (len(padded) + size) // 2)
    return padded[window, window]


def draw_optical_blur(count: int, rng: np.random.Generator) -> physics.LinearPhysics:
    """Draw the blur of a microscope or a telescope, with a different point spread function for each patch.

    15% are elongated Gaussians, as in the axial section of a volume; 35% are nearly isotropic Gaussians; 35% are
    Airy patterns; and 15% are the kernels of a camera.

    Args:
        count: The number of patches.
        rng: The source of all random choices.

    Returns:
        A convolution with an unknown boundary, on the CPU.
    """
    size = int(rng.choice(_OPTICAL_KERNEL_SIZES))
    kernels = []
    for selector in rng.random(count):
        std = draw_log_uniform(0.6, size / 8, rng)
        minor_std = std / draw_log_uniform(1.5, 3.5, rng) if selector < 0.15 else std * rng.uniform(0.8, 1)
        angle = np.pi / 2 * rng.integers(2)
        if selector > 0.85:
            kernels.append(_draw_camera_kernel(size, rng))
        elif selector > 0.5:
            kernels.append(_build_cropped_airy_kernel(std, size))
        else:
            kernels.append(simulation.build_gaussian_kernel(std, max(minor_std, 0.5), angle, size))
    return operators.blur(_stack_kernels(kernels))


def _draw_coil_maps(shape: tuple[int, int], device: torch.device, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw the assumed and the true sensitivity maps of a whitened coil array, each complex (coils, H, W)."""
    coil_count = int(rng.choice(_COIL_COUNTS))
    maps = torch.from_numpy(simulation.generate_coil_maps(coil_count, shape, rng)).to(device)
    # Noise whitening mixes the coils, which makes the total sensitivity vary over the image.
    coupling = rng.uniform(0, 0.7) / coil_count**0.5
    mixing = torch.eye(coil_count) + coupling * torch.from_numpy(rng.standard_normal((coil_count, coil_count)))
    assumed_maps = torch.tensordot(mixing.to(maps) / mixing.square().sum(1).mean().sqrt(), maps, 1)
    # Estimated maps always differ slightly from those of the scanner.
    real, imaginary = draw_smooth_noise_like(assumed_maps.real.expand(2, -1, -1, -1), 10, rng)
    relative_error = torch.complex(real, imaginary) * 0.03 * rng.random() ** 2
    return assumed_maps, assumed_maps * (1 + relative_error)


def _draw_trajectory(shape: tuple[int, int], rng: np.random.Generator) -> Tensor:
    """Draw a radial or spiral k-space trajectory of shape (samples, 2)."""
    sampling_fraction = draw_log_uniform(0.1, 0.8, rng)
    turn_count = rng.uniform(1, 6)
    if rng.random() >= 0.4:
        turn_count = 0.0
    return torch.from_numpy(simulation.build_trajectory(shape, sampling_fraction, turn_count).reshape(-1, 2))


def _simulate_mri(clean: Tensor, rng: np.random.Generator) -> SimulatedMeasurement:
    """Measure complex (B, 2, H, W) patches with one coil or several, on a Cartesian grid or along a trajectory."""
    shape = (clean.shape[2], clean.shape[3])
    calibration_size = int(rng.integers(10, 22))
    selector = rng.random()
    is_multi_coil = rng.random() < _MULTI_COIL_PROBABILITY
    equispaced_probability = 0.6 if is_multi_coil else 0.25
    if selector < equispaced_probability:
        acceleration = int(rng.integers(2, 9))
        pattern = simulation.build_line_mask(shape, acceleration, calibration_size, int(rng.integers(acceleration)))
    else:
        sampling_fraction = draw_log_uniform(0.08, 0.9, rng)
        samples_lines = selector < 0.8
        pattern = simulation.generate_kspace_mask(shape, sampling_fraction, calibration_size, samples_lines, rng)
    mask = torch.from_numpy(pattern).to(clean)
    if not is_multi_coil:
        operator = physics.MRI(mask, img_size=shape, device=clean.device)
        return SimulatedMeasurement(operator=operator, y=operator.A(clean), noiseless_probability=0.2)

    assumed_maps, true_maps = _draw_coil_maps(shape, clean.device, rng)
    if rng.random() < _NON_CARTESIAN_PROBABILITY:
        trajectory = _draw_trajectory(shape, rng)
        assumed_operator = operators.NonCartesianMRI(trajectory, assumed_maps[None, None])
        true_operator = operators.NonCartesianMRI(trajectory, true_maps[None, None])
    else:
        assumed_operator = physics.MultiCoilMRI(mask, assumed_maps, img_size=shape, device=clean.device)
        true_operator = physics.MultiCoilMRI(mask, true_maps, img_size=shape, device=clean.device)
    return SimulatedMeasurement(
        operator=operators.attach_coil_covariance(assumed_operator, torch.eye(len(assumed_maps))),
        y=true_operator.A(clean),
        noiseless_probability=0.12,
    )


def simulate_measurement(clean: Tensor, rng: np.random.Generator) -> SimulatedMeasurement:
    """Draw a forward operator and apply it to a batch of patches.

    Args:
        clean: Shape (B, C, H, W). Two channels are the real and imaginary part of an MRI image.
        rng: The source of all random choices.

    Returns:
        An MRI measurement for two channels; otherwise a blurred, downsampled, mosaicked or masked one.
    """
    if clean.shape[1] == 2:
        return _simulate_mri(clean, rng)
    operator, noiseless_probability = _draw_image_operator(clean, rng)
    y = operator.to(clean.device).A(clean)
    return SimulatedMeasurement(operator=operator, y=y, noiseless_probability=noiseless_probability)
