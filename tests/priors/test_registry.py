from pathlib import Path

import numpy as np
import pytest
import torch

from pnp_wne import WNE, backbones, load_denoiser, save_denoiser
from pnp_wne.cli import main
from pnp_wne.operators import Space, get_float64_device
from pnp_wne.priors import (
    BUNDLED_PRIOR_NAMES,
    PRIOR_CARDS,
    PriorCard,
    _cards,
    _registry,
    get_bundled_name,
    resolve_prior,
)
from tests.helpers import CPU, add_noise, load_photo, randn

GREY_SPACE = Space(1, (8, 8))
RGB_SPACE = Space(3, (8, 8))


def test_name_alias_and_default_resolve_to_one_cached_prior():
    grey_prior = resolve_prior("grey", GREY_SPACE, CPU)
    assert resolve_prior("gray", GREY_SPACE, CPU) is grey_prior
    assert resolve_prior(None, GREY_SPACE, CPU) is grey_prior
    assert resolve_prior("color", GREY_SPACE, CPU) is resolve_prior(None, RGB_SPACE, CPU)


def test_command_line_uses_cached_prior(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", add_noise(load_photo(16), 0.1)[0, 0])
    for use_half_precision in (False, True):
        resolve_prior("grey", GREY_SPACE, CPU, use_half_precision=use_half_precision)
    monkeypatch.setattr(_registry, "read_model", None)
    arguments = ["denoise", tmp_path / "a.npy", "-o", tmp_path / "b.npy", "--denoiser", "gray", "--device", "cpu"]
    assert main(list(map(str, arguments))) == 0


def test_card_and_weights_file_suffice_to_add_prior(tmp_path, monkeypatch):
    architecture = {"name": "unet", "channels": 1, "widths": [4, 4], "blocks": [0, 0]}
    denoiser = WNE(backbones.build(**architecture))
    denoiser.architecture = architecture
    save_denoiser(denoiser, tmp_path / "added.safetensors")
    card = PriorCard(name="added", domain=None, aliases=("alias",), bfloat16_module="backbone.body.coarser")
    monkeypatch.setattr(_cards, "WEIGHTS_DIRECTORY", tmp_path)
    monkeypatch.setattr(_registry, "PRIOR_CARDS", (*PRIOR_CARDS, card))
    monkeypatch.setattr(_registry, "has_fast_bfloat16", lambda _: True)

    assert get_bundled_name("alias") == get_bundled_name(Path("added")) == "added"
    assert torch.equal(load_denoiser("alias").backbone.head.weight, denoiser.backbone.head.weight)
    prior = resolve_prior("alias", GREY_SPACE, CPU, use_half_precision=True)
    assert prior.is_bundled
    bfloat16_names = {name for name, weight in prior.denoiser.named_parameters() if weight.dtype == torch.bfloat16}
    assert bfloat16_names == {"backbone.body.coarser.0.weight", "backbone.body.coarser.2.weight"}


def test_bundled_priors_declare_their_sigma_support():
    assert load_denoiser("grey").capabilities.sigma == "map"
    assert load_denoiser("camera").capabilities.sigma == "none"


@pytest.mark.parametrize(("device", "expected"), [("mps", "cpu"), ("cuda:1", "cuda:1"), ("cpu", "cpu")])
def test_float64_device_is_cpu_only_for_device_without_float64(device, expected):
    assert get_float64_device(torch.device(device)) == torch.device(expected)


@pytest.mark.parametrize("name", BUNDLED_PRIOR_NAMES)
@pytest.mark.parametrize(("batch_size", "image_size"), [(1, (1, 1)), (3, (37, 50))])
def test_optimized_bundled_prior_matches_its_model_file(name, batch_size, image_size):
    denoiser = load_denoiser(name)
    y = randn(batch_size, denoiser.channels, *image_size)
    sigma = torch.full((batch_size, 1, 1, 1), 0.3)
    torch.testing.assert_close(resolve_prior(name, GREY_SPACE, CPU)(y, sigma), denoiser(y, sigma))


def test_cached_prior_is_differentiable_after_use_in_inference_mode():
    prior = resolve_prior("grey", GREY_SPACE, CPU)
    y = randn(1, 1, 19, 43)
    sigma = torch.full((1, 1, 1, 1), 0.3)
    with torch.inference_mode():
        expected = prior(y, sigma)
    assert torch.equal(prior(y, sigma), expected)
    prior(y.requires_grad_(), sigma).sum().backward()
    assert y.grad.isfinite().all()
