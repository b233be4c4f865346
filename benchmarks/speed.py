"""Run time of every task through every interface, at several image sizes, compared with FFDNet and DPIR.

python benchmarks/speed.py DATA/test/set12/08.png --ffdnet DATA/peers --sizes 64 256 1024

The image is tiled to each size. DRUNet is untrained, so only its time is meaningful. Peak memory is that of the command
line's process.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import command_line
import harness
import numpy as np
import peers
import torch
from benchmark_data import add_noise, read_image
from benchmark_metrics import compute_psnr
from deepinv import physics
from torch import Tensor

from pnp_wne import Reconstructor, operators, simulation, solve
from pnp_wne.io import plots
from pnp_wne.priors import resolve_prior

_SIGMA = 0.01
_CPU_REPEAT_COUNT = 3
_GPU_REPEAT_COUNT = 15

# Slow methods are skipped if a batch has more pixels than their limit.
_MAX_CPU_PIXEL_COUNTS = {
    "DPIR, DRUNet": 256**2,
    "ks": 256**2,
    "best": 256**2,
    "DPIR, FFDNet": 2048**2,
    "DPIR, FFDNet in bfloat16": 2048**2,
}
_MAX_GPU_PIXEL_COUNT = 2048**2
# Limit on batches of several images, and on the inputs whose denoiser time is profiled.
_MAX_BATCH_PIXEL_COUNT = 32 * 256**2
# Height and width in pixels.
_MAX_MRI_SIZE = 512

_DEFAULT_PRIOR_BY_CHANNEL_COUNT = {1: "grey", 2: "mri", 3: "colour"}


class _Task(NamedTuple):
    """A problem: its name, its images (B, C, H, W), its operator, and the `pnp-wne` arguments if it has a command."""

    name: str
    x: Tensor
    operator: physics.Physics
    command: list[str] | None = None


def _generate_tasks(x: Tensor, directory: Path) -> Iterator[_Task]:
    """Yield the tasks for images `x` (B, C, H, W), after writing the kernel and the mask to `directory`."""
    rng = np.random.default_rng(0)
    shape = (x.shape[2], x.shape[3])
    kernel = simulation.generate_motion_kernel(19, rng)
    mask = rng.random(shape) < 0.2
    kernel_path = directory / "kernel.npy"
    mask_path = directory / "mask.npy"
    np.save(kernel_path, kernel)
    np.save(mask_path, mask)

    yield _Task(name="denoising", x=x, operator=physics.Denoising(), command=["denoise"])
    periodic_blur = physics.BlurFFT(x.shape[1:], torch.tensor(kernel).float()[None, None])
    yield _Task(name="periodic blur", x=x, operator=periodic_blur)
    yield _Task(name="blur", x=x, operator=operators.blur(kernel), command=["deblur", "--kernel", str(kernel_path)])
    inpainting = operators.inpainting(mask)
    yield _Task(name="inpainting", x=x, operator=inpainting, command=["inpaint", "--mask", str(mask_path)])
    yield _Task(name="upscaling", x=x, operator=operators.downsampling(2), command=["upscale"])
    if x.shape[1] == 3:
        yield _Task(name="demosaicing", x=x, operator=operators.demosaicing())
    if shape[0] <= _MAX_MRI_SIZE:
        line_mask = torch.from_numpy(simulation.build_line_mask(shape, acceleration=4, calibration_width=24)).float()
        coil_maps = torch.from_numpy(simulation.generate_coil_maps(8, shape, rng))
        complex_x = x.mean(1, keepdim=True) * x.new_tensor([0.8, 0.6])[:, None, None]
        yield _Task(
            name="MRI, 8 coils", x=complex_x, operator=physics.MultiCoilMRI(line_mask, coil_maps, img_size=shape)
        )


def _measure_non_denoiser_fraction(task: _Task, y: Tensor, prior_name: str | None) -> float:
    """Measure the fraction of the time of `solve` that is spent outside the denoiser.

    This is meaningful only on a CPU: on a GPU the two overlap, and both are inside one CUDA graph.
    """
    channel_count = task.x.shape[1]
    prior_name = prior_name or _DEFAULT_PRIOR_BY_CHANNEL_COUNT[channel_count]
    # Priors are cached, so the hooks are on the same module that `solve` calls.
    space = operators.Space(channel_count, (1, 1))
    denoiser = resolve_prior(prior_name, space, torch.device("cpu"), use_half_precision=True).denoiser
    start_times: list[float] = []
    end_times: list[float] = []
    with (
        denoiser.register_forward_pre_hook(lambda *_: start_times.append(time.perf_counter())),
        denoiser.register_forward_hook(lambda *_: end_times.append(time.perf_counter())),
    ):
        _, seconds = harness.measure_seconds(lambda: solve(task.operator, y, prior_name, sigma=_SIGMA, device="cpu"))
    denoiser_seconds = sum(end_times) - sum(start_times)
    return 1 - denoiser_seconds / seconds


def _run_command_line(
    command: list[str], y: Tensor, directory: Path, usages: list[command_line.ResourceUsage]
) -> tuple[Tensor, int]:
    """Reconstruct `y` (B, C, H, W) through files in `directory`, and append the process's cost to `usages`."""
    input_path = directory / "y.npy"
    output_path = directory / "x.npy"
    np.save(input_path, y.permute(0, 2, 3, 1).numpy(force=True))
    usages.append(command_line.run_command([*command, str(input_path), "-o", str(output_path), "--sigma", str(_SIGMA)]))
    x = torch.from_numpy(np.load(output_path))
    return x.reshape(len(y), *x.shape[-3:]).permute(0, 3, 1, 2).to(y), 0


def _run_reconstructor(benchmark: harness.Benchmark, operator: physics.Physics, y: Tensor) -> tuple[Tensor, int]:
    """Reconstruct `y` through the deepinv interface, and crop the result as `solve` does."""
    reconstructor = Reconstructor(benchmark.arguments.denoiser, sigma=_SIGMA)
    return operators.crop_to_measurement(operator, reconstructor(y, operator)), 0


def _create_peer_runners(benchmark: harness.Benchmark, task: _Task, y: Tensor) -> dict[str, harness.Runner]:
    """Set up FFDNet for denoising, and the variants of DPIR for periodic blur."""
    arguments = benchmark.arguments
    if task.name == "denoising":
        return peers.create_ffdnet_runners(arguments, y, _SIGMA)
    if task.name != "periodic blur":
        return {}
    runners = peers.create_dpir_ffdnet_runners(arguments, task.operator, y, _SIGMA)
    runners |= peers.create_dpir_bfloat16_runners(arguments, task.operator, y, _SIGMA)
    drunet = peers.build_untrained_drunet(y.shape[1], y.device)
    runners["DPIR, DRUNet"] = peers.create_dpir_runner(drunet, task.operator, y, _SIGMA)
    return runners


def _count_pixels(x: Tensor) -> int:
    """Count the pixels of all images in a batch (B, C, H, W)."""
    return x[:, 0].numel()


def _is_within_size_limit(method: str, x: Tensor) -> bool:
    """Test whether `method` is fast enough to be timed on the batch `x`, on the device of `x`."""
    if method not in _MAX_CPU_PIXEL_COUNTS:
        return True
    max_pixel_count = _MAX_GPU_PIXEL_COUNT if x.is_cuda else _MAX_CPU_PIXEL_COUNTS[method]
    return _count_pixels(x) <= max_pixel_count


def _evaluate_task(benchmark: harness.Benchmark, task: _Task, directory: Path) -> None:
    """Time every method and interface on one task."""
    arguments = benchmark.arguments
    x = task.x
    case = f"{task.name}, {len(x)} x {x.shape[2]} px"
    y = add_noise(task.operator.to(x.device).A(x), _SIGMA, seed=0)

    runners = {
        method: benchmark.create_solver(task.operator, y, sigma=_SIGMA, method=method)
        for method in ("auto", "hqs", "admm", "ks")
    }
    for quality in ("fast", "best"):
        runners[quality] = benchmark.create_solver(task.operator, y, sigma=_SIGMA, quality=quality)
    runners["Reconstructor"] = partial(_run_reconstructor, benchmark, task.operator, y)
    usages: list[command_line.ResourceUsage] = []
    if task.command is not None:
        runners["command line"] = partial(_run_command_line, task.command, y, directory, usages)
    runners |= _create_peer_runners(benchmark, task, y)
    runners = {method: runner for method, runner in runners.items() if _is_within_size_limit(method, x)}
    benchmark.compare_methods(case, operators.crop_to_measurement(task.operator, x), runners, compute_psnr)

    if usages:
        benchmark.rows[case, "command line"][-1]["peak GiB"] = usages[-1].peak_memory_gib
    can_profile = not x.is_cuda and _count_pixels(x) <= _MAX_BATCH_PIXEL_COUNT
    if can_profile and benchmark.is_selected(case, "auto"):
        fraction = _measure_non_denoiser_fraction(task, y, arguments.denoiser)
        benchmark.rows[case, "auto"][-1]["outside the denoiser"] = fraction


def _tile_image(image: Tensor, batch_size: int, size: int) -> Tensor:
    """Repeat and crop `image` (1, C, H, W) to the shape (batch_size, C, size, size)."""
    tiled = image.repeat(batch_size, 1, math.ceil(size / image.shape[2]), math.ceil(size / image.shape[3]))
    return tiled[..., :size, :size].contiguous()


def _plot_psnr_against_time(benchmark: harness.Benchmark) -> None:
    """Save a scatter plot with one point for each row, except those of the untrained DRUNet."""
    figure, (axes,) = plots.create_panels(1)
    methods = dict.fromkeys(method for _, method in benchmark.rows if method != "DPIR, DRUNet")
    for method in methods:
        points = [records[0] for (_, row_method), records in benchmark.rows.items() if row_method == method]
        axes.scatter([point["seconds"] for point in points], [point["PSNR"] for point in points], s=12, label=method)
    axes.set(xscale="log", xlabel="Seconds", ylabel="PSNR (dB)")
    axes.legend(fontsize="small")
    plots.save_figure(figure, benchmark.get_output_path(".png"))


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[64, 256, 1096, 3464], help="image sizes; 3464 px is 12 megapixels"
    )
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 32], help="batch sizes, up to 2 megapixels in a batch"
    )
    arguments = parser.parse_args()
    repeat_count = _GPU_REPEAT_COUNT if arguments.device.type == "cuda" else _CPU_REPEAT_COUNT
    benchmark = harness.Benchmark("speed", arguments, repeat_count)
    image = read_image(arguments.data).to(arguments.device)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for size in arguments.sizes:
            for batch_size in arguments.batches:
                if batch_size > 1 and batch_size * size**2 > _MAX_BATCH_PIXEL_COUNT:
                    continue
                for task in _generate_tasks(_tile_image(image, batch_size, size), directory):
                    _evaluate_task(benchmark, task, directory)
    benchmark.write_results()
    _plot_psnr_against_time(benchmark)


if __name__ == "__main__":
    main()
