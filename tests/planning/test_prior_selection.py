"""The bundled prior that `select_prior` chooses for each image domain and noise type."""

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage

from pnp_wne import operators
from pnp_wne.api import parse_problem
from pnp_wne.planning import SolveOptions, analyze_problem, create_prior_loader
from pnp_wne.planning._prior_selection import select_prior
from pnp_wne.priors import BUNDLED_PRIOR_NAMES
from tests.helpers import add_noise, generate_motion_kernel, load_photo, randn, simulate_problem

POISSON_NOISE = operators.PoissonGaussian(gain=0.01)
IDENTITY = physics.Denoising()
BLUR = operators.blur(generate_motion_kernel(5))
VOLUME_BLUR = operators.blur(torch.ones(1, 1, 3, 3, 3) / 27)
GRAY_IMAGE = load_photo(24)
RGB_IMAGE = load_photo(24, is_rgb=True)
GRAY_VOLUME = GRAY_IMAGE[:, :, None].repeat(1, 1, 6, 1, 1)
RGB_VOLUME = RGB_IMAGE[:, :, None].repeat(1, 1, 6, 1, 1)


def run_prior_selection(operator, y, denoiser=None, **options):
    """Return the selected prior, and a function that gives the bundled name of a prior's network."""
    problem, _ = parse_problem(operator, y, denoiser, SolveOptions(device="cpu", **options))
    loader = create_prior_loader(problem)
    layout, analysis, specified_prior = analyze_problem(problem, loader)
    prior = select_prior(
        layout.modality,
        analysis,
        loader,
        specified_prior=specified_prior,
        is_noise_estimated=problem.noise_model is None,
    )

    def get_bundled_name(prior):
        # The loader caches the bundled priors, so their networks can be compared by identity.
        (name,) = [
            name for name in BUNDLED_PRIOR_NAMES if loader.load_prior(name, layout.space).denoiser is prior.denoiser
        ]
        return name

    return prior, get_bundled_name


def select_prior_name(operator, y, denoiser=None, **options):
    """Return the name of the one bundled prior that is selected for the whole batch."""
    prior, get_bundled_name = run_prior_selection(operator, y, denoiser, **options)
    assert not hasattr(prior, "secondary")
    return get_bundled_name(prior)


@pytest.mark.parametrize(
    ("operator", "y", "sigma", "expected"),
    [
        pytest.param(IDENTITY, GRAY_IMAGE, 0.02, "grey", id="gray denoising"),
        pytest.param(BLUR, GRAY_IMAGE, 0.02, "grey", id="gray blur"),
        pytest.param(IDENTITY, RGB_IMAGE, 0.02, "colour", id="RGB denoising"),
        pytest.param(BLUR, RGB_IMAGE, 0.02, "colour", id="RGB blur"),
        pytest.param(operators.demosaicing(), simulate_problem("mosaic", 24)[1], 0.02, "colour", id="mosaic"),
        pytest.param(IDENTITY, GRAY_IMAGE.repeat(1, 3, 1, 1), 0.02, "grey", id="gray stored as RGB"),
        pytest.param(IDENTITY, torch.cat([RGB_IMAGE, GRAY_IMAGE], 1), 0.02, "grey", id="four channels"),
        pytest.param(*simulate_problem("mri", 24)[:2], 0.02, "mri", id="single-coil MRI"),
        pytest.param(*simulate_problem("coils", 24)[:2], 0.02, "mri", id="multi-coil MRI"),
        pytest.param(IDENTITY, GRAY_IMAGE, POISSON_NOISE, "photons", id="Poisson denoising"),
        pytest.param(BLUR, GRAY_IMAGE, POISSON_NOISE, "photons", id="Poisson blur"),
        pytest.param(BLUR, RGB_IMAGE, POISSON_NOISE, "colour", id="Poisson RGB blur"),
        pytest.param(operators.downsampling(2), GRAY_IMAGE, POISSON_NOISE, "grey", id="Poisson super-resolution"),
        pytest.param(IDENTITY, GRAY_VOLUME, 0.02, "grey", id="volume denoising"),
        pytest.param(VOLUME_BLUR, GRAY_VOLUME, 0.02, "volumes", id="volume blur"),
        pytest.param(VOLUME_BLUR, GRAY_VOLUME, POISSON_NOISE, "volumes", id="Poisson volume blur"),
        pytest.param(VOLUME_BLUR, RGB_VOLUME, 0.02, "colour", id="RGB volume blur"),
    ],
)
def test_domain_and_specified_noise_select_the_prior(operator, y, sigma, expected):
    assert select_prior_name(operator, y, sigma=sigma) == expected


def test_estimated_noise_selects_the_poisson_prior_only_for_photon_counts():
    x = load_photo(96)
    photon_counts = torch.tensor(np.random.default_rng(0).poisson(30 * x.numpy())).float()
    assert select_prior_name(IDENTITY, photon_counts) == "photons"
    assert select_prior_name(IDENTITY, add_noise(x, 0.05)) == "grey"


def test_camera_prior_requires_correlated_noise_and_default_settings():
    x = load_photo(96, is_rgb=True)
    correlated_noise = torch.tensor(ndimage.gaussian_filter(randn(*x.shape).numpy(), (0, 0, 0.8, 0.8)))
    # A camera's noise is correlated between the colors too.
    correlated_noise += correlated_noise.mean(1, keepdim=True)
    y = x + 0.05 * correlated_noise / correlated_noise.std()
    assert select_prior_name(IDENTITY, y) == "camera"
    assert select_prior_name(IDENTITY, y, sigma=0.05) == "colour"
    assert select_prior_name(IDENTITY, y, method="admm") == "colour"
    assert select_prior_name(IDENTITY, add_noise(x, 0.05)) == "colour"


def test_specified_prior_overrides_the_noise_type():
    assert select_prior_name(BLUR, GRAY_IMAGE, "grey", sigma=POISSON_NOISE) == "grey"


def test_images_with_different_noise_types_are_dispatched_to_different_priors():
    noise_model = operators.PoissonGaussian(gain=torch.tensor([0, 0.01]).view(2, 1, 1, 1), read=0.02)
    prior, get_bundled_name = run_prior_selection(BLUR, GRAY_IMAGE.repeat(2, 1, 1, 1), sigma=noise_model)
    assert get_bundled_name(prior) == "grey"
    assert get_bundled_name(prior.secondary) == "photons"
    assert prior.secondary_weight.flatten().tolist() == [0, 1]
