"""Settings that make every test deterministic and independent of the order of execution."""

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_global_generator():
    """Seed PyTorch's global generator, from which deepinv and untrained networks draw."""
    torch.manual_seed(0)
