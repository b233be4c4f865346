"""Restore JPEG files from their coefficients, against decoding them and against restoring the decoded pixels.

python benchmarks/jpeg.py DATA/test/classic5 --jpeg-quality 10 30
python benchmarks/jpeg.py DATA/test/mcmaster --jpeg-quality 15 95
python benchmarks/jpeg.py DATA/test/set3c --jpeg-quality 30 75 --task upscale    # also deblur
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from benchmark_data import add_noise, read_image
from PIL import Image
from torch import Tensor

from pnp_wne import operators, restore_file
from pnp_wne.restoration import Task

_UPSCALING_FACTOR = 2
_BLUR_STD = 1.6
_KERNEL_RADIUS = 5


def _restore_image(path: Path, task: Task, options: dict[str, Any]) -> tuple[Tensor, int]:
    """Run a command on a file, and read its 8-bit output."""
    output_path = path.with_name("restored.png")
    (result,) = restore_file(path, output_path, task, overwrite=True, **options).files
    return read_image(output_path), result.metrics[0].iterations or 0


def _read_decoded_image(path: Path) -> tuple[Tensor, int]:
    """Decode a file."""
    return read_image(path), 0


def _degrade_image(x: Tensor, task: str, directory: Path) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return the image to compress, the part of `x` that the command restores, and the command's options."""
    if task == "denoise":
        return x, x, {}
    if task == "upscale":
        downsampling = operators.downsampling(_UPSCALING_FACTOR)
        return downsampling.A(x), downsampling.crop(x), {"factor": _UPSCALING_FACTOR}
    profile = np.exp(-((np.arange(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1) / _BLUR_STD) ** 2) / 2)
    np.save(directory / "kernel.npy", np.outer(profile, profile))
    blur = operators.blur(np.outer(profile, profile))
    return blur.A(x), blur.crop(x), {"kernel": directory / "kernel.npy"}


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "--jpeg-quality", type=int, nargs="+", default=[10, 30], help="libjpeg's qualities; color is 4:2:0"
    )
    parser.add_argument("--task", choices=["denoise", "upscale", "deblur"], default="denoise")
    parser.add_argument("--noise", type=float, default=0, help="noise before the compression, in 8-bit levels")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark(f"jpeg_{arguments.task}", arguments)
    with tempfile.TemporaryDirectory() as directory:
        jpeg_path = Path(directory, "compressed.jpg")
        decoded_path = Path(directory, "decoded.png")
        for quality in arguments.jpeg_quality:
            for index, image in enumerate(benchmark.read_images()):
                degraded, truth, options = _degrade_image(image.cpu(), arguments.task, Path(directory))
                levels = add_noise(255 * degraded, arguments.noise, index).round().clamp(0, 255).byte()
                Image.fromarray(levels[0].permute(1, 2, 0).squeeze(2).numpy()).save(jpeg_path, quality=quality)
                with Image.open(jpeg_path) as decoded:
                    decoded.save(decoded_path)
                options["device"] = str(arguments.device)
                runners: dict[str, harness.Runner] = {
                    "from the coefficients": partial(_restore_image, jpeg_path, arguments.task, options),
                    "from the pixels": partial(_restore_image, decoded_path, arguments.task, options),
                }
                if arguments.task == "denoise":
                    runners["decoded"] = partial(_read_decoded_image, jpeg_path)
                benchmark.compare_methods(f"quality {quality}", truth, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
