"""Operators that have no fast path, solved with default settings and compared with their pseudo-inverse.

python benchmarks/other_operators.py DATA/test/set12 --first 4

The images are downsampled to 96 px.
"""

from collections.abc import Callable
from functools import partial

import harness
import numpy as np
import torch
from deepinv import physics
from deepinv.utils import TensorList
from torch import Tensor
from torch.nn import functional

from pnp_wne import simulation

# Height and width in pixels.
_IMAGE_SIZE = 96
_SIGMA = 0.01


def _attach_noise(operator: physics.Physics) -> physics.Physics:
    """Make `operator` add white noise to its output, and return it."""
    operator.set_noise_model(physics.GaussianNoise(_SIGMA))
    return operator


def _create_operator_factories(device: torch.device) -> dict[str, Callable[[], physics.Physics]]:
    """Map each case's name to a function that builds its operator, so that unselected operators are never built."""
    rng = np.random.default_rng(0)
    shape = (1, _IMAGE_SIZE, _IMAGE_SIZE)
    kernels = torch.tensor(np.stack([simulation.generate_motion_kernel(11, rng) for _ in range(2)])).float().to(device)
    # The space-varying blur changes linearly from one kernel at the left to the other at the right.
    ramp = torch.linspace(0, 1, _IMAGE_SIZE, device=device).expand(_IMAGE_SIZE, -1)
    kernel_weights = torch.stack([ramp, 1 - ramp])[None, None]

    def generate_inpainting(observed_fraction: float) -> physics.Inpainting:
        mask = torch.from_numpy(rng.random(shape) < observed_fraction).float()
        return physics.Inpainting(shape, mask, device=device)

    def build_blur() -> physics.BlurFFT:
        return physics.BlurFFT(shape, kernels[:1, None], device=device)

    return {
        "tomography, 30 angles": lambda: _attach_noise(
            physics.Tomography(30, _IMAGE_SIZE, normalize=True, device=device)
        ),
        "compressed sensing, 25%": lambda: _attach_noise(
            physics.CompressedSensing(_IMAGE_SIZE**2 // 4, shape, device=device)
        ),
        "space-varying blur": lambda: _attach_noise(
            physics.SpaceVaryingBlur(kernels[None, None], kernel_weights, "reflect", device=device)
        ),
        "blur, then 50% kept": lambda: _attach_noise(physics.compose(build_blur(), generate_inpainting(0.5))),
        # Each member of a stack has its own noise model.
        "blur stacked with 10% kept": lambda: physics.stack(
            _attach_noise(build_blur()), _attach_noise(generate_inpainting(0.1))
        ),
    }


def _run_pseudo_inverse(operator: physics.Physics, y: Tensor | TensorList) -> tuple[Tensor, int]:
    """Reconstruct `y` by deepinv's least-squares solver."""
    return operator.A_dagger(y), 0


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("other_operators", arguments)
    # deepinv draws its noise and its random matrices from the global generator.
    torch.manual_seed(0)
    for case, build_operator in _create_operator_factories(arguments.device).items():
        if not benchmark.is_selected(case, "default"):
            continue
        operator = build_operator()
        for image in benchmark.read_images():
            grayscale = image.mean(1, keepdim=True)
            x = functional.interpolate(grayscale, (_IMAGE_SIZE, _IMAGE_SIZE), mode="bicubic", antialias=True)
            y = operator(x)
            runners: dict[str, harness.Runner] = {
                "default": benchmark.create_solver(operator, y),
                "sigma given": benchmark.create_solver(operator, y, sigma=_SIGMA),
                "pseudo-inverse": partial(_run_pseudo_inverse, operator, y),
            }
            benchmark.compare_methods(case, x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
