"""The experiments of Saied and Fleuret (arXiv 2605.08193), each as one command.

python benchmarks/paper.py DATA/test/set12 mismatch --train DATA/train/natural/bsds

`--scale small` trains narrow models for `--minutes` each, and is meant for a CPU. `--scale paper` uses the paper's
model and patch sizes. Trained models are stored in the output directory and shared between experiments. Noise levels
are standard deviations in 8-bit units.
"""

import time
from collections.abc import Callable
from functools import partial

import harness
import numpy as np
import torch
from benchmark_data import add_noise, generate_random_mask
from benchmark_metrics import Metrics, compute_psnr_and_ssim
from paper_models import ModelCache
from torch import Tensor, nn

from pnp_wne import WNE, backbones, diagnostics, load_denoiser, operators, samplers, training
from pnp_wne.io import plots

_TEST_LEVELS = (5, 10, 25, 50, 100)
_WRAPPED_AND_BARE_VARIANTS = ("wne", "bare")
_NON_GAUSSIAN_TRAINING_LEVELS = {"uniform": 14, "laplace": 20, "rayleigh": 17}
_JPEG_QUALITIES = (10, 30, 50)
_DIFFICULTY_LEVELS = (50, 40, 30, 20, 10)
_DIFFICULTY_PATCH_COUNT = 512
_TIMING_REPEAT_COUNT = 25

type BlindDenoiser = Callable[[Tensor], Tensor]


def _evaluate_mismatch_curves(
    benchmark: harness.Benchmark,
    models: ModelCache,
    configurations: list[tuple[str, str]],
    corruption: str = "gaussian",
    training_level: float = 10,
) -> None:
    """Train each selected (backbone, variant) at `training_level`, and record and plot its PSNR at all test levels."""
    images = [image[0] for image in benchmark.read_images()]
    sigmas = [level / 255 for level in _TEST_LEVELS]
    curves = {}
    for backbone_name, variant in configurations:
        method = f"{backbone_name}, {variant}"
        if not benchmark.is_selected(corruption, method):
            continue
        model = models.get_model(backbone_name, variant, training_level, corruption)
        curves[method] = diagnostics.mismatch_curve(model, images, sigmas, corruption=corruption)
        metrics = {f"sigma {level}": psnr for level, psnr in zip(_TEST_LEVELS, curves[method].psnr, strict=True)}
        benchmark.record_metrics(f"{corruption}, trained at {training_level:g}", method, metrics)
    figure_path = benchmark.get_output_path(f".{corruption}.{training_level:g}.png")
    plots.save_figure(diagnostics.plot_mismatch(curves), figure_path)


def _run_mismatch(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Train at one noise level and test at many. `--levels 10 25 50` also gives the table for matched noise."""
    configurations = [
        (backbone_name, variant)
        for backbone_name in ("dncnn", "swinir", "restormer")
        for variant in _WRAPPED_AND_BARE_VARIANTS
    ]
    for level in benchmark.arguments.levels:
        _evaluate_mismatch_curves(benchmark, models, configurations, training_level=level)


def _run_controls(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Compare the wrapper with the other training variants, and with architectures that are equivariant by design."""
    configurations = [("fdncnn", variant) for variant in training.VARIANTS]
    configurations += [("se-arch", "bare"), ("ne-arch", "bare")]
    _evaluate_mismatch_curves(benchmark, models, configurations)


def _run_other_noise(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Repeat the mismatch experiment with non-Gaussian noise, and apply the uniform-noise models to JPEG artifacts."""
    configurations = [("dncnn", variant) for variant in _WRAPPED_AND_BARE_VARIANTS]
    for corruption, level in _NON_GAUSSIAN_TRAINING_LEVELS.items():
        _evaluate_mismatch_curves(benchmark, models, configurations, corruption, level)

    images = [image[0] for image in benchmark.read_images()]
    for variant in _WRAPPED_AND_BARE_VARIANTS:
        model = models.get_model("dncnn", variant, _NON_GAUSSIAN_TRAINING_LEVELS["uniform"], "uniform")
        curve = diagnostics.mismatch_curve(model, images, _JPEG_QUALITIES, corruption="jpeg")
        metrics = {f"quality {quality}": psnr for quality, psnr in zip(_JPEG_QUALITIES, curve.psnr, strict=True)}
        benchmark.record_metrics("jpeg, the model for uniform noise", f"dncnn, {variant}", metrics)


def _run_equivariance(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Measure the equivariance defect of untrained backbones of the paper's size: it does not depend on training."""
    y = add_noise(benchmark.read_images()[0][..., :64, :64], 0.1, seed=0)
    for backbone_name in backbones.NAMES:
        backbone = backbones.build(backbone_name).to(y.device).eval()
        defects = {
            "bare": diagnostics.equivariance_defect(backbone, y, trials=3),
            "wrapped": diagnostics.equivariance_defect(WNE(backbone), y, trials=3),
        }
        benchmark.record_metrics("equivariance defect", backbone_name, defects)


def _run_overhead(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Measure the inference time of the wrapper and of the equivariant architecture, relative to the bare FDnCNN."""
    x = benchmark.read_images()[0]
    backbone = backbones.build("fdncnn").to(x.device).eval()
    networks: dict[str, nn.Module] = {
        "bare": backbone,
        "wne": WNE(backbone),
        "ne-arch": backbones.build("ne-arch").to(x.device),
    }
    durations: dict[str, list[float]] = {method: [] for method in networks}
    # The networks alternate, so that changes in the machine's load affect them equally.
    for _ in range(_TIMING_REPEAT_COUNT):
        for method, network in networks.items():
            start_time = time.perf_counter()
            with torch.no_grad():
                # The conversion to a float waits for a GPU to finish.
                float(network(x).sum())
            durations[method].append(time.perf_counter() - start_time)
    for method in networks:
        relative_time = float(np.median(durations[method]) / np.median(durations["bare"]))
        benchmark.record_metrics("FDnCNN inference", method, {"time over bare": relative_time})


def _run_analysis(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Plot the adaptive filters and the difficulty curves of a wrapped DnCNN, and record the curves' overlap."""
    model = models.get_model("dncnn", "wne", 10)
    y = add_noise(benchmark.read_images()[0][..., 60:124, 90:154], 25 / 255, seed=0)
    filters = diagnostics.adaptive_filters(model, y, [(16, 16), (32, 40), (50, 20)])
    plots.save_figure(diagnostics.plot_filters(y, filters), benchmark.get_output_path(".filters.png"))
    benchmark.record_metrics("adaptive filters", "dncnn, wne", {"remainder": filters.remainder})

    patches = models.draw_patches(_DIFFICULTY_PATCH_COUNT, np.random.default_rng(0))
    difficulties = {level: diagnostics.difficulty(model, patches, level / 255) for level in _DIFFICULTY_LEVELS}
    figure = diagnostics.plot_difficulty({level / 255: difficulty for level, difficulty in difficulties.items()})
    plots.save_figure(figure, benchmark.get_output_path(".difficulty.png"))
    for training_level in (10, 50):
        overlaps = {
            f"tested at {test_level}": diagnostics.difficulty_overlap(difficulties[training_level], difficulty)
            for test_level, difficulty in difficulties.items()
        }
        benchmark.record_metrics("difficulty overlap", f"trained at {training_level}", overlaps)


def _evaluate_sampler(method: samplers.KadkhodaieSimoncelli, task: samplers.Task, truth: Tensor, y: Tensor) -> Metrics:
    """Run the paper's sampler, which uses a blind denoiser without normalization or flips.

    Returns:
        The PSNR of one denoiser call on `y` (`one pass`) and of the best iterate (`best`), the final `PSNR` and `SSIM`,
        and the number of `steps`.
    """
    # This data-fidelity weight makes the data step a projection.
    max_gamma = task.per_image(samplers.MAX_GAMMA)
    psnr_history: list[float] = []

    def record_psnr(_iteration: object, iterate: Tensor) -> None:
        projected = task.data_step(iterate, max_gamma)
        psnr_history.append(float(diagnostics.psnr(projected.clamp(0, 1), truth)))

    with torch.no_grad():
        result = samplers.run(method, task, record_psnr)
        # The denoiser is blind, so its second argument is only a placeholder.
        single_pass_metrics = compute_psnr_and_ssim(task.denoiser(y, max_gamma), truth)
    return {
        "one pass": single_pass_metrics["PSNR"],
        "best": max(psnr_history),
        **compute_psnr_and_ssim(result.x, truth),
        "steps": int(result.iterations),
    }


def _load_noise2noise_models(benchmark: harness.Benchmark, models: ModelCache) -> dict[str, BlindDenoiser]:
    """Load the bundled Noise2Noise prior or `--denoiser`, and its unwrapped counterpart if `--only` selects it."""
    prior = load_denoiser(benchmark.arguments.denoiser or "noise2noise").to(benchmark.arguments.device)
    denoisers: dict[str, BlindDenoiser] = {"wne": prior}
    if benchmark.is_selected("", "bare"):
        denoisers["bare"] = models.get_bare_noise2noise_model()
    return denoisers


def _project_onto_observations(y: Tensor, mask: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
    """Apply the data step of noiseless inpainting, which does not depend on `gamma`."""
    return torch.where(mask, y, z)


def _denoise_blind(model: BlindDenoiser, x: Tensor, sigma: Tensor) -> Tensor:
    """Call a blind model with the signature of `Task.denoiser`, ignoring `sigma`."""
    return model(x)


def _run_table12(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Inpaint from 10% of the pixels, with priors that were trained on noisy pairs at level 10."""
    denoisers = _load_noise2noise_models(benchmark, models)
    case = "the paper's sampler"
    for index, x in enumerate(benchmark.read_images()):
        mask = generate_random_mask(x, 0.1, seed=index)
        y = x * mask
        for method, denoiser in denoisers.items():
            if benchmark.is_selected(case, method):
                data_step = partial(_project_onto_observations, x, mask)
                task = samplers.Task(partial(_denoise_blind, denoiser), data_step, torch.where(mask, x, 0.5))
                benchmark.record_metrics(case, method, _evaluate_sampler(samplers.KadkhodaieSimoncelli(), task, x, y))
        runner = benchmark.create_solver(operators.inpainting(mask), y, denoisers["wne"], sigma=0)
        benchmark.compare_methods("solve", x, {"wne": runner})


def _run_table11(benchmark: harness.Benchmark, models: ModelCache) -> None:
    """Denoise at level 10 by iterating the denoiser until its residual is small."""
    sampler = samplers.KadkhodaieSimoncelli(sigma0=0, beta=1, tol=1 / 255)
    for method, denoiser in _load_noise2noise_models(benchmark, models).items():
        for index, x in enumerate(benchmark.read_images()):
            y = add_noise(x, 10 / 255, seed=index)
            task = samplers.Task(partial(_denoise_blind, denoiser), lambda z, _: z, y)
            benchmark.record_metrics("residual-stopped denoising", method, _evaluate_sampler(sampler, task, x, y))


_EXPERIMENTS = {
    "mismatch": _run_mismatch,
    "controls": _run_controls,
    "other_noise": _run_other_noise,
    "equivariance": _run_equivariance,
    "overhead": _run_overhead,
    "analysis": _run_analysis,
    "table11": _run_table11,
    "table12": _run_table12,
}


def main() -> None:
    """Run the experiment that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("experiment", choices=_EXPERIMENTS)
    parser.add_argument("--train", help="a directory of clean training images")
    parser.add_argument("--scale", choices=["small", "paper"], default="small", help="the model and patch sizes")
    parser.add_argument("--minutes", type=float, default=1.0, help="the training time of each model")
    parser.add_argument("--levels", type=float, nargs="+", default=[10], help="training noise levels for `mismatch`")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark(f"paper-{arguments.experiment}", arguments)
    run_experiment = _EXPERIMENTS[arguments.experiment]
    run_experiment(benchmark, ModelCache(arguments))
    benchmark.write_results()


if __name__ == "__main__":
    main()
