"""Deblurring of point sources under estimated Poisson noise, compared with Richardson-Lucy at its best iteration count.

python benchmarks/spots.py .

The scenes are simulated and blurred by an Airy pattern, so the directory is not read. The last row is the flux error
of 200 dim sources, each 5 noise standard deviations above the background, summed within 3 pixels of their positions.
"""

import harness
import numpy as np
import richardson_lucy
import torch
from benchmark_metrics import compute_psnr_and_flux_error
from scipy import ndimage
from torch import Tensor

from pnp_wne import operators, simulation

# Full width at half maximum in pixels.
_PSF_FWHM = 3.5
_SOURCE_COUNT = 200

# Random fields: the height and width in pixels, the ratio of the extreme fluxes, and the peak photon counts.
_FIELD_SIZE = 256
_FLUX_RANGE = 20
_PEAK_PHOTON_COUNTS = (100, 3000)
_DEFAULT_FIELD_COUNT = 4

# The dim sources lie on a jittered square grid. Lengths are in pixels.
_GRID_IMAGE_SIZE = 300
_GRID_COLUMN_COUNT = 15
_GRID_SPACING = 16
_GRID_MARGIN = 30
_APERTURE_RADIUS = 3
_BACKGROUND_PHOTONS = 50.0
# A dim source's peak after the blur, in standard deviations of the background's noise.
_DIM_SOURCE_SNR = 5


def _simulate_counts(operator: operators.ValidConvolution, x: Tensor, rng: np.random.Generator) -> Tensor:
    """Blur `x` (1, 1, H, W), in photons, and draw Poisson counts."""
    return torch.from_numpy(rng.poisson(operator.A(x).relu().numpy())).float()


def _evaluate_random_field(
    benchmark: harness.Benchmark, operator: operators.ValidConvolution, peak_photons: int, rng: np.random.Generator
) -> None:
    """Compare the methods on one field of sources whose blurred image has a maximum of `peak_photons`."""
    scene = simulation.generate_point_sources((_FIELD_SIZE, _FIELD_SIZE), _SOURCE_COUNT, _FLUX_RANGE, rng)
    x = torch.from_numpy(scene).float()[None, None]
    x = x * peak_photons / operator.A(x).max()
    y = _simulate_counts(operator, x, rng)
    truth = operator.crop(x)

    def run_solver() -> tuple[Tensor, int]:
        estimate, call_count = benchmark.solve_problem(operator, y)
        return estimate / float(truth.max()), call_count

    def run_richardson_lucy() -> tuple[Tensor, int]:
        estimate, iteration = richardson_lucy.deconvolve_image(operator, y, read_std=0, truth=truth)
        return estimate / truth.max(), iteration

    runners = {"default": run_solver, "Richardson-Lucy": run_richardson_lucy}
    benchmark.compare_methods(f"peak {peak_photons}", truth / truth.max(), runners, compute_psnr_and_flux_error)


def _evaluate_dim_sources(
    benchmark: harness.Benchmark, operator: operators.ValidConvolution, rng: np.random.Generator
) -> None:
    """Record the relative error of the total aperture flux of sources that are close to the detection limit."""
    grid_indices = np.indices((_GRID_COLUMN_COUNT, _GRID_COLUMN_COUNT)).reshape(2, -1)[:, :_SOURCE_COUNT]
    jitter = rng.integers(-2, 3, (2, _SOURCE_COUNT))
    rows, columns = _GRID_MARGIN + _GRID_SPACING * grid_indices + jitter
    impulses = np.zeros((_GRID_IMAGE_SIZE, _GRID_IMAGE_SIZE))
    impulses[rows, columns] = 1
    x = torch.from_numpy(ndimage.gaussian_filter(impulses, 0.7)).float()[None, None]
    x = x * _DIM_SOURCE_SNR * _BACKGROUND_PHOTONS**0.5 / operator.A(x).max()

    estimate, _ = benchmark.solve_problem(operator, _simulate_counts(operator, x + _BACKGROUND_PHOTONS, rng))
    source_distance = ndimage.distance_transform_edt(impulses == 0)
    apertures = operator.crop(torch.from_numpy(source_distance <= _APERTURE_RADIUS)[None, None])
    estimated_flux = (estimate - _BACKGROUND_PHOTONS)[apertures].sum()
    true_flux = operator.crop(x)[apertures].sum()
    benchmark.record_metrics("faint spots", "default", {"flux error": abs(float(estimated_flux / true_flux) - 1)})


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("spots", arguments)
    rng = np.random.default_rng(0)
    operator = operators.blur(simulation.build_airy_kernel(_PSF_FWHM))
    for peak_photons in _PEAK_PHOTON_COUNTS:
        for _ in range(arguments.first or _DEFAULT_FIELD_COUNT):
            _evaluate_random_field(benchmark, operator, peak_photons, rng)
    _evaluate_dim_sources(benchmark, operator, rng)
    benchmark.write_results()


if __name__ == "__main__":
    main()
