"""Comparison of autograd with finite differences, for the tests of learnable operators."""

import pytest
import torch

from tests.helpers import randn


def assert_gradients_match_finite_differences(compute_outputs, value, step=1e-6, tolerance=1e-5):
    """Compare the derivatives of a random projection of each output, along one random direction.

    Args:
        compute_outputs: Maps a parameter that requires a gradient to a dict of real tensors.
        value: Value of the parameter, in double precision.
        step: Step of the central difference.
        tolerance: Relative and absolute tolerance.
    """
    direction = randn(value.shape, seed=11, dtype=value.dtype)

    def compute_projections(parameter):
        outputs = compute_outputs(parameter)
        return {name: (output * randn(output.shape, seed=12)).sum() for name, output in outputs.items()}

    offset = torch.zeros((), dtype=torch.float64, requires_grad=True)
    projections = compute_projections(value + offset * direction)
    upper = compute_projections((value + step * direction).requires_grad_())
    lower = compute_projections((value - step * direction).requires_grad_())
    for name, projection in projections.items():
        actual = 0.0
        if projection.requires_grad:
            actual = torch.autograd.grad(projection, offset, retain_graph=True)[0].item()
        expected = (upper[name] - lower[name]).item() / (2 * step)
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), name
