import pytest
import torch

from pnp_wne.operators.kspace._calibration import extract_calibration_region
from pnp_wne.operators.kspace._sampling import detect_sampling_mask, detect_spikes, locate_echo

ECHO = (20, 34)
SPIKE = (50, 10)
ROWS, COLUMNS = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
MAGNITUDE = 1 / (1 + (ROWS - ECHO[0]).hypot(COLUMNS - ECHO[1]))
# Every second column, and all of columns 28 to 38.
MASK = (COLUMNS % 2 == 0) | ((COLUMNS - 33).abs() <= 5)


@pytest.mark.parametrize("unsampled_value", [0, 1e-8])
def test_sampling_mask_ignores_rounding_errors(unsampled_value):
    assert torch.equal(detect_sampling_mask(torch.where(MASK, MAGNITUDE, unsampled_value)), MASK)


def test_spike_is_detected_and_is_not_taken_for_echo():
    magnitude = MAGNITUDE * MASK
    assert not detect_spikes(magnitude, ECHO).any()
    magnitude[SPIKE] = 2
    assert locate_echo(magnitude) == ECHO
    assert detect_spikes(magnitude, ECHO).nonzero().tolist() == [list(SPIKE)]


def test_calibration_region_is_fully_sampled_rectangle_around_echo():
    region = extract_calibration_region(MAGNITUDE[None], MASK, ECHO)
    assert torch.equal(region[0], MAGNITUDE[8:32, 28:39])
