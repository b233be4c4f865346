"""CT of simulated and real scans, compared with svmbir, algotom and filtered back-projection (FBP).

python benchmarks/tomography.py DATA/test/set12 --first 1 --scans DATA/test/ct --peer-python VENV/bin/python

The images are projected by deepinv's `Tomography`; "generic path" solves them with that projector itself. `--scans`
adds clinical slices, simulated by a ray-driven projector on a twice finer grid, and three real scans. The peers run in
the interpreter `--peer-python`, which must have the `benchmarks` extra. `CPU seconds` is process time; set
OMP_NUM_THREADS=1 to compare it with the peers.
"""

import itertools
import math
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import harness
import numpy as np
import torch
from benchmark_data import add_noise
from benchmark_metrics import Metrics, compute_psnr_and_ssim
from deepinv import physics
from numpy.typing import NDArray
from scipy import ndimage
from skimage import transform
from torch import Tensor
from torch.nn import functional

from pnp_wne import io, operators, sample
from pnp_wne.simulation import simulate_projections

_IMAGE_SIZE = 256
_ANGLE_COUNT = 180
_TOOTH_ANGLE_STRIDE = 6
# The clinical slices are 0 at -1024 HU and 1 at 1024 HU, where the attenuation is 0.04 per mm, in pixels of 1.5 mm.
_CLINICAL_RADIUS = 126
_CLINICAL_NOISE = 0.25
_ATTENUATION_PER_PIXEL = 0.06
_PHOTON_COUNT = 1e4
_GAIN_ERROR = 0.01
_DEAD_COLUMNS = [70, 150]
# The offsets of the rotation axis, as fractions of the detector.
_AXIS_OFFSETS = (-0.1, -0.037, 0.0013, 0.0059, 0.1)
_REAL_SCAN_NAMES = ("dendrite_raw", "stripes")


class _ClinicalCase(NamedTuple):
    """A simulated acquisition: `view_count` views over `span` degrees, with photon noise or Gaussian noise."""

    name: str
    view_count: int
    span: float = 180
    has_photon_noise: bool = False
    has_detector_errors: bool = False
    source_distance: float | None = None
    has_peer: bool = False


_CLINICAL_CASES = (
    _ClinicalCase("clinical, 30 angles", 30, has_peer=True),
    _ClinicalCase("clinical, 60 angles", 60, has_peer=True),
    _ClinicalCase("clinical, 1e4 photons", 180, has_photon_noise=True, has_peer=True),
    _ClinicalCase("clinical, 1e4 photons, faulty detector", 180, has_photon_noise=True, has_detector_errors=True),
    _ClinicalCase("clinical, 120 angles over 120 degrees", 120, span=120),
    _ClinicalCase("clinical, 60 fan-beam angles", 60, span=360, source_distance=1000),
)


def _compare_methods(
    benchmark: harness.Benchmark, case: str, truth: Tensor, runners: dict[str, harness.Runner]
) -> None:
    """Call `Benchmark.compare_methods`, and add the process time of each method's last run."""
    durations: dict[str, float] = {}

    def run_method(method: str) -> tuple[Tensor, int]:
        start_time = time.process_time()
        output = runners[method]()
        durations[method] = time.process_time() - start_time
        return output

    benchmark.compare_methods(case, truth, {method: partial(run_method, method) for method in runners})
    for method, seconds in durations.items():
        benchmark.rows[case, method][-1]["CPU seconds"] = seconds


def _run_peer(benchmark: harness.Benchmark, name: str, **inputs: Any) -> dict[str, NDArray[Any]]:
    """Run a function of `tomography_peers.py` in the peers' interpreter."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, "input.npz"), Path(directory, "output.npz")]
        np.savez(paths[0], **inputs)
        script = Path(__file__).with_name("tomography_peers.py")
        subprocess.run([benchmark.arguments.peer_python, script, name, *paths], check=True)
        return dict(np.load(paths[1]))


def _has_peer(benchmark: harness.Benchmark, case: str, name: str) -> bool:
    """Test whether the peer `name` is available and selected for `case`."""
    return benchmark.arguments.peer_python is not None and benchmark.is_selected(case, name)


def _run_fbp(sinogram: NDArray[Any], angles: NDArray[Any]) -> tuple[Tensor, int]:
    """Reconstruct `sinogram`, shape (angles, detector), with scikit-image."""
    return torch.from_numpy(transform.iradon(sinogram.T, np.degrees(angles))).float()[None, None], 0


def _evaluate_deepinv(benchmark: harness.Benchmark, image: Tensor, seed: int) -> None:
    """Compare the methods on a square crop of the first channel of `image` (1, C, H, W), at each noise level."""
    size = min(_IMAGE_SIZE, *image.shape[2:])
    x = image[:, :1, :size, :size]
    cases = {f"noise {sigma:g}": sigma for sigma in benchmark.arguments.noise}
    if not any(itertools.starmap(benchmark.is_selected, itertools.product(cases, ("default", "generic path", "FBP")))):
        return
    operator = physics.Tomography(_ANGLE_COUNT, size, normalize=True, device=benchmark.arguments.device)
    for case, sigma in cases.items():
        y = add_noise(operator.A(x), sigma, seed)
        runners: dict[str, harness.Runner] = {
            "default": benchmark.create_solver(operator, y),
            "generic path": benchmark.create_solver(
                physics.LinearPhysics(A=operator.A, A_adjoint=operator.A_adjoint), y
            ),
            "FBP": partial(lambda sinogram: (operator.A_dagger(sinogram, fbp=True), 0), y),
        }
        _compare_methods(benchmark, case, x, runners)


def _read_clinical_slices(benchmark: harness.Benchmark) -> Tensor:
    """Read the slices at twice the resolution of their reconstructions, shape (slices, 512, 512)."""
    hounsfield = np.load(benchmark.arguments.scans / "clinical_slices.npz")["hounsfield"]
    coordinates = (torch.arange(2 * _IMAGE_SIZE) - 0.5) / 2 - _IMAGE_SIZE // 2
    is_inside = coordinates.hypot(coordinates[:, None]) <= _CLINICAL_RADIUS
    return (torch.from_numpy(hounsfield) / 2048 + 0.5).clamp(0, 1) * is_inside


def _simulate_counts(line_integrals: Tensor, has_detector_errors: bool, seed: int) -> NDArray[np.float32]:
    """Draw the photon counts of `line_integrals` in pixel lengths."""
    means = _PHOTON_COUNT * np.exp(-_ATTENUATION_PER_PIXEL * line_integrals.numpy())
    if has_detector_errors:
        means *= 1 + _GAIN_ERROR * np.random.default_rng([seed, 1]).standard_normal(_IMAGE_SIZE)
        means[:, _DEAD_COLUMNS] = 0
    counts: NDArray[np.float32] = np.random.default_rng(seed).poisson(means).astype(np.float32)
    return counts


def _evaluate_clinical_case(benchmark: harness.Benchmark, slices: Tensor, case: _ClinicalCase) -> None:
    """Compare the methods on each of `slices`."""
    if not any(benchmark.is_selected(case.name, method) for method in ("default", "FBP", "svmbir", "sample")):
        return
    angles = np.radians(np.arange(case.view_count) * case.span / case.view_count)
    spacing = _ATTENUATION_PER_PIXEL if case.has_photon_noise else 1.0
    flat = _PHOTON_COUNT if case.has_photon_noise else None
    operator = operators.tomography(
        angles, _IMAGE_SIZE, flat=flat, detector_spacing=spacing, source_distance=case.source_distance
    )
    truths = functional.avg_pool2d(slices[:, None], 2).split(1)
    sinograms = []
    for seed, (image, truth) in enumerate(zip(slices, truths, strict=True)):
        clean = simulate_projections(
            image, torch.from_numpy(angles), _IMAGE_SIZE, source_distance=case.source_distance or math.inf
        )
        if case.has_photon_noise:
            y = torch.from_numpy(_simulate_counts(clean, case.has_detector_errors, seed))[None, None]
            sinograms.append(-np.log(y[0, 0].numpy().clip(0.5) / _PHOTON_COUNT))
        else:
            y = add_noise(clean[None, None], _CLINICAL_NOISE, seed)
            sinograms.append(y[0, 0].numpy())
        runners: dict[str, harness.Runner] = {"default": benchmark.create_solver(operator, y)}
        if case.source_distance is None:
            runners["FBP"] = partial(_run_fbp, sinograms[-1] / spacing, angles)
        _compare_methods(benchmark, case.name, truth, runners)
        if seed == 0 and case.has_peer and benchmark.is_selected(case.name, "sample"):
            samples = sample(operator, y, n=8, device=benchmark.arguments.device)
            ratio = float(samples.std.square().mean().sqrt() / (samples.mean - truth).square().mean().sqrt())
            benchmark.record_metrics(
                case.name, "sample", compute_psnr_and_ssim(samples.mean, truth) | {"std / error": ratio}
            )

    if case.has_peer and _has_peer(benchmark, case.name, "svmbir"):
        weight_type = "transmission" if case.has_photon_noise else "unweighted"
        first_truth = spacing * truths[0][0, 0].numpy()
        output = _run_peer(
            benchmark, "svmbir", sinograms=sinograms, angles=angles, first_truth=first_truth, weight_type=weight_type
        )
        for image, truth, seconds in zip(output["images"], truths, output["seconds"], strict=True):
            metrics = compute_psnr_and_ssim(torch.from_numpy(image / spacing)[None, None], truth)
            benchmark.record_metrics(
                case.name, "svmbir", metrics | {"CPU seconds": seconds, "snr_db": float(output["snr_db"])}
            )


def _estimate_center(operator: operators.Projection, y: NDArray[Any]) -> float:
    """Return the center of rotation that `solve` would use for the sinogram `y`."""
    return operators.calibrate_scan(operator, torch.from_numpy(y)[None, None]).geometry.center


def _evaluate_center(benchmark: harness.Benchmark, slices: Tensor) -> None:
    """Measure the largest error of the estimated center. The offsets also truncate the slices."""
    for view_count in (30, 180):
        case = f"center, {view_count} angles"
        if not benchmark.is_selected(case, "default"):
            continue
        angles = torch.arange(view_count) * math.pi / view_count
        operator = operators.tomography(angles, _IMAGE_SIZE, flat=_PHOTON_COUNT)
        errors = []
        for seed, (image, offset) in enumerate(zip(itertools.cycle(slices), _AXIS_OFFSETS * 2, strict=False)):
            center = _IMAGE_SIZE * (0.5 + offset * (-1) ** (seed // len(_AXIS_OFFSETS)))
            counts = _simulate_counts(simulate_projections(image, angles, _IMAGE_SIZE, center=center), True, seed)
            errors.append(abs(_estimate_center(operator, counts) - center))
        benchmark.record_metrics(case, "default", {"largest error": max(errors)})


def _evaluate_scaling(benchmark: harness.Benchmark, image: Tensor) -> None:
    """Time an enlarged slice at equal angles per pixel. Only the time matters, so the solver's projector simulates."""
    for size in (_IMAGE_SIZE, 8 * _IMAGE_SIZE):
        case = f"scaling, {size} px"
        if benchmark.is_selected(case, "default"):
            x = functional.interpolate(image[None, None], size, mode="bilinear", antialias=True)
            view_count = _ANGLE_COUNT * size // _IMAGE_SIZE
            operator = operators.tomography(np.arange(view_count) * np.pi / view_count, size)
            y = add_noise(operator.A(x), _CLINICAL_NOISE * size / _IMAGE_SIZE, 0)
            _compare_methods(benchmark, case, x, {"default": benchmark.create_solver(operator, y)})
            benchmark.rows[case, "default"][-1]["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _evaluate_tooth(benchmark: harness.Benchmark) -> None:
    """Solve every 6th angle of the raw counts, binned in pairs, and score against the FBP of all angles."""
    case = "tooth, every 6th angle"
    if not any(benchmark.is_selected(case, method) for method in ("default", "FBP")):
        return
    with h5py.File(benchmark.arguments.scans / "tooth.h5") as file:
        counts, flats, darks = (
            file[f"exchange/{name}"][:, :1].reshape(-1, 1, 320, 2).sum(3)
            for name in ("data", "data_white", "data_dark")
        )
        angles = np.radians(file["exchange/theta"][()])
    counts = counts[:, 0]
    detector_count = counts.shape[1]
    center = _estimate_center(operators.tomography(angles, detector_count, flat=flats, dark=darks), counts)
    line_integrals = -np.log((counts - darks.mean(0)) / (flats.mean(0) - darks.mean(0)))
    centered = ndimage.shift(line_integrals, (0, detector_count // 2 - center), mode="nearest")
    reference = _run_fbp(centered, angles)[0].relu()
    peak = float(reference.max())

    views = slice(None, None, _TOOTH_ANGLE_STRIDE)
    operator = operators.tomography(angles[views], detector_count, flat=flats, dark=darks, detector_spacing=peak)
    runners: dict[str, harness.Runner] = {
        "default": benchmark.create_solver(operator, torch.from_numpy(counts[views])[None, None]),
        "FBP": partial(_run_fbp, centered[views] / peak, angles[views]),
    }
    _compare_methods(benchmark, case, reference / peak, runners)


def _measure_artifacts(image: NDArray[Any]) -> Metrics:
    """Measure the noise and the rings of a slice without a reference, in percent of its 99th percentile.

    The noise is the robust scale of the difference from a 5 x 5 median. The rings are the RMS, over the radii and four
    quadrants, of the median along each arc, after the removal of what is wider than 31 px.
    """
    radius = int(0.45 * len(image))
    scale = np.percentile(ndimage.gaussian_filter(image, 2), 99) / 100
    inner = image[len(image) // 4 : -len(image) // 4, len(image) // 4 : -len(image) // 4]
    polar = transform.warp_polar(image, (len(image) // 2,) * 2, radius=radius, output_shape=(720, radius), order=1)
    arcs = np.median(polar.reshape(4, -1, radius), 1)
    rings = (arcs - ndimage.median_filter(arcs, (1, 31), mode="nearest"))[:, radius // 20 :]
    return {
        "noise": 1.4826 * np.median(np.abs(inner - ndimage.median_filter(inner, 5))) / scale,
        "rings": np.sqrt(np.mean(rings**2)) / scale,
    }


def _read_real_scan(path: Path) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Read the first row of a scan: the counts above the dark level, the flat field likewise, and the angles."""
    scan = np.load(path)
    if "transmission" in scan:
        return scan["transmission"].astype(np.float32), np.full(1280, 1e4), np.radians(0.4 * np.arange(450))
    angles = np.radians(scan["angles_degrees"] - scan["angles_degrees"][0])
    return scan["counts"][:, 0] - scan["dark"][0], scan["flat"][0] - scan["dark"][0], angles


def _iterate_real_results(benchmark: harness.Benchmark, name: str) -> Iterator[tuple[str, NDArray[Any], Metrics]]:
    """Yield each selected method with its slice of the scan `name`, its center of rotation and its time."""
    counts, flat, angles = _read_real_scan(benchmark.arguments.scans / f"{name}.npz")
    counts = transform.downscale_local_mean(counts, (1, benchmark.arguments.binning))
    flat = transform.downscale_local_mean(flat, benchmark.arguments.binning)
    if benchmark.is_selected(name, "default"):
        operator = operators.tomography(angles, counts.shape[1], flat=flat, circle=True)
        start_time = time.process_time()
        image, _ = benchmark.solve_problem(operator, counts)
        seconds = time.process_time() - start_time
        yield "default", image, {"center": _estimate_center(operator, counts), "CPU seconds": seconds}
    if _has_peer(benchmark, name, "algotom"):
        output = _run_peer(benchmark, "algotom", transmission=(counts / flat).astype(np.float32), angles=angles)
        yield "algotom", output["image"], {"center": float(output["center"]), "CPU seconds": float(output["seconds"])}


def _evaluate_real_scan(benchmark: harness.Benchmark, name: str) -> None:
    """Measure the artifacts of each method, and write its slice for viewing."""
    for method, image, metrics in _iterate_real_results(benchmark, name):
        benchmark.record_metrics(name, method, _measure_artifacts(image) | metrics)
        io.write_pages(benchmark.get_output_path(f".{name}.{method}.tif"), [io.Page(image)], [np.dtype(np.float32)])


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--scans", type=Path, help="the directory of the clinical slices and the real scans")
    parser.add_argument("--binning", type=int, default=1, help="average this many columns of the unscored real scans")
    parser.add_argument("--peer-python", type=Path, help="an interpreter with svmbir and algotom")
    parser.add_argument(
        "--noise",
        type=float,
        nargs="+",
        default=[0.002, 0.01],
        help="noise standard deviations, for an operator of unit norm",
    )
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("tomography", arguments)
    for index, image in enumerate(benchmark.read_images()):
        _evaluate_deepinv(benchmark, image, seed=index)
    if arguments.scans is not None:
        slices = _read_clinical_slices(benchmark)
        _evaluate_scaling(benchmark, slices[0])
        for case in _CLINICAL_CASES:
            _evaluate_clinical_case(benchmark, slices, case)
        _evaluate_center(benchmark, slices)
        _evaluate_tooth(benchmark)
        for name in _REAL_SCAN_NAMES:
            _evaluate_real_scan(benchmark, name)
    benchmark.write_results()


if __name__ == "__main__":
    main()
