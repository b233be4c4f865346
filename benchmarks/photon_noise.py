"""Deblurring under Poisson-Gaussian noise, compared with Richardson-Lucy at its best iteration count.

python benchmarks/photon_noise.py DATA/test/real_noise DATA/test/widefield --pattern 'BPAE*mean*' 'target*'

Each image is scaled to a peak photon count and blurred by an Airy pattern, with an unknown boundary. The camera has a
gain, an offset and read noise. The default method estimates them. Richardson-Lucy is given them, and is stopped at the
iterate that is closest to the truth.
"""

from functools import partial
from pathlib import Path

import harness
import numpy as np
import richardson_lucy
import torch
from benchmark_data import read_image
from benchmark_metrics import compute_psnr_and_flux_error
from torch import Tensor

from pnp_wne import operators, simulation

# Full width at half maximum in pixels.
_PSF_FWHM = 3.5
# The camera outputs `_GAIN * photons + _OFFSET`, plus read noise.
_GAIN = 2.3
_OFFSET = 100.0


def _read_normalized_crop(path: Path, size: int) -> Tensor:
    """Read the central `size` x `size` pixels of an image as grayscale (1, 1, H, W), rescaled to span [0, 1]."""
    image = read_image(path).mean(1, keepdim=True)
    top = max(0, (image.shape[2] - size) // 2)
    left = max(0, (image.shape[3] - size) // 2)
    image = image[..., top : top + size, left : left + size]
    return (image - image.min()) / (image.max() - image.min())


def _evaluate_exposure(
    benchmark: harness.Benchmark,
    operator: operators.ValidConvolution,
    x: Tensor,
    peak_photons: float,
    rng: np.random.Generator,
) -> None:
    """Simulate one exposure of `x` (1, 1, H, W) in [0, 1], and compare the methods on it."""
    read_std = benchmark.arguments.read
    mean_photons = (peak_photons * operator.A(x)).relu().numpy()
    signal = _GAIN * rng.poisson(mean_photons) + rng.normal(_OFFSET, read_std, mean_photons.shape)
    y = torch.from_numpy(signal).round().float()
    truth = operator.crop(x)

    def run_solver(noise_model: operators.PoissonGaussian | None) -> tuple[Tensor, int]:
        estimate, call_count = benchmark.solve_problem(operator, y, sigma=noise_model)
        return (estimate - _OFFSET) / (_GAIN * peak_photons), call_count

    def run_richardson_lucy() -> tuple[Tensor, int]:
        photons = (y - _OFFSET) / _GAIN
        estimate, iteration = richardson_lucy.deconvolve_image(
            operator, photons, read_std / _GAIN, peak_photons * truth
        )
        return estimate / peak_photons, iteration

    runners: dict[str, harness.Runner] = {
        "default": partial(run_solver, None),
        "noise told": partial(run_solver, operators.PoissonGaussian(_GAIN, read_std, _OFFSET)),
        "Richardson-Lucy": run_richardson_lucy,
    }
    benchmark.compare_methods(f"peak {peak_photons:g}", truth, runners, compute_psnr_and_flux_error)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("others", type=Path, nargs="*", help="more input directories")
    parser.add_argument("--pattern", nargs="+", default=["*"], help="glob patterns of the image files")
    parser.add_argument("--peaks", type=float, nargs="+", default=[5, 50, 500], help="peak photon counts")
    parser.add_argument("--read", type=float, default=3.0, help="the read noise's standard deviation; a photon is 2.3")
    parser.add_argument("--side", type=int, default=512, help="larger images are cropped to this size at their center")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("photon_noise", arguments)
    rng = np.random.default_rng(0)
    operator = operators.blur(simulation.build_airy_kernel(_PSF_FWHM))

    paths: set[Path] = set()
    for directory in [arguments.data, *arguments.others]:
        for pattern in arguments.pattern:
            paths.update(directory.glob(pattern))
    for path in sorted(paths)[: arguments.first]:
        x = _read_normalized_crop(path, arguments.side)
        for peak_photons in arguments.peaks:
            _evaluate_exposure(benchmark, operator, x, peak_photons, rng)
    benchmark.write_results()


if __name__ == "__main__":
    main()
