import sys

import pytest
import tifffile

from pnp_wne import runtime
from pnp_wne.training import _fit, _trainer
from tests.training.helpers import simulate_exposure


@pytest.fixture
def pairs(tmp_path):
    """Two directories, each with one exposure of three scenes."""
    directories = (tmp_path / "a", tmp_path / "b")
    for exposure_index, directory in enumerate(directories):
        directory.mkdir()
        for scene_index in range(3):
            tifffile.imwrite(directory / f"{scene_index}.tif", simulate_exposure(2 * scene_index + exposure_index))
    return directories


@pytest.fixture
def run_until_first_checkpoint(monkeypatch):
    """A function that calls a training function, and interrupts it as soon as it has written a checkpoint."""
    write_checkpoint = _fit.write_checkpoint

    def write_and_interrupt(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    def run_training(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(_fit, "write_checkpoint", write_and_interrupt)
            with pytest.raises(KeyboardInterrupt):
                function(*arguments, **options)

    return run_training


@pytest.fixture
def float32_training(monkeypatch):
    """Disable bfloat16, which only some processors use, so that results can be compared with recorded values."""
    for module in (_trainer, sys.modules[runtime.use_mixed_precision.__module__]):
        monkeypatch.setattr(module, "has_fast_bfloat16", lambda _: False)
