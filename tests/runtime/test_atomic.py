import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pnp_wne import io
from pnp_wne.runtime import remove_stale_temporary_files, write_atomically

# Runs the module by its path, which avoids importing torch, and exits in the middle of a write.
INTERRUPTED_WRITE_SCRIPT = """
import os, pathlib, runpy, sys
os.fsync = lambda _: os._exit(9)
runpy.run_path(sys.argv[1])["write_atomically"](pathlib.Path(sys.argv[2]), b"partial")
"""


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".npy", ".h5"])
def test_short_write_raises_and_preserves_existing_file(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    page = io.Page(np.random.default_rng(0).integers(256, size=(128, 128)))
    path = tmp_path / f"a{suffix}"
    path.write_text("old")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, hard_limit))
    try:
        with pytest.raises(OSError, match=path.name):
            io.write_pages(path, [page], [np.dtype(np.uint8)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert read_directory(tmp_path) == {path.name: "old"}


def test_concurrent_writes_in_one_directory_survive_stale_file_removal(tmp_path, monkeypatch):
    barrier = threading.Barrier(2, action=lambda: remove_stale_temporary_files(tmp_path), timeout=30)
    monkeypatch.setattr(os, "fsync", lambda _: barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: write_atomically(tmp_path / name, name.encode()), ["a.png", "b.png"]))
    assert read_directory(tmp_path) == {"a.png": "a.png", "b.png": "b.png"}


def test_temporary_file_of_exited_process_is_removed(tmp_path):
    module_path = sys.modules[write_atomically.__module__].__file__
    process = subprocess.run([sys.executable, "-c", INTERRUPTED_WRITE_SCRIPT, module_path, tmp_path / "a.png"])
    assert process.returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    remove_stale_temporary_files(tmp_path)
    assert not list(tmp_path.iterdir())
