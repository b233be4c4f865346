"""Denoising and deblurring under spatially correlated noise, with its spectrum estimated and specified.

python benchmarks/correlated_noise.py DATA/test/set12

The central 128 px of each image get noise of RMS 0.06, or of 0.02 after a Gaussian blur of standard deviation 1.5.
"""

from functools import partial

import deepinv
import harness
import numpy as np
import torch
from robustness_cases import draw_banding, draw_filtered_noise

from pnp_wne import operators, simulation

_SIZE = 128
_NOISE_GENERATORS = {
    "Gaussian filter 0.7": partial(draw_filtered_noise, simulation.build_gaussian_kernel(0.7)),
    "Gaussian filter 1.2": partial(draw_filtered_noise, simulation.build_gaussian_kernel(1.2)),
    "row offsets": partial(draw_banding, 1),
    "line of 5 px": partial(draw_filtered_noise, np.ones((1, 5))),
}


def _return_input(y: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Stand for a method that changes nothing."""
    return y, 0


def main() -> None:
    """Run the benchmark that the command line specifies."""
    benchmark = harness.Benchmark("correlated_noise", harness.create_parser(__doc__).parse_args())
    blur = operators.blur(simulation.build_gaussian_kernel(1.5))
    for index, image in enumerate(benchmark.read_images()):
        size = min(_SIZE, *image.shape[2:])
        top, left = ((length - size) // 2 for length in image.shape[2:])
        x = image[..., top : top + size, left : left + size]
        problems = {"denoising": (deepinv.physics.Denoising(), x, 0.06), "deblurring": (blur, blur.crop(x), 0.02)}
        for task, (operator, truth, sigma) in problems.items():
            for noise_name, draw_noise in _NOISE_GENERATORS.items():
                noise, spectrum = draw_noise((*truth.shape[2:], truth.shape[1]), np.random.default_rng(index))
                y = operator.A(x) + sigma * torch.from_numpy(noise).permute(2, 0, 1).to(x)
                model = operators.CorrelatedNoise(sigma**2 * spectrum)
                runners: dict[str, harness.Runner] = {
                    "input": partial(_return_input, y),
                    "estimated": benchmark.create_solver(operator, y),
                    "specified": benchmark.create_solver(operator, y, sigma=model),
                }
                benchmark.compare_methods(f"{task}, {noise_name}", truth, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
