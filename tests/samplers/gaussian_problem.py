"""An inpainting problem with an i.i.d. Gaussian prior, whose posterior is known in closed form."""

from tests.helpers import generate_mask

PRIOR_STD = 0.3
MASK = generate_mask(1, 1, 24, 24)


def denoise_gaussian_prior(x, sigma):
    """Return the posterior mean for independent pixels of mean 0 and standard deviation `PRIOR_STD`."""
    return x * PRIOR_STD**2 / (PRIOR_STD**2 + sigma**2)


def build_mask_data_step(y):
    return lambda z, gamma: (z + gamma * MASK * y) / (1 + gamma * MASK)
