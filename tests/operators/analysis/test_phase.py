import pytest
import torch

from pnp_wne.operators import Space
from pnp_wne.operators.analysis import estimate_smooth_phase
from tests.helpers import add_noise, load_photo


@pytest.mark.parametrize("echo_offset", [0, 20])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_smooth_phase_is_recovered_at_any_scale_and_echo_offset(echo_offset, scale):
    angle = 2 * torch.pi * torch.arange(64) / 64
    phase = 1 + 0.3 * angle.sin()[:, None] + echo_offset * angle
    magnitude = load_photo(64) + 0.5
    x = add_noise(torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=1), 0.1)
    estimate = estimate_smooth_phase(scale * x, Space(2, (64, 64), True))
    assert (estimate - torch.polar(torch.ones_like(phase), phase)).abs().max() < 0.1
