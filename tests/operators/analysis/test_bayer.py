import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal
from skimage import data

from pnp_wne import operators
from pnp_wne.operators import find_bayer_patterns, list_tile_windows

GRAY = data.camera()[100:228, 180:308] / 255
ROWS, COLUMNS = np.indices(GRAY.shape)
DITHER_MATRIX = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]]) / 16


def find_patterns(image, sigma=0.0):
    image = image + sigma * np.random.default_rng(0).standard_normal(image.shape)
    return find_bayer_patterns(np.stack([image[None][window] for window in list_tile_windows((1, *image.shape))]))


def sample_mosaic(rgb, pattern="RGGB"):
    tile = operators.demosaicing(pattern).tile[0].permute(1, 2, 0).numpy()
    return (rgb * np.tile(tile, (len(rgb) // 2, len(rgb) // 2, 1))).sum(2)


@pytest.mark.parametrize("sigma", [0, 0.1])
@pytest.mark.parametrize(("pattern", "swapped"), [("RGGB", "BGGR"), ("GBRG", "GRBG")])
def test_green_diagonal_of_a_photograph_is_found(pattern, swapped, sigma):
    mosaic = sample_mosaic(data.astronaut()[30:158, 160:288] / 255, pattern)
    assert set(find_patterns(mosaic, sigma)) == {pattern, swapped}


def test_mosaic_is_found_in_any_units_and_with_missing_pixels_and_outliers():
    mosaic = 1e-20 * (3 + sample_mosaic(GRAY[..., None] * [0.5, 1, 0.7]))
    rng = np.random.default_rng(0)
    mosaic[rng.random(mosaic.shape) < 0.01] = 1.0
    mosaic[rng.random(mosaic.shape) < 0.6] = np.nan
    assert find_patterns(mosaic)[:2] == ("RGGB", "BGGR")


def test_mosaic_of_a_dark_field_is_found_from_its_sources():
    sources = np.random.default_rng(0).random(GRAY.shape) < 0.001
    stars = ndimage.gaussian_filter(sources.astype(float), 1.5)
    assert find_patterns(sample_mosaic(stars[..., None] * [0.4, 1, 0.7]), 0.003)[0] == "RGGB"
    assert find_patterns(stars, 0.003) == ()


GRAY_IMAGES = {
    "photograph": GRAY,
    "constant": 0 * GRAY,
    "brick": data.brick()[:128, :128] / 255,
    "text": data.page()[:128, :128] / 255,
    "error diffusion": np.asarray(Image.fromarray(255 * GRAY).convert("L").convert("1"), float),
    "ordered dither": (DITHER_MATRIX[ROWS % 4, COLUMNS % 4] < GRAY).astype(float),
    "repeated pixels": GRAY[:64, :64].repeat(2, 0).repeat(2, 1),
    "bicubic": ndimage.zoom(GRAY[:64, :64], 2),
    "Fourier interpolation": signal.resample(signal.resample(GRAY[:64, :64], 128), 128, axis=1),
    "aliased": data.grass()[::4, ::4] / 255,
    "interlaced": GRAY * (1 + 0.1 * (ROWS % 2)),
    "grid": GRAY * np.where((ROWS % 10 == 0) | (COLUMNS % 10 == 0), 0.3, 1),
    "diagonal line": (ROWS == COLUMNS).astype(float),
}


@pytest.mark.parametrize("sigma", [0, 0.03])
@pytest.mark.parametrize("name", GRAY_IMAGES)
def test_grayscale_image_is_not_a_mosaic(name, sigma):
    assert find_patterns(GRAY_IMAGES[name], sigma) == ()


def test_tiles_of_a_large_stack_are_few_and_keep_the_phase():
    windows = list_tile_windows((100, 4001, 6003))
    assert len({plane_index for plane_index, _, _ in windows}) == len(windows) == 9
    assert all(rows.start % 2 == columns.start % 2 == 0 and rows.stop <= 4001 for _, rows, columns in windows)
    assert list_tile_windows((1, 8, 500)) == []
