"""DICOM series are read in patient order, in the units of their modality, and with their geometry."""

from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
from pydicom import Dataset, dcmread, encaps, uid

from pnp_wne import io, restore_file
from tests.cli.helpers import NOISY_GRAY

STORED = np.stack([NOISY_GRAY[top : top + 16, :20] for top in range(4)]).astype(np.uint16) + 900
# A sagittal series: the column index increases toward posterior, and the row index toward inferior.
ORIENTATION = [0, 1, 0, 0, 0, -1]


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def build_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def write_dicom(name, values, **attributes):
    """Write a CT image, or several frames, into the directory "in"."""
    defaults = {"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2.3", "SeriesNumber": 3}
    dataset = build_dataset(**defaults | attributes)
    dataset.set_pixel_data(values, "MONOCHROME2", 12)
    # Some programs start a file like a TIFF.
    dataset.preamble = b"II*\0" + bytes(124)
    dataset.save_as(Path("in", name), enforce_file_format=True)


def write_series(depths=(0, 1, 2, 3), prefix="IM", offset=0, **attributes):
    """Write slices 2.5 mm apart, whose names and instance numbers are not in patient order."""
    for number, depth in zip((2, 0, 3, 1), depths, strict=False):
        geometry = {"ImagePositionPatient": [10 - 2.5 * depth, 20, 30], "ImageOrientationPatient": ORIENTATION}
        defaults = {"PixelSpacing": [0.5, 0.8], "RescaleIntercept": -1024, "RescaleSlope": 1, "InstanceNumber": number}
        write_dicom(f"{prefix}{number}", STORED[depth] + offset, **geometry | defaults | attributes)


def read_values(path="in", dataset=None):
    return np.stack([page.pixels for page in io.read_pages(Path(path), dataset)])


def test_series_is_one_volume_in_hounsfield_units_and_patient_coordinates():
    write_series()
    Path("in", "README.txt").write_text("exported")
    np.testing.assert_array_equal(read_values(), STORED.astype(np.int16) - 1024, strict=True)
    (result,) = restore_file("in", "out", "denoise").files
    assert "Z solved together" in result.notes
    volume = nibabel.load("out/in.nii.gz")
    assert volume.shape == (16, 20, 4)
    assert volume.header.get_zooms() == pytest.approx((0.5, 0.8, 2.5))
    # Row 2, column 5 of slice 3 is at (2.5, 24, 29) in DICOM's axes.
    np.testing.assert_allclose(volume.affine @ [2, 5, 3, 1], [-2.5, -24, 29, 1], atol=1e-5)
    assert np.mean(volume.dataobj) == pytest.approx(STORED.mean() - 1024, abs=1)

    restore_file("in/IM2", "large.nii", "upscale")
    corner = nibabel.load("large.nii").affine @ [-0.5, -0.5, 0, 1]
    np.testing.assert_allclose(corner, volume.affine @ [-0.5, -0.5, 0, 1], atol=1e-5)


def test_repeated_positions_are_time_and_a_duplicate_file_is_ignored():
    write_series(prefix="b", TemporalPositionIdentifier=1)
    write_series(prefix="a", offset=100, TemporalPositionIdentifier=2)
    Path("in/copy").write_bytes(Path("in/a0").read_bytes())
    with io.open_stacks(Path("in")) as (stack,):
        assert (stack.axes, stack.shape) == ("TZ", (2, 4))
    np.testing.assert_array_equal(read_values(), np.concatenate([STORED, STORED + 100]) - 1024.0)
    Path("in/b0").unlink()
    with pytest.raises(ValueError, match="incomplete"):
        read_values()


def test_missing_slice_leaves_no_false_geometry():
    write_series(depths=(0, 1, 3))
    with pytest.warns(UserWarning, match=r"2\.5 to 5 mm apart"), io.open_stacks(Path("in")) as (stack,):
        assert (stack.affine, stack.spacing) == (None, (500, 800))


def test_several_series_require_dataset():
    write_series()
    write_series(prefix="b", SeriesInstanceUID="1.2.4", SeriesNumber=4, SeriesDescription="PET", RescaleSlope=0.5)
    with pytest.raises(ValueError, match=r"3 \(unnamed\), 4 \(PET\).*--dataset"):
        read_values()
    np.testing.assert_array_equal(read_values(dataset="4"), 0.5 * STORED - 1024)


def test_unrelated_images_are_separate_inputs():
    for index in range(2):
        write_dicom(f"{index}.dcm", STORED[index], SeriesInstanceUID=f"1.2.{index}")
    assert [file.output_path.name for file in restore_file("in", "out", "denoise").files] == ["0.nii.gz", "1.nii.gz"]


def test_enhanced_file_uses_the_attributes_of_each_frame():
    frames = [
        build_dataset(
            PlanePositionSequence=[build_dataset(ImagePositionPatient=[2 * index, 0, 0])],
            PixelValueTransformationSequence=[build_dataset(RescaleSlope=index + 1, RescaleIntercept=0)],
        )
        for index in range(4)
    ]
    shared = build_dataset(
        PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=ORIENTATION)],
        PixelMeasuresSequence=[build_dataset(PixelSpacing=[1, 1])],
    )
    write_dicom("a.dcm", STORED, PerFrameFunctionalGroupsSequence=frames, SharedFunctionalGroupsSequence=[shared])
    np.testing.assert_array_equal(read_values("in/a.dcm"), (STORED * np.arange(1, 5)[:, None, None])[::-1])
    with io.open_stacks(Path("in/a.dcm")) as (stack,):
        assert stack.spacing == (2000, 1000, 1000)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.DeflatedExplicitVRLittleEndian, None),
    ],
    ids=["jpeg", "jpeg-ls", "deflate"],
)
def test_compressed_file_has_the_same_values(syntax, encode):
    write_dicom("a.dcm", STORED[0])
    dataset = dcmread("in/a.dcm")
    dataset.file_meta.TransferSyntaxUID = syntax
    if encode is not None:
        dataset.PixelData = encaps.encapsulate([bytes(encode(STORED[0]))])
        dataset["PixelData"].VR = "OB"
    dataset.save_as("b.dcm")
    np.testing.assert_array_equal(read_values("b.dcm"), STORED[:1])
