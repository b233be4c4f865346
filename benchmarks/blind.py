"""Blind deblurring of Levin's captures, compared with the stored results of PMP (Wen et al., TCSVT 2021).

python benchmarks/blind.py DATA/test/levin09 --pmp DATA/test/blind/pmp --sharp DATA/test/set12 --shaken DATA/test/blind
python benchmarks/blind.py DATA/test/levin09 --simulated DATA/train --cases 60 --only simulated

Neither the kernel nor its size is specified. As in the literature, the PSNR is that at the best shift in quarter
pixels, without 15 pixels at each border.
"""

import itertools
import warnings
from functools import partial
from io import BytesIO
from pathlib import Path

import harness
import numpy as np
import torch
from benchmark_data import read_image, read_levin_capture
from benchmark_metrics import LEVIN_INTERIOR, Metrics
from PIL import Image
from robustness_cases import Categories, draw_scene
from scipy import signal
from torch import Tensor

from pnp_wne import ReconstructionWarning, diagnostics, estimate_kernel, io, operators, simulation
from pnp_wne.io import plots

# Largest integer shift that is searched, in pixels.
_MAX_SHIFT = 10
# The lengths of the two cycles are coprime, so that every scene type meets every blur type.
_SCENE_TYPES = ("photograph", "micrograph", "photograph", "sample image", "photograph", "cells", "texture")
_BLUR_TYPES = ("motion", "disk", "motion", "Gaussian")
# In pixels.
_SIMULATED_SIZE = 192
_JPEG_FRACTION = 0.35


def _shift_image(x: Tensor, shift: tuple[float, float]) -> Tensor:
    """Shift images (B, C, H, W) periodically by (rows, columns) pixels, with linear interpolation."""
    for axis, distance in zip((2, 3), shift, strict=True):
        integer_distance = int(distance // 1)
        x = x.roll(integer_distance, axis).lerp(x.roll(integer_distance + 1, axis), distance % 1)
    return x


def _compute_aligned_psnr(x: Tensor, truth: Tensor) -> Metrics:
    """Compute the PSNR at the best shift: search integer shifts, then quarter pixels around the best one."""
    clipped = x.clamp(0, 1)

    def compute_shifted_psnr(shift: tuple[float, float]) -> float:
        return float(diagnostics.psnr(_shift_image(clipped, shift)[LEVIN_INTERIOR], truth[LEVIN_INTERIOR]))

    distances = range(-_MAX_SHIFT, _MAX_SHIFT + 1)
    row_shift, column_shift = max(itertools.product(distances, distances), key=compute_shifted_psnr)
    offsets = np.arange(-3, 4) / 4
    subpixel_shifts = itertools.product((row_shift + offsets).tolist(), (column_shift + offsets).tolist())
    return {"PSNR": max(compute_shifted_psnr(shift) for shift in subpixel_shifts)}


def _return_image(x: Tensor) -> tuple[Tensor, int]:
    """Act as a method that outputs a stored image."""
    return x, 0


def _deblur_blind(benchmark: harness.Benchmark, y: Tensor, initial_kernel: Tensor | None = None) -> tuple[Tensor, int]:
    """Estimate the kernel of `y`, or refine `initial_kernel`, and deblur with it."""
    kernel = estimate_kernel(y, start=initial_kernel, device=y.device)
    return benchmark.solve_problem(operators.blur(kernel), y)


def _evaluate_capture(benchmark: harness.Benchmark, path: Path) -> None:
    """Compare all methods on the capture in the MATLAB file `path`."""
    arguments = benchmark.arguments
    truth, y, true_kernel = read_levin_capture(path, arguments.device)
    runners: dict[str, harness.Runner] = {
        "input": partial(_return_image, y),
        "default": partial(_deblur_blind, benchmark, y),
        "true kernel": benchmark.create_solver(operators.blur(true_kernel), y),
    }
    if arguments.pmp:
        pmp_image = read_image(arguments.pmp / f"tvmpr_{path.stem}.png").to(y)
        pmp_kernel = read_image(arguments.pmp / f"tvmpr_{path.stem}_kernel.png").to(y)
        runners["PMP"] = partial(_return_image, pmp_image)
        runners["PMP's kernel"] = benchmark.create_solver(operators.blur(pmp_kernel), y)
        runners["PMP's kernel, refined"] = partial(_deblur_blind, benchmark, y, pmp_kernel)
    benchmark.compare_methods("captures", truth, runners, _compute_aligned_psnr)


def _simulate_case(paths: list[Path], case_index: int, seed: int) -> tuple[str, Tensor, Tensor, Tensor]:
    """Return the blur type, the truth, the 8-bit blurred image and the kernel of a random case."""
    rng = np.random.default_rng([seed, case_index])
    blur_type = _BLUR_TYPES[case_index % len(_BLUR_TYPES)]
    kernel = {
        "motion": simulation.generate_motion_kernel(2 * int(rng.integers(4, 13)) + 1, rng),
        "disk": simulation.build_disk_kernel(rng.uniform(2, 6)),
        "Gaussian": simulation.build_gaussian_kernel(rng.uniform(1, 2.5)),
    }[blur_type]
    categories = Categories(_SCENE_TYPES[case_index % len(_SCENE_TYPES)], "", "", "", "gray", "")
    margin = len(kernel) // 2
    scene = draw_scene(categories, _SIMULATED_SIZE + 2 * margin, paths, rng)[..., 0]
    blurred = rng.normal(signal.fftconvolve(scene, kernel, "valid"), simulation.draw_log_uniform(0.002, 0.012, rng))
    file = BytesIO()
    image = Image.fromarray((255 * blurred).round().clip(0, 255).astype(np.uint8))
    image.save(file, "jpeg" if rng.random() < _JPEG_FRACTION else "png", quality=int(rng.integers(80, 96)))
    arrays = (scene[margin:-margin, margin:-margin], np.asarray(Image.open(file)) / 255, kernel)
    truth, y, true_kernel = (torch.from_numpy(array).float()[None, None] for array in arrays)
    return blur_type, truth, y, true_kernel


def _evaluate_simulated_cases(benchmark: harness.Benchmark, directory: Path) -> None:
    """Record the gain over the input on random blurs of the images under `directory` and of synthetic scenes."""
    arguments = benchmark.arguments
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".png", ".jpg", ".tif"))
    for case_index in range(arguments.cases):
        blur_type, truth, y, true_kernel = _simulate_case(paths, case_index, arguments.seed)
        with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
            kernel = estimate_kernel(y)
        input_psnr = _compute_aligned_psnr(y, truth)["PSNR"]
        for method, method_kernel in (("default", kernel), ("true kernel", true_kernel)):
            x = y if method_kernel.numel() == 1 else benchmark.solve_problem(operators.blur(method_kernel), y)[0]
            gain = _compute_aligned_psnr(x, truth)["PSNR"] - input_psnr
            metrics: Metrics = {"gain": gain, "better": gain > 1, "worse": gain < -0.5, "identity": x is y}
            benchmark.record_metrics(f"simulated {blur_type}", method, metrics)


def _plot_deblurred_images(benchmark: harness.Benchmark, directory: Path) -> None:
    """Save a figure of each image in `directory` with its reconstruction and its estimated kernel."""
    images = benchmark.read_images(directory)
    figure, panels = plots.create_panels(3, len(images))
    for row_panels, y in zip(itertools.batched(panels, 3), images, strict=True):
        kernel = estimate_kernel(y, device=y.device)
        x, _ = benchmark.solve_problem(operators.blur(kernel), y)
        row_images = {"Blurred": y, "Result": x, "Kernel": kernel / kernel.max()}
        for axes, (title, image) in zip(row_panels, row_images.items(), strict=True):
            plots.show_image(axes, image[0].permute(1, 2, 0).numpy(force=True), title, (0, 1))
    plots.save_figure(figure, benchmark.get_output_path(".shaken.png"))


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--pmp", type=Path, help="the directory with PMP's images and kernels")
    parser.add_argument("--sharp", type=Path, help="a directory of sharp images, which should remain unchanged")
    parser.add_argument("--shaken", type=Path, help="a directory of blurred images with no truth, which are plotted")
    parser.add_argument("--simulated", type=Path, help="a directory of sharp images, from which blurs are simulated")
    parser.add_argument("--cases", type=int, default=60, help="the number of simulated cases")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulated cases")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("blind", arguments)
    for path in io.list_files(arguments.data, [".mat"])[: arguments.first]:
        _evaluate_capture(benchmark, path)
    if arguments.sharp:
        for x in benchmark.read_images(arguments.sharp):
            benchmark.compare_methods("sharp", x, {"default": partial(_deblur_blind, benchmark, x)})
    if arguments.simulated:
        _evaluate_simulated_cases(benchmark, arguments.simulated)
    benchmark.write_results()
    if arguments.shaken:
        _plot_deblurred_images(benchmark, arguments.shaken)


if __name__ == "__main__":
    main()
