import pytest
import torch

from pnp_wne import WNE
from pnp_wne.priors import Prior, blend_priors
from tests.helpers import CPU, randn


def build_scaling_prior(factor, batch_sizes):
    """Return a prior that multiplies zero-mean images by `factor` and appends each batch size to `batch_sizes`."""

    def scale_images(x, sigma):
        batch_sizes.append(len(x))
        return factor * x

    return Prior(denoiser=WNE(scale_images), device=CPU)


@pytest.mark.parametrize(
    ("rank", "image_indices"),
    [(2, [0, 1, 2]), (2, [0, 1, 2, 0, 1, 2]), (3, [0, 0, 1, 1, 2, 2])],
    ids=["images", "batch copies", "volume planes"],
)
def test_blend_evaluates_each_prior_only_where_its_weight_is_positive(rank, image_indices):
    x = randn(len(image_indices), 1, 8, 8)
    x -= x.mean((1, 2, 3), keepdim=True)
    weights = torch.tensor([0, 1, 0.25])
    primary_batch_sizes = []
    secondary_batch_sizes = []
    prior = blend_priors(
        build_scaling_prior(1, primary_batch_sizes),
        lambda: build_scaling_prior(5, secondary_batch_sizes),
        weights.view(3, 1, *[1] * rank),
    )
    expected = x * (1 + 4 * weights[image_indices].view(-1, 1, 1, 1))
    torch.testing.assert_close(prior(x, torch.ones(len(x), 1, 1, 1)), expected)
    assert primary_batch_sizes == secondary_batch_sizes == [2 * len(image_indices) // 3]
