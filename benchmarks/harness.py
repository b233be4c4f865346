"""The common options of all benchmarks, the timing of methods, and the output: a table, an HDF5 file and a figure.

The HDF5 file has the attributes `format`, `version`, `torch`, `device` and `threads`.
It has one group for each row of the table, named `000`, `001` and so on, with the attributes `case` and
`method`. Each column is a dataset in that group, with one value for each image. The names of cases, methods and columns
are stored keys: changing one breaks comparisons with earlier files.
"""

import argparse
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from benchmark_data import read_image
from benchmark_metrics import Metrics, compute_psnr_and_ssim
from deepinv.physics import Physics
from torch import Tensor

from pnp_wne import ReconstructionWarning, io, solve
from pnp_wne.io import plots
from pnp_wne.runtime import resolve_device, write_atomically

RESULTS_FORMAT = "pnp_wne.benchmark"
RESULTS_VERSION = 1
# A method that takes at least this long is timed only once, since its start-up cost is negligible.
_MAX_REPEATED_SECONDS = 2.0
# Images in the figure are cropped to this height and width, in pixels.
_MAX_PREVIEW_SIZE = 512

type Runner = Callable[[], tuple[Tensor, int]]
"""Runs one method on one measurement. Returns the image, shape (B, C, H, W), and the number of denoiser calls."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create an argument parser with the options that all benchmarks share.

    Args:
        description: The script's docstring, for `--help`.

    Returns:
        The parser, to which a script can add options.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the input file or directory")
    parser.add_argument("-o", "--output", type=Path, default=Path("results"), help="the output directory")
    parser.add_argument("--ffdnet", help="the directory with ffdnet_gray.pt and ffdnet_color.pt, or 'download'")
    parser.add_argument("--denoiser", help="the prior for pnp_wne (default: selected automatically)")
    parser.add_argument("--quality", choices=("fast", "default", "best"), default="default", help="the tier of pnp_wne")
    parser.add_argument("--first", type=int, help="use only this many images")
    parser.add_argument("--only", default="", help="a regular expression for the 'case: method' rows to run")
    parser.add_argument("--device", type=resolve_device, default=resolve_device(None))
    return parser


def measure_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call a function and measure its wall time.

    Args:
        function: Called once, without arguments.

    Returns:
        Its return value, and the time in seconds.
    """
    start_time = time.perf_counter()
    value = function()
    return value, time.perf_counter() - start_time


def measure_cpu_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call `function`, and return its value and the CPU time of this process and its children, in seconds."""
    start_time = time.process_time() + sum(os.times()[2:4])
    value = function()
    return value, time.process_time() + sum(os.times()[2:4]) - start_time


def _run_timed(runner: Runner) -> tuple[Tensor, Metrics]:
    """Run a method once, and return its image with the columns `calls`, `seconds` and `warned`."""
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", ReconstructionWarning)
        start_time = time.perf_counter()
        x, call_count = runner()
        if x.is_cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start_time
    has_warned = any(warning.category is ReconstructionWarning for warning in caught_warnings)
    return x, {"calls": call_count, "seconds": seconds, "warned": has_warned}


def _crop_preview(images: Tensor) -> Tensor:
    """Copy the top-left corner of the first image in a batch to the CPU, shape (C, h, w)."""
    return images[0, :, :_MAX_PREVIEW_SIZE, :_MAX_PREVIEW_SIZE].cpu().clone()


def _format_table_row(cells: list[str]) -> str:
    """Format one row of a Markdown table, escaping the column separator."""
    escaped_cells = [cell.replace("|", "&#124;") for cell in cells]
    return f"| {' | '.join(escaped_cells)} |"


class Benchmark:
    """Runs methods, collects their metrics for each case and image, and writes the results.

    Attributes:
        name: The base name of the output files.
        arguments: The parsed command line.
        rows: For each (case, method), the metrics of each image.
    """

    def __init__(self, name: str, arguments: argparse.Namespace, repeat_count: int = 1) -> None:
        """Create a benchmark with no results.

        Args:
            name: The base name of the output files.
            arguments: The command line, parsed by a parser from `create_parser`.
            repeat_count: On a row's first image, a fast method's time is the median of this many runs after a warm-up.
        """
        self.name = name
        self.arguments = arguments
        self.rows: dict[tuple[str, str], list[Metrics]] = defaultdict(list)
        self._repeat_count = repeat_count
        self._previews: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def read_images(self, directory: Path | None = None) -> list[Tensor]:
        """Read the images in a directory onto the benchmark's device, limited by `--first`.

        Args:
            directory: Defaults to the `data` argument.

        Returns:
            The images, each of shape (1, C, H, W).
        """
        paths = io.list_files(directory or self.arguments.data, io.IMAGE_SUFFIXES)[: self.arguments.first]
        return [read_image(path).to(self.arguments.device) for path in paths]

    def solve_problem(self, operator: Physics, y: Any, denoiser: Any = None, **options: Any) -> tuple[Any, int]:
        """Call `solve` with the command line's `--denoiser`, `--quality` and `--device`.

        Args:
            operator: The forward operator.
            y: The measurement, of any type that `solve` accepts.
            denoiser: Overrides `--denoiser`.
            **options: Further arguments of `solve`.

        Returns:
            The reconstruction, an array if `y` is one and otherwise a tensor, and the largest iteration count.
        """
        options.setdefault("quality", self.arguments.quality)
        result = solve(operator, y, denoiser or self.arguments.denoiser, device=self.arguments.device, **options)
        return result.x, int(torch.as_tensor(result.iterations).max())

    def create_solver(self, operator: Physics, y: Any, denoiser: Any = None, **options: Any) -> Runner:
        """Defer a call of `solve_problem`, so that `compare_methods` can time or skip it.

        Args:
            operator: The forward operator.
            y: The measurement: a tensor, or a deepinv `TensorList`.
            denoiser: Overrides `--denoiser`.
            **options: Further arguments of `solve`.

        Returns:
            A runner that makes the call.
        """
        return lambda: self.solve_problem(operator, y, denoiser, **options)

    def is_selected(self, case: str, method: str) -> bool:
        """Test whether `--only` selects a row.

        Args:
            case: The name of the case.
            method: The name of the method.

        Returns:
            Whether the regular expression occurs in `"case: method"`.
        """
        return re.search(self.arguments.only, f"{case}: {method}") is not None

    def record_metrics(self, case: str, method: str, metrics: Metrics) -> None:
        """Add the metrics of one image to a row.

        Args:
            case: The name of the case.
            method: The name of the method.
            metrics: The value of each column.
        """
        self.rows[case, method].append(metrics)

    def compare_methods(
        self,
        case: str,
        truth: Tensor,
        runners: Mapping[str, Runner],
        compute_metrics: Callable[[Tensor, Tensor], Metrics] = compute_psnr_and_ssim,
    ) -> None:
        """Run, time and score the selected methods on one image, consecutively, so that the machine's load is similar.

        Args:
            case: The name of the case.
            truth: The reference image, shape (B, C, H, W).
            runners: The runner for each method's name.
            compute_metrics: Computes the quality columns from a reconstruction and `truth`.
        """
        for method, runner in runners.items():
            if not self.is_selected(case, method):
                continue
            x, run_metrics = _run_timed(runner)
            # The first run includes loading weights and selecting kernels, and on a GPU the second captures a graph.
            is_first_image = not self.rows[case, method]
            if is_first_image and run_metrics["seconds"] < _MAX_REPEATED_SECONDS:
                if x.is_cuda:
                    _run_timed(runner)
                durations = [_run_timed(runner)[1]["seconds"] for _ in range(self._repeat_count)]
                run_metrics["seconds"] = float(np.median(durations))
            self.record_metrics(case, method, compute_metrics(x, truth) | run_metrics)
            self._previews[case].setdefault("truth", _crop_preview(truth))
            self._previews[case].setdefault(method, _crop_preview(x))

    def get_output_path(self, suffix: str) -> Path:
        """Get the path of one of the benchmark's output files.

        Args:
            suffix: Appended to the benchmark's name, such as `".png"`.

        Returns:
            The path in the output directory.
        """
        return Path(self.arguments.output) / f"{self.name}{suffix}"

    def write_results(self) -> None:
        """Print the mean metrics, write all metrics to an HDF5 file, and plot the first image of each case."""
        self._print_table()
        self._write_hdf5()
        if self._previews:
            self._plot_previews()

    def _print_table(self) -> None:
        """Print a Markdown table of the metrics, averaged over the images."""
        columns = list(dict.fromkeys(column for records in self.rows.values() for column in records[0]))
        print(_format_table_row(["case", "method", *columns]))
        print("|---" * (2 + len(columns)) + "|")
        for (case, method), records in self.rows.items():
            means = {column: np.mean([record[column] for record in records]) for column in records[0]}
            cells = [f"{means[column]:.4g}" if column in means else "" for column in columns]
            print(_format_table_row([case, method, *cells]))

    def _write_hdf5(self) -> None:
        """Write the metrics of every image, in the format that the module's docstring describes."""
        buffer = BytesIO()
        with h5py.File(buffer, "w") as file:
            file.attrs.update(
                format=RESULTS_FORMAT,
                version=RESULTS_VERSION,
                torch=str(torch.__version__),
                device=str(self.arguments.device),
                threads=torch.get_num_threads(),
            )
            for index, ((case, method), records) in enumerate(self.rows.items()):
                group = file.create_group(f"{index:03}")
                group.attrs.update(case=case, method=method)
                for column in records[0]:
                    group[column] = [record[column] for record in records]
        write_atomically(self.get_output_path(".h5"), buffer.getbuffer())

    def _plot_previews(self) -> None:
        """Save a figure with one row for each case, and one panel for the truth and for each method."""
        column_count = max(len(previews) for previews in self._previews.values())
        figure, panels = plots.create_panels(column_count, len(self._previews))
        for axes in panels:
            axes.set_axis_off()
        for row, (case, previews) in enumerate(self._previews.items()):
            for column, (method, x) in enumerate(previews.items()):
                # Two channels are the real and imaginary parts of a complex image.
                image = x.norm(dim=0) if len(x) == 2 else x.permute(1, 2, 0)
                plots.show_image(panels[row * column_count + column], image.numpy(), f"{case}\n{method}", (0, 1))
        plots.save_figure(figure, self.get_output_path(".png"))
