"""Seeded random problems, solved with default settings, to find inputs that the reconstruction makes worse.

python benchmarks/robustness.py DATA/train --cases 500 --seed 0

Photographs and micrographs are cropped from the images under that directory. The column `gain` is the PSNR improvement
over the input, which is interpolated where it is incomplete, on the pixels that no defect affects. The other columns
are fractions of the cases. Each case is solved twice: "default" gets only the operator and the data, and "true model"
also gets the noise model, the defective pixels and the mosaic. Failures are listed, and the ten default results with
the lowest gain are plotted. A micrograph's own noise counts as truth, so removing it counts as a loss.
"""

import itertools
import sys
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
from benchmark_metrics import Metrics
from robustness_cases import (
    COLOR_TYPES,
    DATA_TYPES,
    DEFECT_TYPES,
    NOISE_TYPES,
    OPERATOR_TYPES,
    SCENE_TYPES,
    Case,
    apply_mosaic,
    draw_case,
)

from pnp_wne import ReconstructionWarning, solve
from pnp_wne.io import plots
from pnp_wne.simulation import FloatArray

# A case is "better" if its gain exceeds the first threshold, and "worse" if it is below the second. In dB.
_BETTER_THRESHOLD = 1.0
_WORSE_THRESHOLD = -0.5
# A default result that is further below that of the true model counts as "below true model". In dB.
_MAX_LOSS_TO_TRUE_MODEL = 1.0
# Higher PSNRs count as this value, since differences above it are invisible. In dB.
_MAX_PSNR = 60
_PLOTTED_CASE_COUNT = 10
# In characters.
_TITLE_WIDTH = 36
# In pixels. The smallest scene, of half this size, must be larger than the widest kernel.
_MIN_MAX_SIZE = 96


class _SolvedCase(NamedTuple):
    """A case, its index within the seed, its reconstruction in the units of the truth, and its gain in dB."""

    case: Case
    case_index: int
    x: FloatArray
    gain: float


def _compute_psnr(case: Case, x: FloatArray) -> float:
    """Compute the PSNR of `x` on the case's scored pixels, limited to `_MAX_PSNR`."""
    mean_squared_error = ((x - case.truth)[case.scored_mask] ** 2).mean()
    return float(min(_MAX_PSNR, -10 * np.log10(mean_squared_error)))


def _solve_case(benchmark: harness.Benchmark, case: Case, *, use_true_model: bool) -> tuple[FloatArray, Metrics]:
    """Reconstruct and score one case. An input that `solve` rejects counts as flagged, with zero gain."""
    arguments = benchmark.arguments
    operator, y, sigma = case.true_model if use_true_model else (case.operator, case.y, None)
    try:
        with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
            result = solve(operator, y, arguments.denoiser, sigma=sigma, device=arguments.device)
    except ValueError:
        x = case.baseline
        is_flagged = True
        is_rejected = True
    else:
        x = result.x.astype(np.float64) / case.scale - case.offset
        if use_true_model and case.categories.color == "mosaic":
            x = apply_mosaic(x)
        is_flagged = bool(result.doubts)
        is_rejected = False

    gain = _compute_psnr(case, x) - _compute_psnr(case, case.baseline)
    is_better = gain > _BETTER_THRESHOLD
    is_worse = gain < _WORSE_THRESHOLD
    return x, {
        "gain": gain,
        "better": is_better,
        "better but doubted": is_better and is_flagged,
        "worse": is_worse,
        "silently worse": is_worse and not is_flagged,
        "refused": is_rejected,
    }


def _plot_cases(solved_cases: list[_SolvedCase], path: Path) -> None:
    """Save a figure of the baseline, the reconstruction and the truth of each case, with two cases in each row."""
    figure, panels = plots.create_panels(6, _PLOTTED_CASE_COUNT // 2)
    for case_panels, (case, case_index, x, gain) in zip(itertools.batched(panels, 3), solved_cases, strict=False):
        images = {
            textwrap.fill(f"{case_index}: {', '.join(case.categories)}", _TITLE_WIDTH): case.baseline,
            f"Result, {gain:+.1f} dB": x,
            "Truth": case.truth,
        }
        for axes, (title, image) in zip(case_panels, images.items(), strict=True):
            plots.show_image(axes, image, title, (0, np.quantile(case.truth[case.scored_mask], 0.999)))
    plots.save_figure(figure, path)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--cases", type=int, default=500, help="the number of cases")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the cases")
    parser.add_argument("--max-size", type=int, default=192, help="the largest scene in pixels; at least 96")
    arguments = parser.parse_args()
    if arguments.max_size < _MIN_MAX_SIZE:
        parser.error(f"--max-size is {arguments.max_size}: give at least {_MIN_MAX_SIZE}.")
    benchmark = harness.Benchmark("robustness", arguments)
    paths = sorted(path for path in arguments.data.rglob("*") if path.suffix in (".png", ".jpg", ".tif"))

    # The keys fix the order of the table's rows.
    categories = ("all", *SCENE_TYPES, *OPERATOR_TYPES, *NOISE_TYPES, *DEFECT_TYPES, *COLOR_TYPES, *DATA_TYPES)
    metrics_by_row: dict[tuple[str, str], list[Metrics]] = {
        (category, method): [] for category in categories for method in ("default", "true model")
    }
    worst_cases: list[_SolvedCase] = []
    for case_index in range(arguments.cases):
        case = draw_case(paths, arguments.max_size, np.random.default_rng([arguments.seed, case_index]))
        description = ", ".join(case.categories)
        if not benchmark.is_selected(description, "default"):
            continue
        x, metrics = _solve_case(benchmark, case, use_true_model=False)
        _, true_model_metrics = _solve_case(benchmark, case, use_true_model=True)
        gain = metrics["gain"]
        true_model_gain = true_model_metrics["gain"]
        metrics["below true model"] = gain < true_model_gain - _MAX_LOSS_TO_TRUE_MODEL
        for category in ("all", *case.categories):
            metrics_by_row[category, "default"].append(metrics)
            metrics_by_row[category, "true model"].append(true_model_metrics)
        if metrics["worse"] or metrics["below true model"] or true_model_metrics["worse"]:
            print(f"{case_index}: {description}: {gain:+.1f} dB, true model {true_model_gain:+.1f}", file=sys.stderr)
        worst_cases.append(_SolvedCase(case=case, case_index=case_index, x=x, gain=gain))
        worst_cases = sorted(worst_cases, key=lambda solved_case: solved_case.gain)[:_PLOTTED_CASE_COUNT]

    for (category, method), records in metrics_by_row.items():
        for metrics in records:
            benchmark.record_metrics(category, method, metrics)
    benchmark.write_results()
    _plot_cases(worst_cases, benchmark.get_output_path(".png"))


if __name__ == "__main__":
    main()
