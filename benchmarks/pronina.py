"""The fluorescence deblurring benchmark of Pronina et al. (ECCV 2020), by its protocol, with the noise estimated.

python benchmarks/pronina.py DATA/test/pronina/pronina230.npz
"""

from functools import partial

import harness
import numpy as np
import torch
from benchmark_metrics import Metrics, compute_psnr
from scipy import ndimage
from torch import Tensor

from pnp_wne import operators

# The protocol cycles through this many point spread functions.
_PSF_COUNT = 5


def _compute_normalized_psnr(peak_photons: float, x: Tensor, truth: Tensor) -> Metrics:
    """Compute the PSNR of `x`, in photons, after scaling and clipping it to the range [0, 1] of `truth`."""
    return compute_psnr((x / peak_photons).clamp(0, 1), truth)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--peaks", type=float, nargs="+", default=[1, 2, 5, 10, 25, 50], help="peak photon counts")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("pronina", arguments)
    arrays = dict(np.load(arguments.data))
    for peak_photons in arguments.peaks:
        for index, image in enumerate(arrays["x"][: arguments.first].astype(np.float64)):
            x = (image - image.min()) / np.ptp(image)
            psf = arrays[f"psf_poisson_{index % _PSF_COUNT + 1}"].astype(np.float64)
            mean_counts = ndimage.correlate(peak_photons * x, psf / psf.sum(), mode="reflect")
            counts = np.random.RandomState(0).poisson(mean_counts)
            y = torch.from_numpy(counts).float()[None, None].to(arguments.device)
            truth = torch.from_numpy(x).float()[None, None].to(arguments.device)
            # The protocol correlates with the PSF, and `operators.blur` convolves.
            runners = {"default": benchmark.create_solver(operators.blur(np.flip(psf)), y)}
            compute_metrics = partial(_compute_normalized_psnr, peak_photons)
            benchmark.compare_methods(f"peak {peak_photons:g}", truth, runners, compute_metrics)
    benchmark.write_results()


if __name__ == "__main__":
    main()
