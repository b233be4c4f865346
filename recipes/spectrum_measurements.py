"""Random measurements with correlated noise, line offsets and inexact kernels: the data of the spectrum network.

Where one uniform `selector` chooses among several cases, the thresholds are cumulative probabilities.
"""

from typing import NamedTuple

import corpus
import numpy as np
from noise_synthesis import draw_noise, simulate_photograph
from noisy_measurements import SceneDatasets, downsample_scene, draw_kernel, draw_mask, draw_scene, draw_weighted_key
from scipy import ndimage, signal
from skimage import draw

from pnp_wne import simulation
from pnp_wne.simulation import FloatArray, draw_log_uniform

# Relative frequencies of the height and width of a measurement in pixels, of its operator, and of its noise.
_SIZE_WEIGHTS = {32: 2, 48: 5, 64: 9, 96: 11, 128: 8, 192: 2, 256: 1}
_OPERATOR_WEIGHTS = {"identity": 30, "mask": 13, "downsampling": 12, "blur": 45}
_NOISE_WEIGHTS = {
    "none": 4,
    "white": 25,
    "photons": 20,
    "nonuniform": 8,
    "correlated": 14,
    "streaks": 12,
    "interpolated": 7,
    "camera": 10,
}


class SpectrumMeasurement(NamedTuple):
    """A simulated measurement and its ground truth. Images have shape (C, H, W).

    Attributes:
        y: The measurement.
        clean: The scene under the operator that the solver receives.
        noise: The sensor's noise, without the line offsets.
        offset_variances: The variance of the offset of each row and of each column in the luminance, shape (2,).
        kernel_error: The true noiseless measurement minus `clean`.
        gains: The weights of the mask, shape (C or 1, H, W); zero where a pixel is not observed.
        kernel: The kernel that the solver receives. It is None without a blur, and for the planes of a volume.
        true_kernel: The kernel that blurred the scene, or None.
        is_independent: Whether `noise` is independent between pixels.
        is_stationary: Whether its variance is the same everywhere.
        is_camera_noise: Whether it is that of a color camera.
    """

    y: FloatArray
    clean: FloatArray
    noise: FloatArray
    offset_variances: FloatArray
    kernel_error: FloatArray
    gains: FloatArray
    kernel: FloatArray | None
    true_kernel: FloatArray | None
    is_independent: bool
    is_stationary: bool
    is_camera_noise: bool


def _perturb_kernel(kernel: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return `kernel` as it might have been measured or guessed: noisy, too wide, too narrow or truncated."""
    selector = rng.random()
    if selector < 0.3:
        perturbed = kernel * np.exp(rng.uniform(0.05, 0.5) * rng.standard_normal(kernel.shape))
    elif selector < 0.55:
        noise = draw_log_uniform(0.005, 0.08, rng) * kernel.max() * rng.standard_normal(kernel.shape)
        perturbed = (kernel + noise - rng.uniform(0, 1.5) * noise.std()).clip(0)
    elif selector < 0.65:
        perturbed = (kernel - rng.uniform(0.02, 0.2) * kernel.max()).clip(0)
    elif selector < 0.75:
        perturbed = ndimage.gaussian_filter(kernel, rng.uniform(0.35, 0.8))
    else:
        matrix = rng.uniform(0.75, 1.3) * np.eye(2) + rng.normal(0, 0.05, (2, 2))
        center = (np.array(kernel.shape) - 1) / 2
        perturbed = ndimage.affine_transform(kernel, matrix, center - matrix @ center, order=1)
    return np.asarray(perturbed / perturbed.sum()) if perturbed.any() else kernel


def _interpolate_image(image: FloatArray, factor: float, order: int) -> FloatArray:
    """Enlarge the corner of a (C, size, size) image to its full size, by splines or, for order 0, by zero filling."""
    size = image.shape[1]
    corner = image[:, : round(size / factor), : round(size / factor)]
    if order == 0:
        return np.asarray(signal.resample(signal.resample(corner, size, axis=1), size, axis=2))
    zoom = size / corner.shape[1]
    return np.stack([ndimage.zoom(plane, zoom, order=order, mode="reflect", grid_mode=True) for plane in corner])


def _draw_streaks(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Draw noise of unit variance that a box or an exponential filter correlates along a row, column or diagonal."""
    length = int(rng.integers(2, 9))
    taps = np.ones(length) if rng.random() < 0.65 else rng.uniform(0.2, 0.8) ** np.arange(8)
    selector = rng.random()
    kernel = np.diag(taps) if selector < 0.08 else taps[None]
    if selector > 0.54:
        kernel = kernel.T
    white = rng.standard_normal((shape[0], shape[1] + kernel.shape[0] - 1, shape[2] + kernel.shape[1] - 1))
    return np.asarray(signal.fftconvolve(white, kernel[None] / np.linalg.norm(kernel), "valid", axes=(1, 2)))


def _add_lamp(scene: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Add a small disk that is far brighter than the (C, size, size) `scene`."""
    lamp = np.zeros(scene.shape[1:])
    lamp[draw.disk(tuple(rng.integers(len(lamp), size=2)), rng.uniform(1, 4), shape=lamp.shape)] = 1
    return scene + draw_log_uniform(3, 500, rng) * lamp


def _draw_line_offsets(shape: tuple[int, ...], sigma: float, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Return offsets of the rows, the columns, both or neither, and their two variances in the luminance."""
    channel_count, height, width = shape
    selector = rng.random()
    is_present = np.array([selector < 0.11, 0.09 < selector < 0.2])
    stds = is_present * sigma * np.array([draw_log_uniform(0.1, 5, rng) for _ in range(2)])
    independent_count = channel_count if rng.random() < 0.6 else 1
    row_offsets = stds[0] * rng.standard_normal((independent_count, height, 1))
    column_offsets = stds[1] * rng.standard_normal((independent_count, 1, width))
    return row_offsets + column_offsets, stds**2 * channel_count / independent_count


def simulate_spectrum_measurement(datasets: SceneDatasets, rng: np.random.Generator) -> SpectrumMeasurement:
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
    is_color = noise_type == "camera" or rng.random() < 0.2
    true_kernel = draw_kernel(rng) if operator == "blur" else None
    factor = 2 if operator == "downsampling" and size <= 128 else 1
    margin = 0 if true_kernel is None else len(true_kernel) - 1
    scene = draw_scene(datasets, factor * size + margin, is_color, noise_type, rng)
    contrast = float(scene.std())
    if noise_type != "camera" and rng.random() < 0.07:
        scene = _add_lamp(scene, rng)

    clean = scene if factor == 1 else downsample_scene(scene, factor, rng)
    kernel = true_kernel
    kernel_error = np.zeros(())
    if true_kernel is not None:
        clean = signal.fftconvolve(scene, true_kernel[None], "valid", axes=(1, 2))
        selector = rng.random()
        if selector < 0.1:
            kernel = None
        elif selector < 0.35:
            kernel = _perturb_kernel(true_kernel, rng)
            kernel_error = signal.fftconvolve(scene, (true_kernel - kernel)[None], "valid", axes=(1, 2))

    sigma = contrast * draw_log_uniform(0.003, 1.5, rng)
    is_independent = False
    if noise_type == "camera":
        clean, y = simulate_photograph(clean, rng)
        noise = y - clean
        if rng.random() < 0.4:
            clean, noise = (np.tensordot(corpus.LUMA_WEIGHTS, image, 1)[None] for image in (clean, noise))
            kernel_error = np.broadcast_to(kernel_error, y.shape).mean(0, keepdims=True)
    elif noise_type == "streaks":
        noise = sigma * _draw_streaks(clean.shape, rng)
    elif noise_type == "interpolated":
        zoom = rng.choice([2, rng.uniform(1.2, 3)])
        order = int(rng.choice([0, 0, 1, 3]))
        noise = sigma * _interpolate_image(rng.standard_normal(clean.shape), zoom, order)
        if true_kernel is None:
            clean = _interpolate_image(clean, zoom, order)
    else:
        realization = draw_noise(noise_type, clean, contrast, rng)
        noise = realization.values
        is_independent = not realization.is_correlated
    if noise_type in ("streaks", "correlated") and rng.random() < 0.3:
        noise = noise + draw_log_uniform(0.05, 1, rng) * noise.std() * rng.standard_normal(noise.shape)

    offsets, offset_variances = _draw_line_offsets(clean.shape, float(noise.std()), rng)
    gains = draw_mask(clean.shape, rng) > 0 if operator == "mask" else np.ones_like(clean[:1], bool)
    if rng.random() < 0.08:
        gains = gains & (simulation.generate_smooth_field((size, size), 1, rng) > rng.normal(-0.6, 0.5))
    y = clean + noise + offsets
    if rng.random() < 0.25:
        quantization_step = draw_log_uniform(1, 3, rng) / 255
        quantization_error = quantization_step * np.round(y / quantization_step) - y
        noise = noise + quantization_error
        y = y + quantization_error
    if rng.random() < 0.08:
        y = y.clip(None, np.quantile(y, 1 - draw_log_uniform(1e-3, 0.3, rng)))
    if rng.random() < 0.06:
        y = y.clip(clean.min())
    return SpectrumMeasurement(
        y=y,
        clean=clean - kernel_error,
        noise=noise,
        offset_variances=offset_variances,
        kernel_error=np.broadcast_to(kernel_error, y.shape).copy(),
        gains=gains.astype(float),
        kernel=kernel,
        true_kernel=true_kernel,
        is_independent=is_independent,
        is_stationary=noise_type not in ("photons", "nonuniform"),
        is_camera_noise=noise_type == "camera" and len(y) == 3,
    )
