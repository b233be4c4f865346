import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pnp_wne import load_denoiser, training
from pnp_wne.operators import NoiseNetwork
from pnp_wne.priors import BUNDLED_PRIOR_NAMES
from tests.helpers import CPU, load_photo, randn

ROOT = Path(__file__).parents[1]
TINY_MODEL = str(ROOT / "tests/training/released/model.safetensors")

# The recipes are scripts that import one another by their bare names.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "recipes")
    blend = importlib.import_module("blend")
    camera_noise = importlib.import_module("camera_noise")
    fluorescence = importlib.import_module("fluorescence")
    noise = importlib.import_module("noise")
    noise_examples = importlib.import_module("noise_examples")
    noise_synthesis = importlib.import_module("noise_synthesis")
    noisy_measurements = importlib.import_module("noisy_measurements")
    patch_dataset = importlib.import_module("patch_dataset")
    prior_losses = importlib.import_module("prior_losses")
    priors = importlib.import_module("priors")
    settings = importlib.import_module("settings")
    specimens = importlib.import_module("specimens")
    volume_deconvolution = importlib.import_module("volume_deconvolution")


def build_loss_terms(prior, denoiser, batch_size):
    """Build the `LossTerms` of a prior for seed 0, with one photograph and one supplementary scene."""
    config = priors.PRIOR_CONFIGS[prior]
    datasets = prior_losses.PriorDatasets(
        primary=patch_dataset.PatchDataset([load_photo(96, config.is_color)[0]]),
        supplementary=patch_dataset.PatchDataset([load_photo(96)[0] ** 4]),
    )
    return prior_losses.LossTerms(
        config=config,
        denoiser=denoiser,
        datasets=datasets,
        batch_size=batch_size,
        patch_size=64,
        volume_probability=0.0,
        rng=np.random.default_rng(0),
    )


def draw_photograph_patches(count, is_color):
    return patch_dataset.PatchDataset([load_photo(96, is_color)[0]]).draw_patches(count, 32, np.random.default_rng(0))


def test_every_bundled_prior_has_a_configuration_with_its_channels():
    assert priors.PRIOR_CONFIGS.keys() == set(BUNDLED_PRIOR_NAMES)
    for name, config in priors.PRIOR_CONFIGS.items():
        denoiser = load_denoiser(name)
        assert (config.channel_count, config.is_blind) == (denoiser.channels, denoiser.blind), name


def test_patch_dataset_draws_all_eight_orientations_of_large_enough_images():
    image = torch.arange(32.0).view(2, 4, 4)
    dataset = patch_dataset.PatchDataset([torch.zeros(2, 3, 9), image])
    patches = dataset.draw_patches(100, 4, np.random.default_rng(0))
    orientations = [source.rot90(turn_count, (1, 2)) for source in (image, image.mT) for turn_count in range(4)]
    assert torch.equal(patches.exposures[0].unique(dim=0), torch.stack(orientations).unique(dim=0))
    assert (patches.mean == image.mean()).all()


def test_stained_cells_span_the_unit_range_and_are_reproducible():
    scenes = np.array([specimens.generate_stained_cells(64, np.random.default_rng(seed)) for seed in (*range(40), 0)])
    np.testing.assert_allclose([scenes.min((1, 2)), 1 - scenes.max((1, 2))], 0, atol=1e-9)
    np.testing.assert_array_equal(scenes[0], scenes[-1])
    assert np.median(scenes.std((1, 2))) > 0.1


def test_camera_photographs_are_quantized_and_unbiased():
    target, photographs = camera_noise.simulate_camera(draw_photograph_patches(32, True), np.random.default_rng(0))
    torch.testing.assert_close(255 * photographs, (255 * photographs).round())
    # Clipping biases the pixels near black and white.
    is_midtone = (target.exposures[0] - 0.5).abs() < 0.3
    error = (photographs - target.exposures[0])[is_midtone]
    assert 0.005 < error.std() < 0.1
    assert error.mean().abs() < 0.05 * error.std()


def test_estimated_photon_noise_level_matches_the_actual_noise():
    patches = draw_photograph_patches(32, False)
    measurement = fluorescence.simulate_photon_counts(patches, np.random.default_rng(0))
    actual_variance = (measurement.noisy - patches.exposures[0]).square().mean((1, 2, 3))
    estimated_variance = measurement.estimated_sigma.square().mean((1, 2, 3))
    assert float((estimated_variance / actual_variance).sqrt().median()) == pytest.approx(0.9, abs=0.15)


@pytest.mark.parametrize(
    ("prior", "stage", "expected_losses"),
    [
        ("grey", "denoise", [-5.931]),
        ("colour", "denoise", [-5.694]),
        ("camera", "denoise", [-7.749]),
        ("mri", "denoise", [-4.628]),
        ("noise2noise", "denoise", [-5.961]),
        ("grey", "in-loop", [-2.166, -5.112, -1.355]),
        ("mri", "in-loop", [-5.565, -6.321]),
        ("photons", "in-loop", [-4.172, -2.854, -1.376]),
    ],
)
def test_stage_reproduces_the_released_losses_for_a_seed(prior, stage, expected_losses):
    denoiser = priors.create_model(priors.PRIOR_CONFIGS[prior], TINY_MODEL)
    terms = prior_losses.STAGES[stage](build_loss_terms(prior, denoiser, batch_size=5))
    with torch.no_grad():
        losses = [float(term()) for term in terms]
    # The tolerance allows for bfloat16. Different random draws change a loss by far more.
    assert losses == pytest.approx(expected_losses, abs=0.02)


@pytest.mark.parametrize("prior", ["grey", "colour", "photons"])
def test_in_loop_gradient_reaches_weights_and_schedules_and_reduces_the_loss(prior):
    config = priors.PRIOR_CONFIGS[prior]
    denoiser = priors.create_model(config, prior).requires_grad_()
    tables = priors.attach_trainable_schedules(denoiser, config, CPU)
    loss_terms = build_loss_terms(prior, denoiser, batch_size=1)
    terms = loss_terms.draw_in_loop_terms() + loss_terms.draw_schedule_terms()
    loss = prior_losses.sum_terms(terms)
    loss.backward()
    with torch.no_grad():
        for group in (denoiser.parameters(), tables):
            parameters = [parameter for parameter in group if parameter.grad is not None]
            gradient_norm = torch.stack([parameter.grad.norm() for parameter in parameters]).norm()
            assert 0 < gradient_norm < torch.inf
            for parameter in parameters:
                parameter -= 0.003 * parameter.grad / gradient_norm
        assert prior_losses.sum_terms(terms) < loss


def test_volume_deconvolution_loss_is_lower_with_a_trained_prior():
    def compute_loss(denoiser):
        with torch.no_grad():
            return volume_deconvolution.deconvolution_loss(denoiser, "hqs", (8, 24, 24), np.random.default_rng(0))

    untrained = training.build_untrained_denoiser("unet", 1, widths=[4, 4], blocks=[0, 0])
    assert compute_loss(load_denoiser(TINY_MODEL)) < compute_loss(untrained)


def test_blend_interpolates_weights_and_schedules():
    start = load_denoiser(TINY_MODEL)
    tuned = load_denoiser(TINY_MODEL)
    with torch.no_grad():
        tuned.backbone.head.weight += 1
        tuned.schedule_models["hqs"].knots.add_(1)
    blend.blend_weights(tuned, start, start_weight=0.25)
    torch.testing.assert_close(tuned.backbone.head.weight, start.backbone.head.weight + 0.75)
    torch.testing.assert_close(tuned.schedule_models["hqs"].knots, start.schedule_models["hqs"].knots + 0.75)


def test_general_command_replaces_only_its_settings_entry(tmp_path, monkeypatch):
    path = tmp_path / "tunings.json"
    path.write_text(json.dumps({"given": {}, "sampler": {"beta": 0.2}}))
    monkeypatch.setattr(settings, "SETTINGS_FILE", path)
    monkeypatch.setattr("sys.argv", ["settings.py", "general", TINY_MODEL])
    settings.main()
    schedules = {name: model.to_json() for name, model in load_denoiser(TINY_MODEL).schedule_models.items()}
    assert json.loads(path.read_text()) == {"given": schedules, "sampler": {"beta": 0.2}}


@pytest.mark.parametrize("noise_type", ["white", "photons", "nonuniform", "correlated"])
def test_synthetic_noise_has_its_reported_variance(noise_type):
    clean = load_photo(64)[0].double().numpy()
    variance_ratios = []
    for seed in range(10):
        realization = noise_synthesis.draw_noise(noise_type, clean, 0.2, np.random.default_rng(seed))
        variance_ratios.append(np.mean(realization.values**2 / realization.variance))
    assert np.mean(variance_ratios) == pytest.approx(1, abs=0.05)


def test_cost_of_a_noise_estimate_is_lowest_at_the_true_variance():
    clean = load_photo(96)[0].double().numpy()
    measurement = noisy_measurements.NoisyMeasurement(
        y=clean + 0.05 * randn(1, 96, 96).double().numpy(),
        clean=clean,
        variance=np.full_like(clean, 0.05**2),
        gains=np.ones_like(clean),
        correlated_noise=None,
        noise_type="white",
        is_strongly_correlated=False,
        assumed_kernel=None,
        true_kernel=None,
    )
    targets = noise_examples.build_example(measurement).targets
    assert noise_examples.LOG_VARIANCE_ERRORS[targets.cost_table.argmin()] == 0
    assert targets.model_index.tolist() == [0]


def test_training_reduces_the_loss_of_the_noise_network():
    datasets = noisy_measurements.SceneDatasets(
        photographs=patch_dataset.PatchDataset([load_photo(312, True)[0]]),
        supplementary=patch_dataset.PatchDataset([load_photo(312)[0] ** 4]),
    )
    groups = noise_examples.generate_examples(datasets, count=16, seed=0)
    network = NoiseNetwork()

    def compute_loss(rng):
        return noise.noise_estimation_loss(network, groups, 4, rng)

    def compute_mean_loss():
        return np.mean([compute_loss(np.random.default_rng(seed)).item() for seed in range(8)])

    initial_loss = compute_mean_loss()
    training.fit(network, compute_loss, lambda _: torch.zeros(()), steps=40, rate=0.02)
    assert compute_mean_loss() < 0.7 * initial_loss


def test_large_architecture_has_ten_million_weights_and_excludes_a_start_model():
    denoiser = priors.create_model(priors.PRIOR_CONFIGS["grey"], start=None, size="large")
    assert sum(weight.numel() for weight in denoiser.parameters()) == 10_480_896
    with pytest.raises(SystemExit):
        priors.parse_arguments(["grey", "denoise", "data", "-o", "model", "--size", "large", "--start", "grey"])
