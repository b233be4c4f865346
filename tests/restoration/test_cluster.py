"""Files on a Dask cluster: the result does not depend on the workers, on their loss or on an interruption."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from deepinv.physics import Denoising

from pnp_wne import restore_file, solve
from pnp_wne.execution import _tiles
from pnp_wne.restoration._stack_job import StackJob
from pnp_wne.runtime import get_current_worker, open_executor
from tests.cli.helpers import NOISY_GRAY, run_command
from tests.cluster import start_cluster
from tests.helpers import compute_psnr, generate_mask
from tests.io.test_zarr import write_image

VOLUME = np.stack([np.tile(NOISY_GRAY[top : top + 8, :52], 2) for top in range(3)]).astype(np.uint16)


@pytest.fixture(scope="module")
def scheduler():
    with start_cluster() as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def _tile_small_volumes(monkeypatch):
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", VOLUME.size - 1)


def test_workers_give_the_local_result_and_resume_from_finished_tiles(scheduler, monkeypatch):
    write_image("a.zarr", np.stack([VOLUME, VOLUME[::-1]]))
    assert run_command("denoise a.zarr -o expected.zarr") == 0
    solve_subproblem = StackJob.solve_subproblem
    finished = []
    failing = {(1, 1)}

    def record_or_fail(job, group_index, tile_index, *arguments, **keywords):
        assert get_current_worker() is not None
        if (group_index, tile_index) in failing:
            raise OSError("The disk is full.")
        solve_subproblem(job, group_index, tile_index, *arguments, **keywords)
        finished.append((group_index, tile_index))

    monkeypatch.setattr(StackJob, "solve_subproblem", record_or_fail)
    assert run_command(f"denoise a.zarr -o b.zarr --scheduler {scheduler}") == 1
    assert not Path("b.zarr").exists()
    failing.clear()
    assert run_command(f"denoise a.zarr -o b.zarr --scheduler {scheduler}") == 0
    assert sorted(finished) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    np.testing.assert_array_equal(zarr.load("b.zarr/0"), zarr.load("expected.zarr/0"))


def test_workers_divide_a_directory_and_report_each_file(scheduler):
    Path("in").mkdir()
    tifffile.imwrite("in/a.tif", NOISY_GRAY[:16, :16])
    Path("in/b.tif").write_bytes(b"damaged")
    np.save("mask.npy", generate_mask(16, 16, observed_fraction=0.8).numpy())
    with pytest.warns(UserWarning, match="b.tif failed"):
        result = restore_file("in", "out", "inpaint", mask="mask.npy", scheduler=scheduler)
    assert [file.output_path for file in result.written] == [Path("out/a.tif")]
    Path("in/b.tif").unlink()
    assert restore_file("in", "out", "inpaint", mask="mask.npy").skipped


def test_volume_in_memory_is_solved_by_workers(scheduler):
    expected = solve(Denoising(), VOLUME, axes="ZYX")
    result = solve(Denoising(), VOLUME, axes="ZYX", scheduler=scheduler)
    np.testing.assert_array_equal(result.x, expected.x)
    assert result.misfit == expected.misfit


def test_map_is_ordered_and_bounded_and_survives_the_loss_of_a_worker():
    consumed = []
    items = (consumed.append(item) or item for item in range(30))
    with start_cluster() as cluster, open_executor(cluster.scheduler_address) as executor:
        results = executor.map(lambda item: item**2, items)
        assert next(results) == 0
        assert len(consumed) < 10
        cluster.sync(cluster.workers[0].close)
        assert list(results) == [item**2 for item in range(1, 30)]


@pytest.mark.parametrize("task", ["denoise", "inpaint", "upscale"])
def test_large_zarr_plane_is_tiled_and_equals_the_tiff(task, monkeypatch):
    plane = np.tile(NOISY_GRAY[:16], 2).astype(np.float32)
    write_image("a.zarr", plane)
    tifffile.imwrite("a.tif", plane)
    observed_mask = generate_mask(*plane.shape, observed_fraction=0.8).numpy() > 0
    np.save("mask.npy", observed_mask)
    options = {"sigma": 15} | ({"mask": "mask.npy"} if task == "inpaint" else {})
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", plane.size - 1)
    restore_file("a.tif", "b.tif", task, **options)
    assert any(note.endswith("tiles") for note in restore_file("a.zarr", "b.zarr", task, **options).files[0].notes)
    result = zarr.load("b.zarr/0")
    assert compute_psnr(result / 255, tifffile.imread("b.tif") / 255) > 45
    if task == "inpaint":
        np.testing.assert_array_equal(result[observed_mask], plane[observed_mask])
