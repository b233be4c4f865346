import torch

from pnp_wne import load_denoiser, training
from tests.helpers import add_noise, load_photo


def test_expanded_model_equals_the_grayscale_prior_on_gray_images():
    grayscale = load_denoiser("grey")
    color = training.expand_channels(grayscale, [1, 1, 1])
    y = add_noise(load_photo(32), 0.1)
    color_output = color.backbone(y.repeat(1, 3, 1, 1) / 3**0.5, 0.1)
    torch.testing.assert_close(color_output[:, :1] * 3**0.5, grayscale.backbone(y, 0.1))
