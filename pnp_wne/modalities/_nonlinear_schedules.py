"""The ADMM schedules that `recipes/nonlinear_schedules.py` fits for JPEG and for phase retrieval."""

import functools
import json

from ..priors import SETTINGS_FILE, Prior
from ..samplers import ScheduleModel

NONLINEAR_SCHEDULES_FILE = SETTINGS_FILE.with_name("nonlinear_schedules.json")


@functools.cache
def load_nonlinear_schedule_model(name: str) -> ScheduleModel:
    """Load a fitted schedule.

    Args:
        name: "jpeg grey", "jpeg rgb" or "phase retrieval".

    Returns:
        The model. All callers share its cached tensors.
    """
    return ScheduleModel.from_json(json.loads(NONLINEAR_SCHEDULES_FILE.read_text(encoding="utf-8"))["schedules"][name])


def select_schedule_model(name: str, prior: Prior, method_name: str) -> ScheduleModel:
    """Return the schedule `name` for ADMM with a denoiser that takes `sigma`, and otherwise the prior's own."""
    if method_name == "admm" and not prior.needs_noise_injection:
        return prior.scale_step_counts(load_nonlinear_schedule_model(name))
    return prior.get_schedule_model(method_name)
