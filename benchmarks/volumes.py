"""Deconvolution and denoising of volumes with the noise estimated, compared with 3-D Richardson-Lucy.

python benchmarks/volumes.py DATA/test/volumes

The stacks `pollen` and `bars25` are blurred and then cropped, so that the scene continues beyond the border.
Richardson-Lucy is given the camera's gain and offset, treats the boundary as unknown, and is stopped at the iterate
that is closest to the truth. Its time is that of scikit-image's implementation for the same number of iterations,
extrapolated from the first few.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import deepinv
import harness
import numpy as np
import richardson_lucy
import tifffile
from scipy import signal
from skimage import restoration

from pnp_wne import operators
from pnp_wne.io import plots
from pnp_wne.simulation import FloatArray

# The camera outputs `_GAIN * photons + _OFFSET`, plus Gaussian read noise.
_GAIN = 2.3
_OFFSET = 100.0
_READ_STD = 3.0
_DECONVOLUTION_PEAK_PHOTONS = (30, 1000)
_DENOISING_PEAK_PHOTONS = 15

# Maximum lateral size of a scene in voxels, and the region of it that is observed after the blur.
_LATERAL_SIZE = 152
_OBSERVED_REGION = (slice(4, -4), slice(12, -12), slice(12, -12))
_TIMED_ITERATION_COUNT = 3


class _DeconvolutionVolumes(NamedTuple):
    """The volumes of one deconvolution case, in photons, each of shape (Z, Y, X)."""

    measurement: FloatArray
    richardson_lucy: FloatArray
    estimate: FloatArray
    truth: FloatArray


def _compute_psnr(x: FloatArray, truth: FloatArray) -> float:
    """Compute the PSNR in dB, with the maximum of `truth` as the peak."""
    return float(10 * np.log10(truth.max() ** 2 / ((x - truth) ** 2).mean()))


def _simulate_exposure(mean_photons: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Simulate the camera's integer output, as float32."""
    output = _GAIN * rng.poisson(mean_photons) + rng.normal(_OFFSET, _READ_STD, mean_photons.shape)
    return output.round().astype(np.float32)


def _convert_to_photons(camera_output: FloatArray) -> FloatArray:
    """Remove the camera's offset and gain."""
    return (camera_output - _OFFSET) / _GAIN


def _read_scene(path: Path) -> FloatArray:
    """Read a stack with square planes, and crop its lateral center."""
    stack = tifffile.imread(path).astype(float)
    start = max(0, (stack.shape[1] - _LATERAL_SIZE) // 2)
    return stack[:, start : start + _LATERAL_SIZE, start : start + _LATERAL_SIZE]


def _normalize_psf(psf: FloatArray) -> FloatArray:
    """Crop `psf` to odd lengths, whose center is the same in every convention, and scale it to sum to 1."""
    odd_psf = psf[tuple(slice(1 - length % 2, None) for length in psf.shape)]
    return odd_psf / float(odd_psf.sum())


def _evaluate_deconvolution(
    benchmark: harness.Benchmark,
    case: str,
    scene: FloatArray,
    psf: FloatArray,
    peak_photons: int,
    rng: np.random.Generator,
) -> _DeconvolutionVolumes:
    """Blur `scene` (Z, Y, X), simulate an exposure with a maximum of `peak_photons`, and score both methods."""
    blurred = signal.fftconvolve(scene, psf, "same")[_OBSERVED_REGION].clip(0)
    photons_per_unit = peak_photons / blurred.max()
    truth = photons_per_unit * scene[_OBSERVED_REGION]
    y = _simulate_exposure(photons_per_unit * blurred, rng)

    operator = operators.blur(psf, "ZYX")
    (x, call_count), seconds = harness.measure_seconds(lambda: benchmark.solve_problem(operator, y))
    estimate = _convert_to_photons(x)
    metrics = {"PSNR": _compute_psnr(estimate, truth), "calls": call_count, "seconds": seconds}
    benchmark.record_metrics(case, "default", metrics)

    photons = _convert_to_photons(y)
    peer_estimate, iteration_count = richardson_lucy.deconvolve_volume(psf, photons, _READ_STD / _GAIN, truth)
    float32_psf = psf.astype(np.float32)
    _, timed_seconds = harness.measure_seconds(
        lambda: restoration.richardson_lucy(y, float32_psf, _TIMED_ITERATION_COUNT, clip=False)
    )
    peer_metrics = {
        "PSNR": _compute_psnr(peer_estimate, truth),
        "calls": iteration_count,
        "seconds": timed_seconds * iteration_count / _TIMED_ITERATION_COUNT,
    }
    benchmark.record_metrics(case, "Richardson-Lucy", peer_metrics)
    return _DeconvolutionVolumes(measurement=photons, richardson_lucy=peer_estimate, estimate=estimate, truth=truth)


def _evaluate_denoising(benchmark: harness.Benchmark, case: str, scene: FloatArray, rng: np.random.Generator) -> None:
    """Simulate an exposure of `scene` (Z, Y, X), and denoise it both as a volume and as independent planes."""
    truth = _DENOISING_PEAK_PHOTONS * scene / scene.max()
    y = _simulate_exposure(truth, rng)
    for method, axes in (("default", "ZYX"), ("plane by plane", "IYX")):
        if benchmark.is_selected(case, method):
            runner = partial(benchmark.solve_problem, deepinv.physics.Denoising(), y, axes=axes)
            (x, _), seconds = harness.measure_seconds(runner)
            metrics = {"PSNR": _compute_psnr(_convert_to_photons(x), truth), "seconds": seconds}
            benchmark.record_metrics(case, method, metrics)


def _stack_sections(volume: FloatArray) -> FloatArray:
    """Stack the central XY section of a volume above its central XZ section, separated by two rows of zeros."""
    lateral_section = volume[len(volume) // 2]
    axial_section = volume[:, volume.shape[1] // 2]
    return np.vstack([lateral_section, np.zeros_like(lateral_section[:2]), axial_section])


def _plot_sections(volumes_by_title: dict[str, _DeconvolutionVolumes], path: Path) -> None:
    """Save a figure with one row for each scene and PSF. The reconstructions share the intensity range of the truth."""
    figure, panels = plots.create_panels(4, max(1, len(volumes_by_title)))
    for row, (title, volumes) in enumerate(volumes_by_title.items()):
        input_axes, *other_axes = panels[4 * row : 4 * row + 4]
        plots.show_image(input_axes, _stack_sections(volumes.measurement), title, (0, volumes.measurement.max()))
        others = {"Richardson-Lucy": volumes.richardson_lucy, "pnp_wne": volumes.estimate, "Truth": volumes.truth}
        for axes, (label, volume) in zip(other_axes, others.items(), strict=True):
            plots.show_image(axes, _stack_sections(volume), label, (0, volumes.truth.max()))
    plots.save_figure(figure, path)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    arguments = harness.create_parser(__doc__).parse_args()
    benchmark = harness.Benchmark("volumes", arguments)
    rng = np.random.default_rng(0)
    widefield_psf = tifffile.imread(arguments.data / "bars25_kernel.tif").astype(float)
    psfs = {
        "confocal": _normalize_psf(operators.psf(1.4, 0.52, (0.15, 0.07, 0.07), kind="confocal")),
        "widefield": _normalize_psf(widefield_psf / widefield_psf.sum()),
    }

    plotted_volumes = {}
    for scene_name in ("bars25_actual", "pollen"):
        scene = _read_scene(arguments.data / f"{scene_name}.tif")
        for psf_name, psf in psfs.items():
            title = f"{scene_name}, {psf_name}"
            for peak_photons in _DECONVOLUTION_PEAK_PHOTONS:
                case = f"{title}, peak {peak_photons}"
                if benchmark.is_selected(case, "default"):
                    plotted_volumes[title] = _evaluate_deconvolution(benchmark, case, scene, psf, peak_photons, rng)
        _evaluate_denoising(benchmark, f"{scene_name}, denoising at peak {_DENOISING_PEAK_PHOTONS}", scene, rng)
    benchmark.write_results()
    _plot_sections(plotted_volumes, benchmark.get_output_path(".png"))


if __name__ == "__main__":
    main()
