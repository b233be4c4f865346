"""Train one stage of a bundled prior, on a CPU or a GPU. docs/priors.md gives the stages of each prior.

python recipes/priors.py grey denoise DATA/train --minutes 9 --patches 72 --side 128 -o grey-1.safetensors
python recipes/priors.py grey in-loop DATA/train --start grey-1.safetensors --minutes 9 -o grey.safetensors
"""

import argparse
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import corpus
import numpy as np
import torch
from patch_dataset import PatchDataset
from prior_configs import PRIOR_CONFIGS, PriorConfig
from prior_losses import STAGES, LossTerms, PriorDatasets, can_capture_solver_term, sum_terms
from torch import Tensor

from pnp_wne import WNE, load_denoiser, save_denoiser, training
from pnp_wne.priors import Prior
from pnp_wne.runtime import FlattenedObject, get_rank, resolve_device
from pnp_wne.samplers import ScheduleModel
from pnp_wne.training import LossTerm

_ARCHITECTURES = {
    "default": {"widths": [32, 64, 128], "blocks": [2, 2, 4]},
    "large": {"widths": [128, 192, 256], "blocks": [2, 3, 4]},
}
_VALIDATION_BATCH_COUNT = 4
# With `--reuse`, a repeated batch is drawn from this many recent ones.
_REPLAY_BUFFER_LENGTH = 24
# Height and width of the simulated scenes, in pixels.
_SCENE_SIZE = 160


def create_model(config: PriorConfig, start: str | None, size: str = "default") -> WNE:
    """Create the model that a stage starts from.

    Args:
        config: The configuration of the prior.
        start: A model file or the name of a bundled prior, or None for random weights. A grayscale model is expanded
            to the channels of `config`.
        size: The architecture of a model with random weights: "default" (1.6 million weights) or "large" (10.5).

    Returns:
        A model on the CPU that is blind or accepts a noise map, as `config` prescribes.
    """
    if start is None:
        denoiser = training.build_untrained_denoiser(
            "unet", config.channel_count, bias=config.has_bias, **_ARCHITECTURES[size]
        )
    else:
        denoiser = load_denoiser(start)
    if denoiser.channels != config.channel_count:
        denoiser = training.expand_channels(denoiser, config.grayscale_direction)
    denoiser.capabilities = replace(denoiser.capabilities, sigma="none" if config.is_blind else "map")
    return denoiser


def attach_trainable_schedules(denoiser: WNE, config: PriorConfig, device: torch.device) -> list[Tensor]:
    """Store in `denoiser` trainable copies of the schedules that it currently uses.

    Args:
        denoiser: The model, which is modified.
        config: Supplies the step counts of the schedules.
        device: The device of the copies.

    Returns:
        The coefficient tables of all the model's schedules, for `training.fit`.
    """
    prior = Prior(denoiser, device, quality=config.quality)
    schedule_models = {}
    for key, step_counts in config.step_counts.items():
        method_name, _, _ = key.partition(",")
        schedule_models[key] = replace(prior.get_schedule_model(method_name), steps=step_counts)
    if config.has_volume_schedule:
        schedule_models["hqs in volumes"] = prior.get_schedule_model("hqs", for_volumes=True)
    for name, schedule_model in schedule_models.items():
        # The default schedules are shared by all denoisers, so they must not be trained in place.
        schedule_copy = ScheduleModel.from_json(schedule_model.to_json())
        if not name.startswith("admm"):
            schedule_copy = schedule_copy.add_relaxation_row()
        denoiser.schedule_models[name] = schedule_copy
    tables = []
    for name, schedule_model in denoiser.schedule_models.items():
        denoiser.schedule_models[name] = schedule_model = schedule_model.to(device)
        tables += [schedule_model.knots.requires_grad_(), schedule_model.closing.requires_grad_()]
    return tables


def load_datasets(config: PriorConfig, directory: Path, device: torch.device) -> corpus.Split[PriorDatasets]:
    """Load the training and validation images of a prior.

    Args:
        config: The configuration of the prior.
        directory: The data directory that `corpus` reads.
        device: The device that holds the images.

    Returns:
        The two sets of images. The MRI prior is trained on slices and photographs, and validated on slices only.
    """
    images = corpus.load_photographs(directory, config.is_color, device, config.photograph_zooms)
    if config.domain == "mri":
        slices = corpus.load_mri_slices(directory, device)
        images = corpus.Split(training=slices.training + images.training, validation=slices.validation)
    training_datasets = PriorDatasets(primary=PatchDataset(images.training))
    validation_datasets = PriorDatasets(primary=PatchDataset(images.validation))
    if config.supplementary_scenes is not None:
        scenes = corpus.build_supplementary_scenes(directory, _SCENE_SIZE, config.supplementary_scenes, device)
        training_datasets = training_datasets._replace(supplementary=PatchDataset(scenes.training))
        validation_datasets = validation_datasets._replace(supplementary=PatchDataset(scenes.validation))
    return corpus.Split(training=training_datasets, validation=validation_datasets)


def _draw_on_stream(draw_terms: Callable[[], list[LossTerm]], stream: torch.cuda.Stream | None) -> list[LossTerm]:
    """Draw the terms on a separate CUDA stream, if there is one, concurrently with the previous step.

    Setting up a problem copies values to the host, which on the default stream would wait for that step to finish.
    """
    if stream is None:
        return draw_terms()
    with torch.cuda.stream(stream):
        terms = draw_terms()
    torch.cuda.current_stream().wait_stream(stream)
    for tensor in FlattenedObject.from_object(terms).tensors:
        tensor.record_stream(torch.cuda.current_stream())
    return terms


def _describe_hardware(device: torch.device) -> str:
    """Return the name of the GPU or the number of CPU threads, for the training record."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU threads: {torch.get_num_threads()}"


def parse_arguments(command_line: list[str] | None = None) -> argparse.Namespace:
    """Parse `command_line`, or by default that of the process, and exit if the stage does not apply to the prior."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prior", choices=PRIOR_CONFIGS)
    parser.add_argument("stage", choices=STAGES, help="'schedules' does not change the weights")
    parser.add_argument("data", type=Path, help="the directory that contains natural/ and mri/")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--start", help="a model file or a bundled prior to continue from; a grayscale one suits all")
    parser.add_argument("--size", choices=_ARCHITECTURES, help="the architecture of a new model; 'large' needs a GPU")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rate", type=float, default=0.005, help="the peak learning rate of Muon")
    parser.add_argument("--patches", dest="batch_size", type=int, default=8, help="the default suits a CPU")
    parser.add_argument(
        "--side",
        dest="patch_size",
        type=int,
        default=80,
        help="in pixels: a multiple of 8 up to 136, and at least 64 for the stages that unroll a solver",
    )
    parser.add_argument(
        "--quality", choices=("fast", "default", "best"), default="default", help="the tier of the unrolled solves"
    )
    parser.add_argument(
        "--reuse",
        dest="reuse_count",
        type=int,
        default=1,
        help="the mean number of steps that use each batch; more than 1 keeps a GPU busy while the host simulates",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--volumes",
        dest="volume_probability",
        type=float,
        help="the fraction of solves that deconvolve a volume, which takes several times as long",
    )
    arguments = parser.parse_args(command_line)
    config = PRIOR_CONFIGS[arguments.prior].select_quality(arguments.quality)
    if arguments.reuse_count < 1:
        parser.error(f"--reuse is {arguments.reuse_count}: give an integer of at least 1")
    if arguments.size is not None and arguments.start is not None:
        parser.error("--size applies only to a new model: --start determines the architecture")
    if arguments.volume_probability is None:
        arguments.volume_probability = config.volume_probability
    if config.domain == "specimens" and arguments.stage == "denoise":
        parser.error(f"the prior {arguments.prior} has no denoise stage: run in-loop with --start grey")
    if config.noise == "pairs" and arguments.stage == "in-loop":
        parser.error(f"the prior {arguments.prior} has no in-loop stage, which would train its weights on clean images")
    return arguments


def train_stage(arguments: argparse.Namespace, datasets: corpus.Split[PriorDatasets], device: torch.device) -> None:
    """Train one stage, or resume it from its checkpoint, and save the model in half precision.

    Args:
        arguments: The result of `parse_arguments`.
        datasets: The result of `load_datasets`.
        device: The device to train on.
    """
    config = PRIOR_CONFIGS[arguments.prior].select_quality(arguments.quality)
    unrolls_solver = arguments.stage != "denoise"
    checkpoint_path = arguments.output.with_suffix(".checkpoint")
    # Checkpoints and model files store these keys.
    job = {
        "prior": arguments.prior,
        "stage": arguments.stage,
        "start": arguments.start,
        "rate": arguments.rate,
        "patches": arguments.batch_size,
        "side": arguments.patch_size,
        "seed": arguments.seed,
    }
    if arguments.size is not None:
        job["size"] = arguments.size
    if arguments.quality != "default":
        job["quality"] = arguments.quality
    if arguments.reuse_count > 1:
        job["reuse"] = arguments.reuse_count
    torch.manual_seed(arguments.seed)
    new_model = create_model(config, arguments.start, arguments.size or "default")
    denoiser = training.select_initial_model(checkpoint_path, job, new_model, device)
    denoiser.to(device).requires_grad_(arguments.stage != "schedules")

    stream = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
        if unrolls_solver:
            stream = torch.cuda.Stream(priority=-1)

    def draw_terms(source: PriorDatasets, rng: np.random.Generator) -> list[LossTerm]:
        """Draw the terms of the stage from the images in `source`."""
        loss_terms = LossTerms(
            config=config,
            denoiser=denoiser,
            datasets=source,
            batch_size=arguments.batch_size,
            patch_size=arguments.patch_size,
            volume_probability=arguments.volume_probability,
            rng=rng,
        )
        return STAGES[arguments.stage](loss_terms)

    recent_batches: deque[list[LossTerm]] = deque(maxlen=_REPLAY_BUFFER_LENGTH)
    step_indices = itertools.count()

    def draw_training_loss(rng: np.random.Generator) -> Tensor | list[LossTerm]:
        """Return the terms of one step if CUDA graphs can capture them, and otherwise their evaluated sum."""
        if next(step_indices) % arguments.reuse_count:
            terms = recent_batches[rng.integers(len(recent_batches))]
        else:
            terms = _draw_on_stream(lambda: draw_terms(datasets.training, rng), stream)
            recent_batches.append(terms)
        if unrolls_solver and not can_capture_solver_term(terms[0], denoiser):
            return sum_terms(terms)
        return terms

    def compute_validation_loss(rng: np.random.Generator) -> Tensor:
        """Return the mean loss of several validation batches."""
        losses = [sum_terms(draw_terms(datasets.validation, rng)) for _ in range(_VALIDATION_BATCH_COUNT)]
        return torch.stack(losses).mean()

    history = training.fit(
        denoiser,
        draw_training_loss,
        compute_validation_loss,
        minutes=arguments.minutes,
        steps=arguments.steps,
        rate=arguments.rate,
        tables=attach_trainable_schedules(denoiser, config, device) if unrolls_solver else [],
        checkpoint=checkpoint_path,
        job=job,
        seed=arguments.seed,
    )
    if get_rank() == 0:
        stage_record = job | {"device": _describe_hardware(device)} | asdict(history)
        # The initial model is a local path, and the records of the earlier stages already describe it.
        del stage_record["start"]
        denoiser.record = {"stages": [*denoiser.record.get("stages", []), stage_record]}
        save_denoiser(denoiser, arguments.output, half_precision=True)
        checkpoint_path.unlink()


def main() -> None:
    """Train the stage that the command line names."""
    arguments = parse_arguments()
    device = resolve_device(None)
    torch.backends.cudnn.benchmark = True
    train_stage(arguments, load_datasets(PRIOR_CONFIGS[arguments.prior], arguments.data, device), device)


if __name__ == "__main__":
    main()
