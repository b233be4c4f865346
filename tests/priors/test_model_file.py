import json

import pytest
import torch
from safetensors.torch import save_file

from pnp_wne import WNE, load_denoiser, save_denoiser, training
from pnp_wne.priors import PRIOR_CARDS, describe_denoiser
from tests.helpers import add_noise, load_photo

DEFAULT_SCHEDULE_KEYS = {"hqs", "admm"}
SCHEDULE_KEYS_BY_PRIOR = {"camera": set(), "volumes": {"hqs", "admm", "hqs in volumes"}}


@pytest.mark.parametrize("card", PRIOR_CARDS, ids=lambda card: card.name)
def test_bundled_prior_is_below_5_mb_and_survives_round_trip(card, tmp_path):
    denoiser = load_denoiser(card.name)
    save_denoiser(denoiser, tmp_path / "copy.safetensors")
    reloaded = load_denoiser(tmp_path / "copy.safetensors")
    y = add_noise(load_photo(16).repeat(1, denoiser.channels, 1, 1), 0.1)
    assert card.path.stat().st_size < 5e6
    assert torch.equal(reloaded(y, 0.1), denoiser(y, 0.1))
    assert describe_denoiser(reloaded) == describe_denoiser(denoiser)
    assert reloaded.schedule_models.keys() == SCHEDULE_KEYS_BY_PRIOR.get(card.name, DEFAULT_SCHEDULE_KEYS)
    for key, schedule_model in denoiser.schedule_models.items():
        assert torch.equal(reloaded.schedule_models[key].knots, schedule_model.knots)


def test_version_1_header_is_accepted_and_newer_version_is_rejected(tmp_path):
    # The header is a literal, so that a change to the writer cannot hide an incompatibility with stored files.
    header = {
        "kind": "model",
        "version": 1,
        "tunings": {},
        "record": {"steps": 1},
        "architecture": {"name": "fdncnn", "channels": 1, "depth": 2, "width": 1},
        "wrapper": {"blind": True, "predicts_noise": False, "channels": 1, "pretrained": False},
    }
    identity_kernel = torch.nn.functional.pad(torch.ones(1, 1, 1, 1), [1] * 4)
    weights = {
        "layers.0.weight": identity_kernel,
        "layers.0.bias": torch.zeros(1),
        "layers.2.weight": identity_kernel.clone(),
        "layers.2.bias": torch.zeros(1),
    }
    save_file(weights, tmp_path / "old.safetensors", {"pnp_wne": json.dumps(header)})
    y = load_photo()
    torch.testing.assert_close(load_denoiser(tmp_path / "old.safetensors")(y), WNE(torch.relu)(y))
    save_file(weights, tmp_path / "new.safetensors", {"pnp_wne": json.dumps(header | {"version": 99})})
    with pytest.raises(ValueError, match="upgrade"):
        load_denoiser(tmp_path / "new.safetensors")


def test_batch_norm_statistics_survive_round_trip(tmp_path):
    y = load_photo()
    denoiser = training.build_untrained_denoiser("dncnn", 1, depth=3, width=4)
    denoiser(y)
    save_denoiser(denoiser.eval(), tmp_path / "a.safetensors")
    assert torch.equal(load_denoiser(tmp_path / "a.safetensors")(y), denoiser(y))


def test_declared_abilities_survive_round_trip(tmp_path):
    backbone = torch.nn.Conv2d(1, 1, 1)
    backbone.abilities = {"reach": 80, "multiple": 16}
    save_denoiser(WNE(backbone), tmp_path / "a.safetensors")
    capabilities = load_denoiser(tmp_path / "a.safetensors", torch.nn.Conv2d(1, 1, 1)).capabilities
    assert (capabilities.reach, capabilities.multiple) == (80, 16)


def test_pickle_file_is_rejected(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="not a valid safetensors file"):
        load_denoiser(tmp_path / "a.pt")
