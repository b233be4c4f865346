"""Iterative plug-and-play methods and the loop that runs them.

The methods depend only on callables (a denoiser and a proximal operator) and use the data in its given units.
`run(method, Task(denoiser, data_step, start))` runs one directly; `pnp_wne.solve` normalizes the problem first and
builds the task. Shapes are written for two spatial axes, but images may have any number.
"""

from ._admm import ADMM
from ._hqs import HQS
from ._kadkhodaie_simoncelli import KadkhodaieSimoncelli
from ._loop import LoopState, RunResult, build_run_result, run, run_steps, unroll
from ._method import Method, State
from ._random import draw_normal_noise
from ._schedule import Schedule, ScheduleModel
from ._splitting import SplitState, Splitting
from ._task import MAX_GAMMA, DataStep, Denoiser, Task, gamma_for, rms

__all__ = [
    "ADMM",
    "HQS",
    "MAX_GAMMA",
    "DataStep",
    "Denoiser",
    "KadkhodaieSimoncelli",
    "LoopState",
    "Method",
    "RunResult",
    "Schedule",
    "ScheduleModel",
    "SplitState",
    "Splitting",
    "State",
    "Task",
    "build_run_result",
    "draw_normal_noise",
    "gamma_for",
    "rms",
    "run",
    "run_steps",
    "unroll",
]
