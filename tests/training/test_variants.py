import numpy as np
import pytest

from pnp_wne import backbones, training
from tests.helpers import load_photo


@pytest.mark.parametrize("variant", training.VARIANTS)
def test_training_reduces_the_loss_of_each_variant(variant):
    model = training.variant_of(backbones.build("fdncnn", depth=3, width=16), variant)
    clean = load_photo(24)

    def compute_loss(rng):
        return training.variant_loss(model, variant, clean, 0.05, rng)

    initial_loss = compute_loss(np.random.default_rng(0)).item()
    *_, final_loss = training.fit(model, compute_loss, compute_loss, steps=150).curve[-1]
    assert final_loss < initial_loss
