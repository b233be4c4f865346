import numpy as np
import pytest
import torch
from deepinv import physics
from PIL import Image
from scipy import ndimage

from pnp_wne import operators
from tests.helpers import generate_asymmetric_kernel, load_photo


@pytest.mark.parametrize("shape", [(5, 5), (4, 6), (1, 7), (2, 1)])
def test_blur_matches_scipy_convolution_with_normalized_kernel(shape):
    x = load_photo(24)
    kernel = generate_asymmetric_kernel(*shape)[0, 0].numpy()
    operator = operators.blur(255 * kernel)
    expected = operator.crop(torch.tensor(ndimage.convolve(x[0, 0].numpy(), kernel))[None, None])
    torch.testing.assert_close(operator.A(x), expected)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_downsampling_matches_pillow_without_shift(factor):
    x = load_photo(72)
    operator = operators.downsampling(factor)
    expected = np.asarray(Image.fromarray(x[0, 0].numpy()).resize((72 // factor,) * 2, Image.Resampling.BICUBIC))
    margin = (24 - operator.crop(torch.zeros(24, 24)).shape[0]) // 2
    y = operator.A(torch.nn.functional.pad(x, [margin] * 4))
    np.testing.assert_allclose(y[0, 0, 2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5)
    assert float((y * y).sum()) == pytest.approx(float((x * operator.crop(operator.A_adjoint(y))).sum()), rel=1e-5)


def test_bggr_demosaicing_matches_deepinv():
    x = load_photo(9, is_rgb=True)
    torch.testing.assert_close(
        operators.demosaicing("BGGR").A(x), physics.Demosaicing((3, 9, 9)).A(x).sum(1, keepdim=True)
    )
