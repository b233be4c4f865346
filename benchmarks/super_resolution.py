"""Super-resolution of bicubically downsampled 8-bit images, and demosaicing of those that are in color.

python benchmarks/super_resolution.py DATA/test/set12 --ffdnet DATA/peers
"""

from functools import partial

import deepinv
import harness
import peers
from torch import Tensor
from torch.nn import functional

from pnp_wne import operators

# DPIR cannot estimate the noise. Its data step treats all levels up to this one alike.
_DPIR_SIGMA = 0.01


def _resize_bicubic(image: Tensor, scale: float) -> Tensor:
    """Resize images (B, C, H, W) by the factor `scale`, with anti-aliasing."""
    return functional.interpolate(image, scale_factor=scale, mode="bicubic", antialias=True)


def _quantize_8_bit(image: Tensor) -> Tensor:
    """Round intensities to multiples of 1 / 255."""
    return image.mul(255).round() / 255


def _run_bicubic(y: Tensor, factor: int) -> tuple[Tensor, int]:
    """Upsample `y` by interpolation, as a baseline."""
    return _resize_bicubic(y, factor), 0


def _evaluate_super_resolution(benchmark: harness.Benchmark, image: Tensor, factor: int) -> None:
    """Compare the methods on `image` (1, C, H, W), cropped to a multiple of `factor` and downsampled by it."""
    x = image[..., : image.shape[2] // factor * factor, : image.shape[3] // factor * factor]
    y = _quantize_8_bit(_resize_bicubic(x, 1 / factor))
    runners: dict[str, harness.Runner] = {
        "default": benchmark.create_solver(operators.downsampling(factor), y),
        "bicubic": partial(_run_bicubic, y, factor),
    }
    # DPIR's closed-form data step requires a periodic operator, so its measurement is simulated with that operator.
    periodic_operator = deepinv.physics.Downsampling(x.shape[1:], "bicubic", factor, device=x.device)
    periodic_y = _quantize_8_bit(periodic_operator.A(x))
    runners |= peers.create_dpir_ffdnet_runners(benchmark.arguments, periodic_operator, periodic_y, _DPIR_SIGMA)
    benchmark.compare_methods(f"x{factor}", x, runners)


def _evaluate_demosaicing(benchmark: harness.Benchmark, x: Tensor) -> None:
    """Compare the methods on the Bayer mosaic of a color image (1, 3, H, W)."""
    operator = operators.demosaicing()
    runners = {"default": benchmark.create_solver(operator, operator.A(x))}
    dpir_operator = deepinv.physics.Demosaicing(x.shape[1:], device=x.device)
    runners |= peers.create_dpir_ffdnet_runners(benchmark.arguments, dpir_operator, dpir_operator.A(x), _DPIR_SIGMA)
    benchmark.compare_methods("demosaicing", x, runners)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--factors", type=int, nargs="+", default=[2, 3, 4], help="downsampling factors")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("super_resolution", arguments)
    for image in benchmark.read_images():
        for factor in arguments.factors:
            _evaluate_super_resolution(benchmark, image, factor)
        if image.shape[1] == 3:
            _evaluate_demosaicing(benchmark, image)
    benchmark.write_results()


if __name__ == "__main__":
    main()
