"""Files of format version 2 must open and resume. `released/generate.py` wrote those in `released/`."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import load_denoiser, save_denoiser, solve, train
from pnp_wne.priors import read_container
from tests.helpers import CPU
from tests.training.released import inputs

RELEASED = Path(__file__).parent / "released"
MODEL_PATH = RELEASED / "model.safetensors"

pytestmark = pytest.mark.usefixtures("float32_training")


@pytest.fixture(scope="module")
def expected():
    """What the release computed with its model, and in its uninterrupted runs."""
    with np.load(RELEASED / "outputs.npz") as file:
        return dict(file)


@pytest.fixture
def train_options(tmp_path):
    """The arguments of the call that wrote `train.checkpoint`."""
    return {
        "pairs": inputs.write_pairs(tmp_path),
        "start": MODEL_PATH,
        "steps": inputs.TRAINING_STEP_COUNT,
        "output": tmp_path / "train.safetensors",
        "device": "cpu",
    }


def compute_weight_update(denoiser):
    """Return the change of all weights from those of the released model, as one vector."""
    initial_weights = torch.cat([weight.flatten() for weight in load_denoiser(MODEL_PATH).parameters()])
    return (torch.cat([weight.flatten() for weight in denoiser.parameters()]) - initial_weights).detach()


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_model_reproduces_the_released_outputs(expected):
    denoiser = load_denoiser(MODEL_PATH)
    y = inputs.generate_noisy_image()
    np.testing.assert_allclose(denoiser(y, 0.1).detach(), expected["denoised"], atol=1e-5)
    np.testing.assert_allclose(denoiser(y).detach(), expected["denoised_blind"], atol=1e-5)
    result = solve(physics.Denoising(), y, denoiser, sigma=0.1, device="cpu")
    np.testing.assert_allclose(result.x, expected["solved"], atol=1e-5)


def test_saving_the_model_again_preserves_its_header_and_weights(tmp_path):
    save_denoiser(load_denoiser(MODEL_PATH), tmp_path / "copy.safetensors")
    released = read_container(MODEL_PATH, "model")
    copy = read_container(tmp_path / "copy.safetensors", "model")
    assert released.header["version"] == 2
    assert copy.header == released.header
    torch.testing.assert_close(copy.tensors, released.tensors, rtol=0, atol=0)


def test_resumed_train_checkpoint_equals_an_uninterrupted_run(train_options, expected, tmp_path):
    shutil.copy(RELEASED / "train.checkpoint", tmp_path)
    resumed = train(**train_options)
    uninterrupted = train(**train_options | {"output": None})

    # The stored rows include their times, so equality shows that these steps were not computed again.
    stored_curve = read_container(RELEASED / "train.checkpoint", "checkpoint").header["progress"]["curve"]
    assert resumed.record["curve"][:6] == stored_curve
    assert resumed.record.keys() == load_denoiser(MODEL_PATH).record.keys()
    # The first steps of the resumed run were computed on another machine, so rounding errors may differ.
    expected_update = compute_weight_update(uninterrupted)
    assert (compute_weight_update(resumed) - expected_update).norm() < 0.01 * expected_update.norm()
    for denoiser in (resumed, uninterrupted):
        np.testing.assert_allclose([row[2:] for row in denoiser.record["curve"]], expected["train_losses"], atol=1e-3)
        denoised = denoiser(inputs.generate_noisy_image(), 0.1).detach()
        np.testing.assert_allclose(denoised, expected["train_denoised"], atol=1e-5)


def test_new_train_checkpoint_has_the_released_keys(train_options, run_until_first_checkpoint, tmp_path):
    run_until_first_checkpoint(train, **train_options)
    checkpoint = read_container(tmp_path / "train.checkpoint", "checkpoint")
    released = read_container(RELEASED / "train.checkpoint", "checkpoint")
    assert checkpoint.tensors.keys() == released.tensors.keys()
    assert checkpoint.header["progress"].keys() == released.header["progress"].keys()
    assert checkpoint.header | {"progress": None} == released.header | {"progress": None, "version": 3}


def test_resumed_recipe_checkpoint_equals_the_released_uninterrupted_run(expected, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "recipes")
    recipe = importlib.import_module("priors")
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL_PATH, tmp_path)
    shutil.copy(RELEASED / "recipe.checkpoint", tmp_path)
    datasets = recipe.PriorDatasets(primary=recipe.PatchDataset([inputs.generate_image()]))
    split = recipe.corpus.Split(training=datasets, validation=datasets)
    recipe.train_stage(recipe.parse_arguments(inputs.RECIPE_COMMAND.split()), split, CPU)

    resumed = load_denoiser("recipe.safetensors")
    curve = resumed.record["stages"][-1]["curve"]
    assert curve[:1] == read_container(RELEASED / "recipe.checkpoint", "checkpoint").header["progress"]["curve"]
    np.testing.assert_allclose([row[2:] for row in curve], expected["recipe_losses"], atol=1e-3)
    for name in ("hqs", "admm"):
        # Model files round the tables to four decimals.
        np.testing.assert_allclose(resumed.schedule_models[name].knots, expected[f"recipe_{name}_knots"], atol=1.5e-4)
