"""Properties that every `LinearOperator` must have."""

import pytest
import torch
from hypothesis import given, strategies

from pnp_wne.operators.linear import convert_physics
from tests.helpers import OPERATOR_NAMES, list_test_operators, randn


def convert_test_operator(name, height, width):
    build_physics, channels = list_test_operators(height, width)[name]
    physics = build_physics()
    x = randn(1, channels, height, width)
    return convert_physics(physics, physics.A(x), x)


@given(
    name=strategies.sampled_from(OPERATOR_NAMES),
    height=strategies.integers(9, 20),
    width=strategies.integers(9, 20),
    seed=strategies.integers(0, 99),
)
def test_operator_has_exact_adjoint_and_unit_norm(name, height, width, seed):
    operator, data = convert_test_operator(name, height, width)
    x = randn(1, *operator.space.shape, seed=seed)
    y = randn(*data.shape, seed=seed + 100)
    output = operator.forward(x)
    assert float((output * y).sum()) == pytest.approx(float((x * operator.adjoint(y)).sum()), abs=1e-4)
    assert output.norm() <= 1.05 * x.norm()


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_constant_response_equals_forward_of_ones(name):
    operator, _ = convert_test_operator(name, 12, 14)
    expected = operator.forward(torch.ones(1, *operator.space.shape))
    torch.testing.assert_close(operator.constant_response.expand_as(expected), expected)
