import math
from dataclasses import replace

import pytest
import torch
from deepinv import physics
from torch.nn import functional

from pnp_wne import WNE, solve
from pnp_wne.priors import Prior, _tiling
from tests.helpers import CPU, add_noise, load_photo, randn


def set_cpu_limits(monkeypatch, **limits):
    monkeypatch.setattr(_tiling, "_CPU_LIMITS", replace(_tiling._CPU_LIMITS, **limits))


def build_box_denoiser(max_pixels=math.inf, input_shapes=None):
    """Return a local denoiser that runs out of memory above `max_pixels`, and records its successful calls."""

    def apply_box_filter(x, sigma):
        if x.numel() > max_pixels:
            torch.empty(2**55)
        if input_shapes is not None:
            input_shapes.append(x.shape)
        return functional.avg_pool2d(x, 3, 1, 1) / (1 + sigma)

    apply_box_filter.abilities = {"sigma": "map"}
    return WNE(apply_box_filter)


def test_tiled_output_of_bundled_prior_has_no_seams(monkeypatch):
    y = add_noise(load_photo(256)[..., :237], 0.1)
    untiled = solve(physics.Denoising(), y, sigma=0.1).x
    set_cpu_limits(monkeypatch, tile_length=160)
    assert 0 < (solve(physics.Denoising(), y, sigma=0.1).x - untiled).abs().max() < 0.01


@pytest.mark.parametrize(
    ("image_shape", "max_tile_length"),
    [((2, 1, 512, 512), 180), ((1, 1, 160, 160), 128), ((1, 1, 150, 131), 88), ((1, 1, 100, 100), 96)],
)
def test_tiles_shrink_after_out_of_memory_error(image_shape, max_tile_length):
    batch_size, _, height, width = image_shape
    y = add_noise(load_photo(256).repeat(batch_size, 1, 2, 2)[..., :height, :width], 0.05)
    expected = solve(physics.Denoising(), y, build_box_denoiser(), sigma=0.05).x
    result = solve(physics.Denoising(), y, build_box_denoiser(max_tile_length**2), sigma=0.05)
    torch.testing.assert_close(result.x, expected)


def test_out_of_memory_error_is_raised_if_smallest_tile_fails():
    y = add_noise(load_photo(256).repeat(2, 1, 2, 2), 0.05)
    with pytest.raises(RuntimeError, match="memory") as error:
        solve(physics.Denoising(), y, build_box_denoiser(max_pixels=0), sigma=0.05)
    assert "halo of 32 pixels" in error.value.__notes__[0]


def test_batch_size_is_reduced_before_tile_size():
    input_shapes = []
    prior = Prior(denoiser=build_box_denoiser(160**2, input_shapes), device=CPU)
    prior(randn(4, 1, 160, 160), torch.ones(4, 1, 1, 1))
    assert input_shapes == [(1, 1, 160, 160)] * 4


@pytest.mark.parametrize("sigma_shape", [(1, 1, 1, 1), (2, 1, 1, 1), (2, 1, 250, 320)])
def test_tile_batching_preserves_output_within_pixel_budget(monkeypatch, sigma_shape):
    x = randn(2, 1, 250, 320) * torch.tensor([1, 5]).view(2, 1, 1, 1)
    sigma = randn(*sigma_shape, seed=1).abs()
    pixel_budget = 6 * 128**2
    outputs = {}
    input_shapes = {False: [], True: []}
    for batches_tiles, shapes in input_shapes.items():
        set_cpu_limits(monkeypatch, tile_length=128, pixel_budget=pixel_budget, batches_tiles=batches_tiles)
        outputs[batches_tiles] = Prior(denoiser=build_box_denoiser(input_shapes=shapes), device=CPU)(x, sigma)
    assert torch.equal(outputs[True], outputs[False])
    assert [shape[0] for shape in input_shapes[False]] == [2] * 20
    assert len(input_shapes[True]) < 20
    assert max(shape.numel() for shape in input_shapes[True]) <= pixel_budget
