"""Test problems with a Gaussian prior, for which the optimal denoiser and the posterior are known in closed form.

For `x ~ N(0, C)` and `y = A x + N(0, s^2 I)`, the posterior has the covariance `P = (C^-1 + A'A / s^2)^-1` and the
mean `P A' y / s^2`. Here `C` is circulant, with the power-law spectrum of a photograph.
"""

import torch
from torch import Tensor

from pnp_wne.operators import Space
from pnp_wne.samplers import KadkhodaieSimoncelli, Task, run

CASES = ("mask", "blur", "nonuniform noise")

# Height and width, in pixels; small enough for dense matrices.
_IMAGE_SIZE = 16
_PIXEL_COUNT = _IMAGE_SIZE**2
_SAMPLE_COUNT = 48
_PRIOR_VARIANCE = 0.04


def _apply_filter(x: Tensor, response: Tensor) -> Tensor:
    """Convolve the last two axes circularly with the filter that has the frequency `response`."""
    filtered: Tensor = torch.fft.ifft2(torch.fft.fft2(x) * response).real
    return filtered


def _build_circulant_matrix(response: Tensor) -> Tensor:
    """Return the (pixels, pixels) matrix of the symmetric filter that has the frequency `response`."""
    impulses = torch.eye(_PIXEL_COUNT).double().view(-1, _IMAGE_SIZE, _IMAGE_SIZE)
    return _apply_filter(impulses, response).flatten(1)


def _build_forward_model(case: str, frequency: Tensor, generator: torch.Generator) -> tuple[Tensor, float]:
    """Return the matrix `A` and the noise standard deviation of one of `CASES`."""
    # The mask is drawn in every case, so that all cases then draw the same image.
    mask = torch.rand(_PIXEL_COUNT, generator=generator) < 0.3
    if case == "mask":
        return mask.double().diag(), 1e-4
    if case == "blur":
        return _build_circulant_matrix((-28 * frequency**2).exp()), 0.02
    if case == "nonuniform noise":
        return torch.linspace(0.2, 3, _PIXEL_COUNT).double().diag(), 0.1
    raise ValueError(f"case is {case!r}. Choose one of {', '.join(CASES)}.")


def measure_std_and_bias(method: KadkhodaieSimoncelli, case: str) -> tuple[float, float]:
    """Compare the samples of a method, run with the optimal denoiser, with the exact posterior.

    Args:
        method: The sampler.
        case: One of `CASES`.

    Returns:
        The standard deviation of the samples and the error of their mean, each as an RMS over the pixels divided by
        that of the posterior standard deviation. An exact sampler gives about 1 and `1 / sqrt(48)`.

    Raises:
        ValueError: If `case` is not in `CASES`.
    """
    generator = torch.Generator().manual_seed(0)
    frequency = Space(1, (_IMAGE_SIZE, _IMAGE_SIZE)).compute_radial_frequency(torch.zeros(()).double(), half=False)
    spectrum = (frequency + 0.05) ** -2.5
    spectrum = spectrum * _PRIOR_VARIANCE / spectrum.mean()
    matrix, noise_sigma = _build_forward_model(case, frequency, generator)
    latent, noise = torch.randn(2, _IMAGE_SIZE, _IMAGE_SIZE, generator=generator).double()
    y = matrix @ _apply_filter(latent, spectrum.sqrt()).flatten() + noise_sigma * noise.flatten()
    normal_matrix = matrix.T @ matrix
    eigenvalues, eigenvectors = torch.linalg.eigh(normal_matrix)

    def apply_wiener_filter(x: Tensor, sigma: Tensor) -> Tensor:
        """Return the posterior mean of `x` with white noise of level `sigma`."""
        return _apply_filter(x, spectrum / (spectrum + sigma**2))

    def solve_data_step(z: Tensor, gamma: Tensor) -> Tensor:
        """Solve `(I + gamma A'A) x = z + gamma A' y` in the eigenbasis of `A'A`."""
        gamma = gamma.view(-1, 1)
        right_hand_side = z.flatten(1) + gamma * (matrix.T @ y)
        x: Tensor = right_hand_side @ eigenvectors / (1 + gamma * eigenvalues) @ eigenvectors.T
        return x.view_as(z)

    initial_estimate = torch.zeros(_SAMPLE_COUNT, 1, _IMAGE_SIZE, _IMAGE_SIZE).double()
    task = Task(
        apply_wiener_filter, solve_data_step, initial_estimate, noise_sigma, sample_numbers=range(_SAMPLE_COUNT)
    )
    samples = run(method, task).x.flatten(1)

    posterior_covariance = (_build_circulant_matrix(1 / spectrum) + normal_matrix / noise_sigma**2).inverse()
    posterior_mean = posterior_covariance @ matrix.T @ y / noise_sigma**2
    posterior_std = posterior_covariance.trace().sqrt()
    std_ratio = samples.var(0).sum().sqrt() / posterior_std
    relative_bias = (samples.mean(0) - posterior_mean).norm() / posterior_std
    return float(std_ratio), float(relative_bias)
