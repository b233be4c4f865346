"""The forms of the `sigma` argument, including a user's subclass of `NoiseModel`."""

from dataclasses import astuple, dataclass, replace

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import solve
from pnp_wne.api import parse_problem
from pnp_wne.execution import _tiles, compute_tiles
from pnp_wne.operators import NoiseMap, NoiseModel, PoissonGaussian, WhiteNoise
from pnp_wne.planning import SolveOptions, analyze_problem, create_prior_loader
from tests.helpers import add_noise, compute_psnr, compute_relative_error, generate_motion_kernel, load_photo, randn
from tests.modalities.volume_data import TILE_VOXEL_COUNT, load_elongated_volume


@dataclass(frozen=True)
class MultiplicativeNoise(NoiseModel):
    """Noise of variance `floor^2 + (relative_sigma * (mean - black_level))^2`, which no built-in model describes."""

    floor: object
    black_level: object
    relative_sigma: float

    def transform(self, transform):
        # relative_sigma is dimensionless, so it is the same in all units.
        floor = transform.map_sigma("floor", self.floor)
        return replace(self, floor=floor, black_level=transform.map_value("black_level", self.black_level))

    def compute_sigma(self, mean):
        return (self.floor**2 + (self.relative_sigma * (mean - self.black_level)) ** 2) ** 0.5


def add_model_noise(mean, model):
    """Add Gaussian noise with the standard deviations that `model` predicts for the NumPy array `mean`."""
    return mean + model.compute_sigma(mean) * randn(*mean.shape).numpy()


def test_sigma_is_read_from_the_operator_only_on_request():
    operator = physics.Denoising(physics.GaussianNoise(0.2))
    y = add_noise(load_photo(64), 0.05)
    assert float(solve(operator, y, sigma="operator").sigma) == pytest.approx(0.2)
    assert float(solve(operator, y).sigma) == pytest.approx(0.05, rel=0.25)
    with pytest.raises(ValueError, match="Gaussian noise model"):
        solve(physics.Denoising(physics.UniformNoise()), y, sigma="operator")


@pytest.mark.parametrize(
    "operator", [physics.Denoising(), physics.Blur(generate_motion_kernel(5), "circular")], ids=["denoising", "blur"]
)
def test_custom_noise_model_outperforms_white_noise_in_any_units(operator):
    x = load_photo(48)
    mean = operator.A(x)[0, 0].numpy()
    model = MultiplicativeNoise(floor=0.005, black_level=0.0, relative_sigma=0.12)
    y = add_model_noise(mean, model)
    result = solve(operator, y, sigma=model, precision="float32")
    assert result.noise is model
    assert result.sigma == pytest.approx(np.sqrt(np.mean(model.compute_sigma(mean) ** 2)), rel=0.05)
    white_noise_x = solve(operator, y, sigma=result.sigma).x
    assert compute_psnr(result.x, x) > compute_psnr(white_noise_x, x) + 0.2

    for scale, offset in [(1e-7, 0), (4000, 30000)]:
        transformed_model = replace(model, floor=scale * model.floor, black_level=offset)
        transformed = solve(operator, scale * y + offset, sigma=transformed_model, precision="float32")
        np.testing.assert_allclose((transformed.x - offset) / scale, result.x, atol=1e-3)
        assert transformed.sigma / scale == pytest.approx(result.sigma, rel=1e-3)


def test_custom_noise_model_is_cropped_to_each_tile(monkeypatch):
    x = load_elongated_volume()
    floor = np.linspace(0.01, 0.15, x.shape[2]) * np.ones_like(x)
    model = MultiplicativeNoise(floor=floor, black_level=0.0, relative_sigma=0.05)
    y = add_model_noise(x, model)
    untiled = solve(physics.Denoising(), y, axes="ZYX", sigma=model)

    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", TILE_VOXEL_COUNT)
    assert len(compute_tiles(y.shape)) > 1
    tiled = solve(physics.Denoising(), y, axes="ZYX", sigma=model)
    assert tiled.noise is model
    assert compute_relative_error(tiled.x, untiled.x) < 0.02
    assert compute_psnr(tiled.x, x) > compute_psnr(untiled.x, x) - 0.1
    assert tiled.sigma == pytest.approx(untiled.sigma, rel=0.1)


def test_invalid_parameter_of_a_custom_noise_model_raises_an_error_that_names_it():
    model = MultiplicativeNoise(floor=-1.0, black_level=-1.0, relative_sigma=0.1)
    with pytest.raises(ValueError, match="floor must be finite and not negative"):
        solve(physics.Denoising(), load_photo(24), sigma=model)


SIGMA_MAP = 20 + 10 * torch.linspace(0, 1, 2 * 24 * 24).view(2, 1, 24, 24)
BATCH_NOISE_MODELS = {
    "white": WhiteNoise(torch.tensor([20.0, 30.0])),
    "map": NoiseMap(SIGMA_MAP),
    "poisson": PoissonGaussian(gain=SIGMA_MAP / 10, read=torch.tensor(3.0), offset=torch.tensor(100.0)),
    "custom": MultiplicativeNoise(floor=SIGMA_MAP, black_level=torch.tensor(100.0), relative_sigma=0.1),
}


@pytest.mark.parametrize("name", BATCH_NOISE_MODELS)
def test_normalization_of_a_noise_model_round_trips(name):
    model = BATCH_NOISE_MODELS[name]
    y = 100 + torch.cat([300 * load_photo(24), 2000 * load_photo(24)])
    problem, _ = parse_problem(physics.Denoising(), y, None, SolveOptions(sigma=model, device="cpu"))
    layout, analysis, _ = analyze_problem(problem, create_prior_loader(problem))
    normalized_sigma = analysis.noise.model.compute_sigma(analysis.problem.y)
    expected_sigma = model.compute_sigma(y).view(2, 1, 1, 1) if model.is_white else model.compute_sigma(y)
    np.testing.assert_allclose(analysis.problem.denormalize_sigma(normalized_sigma), expected_sigma, rtol=1e-4)

    restored = layout.denormalize_noise_model(analysis.noise.model, analysis.problem)
    assert type(restored) is type(model)
    for parameter, expected in zip(astuple(restored), astuple(model), strict=True):
        np.testing.assert_allclose(parameter, np.broadcast_to(expected, np.shape(parameter)), rtol=1e-4)


@pytest.mark.parametrize("name", BATCH_NOISE_MODELS)
def test_cropped_noise_model_predicts_the_cropped_sigma(name):
    model = BATCH_NOISE_MODELS[name]
    mean = 100 + 300 * load_photo(24).repeat(2, 1, 1, 1)
    window = (slice(1, 2), slice(None), slice(3, 10), slice(5, None, 2))
    expected = model.compute_sigma(mean)[window[0] if model.is_white else window]
    cropped = model.crop(window)
    assert type(cropped) is type(model)
    assert torch.equal(cropped.compute_sigma(mean[window]), expected)
    assert torch.equal(model.crop((slice(None),) * 4).compute_sigma(mean), model.compute_sigma(mean))
