"""The examples and names that version 0.3.0 documented still work.

`released_examples/` holds the code blocks of each page of that version, and its whole API page. Do not edit them.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pnp_wne
from pnp_wne import operators
from tests.documented_examples import (
    PAGES,
    PHOTO_SIZE,
    assert_motion_blur_is_removed,
    assert_stack_is_deconvolved,
    get_photo,
    list_commands,
    list_python_blocks,
    run_and_check_command,
    run_python_block,
    write_input_files,
)
from tests.helpers import compute_psnr

EXAMPLES_DIRECTORY = Path(__file__).parent / "released_examples"
API_PAGE = (EXAMPLES_DIRECTORY / "api.txt").read_text("utf-8")
CURRENT_COMMANDS = [command for page in PAGES for command in list_commands(page)]


def list_removed_commands(path):
    """Return the commands of a released page that tests/test_docs.py does not run as part of the current manual."""
    return [command for command in list_commands(path) if command not in CURRENT_COMMANDS]


def run_released_blocks(page_name):
    """Run all Python blocks of a released page, and return the variables as they are after each block."""
    namespace = {}
    snapshots = []
    for source in list_python_blocks(EXAMPLES_DIRECTORY / f"{page_name}.txt"):
        run_python_block(source, namespace)
        snapshots.append(SimpleNamespace(**namespace))
    return snapshots


@pytest.fixture
def _input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input_files()


@pytest.mark.usefixtures("_input_files")
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(EXAMPLES_DIRECTORY.iterdir()) if list_removed_commands(path)],
    ids=lambda path: path.stem,
)
def test_released_commands_restore_their_inputs(path):
    for command in list_removed_commands(path):
        run_and_check_command(command)


def test_readme_example_inpaints():
    (example,) = run_released_blocks("README")
    assert compute_psnr(example.result.x / 255, example.image / 255) > 26
    assert example.result.doubts == ()


@pytest.mark.usefixtures("_input_files")
def test_blind_example_removes_motion_blur():
    (example,) = run_released_blocks("blind")
    assert example.kernel.sum() == pytest.approx(1)
    assert_motion_blur_is_removed(example.sharp / 255)


def test_deepinv_examples_improve_on_the_measurement():
    dpir, reconstructor, filters, custom_operator = run_released_blocks("deepinv")
    x = dpir.x
    input_psnr = compute_psnr(dpir.y, x)
    assert compute_psnr(dpir.estimate.detach(), x) > input_psnr + 5
    assert compute_psnr(reconstructor.estimate, x) > input_psnr + 5
    assert all(weight.grad.norm() > 0 for weight in reconstructor.trainable.parameters())
    assert compute_psnr(filters.result.x / 4000, x) > input_psnr + 2
    torch.testing.assert_close(filters.equivariant(3 * x + 1, 0.3), 3 * filters.equivariant(x, 0.1) + 1)
    assert compute_psnr(custom_operator.result.x, x) > 30


def test_methods_examples_reconstruct_and_sample(capsys):
    settings, direct_run, _, uncertainty = run_released_blocks("methods")
    truth = settings.image / 255
    for result in (settings.smoother, settings.longer, settings.refined, settings.as_in_the_paper):
        assert compute_psnr(result.x / 255, truth) > 23
    assert settings.longer.iterations >= 30
    assert settings.as_in_the_paper.method == "ks"
    assert compute_psnr(direct_run.denoised[0, 0], truth) > compute_psnr(direct_run.noisy[0, 0], truth) + 3
    assert capsys.readouterr().out.startswith("Halving\n(8, 64, 64) (64, 64) ")
    posterior = uncertainty.drawn
    assert 0.5 < np.sqrt(np.mean(posterior.std**2)) / np.std(posterior.mean - settings.image) < 2


@pytest.mark.usefixtures("_input_files")
def test_microscopy_example_deconvolves():
    (example,) = run_released_blocks("microscopy")
    assert_stack_is_deconvolved(example.sharp)


@pytest.mark.usefixtures("_input_files")
def test_mri_example_reconstructs():
    (example,) = run_released_blocks("mri")
    assert np.iscomplexobj(example.image)
    assert compute_psnr(abs(example.image), get_photo()) > 30


def test_noise_example_estimates_the_camera():
    (example,) = run_released_blocks("noise")
    assert isinstance(example.result.noise, operators.PoissonGaussian)
    assert example.result.noise.gain == pytest.approx(2, rel=0.2)
    assert example.result.bad_pixels == 1
    assert example.told.x.min() >= 100 - 1e-3
    assert np.std(example.told.x - example.result.x) < 0.1 * np.std(example.told.x)


@pytest.mark.usefixtures("_input_files")
def test_training_examples_write_an_equivariant_model(capsys):
    training, _ = run_released_blocks("training")
    assert training.denoiser.record["steps"] >= 1
    assert Path("mismatch.png").is_file()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


@pytest.mark.usefixtures("_input_files")
def test_array_examples_restore_the_photograph():
    (example,) = run_released_blocks("your-data")
    assert compute_psnr(example.denoised.x / 255, get_photo()) > 40
    assert compute_psnr(example.filled.x / 255, get_photo()) > 28
    assert compute_psnr(example.sharp.x / 255, get_photo()) > compute_psnr(example.blurred / 255, get_photo()) + 8
    assert example.sharp.converged
    assert example.large.x.shape == (2 * PHOTO_SIZE, 2 * PHOTO_SIZE)
    assert example.colour.x.shape == (PHOTO_SIZE, PHOTO_SIZE, 3)


def list_api_rows(table_index):
    """Return the first and second cell of each row of a table of the released API page."""
    table = [paragraph for paragraph in API_PAGE.split("\n\n") if paragraph.startswith("|")][table_index]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def assert_call_is_accepted(module, call):
    """Check that a name such as `Schedule.of` or `blur(kernel, axes=None)` exists and has those parameters."""
    name, _, parameter_list = call.partition("(")
    value = module
    for attribute in name.split("."):
        value = getattr(value, attribute)
    parameter_names = re.findall(r"(?:^|, )(\w+)", parameter_list)
    if parameter_names:
        assert set(parameter_names) <= inspect.signature(value).parameters.keys(), call


def test_released_top_level_names_keep_their_parameters_and_fields():
    rows = list_api_rows(0)
    assert len(rows) == 14
    for name_cell, description in rows:
        call = name_cell.strip("`")
        assert_call_is_accepted(pnp_wne, call)
        if call in ("Result", "Samples"):
            field_names = {field.name for field in dataclasses.fields(getattr(pnp_wne, call))}
            assert set(re.findall(r"`(\w+)`", description)) - {"y", "n"} <= field_names
        if call.startswith("load_denoiser"):
            for prior_name in re.findall(r'`"(\w+)"`', description):
                assert isinstance(pnp_wne.load_denoiser(prior_name), pnp_wne.WNE)


def test_released_module_members_keep_their_parameters():
    rows = list_api_rows(1)
    assert len(rows) == 5
    for name_cell, description in rows:
        module = import_module("pnp_wne." + name_cell.strip("`").removeprefix("pnp_wne."))
        for call in re.findall(r"`([^`]+)`", description):
            assert_call_is_accepted(module, call)
