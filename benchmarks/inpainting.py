"""Inpainting of randomly missing pixels by every method, compared with FFDNet in ADMM and biharmonic inpainting.

python benchmarks/inpainting.py DATA/test/set12 --ffdnet DATA/peers
"""

from functools import partial

import harness
import peers
import torch
from benchmark_data import add_noise, generate_random_mask
from skimage.restoration import inpaint_biharmonic
from torch import Tensor

from pnp_wne import operators

# Separates the seeds of the noise from those of the masks.
_NOISE_SEED_OFFSET = 1000


def _run_biharmonic(y: Tensor, mask: Tensor) -> tuple[Tensor, int]:
    """Inpaint an image (1, C, H, W) with scikit-image, given the mask (H, W) of observed pixels."""
    x = inpaint_biharmonic(y[0].numpy(force=True), ~mask.numpy(force=True), channel_axis=0)
    return torch.from_numpy(x)[None].to(y), 0


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--kept", type=float, nargs="+", default=[0.1, 0.2, 0.5], help="fractions of observed pixels")
    parser.add_argument("--noise", type=float, nargs="+", default=[0.0], help="noise standard deviations")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("inpainting", arguments)
    for observed_fraction in arguments.kept:
        for sigma in arguments.noise:
            for index, x in enumerate(benchmark.read_images()):
                mask = generate_random_mask(x, observed_fraction, seed=index)
                operator = operators.inpainting(mask)
                y = operator.A(add_noise(x, sigma, seed=_NOISE_SEED_OFFSET + index))
                runners = {
                    method: benchmark.create_solver(operator, y, method=method, sigma=sigma)
                    for method in ("admm", "hqs", "ks")
                }
                runners["admm, sigma estimated"] = benchmark.create_solver(operator, y)
                runners |= peers.create_admm_ffdnet_runners(arguments, y, mask, sigma)
                runners["biharmonic"] = partial(_run_biharmonic, y, mask)
                benchmark.compare_methods(f"{observed_fraction:.0%} kept, noise {sigma:g}", x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
