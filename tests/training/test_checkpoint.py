from pathlib import Path

import pytest
import torch

from pnp_wne import load_denoiser, save_denoiser, train
from pnp_wne.priors import read_container
from pnp_wne.training import _train
from tests.training.helpers import build_small_unet


@pytest.fixture
def start(tmp_path):
    """A model file to fine-tune."""
    path = tmp_path / "start"
    save_denoiser(build_small_unet(), path)
    return path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.safetensors"


def test_seed_and_step_count_reproduce_a_run_across_an_interruption(pairs, start, output, run_until_first_checkpoint):
    options = {"pairs": pairs, "steps": 12, "start": start, "device": "cpu"}
    run_until_first_checkpoint(train, **options, output=output)
    resumed = train(**options, output=output)
    uninterrupted = train(**options)
    reseeded = train(**options, seed=1)
    assert uninterrupted.record["steps"] == 12
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert not torch.equal(reseeded.backbone.head.weight, uninterrupted.backbone.head.weight)


def test_checkpoint_resumes_after_the_bundled_prior_changes_size(
    pairs, output, run_until_first_checkpoint, monkeypatch
):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_train, "load_denoiser", lambda _: build_small_unet())
        run_until_first_checkpoint(train, pairs=pairs, steps=3, output=output)
    train(pairs=pairs, steps=3, output=output)
    assert load_denoiser(output).architecture == build_small_unet().architecture


def test_checkpoint_is_rejected_for_a_different_initial_model(pairs, start, output, run_until_first_checkpoint):
    run_until_first_checkpoint(train, pairs=pairs, steps=3, output=output, start=start)
    save_denoiser(build_small_unet(), start)
    for different_start in (start, "grey"):
        with pytest.raises(ValueError, match="belongs to a run"):
            train(pairs=pairs, steps=3, output=output, start=different_start)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="requires Linux's list of mapped files")
def test_reading_a_checkpoint_does_not_leave_it_memory_mapped(pairs, start, output, run_until_first_checkpoint):
    run_until_first_checkpoint(train, pairs=pairs, steps=3, output=output, start=start)
    checkpoint_path = output.with_suffix(".checkpoint")
    checkpoint = read_container(checkpoint_path, "checkpoint")
    assert checkpoint.tensors
    assert str(checkpoint_path) not in Path("/proc/self/maps").read_text()
