import torch

from pnp_wne.operators import Nufft
from tests.helpers import randn


def test_nufft_gradients_match_finite_differences():
    nufft = Nufft(randn(10, 2), (4, 6))
    images = randn(4, 6, dtype=torch.complex128).requires_grad_()
    samples = randn(10, dtype=torch.complex128).requires_grad_()
    assert torch.autograd.gradcheck(nufft.forward, images, atol=1e-4)
    assert torch.autograd.gradcheck(nufft.adjoint, samples, atol=1e-4)
    assert torch.autograd.gradcheck(lambda values: nufft.adjoint(values, zoom=2), samples, atol=1e-4)
