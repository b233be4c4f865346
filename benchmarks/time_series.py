"""Time series solved jointly, compared with separate frames and with BM4D.

python benchmarks/time_series.py DATA/test/set12 --kernel DATA/test/kernels/levin5.npy --first 4

Each image becomes a sequence that drifts and deforms. The noise is estimated, except by BM4D, which runs if the package
`bm4d` is installed. Times are CPU seconds per frame, so set OMP_NUM_THREADS=1.
"""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from deepinv.physics import Denoising, LinearPhysics
from scipy import ndimage

from pnp_wne import operators, simulation
from pnp_wne.simulation import FloatArray

_SIGMA = 25 / 255
_PHOTON_COUNT = 10
_BLUR_SIGMA = 0.02
# In pixels per frame.
_SLOW_SPEED = 0.5
_FAST_SPEED = 12
# The transient is a square of this width in pixels, and this height in units of sigma.
_TRANSIENT_WIDTH = 5
_TRANSIENT_HEIGHT = 5
# The region whose brightness varies in time is a square of this width.
_REGION_WIDTH = 24


class _Case(NamedTuple):
    """A measurement of the frames `truth`, shape (T, H, W)."""

    name: str
    truth: FloatArray
    operator: LinearPhysics
    y: FloatArray


def _add_noise(frames: FloatArray, sigma: float, rng: np.random.Generator) -> FloatArray:
    """Add white Gaussian noise."""
    return frames + sigma * rng.standard_normal(frames.shape)


def _generate_cases(
    image: FloatArray, slow: FloatArray, kernel: FloatArray, rng: np.random.Generator
) -> Iterator[_Case]:
    """Yield the measurements of `slow`, a slowly moving sequence of `image`, and of sequences that must not lose."""
    yield _Case("slow motion, Gaussian noise", slow, Denoising(), _add_noise(slow, _SIGMA, rng))
    yield _Case("slow motion, photons", slow, Denoising(), rng.poisson(_PHOTON_COUNT * slow) / _PHOTON_COUNT)
    blurred = _add_noise(ndimage.convolve(slow, kernel[None]), _BLUR_SIGMA, rng)
    yield _Case("slow motion, blur", slow, operators.blur(kernel), blurred)

    frame_count, height, width = slow.shape
    corners = rng.integers(np.subtract(image.shape, (height, width)) + 1, size=(frame_count, 2))
    crops = [image[top : top + height, left : left + width] for top, left in corners]
    sequences = {
        "fast motion": simulation.generate_moving_sequence(image, (height, width), frame_count, _FAST_SPEED, rng),
        "unrelated frames": np.stack([np.rot90(crop, index) for index, crop in enumerate(crops)]),
        "scene cut": np.concatenate([slow[: frame_count // 2], np.rot90(slow[frame_count // 2 :], axes=(1, 2))]),
    }
    for name, frames in sequences.items():
        yield _Case(name, frames, Denoising(), _add_noise(frames, _SIGMA, rng))


def _solve_frames(benchmark: harness.Benchmark, operator: LinearPhysics, y: FloatArray, temporal: bool = True) -> Any:
    """Reconstruct the (T, H, W) frames `y`."""
    return benchmark.solve_problem(operator, y.astype(np.float32), axes="TYX", temporal=temporal)[0]


def _run_bm4d(case: _Case) -> Any:
    """Denoise the frames as a volume; photon counts after the Anscombe transform."""
    import bm4d

    if "photons" not in case.name:
        return bm4d.bm4d(case.y, _SIGMA)
    stabilized = bm4d.bm4d(2 * np.sqrt(_PHOTON_COUNT * case.y + 3 / 8), 1.0)
    return ((stabilized / 2) ** 2 - 1 / 8) / _PHOTON_COUNT


def _evaluate_case(benchmark: harness.Benchmark, case: _Case) -> None:
    """Record the PSNR and the time of each selected method."""
    methods = {
        "separate frames": partial(_solve_frames, benchmark, case.operator, case.y, temporal=False),
        "default": partial(_solve_frames, benchmark, case.operator, case.y),
    }
    if case.name.endswith(("noise", "photons")) and importlib.util.find_spec("bm4d") is not None:
        methods["BM4D"] = partial(_run_bm4d, case)
    for name, method in methods.items():
        if benchmark.is_selected(case.name, name):
            x, seconds = harness.measure_cpu_seconds(method)
            psnr = -10 * np.log10(np.mean((x - case.truth) ** 2))
            benchmark.record_metrics(case.name, name, {"PSNR": psnr, "CPU seconds": seconds / len(x)})


def _measure_changes(benchmark: harness.Benchmark, frames: FloatArray, rng: np.random.Generator) -> None:
    """Record how a transient of one frame, and the time course of a region under bleaching, are reproduced."""
    middle, row, column = np.array(frames.shape) // 2
    y = _add_noise(frames, _SIGMA, rng)
    square = np.s_[:, row : row + _TRANSIENT_WIDTH, column : column + _TRANSIENT_WIDTH]
    with_transient = y.copy()
    with_transient[square][middle] += _TRANSIENT_HEIGHT * _SIGMA
    change = _solve_frames(benchmark, Denoising(), with_transient) - _solve_frames(benchmark, Denoising(), y)
    response = change[square].mean((1, 2)) / (_TRANSIENT_HEIGHT * _SIGMA)
    benchmark.record_metrics("transient", "default", {"kept": response[middle], "leaked": abs(response[middle + 1])})

    times = np.arange(len(frames))[:, None, None]
    varying = (0.2 + frames) * 0.95**times
    region = np.s_[:, :_REGION_WIDTH, :_REGION_WIDTH]
    varying[region] *= 1 + 0.3 * np.exp(-(times - middle) / 2) * (times >= middle)
    x = _solve_frames(benchmark, Denoising(), _add_noise(varying, _SIGMA, rng))
    error = abs(x[region].mean((1, 2)) / varying[region].mean((1, 2)) - 1).max()
    benchmark.record_metrics("time course", "default", {"error": error})


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--kernel", type=Path, help="a blur kernel in a .npy file (default: a random motion blur)")
    parser.add_argument("--size", type=int, default=128, help="the height and width of a frame")
    parser.add_argument("--frames", type=int, default=12, help="the number of frames")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("time_series", arguments)
    rng = np.random.default_rng(0)
    kernel = simulation.generate_motion_kernel(9, rng) if arguments.kernel is None else np.load(arguments.kernel)

    for index, batch in enumerate(benchmark.read_images()):
        image = batch[0].mean(0).double().numpy(force=True)
        slow = simulation.generate_moving_sequence(image, (arguments.size,) * 2, arguments.frames, _SLOW_SPEED, rng)
        for case in _generate_cases(image, slow, kernel, rng):
            if index == 0 and benchmark.is_selected(case.name, "default"):
                # This loads the prior.
                _solve_frames(benchmark, case.operator, case.y[:1])
            _evaluate_case(benchmark, case)
        if benchmark.is_selected("transient", "default"):
            _measure_changes(benchmark, slow, rng)
    benchmark.write_results()


if __name__ == "__main__":
    main()
