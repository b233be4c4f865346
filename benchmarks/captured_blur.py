"""Deblurring of Levin's real captures, which have unknown boundaries, unknown noise and slightly inaccurate kernels.

python benchmarks/captured_blur.py DATA/test/levin09 --ffdnet DATA/peers
"""

import itertools

import deepinv
import harness
import peers
from benchmark_data import read_levin_capture
from benchmark_metrics import LEVIN_INTERIOR, Metrics, compute_psnr_and_ssim
from torch import Tensor

from pnp_wne import diagnostics, io, operators

# Largest shift that is searched, in pixels.
_MAX_SHIFT = 5
# DPIR cannot estimate the noise. Its data step treats all levels up to this one alike.
_DPIR_SIGMA = 0.01


def _compute_aligned_metrics(x: Tensor, truth: Tensor) -> Metrics:
    """Compute the PSNR and SSIM of the image's interior, at the integer shift with the highest PSNR."""
    reference = truth[LEVIN_INTERIOR]
    shifts = itertools.product(range(-_MAX_SHIFT, _MAX_SHIFT + 1), repeat=2)
    candidates = (x.roll(shift, (2, 3))[LEVIN_INTERIOR] for shift in shifts)
    aligned = max(candidates, key=lambda candidate: float(diagnostics.psnr(candidate, reference)))
    return compute_psnr_and_ssim(aligned, reference)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("captured_blur", arguments)
    for path in io.list_files(arguments.data, [".mat"])[: arguments.first]:
        truth, y, kernel = read_levin_capture(path, arguments.device)
        kernel = kernel / kernel.sum()
        padded_blur = deepinv.physics.Blur(kernel, padding="replicate", use_fft=True, device=y.device)
        runners = {"default": benchmark.create_solver(operators.blur(kernel), y)}
        runners |= peers.create_dpir_ffdnet_runners(arguments, padded_blur, y, _DPIR_SIGMA)
        benchmark.compare_methods("captures", truth, runners, _compute_aligned_metrics)
    benchmark.write_results()


if __name__ == "__main__":
    main()
