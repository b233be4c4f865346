import pytest
import torch

from pnp_wne import training
from tests.helpers import load_photo


def test_non_finite_gradient_stops_the_run_and_leaves_the_weights_finite():
    model = torch.nn.Conv2d(1, 1, 3)
    with pytest.raises(FloatingPointError, match="not finite"):
        training.fit(model, lambda _: model(load_photo()).sum() * torch.nan, lambda _: torch.zeros(()), steps=3)
    assert model.weight.isfinite().all()


def test_run_is_validated_about_twenty_times_and_at_its_last_step():
    model = torch.nn.Linear(1, 1)

    def compute_loss(_):
        return model.weight.square().sum()

    history = training.fit(model, compute_loss, compute_loss, steps=64)
    assert [row[1] for row in history.curve] == list(range(4, 65, 4))
    assert history.curve[-1][3] == compute_loss(None).item()
