"""Write the files in this directory with the code of commit 8597908, whose private names this script uses.

PYTHONPATH=CHECKOUT:CHECKOUT/recipes python tests/training/released/generate.py

`CHECKOUT` is a working tree of that commit. The files record what that release wrote: never regenerate them with
later code.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import inputs
import numpy as np
import priors
import torch
from corpus import Gallery
from deepinv import physics

from pnp_wne import load_denoiser, save_denoiser, solve, train, training
from pnp_wne.training import _fit

OUTPUT_DIRECTORY = Path(__file__).resolve().parent


@contextlib.contextmanager
def copy_checkpoint(step_count, name):
    """Within this context, copy the checkpoint that is written after `step_count` steps to the file `name`."""
    write_checkpoint = _fit.write_checkpoint

    def write_and_copy(path, job, model, progress, state):
        write_checkpoint(path, job, model, progress, state)
        if progress["steps"] == step_count:
            shutil.copy(path, OUTPUT_DIRECTORY / name)

    with mock.patch.object(_fit, "write_checkpoint", write_and_copy):
        yield


def write_files():
    """Train a model, run `train` and a recipe from it, and record their results."""
    pairs = inputs.write_pairs(Path())
    torch.manual_seed(0)
    # A tiny U-Net that has layers for both Muon and Adam.
    initial_model = training.untrained("unet", 1, widths=[4, 16], blocks=[0, 1])

    def compute_loss(rng):
        patches = training.draw_patches([training.Scene.of(inputs.generate_image()[None].numpy())], 8, 32, rng, "cpu")
        return training.supervised_loss(initial_model, patches, rng)()

    training.fit(initial_model, compute_loss, compute_loss, steps=400, rate=0.02)
    save_denoiser(initial_model, "initial.safetensors")
    train(pairs=pairs, start="initial.safetensors", steps=2, output="model.safetensors", device="cpu")
    shutil.copy("model.safetensors", OUTPUT_DIRECTORY)

    denoiser = load_denoiser("model.safetensors")
    y = inputs.generate_noisy_image()
    outputs = {
        "denoised": denoiser(y, 0.1).detach(),
        "denoised_blind": denoiser(y).detach(),
        "solved": solve(physics.Denoising(), y, denoiser, sigma=0.1, device="cpu").x,
    }

    with copy_checkpoint(6, "train.checkpoint"):
        options = {"start": "model.safetensors", "steps": inputs.TRAINING_STEP_COUNT, "device": "cpu"}
        trained = train(pairs=pairs, output="train.safetensors", **options)
    outputs["train_losses"] = [row[2:] for row in trained.record["curve"]]
    outputs["train_denoised"] = trained(y, 0.1).detach()

    datasets = priors.Galleries(Gallery([inputs.generate_image()]))
    with (
        copy_checkpoint(1, "recipe.checkpoint"),
        mock.patch.object(priors, "galleries", return_value=[datasets, datasets]),
        mock.patch.object(priors, "own_device", return_value=torch.device("cpu")),
        mock.patch.object(sys, "argv", ["priors.py", *inputs.RECIPE_COMMAND.split()]),
    ):
        priors.main()
    fitted = load_denoiser("recipe.safetensors")
    outputs["recipe_losses"] = [row[2:] for row in fitted.record["stages"][-1]["curve"]]
    outputs |= {f"recipe_{name}_knots": schedule_model.knots for name, schedule_model in fitted.tunings.items()}
    np.savez(OUTPUT_DIRECTORY / "outputs.npz", **{name: np.asarray(value) for name, value in outputs.items()})


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        # Only some processors train in bfloat16, so it is disabled here and in the tests.
        mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=False),
    ):
        write_files()
