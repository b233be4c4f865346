"""Train the noise estimation network on a CPU. docs/noise.md gives the commands that produced the bundled one.

python recipes/noise.py DATA/train --pictures 80000 --steps 30000 -o operators/noise/network.safetensors

The loss is the reconstruction error that a wrong noise level causes (see noise_examples.py). Where noise and texture
are ambiguous, the network therefore learns to underestimate the noise for denoising, which preserves texture, and to
overestimate it for deconvolution, which would amplify any noise that it missed.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from noise_examples import LOG_VARIANCE_ERRORS, NoiseExamples, NoiseTargets, generate_examples
from noisy_measurements import load_scene_datasets
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from pnp_wne import training
from pnp_wne.operators import NoiseFeatures, NoiseNetwork, VarianceModelFits

# In planes.
_BATCH_SIZE = 32
_VALIDATION_BATCH_SIZE = 64
_VALIDATION_BATCH_COUNT = 20
_VALIDATION_MEASUREMENT_COUNT = 3000
# Weights of the terms of the loss.
_CLASSIFICATION_WEIGHT = 0.3
_VARIANCE_WEIGHT = 0.5
_FLAG_WEIGHT = 0.2
# Relative to the cost.
_DISTANCE_WEIGHT = 0.15


def _draw_batch(groups: list[NoiseExamples], batch_size: int, rng: np.random.Generator) -> NoiseExamples:
    """Draw planes from one group, which is selected in proportion to its size. The features are in float32."""
    plane_counts = np.array([len(group.targets.model_index) for group in groups])
    group_index = rng.choice(len(groups), p=plane_counts / plane_counts.sum())
    plane_indices = torch.from_numpy(rng.integers(plane_counts[group_index], size=batch_size))
    features = NoiseFeatures._make(tensor[plane_indices] for tensor in groups[group_index].features)
    targets = NoiseTargets._make(tensor[plane_indices] for tensor in groups[group_index].targets)
    return NoiseExamples(features=features._replace(patch_features=features.patch_features.float()), targets=targets)


def _average_over_patches(values: Tensor, batch: NoiseExamples) -> Tensor:
    """Average (planes, patches) values over the valid patches of each plane."""
    valid_mask = batch.features.valid_mask
    return (valid_mask / valid_mask.sum(1, keepdim=True) * values).sum(1)


def _interpolate_cost(error: Tensor, batch: NoiseExamples) -> Tensor:
    """Return the cost of each plane for a (planes, patches) log variance error, by linear interpolation."""
    spacing = LOG_VARIANCE_ERRORS[1] - LOG_VARIANCE_ERRORS[0]
    position = ((error - LOG_VARIANCE_ERRORS[0]) / spacing).clamp(0, len(LOG_VARIANCE_ERRORS) - 1.001)
    lower_cost = batch.targets.cost_table.gather(1, position.long())
    upper_cost = batch.targets.cost_table.gather(1, position.long() + 1)
    return _average_over_patches(lower_cost.lerp(upper_cost, position.frac()), batch)


def _compute_variance_loss(log_variance: Tensor, batch: NoiseExamples) -> Tensor:
    """Return the mean excess cost of a (planes, patches) estimate, plus its distance from the optimal estimate.

    The distance grows only logarithmically, so that it never outweighs the cost.
    """
    error = log_variance - batch.targets.log_variance
    excess_cost = _interpolate_cost(error, batch) - batch.targets.cost_table.amin(1)
    smooth_absolute_error = ((error - batch.targets.optimal_error[:, None]).square() + 0.03**2).sqrt()
    distance = _average_over_patches((smooth_absolute_error / 0.3).log1p(), batch)
    return (excess_cost + _DISTANCE_WEIGHT * distance).mean()


def noise_estimation_loss(
    network: NoiseNetwork, groups: list[NoiseExamples], batch_size: int, rng: np.random.Generator
) -> Tensor:
    """Compute the loss of a random batch.

    It sums the cross-entropy of the variance model; the cost of the predicted variances and of the true model fitted
    to them; and the cross-entropies of the two flags, which predict correlated noise and a failed estimate.

    Args:
        network: The network to evaluate.
        groups: The result of `generate_examples`.
        batch_size: The number of planes.
        rng: Selects the planes.

    Returns:
        The scalar loss.
    """
    batch = _draw_batch(groups, batch_size, rng)
    features, targets = batch
    prediction = network(features)
    # Shape (planes, models, patches).
    fitted_log_variance = VarianceModelFits.from_log_variance(prediction.log_variance, features).evaluate_log_variances(
        features
    )
    plane_indices = torch.arange(batch_size)
    loss = _CLASSIFICATION_WEIGHT * functional.cross_entropy(prediction.kind_logits, targets.model_index)
    for log_variance in (prediction.log_variance, fitted_log_variance[plane_indices, targets.model_index]):
        loss = loss + _VARIANCE_WEIGHT * _compute_variance_loss(log_variance, batch)

    selected_log_variance = fitted_log_variance[plane_indices, prediction.kind_logits.argmax(1)].detach()
    has_failed = _interpolate_cost(selected_log_variance - targets.log_variance, batch) > targets.failure_cost
    correlation_loss = functional.binary_cross_entropy_with_logits(prediction.correlation_logit, targets.is_correlated)
    failure_loss = functional.binary_cross_entropy_with_logits(prediction.failure_logit, has_failed.float())
    return loss + _FLAG_WEIGHT * correlation_loss + _FLAG_WEIGHT * failure_loss


def train_network(
    training_groups: list[NoiseExamples], validation_groups: list[NoiseExamples], arguments: argparse.Namespace
) -> None:
    """Train the network, or resume from its checkpoint; print the loss curve; and save the weights in float16.

    Args:
        training_groups: The training examples, from `generate_examples`.
        validation_groups: The validation examples.
        arguments: The result of `parse_arguments`.
    """
    torch.manual_seed(arguments.seed)
    network = NoiseNetwork()
    if arguments.start is not None:
        network.load_state_dict(load_file(arguments.start))
    initial_weights = copy.deepcopy(network.state_dict())

    def compute_training_loss(rng: np.random.Generator) -> Tensor:
        """Return the loss of one training batch."""
        return noise_estimation_loss(network, training_groups, _BATCH_SIZE, rng)

    def compute_validation_loss(rng: np.random.Generator) -> Tensor:
        """Return the mean loss of several validation batches."""
        losses = [
            noise_estimation_loss(network, validation_groups, _VALIDATION_BATCH_SIZE, rng)
            for _ in range(_VALIDATION_BATCH_COUNT)
        ]
        return torch.stack(losses).mean()

    checkpoint_path = arguments.output.with_suffix(".checkpoint")
    # Checkpoints store these keys.
    job = {
        "pictures": arguments.measurement_count,
        "steps": arguments.steps,
        "rate": arguments.rate,
        "seed": arguments.seed,
    }
    history = training.fit(
        network,
        compute_training_loss,
        compute_validation_loss,
        steps=arguments.steps,
        rate=arguments.rate,
        checkpoint=checkpoint_path,
        job=job,
        seed=arguments.seed,
    )
    print(*history.curve, sep="\n")
    blended_weights = {
        name: weight.lerp(initial_weights[name], arguments.start_weight).half()
        for name, weight in network.state_dict().items()
    }
    save_file(blended_weights, arguments.output)
    checkpoint_path.unlink()


def parse_arguments(command_line: list[str] | None = None) -> argparse.Namespace:
    """Parse `command_line`, or by default that of the process."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains natural/, lossless/ and fluorescence/")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--start", type=Path, help="a file of initial weights")
    parser.add_argument(
        "--back",
        dest="start_weight",
        type=float,
        default=0,
        help="blend the result with the initial weights, which get this weight from 0 to 1",
    )
    parser.add_argument(
        "--pictures",
        dest="measurement_count",
        type=int,
        default=80_000,
        help="the number of simulated measurements; each takes 35 kB of memory",
    )
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--rate", type=float, default=0.006, help="the peak learning rate of Muon")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(command_line)


def main() -> None:
    """Simulate the examples and train the network."""
    arguments = parse_arguments()
    datasets = load_scene_datasets(arguments.data)
    training_groups = generate_examples(datasets.training, arguments.measurement_count, arguments.seed)
    validation_groups = generate_examples(datasets.validation, _VALIDATION_MEASUREMENT_COUNT, seed=0)
    train_network(training_groups, validation_groups, arguments)


if __name__ == "__main__":
    main()
