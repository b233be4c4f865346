"""FITS files keep their meaning: roles of extensions, undefined pixels, units and world coordinates."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

from pnp_wne import io, restore_file
from pnp_wne.io._fits_header import is_flux_per_pixel
from tests.cli.helpers import CLEAN_GRAY

CLEAN = 1000 + CLEAN_GRAY[:20, :24]
IMAGE = (CLEAN + 5 * np.random.default_rng(0).normal(size=CLEAN.shape)).astype(np.float32)
TAN = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0, "CRVAL2": 20.0, "CRPIX1": 7.0, "CRPIX2": -30.0}
CD = {"CD1_1": -1e-4, "CD1_2": 2e-5, "CD2_1": 3e-5, "CD2_2": 1e-4}
PC = {keyword.replace("CD", "PC"): value for keyword, value in CD.items()}
SIP = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 3, "B_ORDER": 3, "A_2_0": 1e-3, "B_1_2": 1e-4}
PLATE = {
    **{"PLTRAH": 14, "PLTRAM": 29, "PLTRAS": 56.0, "PLTDECSN": "-", "PLTDECD": 62, "PLTDECM": 41, "PLTDECS": 5.0},
    **{"CNPIX1": 5000, "CNPIX2": 9000, "XPIXELSZ": 25.3, "YPIXELSZ": 25.3, "PLTSCALE": 67.2},
    **{f"PPO{index}": 177500.0 if index % 3 == 0 else 0.0 for index in range(1, 7)},
    **{f"AMD{axis}{index}": {1: 67.2, 2: 0.1, 4: 1e-4}.get(index, 0.0) for axis in "XY" for index in range(1, 21)},
}


def write_extensions(*extensions):
    fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto("a.fits")


@pytest.mark.parametrize("hdu_class", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize(("section", "offset"), [("hdrLoc", 3), ("hdrLoc", 400), ("hdrLoc", 2879), ("datLoc", 100)])
def test_truncated_extension_is_rejected(hdu_class, section, offset):
    write_extensions(hdu_class(IMAGE), hdu_class(IMAGE))
    with fits.open("a.fits") as hdus:
        size = hdus.fileinfo(2)[section] + offset
    Path("b.fits").write_bytes(Path("a.fits").read_bytes()[:size])
    assert len(list(io.read_pages(Path("a.fits")))) == 2
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=r"b\.fits.*truncated"):
        list(io.read_pages(Path("b.fits")))


def test_missing_final_padding_is_accepted():
    fits.writeto("a.fits", IMAGE)
    Path("b.fits").write_bytes(Path("a.fits").read_bytes()[: 2880 + IMAGE.nbytes])
    with warnings.catch_warnings(action="ignore"):
        (page,) = io.read_pages(Path("b.fits"))
    np.testing.assert_array_equal(page.pixels, IMAGE)


@pytest.mark.parametrize(("name", "power"), [("ERR", 1), ("VAR", 2), ("IVAR", -2)])
def test_uncertainty_and_flags_are_used_and_copied(name, power):
    sigma = np.broadcast_to(np.linspace(4, 8, 24, dtype=np.float32), IMAGE.shape)
    flags = np.zeros(IMAGE.shape, np.uint16)
    flags[5:7, 8:11] = 40000
    arrays = {"SCI": IMAGE + 25 * (flags > 0), name: sigma**power, "DQ": flags, "SAMP": flags // 7}
    write_extensions(*(fits.ImageHDU(values, name=key) for key, values in arrays.items()))
    (file,) = restore_file("a.fits", "b.fits", "denoise").files
    assert [page.bad_pixels for page in file.metrics] == [6]
    np.save("masked.npy", np.where(flags > 0, np.nan, IMAGE))
    np.save("sigma.npy", sigma)
    restore_file("masked.npy", "expected.npy", "denoise", sigma_map="sigma.npy")
    np.testing.assert_allclose(fits.getdata("b.fits", "SCI"), np.load("expected.npy"), atol=0.01)
    assert fits.FITSDiff("a.fits", "b.fits", ignore_hdus=["SCI"]).identical


def test_companions_are_matched_by_version_and_informational_flags_are_ignored():
    flags = np.full(IMAGE.shape, 32, np.int32)
    flags[0, 0] = 33
    write_extensions(
        *(fits.ImageHDU(IMAGE, name="SCI", ver=version) for version in (1, 2)),
        *(fits.ImageHDU(np.full(IMAGE.shape, float(version)), name="ERR", ver=version) for version in (1, 2)),
        fits.ImageHDU(flags, fits.Header({"MP_BAD": 0}), name="MASK", ver=1),
    )
    with io.open_stacks(Path("a.fits")) as stacks:
        assert [stack.read_sigma(0).mean() for stack in stacks] == [1, 2]
        assert stacks[0].read_bad_pixels(0).sum() == 1
        assert stacks[1].read_bad_pixels is None


def test_placeholder_uncertainty_and_inverted_mask_are_ignored():
    write_extensions(
        fits.ImageHDU(IMAGE, name="SCI"),
        fits.ImageHDU(0 * IMAGE, name="ERR"),
        fits.ImageHDU(np.ones(IMAGE.shape, np.uint8), name="MASK"),
    )
    with pytest.warns(UserWarning, match="mask is ignored"):
        (file,) = restore_file("a.fits", "b.fits", "denoise").files
    assert file.metrics[0].sigma > 2


@pytest.mark.parametrize(("unit", "scale"), [("Jy/pixel", 1 / 4), ("MJy/sr", 1)])
def test_upscale_conserves_flux_and_enlarges_companions(unit, scale):
    flags = np.zeros(IMAGE.shape, np.uint16)
    flags[3, 4] = 40000
    header = fits.Header({"BUNIT": unit, **TAN, **CD})
    arrays = {"SCI": IMAGE, "VAR": np.full_like(IMAGE, 25), "DQ": flags}
    write_extensions(*(fits.ImageHDU(values, header, name) for name, values in arrays.items()))
    restore_file("a.fits", "b.fits", "upscale")
    with fits.open("b.fits") as hdus:
        assert hdus["SCI"].data.mean() == pytest.approx(scale * IMAGE.mean(), rel=1e-3)
        np.testing.assert_array_equal(hdus["VAR"].data, np.full((40, 48), 25 * scale**2))
        np.testing.assert_array_equal(hdus["DQ"].data, np.kron(flags, np.ones((2, 2))))
        assert hdus["DQ"].header["CRPIX1"] == 13.5


def test_units_are_classified_as_flux_or_surface_brightness():
    for unit in ("Jy/pixel", "Jy pix-1", "W/m2/pixel", "ELECTRONS/S", "e-/s", "adu", "nanomaggy", "1e-17 erg/s/cm2"):
        assert is_flux_per_pixel(unit), unit
    for unit in ("", "K", "MJy/sr", "Jy/beam", "mag/arcsec2", "erg/s/cm2/arcsec2", "km/s", "1e-3 K", "pixel"):
        assert not is_flux_per_pixel(unit), unit


@pytest.mark.parametrize(
    ("keywords", "key"),
    [
        (TAN | CD, " "),
        (TAN | PC, " "),
        (TAN | {"CDELT1": -1e-4, "CDELT2": 2e-4, "CROTA2": 30.0}, " "),
        ({"CTYPE1": "X", "CTYPE2": "Y"}, " "),
        (TAN | CD | {f"{keyword}A": value for keyword, value in (TAN | PC).items()}, "A"),
        (TAN | CD | SIP, " "),
        (TAN | CD | {"CTYPE1": "RA---TPV", "CTYPE2": "DEC--TPV", "PV1_1": 1.0, "PV2_1": 1.0, "PV1_4": 9.0}, " "),
        (TAN | PC | {"CTYPE3": "FREQ", "CRVAL3": 1e9, "PC3_1": 5.0, "PC1_3": 1e-4}, " "),
        (PLATE, " "),
    ],
    ids=["cd", "pc", "crota", "defaults", "alternate", "sip", "tpv", "coupled", "plate"],
)
def test_refined_grid_has_the_same_world_coordinates(keywords, key):
    fits.writeto("a.fits", IMAGE, fits.Header(keywords))
    with io.open_stacks(Path("a.fits")) as (stack,), Path("b.fits").open("w+b") as file:
        io.write_stacks(file, Path("b.fits"), [stack.refine_grid(io.GridRefinement(3))])
    with warnings.catch_warnings(action="ignore"):
        old_wcs = WCS(fits.getheader("a.fits"), key=key)
        new_wcs = WCS(fits.getheader("b.fits"), key=key)
    old_pixels = np.array([[0.0, 0, 2], [23, 19, 2], [5, 11, 0]])[:, : old_wcs.naxis]
    new_pixels = old_pixels.copy()
    new_pixels[:, :2] = 3 * old_pixels[:, :2] + 1
    np.testing.assert_allclose(new_wcs.all_pix2world(new_pixels, 0), old_wcs.all_pix2world(old_pixels, 0), rtol=1e-11)


def test_upscale_repairs_a_nonstandard_card():
    fits.writeto("a.fits", IMAGE, fits.Header(TAN | CD | {"SKEW": "12345678"}))
    Path("b.fits").write_bytes(Path("a.fits").read_bytes().replace(b"'12345678'", b"-1.5, -2.5"))
    with warnings.catch_warnings(action="ignore"):
        restore_file("b.fits", "c.fits", "upscale")
    assert fits.getval("c.fits", "SKEW") == "-1.5, -2.5"


def test_upscale_rejects_a_distortion_table_only_for_a_fits_output():
    fits.writeto("a.fits", IMAGE, fits.Header(TAN | CD | {"CPDIS1": "Lookup"}))
    with pytest.raises(ValueError, match="CPDIS1"):
        restore_file("a.fits", "b.fits", "upscale")
    assert restore_file("a.fits", "b.tif", "upscale").written


@pytest.mark.parametrize(
    ("dtype", "blank", "nodata"), [("int16", -32768, -32768), ("int16", 0, 0), ("uint16", 32767, 65535)]
)
def test_blank_pixels_are_excluded_and_stay_undefined(dtype, blank, nodata):
    values = IMAGE.astype(dtype)
    values[4:8, 4:8] = nodata
    hdu = fits.PrimaryHDU(values)
    hdu.header["BLANK"] = blank
    hdu.writeto("a.fits")
    is_undefined = values == nodata
    restore_file("a.fits", "b.fits", "denoise", sigma=5, dtype="input")
    with fits.open("b.fits", do_not_scale_image_data=True) as (output,):
        assert output.header["BLANK"] == blank
        np.testing.assert_array_equal(output.data == blank, is_undefined)
    restore_file("a.fits", "c.fits", "denoise", sigma=5, dtype="float32")
    result = fits.getdata("c.fits")
    np.testing.assert_array_equal(np.isnan(result), is_undefined)
    assert np.nanstd(result - CLEAN) < 5
