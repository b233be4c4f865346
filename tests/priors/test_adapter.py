"""Inference of the capabilities and calling convention of deepinv's denoisers and of custom ones."""

from functools import partial

import pytest
import torch
from deepinv import models, physics
from torch import nn

from pnp_wne import WNE, load_denoiser, solve
from pnp_wne.priors import DenoiserCapabilities
from tests.helpers import add_noise, compute_psnr, load_photo, randn

# Two images, so that each has its own sigma; not square, so that a rotation within the frame would crop them.
IMAGES = randn(2, 1, 16, 24)
SIGMA = torch.tensor([0.1, 0.4]).view(2, 1, 1, 1)


def build_drunet():
    return models.DRUNet(1, 1, nc=(4, 4, 4, 4), nb=1, pretrained=None)


def build_dncnn():
    return models.DnCNN(1, 1, depth=3, nf=4, pretrained=None)


class Shrinkage(nn.Module):
    """A pointwise denoiser, so that no flip or rotation changes its output."""

    channels = 1

    def forward(self, x, ths):
        return x / (1 + ths)


class VariadicWrapper(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, *args, **kwargs):
        return self.network(*args, **kwargs)


class KeywordWrapper(VariadicWrapper):
    def forward(self, x, **kwargs):
        return self.network(x, **kwargs)


class PositionalWrapper(VariadicWrapper):
    def forward(self, x, *args):
        return self.network(x, *args)


def wrap_in_closure(network):
    return lambda x, *args, **kwargs: network(x, *args, **kwargs)


WRAPPERS = {
    "EquivariantDenoiser": models.EquivariantDenoiser,
    "EquivariantDenoiser, whole group": partial(models.EquivariantDenoiser, random=False),
    "args and kwargs": VariadicWrapper,
    "kwargs": KeywordWrapper,
    "args": PositionalWrapper,
    "closure": wrap_in_closure,
    "partial": partial,
    "nested": lambda network: KeywordWrapper(models.EquivariantDenoiser(network, random=False)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_variadic_wrapper_forwards_sigma_of_each_image(wrap):
    torch.testing.assert_close(WNE(wrap(Shrinkage()))(IMAGES, SIGMA), WNE(Shrinkage())(IMAGES, SIGMA))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(("build_network", "is_blind"), [(build_drunet, False), (build_dncnn, True)])
def test_variadic_wrapper_inherits_channels_and_blindness(wrap, build_network, is_blind):
    denoiser = WNE.from_pretrained(wrap(build_network()))
    assert denoiser.channels == 1
    assert denoiser.blind == is_blind
    rgb_images = IMAGES.repeat(1, 3, 1, 1)
    assert denoiser(rgb_images, SIGMA).shape == rgb_images.shape


def test_wrapper_inherits_size_requirements_but_not_sigma_map_support():
    network = Shrinkage()
    network.abilities = {"multiple": 32, "reach": 64, "sigma": "map", "graph_safe": True}
    expected = DenoiserCapabilities(channels=1, multiple=32, reach=64, learned=False)
    assert WNE(models.EquivariantDenoiser(network)).capabilities == expected


def test_partial_with_bound_sigma_is_blind():
    assert WNE(partial(build_drunet(), sigma=0.1)).blind


@pytest.mark.parametrize("random", [True, False])
@pytest.mark.parametrize(
    "build_denoiser", [partial(models.TVDenoiser, n_it_max=30), partial(load_denoiser, "grey")], ids=["TV", "grey"]
)
def test_solve_with_equivariant_denoiser_matches_psnr_of_wrapped_denoiser(build_denoiser, random):
    x = load_photo(40)[..., :24, :]
    y = add_noise(x, 0.05)
    expected_psnr = compute_psnr(solve(physics.Denoising(), y, build_denoiser(), sigma=0.05).x, x)
    result = solve(physics.Denoising(), y, models.EquivariantDenoiser(build_denoiser(), random=random), sigma=0.05)
    assert compute_psnr(result.x, x) > max(expected_psnr - 0.5, compute_psnr(y, x) + 2)


# Each entry: a function that builds the network for one channel, and whether the network is blind.
DEEPINV_NETWORKS = {
    "AnscombeDenoiser": (lambda: models.AnscombeDenoiser(build_drunet()), False),
    "EPLLDenoiser": (lambda: models.EPLLDenoiser(n_components=2, patch_size=3, pretrained=None), False),
    "GSDRUNet": (lambda: models.GSDRUNet(in_channels=1, out_channels=1, nb=1, nc=(4, 4, 4, 4)), False),
    "MinusOneOneDenoiserWrapper": (lambda: models.MinusOneOneDenoiserWrapper(build_drunet()), False),
    "DnCNN": (build_dncnn, True),
    "MPRNet": (lambda: models.MPRNet(1, 1, n_feat=8, scale_unetfeats=4, scale_orsnetfeats=4, num_cab=1), True),
    "PromptIR": (lambda: models.PromptIR(1, 1, 48, (1, 1, 1, 1), 1, pretrained=None), True),
    "Restormer": (lambda: models.Restormer(1, 1, 8, (1, 1, 1, 1), 1, pretrained=None), True),
    "SwinIR": (lambda: models.SwinIR(16, in_chans=1, embed_dim=6, depths=(1,), num_heads=(1,), pretrained=None), True),
    "UNet": (lambda: models.UNet(1, 1, channels_per_scale=(4, 4, 4, 4)), True),
}


@pytest.mark.filterwarnings("error:.*physics")
@pytest.mark.parametrize(("build_network", "is_blind"), DEEPINV_NETWORKS.values(), ids=DEEPINV_NETWORKS)
def test_single_channel_deepinv_network_is_classified_and_applied_per_channel(build_network, is_blind):
    denoiser = WNE.from_pretrained(build_network().eval())
    assert denoiser.blind == is_blind
    assert denoiser.channels == 1
    output = denoiser(IMAGES[:1].repeat(1, 3, 1, 1), 0.1)
    torch.testing.assert_close(output, denoiser(IMAGES[:1], 0.1).repeat(1, 3, 1, 1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "denoise",
    [
        lambda x: x,
        lambda x, size=3: x,
        lambda x, physics=None, **kwargs: x,
        lambda x, mask=None: x,
        lambda x, class_labels=None: x,
        lambda x, *args, **kwargs: x,
    ],
)
def test_signature_without_noise_level_is_blind(denoise):
    assert WNE(denoise).blind


@pytest.mark.parametrize(
    "denoise",
    [
        lambda x, level: x / (1 + level),
        lambda x, t: x / (1 + t),
        lambda x, s=None: x / (1 + s),
        lambda x, ths=0.1: x / (1 + ths),
        lambda x, sigma, /: x / (1 + sigma),
        lambda x, *, noise_std: x / (1 + noise_std),
        lambda x, physics=None, sigma=None: x / (1 + sigma),
        lambda x, extra=None, sigma=None: x / (1 + sigma),
    ],
)
def test_noise_level_parameter_receives_sigma(denoise):
    assert not WNE(denoise).blind
    torch.testing.assert_close(WNE(denoise)(IMAGES, SIGMA), WNE(Shrinkage())(IMAGES, SIGMA))


def test_capabilities_are_inferred_for_network_and_builtin_function():
    assert WNE(models.FFDNet(3, 8, 3, pretrained=None)).capabilities == DenoiserCapabilities(channels=3)
    assert WNE(torch.sin).capabilities == DenoiserCapabilities(sigma="none", learned=False)


def test_denoiser_receives_its_declared_rank_and_size_divisor():
    def apply_box_filter(x, sigma):
        assert x.shape[2:] == (12, 24, 24)
        assert sigma.shape == (1, 1, 1, 1, 1)
        return nn.functional.avg_pool3d(x, 3, 1, 1, count_include_pad=False)

    apply_box_filter.abilities = {"rank": 3, "multiple": 12}
    x = torch.linspace(0, 1, 20).expand(1, 1, 10, 20, 20)
    assert compute_psnr(solve(physics.Denoising(), add_noise(x, 0.1), apply_box_filter, sigma=0.1).x, x) > 30
