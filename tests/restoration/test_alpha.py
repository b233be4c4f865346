"""Restoring images that have an alpha channel."""

import numpy as np
import pytest
from PIL import Image

from pnp_wne import restore_file
from pnp_wne.restoration._alpha import find_hidden_pixels
from tests.cli.helpers import NOISY_GRAY, load_color_photo, read_pixels, run_command
from tests.helpers import compute_psnr

KERNEL = np.outer([1, 2, 1], [1, 2, 1]) / 16


def compute_radius(size):
    return np.hypot(*(np.indices((size, size)) - (size - 1) / 2))


def build_cutout(size):
    """Return a bright RGBA disk with an antialiased edge."""
    alpha = 255 * np.clip(0.375 * size - compute_radius(size), 0, 1)
    return np.dstack([140 + 85 * load_color_photo(size), alpha]).round().astype(np.uint8)


def composite_on_white(rgba):
    rgba = np.asarray(rgba, float) / 255
    return rgba[..., :-1] * rgba[..., -1:] + 1 - rgba[..., -1:]


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning", "ignore::pnp_wne.FileWarning")
@pytest.mark.parametrize("channels", [[0, 1, 2, 3], [1, 3]], ids=["rgba", "gray-alpha"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("upscale", {}),
        ("denoise", {}),
        ("deblur", {"kernel": "kernel.npy"}),
        ("deblur", {"kernel": "kernel.npy", "light": "linear", "sigma": 2}),
        ("inpaint", {"mask": "mask.npy"}),
    ],
)
def test_visible_result_is_independent_of_hidden_color(task, options, channels):
    rng = np.random.default_rng(0)
    image = build_cutout(32)[..., channels]
    np.save("kernel.npy", KERNEL)
    np.save("mask.npy", rng.random((32, 32)) < 0.7)
    is_hidden = image[..., -1] == 0
    composites = []
    for hidden_color in (0, rng.integers(256, size=(is_hidden.sum(), len(channels) - 1))):
        image[is_hidden, :-1] = hidden_color
        Image.fromarray(image).save("a.png")
        (file,) = restore_file("a.png", "b.png", task, overwrite=True, **options).files
        assert file.metrics[0].bad_pixels < 0.1 * is_hidden.sum()
        composites.append(composite_on_white(read_pixels("b.png")))
    np.testing.assert_array_equal(*composites)


def test_upscaled_edge_is_more_accurate_than_premultiplied_bicubic():
    truth = build_cutout(64)
    small = Image.fromarray(truth).resize((32, 32), Image.Resampling.BOX)
    small.save("a.png")
    restore_file("a.png", "b.png", "upscale")
    is_edge = abs(compute_radius(64) - 24) < 4
    expected = composite_on_white(truth)[is_edge]
    bicubic = composite_on_white(small.resize((64, 64), Image.Resampling.BICUBIC))[is_edge]
    assert compute_psnr(composite_on_white(read_pixels("b.png"))[is_edge], expected) > compute_psnr(bicubic, expected)


def test_noise_level_is_estimated_from_visible_pixels_only():
    alpha = np.uint8(255) * (compute_radius(64) < 20)
    Image.fromarray(np.dstack([np.where(alpha, NOISY_GRAY, np.uint8(200)), alpha])).save("a.png")
    (file,) = restore_file("a.png", "b.npy", "denoise").files
    assert file.metrics[0].sigma == pytest.approx(0.06 * 255, rel=0.2)
    assert file.metrics[0].bad_pixels == 0


def test_nearly_transparent_pixels_are_hidden_only_next_to_opaque_ones():
    alpha = np.full((16, 16), 2, np.uint8)
    assert not find_hidden_pixels(alpha).any()
    assert not find_hidden_pixels(np.zeros_like(alpha)).any()
    alpha[:, :4] = 255
    assert np.flatnonzero(find_hidden_pixels(alpha).all(0)).tolist() == [4, 5, 6]


def test_upscale_preserves_constant_alpha():
    Image.fromarray(np.dstack([NOISY_GRAY[:20]] * 3 + [np.full((20, 64), 77, np.uint8)])).save("small.png")
    assert run_command("upscale small.png --factor 3 -o large.png") == 0
    result = read_pixels("large.png")
    assert result.shape == (60, 192, 4)
    assert (result[..., 3] == 77).all()


@pytest.mark.parametrize("invert_mask", [False, True])
def test_inpaint_fills_transparent_hole_and_preserves_other_pixels(invert_mask):
    rgb = (255 * load_color_photo(32)).astype(np.uint8)
    hole = np.zeros((32, 32), bool)
    hole[10:14, 5:25] = True
    Image.fromarray(np.dstack([rgb, np.full((32, 32), 255, np.uint8)]) * ~hole[..., None]).save("a.png")
    strokes = ~hole if invert_mask else hole
    Image.fromarray(np.dstack([np.zeros_like(rgb), np.uint8(255) * strokes])).save("mask.png")
    restore_file("a.png", "b.png", "inpaint", mask="mask.png", invert_mask=invert_mask)
    result = read_pixels("b.png")
    np.testing.assert_array_equal(result[~hole, :3], rgb[~hole])
    assert (result[..., 3] == 255).all()
    assert compute_psnr(result[hole, :3] / 255, rgb[hole] / 255) > 14
