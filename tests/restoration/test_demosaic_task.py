import sys
from pathlib import Path

import numpy as np
import pytest
import rawpy
import tifffile
from astropy.io import fits
from scipy import ndimage

from pnp_wne import io, operators, restore_file, simulation, solve
from tests.cli.helpers import load_color_photo, run_command
from tests.helpers import compute_psnr

BLACK_LEVEL = 500
PEAK = 3000
SCENE = BLACK_LEVEL + PEAK * load_color_photo(48) * [0.6, 1, 0.5]


def sample_mosaic(rgb, pattern="RGGB", sigma=0.0):
    color_indices = np.tile(np.reshape(["RGB".index(letter) for letter in pattern], (2, 2)), (24, 24))
    mosaic = np.take_along_axis(rgb, color_indices[..., None], 2)[..., 0]
    return (mosaic + sigma * np.random.default_rng(0).standard_normal(mosaic.shape)).round().astype(np.uint16)


def score(x, truth):
    return compute_psnr(x / PEAK, truth / PEAK)


def write_dng(path, mosaic, orientation=1):
    """Write an RGGB mosaic with the calibration of a camera whose primaries are not those of sRGB."""
    sensor_from_xyz = [6722, -635, -963, -4287, 12460, 2028, -908, 2162, 5668]
    tags = [
        (274, "H", 1, orientation),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test camera"),
        (50714, "H", 1, BLACK_LEVEL),
        (50717, "H", 1, BLACK_LEVEL + PEAK),
        (50721, "2i", 9, [value for entry in sensor_from_xyz for value in (entry, 10000)]),
        (50728, "2I", 3, (6, 10, 10, 10, 5, 10)),
        (50778, "H", 1, 21),
    ]
    tifffile.imwrite(path, mosaic, photometric="cfa", extratags=tags, metadata=None)


@pytest.mark.parametrize("name", ["a.tif", "a.dng"])
def test_denoising_restores_the_mosaic_of_a_tiff_or_dng(name):
    y = sample_mosaic(SCENE, sigma=90)
    (write_dng if name == "a.dng" else tifffile.imwrite)(name, y)
    restore_file(name, "out.tif", "denoise")
    assert score(tifffile.imread("out.tif"), sample_mosaic(SCENE)) > score(y, sample_mosaic(SCENE)) + 2
    with io.open_stacks(Path("out.tif")) as stacks:
        assert stacks[0].mosaic == ("RGGB" if name == "a.dng" else None)


def test_deblurring_a_fits_mosaic_beats_solving_each_plane():
    kernel = simulation.build_gaussian_kernel(1.3)
    np.save("kernel.npy", kernel)
    y = sample_mosaic(ndimage.convolve(SCENE, kernel[..., None]), sigma=30)
    fits.writeto("a.fits", y, fits.Header({"BAYERPAT": "RGGB"}))
    restore_file("a.fits", "out.fits", "deblur", kernel="kernel.npy")
    x, header = fits.getdata("out.fits", header=True)
    planes = y.reshape(24, 2, 24, 2).transpose(1, 3, 0, 2).reshape(4, 24, 24)
    plane_blur = operators.blur(simulation.build_gaussian_kernel(0.65))
    by_plane = solve(plane_blur, planes, axes="CYX", sigma=30).x.reshape(2, 2, 24, 24).transpose(2, 0, 3, 1)
    assert score(x, sample_mosaic(SCENE)) > score(by_plane.reshape(48, 48), sample_mosaic(SCENE))
    assert header["BAYERPAT"] == "RGGB"


@pytest.mark.parametrize(
    ("keywords", "height", "expected"),
    [
        ({"BAYERPAT": "rggb "}, 4, "RGGB"),
        ({"BAYERPAT": "RGGB", "XBAYROFF": 1}, 4, "GRBG"),
        ({"BAYERPAT": "RGGB", "XBAYROFF": 1, "YBAYROFF": 3}, 4, "BGGR"),
        ({"BAYERPAT": "RGGB", "ROWORDER": "BOTTOM-UP"}, 4, "GBRG"),
        ({"BAYERPAT": "RGGB", "ROWORDER": "BOTTOM-UP"}, 5, "RGGB"),
        ({"BAYERPAT": "NONE"}, 4, None),
    ],
)
def test_fits_pattern_follows_the_offsets_and_the_row_order(keywords, height, expected):
    fits.writeto("a.fits", np.zeros((height, 4), np.int16), fits.Header(keywords))
    with io.open_stacks(Path("a.fits")) as stacks:
        assert stacks[0].mosaic == expected


def test_tiff_pattern_follows_the_orientation():
    write_dng("a.dng", np.zeros((4, 6), np.uint16), orientation=6)
    with io.open_stacks(Path("a.dng")) as stacks:
        assert stacks[0].mosaic == "GRBG"


def test_demosaicing_fits_writes_a_color_cube_without_the_pattern():
    fits.writeto("a.fits", sample_mosaic(SCENE, "GBRG", 15), fits.Header({"BAYERPAT": "GBRG", "OBJECT": "M31"}))
    assert run_command("demosaic a.fits -o out.fits") == 0
    x, header = fits.getdata("out.fits", header=True)
    assert score(np.moveaxis(x, 0, 2), SCENE) > 32
    assert "BAYERPAT" not in header
    assert header["OBJECT"] == "M31"


@pytest.mark.parametrize(("keywords", "cause"), [({}, "does not specify"), ({"BAYERPAT": "GBRG"}, "wrongly specifies")])
def test_demosaicing_requires_a_pattern_that_fits_the_data(keywords, cause):
    fits.writeto("a.fits", sample_mosaic(SCENE), fits.Header(keywords))
    with pytest.raises(ValueError, match=rf"{cause}.*RGGB or BGGR\."):
        restore_file("a.fits", "out.tif", "demosaic")
    restore_file("a.fits", "out.tif", "demosaic", pattern="RGGB", sigma=1)
    assert score(tifffile.imread("out.tif"), SCENE) > 32


def test_camera_raw_file_gets_the_colors_and_the_orientation_of_libraw():
    Path("raw").mkdir()
    write_dng("raw/a.dng", sample_mosaic(ndimage.gaussian_filter(SCENE, (1.5, 1.5, 0))), orientation=6)
    restore_file("raw", "out", "demosaic", sigma=1)
    with rawpy.imread("raw/a.dng") as raw:
        expected = raw.postprocess(
            use_camera_wb=True, no_auto_bright=True, adjust_maximum_thr=0, gamma=(2.4, 12.92), output_bps=16
        )
    interior = np.s_[4:-4, 4:-4]
    assert compute_psnr(tifffile.imread("out/a.tif")[interior] / 65535, expected[interior] / 65535) > 38


def test_missing_rawpy_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    Path("a.nef").write_bytes(b"MM\0*")
    with pytest.raises(ValueError, match=r"pip install 'pnp-wne\[raw\]'"):
        restore_file("a.nef", "out.tif", "demosaic")


def test_corrupt_camera_raw_file_is_named():
    Path("a.cr2").write_bytes(bytes(1000))
    with pytest.raises(ValueError, match=r"a\.cr2"):
        restore_file("a.cr2", "out.tif", "demosaic")
