"""OME-Zarr stores and plain Zarr arrays keep their values, coordinates and metadata."""

import errno
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr

from pnp_wne import io, restore_file
from pnp_wne.io import _zarr_writer
from tests.cli.helpers import CLEAN_GRAY, NOISY_GRAY, run_command
from tests.helpers import compute_psnr

AXES = [
    {"name": "t", "type": "time", "unit": "minute"},
    {"name": "c", "type": "channel"},
    *({"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"),
]
CHANNELS = [
    {"label": label, "color": "00FF00", "window": {"min": 0, "max": 9, "start": 1, "end": 8}}
    for label in ("DAPI", "GFP")
]
VALUES = np.random.default_rng(0).integers(0, 4000, (2, 2, 3, 21, 18), np.uint16)
IMAGE = NOISY_GRAY[:24, :32]


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_group(path, version, **attributes):
    nested = attributes if version == "0.4" else {"ome": {"version": version, **attributes}}
    return zarr.create_group(path, zarr_format=2 if version == "0.4" else 3, attributes=nested | {"owner": "lab"})


def write_image(path, values=VALUES, version="0.5", **array_options):
    """Write an image of two levels whose axes are the last ones of TCZYX."""
    ndim = values.ndim
    datasets = [
        {
            "path": f"s{level}",
            "coordinateTransformations": [
                {"type": "scale", "scale": [2, 1, 500, 200 * 2**level, 100 * 2**level][-ndim:]},
                {"type": "translation", "translation": [0, 0, 7, 1000, 2000][-ndim:]},
            ],
        }
        for level in range(2)
    ]
    multiscale = {"name": "embryo", "axes": AXES[-ndim:], "datasets": datasets}
    attributes = {"omero": {"channels": CHANNELS}} if ndim > 3 else {}
    multiscales = [multiscale | {"version": version} if version == "0.4" else multiscale]
    group = create_group(path, version, multiscales=multiscales, **attributes)
    for level, level_values in enumerate([values, values[..., 1::2, 1::2]]):
        group.create_array(f"s{level}", data=level_values, **{"chunks": (1, 1, 2, 8, 8)[-ndim:]} | array_options)


def convert_to_zarr(input_name, output_name="b.zarr", version=None):
    """Copy the pixels without solving, and return the output's group."""
    with io.open_stacks(Path(input_name)) as stacks:
        io.write_zarr(Path(output_name), Path(output_name), stacks, version)
    yaozarrs.validate_zarr_store(output_name)
    return zarr.open_group(output_name, mode="r")


def get_ome_attributes(group):
    return group.attrs.get("ome", group.attrs)


def list_transforms(group, level):
    dataset = get_ome_attributes(group)["multiscales"][0]["datasets"][level]
    return [transform[transform["type"]] for transform in dataset["coordinateTransformations"]]


@pytest.mark.parametrize(("input_version", "version"), [("0.4", None), ("0.5", None), ("0.4", "0.5"), ("0.5", "0.4")])
def test_image_keeps_its_metadata_and_gets_a_new_pyramid(input_version, version, monkeypatch):
    monkeypatch.setattr(_zarr_writer, "_BLOCK_SIZE", 1500)
    write_image("a.zarr", version=input_version, chunks=(1, 2, 2, 16, 18))
    with io.open_stacks(Path("a.zarr")) as (stack,):
        assert (stack.axes, stack.time_step, stack.channel_names) == ("TCZ", 120, ("DAPI", "GFP"))
        assert stack.spacing == pytest.approx((0.5, 0.2, 0.1))
    group = convert_to_zarr("a.zarr", version=version)
    assert group.metadata.zarr_format == {"0.4": 2, "0.5": 3}[version or input_version]
    attributes = get_ome_attributes(group)
    assert (attributes["multiscales"][0]["axes"], attributes["multiscales"][0]["name"]) == (AXES, "embryo")
    assert (attributes["omero"], group.attrs["owner"]) == ({"channels": CHANNELS}, "lab")
    assert list_transforms(group, 0) == [[2, 1, 500, 200, 100], [0, 0, 7, 1000, 2000]]
    assert list_transforms(group, 1) == [[2, 1, 500, 400, 200], [0, 0, 7, 1100, 2050]]
    assert group["0"].chunks == (1, 2, 2, 16, 18)
    np.testing.assert_array_equal(group["0"][...], VALUES, strict=True)
    np.testing.assert_array_equal(
        group["1"][...], VALUES[..., :20, :].reshape(2, 2, 3, 10, 2, 9, 2).mean((4, 6)).round()
    )


@pytest.mark.parametrize(("depth_spacing", "expected_depths"), [(0.1, [5, 3, 2]), (0.2, [5, 5, 3]), (0.9, [5, 5, 5])])
def test_tiff_gets_ome_axes_and_an_isotropic_pyramid(depth_spacing, expected_depths):
    values = np.random.default_rng(0).random((5, 2, 9, 131), np.float32)
    metadata = {"axes": "ZCYX", "PhysicalSizeZ": depth_spacing, "PhysicalSizeY": 0.1, "PhysicalSizeX": 0.1}
    tifffile.imwrite("a.ome.tif", values, metadata=metadata | {"Channel": {"Name": ["a", "b"]}})
    group = convert_to_zarr("a.ome.tif")
    np.testing.assert_array_equal(group["0"][...], values.swapaxes(0, 1))
    assert [group[level].shape[1] for level in "012"] == expected_depths
    assert group["2"].shape[2:] == (3, 33)
    assert list_transforms(group, 0) == [[1, depth_spacing, 0.1, 0.1]]
    assert [channel["label"] for channel in get_ome_attributes(group)["omero"]["channels"]] == ["a", "b"]


def test_rgb_becomes_three_channels():
    values = np.dstack([IMAGE, IMAGE // 2, IMAGE // 3])
    tifffile.imwrite("a.tif", values)
    group = convert_to_zarr("a.tif", version="0.4")
    np.testing.assert_array_equal(group["0"][...], values.transpose(2, 0, 1))
    assert [channel["color"] for channel in group.attrs["omero"]["channels"]] == ["FF0000", "00FF00", "0000FF"]


def test_plate_keeps_its_hierarchy_and_shards():
    wells = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}]
    create_group("a.zarr", "0.5", plate={"rows": [{"name": "A"}], "columns": [{"name": "1"}], "wells": wells})
    zarr.create_group("a.zarr/A")
    create_group("a.zarr/A/1", "0.5", well={"images": [{"path": "0"}, {"path": "1"}]})
    for index in range(2):
        write_image(f"a.zarr/A/1/{index}", VALUES[0, index, 0], shards=(16, 16))
    group = convert_to_zarr("a.zarr")
    assert group.attrs["ome"]["plate"]["wells"] == wells
    assert group["A/1/1/0"].shards == (16, 16)
    np.testing.assert_array_equal(group["A/1/1/0"][...], VALUES[0, 1, 0])
    np.testing.assert_array_equal(next(io.read_pages(Path("a.zarr"), "A/1/1/s1")).pixels, VALUES[0, 1, 0, 1::2, 1::2])


def test_denoise_copies_labels_and_upscale_keeps_coordinates():
    write_image("a.zarr", IMAGE)
    create_group("a.zarr/labels", "0.5", labels=["cells"])
    write_image("a.zarr/labels/cells", IMAGE // 128)
    assert run_command("denoise a.zarr/ -o b.zarr/") == 0
    truth = CLEAN_GRAY[:24, :32]
    assert compute_psnr(zarr.load("b.zarr/0").astype(float), truth) > compute_psnr(IMAGE.astype(float), truth) + 2
    np.testing.assert_array_equal(zarr.load("b.zarr/labels/cells/s0"), IMAGE // 128)
    with pytest.warns(UserWarning, match="label images are omitted"):
        restore_file("a.zarr", "c.zarr", "upscale")
    yaozarrs.validate_zarr_store("c.zarr")
    assert zarr.open("c.zarr/0").shape == (48, 64)
    assert list_transforms(zarr.open("c.zarr"), 0) == [[100, 50], [950, 1975]]


def test_plain_array_stays_plain_with_its_axis_order():
    values = np.dstack([IMAGE, IMAGE[::-1]])
    zarr.create_array("a.zarr", data=values, dimension_names="yxc", attributes={"gain": 2}, chunks=(16, 16, 1))
    restore_file("a.zarr", "b.zarr", "denoise")
    restore_file("a.zarr", "b.ome.zarr", "denoise")
    array = zarr.open_array("b.zarr")
    assert (array.shape, array.chunks, dict(array.attrs)) == (values.shape, (16, 16, 1), {"gain": 2})
    np.testing.assert_array_equal(zarr.load("b.ome.zarr/0"), array[...].transpose(2, 0, 1))


def test_existing_directory_and_input_are_protected():
    write_image("in/a.zarr", IMAGE)
    Path("notes.zarr").mkdir()
    Path("notes.zarr/thesis.txt").write_text("draft")
    for output, message in [
        ("notes.zarr", "never replaced"),
        ("in/a.zarr", "is an input"),
        ("in/a.zarr/b.zarr", "inside"),
    ]:
        with pytest.raises(ValueError, match=message):
            restore_file("in/a.zarr", output, "denoise", overwrite=True)
    assert Path("notes.zarr/thesis.txt").read_text() == "draft"

    write_image("b.zarr", IMAGE)
    with pytest.raises(ValueError, match="contains an input"):
        restore_file("b.zarr/s0", "b.zarr", "denoise", overwrite=True)
    with pytest.raises(ValueError, match="already exists"):
        restore_file("in/a.zarr", "b.zarr", "denoise")
    restore_file("in/a.zarr", "b.zarr", "denoise", overwrite=True)
    assert sorted(zarr.open_group("b.zarr")) == ["0", "1"]


def test_directory_of_stores_is_skipped_until_a_chunk_changes():
    write_image("in/a.ome.zarr", IMAGE)
    assert restore_file("in", "out", "denoise").written[0].output_path == Path("out/a.ome.zarr")
    assert restore_file("in", "out", "denoise").skipped
    zarr.open_array("in/a.ome.zarr/s0")[0, 0] = 7
    assert restore_file("in", "out", "denoise").written


def test_interrupted_write_leaves_no_store_and_keeps_the_solved_pages(monkeypatch):
    write_image("a.zarr", np.stack([IMAGE, IMAGE[::-1]]))

    def interrupt(*_):
        assert not Path("b.zarr").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_zarr_writer, "_compute_local_means", interrupt)
        assert run_command("denoise a.zarr -o b.zarr --planes") == 130
    assert sorted(path.name for path in Path().iterdir()) == [".b.zarr.parts", "a.zarr"]
    monkeypatch.setattr("pnp_wne.restoration._stack_job.StackJob.solve_subproblem", interrupt)
    assert run_command("denoise a.zarr -o b.zarr --planes") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["a.zarr", "b.zarr"]


def test_read_failure_keeps_the_solved_pages(monkeypatch):
    write_image("a.zarr", np.stack([IMAGE, IMAGE[::-1]]))
    read_window = zarr.Array.__getitem__

    def fail_on_second_page(array, window):
        if window[0].start == 1:
            raise OSError(errno.EIO, "Input/output error")
        return read_window(array, window)

    monkeypatch.setattr(zarr.Array, "__getitem__", fail_on_second_page)
    with pytest.raises(ValueError, match=r"page 2 of a\.zarr.*Input/output error"):
        restore_file("a.zarr", "b.zarr", "denoise", planes=True)
    assert len(list(Path(".b.zarr.parts").glob("*/*.json"))) == 1
