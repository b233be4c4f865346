"""Removal of white Gaussian noise, compared with FFDNet.

python benchmarks/denoising.py DATA/test/set12 --ffdnet DATA/peers
"""

import deepinv
import harness
import peers
from benchmark_data import add_noise

from pnp_wne import WNE


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "--levels", type=float, nargs="+", default=[15, 25, 50], help="noise standard deviations, in 8-bit units"
    )
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("denoising", arguments)
    identity = deepinv.physics.Denoising()
    for level in arguments.levels:
        sigma = level / 255
        for index, x in enumerate(benchmark.read_images()):
            y = add_noise(x, sigma, seed=index)
            runners = {
                "sigma given": benchmark.create_solver(identity, y, sigma=sigma),
                "sigma estimated": benchmark.create_solver(identity, y),
            }
            runners |= peers.create_ffdnet_runners(arguments, y, sigma)
            if arguments.ffdnet is not None:
                wrapped_ffdnet = WNE.from_pretrained(peers.load_ffdnet(arguments.ffdnet, x.shape[1], x.device))
                runners["FFDNet, WNE.from_pretrained"] = benchmark.create_solver(
                    identity, y, wrapped_ffdnet, sigma=sigma
                )
            benchmark.compare_methods(f"sigma {level:g}", x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
