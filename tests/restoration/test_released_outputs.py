"""Outputs of release 0.3.0 keep working. `released/generate.py` wrote the fixtures with that release."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

from pnp_wne import FileStatus, restore_file
from pnp_wne.restoration import ImageOptions
from pnp_wne.restoration._manifest import serialize_options
from tests.cli.helpers import run_command

FIXTURE_DIRECTORY = Path(__file__).parent / "released"
COMMANDS = json.loads((FIXTURE_DIRECTORY / "commands.json").read_text())
# The options that are equivalent to each command, deliberately in other types than the parser's.
OPTIONS = {
    "denoise": {"strength": 1, "precision": "auto", "report": False, "seed": None, "progress": False},
    "hdf5": {"format": "h5", "sigma": 5, "denoiser": "grey", "precision": "float32", "seed": np.int64(3)},
    "solver": {
        "method": "admm",
        "strength": 2,
        "tol": 0.01,
        "max_iter": 20,
        "dtype": "uint16",
        "axes": "YX",
        "planes": True,
    },
    "samples": {"samples": 2, "sigma_map": Path("sigma.npy")},
    "inpaint": {"mask": "mask.npy", "invert_mask": True, "denoise": True, "sigma": 0},
    "kernel": {"kernel": "kernel.npy", "flip_kernel": True, "light": "stored", "photons": np.array([1, 2, 0])},
    "psf": {"psf": "confocal", "na": 1.2, "wavelength": 500, "index": 1.4, "pinhole": 2, "spacing": (0.2, 0.2)},
    "blind": {"kernel_size": 5, "save_kernel": True},
    "upscale": {},
    "upscale_3": {"factor": 3},
    "mri": {"axes": "hw", "size": (16, 16)},
}


@pytest.fixture(autouse=True)
def _copied_fixtures(tmp_path):
    """Copy the fixtures to other paths and with new modification times, as a fresh clone has them."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_same_command_skips_released_output(name, capsys):
    assert run_command(f"{COMMANDS[name]} -o outputs/{name}") == 0
    assert capsys.readouterr().out.startswith("Skipped 1 ")


@pytest.mark.parametrize("name", COMMANDS)
def test_equivalent_call_skips_released_output(name):
    task, input_directory = COMMANDS[name].split()[:2]
    (file,) = restore_file(input_directory, f"outputs/{name}", task, **OPTIONS[name]).files
    assert file.status is FileStatus.SKIPPED


def test_other_options_replace_released_output_without_overwrite():
    (file,) = restore_file("images", "outputs/denoise", "denoise", strength=2).files
    assert file.status is FileStatus.WRITTEN


def test_new_option_enters_digest_only_away_from_its_default():
    @dataclass(frozen=True, kw_only=True)
    class ExtendedOptions(ImageOptions):
        new_option: str = "default"

    released_options = {"command": "denoise", "method": "auto", "seed": 0, "strength": 1.0}
    assert serialize_options(ExtendedOptions()) == released_options
    assert serialize_options(ExtendedOptions(new_option="best")) == released_options | {"new_option": "best"}


def test_released_hdf5_result_is_readable_and_is_replaced_with_the_same_layout():
    def read_layout():
        with h5py.File(path) as file:
            return dict(file.attrs), {name: (dataset.shape, dataset.dtype) for name, dataset in file.items()}

    path = Path("outputs/hdf5/a.h5")
    with h5py.File(path) as file:
        released_x = file["x"][()]
    restore_file(path, "copy.npy", "denoise", sigma=0)
    np.testing.assert_allclose(np.load("copy.npy"), released_x, atol=0.01)
    released_layout = read_layout()
    assert restore_file("images/a.png", path, "denoise", overwrite=True, **OPTIONS["hdf5"]).written
    assert read_layout() == released_layout
    with h5py.File(path) as file:
        np.testing.assert_allclose(file["x"], released_x, atol=0.01)


def test_partial_results_of_interrupted_release_are_recomputed_and_deleted():
    (stale_array_path,) = Path("outputs/interrupted").glob(".pages.tif.parts/*/*.npy")
    np.save(stale_array_path, np.zeros_like(np.load(stale_array_path)))
    restore_file("pages.tif", "outputs/interrupted/pages.tif", "denoise")
    restore_file("pages.tif", "expected.tif", "denoise")
    np.testing.assert_array_equal(tifffile.imread("outputs/interrupted/pages.tif"), tifffile.imread("expected.tif"))
    assert [path.name for path in Path("outputs/interrupted").iterdir()] == ["pages.tif"]
