"""The metadata and type of restored 2-D images."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from pnp_wne import io
from tests.cli.helpers import load_color_photo, run_command
from tests.helpers import load_photo

RGB = (255 * load_color_photo(32)).astype(np.uint8)


@pytest.mark.parametrize("peak", [5, 2, 0.5])
def test_low_photon_counts_are_not_lost_to_rounding(peak, capsys):
    counts = np.random.default_rng(0).poisson(peak * load_photo(96)[0, 0].numpy() ** 4).astype(np.uint16)
    tifffile.imwrite("a.tif", counts)
    assert run_command("denoise a.tif -o automatic.tif") == 0
    assert run_command("denoise a.tif -o integer.tif --dtype input") == 0
    assert run_command("denoise a.tif -o integer.png") == 0
    assert tifffile.imread("automatic.tif").sum() == pytest.approx(counts.sum(), rel=0.02)
    assert tifffile.imread("integer.tif").dtype == np.uint16
    output = capsys.readouterr()
    assert output.out.count("float32") == 1
    assert output.err.count("rounding") == 1


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_lookup_table_is_preserved(suffix):
    image = Image.fromarray(RGB[..., 0])
    image.putpalette(np.outer(np.arange(256), [0, 1, 0]).astype(np.uint8).tobytes())
    image.save(f"a.{suffix}")
    assert run_command(f"denoise a.{suffix} -o b.{suffix} --sigma 0") == 0
    with Image.open(f"b.{suffix}") as result:
        np.testing.assert_array_equal(result, image)
        assert result.getpalette() == image.getpalette()


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix"), [("jpg", "jpg"), ("png", "png"), ("jpg", "tif"), ("tif", "png")]
)
def test_copyright_and_resolution_are_preserved_and_orientation_is_applied(input_suffix, output_suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Copyright] = "(c) The owner"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB[:20]).save(f"a.{input_suffix}", exif=exif, dpi=(300, 300))
    assert run_command(f"denoise a.{input_suffix} -o b.{output_suffix}") == 0
    with Image.open(f"b.{output_suffix}") as result:
        assert result.size == (20, 32)
        assert result.getexif()[ExifTags.Base.Copyright] == "(c) The owner"
        assert result.getexif().get(ExifTags.Base.Orientation, 1) == 1
        assert result.info["dpi"] == pytest.approx((300, 300), abs=0.1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_gamma_and_text_are_preserved(dtype):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    chunks.add_text("Title", "Σ")
    Image.fromarray(RGB[..., 0].astype(dtype)).save("a.png", pnginfo=chunks)
    assert run_command("denoise a.png -o b.png") == 0
    with Image.open("b.png") as result:
        assert result.info["gamma"] == 1
        assert result.info["Title"] == "Σ"
        assert np.asarray(result).dtype == dtype


def test_fourth_band_of_rgb_tiff_is_preserved():
    bands = np.dstack([RGB, np.full((32, 32), 128, np.uint8)])
    tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=["unspecified"])
    assert run_command("denoise a.tif -o b.tif") == 0
    assert next(io.read_pages(Path("b.tif"))).pixels.shape == (32, 32, 4)
