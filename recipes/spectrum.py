"""Train the noise spectrum network on a CPU. docs/priors.md gives the command that produced the bundled one.

python recipes/spectrum.py DATA/train -o operators/noise/spectrum.safetensors

The loss is the reconstruction error that a wrong spectrum causes, with the solver modeled as spectral subtraction in
each patch. The network also predicts how much of that error its spectrum saves over the estimate of independent noise.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from noisy_measurements import load_scene_datasets
from safetensors.torch import save_file
from spectrum_examples import SpectrumExamples, SpectrumTargets, generate_spectrum_examples
from torch import Tensor
from torch.nn import functional

from pnp_wne import training
from pnp_wne.operators import SPECTRUM_SIZE, SpectrumFeatures, SpectrumNetwork, SpectrumPrediction

_BATCH_SIZE = 64
_VALIDATION_MEASUREMENT_COUNT = 2000
_GRID_SHAPE = (SPECTRUM_SIZE, SPECTRUM_SIZE // 2 + 1)
# Noise of this variance changes no reconstruction, without and with a blur.
_NEGLIGIBLE_VARIANCES = (3e-4**2, 7e-4**2)
# The data step raises a spectrum to this fraction of its mean.
_MIN_RELATIVE_POWER = 0.01
# A solver's squared error is at least this fraction of the noise variance.
_MIN_RESIDUAL_NOISE_FRACTION = 0.02
# Added to the power response of a kernel, to bound the noise amplification of its inverse.
_POWER_RESPONSE_OFFSET = 0.01
# Weights of the terms of the loss, relative to the cost.
_DISTANCE_WEIGHT = 0.4
_OFFSET_WEIGHT = 0.3
_KERNEL_ERROR_WEIGHT = 0.3
_BENEFIT_WEIGHT = 0.3
_FLAG_WEIGHT = 0.1


def _permute_frequencies(should_transpose: bool, should_flip: bool) -> Tensor:
    """Return the indices that apply a symmetry of the square to a flattened half spectrum."""
    rows, columns = torch.cartesian_prod(*map(torch.arange, _GRID_SHAPE)).T
    if should_flip:
        rows = -rows % SPECTRUM_SIZE
    if should_transpose:
        rows, columns = columns, rows
    signs = torch.where(columns < _GRID_SHAPE[1], 1, -1)
    indices: Tensor = signs * rows % SPECTRUM_SIZE * _GRID_SHAPE[1] + signs * columns % SPECTRUM_SIZE
    return indices


def _draw_batch(examples: SpectrumExamples, batch_size: int, rng: np.random.Generator) -> SpectrumExamples:
    """Draw examples, and apply one random flip or transposition to them."""
    indices = torch.from_numpy(rng.integers(len(examples.targets.scalars), size=batch_size))
    features = SpectrumFeatures._make(tensor[indices] for tensor in examples.features)
    targets = SpectrumTargets._make(tensor[indices] for tensor in examples.targets)
    should_transpose, should_flip = (rng.random(2) < 0.5).tolist()
    frequencies = _permute_frequencies(should_transpose, should_flip)
    axes = [1, 0] if should_transpose else [0, 1]
    return SpectrumExamples(
        features=features._replace(
            frequency_features=features.frequency_features[:, frequencies],
            line_features=features.line_features[:, axes],
        ),
        targets=targets._replace(
            spectra=targets.spectra[:, frequencies], offset_variances=targets.offset_variances[:, axes]
        ),
    )


def _append_axes(spectrum: Tensor, axis_power: Tensor | None = None) -> Tensor:
    """Append to (B, frequencies, ...) values those on the two frequency axes, plus the (B, 2) power of line offsets."""
    grid = spectrum.unflatten(1, _GRID_SHAPE)
    axes = torch.stack([grid[:, 1 : _GRID_SHAPE[1], 0], grid[:, 0, 1:]], dim=1)
    if axis_power is not None:
        axes = axes + axis_power[..., None]
    return torch.cat([spectrum, axes.flatten(1, 2)], dim=1)


def _get_frequency_weights() -> Tensor:
    """Return the fraction of the full spectrum that each frequency represents. Patches do not resolve zero."""
    weights = torch.full(_GRID_SHAPE, 2.0)
    weights[:, [0, -1]] = 1
    weights[0, 0] = 0.1
    return (weights / weights.sum()).flatten()


def _compute_cost(assumed_power: Tensor, targets: SpectrumTargets, negligible_variance: Tensor) -> Tensor:
    """Return the (B,) log squared errors of a solver that assumes noise of a power in the layout of `_append_axes`."""
    sensor_power, error_power, response = targets.spectra[..., :3].unbind(2)
    width = targets.scalars[:, 1:2]
    noise_power = _append_axes(sensor_power + error_power + negligible_variance, width * targets.offset_variances)
    signal_power = _append_axes(targets.spectra[..., 3:])
    axis_weights = (1 / (width * SPECTRUM_SIZE / 2)).expand(-1, SPECTRUM_SIZE)
    weights = torch.cat([_get_frequency_weights().expand(len(width), -1), axis_weights], dim=1)
    amplification = (_append_axes(response) + _POWER_RESPONSE_OFFSET).reciprocal()

    attenuation = (assumed_power[..., None] / (signal_power + noise_power[..., None])).clamp_max(1)
    errors = attenuation.square() * signal_power + (1 - attenuation).square() * noise_power[..., None]
    min_error = _MIN_RESIDUAL_NOISE_FRACTION * (weights * noise_power).sum(1)
    return ((weights * amplification * errors.mean(2)).sum(1) + min_error).log()


def _compute_distance(estimate: Tensor, truth: Tensor, is_blurred: Tensor) -> Tensor:
    """Return a robust log distance between powers. It favors the larger estimate under a blur, else the smaller."""
    error = (estimate / truth).log()
    asymmetry = 1 + 0.25 * error.detach().sign() * (1 - 2 * is_blurred)
    return asymmetry * ((error.square() + 0.05**2).sqrt() / 0.7).log1p()


def compute_costs(prediction: SpectrumPrediction, targets: SpectrumTargets) -> tuple[Tensor, Tensor]:
    """Compute the log squared error of each reconstruction.

    Args:
        prediction: The output of the network.
        targets: The truth.

    Returns:
        The cost with the predicted spectrum, and with the estimate of independent noise; each of shape (B,).
    """
    independent_variance, width, is_blurred = targets.scalars[:, :3, None].unbind(1)
    negligible_variance = torch.tensor(_NEGLIGIBLE_VARIANCES)[is_blurred.long()]
    white_variance = is_blurred * prediction.log_kernel_error.exp()[:, None] + negligible_variance
    spectrum = prediction.log_spectrum.exp()
    spectrum = spectrum.maximum(_MIN_RELATIVE_POWER * spectrum.mean(1, keepdim=True)) + white_variance
    assumed_power = _append_axes(spectrum, width * prediction.log_offset_variances.exp())
    independent_power = (independent_variance + white_variance).expand_as(assumed_power)
    return (
        _compute_cost(assumed_power, targets, negligible_variance),
        _compute_cost(independent_power, targets, negligible_variance),
    )


def spectrum_loss(
    network: SpectrumNetwork, examples: SpectrumExamples, batch_size: int, rng: np.random.Generator
) -> Tensor:
    """Compute the loss of a random batch: the cost of the prediction, and the error of each of its outputs.

    Args:
        network: The network to evaluate.
        examples: The result of `generate_spectrum_examples`.
        batch_size: The number of examples.
        rng: Selects the examples.

    Returns:
        The scalar loss.
    """
    features, targets = _draw_batch(examples, batch_size, rng)
    prediction = network(features)
    cost, independent_cost = compute_costs(prediction, targets)

    _, width, is_blurred, _, is_stationary, is_camera_noise = targets.scalars[..., None].unbind(1)
    weights = _get_frequency_weights()
    sensor_power, error_power, response = targets.spectra[..., :3].unbind(2)
    variance = (weights * sensor_power).sum(1, keepdim=True) + torch.tensor(_NEGLIGIBLE_VARIANCES)[is_blurred.long()]
    floor = variance - (1 - _MIN_RELATIVE_POWER) * (weights * sensor_power).sum(1, keepdim=True)
    spectrum_distance = _compute_distance(prediction.log_spectrum.exp() + floor, sensor_power + floor, is_blurred)
    offset_distance = _compute_distance(
        width * prediction.log_offset_variances.exp() + variance,
        width * targets.offset_variances + variance,
        is_blurred,
    )
    # An error of the kernel matters at the frequencies that the deconvolution amplifies.
    error_weights = weights * response / (response + _POWER_RESPONSE_OFFSET).square()
    error_variance = ((error_weights * (error_power + variance).log()).sum(1) / error_weights.sum(1)).exp()[:, None]
    error_distance = _compute_distance(
        prediction.log_kernel_error.exp()[:, None] + variance, error_variance, is_blurred
    )
    benefit_error = functional.smooth_l1_loss(prediction.benefit, (independent_cost - cost).detach(), beta=0.5)
    flag_error = functional.binary_cross_entropy_with_logits(
        torch.stack([prediction.stationary_logit, prediction.camera_logit], dim=1),
        torch.cat([is_stationary, is_camera_noise], dim=1),
    )
    return (
        cost.mean()
        + _DISTANCE_WEIGHT * (weights * spectrum_distance).sum(1).mean()
        + _OFFSET_WEIGHT * offset_distance.mean()
        + _KERNEL_ERROR_WEIGHT * (is_blurred * error_distance).mean()
        + _BENEFIT_WEIGHT * benefit_error
        + _FLAG_WEIGHT * flag_error
    )


def train_network(
    training_examples: SpectrumExamples, validation_examples: SpectrumExamples, arguments: argparse.Namespace
) -> None:
    """Train the network, print the loss curve, and save the weights in float16.

    Args:
        training_examples: From `generate_spectrum_examples`.
        validation_examples: The same, from other scenes.
        arguments: The result of `parse_arguments`.
    """
    torch.manual_seed(arguments.seed)
    network = SpectrumNetwork()
    history = training.fit(
        network,
        lambda rng: spectrum_loss(network, training_examples, _BATCH_SIZE, rng),
        lambda rng: spectrum_loss(network, validation_examples, _VALIDATION_MEASUREMENT_COUNT, rng),
        steps=arguments.steps,
        rate=arguments.rate,
        seed=arguments.seed,
    )
    print(*history.curve, sep="\n")
    save_file({name: weight.half() for name, weight in network.state_dict().items()}, arguments.output)


def parse_arguments(command_line: list[str] | None = None) -> argparse.Namespace:
    """Parse `command_line`, or by default that of the process."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains natural/, lossless/ and fluorescence/")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--measurements", type=int, default=24_000, help="each takes 13 kB of memory")
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--rate", type=float, default=0.008, help="the peak learning rate of Muon")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(command_line)


def main() -> None:
    """Simulate the examples and train the network."""
    arguments = parse_arguments()
    datasets = load_scene_datasets(arguments.data)
    training_examples = generate_spectrum_examples(datasets.training, arguments.measurements, arguments.seed + 1)
    validation_examples = generate_spectrum_examples(datasets.validation, _VALIDATION_MEASUREMENT_COUNT, seed=0)
    train_network(training_examples, validation_examples, arguments)


if __name__ == "__main__":
    main()
