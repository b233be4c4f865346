"""`version1/` contains files that release 0.2.0 wrote, and the outputs that it computed with that model."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from deepinv import physics

from pnp_wne import io, load_denoiser, save_denoiser, solve, train
from pnp_wne.operators import NoiseNetwork
from pnp_wne.priors import Container, migrate_checkpoint_tensors, read_container
from pnp_wne.training import fit

VERSION_1_DIRECTORY = Path(__file__).parent / "version1"


@pytest.mark.filterwarnings("ignore::pnp_wne.ReconstructionWarning")
def test_version_1_model_reproduces_its_outputs_before_and_after_saving(tmp_path):
    y = torch.linspace(0, 9, 256).sin().view(1, 1, 16, 16)
    expected = np.load(VERSION_1_DIRECTORY / "outputs.npz")
    original_path = VERSION_1_DIRECTORY / "model.safetensors"
    save_denoiser(load_denoiser(original_path), tmp_path / "migrated")
    for path in (original_path, tmp_path / "migrated"):
        denoiser = load_denoiser(path)
        # The stored key "told" is the output for a specified sigma.
        np.testing.assert_allclose(denoiser(y, 0.1).detach(), expected["told"], atol=1e-5)
        result = solve(physics.Denoising(), y, denoiser, device="cpu")
        np.testing.assert_allclose(result.x, expected["solved"], atol=1e-5)
        assert denoiser.capabilities.knows_its_sensor
        assert denoiser.record["steps"] == 18
        assert denoiser.schedule_models.keys() == {"hqs", "admm"}


def test_version_1_checkpoint_resumes_with_its_stored_network_size(tmp_path):
    exposure_directories = (tmp_path / "a", tmp_path / "b")
    for exposure_index, directory in enumerate(exposure_directories):
        directory.mkdir()
        for scene_index in range(3):
            noise = np.random.default_rng(2 * scene_index + exposure_index).integers(0, 60, (64, 64))
            tifffile.imwrite(directory / f"{scene_index}.tif", (noise + 3 * np.arange(64)).astype(np.uint8))
    shutil.copy(VERSION_1_DIRECTORY / "model.checkpoint", tmp_path)
    arguments = {"pairs": exposure_directories, "output": tmp_path / "model.safetensors", "steps": 20}
    for conflicting_arguments in ({"seed": 1}, {"from_scratch": True}):
        with pytest.raises(ValueError, match="belongs to a run"):
            train(**arguments, **conflicting_arguments)

    resumed = train(**arguments).cpu()
    checkpoint = read_container(VERSION_1_DIRECTORY / "model.checkpoint", "checkpoint")
    assert [row for row in resumed.record["curve"] if row[1] <= 18] == checkpoint.header["progress"]["curve"]
    assert resumed.record["steps"] == 20
    assert resumed.record["started_from"] == {}
    torch.testing.assert_close(
        resumed.backbone.head.weight, checkpoint.tensors["model/backbone.head.weight"], atol=1e-3, rtol=0
    )


def test_checkpoint_without_relaxation_row_resumes_with_one(tmp_path):
    def fit_knots(row_count, step_count):
        model = torch.nn.Linear(1, 1)
        knots = torch.zeros(row_count, 4, 8, requires_grad=True)

        def compute_loss(_):
            return (knots - 1).square().sum() + model.weight.square().sum()

        fit(model, compute_loss, compute_loss, steps=step_count, tables=[knots], checkpoint=tmp_path / "run")
        return knots.detach()

    initial_knots = fit_knots(row_count=3, step_count=20)
    resumed_knots = fit_knots(row_count=4, step_count=23)
    assert (resumed_knots[:3] > initial_knots).all()
    assert 0 < resumed_knots[3].min() <= resumed_knots[3].max() < initial_knots.min()


def test_version_1_result_file_is_readable():
    path = VERSION_1_DIRECTORY / "result.h5"
    (page,) = io.read_pages(path)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(page.pixels, file["x"])


def test_version_2_checkpoint_of_the_noise_network_loads_into_the_renamed_layers():
    layer_names = ["offer", "own", "whole.0", "whole.2", "shared", "update"]
    pooling_names = [f"rounds.{index}.{name}" for index in range(3) for name in layer_names]
    module_names = ["of_blocks", "of_plane", "mix", *pooling_names, "level", "verdicts.0", "verdicts.2"]
    stored_names = [f"model/{module}.{name}" for module in module_names for name in ("weight", "bias")]
    expected = {f"model/{name}": tensor for name, tensor in NoiseNetwork().state_dict().items()}
    stored = Container(header={"version": 2}, tensors=dict(zip(stored_names, expected.values(), strict=True)))
    torch.testing.assert_close(migrate_checkpoint_tensors(stored), expected)
