"""A microscopy workflow: train a prior from scratch on noisy pairs of 16-bit TIFFs, then denoise and inpaint with it.

python benchmarks/own_data.py DATA/test/set12 --train DATA/train/natural/bsds
"""

import tempfile
from pathlib import Path

import deepinv
import harness
import tifffile
from benchmark_data import add_noise, generate_random_mask, read_image

from pnp_wne import io, operators, train

_MAX_PAIR_COUNT = 150
_TRAINING_SIGMA = 10 / 255
# An intensity `v` in [0, 1] is stored as `_BLACK_LEVEL + _INTENSITY_RANGE * v`.
_BLACK_LEVEL = 8000
_INTENSITY_RANGE = 40000


def _write_noisy_pairs(source_directory: Path, output_directories: tuple[str, str]) -> None:
    """Write one independently noisy exposure of each image in `source_directory` to each output directory."""
    paths = io.list_files(source_directory, io.IMAGE_SUFFIXES)[:_MAX_PAIR_COUNT]
    for image_index, path in enumerate(paths):
        clean = read_image(path).mean((0, 1))
        for exposure_index, directory in enumerate(output_directories):
            noisy = add_noise(clean, _TRAINING_SIGMA, seed=2 * image_index + exposure_index)
            counts = (_BLACK_LEVEL + _INTENSITY_RANGE * noisy).round().clamp(0, 65535)
            tifffile.imwrite(Path(directory) / f"{image_index}.tif", counts.numpy().astype("uint16"))


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--train", type=Path, required=True, help="clean images, from which the noisy pairs are made")
    parser.add_argument("--minutes", type=float, default=4.0, help="the training time")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("own_data", arguments)
    with tempfile.TemporaryDirectory() as first_directory, tempfile.TemporaryDirectory() as second_directory:
        directories = (first_directory, second_directory)
        _write_noisy_pairs(arguments.train, directories)
        prior = train(pairs=directories, minutes=arguments.minutes, from_scratch=True, device=arguments.device)

    for index, x in enumerate(benchmark.read_images()):
        noisy = add_noise(x, 50 / 255, seed=index)
        denoising_runner = benchmark.create_solver(deepinv.physics.Denoising(), noisy, prior)
        benchmark.compare_methods("sigma 50", x, {"default": denoising_runner})

        mask = generate_random_mask(x, 0.1, seed=index)
        inpainting_runner = benchmark.create_solver(operators.inpainting(mask), x * mask, prior, sigma=0)
        benchmark.compare_methods("10% kept", x, {"default": inpainting_runner})
    benchmark.write_results()


if __name__ == "__main__":
    main()
