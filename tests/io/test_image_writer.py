"""Writing image files."""

import numpy as np
import pytest

from pnp_wne import io
from pnp_wne.io import Page

GRAY = np.random.default_rng(0).integers(256, size=(9, 12), dtype=np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".TIFF"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 3)])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_round_trip_preserves_bit_depth_and_alpha(tmp_path, suffix, dtype, shape, has_alpha):
    rng = np.random.default_rng(0)
    pixels = rng.integers(np.iinfo(dtype).max, size=shape).astype(dtype)
    alpha = rng.integers(np.iinfo(dtype).max, size=shape[:2]).astype(dtype) if has_alpha else None
    path = tmp_path / f"a{suffix}"
    io.write_pages(path, [Page(pixels + 0.3, alpha)], [np.dtype(dtype)])
    (page,) = io.read_pages(path)
    np.testing.assert_array_equal(page.pixels, pixels, strict=True)
    np.testing.assert_array_equal(page.alpha, alpha)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "is_clipped"), [("a.png", True), ("a.npy", False), ("a.h5", False)])
def test_image_formats_clip_and_array_formats_do_not(tmp_path, name, is_clipped):
    values = np.array([[-5.0, 300.0], [0.6, 1.4]])
    io.write_pages(tmp_path / name, [Page(values)], [np.dtype(np.uint8)])
    (page,) = io.read_pages(tmp_path / name)
    np.testing.assert_array_equal(page.pixels, [[0, 255], [1, 1]] if is_clipped else values)


@pytest.mark.parametrize(
    ("name", "pages", "message"),
    [
        ("a.png", [Page(GRAY / 2)], "float64"),
        ("a.jpg", [Page(GRAY.astype(np.uint16))], "uint16"),
        ("a.jpg", [Page(GRAY, GRAY)], "alpha"),
        ("a.png", [Page(GRAY)] * 2, "2 pages"),
        ("a.png", [Page(np.dstack([GRAY] * 5))], "5 channels"),
        ("a.fits", [Page(GRAY, GRAY)], "color or alpha"),
        ("a.npy", [Page(GRAY), Page(GRAY.T)], "different sizes"),
        ("a.gif", [Page(GRAY)], "suffix must be"),
    ],
)
def test_require_writable_rejects_lossy_format(tmp_path, name, pages, message):
    with pytest.raises(ValueError, match=message):
        io.require_writable(tmp_path / name, pages)
