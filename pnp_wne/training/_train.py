"""`train`: learn a prior from the user's images."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..operators import Space, get_float64_device
from ..priors import WNE, Prior, get_bundled_name, get_default_prior_name, load_denoiser, save_denoiser
from ..runtime import get_rank, resolve_device
from ._checkpoint import select_initial_model
from ._corpus import Corpus, build_corpus, match_channel_count, split_scenes
from ._evaluation import measure_gain_over_bundled_prior
from ._fit import Progress, TrainingLimits, fit
from ._initialization import build_untrained_denoiser
from ._losses import augmented_noise2noise_loss, supervised_loss
from ._objective import Objective, can_train_in_loop
from ._sources import read_burst_scenes, read_clean_scenes, read_paired_scenes

_DEFAULT_MINUTES = 5.0
# Peak learning rates of Muon.
_FROM_SCRATCH_RATE = 0.007
_FINE_TUNING_RATE = 0.0005


def _validate_data_source(
    pairs: Sequence[str | Path] | None, bursts: str | Path | None, clean: str | Path | None
) -> None:
    """Raise ValueError unless exactly one source is specified, and `pairs`, if it is that one, has two entries."""
    sources = [source for source in (pairs, bursts, clean) if source is not None]
    if len(sources) != 1 or (pairs is not None and len(pairs) != 2):
        raise ValueError(
            "Specify exactly one of pairs=(directory_a, directory_b), bursts=path and clean=directory; "
            f"got pairs={pairs!r}, bursts={bursts!r} and clean={clean!r}."
        )


def _validate_output_path(path: Path, overwrite: bool) -> None:
    """Raise ValueError unless a model file may be written to `path`."""
    if path.suffix != ".safetensors" or path.is_dir():
        raise ValueError(f"The output {path} must be a file that ends in .safetensors.")
    for written_path in (path, path.with_suffix(".loss.png")):
        if written_path.exists() and not overwrite:
            raise ValueError(
                f"The output {written_path} exists: choose another output, "
                "or pass --overwrite (overwrite=True) to replace it."
            )


def _load_corpus(
    pairs: Sequence[str | Path] | None, bursts: str | Path | None, clean: str | Path | None, dataset: str | None
) -> tuple[Corpus, str]:
    """Load the one specified source, and return it with the label that checkpoints and model files store for it."""
    if pairs is not None:
        return build_corpus(read_paired_scenes(Path(pairs[0]), Path(pairs[1]), dataset)), "noisy pairs"
    if bursts is not None:
        return build_corpus(read_burst_scenes(Path(bursts), dataset)), "noisy bursts"
    assert clean is not None
    return build_corpus(read_clean_scenes(Path(clean), dataset)), "clean images"


def _create_model(
    start: str | Path | None, backbone: str | nn.Module | None, from_scratch: bool, channel_count: int
) -> tuple[WNE, str]:
    """Return the model that a new run starts from, and the identifier that checkpoints store for it."""
    if isinstance(backbone, nn.Module):
        denoiser = WNE(backbone)
        denoiser.capabilities = denoiser.capabilities.apply_overrides(channels=denoiser.channels or channel_count)
        shapes = {name: tuple(value.shape) for name, value in backbone.state_dict().items()}
        return denoiser, hashlib.sha256(str(shapes).encode()).hexdigest()
    # Channels other than RGB need not be correlated, so the model processes them one at a time.
    model_channel_count = 3 if channel_count == 3 else 1
    if from_scratch or backbone is not None:
        backbone_name = backbone or "unet"
        return build_untrained_denoiser(backbone_name, model_channel_count), backbone_name
    start = start or get_default_prior_name(Space(model_channel_count, ()))
    denoiser = load_denoiser(start)
    return denoiser, get_bundled_name(start) or hashlib.sha256(Path(start).read_bytes()).hexdigest()


def _attach_schedule_models(denoiser: WNE, device: torch.device) -> None:
    """Store in `denoiser` the HQS and ADMM schedules that it would use, on the device of the unrolled solves."""
    prior = Prior(denoiser, device)
    solver_device = get_float64_device(device)
    denoiser.schedule_models = {name: prior.get_schedule_model(name).to(solver_device) for name in ("hqs", "admm")}


def _plot_loss(history: Progress, path: Path) -> None:
    """Save a plot of the training and validation losses against time."""
    # Matplotlib is slow to import.
    from ..io.plots import create_panels, save_figure

    seconds, _, training_losses, validation_losses = np.array(history.curve).T
    curves = {"Training": training_losses, "Validation": validation_losses}
    figure, panels = create_panels(len(curves))
    for panel, (title, losses) in zip(panels, curves.items(), strict=True):
        panel.plot(seconds / 60, losses, marker=".")
        panel.set(title=title, xlabel="Minutes", ylabel="Mean log squared error")
    save_figure(figure, path)


def train(
    *,
    pairs: Sequence[str | Path] | None = None,
    bursts: str | Path | None = None,
    clean: str | Path | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    minutes: float | None = None,
    steps: int | None = None,
    from_scratch: bool = False,
    start: str | Path | None = None,
    backbone: str | nn.Module | None = None,
    dataset: str | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> WNE:
    """Train a prior on noisy pairs, noisy bursts or clean images, in any units.

    Noisy data is learned by Noise2Noise (Lehtinen et al., ICML 2018), so the exposures of a scene must be aligned and
    have independent noise. Images must be at least 32 pixels high and wide. Three channels train a color model, and
    any other count a model for one channel at a time. Under `torchrun` the run is data-parallel.

    Args:
        pairs: Two directories with separate noisy exposures of the same scenes, matched by file name.
        bursts: A stack of noisy exposures of one static scene (TIFF, HDF5 or `.npy`), or a directory of such stacks.
        clean: A directory of clean images, to which Gaussian noise of a wide range of levels is added.
        output: The `.safetensors` file to write, with a plot of the loss beside it (`.loss.png`). During the run there
            is also a `.checkpoint` file, from which the same call resumes after an interruption.
        overwrite: Whether to replace an existing `output` or loss plot.
        minutes: The maximum training time. The default is 5, or no limit if `steps` is specified.
        steps: The maximum number of steps. Without `minutes`, the same `seed` gives the same model on the same CPU.
        from_scratch: Whether to start from random weights instead of the bundled prior.
        start: A model file, or the name of a bundled prior, to fine-tune.
        backbone: One of `backbones.NAMES` to train from scratch, or a module to train in place.
        dataset: The array to read from HDF5 or MATLAB files.
        device: The device to train on. By default a GPU is used if there is one.
        seed: Seeds the initial weights, the patches and the added noise.
        progress: Whether to show a progress bar. By default it is shown on a terminal.

    Returns:
        The trained denoiser, on `device`. Its `record` describes the run: `record["curve"]` has the losses, and
        `record["gain_over_shipped"]` the PSNR improvement over the bundled prior on the validation scenes, in dB.

    Raises:
        ValueError: If the arguments conflict, if an image is unusable, if `output` exists and `overwrite` is false, or
            if the checkpoint was written for different data, a different seed or a different initial model.
        FloatingPointError: If the run diverges.
    """
    _validate_data_source(pairs, bursts, clean)
    is_fine_tuning = backbone is None and not from_scratch
    if start is not None and not is_fine_tuning:
        raise ValueError(f"start={start!r} cannot be combined with backbone or from_scratch: specify only one.")
    if minutes is None and steps is None:
        minutes = _DEFAULT_MINUTES
    limits = TrainingLimits(minutes=minutes, steps=steps)
    checkpoint_path = None
    if output is not None:
        _validate_output_path(Path(output), overwrite)
        checkpoint_path = Path(output).with_suffix(".checkpoint")
    corpus, data_label = _load_corpus(pairs, bursts, clean, dataset)

    device = resolve_device(device)
    channel_count = min(scene.exposures.shape[1] for scene in corpus.scenes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        denoiser, model_identifier = _create_model(start, backbone, from_scratch, channel_count)
    # Checkpoints store this description, and resume only if it is equal.
    job = {
        "data": data_label,
        "fingerprint": corpus.fingerprint,
        "fine_tuned": is_fine_tuning,
        "seed": seed,
        "start": model_identifier,
    }
    denoiser = select_initial_model(checkpoint_path, job, denoiser, device)
    denoiser.to(device)
    if can_train_in_loop(denoiser):
        _attach_schedule_models(denoiser, device)

    training_scenes, validation_scenes = split_scenes(corpus.scenes)
    objective = Objective(
        denoiser=denoiser,
        denoising_loss=augmented_noise2noise_loss if clean is None else supervised_loss,
        training_scenes=match_channel_count(training_scenes, denoiser.channels),
        validation_scenes=match_channel_count(validation_scenes, denoiser.channels),
        device=device,
    )
    history = fit(
        denoiser,
        objective.draw_training_loss,
        objective.compute_validation_loss,
        minutes=limits.minutes,
        steps=limits.steps,
        rate=_FINE_TUNING_RATE if is_fine_tuning else _FROM_SCRATCH_RATE,
        checkpoint=checkpoint_path,
        job=job,
        seed=seed,
        progress=progress,
    )

    is_sensor_specific = clean is None and denoiser.capabilities.sigma == "map"
    denoiser.capabilities = replace(denoiser.capabilities, knows_its_sensor=is_sensor_specific)
    denoiser.record = job | {"scenes": len(corpus.scenes), "started_from": denoiser.record} | asdict(history)
    gain = measure_gain_over_bundled_prior(denoiser, objective.validation_scenes, device)
    denoiser.record["gain_over_shipped"] = gain
    if output is not None and checkpoint_path is not None and get_rank() == 0:
        save_denoiser(denoiser, output)
        _plot_loss(history, Path(output).with_suffix(".loss.png"))
        checkpoint_path.unlink()
    return denoiser
