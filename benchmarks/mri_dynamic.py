"""Cardiac cine at acceleration 8, compared with BART's temporal total variation.

python benchmarks/mri_dynamic.py DATA/test/mri

The PSNR is that of the magnitude, for a peak of 1. The 8 coils are simulated: BART gets their true maps, and pnp_wne
estimates them by default. Times are CPU seconds, so set OMP_NUM_THREADS=1. BART takes several minutes with 8 coils.
"""

from functools import partial

import harness
import mri_peers
import numpy as np
from mri_transforms import Array, compute_fft

from pnp_wne import operators, simulation

# BART's best weight for each number of coils; with 8 coils it lies between the two best on a crop.
_BART_WEIGHTS = {1: 0.003, 8: 0.0005}
_PEAK_VALUE = 4095


def _solve_cine(
    benchmark: harness.Benchmark, kspace: Array, coil_maps: Array | None = None, *, temporal: bool = True
) -> Array:
    """Reconstruct (T, coils, H, W) k-space."""
    x, _ = benchmark.solve_problem(operators.mri(kspace, axes="TCYX", maps=coil_maps), kspace, temporal=temporal)
    return np.asarray(x)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("mri_dynamic", arguments)
    arrays = np.load(arguments.data / "cine_complex.npz")
    truth = (arrays["real"] + 1j * arrays["imaginary"]) / _PEAK_VALUE
    mask = np.load(arguments.data / "cine_mask_x8.npz")["rows"][:, None, :, None]

    for coil_count, weight in _BART_WEIGHTS.items():
        coil_maps = np.ones_like(truth[:1])
        if coil_count > 1:
            coil_maps = simulation.generate_coil_maps(coil_count, truth.shape[1:], np.random.default_rng(0))
        kspace = (mask * compute_fft(coil_maps * truth[:, None])).astype(np.complex64)
        methods = {
            "default": partial(_solve_cine, benchmark, kspace),
            "separate frames": partial(_solve_cine, benchmark, kspace, temporal=False),
        }
        if coil_count > 1:
            methods["true maps"] = partial(_solve_cine, benchmark, kspace, coil_maps)
        if "BART" not in mri_peers.find_unavailable_methods():
            methods["BART"] = partial(mri_peers.run_bart_temporal_total_variation, kspace, coil_maps, weight)
        case = "1 coil" if coil_count == 1 else f"{coil_count} coils"
        for name, method in methods.items():
            if benchmark.is_selected(case, name):
                x, seconds = harness.measure_cpu_seconds(method)
                psnr = -10 * np.log10(np.mean((abs(x) - abs(truth)) ** 2))
                benchmark.record_metrics(case, name, {"PSNR": psnr, "CPU seconds": seconds})
    benchmark.write_results()


if __name__ == "__main__":
    main()
