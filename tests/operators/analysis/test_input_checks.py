import torch
from deepinv import physics

from pnp_wne import operators, simulation
from pnp_wne.operators.analysis._input_checks import (
    detect_boundary_seam,
    detect_flipped_kernel,
    detect_inverted_mask,
    detect_understated_noise,
)
from tests.helpers import add_noise, generate_mask, load_photo

PHOTO = load_photo(192)
GAUSSIAN_KERNEL = torch.tensor(simulation.build_gaussian_kernel(2)).float()[None, None]


def test_inverted_mask_is_detected_per_image():
    mask = generate_mask(1, 1, 192, 192).bool()
    assert detect_inverted_mask(torch.cat([PHOTO * mask, PHOTO * ~mask]), mask).tolist() == [False, True]


def test_mask_of_only_a_stroke_is_detected_as_inverted():
    stroke = torch.zeros_like(PHOTO, dtype=torch.bool)
    stroke[..., 50:56, 20:150] = True
    assert detect_inverted_mask(PHOTO, stroke)
    assert not detect_inverted_mask(PHOTO, ~stroke)


def test_flipped_kernel_is_detected_unless_symmetric():
    sigma = torch.full((1, 1, 1, 1), 0.005)
    kernel = torch.diag(torch.arange(13.0) ** 3)[None, None]
    kernel /= kernel.sum()
    y = add_noise(operators.blur(kernel).A(PHOTO), 0.005)
    assert detect_flipped_kernel(y, kernel.flip(2, 3), sigma)
    assert not detect_flipped_kernel(y, kernel, sigma)
    assert not detect_flipped_kernel(y, GAUSSIAN_KERNEL, sigma)


def test_understated_noise_is_detected_per_image():
    y = add_noise(PHOTO, 0.1).expand(2, -1, -1, -1)
    assert detect_understated_noise(y, torch.tensor([0.1, 0.01])).tolist() == [False, True]


def test_boundary_seam_is_detected_only_without_periodic_blur():
    x = PHOTO + torch.linspace(0, 1, 192)
    y = torch.cat([physics.Blur(GAUSSIAN_KERNEL, padding).A(x) for padding in ("circular", "reflect")])
    assert detect_boundary_seam(y, GAUSSIAN_KERNEL).tolist() == [False, True]
