"""Random problems for `robustness.py`: a scene, an operator, a noise type, a defect, a color type and a data type.

Never narrow the parameter ranges to improve the results: their purpose is to find failures. The names of the categories
are the case keys of the results file. Images have shape (H, W, C), with 1 or 3 channels.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skimage.data
from deepinv import physics
from numpy.typing import NDArray
from scipy import ndimage, signal
from skimage import draw, transform

from pnp_wne import io, operators, simulation
from pnp_wne.simulation import BoolArray, FloatArray, draw_log_uniform

SCENE_TYPES = ("photograph", "sample image", "micrograph", "texture", "graphic", "cells", "spots", "stars")
OPERATOR_TYPES = ("denoising", "mild blur", "motion blur", "optical blur", "mask", "downsampling")
# A repeated type is drawn more often.
NOISE_TYPES = ("white", "white", "photon", "photon", "uneven", "correlated", "streaks", "banding")
DEFECT_TYPES = (
    *("none",) * 5,
    *("hot", "dead", "NaN", "no-data", "blanked", "dead line", "hot line", "cosmic ray"),
    *("clipped", "lamp", "clipped lamp"),
)
COLOR_TYPES = ("gray", "gray", "gray", "RGB", "RGB", "mosaic")
DATA_TYPES = ("float32", "float32", "uint16", "uint8")

# Images that scikit-image installs, which are not in the training directory.
_SAMPLE_IMAGE_PATHS = [
    Path(skimage.data.__file__).with_name(name)
    for name in (
        *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "grass.png"),
        *("gravel.png", "hubble_deep_field.jpg", "ihc.png", "moon.png", "page.png", "retina.jpg", "text.png"),
    )
]
# Noise standard deviation divided by the scene's.
_RELATIVE_SIGMA_RANGE = (0.003, 1.0)
_PEAK_PHOTON_RANGE = (0.5, 5000.0)
# Standard deviation of the row or column offsets divided by that of the white noise.
_BANDING_RATIO_RANGE = (0.2, 3.0)
# Brightness of a lamp divided by the peak of the scene.
_LAMP_AMPLITUDE_RANGE = (10.0, 500.0)
# In pixels beyond the blurred lamp. The scene is scored outside this distance.
_LAMP_MARGIN = 3
# The measurement is `scale * (image + offset)`.
_SCALE_RANGE = (1e-4, 1e4)
_OFFSET_RANGE = (0.0, 3.0)
# Approximately the most negative float32, a common marker of missing data.
_NO_DATA_VALUE = -3.4e38


class Categories(NamedTuple):
    """The types of one problem's components, each from the tuple of the same name."""

    scene: str
    operator: str
    noise: str
    defect: str
    color: str
    data: str


class TrueModel(NamedTuple):
    """The arguments of `solve` for a caller who knows how the measurement was made.

    Attributes:
        operator: The forward operator. For a mosaic, it acts on RGB images.
        y: The measurement as float32, with NaN at defects and at the colors that a mosaic does not sample.
        noise: The noise model, including quantization.
    """

    operator: physics.Physics
    y: NDArray[np.float32]
    noise: operators.NoiseModel


class Case(NamedTuple):
    """One problem. `truth` and `baseline` are in units of the scene's peak, and have the reconstruction's shape.

    Attributes:
        categories: The types of its components.
        operator: The forward operator. It ignores a mosaic, as for a raw file that is taken to be a gray image.
        y: The measurement, with noise and defects, in its own units and data type.
        true_model: The same measurement with its noise, defects and mosaic specified.
        truth: The part of the scene that the measurement covers; for a mosaic, the sampled color of each pixel.
        baseline: The noisy measurement without defects, interpolated where it is incomplete.
        scored_mask: True at the entries of `truth` that no defect affects.
        scale: The factor from the units of `truth` to those of `y`.
        offset: The offset of `y`, in the units of `truth`.
    """

    categories: Categories
    operator: physics.Physics
    y: NDArray[Any]
    true_model: TrueModel
    truth: FloatArray
    baseline: FloatArray
    scored_mask: BoolArray
    scale: float
    offset: float


class _Acquisition(NamedTuple):
    """An operator, the part of the scene that it covers, its noiseless data, and the (H, W) mask of observed data."""

    operator: physics.Physics
    truth: FloatArray
    clean_data: FloatArray
    observed_mask: BoolArray


def _build_bayer_mask(shape: tuple[int, ...]) -> BoolArray:
    """Return the (H, W, 3) mask of the colors that an RGGB sensor samples."""
    rows, columns = np.indices(shape[:2]) % 2
    mask: BoolArray = (rows + columns)[..., None] == np.arange(3)
    return mask


def apply_mosaic(image: FloatArray) -> FloatArray:
    """Sample an RGB image of shape (H, W, 3) with an RGGB sensor, giving shape (H, W, 1)."""
    mosaic: FloatArray = (image * _build_bayer_mask(image.shape)).sum(2, keepdims=True)
    return mosaic


def _draw_categories(paths: list[Path], rng: np.random.Generator) -> Categories:
    """Draw each type independently, and replace those that cannot be combined with the others."""
    all_types = (SCENE_TYPES, OPERATOR_TYPES, NOISE_TYPES, DEFECT_TYPES, COLOR_TYPES, DATA_TYPES)
    categories = Categories(*(str(rng.choice(types)) for types in all_types))
    if categories.scene == "micrograph" and not any("fluorescence" in path.parts for path in paths):
        categories = categories._replace(scene="cells")
    if categories.color == "mosaic" and categories.operator == "downsampling":
        categories = categories._replace(color="RGB")
    if categories.defect in ("NaN", "no-data"):
        categories = categories._replace(data="float32")
    if categories.defect == "lamp" and categories.data == "uint8":
        # The scene would span about one level.
        categories = categories._replace(data="uint16")
    return categories


def _draw_crop(paths: list[Path], size: int, rng: np.random.Generator) -> FloatArray:
    """Draw a square of `size` pixels from a randomly downsampled image, with the channels of its file."""
    path = paths[rng.integers(len(paths))]
    image = np.atleast_3d(next(io.read_pages(path)).pixels)[..., :3].astype(float)
    zoom = max(rng.uniform(0.4, 0.8), (size + 1) / min(image.shape[:2]))
    image = transform.rescale(image, zoom, anti_aliasing=True, channel_axis=2)
    top, left = rng.integers(np.array(image.shape[:2]) - size + 1)
    crop: FloatArray = image[top : top + size, left : left + size]
    return crop


def _simulate_plane(scene_type: str, size: int, rng: np.random.Generator) -> FloatArray:
    """Generate a synthetic scene of shape (size, size)."""
    shape = (size, size)
    if scene_type in ("spots", "stars"):
        flux_range = 20 if scene_type == "spots" else 1e4
        return simulation.generate_point_sources(shape, int(rng.integers(20, 300)), flux_range, rng)
    if scene_type == "cells":
        return simulation.generate_cells(shape, rng)
    if scene_type == "texture":
        return simulation.generate_texture(shape, rng)
    return simulation.generate_graphic(shape, rng)


def draw_scene(categories: Categories, size: int, paths: list[Path], rng: np.random.Generator) -> FloatArray:
    """Draw a square scene that spans [0, 1]. The `paths` under a `fluorescence` directory are micrographs."""
    paths_by_type = {
        "photograph": [path for path in paths if "fluorescence" not in path.parts],
        "micrograph": [path for path in paths if "fluorescence" in path.parts],
        "sample image": _SAMPLE_IMAGE_PATHS,
    }
    if categories.scene in paths_by_type:
        scene = _draw_crop(paths_by_type[categories.scene], size, rng)
    else:
        plane_count = 1 if categories.color == "gray" else 2
        planes = np.dstack([_simulate_plane(categories.scene, size, rng) for _ in range(plane_count)])
        scene = planes @ rng.uniform(0.1, 1, (plane_count, 3))
    if categories.color == "gray":
        scene = scene.mean(2, keepdims=True)
    elif categories.color == "mosaic" or scene.shape[2] == 1:
        # Raw data has no white balance, and a gray file needs a tint.
        scene = scene * [rng.uniform(0.4, 0.9), 1, rng.uniform(0.4, 0.9)]
    return (scene - float(scene.min())) / float(np.ptp(scene) or 1)


def _draw_lamp(size: int, rng: np.random.Generator) -> FloatArray:
    """Draw a bright disk in the central half of a black square, shape (size, size, 1)."""
    lamp = np.zeros((size, size, 1))
    center = tuple(rng.integers(size // 4, 3 * size // 4, 2))
    lamp[draw.disk(center, rng.uniform(1, 4), shape=(size, size))] = draw_log_uniform(*_LAMP_AMPLITUDE_RANGE, rng)
    return lamp


def _draw_kernel(operator_type: str, rng: np.random.Generator) -> FloatArray:
    """Draw a square kernel of odd size for one of the blurs in `OPERATOR_TYPES`."""
    if operator_type == "mild blur":
        return simulation.build_gaussian_kernel(rng.uniform(0.5, 1.0))
    if operator_type == "motion blur":
        return simulation.generate_motion_kernel(2 * int(rng.integers(3, 11)) + 1, rng)
    optics_index = rng.integers(3)
    width = rng.uniform(1.5, 4.5)
    if optics_index == 0:
        return simulation.build_airy_kernel(width)
    if optics_index == 1:
        return simulation.build_disk_kernel(width)
    return simulation.build_gaussian_kernel(width / 2)


def _draw_acquisition(operator_type: str, scene: FloatArray, rng: np.random.Generator) -> _Acquisition:
    """Draw an operator of the given type, and apply it to a square `scene` with SciPy."""
    if operator_type == "mask":
        observed_mask = rng.random(scene.shape[:2]) < rng.uniform(0.15, 0.9)
        if rng.random() >= 0.7:
            observed_mask = simulation.generate_scratch_mask((len(scene), len(scene)), rng)
        operator = operators.inpainting(observed_mask)
        return _Acquisition(operator=operator, truth=scene, clean_data=scene, observed_mask=observed_mask)

    if operator_type == "denoising":
        operator = physics.Denoising()
        truth = scene
        clean_data = scene
    elif operator_type == "downsampling":
        operator = operators.downsampling(2)
        truth = scene[3:-3, 3:-3]
        clean_data = signal.correlate(scene, operator.filter[0, 0, ..., None].double().numpy(), "valid")[::2, ::2]
    else:
        kernel = _draw_kernel(operator_type, rng)
        operator = operators.blur(kernel)
        margin = len(kernel) // 2
        truth = scene[margin:-margin, margin:-margin]
        clean_data = signal.fftconvolve(scene, kernel[..., None], "valid", axes=(0, 1))
    observed_mask = np.ones(clean_data.shape[:2], bool)
    return _Acquisition(operator=operator, truth=truth, clean_data=clean_data, observed_mask=observed_mask)


def draw_banding(ratio: float, shape: tuple[int, ...], rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Draw white noise plus row offsets that are `ratio` times as large.

    Returns:
        Noise of unit variance with the (H, W, C) `shape`, and its (H, W) spectrum.
    """
    height, width, channel_count = shape
    noise = rng.standard_normal(shape) + ratio * rng.standard_normal((height, 1, channel_count))
    spectrum = np.ones((height, width))
    spectrum[:, 0] += width * ratio**2
    return noise / np.hypot(1, ratio), spectrum / spectrum.mean()


def draw_filtered_noise(
    kernel: FloatArray, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Draw white noise that is convolved with `kernel`, and is not periodic.

    Returns:
        Noise of unit variance with the (H, W, C) `shape`, and its (H, W) spectrum.
    """
    height, width, channel_count = shape
    white = rng.standard_normal((height + kernel.shape[0] - 1, width + kernel.shape[1] - 1, channel_count))
    noise = signal.fftconvolve(white, kernel[..., None] / np.linalg.norm(kernel), "valid", axes=(0, 1))
    spectrum = np.abs(np.fft.fft2(kernel, (height, width))) ** 2
    return noise, spectrum / spectrum.mean()


def _draw_correlated_noise(
    noise_type: str, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Draw square noise of unit variance, and return it with its (H, W) spectrum."""
    if noise_type == "banding":
        noise, spectrum = draw_banding(draw_log_uniform(*_BANDING_RATIO_RANGE, rng), shape, rng)
    elif noise_type == "streaks":
        noise, spectrum = draw_filtered_noise(np.ones((1, int(rng.integers(2, 8)))), shape, rng)
    else:
        noise, spectrum = draw_filtered_noise(simulation.build_gaussian_kernel(rng.uniform(0.4, 1.2)), shape, rng)
    if rng.random() < 0.5:
        noise = noise.swapaxes(0, 1)
        spectrum = spectrum.T
    return noise, spectrum


def _add_noise(
    noise_type: str, clean_data: FloatArray, scene_std: float, rng: np.random.Generator
) -> tuple[FloatArray, operators.NoiseModel]:
    """Add noise of the given type and of a random level to square data, and return the sum with the noise model."""
    white = rng.standard_normal(clean_data.shape)
    if noise_type == "photon":
        gain = 1 / draw_log_uniform(*_PEAK_PHOTON_RANGE, rng)
        read_std = gain * rng.uniform(0, 2) if rng.random() < 0.6 else 0.0
        noisy_data = gain * rng.poisson(clean_data.clip(0) / gain) + read_std * white
        return noisy_data, operators.PoissonGaussian(gain=gain, read=read_std)

    sigma = draw_log_uniform(*_RELATIVE_SIGMA_RANGE, rng) * scene_std
    if noise_type == "white":
        return clean_data + sigma * white, operators.WhiteNoise(sigma)
    if noise_type == "uneven":
        log_sigma = rng.uniform(0.2, 0.8) * simulation.generate_smooth_field((len(white), len(white)), 1, rng)
        sigma_map = sigma * np.exp(log_sigma[..., None]) / np.sqrt(np.exp(2 * log_sigma).mean())
        return clean_data + sigma_map * white, operators.NoiseMap(sigma_map)
    noise, spectrum = _draw_correlated_noise(noise_type, clean_data.shape, rng)
    return clean_data + sigma * noise, operators.CorrelatedNoise(sigma**2 * spectrum)


def _convert_noise_model(
    model: operators.NoiseModel, scale: float, offset: float, is_quantized: bool
) -> operators.NoiseModel:
    """Return the noise model of `scale * (data + offset)`, which is rounded to integers if `is_quantized`."""
    quantization_sigma = 12**-0.5 if is_quantized else 0.0
    if isinstance(model, operators.PoissonGaussian):
        read_std = np.hypot(scale * model.read, quantization_sigma)
        return operators.PoissonGaussian(gain=scale * model.gain, read=read_std, offset=scale * offset)
    if isinstance(model, operators.CorrelatedNoise):
        return operators.CorrelatedNoise(scale**2 * model.spectrum + quantization_sigma**2)
    assert isinstance(model, operators.WhiteNoise | operators.NoiseMap)
    return type(model)(np.hypot(scale * model.sigma, quantization_sigma))


def _draw_units(data_type: str, data: FloatArray, rng: np.random.Generator) -> tuple[float, float]:
    """Draw the scale and the offset of a measurement. An integer type is filled to between a half and all its range."""
    if data_type == "float32":
        return draw_log_uniform(*_SCALE_RANGE, rng), rng.uniform(*_OFFSET_RANGE)
    offset = rng.uniform(0, 0.2) - min(float(data.min()), 0)
    return rng.uniform(0.5, 1) * np.iinfo(data_type).max / (float(data.max()) + offset), offset


def _draw_saturation_level(defect_type: str, data: FloatArray, rng: np.random.Generator) -> float:
    """Draw the value at which the sensor clips `data`; infinite if it does not."""
    if defect_type == "clipped":
        return float(np.quantile(data, 1 - draw_log_uniform(1e-3, 0.1, rng)))
    return rng.uniform(1, 3) if defect_type == "clipped lamp" else np.inf


def _draw_defect_mask(defect_type: str, size: int, rng: np.random.Generator) -> BoolArray:
    """Draw the pixels whose values a defect replaces, shape (size, size, 1)."""
    mask = np.zeros((size, size), bool)
    if defect_type in ("hot", "dead", "NaN", "no-data"):
        mask = rng.random(mask.shape) < draw_log_uniform(1e-4, 5e-3, rng)
    elif defect_type == "blanked":
        offsets = np.indices(mask.shape) - size / 2
        mask = np.asarray(np.hypot(offsets[0], offsets[1])) > rng.uniform(0.28, 0.6) * size
    elif defect_type in ("dead line", "hot line"):
        mask[rng.integers(size, size=int(rng.integers(1, 3)))] = True
        mask = np.rot90(mask, int(rng.integers(2)))
    elif defect_type == "cosmic ray":
        start = rng.integers(size, size=2)
        end = (start + rng.integers(-10, 11, 2)).clip(0, size - 1)
        mask[draw.line(*start, *end)] = True
    return mask[..., None]


def _draw_defect_value(defect_type: str, y: FloatArray, rng: np.random.Generator) -> float:
    """Draw the value of the pixels that `_draw_defect_mask` selects."""
    if defect_type in ("hot", "hot line", "cosmic ray"):
        return float(y.max() + draw_log_uniform(1, 300, rng) * np.ptp(y))
    return {"NaN": np.nan, "no-data": _NO_DATA_VALUE}.get(defect_type, 0.0)


def _build_true_model(
    categories: Categories, acquisition: _Acquisition, y: FloatArray, noise: operators.NoiseModel
) -> TrueModel:
    """Specify a measurement `y`, whose defects are NaN. A mosaic becomes an RGB image with missing colors."""
    operator = acquisition.operator
    if categories.color == "mosaic":
        bayer_mask = _build_bayer_mask(y.shape)
        y = np.where(bayer_mask, y, np.nan)
        if categories.operator in ("denoising", "mask"):
            operator = operators.inpainting(bayer_mask & acquisition.observed_mask[..., None])
    return TrueModel(operator=operator, y=y.astype(np.float32), noise=noise)


def draw_case(paths: list[Path], max_size: int, rng: np.random.Generator) -> Case:
    """Draw a random problem.

    Args:
        paths: Image files from which photographs and micrographs are cropped.
        max_size: Largest height and width of the scene in pixels. The smallest is half of it.
        rng: Random number generator.

    Returns:
        The problem, with its truth, its baseline and its true model.
    """
    categories = _draw_categories(paths, rng)
    size = 2 * int(rng.integers(max_size // 4, max_size // 2 + 1))
    scene = draw_scene(categories, size, paths, rng)
    lamp = _draw_lamp(size, rng) if categories.defect in ("lamp", "clipped lamp") else np.zeros((size, size, 1))
    acquisition = _draw_acquisition(categories.operator, scene + lamp, rng)
    truth = acquisition.truth
    clean_data = acquisition.clean_data
    if categories.color == "mosaic":
        truth = apply_mosaic(truth)
        clean_data = apply_mosaic(clean_data)

    data, noise = _add_noise(categories.noise, clean_data, float(scene.std()), rng)
    saturation_level = _draw_saturation_level(categories.defect, data, rng)
    saturated_mask = data > saturation_level
    data = np.minimum(data, saturation_level)
    scale, offset = _draw_units(categories.data, data, rng)
    is_quantized = categories.data != "float32"
    intact_y = scale * (data + offset)
    if is_quantized:
        intact_y = intact_y.round()

    defect_mask = _draw_defect_mask(categories.defect, len(data), rng)
    y = np.where(defect_mask, _draw_defect_value(categories.defect, intact_y, rng), intact_y)
    if is_quantized:
        y = y.clip(0, np.iinfo(categories.data).max)
    corrupted_mask = defect_mask | saturated_mask
    true_model = _build_true_model(
        categories,
        acquisition,
        np.where(corrupted_mask, np.nan, y),
        _convert_noise_model(noise, scale, offset, is_quantized),
    )

    # The blur of a lamp would dominate the error of the baseline, and hide any damage to the scene around it.
    lamp_mask = np.zeros(defect_mask.shape, bool)
    if lamp.any():
        lamp_mask = ndimage.maximum_filter(clean_data.max(2) > 1.1, 2 * _LAMP_MARGIN + 1)[..., None]
    unobserved_mask = ~acquisition.observed_mask
    nearest = ndimage.distance_transform_edt(unobserved_mask, return_distances=False, return_indices=True)
    interpolated = intact_y[tuple(nearest)] / scale - offset
    return Case(
        categories=categories,
        operator=acquisition.operator,
        y=y.astype(categories.data),
        true_model=true_model,
        truth=truth,
        baseline=transform.resize(interpolated, truth.shape[:2], order=3, mode="edge", clip=False),
        scored_mask=~transform.resize(corrupted_mask | lamp_mask, truth.shape[:2], order=0),
        scale=scale,
        offset=offset,
    )
