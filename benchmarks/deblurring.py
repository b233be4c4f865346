r"""Deblurring of simulated periodic blur, which is the usual protocol in the literature, compared with DPIR.

python benchmarks/deblurring.py DATA/test/set12 --first 7 --ffdnet DATA/peers \
    --kernels DATA/test/kernels/levin2.npy DATA/test/kernels/levin4.npy
"""

from pathlib import Path

import deepinv
import harness
import peers
import torch
from benchmark_data import add_noise

from pnp_wne import io, simulation

# Height and width in pixels, as in the literature.
_GAUSSIAN_KERNEL_SIZE = 25


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--kernels", type=Path, nargs="+", default=[], help="image or array files of kernels")
    parser.add_argument("--gaussian", type=float, nargs="+", default=[], help="standard deviations of 25 px kernels")
    parser.add_argument("--noise", type=float, nargs="+", default=[0.01, 0.03], help="noise standard deviations")
    arguments = parser.parse_args()
    kernels = {path.stem: io.read_kernel(path).values[0] for path in arguments.kernels}
    for std in arguments.gaussian:
        kernels[f"Gaussian {std:g}"] = simulation.build_gaussian_kernel(std, size=_GAUSSIAN_KERNEL_SIZE)
    if not kernels:
        parser.error("at least one of --kernels and --gaussian is required")

    benchmark = harness.Benchmark("deblurring", arguments)
    for kernel_name, kernel in kernels.items():
        normalized_kernel = torch.from_numpy(kernel / kernel.sum()).float()[None, None]
        for sigma in arguments.noise:
            for index, x in enumerate(benchmark.read_images()):
                operator = deepinv.physics.BlurFFT(x.shape[1:], normalized_kernel, device=x.device)
                y = add_noise(operator.A(x), sigma, seed=index)
                runners = {
                    "hqs": benchmark.create_solver(operator, y, sigma=sigma),
                    "hqs, sigma estimated": benchmark.create_solver(operator, y),
                    "hqs, tol 1e-4": benchmark.create_solver(operator, y, sigma=sigma, tol=1e-4),
                    "admm": benchmark.create_solver(operator, y, sigma=sigma, method="admm"),
                }
                runners |= peers.create_dpir_ffdnet_runners(arguments, operator, y, sigma)
                benchmark.compare_methods(f"{kernel_name}, noise {sigma:g}", x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
