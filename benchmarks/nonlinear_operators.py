"""A blur with a saturating response, against inverting the response by hand; and linear operators as a plain Physics.

python benchmarks/nonlinear_operators.py DATA/test/set12 --first 4
"""

from collections.abc import Callable
from typing import NamedTuple

import harness
import torch
from benchmark_data import add_noise, generate_random_mask
from deepinv.physics import BlurFFT, Downsampling, Inpainting, LinearPhysics, Physics
from torch import Tensor

_CROP_SIZE = 128
_NOISE_LEVEL = 0.01
_BLUR_STD = 1.6
_KERNEL_RADIUS = 6
# Noise can exceed the range of a response, where its inverse is infinite.
_MAX_RESPONSE = 0.995


class Response(NamedTuple):
    """A pointwise function and its inverse."""

    apply: Callable[[Tensor], Tensor]
    invert: Callable[[Tensor], Tensor]


_RESPONSES = {
    "tanh(2 u)": Response(lambda u: (2 * u).tanh(), lambda v: v.clamp(max=_MAX_RESPONSE).atanh() / 2),
    "1 - exp(-2 u)": Response(lambda u: -(-2 * u).expm1(), lambda v: -(-v.clamp(max=_MAX_RESPONSE)).log1p() / 2),
    "u^0.45": Response(lambda u: u.relu() ** 0.45, lambda v: v.relu() ** (1 / 0.45)),
}


def _build_linear_operators(x: Tensor, seed: int) -> dict[str, LinearPhysics]:
    """Build a Gaussian blur, a downsampling and a random mask for the image `x`."""
    profile = torch.exp(-((torch.arange(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1) / _BLUR_STD) ** 2) / 2)
    kernel = torch.outer(profile, profile) / profile.sum() ** 2
    shape = tuple(x.shape[1:])
    return {
        "blur": BlurFFT(shape, kernel[None, None], device=x.device),
        "downsampling": Downsampling(shape, filter="bicubic", factor=2, device=x.device),
        "inpainting": Inpainting(shape, mask=generate_random_mask(x, 0.5, seed).to(x), device=x.device),
    }


def _compose_response(physics: LinearPhysics, response: Response) -> Physics:
    """Return the operator that applies `physics` and then `response`."""
    return Physics(A=lambda x: response.apply(physics.A(x)))


def main() -> None:
    """Run the benchmark that the command line specifies."""
    benchmark = harness.Benchmark("nonlinear_operators", harness.create_parser(__doc__).parse_args())
    for index, image in enumerate(benchmark.read_images()):
        top, left = ((length - _CROP_SIZE) // 2 for length in image.shape[2:])
        x = image[..., top : top + _CROP_SIZE, left : left + _CROP_SIZE]
        linear_operators = _build_linear_operators(x, index)
        for name, linear in linear_operators.items():
            y = add_noise(linear.A(x), _NOISE_LEVEL, index)
            runners = {
                "LinearPhysics": benchmark.create_solver(linear, y),
                "plain Physics": benchmark.create_solver(Physics(A=linear.A), y),
            }
            benchmark.compare_methods(name, x, runners)
        blur = linear_operators["blur"]
        for name, response in _RESPONSES.items():
            physics = _compose_response(blur, response)
            y = add_noise(physics.A(x), _NOISE_LEVEL, index)
            runners = {
                "response inverted by hand": benchmark.create_solver(blur, response.invert(y)),
                "plain Physics": benchmark.create_solver(physics, y),
            }
            benchmark.compare_methods(f"blur, then {name}", x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
