from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile

from pnp_wne import io, restore_file
from pnp_wne.restoration import CtOptions, FileWarning, _ct
from pnp_wne.restoration._scan_setup import prepare_scan
from tests.cli.helpers import run_command
from tests.ct_data import ATTENUATION, PHANTOM, SIZE, build_angles, compute_phantom_psnr, draw_counts, project_phantom

CENTER = 34.4
DARK_LEVEL = 100
OPEN_BEAM = np.linspace(8000, 12000, 2 * SIZE).reshape(2, SIZE)
LINE_INTEGRALS = np.stack([project_phantom(center=CENTER), 0.5 * project_phantom(center=CENTER)], 1)
SCAN = SimpleNamespace(
    data=draw_counts(LINE_INTEGRALS, OPEN_BEAM) + DARK_LEVEL,
    data_white=draw_counts(np.zeros((10, 2, SIZE)), OPEN_BEAM, seed=1) + DARK_LEVEL,
    data_dark=np.full((2, 2, SIZE), DARK_LEVEL, np.uint16),
    theta=np.degrees(build_angles(48)),
)


def write_length(group, name, value, unit):
    group[name] = value
    group[name].attrs["units"] = unit


def write_exchange(path="scan.h5", angle_unit="degrees", **changes):
    with h5py.File(path, "w") as file:
        for name, values in (vars(SCAN) | changes).items():
            if values is not None:
                file[f"exchange/{name}"] = values
        if angle_unit and "exchange/theta" in file:
            file["exchange/theta"].attrs["units"] = angle_unit
        write_length(file, "measurement/instrument/detector/actual_pixel_size_x", 1e3 * ATTENUATION, "um")
    return path


def write_nxtomo(source_distance=None):
    """Write flats on both sides of the projections, and an alignment projection at the end."""
    frames = [SCAN.data_dark, SCAN.data_white[:5], SCAN.data, SCAN.data_white[5:], SCAN.data[:1]]
    keys = np.repeat([2, 1, 0, 1, -1], [len(run) for run in frames])
    angles = np.zeros(len(keys))
    angles[keys == 0] = np.radians(SCAN.theta)
    with h5py.File("scan.nx", "w") as file:
        detector = file.create_group("entry0000/instrument/detector")
        detector.update(data=np.concatenate(frames), image_key=keys.clip(0), image_key_control=keys)
        write_length(detector, "x_pixel_size", 1e-3 * ATTENUATION, "m")
        write_length(file, "entry0000/sample/rotation_angle", angles, np.bytes_("rad"))
        if source_distance:
            write_length(file, "entry0000/instrument/source/distance", -source_distance, "mm")
    return "scan.nx"


def write_tiff_directory(directory, patterns):
    for pattern, frames in zip(patterns, (SCAN.data, SCAN.data_white, SCAN.data_dark), strict=True):
        for index, frame in enumerate(frames):
            path = directory / pattern.format(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(path, frame)
    np.savetxt(directory / "angles.csv", SCAN.theta, header="angle", comments="", newline="\r\n")


def prepare_file(path, **options):
    with io.open_scan(path) as scan:
        return prepare_scan(scan, CtOptions(**options))


def assert_geometry(setup):
    assert setup.operator.geometry.center == pytest.approx(CENTER, abs=0.25)
    np.testing.assert_allclose(setup.operator.geometry.angles, build_angles(48), atol=1e-9)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_nxtomo_frames_are_identified_by_their_keys(tmp_path):
    with io.open_scan(tmp_path / write_nxtomo()) as scan:
        assert (scan.flats.shape[0], scan.darks.shape[0]) == (10, 2)
        setup = prepare_scan(scan, CtOptions())
    assert_geometry(setup)
    assert setup.spacing == pytest.approx([ATTENUATION] * 3)
    np.testing.assert_allclose(setup.operator.flat[:, 0, 0], OPEN_BEAM + DARK_LEVEL, rtol=0.02)


def test_command_writes_attenuation_per_millimeter(tmp_path, capsys):
    assert run_command(f"ct {write_exchange()} -o volume.tif") == 0
    assert compute_phantom_psnr(tifffile.imread("volume.tif"), np.multiply.outer([1, 0.5], PHANTOM)) > 36
    with io.open_stacks(tmp_path / "volume.tif") as (stack,):
        assert stack.spacing == pytest.approx([1e3 * ATTENUATION] * 3)
    output = capsys.readouterr()
    assert "center of rotation 34." in output.out + output.err
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "patterns",
    [
        ("p{}.tif", "flat_{}.tif", "dark_{}.tif"),
        ("projections/{}.tiff", "Flats/{}.tiff", "Darks/{}.tiff"),
        ("white_oak_{:04}.tif", "white_oak_ref_{}.tif", "white_oak_darkfield{}.tif"),
    ],
)
def test_tiff_frames_are_identified_by_name(patterns, tmp_path):
    write_tiff_directory(tmp_path / "scan", patterns)
    with io.open_scan(tmp_path / "scan") as scan:
        for frames, expected in zip((scan.projections, scan.flats, scan.darks), vars(SCAN).values(), strict=False):
            np.testing.assert_array_equal(frames.read_rows(np.array([1])), expected[:, 1:])
        np.testing.assert_allclose(scan.angles, SCAN.theta)


def test_tiff_directory_is_one_input_whose_frames_are_never_overwritten(tmp_path):
    write_tiff_directory(tmp_path / "scan", ("p{}.tif", "flat_{}.tif", "dark_{}.tif"))
    assert run_command("ct scan -o slice.tif --rows 0 1 --center 34.4") == 0
    assert compute_phantom_psnr(tifffile.imread("slice.tif") / ATTENUATION) > 36
    with pytest.raises(ValueError, match="is an input"):
        restore_file("scan", "scan/p3.tif", "ct", overwrite=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"angle_unit": None},
        {"angle_unit": None, "theta": np.radians(SCAN.theta)},
        {"theta": SCAN.theta + 720},
        {"data_white": SCAN.data_white.mean(0), "data_dark": SCAN.data_dark[0]},
        {"data": ATTENUATION * LINE_INTEGRALS, "data_white": None, "data_dark": None},
        {"data": np.exp(-ATTENUATION * LINE_INTEGRALS), "data_white": None, "data_dark": None},
    ],
    ids=["degrees", "radians", "encoder turns", "averaged references", "line integrals", "transmissions"],
)
def test_equivalent_files_give_the_same_geometry(changes, tmp_path):
    assert_geometry(prepare_file(tmp_path / write_exchange(**changes)))


@pytest.mark.parametrize(("span", "last_angle"), [(180, "176.25"), (360, "352.5")])
def test_missing_angles_are_inferred_from_the_closing_view(span, last_angle, tmp_path):
    data = draw_counts(project_phantom(span=span, center=CENTER)[:, None], OPEN_BEAM) + DARK_LEVEL
    with pytest.warns(FileWarning, match=f"0 to {last_angle} degrees"):
        prepare_file(tmp_path / write_exchange(data=data, theta=None))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_white": None}, "flat fields are missing"),
        ({"data_white": None, "data_dark": None}, "flat fields are missing"),
        ({"data_white": SCAN.data_white[..., 1:]}, "flats have shape"),
        ({"data_white": SCAN.data_dark, "data_dark": SCAN.data_white}, "flat is not above dark"),
        ({"theta": SCAN.theta[1:]}, "47 angles for 48 projections"),
        ({"theta": None, "data": SCAN.data[:24]}, "no angles"),
        ({"angle_unit": "rad"}, "unit seems wrong"),
        ({"theta": np.radians(SCAN.theta)}, "unit seems wrong"),
        ({"data": ATTENUATION * LINE_INTEGRALS}, "already logarithms"),
        ({"data": None}, "neither Data Exchange"),
    ],
)
def test_inconsistent_file_is_rejected_with_its_cause(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        restore_file(write_exchange(**changes), "volume.tif", "ct")
    assert not (tmp_path / "volume.tif").exists()


def test_beam_geometry_follows_the_source_distance(tmp_path):
    assert prepare_file(tmp_path / write_nxtomo(source_distance=50_000)).operator.geometry.is_parallel
    assert not prepare_file(tmp_path / write_nxtomo(source_distance=20)).operator.geometry.is_parallel
    tall_frames = {name: np.tile(getattr(SCAN, name), (1, 8, 1)) for name in ("data", "data_white", "data_dark")}
    with pytest.raises(ValueError, match="cone-beam"):
        restore_file(write_exchange(**tall_frames), "volume.tif", "ct", source_distance=20)
    with pytest.raises(ValueError, match="cone-beam"):
        restore_file("scan.h5", "volume.tif", "ct", geometry="cone")


def test_interrupted_volume_resumes_and_a_row_outside_the_beam_is_zero(monkeypatch):
    references = {
        name: np.pad(getattr(SCAN, name), ((0, 0), (0, 1), (0, 0))) for name in ("data", "data_white", "data_dark")
    }
    path = write_exchange(**references)
    solve_row = _ct._RowSolver.solve_row
    solved_rows = []

    def interrupt_once(solver, sinogram):
        solved_rows.append(sinogram.row)
        if solved_rows == [0, 1]:
            raise KeyboardInterrupt
        return solve_row(solver, sinogram)

    monkeypatch.setattr(_ct._RowSolver, "solve_row", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        restore_file(path, "volume.npy", "ct")
    restore_file(path, "volume.npy", "ct")
    assert solved_rows == [0, 1, 1, 2]
    assert compute_phantom_psnr(np.load("volume.npy"), np.multiply.outer([1, 0.5, 0], PHANTOM)) > 36
