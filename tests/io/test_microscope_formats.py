"""CZI, ND2 and LIF files, and the message for a reader that is not installed.

`two_scenes.czi.gz` holds `VALUES`, written by pylibCZIrw 6.1. No library writes ND2, so its reader is replaced.
"""

import gzip
import re
import struct
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import nd2
import numpy as np
import pytest
import tifffile

from pnp_wne import io
from tests.cli.helpers import run_command
from tests.restoration.test_metadata import convert_file

# (scene, T, Z, C, Y, X)
VALUES = np.arange(2 * 2 * 3 * 2 * 6 * 8, dtype=np.uint16).reshape(2, 2, 3, 2, 6, 8)
CZI_PATH = Path(__file__).with_name("two_scenes.czi.gz")


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_czi(_monkeypatch):
    Path("a.czi").write_bytes(gzip.decompress(CZI_PATH.read_bytes()))


def write_lif(_monkeypatch):
    """Write each scene as an image. A dimension has its identifier, length, extent and stride in bytes."""
    dimensions = [(1, 8, 7e-7, 2), (2, 6, 1e-6, 16), (3, 3, -1e-6, 192), (4, 2, 4, 576)]
    description = "<Channels>" + "".join(
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1" '
        f'Unit="" LUTName="Green" IsLUTInverted="0" BytesInc="{96 * index}" BitInc="0"/>'
        for index in range(2)
    )
    description += "</Channels><Dimensions>" + "".join(
        f'<DimensionDescription DimID="{identifier}" NumberOfElements="{length}" Origin="0" Length="{extent}" Unit="m" '
        f'BytesInc="{stride}" BitInc="0"/>'
        for identifier, length, extent, stride in dimensions
    )
    images = "".join(
        f'<Element Name="{index}"><Data><Image><ImageDescription>{description}</Dimensions></ImageDescription></Image>'
        f'</Data><Memory Size="{VALUES[0].nbytes}" MemoryBlockID="{index}"/></Element>'
        for index in range(2)
    )
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="a"><Children>{images}</Children></Element>'
    xml += "</LMSDataContainerHeader>"
    content = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    for index, values in enumerate(VALUES):
        content += struct.pack("<IIBQBI", 0x70, 16, 0x2A, values.nbytes, 0x2A, 1)
        content += str(index).encode("utf-16-le") + values.tobytes()
    Path("a.lif").write_bytes(content)


def write_nd2(monkeypatch):
    """Provide a file whose loop over the stage positions is inside that over time."""
    volume = SimpleNamespace(axesCalibrated=(True, True, True), axesCalibration=(0.1, 0.2, 0.5))
    channels = [
        SimpleNamespace(volume=volume, channel=SimpleNamespace(name=name, emissionLambdaNm=wavelength))
        for name, wavelength in [("DAPI", 461), ("EGFP", 509)]
    ]
    file = SimpleNamespace(
        sizes={"T": 2, "P": 2, "Z": 3, "C": 2, "Y": 6, "X": 8},
        metadata=SimpleNamespace(channels=channels),
        experiment=[SimpleNamespace(type="TimeLoop", parameters=SimpleNamespace(periodMs=4000))],
        read_frame=VALUES.swapaxes(0, 1).reshape(-1, 2, 6, 8).__getitem__,
    )
    monkeypatch.setattr(nd2, "ND2File", lambda _: nullcontext(file))
    Path("a.nd2").touch()


@pytest.mark.parametrize(
    ("name", "write_file", "time_step", "channel_names"),
    [
        ("a.czi", write_czi, None, ("DAPI", "EGFP")),
        ("a.lif", write_lif, 4, None),
        ("a.nd2", write_nd2, 4, ("DAPI", "EGFP")),
    ],
)
def test_scenes_and_calibration_reach_a_tiff(name, write_file, time_step, channel_names, monkeypatch):
    write_file(monkeypatch)
    convert_file(name, "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert [series.axes for series in file.series] == ["TZCYX"] * 2
        np.testing.assert_array_equal([series.asarray() for series in file.series], VALUES)
    with io.open_stacks(Path("b.tif")) as (stack, _):
        assert stack.spacing == pytest.approx((0.5, 0.2, 0.1))
        assert stack.time_step == time_step
        assert channel_names in (None, stack.channel_names)
    np.testing.assert_array_equal(next(io.read_pages(Path(name), "1")).pixels, VALUES[1, 0, 0, 0])
    with pytest.raises(ValueError, match=r"dataset is 'x'.*\['0', '1'\]"):
        next(io.read_pages(Path(name), "x"))


@pytest.mark.parametrize("suffix", ["czi", "nd2", "lif", "mrc", "dcm"])
def test_damaged_file_is_named(suffix):
    Path(f"a.{suffix}").write_bytes(bytes(range(200)))
    with pytest.raises(ValueError, match=f"Cannot read a.{suffix}"):
        next(io.read_pages(Path(f"a.{suffix}")))


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        ("a.czi -o b.tif", "czifile", "formats"),
        ("a.nd2 -o b.tif", "nd2", "formats"),
        ("a.lif -o b.tif", "liffile", "formats"),
        ("a.mrc -o b.tif", "mrcfile", "formats"),
        ("a.dcm -o b.tif", "pydicom", "formats"),
        ("a.npy -o b.zarr", "zarr", "zarr"),
        ("a.npy -o b.tif --scheduler tcp://127.0.0.1:1", "distributed", "dask"),
    ],
)
def test_missing_extra_gives_the_install_command(arguments, module, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    with Path(arguments.split()[0]).open("wb") as file:
        np.save(file, VALUES[0, 0, 0, 0])
    assert run_command(f"denoise {arguments}") == 1
    assert f"pip install 'pnp-wne[{extra}]'" in capsys.readouterr().err


def test_no_module_imports_an_extra_at_its_top_level():
    pattern = r"^(?:import|from) (?:cloudpickle|czifile|dask|distributed|liffile|mrcfile|nd2|pydicom|roifile|zarr)\b"
    paths = list(Path(io.__file__).parents[1].rglob("*.py"))
    assert len(paths) > 100
    assert [path for path in paths if re.search(pattern, path.read_text("utf-8"), re.MULTILINE)] == []
