"""Fitting the schedules of a tier with `recipes/priors.py`."""

import json

import pytest
import torch

from pnp_wne import load_denoiser
from tests.helpers import CPU, load_photo
from tests.test_recipes import TINY_MODEL, patch_dataset, prior_losses, priors, settings


def test_fast_schedules_are_fitted_alone_from_reused_batches_and_can_be_bundled(tmp_path, monkeypatch):
    output_path = tmp_path / "fast.safetensors"
    options = "grey schedules data --quality fast --reuse 3 --steps 6 --patches 1 --side 64"
    arguments = priors.parse_arguments([*options.split(), "--start", TINY_MODEL, "-o", str(output_path)])
    images = prior_losses.PriorDatasets(primary=patch_dataset.PatchDataset([load_photo(96)[0]]))
    drawn_batches = []

    def draw_recorded_terms(loss_terms):
        if torch.is_grad_enabled():
            drawn_batches.append(loss_terms)
        return prior_losses.LossTerms.draw_schedule_terms(loss_terms)

    monkeypatch.setitem(priors.STAGES, "schedules", draw_recorded_terms)
    monkeypatch.setattr(priors, "_VALIDATION_BATCH_COUNT", 1)
    priors.train_stage(arguments, priors.corpus.Split(training=images, validation=images), CPU)

    assert len(drawn_batches) == 2
    fitted_models = load_denoiser(output_path).schedule_models
    for key, initial_model in load_denoiser(TINY_MODEL).schedule_models.items():
        assert fitted_models[key].to_json() == initial_model.to_json()
    entry = settings.extract_fast_schedules(str(output_path))
    assert entry.value["hqs"]["steps"] == [3, 10]
    assert entry.value != json.loads(settings.SETTINGS_FILE.read_text())[entry.key]


def test_reuse_count_must_be_positive():
    with pytest.raises(SystemExit):
        priors.parse_arguments(["grey", "denoise", "data", "-o", "model", "--reuse", "0"])
