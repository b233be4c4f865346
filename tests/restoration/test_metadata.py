"""The values, axes and calibration of TIFF, PNG, JPEG and NIfTI files survive a restoration."""

from pathlib import Path
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.TiffImagePlugin import IFDRational
from roifile import ROI_TYPE, ImagejRoi

from pnp_wne import io, restore_file
from pnp_wne.io import _tiff_writer
from tests.cli.helpers import NOISY_GRAY
from tests.io.synthetic_scans import build_header, build_readouts, generate_complex_noise, write_ismrmrd

GRAY = NOISY_GRAY[:16, :20]
IMAGE = 40 * GRAY.astype(np.uint16)


def convert_file(input_name, output_name, factor=1):
    """Copy the pixels without solving, with the metadata of a grid that is `factor` times finer."""
    with io.open_stacks(Path(input_name)) as stacks, Path(output_name).open("w+b") as file:
        io.write_stacks(file, Path(output_name), [stack.refine_grid(io.GridRefinement(factor)) for stack in stacks])


def test_imagej_inverting_lookup_table_changes_no_value():
    tifffile.imwrite("a.tif", IMAGE, photometric="miniswhite", description="ImageJ=1.54f\nmin=0.0\n", metadata=None)
    restore_file("a.tif", "b.tif", "denoise")
    with tifffile.TiffFile("b.tif") as file:
        assert file.asarray().mean() == pytest.approx(IMAGE.mean(), rel=0.01)
        assert file.is_imagej
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
    np.testing.assert_array_equal(io.read_mask(Path("a.tif")), IMAGE.min() == IMAGE)


@pytest.mark.parametrize("image", [IMAGE, GRAY])
def test_interleaved_imagej_composite_has_separate_channels(image):
    channels = np.stack([image, image // 2, image // 3])
    entries = {"Labels": ["DAPI", "GFP", "RFP"], "Ranges": (0.0, 9.0, 1.0, 8.0, 2.0, 7.0)}
    tifffile.imwrite(
        "a.tif",
        np.moveaxis(channels, 0, -1),
        photometric="rgb",
        description="ImageJ=1.54f\nimages=1\nchannels=3\nmode=composite\nunit=micron\n",
        metadata=None,
        extratags=tifffile.imagej_metadata_tag(entries, "<"),
    )
    convert_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert file.series[0].axes == "CYX"
        np.testing.assert_array_equal(file.asarray(), channels)
        for key, value in (entries | {"mode": "composite", "unit": "micron"}).items():
            np.testing.assert_array_equal(file.imagej_metadata[key], value)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"unit": "micron"}, (1, 0.2, 0.2)),
        ({"unit": "Nanometers", "spacing": -3}, (3e-3, 2e-4, 2e-4)),
        ({"unit": "pixel"}, None),
        ({}, None),
    ],
)
def test_imagej_voxel_size_is_read(entries, expected):
    tifffile.imwrite(
        "a.tif", np.stack([IMAGE] * 2), imagej=True, resolution=(5, 5), metadata={"axes": "ZYX", **entries}
    )
    with io.open_stacks(Path("a.tif")) as (stack,):
        assert stack.spacing == pytest.approx(expected)


@pytest.mark.parametrize(
    ("length", "unit"), [(3e-6, "dm"), (3e5, "pm"), (3e3, "Å"), (3e-13, "Mm"), (0.3 / 25400, "in")]
)
def test_ome_lengths_are_converted_to_micrometers(length, unit):
    sizes = {"PhysicalSizeX": 0.1, "PhysicalSizeY": 0.2, "PhysicalSizeZ": length, "PhysicalSizeZUnit": unit}
    tifffile.imwrite("a.ome.tif", np.stack([IMAGE] * 2), metadata={"axes": "ZYX", **sizes})
    with io.open_stacks(Path("a.ome.tif")) as (stack,):
        assert stack.spacing == pytest.approx((0.3, 0.2, 0.1))


def test_upscale_moves_the_imagej_origin_and_regions():
    rectangle = ImagejRoi(roitype=ROI_TYPE.RECT, left=2, top=3, right=7, bottom=9, name="cell")
    polygon = ImagejRoi.frompoints([[1, 2], [8, 2], [5, 9]])
    point = ImagejRoi.frompoints([[4, 6]])
    point.roitype = ROI_TYPE.POINT
    path = np.array([0, 1, 1, 1, 4, 1, 1, 4, 2, 4], np.float32)
    composite = ImagejRoi(roitype=ROI_TYPE.RECT, shape_roi_size=len(path), multi_coordinates=path)
    entries = {"unit": "um", "xorigin": 8, "yorigin": 2.5, "zorigin": 3}
    regions = {"ROI": rectangle.tobytes(), "Overlays": [region.tobytes() for region in (polygon, point, composite)]}
    tifffile.imwrite("a.tif", IMAGE, imagej=True, resolution=(5, 4), metadata=entries | regions)
    restore_file("a.tif", "b.tif", "upscale")
    with tifffile.TiffFile("b.tif") as file:
        assert [file.imagej_metadata[key] for key in entries] == ["um", 16, 5, 3]
        assert file.pages[0].get_resolution() == (10, 8)
        rectangle = ImagejRoi.frombytes(file.imagej_metadata["ROI"])
        polygon, point, composite = map(ImagejRoi.frombytes, file.imagej_metadata["Overlays"])
    assert (rectangle.left, rectangle.top, rectangle.right, rectangle.bottom, rectangle.name) == (4, 6, 14, 18, "cell")
    assert polygon.coordinates().tolist() == [[2, 4], [16, 4], [10, 18]]
    # The center of a pixel becomes the common corner of four.
    assert point.coordinates().tolist() == [[8.5, 12.5]]
    assert composite.multi_coordinates.tolist() == [0, 2, 2, 1, 8, 2, 1, 8, 4, 4]


def test_upscale_moves_ome_shapes_and_omits_bitmaps():
    shapes = [
        '<Polygon ID="Shape:0" Points="1,2 3.5,4"><Transform A00="1" A02="5" A11="1" A12="6"/></Polygon>',
        '<Ellipse ID="Shape:1" X="4" Y="5" RadiusX="1" RadiusY="2" TheZ="1"/>',
        '<Mask ID="Shape:2" X="0" Y="0" Width="8" Height="1"/>',
    ]
    regions = "".join(f'<ROI ID="ROI:{index}"><Union>{shape}</Union></ROI>' for index, shape in enumerate(shapes))
    references = "".join(f'<ROIRef ID="ROI:{index}"/>' for index in range(len(shapes)))
    tifffile.imwrite("a.ome.tif", IMAGE)
    description = tifffile.tiffcomment("a.ome.tif").replace("</Image>", f"{references}</Image>{regions}")
    tifffile.tiffcomment("a.ome.tif", description)
    with pytest.warns(UserWarning, match="bitmaps are omitted"):
        restore_file("a.ome.tif", "b.tif", "upscale", factor=3, max_iter=20)
    root = ElementTree.fromstring(tifffile.tiffcomment("b.tif"))
    assert root.find(".//{*}Polygon").get("Points") == "3.0,6.0 10.5,12.0"
    assert [float(root.find(".//{*}Transform").get(name)) for name in ("A00", "A02", "A12")] == [1, 15, 18]
    assert [float(root.find(".//{*}Ellipse").get(name)) for name in ("X", "RadiusY", "TheZ")] == [12, 6, 1]
    assert [reference.get("ID") for reference in root.iterfind(".//{*}ROIRef")] == ["ROI:0", "ROI:1"]


@pytest.mark.parametrize(
    ("axes", "shape", "expected_shape"),
    [("TZC", (4, 2, 3), (2, 4, 3)), ("TZ", (3, 2), (2, 3)), ("T", (2,), (1, 2)), ("ZC", (2, 3), (2, 1, 3))],
)
def test_nifti_has_depth_time_and_channels_on_their_axes(axes, shape, expected_shape):
    page_numbers = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    entries = {"axes": f"{axes}YX", "unit": "mm", "spacing": 3, "finterval": 2, "tunit": "min"}
    tifffile.imwrite("a.tif", page_numbers[..., None, None] + IMAGE, imagej=True, resolution=(5, 4), metadata=entries)
    convert_file("a.tif", "b.nii")
    volume = nibabel.load("b.nii")
    assert volume.shape == (*IMAGE.shape, *expected_shape)
    expected = np.einsum(f"{axes}->{''.join(sorted(axes, key='ZTC'.index))}", page_numbers).reshape(expected_shape)
    np.testing.assert_array_equal(volume.dataobj[0, 0] - IMAGE[0, 0], expected)
    assert volume.header.get_zooms()[:4] == pytest.approx((0.25, 0.2, 3, 120))


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_mri_repetitions_are_on_the_fourth_nifti_axis():
    kspace = generate_complex_noise(1, 16, 24)
    readouts = []
    for repetition, slice_index in np.ndindex(3, 2):
        gain = 1 + 2 * repetition + slice_index
        readouts += build_readouts(gain * kspace, range(24), repetition=repetition, slice=slice_index)
    write_ismrmrd("a.mrd", readouts, build_header())
    restore_file("a.mrd", "a.nii", "mri", sigma=0)
    means = nibabel.load("a.nii").get_fdata().mean((0, 1))
    np.testing.assert_allclose(means / means[0, 0], [[1, 3, 5], [2, 4, 6]], rtol=0.01)


@pytest.mark.parametrize(("raster_type", "offset"), [(1, 0), (2, 0.5)], ids=["area", "point"])
def test_geotiff_tags_are_rescaled(raster_type, offset):
    matrix = np.array([[10, 2, 0, 5e5], [3, -10, 0, 4e6], [0, 0, 0, 0], [0, 0, 0, 1]])
    keys = (1, 1, 0, 2, 1025, 0, 1, raster_type, 1026, 34737, 5, 0)
    statistics = '<Item name="STATISTICS_MEAN" sample="0">3</Item>'
    tags = [
        (33550, "d", 3, (10, 20, 1)),
        (33922, "d", 6, (1, 2, 0, 5e5, 4e6, 0)),
        (34264, "d", 16, matrix.ravel().tolist()),
        (34735, "H", len(keys), keys),
        (34737, "s", 0, " UTM|"),
        (42112, "s", 0, f'<GDALMetadata>{statistics}<Item name="SCALE">2</Item></GDALMetadata>'),
        (50844, "d", 92, [4.0] * 92),
    ]
    tifffile.imwrite("a.tif", IMAGE, metadata=None, extratags=tags)
    convert_file("a.tif", "b.tif", factor=2)
    assert b" UTM|" in Path("b.tif").read_bytes()
    with tifffile.TiffFile("b.tif") as file:
        get_value = file.pages[0].tags.valueof
        assert get_value(33550) == (5, 10, 1)
        assert get_value(33922) == (2 + offset, 4 + offset, 0, 5e5, 4e6, 0)
        np.testing.assert_allclose(
            np.reshape(get_value(34264), (4, 4)) @ [6 + offset, 8 + offset, 0, 1], matrix @ [3, 4, 0, 1]
        )
        assert get_value(34735) == keys
        assert get_value(42112) == '<GDALMetadata><Item name="SCALE">2</Item></GDALMetadata>'
        assert list(get_value(50844)[:10]) == [4, 4, 8.5, 8.5, 4, 4, 4, 8, 8, 4]


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("uint16", 0), ("float32", np.finfo("float32").min)])
def test_gdal_nodata_is_excluded_and_stays_undefined(dtype, nodata):
    values = (IMAGE + 100).astype(dtype)
    values[:5, :5] = nodata
    tifffile.imwrite(
        "a.tif", values, metadata=None, extratags=[(42113, "s", 0, repr(float(nodata)).removesuffix(".0"))]
    )
    restore_file("a.tif", "b.tif", "upscale", dtype="input")
    np.save("nan.npy", np.where(values == nodata, np.nan, values).astype(np.float32))
    restore_file("nan.npy", "expected.npy", "upscale")
    expected = np.load("expected.npy")
    expected[:10, :10] = nodata
    with tifffile.TiffFile("b.tif") as file:
        assert float(file.pages[0].tags.valueof(42113)) == nodata
        assert file.asarray().dtype == dtype
        np.testing.assert_allclose(file.asarray(), expected, atol=1)


def test_inpaint_fills_only_the_undefined_pixels_that_the_mask_selects():
    values = IMAGE + 100
    values[2, 2] = values[8, 8] = 0
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, "0")])
    mask = np.ones(values.shape, np.uint8)
    mask[8, 8] = 0
    tifffile.imwrite("mask.tif", mask, extratags=[(42113, "s", 0, "0")])
    restore_file("a.tif", "b.tif", "inpaint", mask="mask.tif")
    assert np.argwhere(tifffile.imread("b.tif") == 0).tolist() == [[2, 2]]


def test_defined_pixel_is_never_stored_as_nodata():
    page = io.Page(np.array([[0, 7]], np.uint8)).mark_nodata(0)
    page.pixels[0, 1] = -3
    assert page.to_stored().tolist() == [[0, 1]]


@pytest.mark.parametrize("name", ["b.jpg", "b.png", "b.tif"])
def test_exif_and_xmp_describe_the_upright_enlarged_image(name):
    exif = Image.Exif()
    exif.update({274: 6, 282: 300, 283: 200, 296: 2})
    exif.get_ifd(0x8769).update({40962: 20, 40963: 16, 36867: "2020:01:01 00:00:00"})
    exif.get_ifd(0x8825).update({1: "N"})
    xmp = b'<a tiff:Orientation="6" exif:PixelXDimension="20"><tiff:XResolution>300/1</tiff:XResolution></a>'
    Image.fromarray(GRAY).save("a.jpg", exif=exif, xmp=xmp, dpi=(300, 200))
    convert_file("a.jpg", name, factor=2)
    expected = b'<a tiff:Orientation="1" exif:PixelYDimension="40"><tiff:YResolution>600/1</tiff:YResolution></a>'
    assert next(io.read_pages(Path(name))).metadata.xmp == expected
    with Image.open(name) as image:
        assert image.info["dpi"] == pytest.approx((400, 600), abs=0.1)
        tags = image.getexif()
        assert (tags[282], tags[283]) == (400, 600)
        assert tags.get_ifd(0x8769) == {40962: 32, 40963: 40, 36867: "2020:01:01 00:00:00"}
        assert tags.get_ifd(0x8825) == {1: "N"}


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_exif_and_gps_pass_through_tiff(is_bigtiff, monkeypatch):
    monkeypatch.setattr(_tiff_writer, "_MAX_CLASSIC_TIFF_BYTES", 0 if is_bigtiff else 2**31)
    exif = Image.Exif()
    exif[271] = "Maker"
    exif.get_ifd(0x8769).update({33434: IFDRational(1, 4), 34855: 800, 40965: {1: "R98"}})
    exif.get_ifd(0x8825).update({1: "N", 2: (48.0, 51.0, 29.5)})
    Image.fromarray(GRAY).save("a.png", exif=exif)
    for input_name, output_name in [("a.png", "b.tif"), ("b.tif", "c.tif"), ("c.tif", "d.png")]:
        convert_file(input_name, output_name)
    with tifffile.TiffFile("c.tif") as file:
        assert file.is_bigtiff == is_bigtiff
        assert file.pages[0].tags["ExifTag"].value["ExposureTime"] == (1, 4)
        assert file.pages[0].tags["GPSTag"].value["GPSLatitude"] == (48, 1, 51, 1, 59, 2)
        np.testing.assert_array_equal(file.asarray(), GRAY)
    with Image.open("d.png") as image:
        assert image.getexif().get_ifd(0x8769)[34855] == 800
        assert image.getexif().get_ifd(0xA005) == {1: "R98"}


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"), [("uint8", "uint16"), ("uint16", "uint8"), ("float32", "uint8")]
)
def test_dtype_preserves_opacity(input_dtype, output_dtype):
    opacity = np.where(GRAY.mean() < GRAY, 1, 0.2)
    opaque_value = 1 if input_dtype == "float32" else np.iinfo(input_dtype).max
    values = np.dstack([GRAY, GRAY, GRAY, opaque_value * opacity]).astype(input_dtype)
    tifffile.imwrite("a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    restore_file("a.tif", "b.tif", "denoise", dtype=output_dtype)
    np.testing.assert_allclose(tifffile.imread("b.tif")[..., 3], np.iinfo(output_dtype).max * opacity)
