"""Random image-domain measurements with their true noise: the training data of the noise network.

Where one uniform `selector` chooses among several cases, the thresholds are cumulative probabilities.
"""

from pathlib import Path
from typing import NamedTuple

import corpus
import numpy as np
import torch
from noise_synthesis import apply_sensor_defects, draw_noise, simulate_photograph
from patch_dataset import PatchDataset
from scipy import ndimage, signal

from pnp_wne import simulation
from pnp_wne.simulation import FloatArray, draw_log_uniform

# Relative frequencies of the height and width of a measurement in pixels, of its operator, and of its noise.
_SIZE_WEIGHTS = {16: 1, 24: 2, 32: 4, 48: 5, 64: 12, 96: 18, 128: 22, 160: 14, 200: 12, 272: 10}
_OPERATOR_WEIGHTS = {"identity": 40, "mask": 13, "downsampling": 11, "blur": 36}
_NOISE_WEIGHTS = {"none": 7, "white": 30, "photons": 34, "nonuniform": 10, "correlated": 14, "camera": 16}

_PHOTOGRAPH_ZOOMS = (1.3, 1.0, 0.75, 0.5)
# Height and width, in pixels. It holds the largest measurement with the border of the largest kernel.
_MAX_SCENE_SIZE = 312
# Probabilities that the scene is a photograph. Photon counts more often show a specimen.
_COLOR_PHOTOGRAPH_PROBABILITY = 0.8
_GRAYSCALE_PHOTOGRAPH_PROBABILITY = 0.5
_PHOTON_PHOTOGRAPH_PROBABILITY = 0.25


class NoisyMeasurement(NamedTuple):
    """A simulated measurement and its ground truth.

    Attributes:
        y: The measurement, shape (C, H, W).
        clean: The same without noise.
        variance: The noise variance, shape (C, H, W).
        gains: The weights of the mask, shape (C or 1, H, W); zero where a pixel is not observed.
        correlated_noise: The noise itself, or None if it is independent between pixels.
        noise_type: "none", "white", "photons", "nonuniform", "correlated" or "camera".
        is_strongly_correlated: Whether the network should report correlated noise.
        assumed_kernel: The blur kernel that the solver receives. It may be inexact, or None although there is a blur.
        true_kernel: The kernel that blurred the scene, or None if there is no blur.
    """

    y: FloatArray
    clean: FloatArray
    variance: FloatArray
    gains: FloatArray
    correlated_noise: FloatArray | None
    noise_type: str
    is_strongly_correlated: bool
    assumed_kernel: FloatArray | None
    true_kernel: FloatArray | None


class SceneDatasets(NamedTuple):
    """The scenes that measurements are simulated from.

    Attributes:
        photographs: RGB photographs.
        supplementary: Grayscale scenes of the kinds that photographs lack.
    """

    photographs: PatchDataset
    supplementary: PatchDataset


def load_scene_datasets(directory: Path) -> corpus.Split[SceneDatasets]:
    """Load the training and validation scenes onto the CPU, from the data `directory` that `corpus` reads."""
    cpu = torch.device("cpu")
    photographs = corpus.load_photographs(directory, is_color=True, device=cpu, zooms=_PHOTOGRAPH_ZOOMS)
    distribution = corpus.SceneDistribution(scientific_fraction=0.5, stained_cell_ratio=0.15)
    scenes = corpus.build_supplementary_scenes(directory, _MAX_SCENE_SIZE, distribution, cpu)
    return corpus.Split(
        training=SceneDatasets(
            photographs=PatchDataset(photographs.training), supplementary=PatchDataset(scenes.training)
        ),
        validation=SceneDatasets(
            photographs=PatchDataset(photographs.validation), supplementary=PatchDataset(scenes.validation)
        ),
    )


def draw_weighted_key[T](weights: dict[T, int], rng: np.random.Generator) -> T:
    """Draw a key with a probability proportional to its value."""
    probabilities = np.divide(list(weights.values()), sum(weights.values()))
    return list(weights)[rng.choice(len(weights), p=probabilities)]


def _draw_photograph(dataset: PatchDataset, size: int, is_color: bool, rng: np.random.Generator) -> FloatArray:
    """Draw a (C, size, size) crop of a photograph. A fifth are thresholded to have a black background."""
    x: FloatArray = dataset.draw_patches(1, size, rng).exposures[0, 0].double().numpy()
    if not is_color:
        channel_weights = rng.choice([[1 / 3] * 3, corpus.LUMA_WEIGHTS])
        x = np.tensordot(channel_weights, x, 1)[None]
    if rng.random() < 0.2:
        threshold = rng.uniform(0, 1.2) * x.mean()
        x = (x - threshold).clip(0) ** rng.uniform(1, 2.4)
    return x


def _draw_supplementary_scene(dataset: PatchDataset, size: int, is_color: bool, rng: np.random.Generator) -> FloatArray:
    """Draw an independent (size, size) crop for each channel. In most color scenes, the first dominates all three."""
    x: FloatArray = dataset.draw_patches(3 if is_color else 1, size, rng).exposures[0, :, 0].double().numpy()
    if is_color and rng.random() < 0.6:
        x = rng.uniform(0.4, 1, (3, 1, 1)) * x[:1] + draw_log_uniform(0.01, 0.5, rng) * x
    return x


def draw_scene(
    datasets: SceneDatasets, size: int, is_color: bool, noise_type: str, rng: np.random.Generator
) -> FloatArray:
    """Draw a clean (C, size, size) scene of a kind that is typical for `noise_type`, sometimes out of focus."""
    if is_color:
        photograph_probability = _COLOR_PHOTOGRAPH_PROBABILITY
    elif noise_type == "photons":
        photograph_probability = _PHOTON_PHOTOGRAPH_PROBABILITY
    else:
        photograph_probability = _GRAYSCALE_PHOTOGRAPH_PROBABILITY
    is_photograph = rng.random() < photograph_probability
    if is_photograph:
        x = _draw_photograph(datasets.photographs, size, is_color, rng)
    else:
        x = _draw_supplementary_scene(datasets.supplementary, size, is_color, rng)
    if rng.random() < 0.15:
        blur_std = rng.uniform(0.4, 1.8)
        x = ndimage.gaussian_filter(x, (0, blur_std, blur_std))
    if is_photograph or x.max() == 0:
        return x
    return np.asarray(x / x.max())


def draw_kernel(rng: np.random.Generator) -> FloatArray:
    """Draw a motion, Airy, defocus or Gaussian kernel."""
    selector = rng.random()
    if selector < 0.45:
        return simulation.generate_motion_kernel(2 * int(rng.integers(2, 14)) + 1, rng)
    if selector < 0.65:
        return simulation.build_airy_kernel(rng.uniform(1.3, 5))
    std = draw_log_uniform(0.5, 3, rng)
    if selector < 0.77:
        return simulation.build_disk_kernel(2 * std)
    return simulation.build_gaussian_kernel(std, std * rng.uniform(0.6, 1))


def _draw_assumed_kernel(true_kernel: FloatArray, rng: np.random.Generator) -> FloatArray | None:
    """Return the kernel that the solver receives: the true one (75%), a perturbed one (15%), or None (10%)."""
    if rng.random() >= 0.25:
        return true_kernel
    perturbed = true_kernel * np.exp(rng.uniform(0.05, 0.5) * rng.standard_normal(true_kernel.shape))
    if rng.random() < 0.4:
        return None
    return np.asarray(perturbed / perturbed.sum())


def downsample_scene(x: FloatArray, factor: int, rng: np.random.Generator) -> FloatArray:
    """Downsample (C, size, size) by `factor` with a bicubic, box or Gaussian filter."""
    selector = rng.random()
    if selector < 0.7:
        mode = "bicubic" if selector < 0.55 else "area"
        size = x.shape[1] // factor
        resized = torch.nn.functional.interpolate(torch.from_numpy(x)[None], size, mode=mode, antialias=mode != "area")
        return resized[0].numpy()
    blur_std = rng.uniform(0.1, 0.7) * factor
    return np.asarray(ndimage.gaussian_filter(x, (0, blur_std, blur_std))[:, ::factor, ::factor])


def draw_mask(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Draw (C or 1, H, W) gains: a Bayer mosaic, alternate lines, a checkerboard, or random, maybe weighted, pixels."""
    selector = rng.random()
    rows, columns = np.indices(shape[1:])
    if selector < 0.45 and shape[0] == 3:
        bayer_channel = rows % 2 + columns % 2
        return np.asarray(bayer_channel == np.arange(3)[:, None, None], float)
    if selector < 0.08:
        coordinate = rng.choice([rows, columns, rows + columns])
        return np.asarray(coordinate % 2 == 0, float)[None]
    mask_channel_count = shape[0] if rng.random() < 0.2 else 1
    uniform_noise = rng.random((mask_channel_count, *shape[1:]))
    observed_fraction = draw_log_uniform(0.04, 0.3, rng) if rng.random() < 0.3 else rng.uniform(0.2, 0.97)
    weights = rng.uniform(0.3, 1, uniform_noise.shape) if selector > 0.94 else 1.0
    return np.where(uniform_noise < observed_fraction, weights, 0.0)


def _add_camera_noise(clean: FloatArray, gains: FloatArray, rng: np.random.Generator) -> NoisyMeasurement:
    """Photograph an RGB image, and convert about half of the results to luma. The kernels are left unset."""
    clean, y = simulate_photograph(clean, rng)
    if rng.random() < 0.55 and len(gains) == 1:
        clean = np.tensordot(corpus.LUMA_WEIGHTS, clean, 1)[None]
        y = np.tensordot(corpus.LUMA_WEIGHTS, y, 1)[None]
    noise = y - clean
    return NoisyMeasurement(
        y=y,
        clean=clean,
        variance=noise.var((1, 2), keepdims=True) * np.ones_like(y),
        gains=gains,
        correlated_noise=noise,
        noise_type="camera",
        is_strongly_correlated=True,
        assumed_kernel=None,
        true_kernel=None,
    )


def _add_sensor_noise(
    clean: FloatArray, gains: FloatArray, noise_type: str, contrast: float, rng: np.random.Generator
) -> NoisyMeasurement:
    """Weight an image by the nonzero `gains`, and add noise and sensor defects. The kernels are left unset."""
    clean = clean * np.where(gains > 0, gains, 1)
    noise = draw_noise(noise_type, clean, contrast, rng)
    y, variance = apply_sensor_defects(clean + noise.values, clean, noise.variance * np.ones_like(clean), rng)
    return NoisyMeasurement(
        y=y,
        clean=clean,
        variance=variance,
        gains=gains,
        correlated_noise=noise.values if noise.is_correlated else None,
        noise_type=noise_type,
        is_strongly_correlated=noise.is_strongly_correlated,
        assumed_kernel=None,
        true_kernel=None,
    )


def simulate_measurement(datasets: SceneDatasets, rng: np.random.Generator) -> NoisyMeasurement:
    """Simulate one square measurement with a random scene, size, operator and type of noise.

    Args:
        datasets: The scenes.
        rng: The source of all random choices.

    Returns:
        The measurement and its ground truth.
    """
    size = draw_weighted_key(_SIZE_WEIGHTS, rng)
    operator = draw_weighted_key(_OPERATOR_WEIGHTS, rng)
    noise_type = draw_weighted_key(_NOISE_WEIGHTS, rng)
    is_color = noise_type == "camera" or rng.random() < 0.14

    kernel = None
    downsampling_factor = 1
    scene_size = size
    if operator == "blur":
        kernel = draw_kernel(rng)
        scene_size = size + len(kernel) - 1
    elif operator == "downsampling":
        downsampling_factor = min(int(rng.choice([2, 2, 3, 4])), _MAX_SCENE_SIZE // size)
        scene_size = downsampling_factor * size
    scene = draw_scene(datasets, scene_size, is_color, noise_type, rng)
    clean = scene
    if kernel is not None:
        clean = signal.fftconvolve(scene, kernel[None], "valid")
    elif downsampling_factor > 1:
        clean = downsample_scene(scene, downsampling_factor, rng)
    gains = draw_mask(clean.shape, rng) if operator == "mask" else np.ones_like(clean[:1])
    if rng.random() < 0.04:
        is_outside_hole = simulation.generate_smooth_field(clean.shape[1:], 1, rng) > rng.normal(-0.3, 0.5)
        gains = gains * is_outside_hole

    if noise_type == "camera":
        measurement = _add_camera_noise(clean, gains, rng)
    else:
        measurement = _add_sensor_noise(clean, gains, noise_type, float(scene.std()), rng)
    if kernel is None:
        return measurement
    return measurement._replace(assumed_kernel=_draw_assumed_kernel(kernel, rng), true_kernel=kernel)
