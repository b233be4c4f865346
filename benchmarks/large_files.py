"""Run time and peak memory of the command line on large files, and on smaller ones for comparison. Linux only.

python benchmarks/large_files.py DATA/test/set3c/butterfly.png

The image is upscaled to 12 megapixels for the inpainting case. The stacks are simulated. Times exclude the start-up,
which is measured on a 16 x 16 image.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import command_line
import harness
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from pnp_wne import simulation
from pnp_wne.simulation import FloatArray

# All sizes are in pixels.
_FRAME_COUNTS = (200, 2000)
_FRAME_SIZE = 128
_PLANE_COUNT = 64
_PLANE_SIZES = (324, 1024)
# (width, height), and the (x, y) vertices of the scratch, in Pillow's order.
_PHOTOGRAPH_SIZE = (4000, 3000)
_SCRATCH_VERTICES = [(500, 700), (1500, 1300), (2600, 1500)]
_SCRATCH_WIDTH = 5


class _Case(NamedTuple):
    """A command whose input files exist, with the number of pixels that it processes."""

    name: str
    pixel_count: int
    command: str


def _write_stack(path: Path, mean_counts: FloatArray, page_count: int, size: int, axes: str) -> None:
    """Write an ImageJ TIFF of Poisson counts page by page, tiling `mean_counts` to (page_count, size, size)."""
    rng = np.random.default_rng(0)
    tile_count = math.ceil(size / mean_counts.shape[1])

    def generate_pages() -> Iterator[NDArray[np.uint16]]:
        for index in range(page_count):
            tiled = np.tile(mean_counts[index % len(mean_counts)], (tile_count, tile_count))
            yield rng.poisson(tiled[:size, :size]).astype(np.uint16)

    tifffile.imwrite(
        path,
        generate_pages(),
        shape=(page_count, size, size),
        dtype=np.uint16,
        imagej=True,
        resolution=(12, 12),
        metadata={"axes": axes, "spacing": 0.2, "unit": "um"},
    )


def _write_scratched_photograph(source: Path, directory: Path) -> None:
    """Write the upscaled image `source` as `input.jpg`, and the mask of a scratch as `mask.png`."""
    with Image.open(source) as image:
        image.convert("RGB").resize(_PHOTOGRAPH_SIZE).save(directory / "input.jpg", quality=95)
    mask = Image.new("1", _PHOTOGRAPH_SIZE, 1)
    ImageDraw.Draw(mask).line(_SCRATCH_VERTICES, fill=0, width=_SCRATCH_WIDTH)
    mask.save(directory / "mask.png")


def _generate_cases(benchmark: harness.Benchmark, directory: Path) -> Iterator[_Case]:
    """Write the input files of each selected case to `directory`, replacing the previous case's, and yield it."""
    specimen = simulation.generate_specimen((_PLANE_COUNT, _FRAME_SIZE, _FRAME_SIZE), 2, np.random.default_rng(6))
    mean_counts = 5 + 300 * ndimage.gaussian_filter(specimen, 1.2, mode="wrap")

    for frame_count in _FRAME_COUNTS:
        name = f"{frame_count} frames of {_FRAME_SIZE} px"
        if benchmark.is_selected(name, "default"):
            _write_stack(directory / "input.tif", mean_counts, frame_count, _FRAME_SIZE, "TYX")
            yield _Case(name=name, pixel_count=frame_count * _FRAME_SIZE**2, command="denoise input.tif -o output.tif")

    for size in _PLANE_SIZES:
        name = f"{_PLANE_COUNT} planes of {size} px"
        if benchmark.is_selected(name, "default"):
            _write_stack(directory / "input.tif", mean_counts, _PLANE_COUNT, size, "ZYX")
            optics = "--psf confocal --na 1.4 --wavelength 520"
            command = f"deblur input.tif {optics} --max-iter {benchmark.arguments.max_iter} -o output.tif"
            yield _Case(name=name, pixel_count=_PLANE_COUNT * size**2, command=command)

    name = "a scratch in 12 megapixels"
    if benchmark.is_selected(name, "default"):
        _write_scratched_photograph(benchmark.arguments.data, directory)
        command = "inpaint input.jpg --mask mask.png -o output.jpg"
        yield _Case(name=name, pixel_count=math.prod(_PHOTOGRAPH_SIZE), command=command)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--max-iter", type=int, default=200, help="the iteration limit for the volumes, which are slow")
    benchmark = harness.Benchmark("large_files", parser.parse_args())
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def measure_command(command: str) -> command_line.ResourceUsage:
            return command_line.run_command(command.split(), directory)

        np.save(directory / "tiny.npy", np.random.default_rng(0).random((16, 16)))
        startup_seconds = min(measure_command("denoise tiny.npy -o tiny.tif").seconds for _ in range(2))
        for case in _generate_cases(benchmark, directory):
            usage = measure_command(case.command)
            seconds = usage.seconds - startup_seconds
            metrics = {
                "seconds": seconds,
                "microseconds a pixel": 1e6 * seconds / case.pixel_count,
                "peak GiB": usage.peak_memory_gib,
            }
            benchmark.record_metrics(case.name, "default", metrics)
    benchmark.write_results()


if __name__ == "__main__":
    main()
