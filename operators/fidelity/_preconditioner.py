"""A circulant approximation of `A'A`, which an FFT inverts (Chan, SIAM J. Sci. Stat. Comput. 1988)."""

from torch import Tensor

from ..linear import GenericOperator

# Added to the spectrum, in multiples of the mean eigenvalue of A'A.
_SPECTRUM_OFFSET = 2


def compute_circulant_spectrum(operator: GenericOperator) -> Tensor:
    """Compute the spectrum of a circulant preconditioner from the response of `A'A` to a central point.

    A multiple of the mean eigenvalue is added, so that the preconditioner equalizes only the strongest frequencies,
    such as the lowest ones in tomography. Where the circulant model is wrong, amplifying the weak frequencies would
    introduce errors in the null space of `A`, which no later step removes.

    Args:
        operator: The operator `A`.

    Returns:
        Positive half spectrum (B, C, ...) on the grid of `operator.space.fft`.
    """
    space = operator.space
    response = operator.point_response.roll([-(length // 2) for length in space.size], space.axes)
    if space.is_complex:
        response = response[:, 0::2].repeat_interleave(2, dim=1)
    # The FFT frequencies equal the signed lags divided by the axis length, so this is a triangular lag window.
    for relative_lags in space.compute_frequencies(response, half=False):
        response = response * (1 - 2 * relative_lags.abs())
    return space.fft(response).real.abs() + _SPECTRUM_OFFSET * operator.mean_eigenvalue
