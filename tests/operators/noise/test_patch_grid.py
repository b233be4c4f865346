import pytest
import torch

from pnp_wne.operators import PatchGrid
from tests.helpers import generate_mask, randn


@pytest.mark.parametrize(("observed_fraction", "patch_size"), [(1, 8), (0.3, 15)])
def test_white_noise_has_its_variance_in_every_band(observed_fraction, patch_size):
    weights = generate_mask(1, 300, 300, observed_fraction=observed_fraction)
    grid = PatchGrid.from_weights(weights, 2000)
    assert grid.patch_size == patch_size
    spectra = grid.compute_spectra(grid.extract_patches(3 * randn(1, 300, 300) * weights))
    band_power = torch.cat([spectra.cells, spectra.rings], dim=2)[grid.valid].mean(0)
    torch.testing.assert_close(band_power, torch.full_like(band_power, 9), rtol=0.2, atol=0)


def test_constant_image_has_no_variation_under_mask():
    weights = generate_mask(1, 48, 48)
    grid = PatchGrid.from_weights(weights, 400)
    assert not grid.has_variation(5 * weights)
    assert grid.has_variation(randn(1, 48, 48) * weights)
