"""Reading masks and kernels."""

import numpy as np
import pytest
from PIL import Image

from pnp_wne import io


def test_read_mask_accepts_every_painted_form(tmp_path):
    painted = np.full((32, 32), 255, np.uint8)
    painted[7:17, 7:17] = 170
    painted[8:16, 8:16] = 0
    expected = painted == 255
    Image.fromarray(painted).save(tmp_path / "gray.png")
    Image.fromarray(painted).save(tmp_path / "lossy.jpg", quality=85)
    Image.fromarray(expected).save(tmp_path / "bits.png")
    Image.fromarray(expected).save(tmp_path / "bits.tif")
    Image.fromarray(np.dstack([np.full_like(painted, 255), painted, painted])).save(tmp_path / "red.png")
    Image.fromarray(np.dstack([0 * painted] * 3 + [255 - painted])).save(tmp_path / "layer.png")
    np.save(tmp_path / "flags.npy", expected)
    for path in io.list_files(tmp_path, io.IMAGE_SUFFIXES):
        np.testing.assert_array_equal(io.read_mask(path), expected, err_msg=path.name)
    Image.fromarray(255 - painted).save(tmp_path / "negative.png")
    np.testing.assert_array_equal(io.read_mask(tmp_path / "negative.png", invert=True), expected)


def test_read_kernel_rejects_bright_background(tmp_path):
    Image.fromarray(np.pad(np.zeros((1, 3), np.uint8), 2, constant_values=255)).save(tmp_path / "kernel.png")
    with pytest.raises(ValueError, match="dark on a bright background"):
        io.read_kernel(tmp_path / "kernel.png")
