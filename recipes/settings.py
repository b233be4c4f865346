"""Fit the settings that are bundled with the priors. Each command replaces one entry of `tunings.json`.

python recipes/settings.py sampler DATA/train    # the settings of `sample`
python recipes/settings.py volumes hqs           # the schedule for deconvolving volumes; also admm
python recipes/settings.py general MODEL         # the default schedules: those of MODEL after its `schedules` stage
python recipes/settings.py fast MODEL            # those of quality="fast", after that stage with --quality fast
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import oracle
import torch
from sampler_evaluation import build_validation_problems, score_sampler
from volume_deconvolution import TRAINING_VOLUME_SHAPE, deconvolution_loss

from pnp_wne import load_denoiser
from pnp_wne.planning import DEFAULT_SAMPLER
from pnp_wne.priors import SETTINGS_FILE, load_default_schedule_models, load_fitted_settings
from pnp_wne.runtime import write_atomically

# A smaller beta mixes better, and takes proportionally more steps.
_SAMPLER_GRID = {"beta": (0.2, 0.3), "caution": (1.02, 1.04, 1.06), "carry": (0.9,)}
# The largest accepted relative deviation of the samples' standard deviation: from that of the exact Gaussian
# posterior, and from the actual error on the validation problems.
_ORACLE_TOLERANCE = 0.1
_CALIBRATION_TOLERANCE = 0.25
_SCHEDULE_LEARNING_RATE = 0.02
_MAX_GRADIENT_NORM = 0.3


class SettingsEntry(NamedTuple):
    """One entry of the settings file.

    Attributes:
        key: Its name in the file.
        value: Its JSON content.
    """

    key: str
    value: dict[str, Any]


def fit_sampler_settings(directory: Path) -> SettingsEntry:
    """Search a grid for the calibrated sampler settings with the lowest CRPS, and print the scores of each.

    Args:
        directory: The data directory that `corpus` reads.

    Returns:
        The entry "sampler".

    Raises:
        ValueError: If no settings in the grid are calibrated.
    """
    problems = build_validation_problems(directory)
    candidates = []
    for values in itertools.product(*_SAMPLER_GRID.values()):
        settings: dict[str, Any] = dict(zip(_SAMPLER_GRID, values, strict=True))
        method = replace(DEFAULT_SAMPLER, **settings)
        oracle_ratios = np.array([oracle.measure_std_and_bias(method, case)[0] for case in oracle.CASES])
        log_crps, calibration_ratios = np.array([score_sampler(method, problem) for problem in problems]).T
        summary = f"score {log_crps.mean():.3f}; oracle {oracle_ratios.round(2)}; error {calibration_ratios.round(2)}"
        print(settings, summary, flush=True)
        matches_oracle = abs(oracle_ratios - 1).max() <= _ORACLE_TOLERANCE
        is_calibrated = abs(calibration_ratios - 1).max() <= _CALIBRATION_TOLERANCE
        if matches_oracle and is_calibrated:
            candidates.append((log_crps.mean(), settings))
    _, best_settings = min(candidates, key=lambda candidate: candidate[0])
    return SettingsEntry(key="sampler", value=best_settings)


def fit_volume_schedule(method: str, step_count: int) -> SettingsEntry:
    """Optimize the current schedule for volumes through unrolled deconvolutions with the "grey" prior.

    Args:
        method: "hqs" or "admm".
        step_count: The number of Adam steps, over which the learning rate falls linearly to zero.

    Returns:
        The entry "volumes", in which the schedule of the other method is unchanged.
    """
    rng = np.random.default_rng(0)
    denoiser = load_denoiser("grey").requires_grad_(False)
    # The loader caches its result, so these are the tensors that the solver reads.
    schedule_model = load_default_schedule_models("volumes")[method]
    tables = [schedule_model.knots.requires_grad_(), schedule_model.closing.requires_grad_()]
    optimizer = torch.optim.Adam(tables, lr=_SCHEDULE_LEARNING_RATE, betas=(0.8, 0.99))
    for step in range(step_count):
        optimizer.zero_grad()
        deconvolution_loss(denoiser, method, TRAINING_VOLUME_SHAPE, rng).backward()
        if torch.nn.utils.clip_grad_norm_(tables, _MAX_GRADIENT_NORM).isfinite():
            optimizer.param_groups[0]["lr"] = _SCHEDULE_LEARNING_RATE * (1 - step / step_count)
            optimizer.step()
    return SettingsEntry(key="volumes", value=load_fitted_settings("volumes") | {method: schedule_model.to_json()})


def extract_default_schedules(model: str) -> SettingsEntry:
    """Take the HQS and ADMM schedules of a model as the default for denoisers that have none.

    Args:
        model: A model file or the name of a bundled prior.

    Returns:
        The entry "blind" if the model is blind, and otherwise the entry "given".
    """
    denoiser = load_denoiser(model)
    schedules = {name: denoiser.schedule_models[name].to_json() for name in ("hqs", "admm")}
    return SettingsEntry(key="blind" if denoiser.blind else "given", value=schedules)


def extract_fast_schedules(model: str) -> SettingsEntry:
    """Take the schedules that were fitted to `model`, a file, for `quality="fast"` as the entry "fast"."""
    schedule_models = load_denoiser(model).schedule_models
    schedules = {name: schedule_models[f"{name}, fast"].to_json() for name in ("hqs", "admm")}
    return SettingsEntry(key="fast", value=schedules)


def main() -> None:
    """Run the command that the command line names, and write its entry to the settings file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sampler").add_argument("data", type=Path)
    commands.add_parser("general").add_argument("model")
    commands.add_parser("fast").add_argument("model")
    volumes_parser = commands.add_parser("volumes")
    volumes_parser.add_argument("method", choices=["admm", "hqs"])
    volumes_parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    if arguments.command == "sampler":
        entry = fit_sampler_settings(arguments.data)
    elif arguments.command == "volumes":
        entry = fit_volume_schedule(arguments.method, arguments.steps)
    elif arguments.command == "fast":
        entry = extract_fast_schedules(arguments.model)
    else:
        entry = extract_default_schedules(arguments.model)
    settings = json.loads(SETTINGS_FILE.read_text(encoding="utf-8"))
    settings[entry.key] = entry.value
    write_atomically(SETTINGS_FILE, json.dumps(settings).encode() + b"\n")


if __name__ == "__main__":
    main()
