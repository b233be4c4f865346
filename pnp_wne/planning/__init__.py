"""From a problem to a plan: analyze the measurement, select the prior, and resolve every open setting."""

from ._analysis import analyze_measurement, normalize_simulated_problem
from ._options import DEFAULT_SAMPLER, Callback, MethodLike, NoiseLike, SolveOptions
from ._plan import Plan, build_plan
from ._preparation import analyze_problem, create_prior_loader, plan_problem, should_separate_channels
from ._problem import Problem, select_device
from ._schedule import get_default_step_count
from ._solver_layout import SolverLayout

__all__ = [
    "DEFAULT_SAMPLER",
    "Callback",
    "MethodLike",
    "NoiseLike",
    "Plan",
    "Problem",
    "SolveOptions",
    "SolverLayout",
    "analyze_measurement",
    "analyze_problem",
    "build_plan",
    "create_prior_loader",
    "get_default_step_count",
    "normalize_simulated_problem",
    "plan_problem",
    "select_device",
    "should_separate_channels",
]
