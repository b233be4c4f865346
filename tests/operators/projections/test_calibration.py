import math

import numpy as np
import pytest
import torch

from pnp_wne import operators
from tests.ct_data import (
    ATTENUATION,
    PHOTON_COUNT,
    SIZE,
    add_sinogram_noise,
    build_angles,
    draw_counts,
    project_phantom,
)


def calibrate_operator(y, span=180, **arguments):
    """Return the solver's operator for the sinogram `y`, and the line integrals that it fits."""
    physics = operators.tomography(build_angles(len(y), span), y.shape[1], **arguments)
    operator, values = operators.build_projection_operator(physics, torch.tensor(y).float()[None, None], torch.empty(0))
    return operator, values[0, 0].numpy()


@pytest.mark.parametrize("offset", [-6.4, 0.3, 1.5, 4.7])
@pytest.mark.parametrize(
    ("view_count", "span", "detector_count", "source_distance"),
    [(24, 180, 64, None), (48, 180, 44, None), (47, 360, 64, None), (60, 360, 72, 120)],
    ids=["sparse", "truncated", "full turn", "fan"],
)
def test_center_is_within_a_quarter_pixel(offset, view_count, span, detector_count, source_distance):
    center = detector_count / 2 + offset
    counts = draw_counts(project_phantom(view_count, span, detector_count, center, source_distance or math.inf))
    operator, _ = calibrate_operator(counts, span, flat=PHOTON_COUNT, source_distance=source_distance)
    assert operator.geometry.center == pytest.approx(center, abs=0.25)


@pytest.mark.parametrize("span", [90, 180])
def test_clean_scan_is_left_unchanged(span):
    sigma = 0.5
    y = add_sinogram_noise(project_phantom(span=span), sigma)
    operator, values = calibrate_operator(y, span)
    assert operator.geometry.center == SIZE // 2
    assert operator.domain.size == SIZE
    assert np.abs(values - y).max() < 2 * sigma
    assert float(operator.estimated_sigma.median()) == pytest.approx(sigma, rel=0.15)


def test_specified_center_is_not_estimated():
    assert calibrate_operator(project_phantom(center=35), center=33)[0].geometry.center == 33


def test_noise_of_counts_follows_their_photon_statistics():
    clean = project_phantom()
    operator, _ = calibrate_operator(draw_counts(clean, flat=500) * 7 + 100, flat=3600, dark=100)
    expected = (500 * np.exp(-ATTENUATION * clean)) ** -0.5
    assert np.quantile(operator.estimated_sigma[0, 0].numpy() / expected, [0.05, 0.95]) == pytest.approx(1, abs=0.25)


def test_logarithm_of_few_counts_is_finite_and_unbiased():
    clean = project_phantom()
    counts = draw_counts(clean, flat=12)
    _, values = calibrate_operator(counts, flat=12)
    assert (counts == 0).sum() > 20
    assert np.isfinite(values).mean() > 0.995
    assert abs(np.nanmean((values - ATTENUATION * clean)[clean > 20])) < 0.08


def test_zingers_and_faulty_columns_are_excluded():
    counts = draw_counts(project_phantom())
    expected = np.zeros(counts.shape, bool)
    expected[[5, 30], [25, 40]] = expected[:, [20, 45]] = True
    counts[[5, 30], [25, 40]] = 30_000
    counts[:, 20] = 0
    counts[:, 45] = 4000
    _, values = calibrate_operator(counts, flat=PHOTON_COUNT)
    assert np.isnan(values)[expected].all()
    assert np.isnan(values)[~expected].sum() <= 2


def test_centered_tube_is_not_taken_for_a_stripe():
    offsets = np.abs(np.arange(SIZE) - SIZE // 2)
    chords = 2 * (np.sqrt((20**2 - offsets**2).clip(0)) - np.sqrt((18**2 - offsets**2).clip(0)))
    y = add_sinogram_noise(np.tile(chords, (48, 1)))
    assert np.abs(calibrate_operator(y)[1] - y).max() < 0.3


def test_domain_holds_an_object_larger_than_the_requested_image():
    operator, _ = calibrate_operator(project_phantom(), size=24)
    assert operator.domain.size >= SIZE


def test_faint_wide_stripes_are_removed_from_a_slope():
    offsets = np.linspace(-1.2, 1.2, 480)
    clean = np.tile(2 * np.sqrt((1 - offsets**2).clip(0)), (24, 1))
    generator = np.random.default_rng(0)
    ripple = 0.004 * np.sin(np.arange(480) / 2)
    y = clean + ripple + 0.003 * generator.standard_normal(480) + 0.005 * generator.standard_normal(clean.shape)
    errors = np.nanmean(calibrate_operator(y, center=239.5)[1] - clean, 0)[100:380]
    assert abs(errors @ ripple[100:380]) < 0.3 * ripple[100:380] @ ripple[100:380]
