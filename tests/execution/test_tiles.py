"""Volumes that are solved in overlapping tiles."""

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import signal

from pnp_wne import operators, simulation, solve
from pnp_wne.execution import _sampling, _tiles, compute_tiles
from tests.helpers import compute_psnr, compute_relative_error, generate_mask
from tests.modalities.volume_data import PSFS

SHAPE = (6, 20, 104)


def crop_psf(psf):
    """Shorten a PSF along Z and Y to save time. The tiles divide X, along which it keeps its full width."""
    depth, height, _ = psf.shape
    cropped = psf[depth // 2 - 2 : depth // 2 + 3, height // 2 - 2 : height // 2 + 3]
    return cropped / cropped.sum()


@pytest.mark.parametrize("name", ["confocal", "widefield", "denoising", "mask"])
def test_tiled_solve_is_as_accurate_as_an_untiled_one(name, monkeypatch):
    scene = simulation.generate_specimen(SHAPE, 2, np.random.default_rng(6))
    psf = crop_psf(PSFS.get(name, PSFS["confocal"]))
    blurred = signal.fftconvolve(scene, psf, "same").clip(0)
    y = np.random.default_rng(0).poisson(200 * blurred) / 200
    truth = scene if name in PSFS else blurred
    if name == "denoising":
        operator = physics.Denoising()
    elif name == "mask":
        operator = operators.inpainting(generate_mask(*scene.shape[1:], observed_fraction=0.7).numpy())
    else:
        operator = operators.blur(psf)
    untiled = solve(operator, y, axes="ZYX")

    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", SHAPE[0] * SHAPE[1] * 100)
    assert len(compute_tiles(y.shape)) > 1
    tiled = solve(operator, y, axes="ZYX")
    assert compute_psnr(tiled.x, truth) > compute_psnr(untiled.x, truth) - 0.1
    assert isinstance(tiled.noise, operators.PoissonGaussian)
    assert tiled.sigma == pytest.approx(untiled.sigma, rel=0.03)
    assert tiled.misfit == pytest.approx(untiled.misfit, rel=0.05)

    time_series = solve(operator, np.stack([y, y]), axes="TZYX", sigma=tiled.noise)
    assert compute_relative_error(time_series.x[1], tiled.x) < 3e-3


@pytest.mark.parametrize(
    ("size", "chunk_shape"), [((500, 700, 333), None), ((9000, 5001), None), ((1030, 2048), (100, 600))]
)
def test_kept_regions_are_regular_chunks_that_cover_the_image_once(size, chunk_shape):
    tiles = compute_tiles(size, chunk_shape=chunk_shape)
    assert len(tiles) > 1
    assert sum(np.prod([span.stop - span.start for span in tile.output_window]) for tile in tiles) == np.prod(size)
    for index, tile in enumerate(tiles):
        assert tiles.find_tiles(tile.output_window) == [index]
        assert np.prod([span.stop - span.start for span in tile.input_window]) < 1.1 * _tiles.MAX_VOXELS_PER_TILE
        for source, kept, output in zip(*tile, strict=True):
            assert (source.start + kept.start, source.start + kept.stop) == (output.start, output.stop)


def test_metrics_count_an_overlap_once(monkeypatch):
    # The noise and the missing values are concentrated where two tiles overlap.
    sigma = np.full((4, 16, 104), 0.01)
    sigma[..., 40:72] = 0.2
    y = np.sin(np.indices(sigma.shape).sum(0) / 9) + sigma * np.random.default_rng(0).standard_normal(sigma.shape)
    y[1, 3:6, 50] = np.nan
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", 6400)
    result = solve(physics.Denoising(), y, axes="ZYX", sigma=sigma)
    assert result.sigma == pytest.approx(np.sqrt(np.mean(sigma**2)), rel=1e-3)
    assert result.misfit == pytest.approx(np.sqrt(np.nanmean((result.x - y) ** 2)), rel=5e-3)
    assert result.bad_pixels == 3


def test_sample_of_a_huge_volume_is_bounded_and_spread():
    rounds = _sampling.select_patches((8192, 8192, 8192), 2**22)
    starts = np.array([[span.start for span in window] for window in rounds[0]])
    assert len(starts) * 128**2 == 2**22
    assert len(np.unique(starts // 4096, axis=0)) == 8
    assert len({repr(window) for windows in rounds for window in windows}) == len(rounds) * len(starts)


def test_regridded_spectrum_keeps_white_noise_and_row_offsets():
    spectrum = torch.ones(1, 1, 16, 16, dtype=torch.float64)
    spectrum[..., 0] += 4 * 16
    regridded = _sampling._Regridding((24, 40)).map_spectrum("spectrum", spectrum)
    expected = torch.ones(1, 1, 24, 40, dtype=torch.float64)
    expected[..., 0] += 4 * 40
    torch.testing.assert_close(regridded, expected)
