"""Callbacks and subproblems, on the direct path and on both kinds of partition."""

import pickle
from dataclasses import fields

import numpy as np
import pytest
import torch

from pnp_wne import operators, samplers, solve
from pnp_wne.api import parse_problem
from pnp_wne.execution import _holes, _tiles, partition_into_tiles, solve_subproblem
from pnp_wne.planning import SolveOptions
from tests.helpers import add_noise, load_photo, simulate_problem
from tests.modalities.volume_data import TILE_VOXEL_COUNT, load_elongated_volume


@pytest.fixture(autouse=True)
def _partition_small_problems(monkeypatch):
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", TILE_VOXEL_COUNT)
    monkeypatch.setattr(_holes, "MIN_PIXEL_COUNT", 1000)


def simulate_direct_problem():
    """Return the operator, measurement and options of a problem that is not partitioned."""
    operator, y, _ = simulate_problem("open blur", 32)
    return operator, y[0, 0].numpy(), {}


def simulate_tiled_problem():
    """Return the operator, measurement and options of a volume that is divided into two tiles."""
    y = add_noise(torch.tensor(load_elongated_volume()), 0.02).numpy()
    return operators.blur(operators.psf(sigma=(0.5, 0.6, 0.6), shape=(3, 3, 3)), "ZYX"), y, {"axes": "ZYX"}


def simulate_hole_problem():
    """Return the operator, measurement and options of a noisy image whose one hole is solved in a patch."""
    observed_mask = np.ones((136, 136), bool)
    observed_mask[60:64, 55:80] = False
    y = add_noise(load_photo(136), 0.02)[0, 0].numpy() * observed_mask
    return operators.inpainting(observed_mask), y, {}


def assert_results_equal(result, expected):
    """Check that every field of two results is identical."""
    for field in fields(expected):
        value = getattr(result, field.name)
        expected_value = getattr(expected, field.name)
        if field.name == "noise":
            assert type(value) is type(expected_value)
            torch.testing.assert_close(vars(value), vars(expected_value), rtol=0, atol=0)
        elif field.name in ("method", "doubts"):
            assert value == expected_value
        else:
            torch.testing.assert_close(value, expected_value, rtol=0, atol=0)


def test_callback_is_called_once_per_step():
    operator, y, _ = simulate_problem("periodic blur")
    calls = []
    result = solve(
        operator, y, method=samplers.HQS(steps=12), callback=lambda step, x: calls.append((step, x.shape)), device="cpu"
    )
    assert calls == [(index + 1, y.shape) for index in range(int(result.iterations))]
    assert len(calls) == len(result.residuals) >= 12


@pytest.mark.parametrize(
    ("simulate", "is_partitioned"),
    [(simulate_direct_problem, False), (simulate_tiled_problem, True), (simulate_hole_problem, True)],
    ids=["direct", "tiles", "holes"],
)
def test_callback_receives_whole_images_and_does_not_change_the_result(simulate, is_partitioned):
    operator, y, options = simulate()
    step_numbers = []
    iterates = []

    def record_and_overwrite(step, x):
        step_numbers.append(step)
        iterates.append(x.copy())
        x[...] = np.nan

    expected = solve(operator, y, device="cpu", **options)
    result = solve(operator, y, device="cpu", callback=record_and_overwrite, **options)
    assert_results_equal(result, expected)
    assert step_numbers == list(range(1, len(step_numbers) + 1))
    # A partitioned solve consists of several runs, and `iterations` is the length of one of them.
    assert (len(step_numbers) > result.iterations) == is_partitioned
    assert {iterate.shape for iterate in iterates} == {result.x.shape}
    # Only the final data step and the post-processing follow the last call.
    assert np.abs(iterates[-1] - result.x).mean() < 0.01 < np.abs(iterates[0] - result.x).mean()


@pytest.mark.parametrize(
    ("simulate", "partition_problem"),
    [(simulate_tiled_problem, partition_into_tiles), (simulate_hole_problem, _holes.partition_around_holes)],
    ids=["tiles", "holes"],
)
def test_pickled_subproblem_gives_the_same_result(simulate, partition_problem):
    operator, y, options = simulate()
    # A lambda cannot be pickled, so the callback must not be stored in the subproblem.
    problem, _ = parse_problem(operator, y, None, SolveOptions(device="cpu", callback=lambda *_: None, **options))
    subproblem = partition_problem(problem).subproblems[-1]
    restored = pickle.loads(pickle.dumps(subproblem))
    assert_results_equal(solve_subproblem(restored).result, solve_subproblem(subproblem).result)
