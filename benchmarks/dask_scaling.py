"""Accuracy, memory, speed and fault tolerance of runs on Dask. Linux only; it needs the `dask` extra.

python benchmarks/dask_scaling.py DATA/test

The images are from `set12` and `volumes/pollen.tif` in the data directory, and the other stacks are simulated.
The case "workers" measures wall time, and so needs two idle cores. All other times are CPU times.
"""

import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
import harness
import numpy as np
import zarr
from dask.base import optimize
from deepinv.physics import Denoising
from distributed import Client, LocalCluster, get_task_stream
from numpy.typing import NDArray
from scipy import ndimage
from scipy import signal as scipy_signal
from torch import Tensor
from torch.nn import functional

from pnp_wne import io, operators, restore_file, simulation, solve

_BYTES_PER_GIB = 2**30
# Linux reports the resident set size in KiB.
_KIB_PER_GIB = 2**20
# The distance from a tile boundary within which a seam would show, in pixels.
_SEAM_WIDTH = 4
_POLL_SECONDS = 0.05
_TIMEOUT_SECONDS = 600
_FRAME_SIZE = 256


def _read_array(path: Path) -> NDArray[np.float32]:
    """Read an image or a volume, and scale it to a maximum of 1."""
    values = np.stack([page.pixels for page in io.read_pages(path)]).squeeze().astype(np.float32)
    return np.asarray(values / values.max())


def _compute_psnr(x: NDArray[Any], truth: NDArray[Any]) -> float:
    """Return the PSNR for a peak of 1."""
    return float(-10 * np.log10(np.mean((x - truth) ** 2)))


def _compare_with_one_pass(operator: Any, y: NDArray[Any], truth: NDArray[Any], axes: str) -> dict[str, float]:
    """Score a tiled and an untiled solve, on the whole image and next to the tile boundaries."""
    lazy_x = solve(operator, da.from_array(y, 256), axes=axes).x
    is_seam = np.zeros(y.shape, bool)
    for axis, lengths in enumerate(lazy_x.chunks):
        for boundary in np.cumsum(lengths[:-1]):
            np.moveaxis(is_seam, axis, 0)[boundary - _SEAM_WIDTH : boundary + _SEAM_WIDTH] = True
    tiled = lazy_x.compute()
    untiled = solve(operator, y, axes=axes).x
    return {
        "tiles": lazy_x.npartitions,
        "PSNR": _compute_psnr(tiled, truth),
        "one pass": _compute_psnr(untiled, truth),
        "PSNR at seams": _compute_psnr(tiled[is_seam], truth[is_seam]),
        "one pass at seams": _compute_psnr(untiled[is_seam], truth[is_seam]),
    }


def _measure_accuracy(benchmark: harness.Benchmark) -> None:
    """Compare tiles with one pass, for a plane and for a volume."""
    rng = np.random.default_rng(0)
    data = benchmark.arguments.data
    if benchmark.is_selected("plane", "all"):
        images = [_read_array(data / "set12" / f"{number:02}.png") for number in (8, 9, 10, 11, 12)]
        truth = np.hstack(images)
        y = truth + rng.normal(0, 0.1, truth.shape).astype(np.float32)
        benchmark.record_metrics("plane", "denoising", _compare_with_one_pass(Denoising(), y, truth, "YX"))
        kernel = simulation.generate_motion_kernel(25, rng)
        y = ndimage.convolve(truth, kernel) + rng.normal(0, 0.01, truth.shape).astype(np.float32)
        benchmark.record_metrics("plane", "deblurring", _compare_with_one_pass(operators.blur(kernel), y, truth, "YX"))
    if benchmark.is_selected("volume", "all"):
        truth = _read_array(data / "volumes" / "pollen.tif")
        truth = np.tile(truth[:16, :96], 2)
        psf = operators.psf(1.3, 0.5, (0.2, 0.08, 0.08), kind="confocal")
        y = rng.poisson(200 * scipy_signal.fftconvolve(truth, psf, "same").clip(0)).astype(np.float32) / 200
        benchmark.record_metrics("volume", "deblurring", _compare_with_one_pass(operators.blur(psf), y, truth, "ZYX"))


def _write_stack(path: Path, shape: tuple[int, int, int], axes: str, dtype: str) -> None:
    """Write a periodic specimen with white noise to a Zarr array, chunk by chunk."""
    rng = np.random.default_rng(0)
    specimen = simulation.generate_specimen((16, _FRAME_SIZE, _FRAME_SIZE), 2, np.random.default_rng(6))
    mean_counts = 100 + 300 * ndimage.gaussian_filter(specimen, 1.2, mode="wrap")
    array = zarr.create_array(path, shape=shape, dtype=dtype, chunks=mean_counts.shape, dimension_names=list(axes))
    for block_index in np.ndindex(array.cdata_shape):
        array.blocks[block_index] = rng.normal(mean_counts, 10).round()


def _call_in_new_process[T](function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a process of its own, so that the peak memory is that of the call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _get_peak_memory_gib() -> float:
    """Return the peak resident set size of this process, without that of its parent, which `getrusage` includes."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / _KIB_PER_GIB


def _apply_box_filter(x: Tensor, sigma: Tensor) -> Tensor:
    """Denoise at almost no cost, so that the time is that of the pipeline and a large stack is affordable."""
    return functional.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)


def _denoise_with_memory_cap(path: Path, method: str, cap_gib: float) -> dict[str, float]:
    """Denoise a store into another one, in a process that fails if it allocates more than `cap_gib`."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap_gib * _BYTES_PER_GIB),) * 2)
    y = zarr.open_array(path, mode="r")
    output_path = path.with_name("output.ome.zarr")
    start_time = time.process_time()
    if method == "solve":
        solve(Denoising(), y, _apply_box_filter).x.to_zarr(output_path)
    else:
        restore_file(path, output_path, "denoise", quality="fast")
    return {
        "input GiB": y.nbytes / _BYTES_PER_GIB,
        "microseconds a voxel": 1e6 * (time.process_time() - start_time) / y.size,
        "peak GiB": _get_peak_memory_gib(),
    }


def _measure_memory(benchmark: harness.Benchmark) -> None:
    """Denoise a stack and one that is 10 times larger: a volume, which then exceeds the cap, and separate images."""
    for method, factor in itertools.product(("solve", "restore_file"), (1, 10)):
        if not benchmark.is_selected("memory", method):
            continue
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "input.zarr")
            if method == "solve":
                _write_stack(path, (16, _FRAME_SIZE, factor * benchmark.arguments.width), "zyx", "float64")
            else:
                _write_stack(path, (factor * 64, _FRAME_SIZE, _FRAME_SIZE), "iyx", "uint16")
            metrics = _call_in_new_process(_denoise_with_memory_cap, path, method, benchmark.arguments.cap)
        benchmark.record_metrics(f"memory, size {factor}", method, metrics)


def _build_terabyte_graph(method: str) -> dict[str, float]:
    """Time `solve` on an empty store of 2^40 bytes, and then the expansion of its graph into single tasks."""
    y: Any = zarr.create_array({}, shape=(8192,) * 3, chunks=(64,) * 3, dtype="uint16")
    y = da.from_zarr(y) if method == "Dask" else y
    initial_gib = _get_peak_memory_gib()
    start_time = time.process_time()
    x = solve(Denoising(), y, axes="ZYX").x
    seconds = time.process_time() - start_time
    task_count = len(dict(optimize(x)[0].dask))
    return {
        "tiles": x.npartitions,
        "tasks": task_count,
        "seconds": seconds,
        "seconds with expansion": time.process_time() - start_time,
        "added GiB": _get_peak_memory_gib() - initial_gib,
    }


@contextmanager
def _start_cluster(worker_count: int) -> Iterator[Client]:
    """Start single-thread worker processes on the loopback interface, and load the prior in each."""
    http_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=http_options,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: solve(Denoising(), np.random.default_rng(0).random((32, 32))).method)
        yield client


def _measure_speedup(benchmark: harness.Benchmark, directory: Path) -> None:
    """Denoise one volume with one worker and with two."""
    _write_stack(directory / "volume.zarr", (8, _FRAME_SIZE, 12 * _FRAME_SIZE), "zyx", "uint16")
    images = []
    durations = []
    for worker_count in (1, 2):
        with _start_cluster(worker_count):
            x = solve(Denoising(), zarr.open_array(directory / "volume.zarr"), quality="fast").x
            image, seconds = harness.measure_seconds(x.compute)
        images.append(image)
        durations.append(seconds)
        metrics = {
            "seconds": seconds,
            "speed-up": durations[0] / seconds,
            "identical": np.array_equal(image, images[0]),
        }
        benchmark.record_metrics("workers", str(worker_count), metrics)


def _wait_for_results(parts_directory: Path, count: int) -> None:
    """Block until a run has finished `count` subproblems."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while len(list(parts_directory.glob("*/*.json"))) < count:
        if time.monotonic() > deadline:
            raise SystemExit(f"{parts_directory} has fewer than {count} results after {_TIMEOUT_SECONDS} s.")
        time.sleep(_POLL_SECONDS)


def _measure_recovery(benchmark: harness.Benchmark, directory: Path) -> None:
    """Kill a worker and then the client of a run, and run it again."""
    frame_count = 32
    input_path = directory / "frames.zarr"
    _write_stack(input_path, (frame_count, _FRAME_SIZE, _FRAME_SIZE), "iyx", "uint16")
    restore_file(input_path, directory / "expected.zarr", "denoise")
    output_path = directory / "output.zarr"
    parts_directory = directory / ".output.zarr.parts"
    with _start_cluster(2) as client:
        address = client.scheduler_info()["address"]
        command: list[str | Path] = [
            sys.executable,
            "-m",
            "pnp_wne",
            "denoise",
            input_path,
            "-o",
            output_path,
            "--scheduler",
            address,
        ]
        with subprocess.Popen(command) as process:
            _wait_for_results(parts_directory, frame_count // 4)
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            _wait_for_results(parts_directory, frame_count // 2)
            process.kill()
        exists_after_kill = output_path.exists()
        finished_count = len(list(parts_directory.glob("*/*.json")))
        with get_task_stream(client) as stream:
            restore_file(input_path, output_path, "denoise", scheduler=address)
    metrics = {
        "subproblems": frame_count,
        "finished before": finished_count,
        "run afterwards": sum(task["key"].startswith("process_item") for task in stream.data),
        "output before": exists_after_kill,
        "identical": np.array_equal(
            zarr.open_array(output_path)[...], zarr.open_array(directory / "expected.zarr")[...]
        ),
    }
    benchmark.record_metrics("recovery", "restore_file", metrics)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--width", type=int, default=5632, help="the width of the smaller volume in the memory case")
    parser.add_argument("--cap", type=float, default=1.7, help="the memory limit in that case, in GiB")
    benchmark = harness.Benchmark("dask_scaling", parser.parse_args())
    _measure_accuracy(benchmark)
    _measure_memory(benchmark)
    for method in ("Zarr", "Dask"):
        if benchmark.is_selected("graph", method):
            benchmark.record_metrics("graph", method, _call_in_new_process(_build_terabyte_graph, method))
    with tempfile.TemporaryDirectory() as directory:
        if benchmark.is_selected("workers", "speed-up"):
            _measure_speedup(benchmark, Path(directory))
        if benchmark.is_selected("recovery", "restore_file"):
            _measure_recovery(benchmark, Path(directory))
    benchmark.write_results()


if __name__ == "__main__":
    main()
