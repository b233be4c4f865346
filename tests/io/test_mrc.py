"""MRC files keep their values, geometry and headers."""

from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile

from pnp_wne import io, restore_file
from tests.cli.helpers import CLEAN_GRAY, NOISY_GRAY
from tests.helpers import compute_psnr
from tests.restoration.test_metadata import convert_file

VOLUME = np.stack([NOISY_GRAY[top : top + 16, :20] for top in range(4)]).astype(np.int16)


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_volume_is_denoised_and_keeps_its_header():
    with mrcfile.new("a.rec", VOLUME) as file:
        file.voxel_size = (2, 3, 5)
        file.set_extended_header(np.arange(4, dtype="f4"))
        file.header.exttyp = b"MRCO"
    (result,) = restore_file("a.rec", "out/", "denoise", dtype="float32").files
    assert "0.0005 x 0.0003 x 0.0002 um" in result.notes
    assert mrcfile.validate("out/a.mrc")
    truth = np.stack([CLEAN_GRAY[top : top + 16, :20] for top in range(4)])
    with mrcfile.open("out/a.mrc") as file:
        assert compute_psnr(file.data.copy(), truth) > compute_psnr(VOLUME.astype(float), truth) + 2
        assert file.voxel_size.item() == (2, 3, 5)
        assert file.extended_header.tobytes() == np.arange(4, dtype="f4").tobytes()


def test_upscale_keeps_the_cell_and_the_position_of_its_corner():
    with mrcfile.new("a.mrc", VOLUME[0]) as file:
        file.voxel_size = (2, 4, 1)
        file.header.origin = (10, 20, 30)
    restore_file("a.mrc", "b.mrc.gz", "upscale")
    with mrcfile.open("b.mrc.gz") as file:
        assert file.data.shape == (32, 40)
        assert file.voxel_size.item() == (1, 2, 1)
        assert file.header.origin.item() == (9.5, 19, 30)


@pytest.mark.parametrize(
    ("shape", "is_image_stack", "axes"),
    [((4, 16, 20), False, "Z"), ((4, 16, 20), True, "I"), ((2, 2, 16, 20), False, "TZ")],
)
@pytest.mark.parametrize("dtype", ["<i2", ">f4"])
def test_axes_and_voxel_size_survive_a_conversion(shape, is_image_stack, axes, dtype):
    values = VOLUME.reshape(shape).astype(dtype)
    with mrcfile.new("a.mrc", values) as file:
        if is_image_stack:
            file.set_image_stack()
        file.voxel_size = (2, 3, 5)
    for input_name, output_name in [("a.mrc", "b.mrc"), ("b.mrc", "c.tif"), ("c.tif", "d.mrc")]:
        convert_file(input_name, output_name)
    np.testing.assert_array_equal(tifffile.imread("c.tif"), values)
    assert mrcfile.validate("d.mrc")
    with io.open_stacks(Path("d.mrc")) as (stack,):
        assert stack.axes == axes
        assert stack.spacing == pytest.approx((5e-4, 3e-4, 2e-4))


@pytest.mark.parametrize(("imod_flags", "expected"), [(0, 200), (1, -56)])
def test_bytes_are_unsigned_if_imod_says_so(imod_flags, expected):
    mrcfile.write("a.mrc", np.full((8, 8), -56, np.int8))
    with Path("a.mrc").open("r+b") as file:
        file.seek(152)
        file.write(np.array([1146047817, imod_flags], "<i4").tobytes())
    assert next(io.read_pages(Path("a.mrc"))).pixels[0, 0] == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_truncated_file_is_rejected():
    mrcfile.write("a.mrc", VOLUME)
    Path("a.mrc").write_bytes(Path("a.mrc").read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.mrc.*truncated"):
        restore_file("a.mrc", "b.mrc", "denoise")
