import pickle

import numpy as np
import pytest
import torch
from skimage.transform import iradon

from pnp_wne import operators
from tests.ct_data import PHANTOM, SIZE, build_angles, compute_phantom_psnr, project_phantom
from tests.helpers import randn

GEOMETRIES = {
    "parallel": {},
    "offset axis, odd size": {"center": 17.3, "size": 31},
    "fan": {"source_distance": 60, "detector_distance": 40, "detector_spacing": 2, "center": 21.6},
    "coarse pixels": {"pixel_size": 1.7},
}
ANGLES = np.random.default_rng(0).uniform(-3, 3, 23)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_adjoint_is_exact(name):
    operator = operators.tomography(ANGLES, 40, circle=True, **GEOMETRIES[name])
    x = randn(2, 1, *[operator.geometry.size] * 2, dtype=torch.float64)
    y = randn(2, 1, len(ANGLES), 40, seed=1, dtype=torch.float64)
    assert float((operator.A(x) * y).sum()) == pytest.approx(float((x * operator.A_adjoint(y)).sum()), rel=1e-10)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_projection_of_gaussian_matches_closed_form(name):
    operator = operators.tomography(ANGLES, 40, **GEOMETRIES[name])
    geometry = operator.geometry
    coordinates = torch.arange(geometry.size, dtype=torch.float64) - geometry.size // 2
    image = (-((coordinates - 3) ** 2 + (coordinates[:, None] + 2) ** 2) / 8).exp()
    directions = geometry.view_angles[:, None] + geometry.fan_angles
    distances = geometry.ray_offsets - 3 * directions.cos() - 2 * directions.sin()
    # Each power of sinc adds 1 / 12 to the variance.
    variance = 4 + geometry.blur_exponent / 12
    expected = operator.pixel_size * 4 * (2 * np.pi / variance) ** 0.5 * (-(distances**2) / (2 * variance)).exp()
    assert (operator.A(image) - expected).abs().max() < 3e-3 * expected.max()


def test_fan_beam_matches_ray_driven_projector():
    operator = operators.tomography(build_angles(48, 360), SIZE, source_distance=100)
    expected = project_phantom(span=360, source_distance=100)
    assert np.linalg.norm(operator.A(torch.from_numpy(PHANTOM)).numpy() - expected) < 0.01 * np.linalg.norm(expected)


def test_orientation_is_that_of_scikit_image():
    angles = build_angles(90)
    sinogram = operators.tomography(angles, SIZE).A(torch.from_numpy(PHANTOM)).numpy()
    assert compute_phantom_psnr(iradon(sinogram.T, np.degrees(angles))) > 32


def test_operator_survives_pickling():
    operator = operators.tomography(ANGLES, 40, flat=100, center=19.5)
    x = randn(1, 1, 40, 40)
    assert pickle.loads(pickle.dumps(operator)).A(x).equal(operator.A(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"angles": np.arange(180)}, "degrees"),
        ({"angles": np.arange(0, 180, 6)}, "degrees"),
        ({"angles": 180}, "one angle in radians for each view"),
        ({"angles": [0, np.nan]}, "angles"),
        ({"geometry": "cone"}, "cone-beam"),
        ({"geometry": "fan"}, "requires source_distance"),
        ({"source_distance": 10}, "inside the image"),
        ({"dark": 5}, "flat is missing"),
        ({"flat": np.ones(39)}, "flat has shape"),
        ({"center": -2}, "outside the detector"),
        ({"pixel_size": 0}, "pixel_size"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        operators.tomography(**{"angles": ANGLES, "detector_count": 40} | arguments)


def test_golden_angles_are_not_taken_for_degrees():
    assert len(operators.tomography(np.arange(50) * np.pi * (5**0.5 - 1) / 2, 40).geometry.angles) == 50
