"""Removal of real sensor noise of unspecified level, scored against the mean of many exposures.

python benchmarks/real_noise.py DATA/test/real_noise --ffdnet DATA/peers

Each reference file NAME_mean requires exactly one other file whose name starts with NAME_: the noisy exposure.
"""

from functools import partial

import deepinv
import harness
import peers
from benchmark_data import read_image
from benchmark_metrics import Metrics, compute_psnr_and_ssim
from torch import Tensor

from pnp_wne import diagnostics


def _compute_metrics(y: Tensor, x: Tensor, truth: Tensor) -> Metrics:
    """Compute the PSNR and SSIM of `x`, and the column `gain`: its PSNR improvement over the input `y`, in dB."""
    metrics = compute_psnr_and_ssim(x, truth)
    return metrics | {"gain": metrics["PSNR"] - float(diagnostics.psnr(y, truth))}


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("real_noise", arguments)
    for reference_path in sorted(arguments.data.glob("*_mean.*"))[: arguments.first]:
        name = reference_path.stem.removesuffix("_mean")
        (noisy_path,) = set(arguments.data.glob(f"{name}_*")) - {reference_path}
        truth = read_image(reference_path).to(arguments.device)
        y = read_image(noisy_path).to(arguments.device)
        runners = {"default": benchmark.create_solver(deepinv.physics.Denoising(), y)}
        runners |= peers.create_ffdnet_runners(arguments, y, sigma=None)
        benchmark.compare_methods(name, truth, runners, partial(_compute_metrics, y))
    benchmark.write_results()


if __name__ == "__main__":
    main()
