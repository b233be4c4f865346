import gc
import subprocess
import sys
from pathlib import Path

import numpy as np

from pnp_wne.cli._startup import accelerate_imports
from tests.helpers import add_noise, load_photo

SCRIPT = """
import gc, sys
from pnp_wne.cli import main

assert main(["denoise", sys.argv[1], "-o", sys.argv[2], "--device", "cpu"]) == 0
assert gc.isenabled()
print(*sys.modules)

from scipy import signal
assert signal.convolve([1, 1], [1, 1]).tolist() == [1, 2, 1]
"""


def test_command_executes_slow_packages_only_when_they_are_used(tmp_path):
    np.save(tmp_path / "y.npy", add_noise(load_photo(48), 0.05)[0, 0])
    command = [sys.executable, "-c", SCRIPT, tmp_path / "y.npy", tmp_path / "x.npy"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    module_names = set(process.stdout.split())
    assert "deepinv" in module_names
    assert not module_names & {"torch._dynamo", "sympy", "scipy.stats", "matplotlib", "dask", "astropy"}


def test_process_that_has_imported_pytorch_is_not_changed():
    finders = list(sys.meta_path)
    frozen_count = gc.get_freeze_count()
    with accelerate_imports():
        assert sys.meta_path == finders
        assert gc.isenabled()
    assert gc.get_freeze_count() == frozen_count
