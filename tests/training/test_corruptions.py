import numpy as np
import pytest
import torch

from pnp_wne import training
from tests.helpers import compute_psnr, load_photo


@pytest.mark.parametrize(
    ("kind", "expected_mean"), [("gaussian", 0), ("uniform", 0), ("laplace", 0), ("rayleigh", 0.1913)]
)
def test_noise_has_the_specified_standard_deviation(kind, expected_mean):
    noise = training.corrupt(torch.zeros(1, 1, 200, 200), kind, 0.1, np.random.default_rng(0))
    assert float(noise.std()) == pytest.approx(0.1, rel=0.02)
    assert float(noise.mean()) == pytest.approx(expected_mean, abs=0.002)


def test_lower_jpeg_quality_gives_lower_psnr():
    clean = load_photo()
    low_quality_psnr = compute_psnr(training.corrupt(clean, "jpeg", 10, None), clean)
    high_quality_psnr = compute_psnr(training.corrupt(clean, "jpeg", 90, None), clean)
    assert 20 < low_quality_psnr < high_quality_psnr - 5
