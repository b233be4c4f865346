"""User-defined operators, as a plain `LinearPhysics` or as a subclass, compared with the equivalent built-in operator.

python benchmarks/own_operators.py DATA/test/set3c

The images are cropped to 128 px, and sigma is estimated.
"""

import copy
from collections.abc import Iterator

import harness
import numpy as np
import torch
from benchmark_data import add_noise, generate_random_mask
from benchmark_metrics import compute_psnr
from deepinv import physics
from torch import Tensor

from pnp_wne import simulation

# Maximum height and width in pixels.
_IMAGE_SIZE = 128
_SIGMA = 0.01


def _generate_cases(image: Tensor) -> Iterator[tuple[str, physics.LinearPhysics, Tensor]]:
    """Yield each case's name, its built-in operator, and `image` (1, C, H, W) with that operator's channels."""
    rng = np.random.default_rng(0)
    grayscale = image.mean(1, keepdim=True)
    shape = (image.shape[2], image.shape[3])
    kernel = torch.from_numpy(simulation.generate_motion_kernel(15, rng)).float()[None, None]
    mask = generate_random_mask(grayscale, 0.2, seed=0).float()[None]
    yield "20% kept", physics.Inpainting((1, *shape), mask), grayscale
    yield "mosaic", physics.Demosaicing((3, *shape)), image.expand(-1, 3, -1, -1)
    yield "periodic blur", physics.BlurFFT((1, *shape), kernel), grayscale
    yield "valid blur", physics.Blur(kernel, "valid"), grayscale
    yield "downsampling", physics.Downsampling((1, *shape), "bicubic", 2), grayscale

    phase = torch.linspace(0, 2, shape[1]).to(grayscale)
    complex_image = torch.cat([grayscale * phase.cos(), grayscale * phase.sin()], 1)
    line_mask = torch.from_numpy(simulation.build_line_mask(shape, acceleration=4, calibration_width=16))
    yield "MRI, 1 coil", physics.MRI(line_mask.float(), img_size=shape), complex_image
    coil_maps = torch.from_numpy(simulation.generate_coil_maps(8, shape, rng))
    yield "MRI, 8 coils", physics.MultiCoilMRI(line_mask.float(), coil_maps, img_size=shape), complex_image


def _wrap_as_linear_physics(operator: physics.LinearPhysics) -> physics.LinearPhysics:
    """Hide everything about `operator` except its forward and adjoint functions."""
    return physics.LinearPhysics(A=lambda x, **_: operator.A(x), A_adjoint=lambda y, **_: operator.A_adjoint(y))


def _copy_as_subclass(operator: physics.LinearPhysics) -> physics.LinearPhysics:
    """Copy `operator` as an instance of an empty subclass of its class."""
    instance = copy.copy(operator)
    instance.__class__ = type("UserOperator", (type(operator),), {})
    return instance


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("own_operators", arguments)
    for index, image in enumerate(benchmark.read_images()):
        for case, operator, x in _generate_cases(image[..., :_IMAGE_SIZE, :_IMAGE_SIZE]):
            y = add_noise(operator.to(x.device).A(x), _SIGMA, seed=index)
            runners = {
                "built in": benchmark.create_solver(operator, y),
                "subclass": benchmark.create_solver(_copy_as_subclass(operator), y),
                "plain": benchmark.create_solver(_wrap_as_linear_physics(operator), y),
            }
            benchmark.compare_methods(case, x, runners, compute_psnr)
    benchmark.write_results()


if __name__ == "__main__":
    main()
