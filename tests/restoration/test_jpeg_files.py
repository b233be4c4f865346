"""JPEG inputs are restored from their coefficients where that gains."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from pnp_wne import io, operators, restore_file
from tests.helpers import add_noise, compute_psnr, load_photo

NOTE = "from the JPEG coefficients"
PHOTO = load_photo(64, is_rgb=True)[..., :53, :62]


def to_image(x):
    return Image.fromarray((255 * x[0].permute(1, 2, 0)).round().clamp(0, 255).byte().numpy())


def read_pixels(path):
    return next(io.read_pages(Path(path))).pixels / 255


def restore_image(path, task="denoise", **options):
    (result,) = restore_file(path, "output.png", task, overwrite=True, **options).files
    return read_pixels("output.png"), result.notes


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2, "progressive": True}])
def test_read_jpeg_agrees_with_the_decoder_and_with_its_operator(options):
    to_image(PHOTO).save("a.jpg", quality=40, **options)
    operator, y, _ = io.read_jpeg("a.jpg")
    assert compute_psnr(y.clip(0, 255) / 255, read_pixels("a.jpg")) > 45
    full_blocks = torch.from_numpy(y[:48, :48]).permute(2, 0, 1)[None]
    for indices in operator.compute_indices(full_blocks):
        torch.testing.assert_close(indices, indices.round(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("orientation", [1, 6])
def test_denoise_removes_the_artifacts_in_the_display_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    to_image(PHOTO).save("a.jpg", quality=15, exif=exif)
    to_image(PHOTO).save("truth.png", exif=exif)
    x, notes = restore_image("a.jpg")
    truth = read_pixels("truth.png")
    assert NOTE in notes
    assert compute_psnr(x, truth) > compute_psnr(read_pixels("a.jpg"), truth) + 1.3


def test_noise_above_the_quantization_is_removed_from_the_pixels():
    to_image(add_noise(PHOTO, 0.06)).save("a.jpg", quality=98, subsampling=0)
    x, notes = restore_image("a.jpg")
    assert NOTE not in notes
    assert compute_psnr(x, PHOTO[0].permute(1, 2, 0)) > 28


def test_upscale_gains_from_the_coefficients():
    downsampling = operators.downsampling(2)
    x = load_photo(80, is_rgb=True)
    to_image(downsampling.A(x)).save("a.jpg", quality=30)
    Image.open("a.jpg").save("decoded.png")
    truth = downsampling.crop(x)[0].permute(1, 2, 0)
    actual, baseline = (restore_image(path, "upscale", factor=2)[0] for path in ("a.jpg", "decoded.png"))
    assert compute_psnr(actual, truth) > compute_psnr(baseline, truth) + 0.3


def test_cmyk_is_rejected_by_read_jpeg_and_restored_from_its_pixels():
    to_image(PHOTO).convert("CMYK").save("a.jpg")
    with pytest.raises(ValueError, match="its mode is CMYK"):
        io.read_jpeg("a.jpg")
    x, notes = restore_image("a.jpg")
    assert NOTE not in notes
    assert np.abs(x - read_pixels("a.jpg")).mean() < 0.02


def test_truncated_file_is_rejected(tmp_path):
    to_image(PHOTO).save("a.jpg")
    (tmp_path / "b.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-300])
    with pytest.raises(ValueError, match="truncated"):
        io.read_jpeg("b.jpg")
