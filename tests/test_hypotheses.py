import numpy as np
import pytest
import torch
from scipy import signal
from skimage import data

from pnp_wne import simulation
from pnp_wne._hypotheses import (
    compute_prediction_errors,
    compute_significance,
    is_kernel_flipped,
    select_detailed_crop,
)
from tests.helpers import add_noise, generate_motion_kernel, load_photo

KERNEL = generate_motion_kernel(13, 3)[0, 0]
BLURRED = add_noise(torch.from_numpy(signal.fftconvolve(load_photo(76)[0, 0], KERNEL, "valid")), 0.005)


def test_true_kernel_predicts_best_in_any_units_and_with_bad_pixels():
    kernels = [KERNEL, torch.ones(1, 1), torch.from_numpy(simulation.build_disk_kernel(4)).float()]
    corrupted = 1e-20 * (BLURRED.double() + 3)
    corrupted[10, 10] = torch.nan
    corrupted[40, 30] = 1
    errors = compute_prediction_errors(corrupted, kernels)
    assert all(compute_significance(errors[0], alternative) > 2 for alternative in errors[1:])
    expected = compute_prediction_errors(BLURRED, kernels)
    torch.testing.assert_close(errors.mean((1, 2)), expected.mean((1, 2)), rtol=0.03, atol=0)


def test_flipped_kernel_is_recognized_at_64_pixels():
    assert is_kernel_flipped(BLURRED, KERNEL.flip(0, 1))
    assert not is_kernel_flipped(BLURRED, KERNEL)


@pytest.mark.parametrize("image", [torch.ones(64, 64), BLURRED[:20], torch.full((64, 64), torch.nan)])
def test_image_without_evidence_flips_no_kernel(image):
    assert not is_kernel_flipped(image, KERNEL.flip(0, 1))


def test_crop_covers_the_detail_and_not_a_single_lamp():
    image = torch.from_numpy(np.pad(data.camera()[100:164, 200:264].astype(float), ((200, 36), (30, 206)), "mean"))
    image[50:53, 250:253] = 1e4
    assert float(select_detailed_crop(image, 80).std()) == pytest.approx(
        0.8 * float(image[200:264, 30:94].std()), rel=0.1
    )
