"""Reading image files."""

import struct
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import ExifTags, Image, ImageOps

from pnp_wne import io

RGB = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
HALF_OPAQUE = np.full_like(GRAY, 128)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def read_only_page(path, **options):
    (page,) = io.read_pages(path, **options)
    return page


@pytest.fixture
def round_trip_tiff(tmp_path):
    def write_and_read(values, **options):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        return read_only_page(tmp_path / "a.tif")

    return write_and_read


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    path = tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_only_page(path).pixels, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_palette_image_is_read_as_colors(tmp_path, suffix):
    image = Image.fromarray(RGB).quantize(16)
    image.save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_only_page(tmp_path / f"a{suffix}").pixels, image.convert("RGB"))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (RGB, {"compression": "lzw"}, RGB),
        (RGB.transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}, RGB),
        (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
        (GRAY.astype(np.uint16), {"byteorder": ">"}, GRAY),
        (GRAY.astype(np.float32), {"tile": (16, 16)}, GRAY),
        (GRAY >> 4, {"bitspersample": 4}, 17 * (GRAY >> 4)),
    ],
    ids=["lzw", "planar", "miniswhite", "big-endian", "tiled", "4-bit"],
)
def test_tiff_storage_variants_are_decoded(round_trip_tiff, stored, options, expected):
    np.testing.assert_array_equal(round_trip_tiff(stored, **options).pixels, expected)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_signed_miniswhite_tiff_is_not_inverted(round_trip_tiff, dtype):
    values = (GRAY / 40 - 3.14).astype(dtype)
    np.testing.assert_array_equal(round_trip_tiff(values, photometric="miniswhite").pixels, values, strict=True)


def test_associated_alpha_is_unpremultiplied(round_trip_tiff):
    page = round_trip_tiff(np.dstack([RGB // 2, HALF_OPAQUE]), photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(page.pixels, RGB, atol=2)


def test_unspecified_extra_sample_is_a_channel(round_trip_tiff):
    page = round_trip_tiff(np.dstack([RGB, HALF_OPAQUE]), photometric="rgb", extrasamples=["unspecified"])
    assert page.pixels.shape == (9, 12, 4)
    assert page.alpha is None


def test_cmyk_tiff_is_rejected(round_trip_tiff):
    with pytest.raises(ValueError, match="SEPARATED"):
        round_trip_tiff(np.dstack([RGB, HALF_OPAQUE]), photometric="separated", compression="jpeg")


def test_image_in_subifd_is_read_instead_of_its_preview(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::2, ::2], subifds=1, subfiletype=1, metadata=None)
        writer.write(RGB, metadata=None)
    np.testing.assert_array_equal(read_only_page(tmp_path / "a.tif").pixels, RGB)


@pytest.mark.parametrize("suffix", [".btf", ".tf8", ".lsm", ".png"])
def test_tiff_is_recognized_under_any_suffix(tmp_path, rng, suffix):
    stack = rng.integers(2**16, size=(5, 9, 12), dtype=np.uint16)
    tifffile.imwrite(tmp_path / f"a{suffix}", stack, bigtiff=True)
    np.testing.assert_array_equal([page.pixels for page in io.read_pages(tmp_path / f"a{suffix}")], stack)


def test_netpbm_bit_depth_is_preserved(tmp_path, rng):
    integers = rng.integers(2**16, size=(9, 12), dtype=np.uint16)
    floats = rng.random((9, 12), np.float32)
    (tmp_path / "a.pgm").write_bytes(b"P5 12 9 65535\n" + integers.astype(">u2").tobytes())
    (tmp_path / "a.pfm").write_bytes(b"Pf 12 9 -1.0\n" + floats[::-1].astype("<f4").tobytes())
    np.testing.assert_array_equal(read_only_page(tmp_path / "a.pgm").pixels, integers, strict=True)
    np.testing.assert_array_equal(read_only_page(tmp_path / "a.pfm").pixels, floats, strict=True)


def test_webp_alpha_and_frames_are_read(tmp_path):
    frames = [Image.fromarray(np.dstack([image, GRAY | 1])) for image in (RGB, 255 - RGB)]
    frames[0].save(tmp_path / "a.webp", lossless=True, save_all=True, append_images=frames[1:])
    for page, frame in zip(io.read_pages(tmp_path / "a.webp"), frames, strict=True):
        np.testing.assert_array_equal(np.dstack([page.pixels, page.alpha]), frame)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jp2", imagecodecs.jpeg2k_encode(257 * RGB.astype(np.uint16)), "JPEG2000"),
        ("a.ppm", b"P6 12 9 65535\n" + RGB.astype(">u2").tobytes(), "PPM"),
        ("a.png", imagecodecs.apng_encode(np.stack([RGB, 255 - RGB])), "animated PNG"),
    ],
    ids=["jp2", "ppm", "apng"],
)
def test_unsupported_format_is_rejected_with_file_and_format_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_only_page(tmp_path / name)


def test_stack_is_read_from_every_container(tmp_path, rng):
    stack = rng.random((5, 9, 12)).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True)
    np.save(tmp_path / "a.npy", stack)
    scipy.io.savemat(tmp_path / "a.mat", {"frames": np.moveaxis(stack, 0, 2), "exposure": 3})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/frames"] = stack
    paths = io.list_files(tmp_path, io.IMAGE_SUFFIXES)
    assert len(paths) == 4
    for path in paths:
        np.testing.assert_array_equal([page.pixels for page in io.read_pages(path)], stack)


def test_file_with_several_arrays_requires_dataset(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"first": GRAY, "second": GRAY.T})
    with pytest.raises(ValueError, match=r"\['first', 'second'\]"):
        read_only_page(tmp_path / "a.mat")
    np.testing.assert_array_equal(read_only_page(tmp_path / "a.mat", dataset="second").pixels, GRAY.T)


def test_matlab_double_stored_as_integers_is_read_as_float(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"x": GRAY})
    content = bytearray(path.read_bytes())
    # Change the class in the array's flags from uint8 to double.
    content[144] = 6
    path.write_bytes(content)
    np.testing.assert_array_equal(read_only_page(path).pixels, GRAY.astype(float), strict=True)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".npy", ".h5"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.9])
def test_truncated_file_is_rejected_with_its_name(tmp_path, rng, suffix, retained_fraction):
    path = tmp_path / f"truncated{suffix}"
    page_count = 2 if suffix == ".tif" else 1
    io.write_pages(path, [io.Page(rng.integers(256, size=(64, 64)))] * page_count, [np.dtype(np.uint8)] * page_count)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=path.name):
        list(io.read_pages(path))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_image_is_rejected_from_its_header(tmp_path):
    content = bytearray(imagecodecs.png_encode(GRAY.copy()))
    content[16:24] = struct.pack(">II", 11000, 11000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ValueError, match="100 megapixels"):
        read_only_page(tmp_path / "a.png")
