"""Reconstruction of raw MRI data, compared with GRAPPA, and with BART and SigPy at their best regularization weights.

python benchmarks/mri.py DATA/test/mri --slices DATA/train/mri

BART is the program `bart`; SigPy and pygrappa are installed by `pip install '.[benchmarks]'`. A method whose software
is missing is skipped, with a message. Times include the estimation of coil maps.

The PSNR is that of the magnitude inside the head. The reference is the root sum of squares of the fully sampled data,
and its maximum is the peak. A peer's weight is searched in factors of 2 until both neighbors score lower. The spiral's
reference is gridded from all arms and has arbitrary units, so in that case each image is scaled to fit it.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import harness
import mri_peers
import numpy as np
import torch
from benchmark_data import read_held_out_slices
from benchmark_metrics import Metrics
from mri_transforms import (
    Array,
    compute_adjoint_nufft,
    compute_fft,
    compute_ifft,
    compute_nufft,
    compute_root_sum_of_squares,
)
from scipy import ndimage
from torch import Tensor

from pnp_wne import io, operators, simulation
from pnp_wne.simulation import BoolArray

# The head is where the reference exceeds this fraction of its maximum.
_HEAD_THRESHOLD = 0.1
# Number of fully sampled central columns.
_CALIBRATION_WIDTH = 24
_NOISE_SCAN_SAMPLE_COUNT = 2000
_RADIAL_SPOKE_COUNT = 40
_SPIRAL_IMAGE_SHAPE = (384, 384)
# Every third arm of the spiral is used, scaled to this maximum magnitude.
_SPIRAL_ARM_STRIDE = 3
_SPIRAL_PEAK_MAGNITUDE = 30
# Added intensity of the simulated lesion, as a fraction of the peak.
_LESION_CONTRAST = 0.15

# The search for a peer's regularization weight. The bounds are exclusive.
_INITIAL_WEIGHT = 0.002
_MIN_WEIGHT = 1e-7
_MAX_WEIGHT = 10

type Method = Callable[[], Array]
"""Returns a real or complex image, shape (H, W)."""

type RegularizedMethod = Callable[[float], Array]
"""Returns the image for a given regularization weight."""


@dataclass(frozen=True)
class _Case:
    """One measurement and the methods that reconstruct it.

    Attributes:
        name: The name of the case.
        reference: The magnitude image to score against, shape (H, W).
        methods: Methods without a parameter, by name.
        regularized_methods: Methods whose regularization weight must be searched, by name.
        has_arbitrary_scale: Whether the reference's units differ from those of the data.
    """

    name: str
    reference: Array
    methods: dict[str, Method]
    regularized_methods: dict[str, RegularizedMethod] = field(default_factory=dict)
    has_arbitrary_scale: bool = False


def _read_normalized_kspace(path: Path) -> Array:
    """Read the first slice of a fully sampled scan, (coils, H, W), scaled so that its image has a maximum of 1."""
    kspace = next(io.read_kspace(path)).kspace
    return np.asarray(kspace / compute_root_sum_of_squares(compute_ifft(kspace)).max())


def _build_line_mask(kspace: Array, acceleration: int) -> BoolArray:
    """Build the mask (H, W) of equispaced columns and the calibration region, for `kspace` (coils, H, W)."""
    return simulation.build_line_mask((kspace.shape[1], kspace.shape[2]), acceleration, _CALIBRATION_WIDTH)


def _undersample_kspace(kspace: Array, acceleration: int) -> Array:
    """Zero the columns of `kspace` (coils, H, W) that an equispaced acquisition skips."""
    return np.asarray(kspace * _build_line_mask(kspace, acceleration))


class _CaseGenerator:
    """Simulates the measurements. They draw from one generator, so their order determines the random numbers."""

    def __init__(self, benchmark: harness.Benchmark) -> None:
        self._benchmark = benchmark
        self._directory: Path = benchmark.arguments.data
        self._rng = np.random.default_rng(0)
        self._full_kspace = _read_normalized_kspace(self._directory / "espirit_brain_8ch_full.cfl")
        self._coil_images = compute_ifft(self._full_kspace)
        self._reference = compute_root_sum_of_squares(self._coil_images)

    def generate_cases(self) -> Iterator[_Case]:
        """Yield every case, whether or not `--only` selects it."""
        yield from self._generate_acceleration_cases()
        yield self._create_single_coil_case()
        yield self._create_correlated_noise_case()
        yield self._create_reduced_field_of_view_case()
        yield self._create_radial_case()
        yield self._create_spiral_case()
        if self._benchmark.arguments.slices is not None:
            yield from self._generate_simulated_coil_cases()

    def measure_lesion_contrast(self) -> float:
        """Measure the fraction of a 3 x 3 pixel lesion's contrast that a reconstruction at acceleration 4 retains."""
        row = self._reference.shape[0] // 3
        column = self._reference.shape[1] // 3
        lesion = np.zeros_like(self._reference)
        lesion[row - 1 : row + 2, column - 1 : column + 2] = _LESION_CONTRAST

        def reconstruct_magnitude(coil_images: Array) -> Array:
            reconstruct_image = self._create_solver(_undersample_kspace(compute_fft(coil_images), 4))
            return np.asarray(np.abs(reconstruct_image()))

        with_lesion = reconstruct_magnitude(self._coil_images * (1 + lesion / self._reference))
        without_lesion = reconstruct_magnitude(self._coil_images)
        return float((with_lesion - without_lesion)[lesion > 0].mean() / _LESION_CONTRAST)

    def _draw_complex_noise(self, shape: tuple[int, ...]) -> Array:
        """Draw white noise whose real and imaginary parts each have unit variance."""
        return self._rng.standard_normal(shape) + 1j * self._rng.standard_normal(shape)

    def _create_solver(
        self, kspace: Array, sigma: float | operators.CoilCovariance | None = None, **operator_options: Any
    ) -> Method:
        """Defer the construction of `operators.mri` and the call of `solve`, so that both are timed."""
        y = kspace.astype(np.complex64)

        def reconstruct_image() -> Array:
            x, _ = self._benchmark.solve_problem(operators.mri(y, **operator_options), y, sigma=sigma)
            return np.asarray(x)

        return reconstruct_image

    def _create_cartesian_case(self, name: str, reference: Array, kspace: Array) -> _Case:
        """Compare the default method with SigPy and BART on zero-filled `kspace` (coils, H, W)."""
        return _Case(
            name=name,
            reference=reference,
            methods={"default": self._create_solver(kspace)},
            regularized_methods={
                "SigPy": partial(mri_peers.run_cartesian_l1_wavelet, kspace.astype(np.complex64)),
                "BART": partial(mri_peers.run_bart, kspace),
            },
        )

    def _generate_acceleration_cases(self) -> Iterator[_Case]:
        """Yield the 8-coil scan with equispaced and with random sampling, at accelerations 2 to 8."""
        for acceleration in range(2, 9):
            kspace = _undersample_kspace(self._full_kspace, acceleration)
            yield self._create_cartesian_case(f"8 coils, 1 line in {acceleration}", self._reference, kspace)
            mask = simulation.generate_kspace_mask(
                self._reference.shape, 1 / acceleration, _CALIBRATION_WIDTH, sample_columns=False, rng=self._rng
            )
            kspace = self._full_kspace * mask
            yield self._create_cartesian_case(f"8 coils, random, 1 in {acceleration}", self._reference, kspace)

    def _create_single_coil_case(self) -> _Case:
        """Undersample a real single-coil scan."""
        full_kspace = _read_normalized_kspace(self._directory / "larson_sag_t1_1ch.mat")
        reference = compute_root_sum_of_squares(compute_ifft(full_kspace))
        return self._create_cartesian_case("1 coil, 1 line in 4", reference, _undersample_kspace(full_kspace, 4))

    def _estimate_scan_covariance(self) -> Array:
        """Estimate the covariance (coils, coils) of the noise that the 8-coil scan already contains."""
        shape = self._reference.shape
        row_frequency, column_frequency = (np.indices(shape).T / shape - 0.5).T
        radial_frequency = torch.from_numpy(np.hypot(row_frequency, column_frequency).ravel())
        samples = torch.from_numpy(self._full_kspace.reshape(len(self._full_kspace), -1))
        return operators.estimate_coil_covariance(samples, radial_frequency).numpy()

    def _create_correlated_noise_case(self) -> _Case:
        """Add noise with the measured covariance of a defective coil array, and specify it in four ways."""
        defective_covariance = np.load(self._directory / "coil_covariances.npz")["broken"]
        median_variance = np.median(defective_covariance.diagonal().real)
        mixing = 0.01 * np.linalg.cholesky(defective_covariance / median_variance)
        added_noise = np.tensordot(mixing, self._draw_complex_noise(self._full_kspace.shape), 1)
        kspace = _undersample_kspace(self._full_kspace + added_noise, 4)

        scan_covariance = self._estimate_scan_covariance()
        total_covariance = mixing @ mixing.conj().T + scan_covariance
        noise_scan_shape = (len(mixing), _NOISE_SCAN_SAMPLE_COUNT)
        noise_scan = mixing @ self._draw_complex_noise(noise_scan_shape)
        noise_scan = noise_scan + np.linalg.cholesky(scan_covariance) @ self._draw_complex_noise(noise_scan_shape)

        # The method that assumes white noise gets the maps of the data without the added noise.
        rms_sigma = float(np.sqrt(total_covariance.diagonal().real.mean()))
        clean_maps = operators.mri(_undersample_kspace(self._full_kspace, 4)).coil_maps[0]
        return _Case(
            name="a broken coil array",
            reference=self._reference,
            methods={
                "default": self._create_solver(kspace),
                "with a noise scan": self._create_solver(kspace, noise=noise_scan),
                "true covariance": self._create_solver(kspace, sigma=operators.CoilCovariance(total_covariance)),
                "taken for white": self._create_solver(kspace, sigma=rms_sigma, maps=clean_maps),
            },
        )

    def _create_reduced_field_of_view_case(self) -> _Case:
        """Alias the coil images into two thirds of their width, which one set of coil maps cannot represent."""
        full_width = self._reference.shape[1]
        reduced_width = 2 * full_width // 3
        aliased_columns = (np.arange(full_width) - full_width // 6) % reduced_width
        column_sums = [self._coil_images[..., aliased_columns == column].sum(2) for column in range(reduced_width)]
        aliased_images = np.stack(column_sums, axis=2)
        kspace = _undersample_kspace(compute_fft(aliased_images), 2)
        return _Case(
            name="67% field of view, 1 line in 2",
            reference=compute_root_sum_of_squares(aliased_images),
            methods={
                "default": self._create_solver(kspace),
                "GRAPPA": partial(mri_peers.run_grappa, kspace, _CALIBRATION_WIDTH),
            },
        )

    def _create_radial_case(self) -> _Case:
        """Resample the 8-coil scan on radial spokes."""
        shape = self._reference.shape
        trajectory = simulation.build_trajectory(shape, _RADIAL_SPOKE_COUNT / max(shape))
        kspace = compute_nufft(self._coil_images, trajectory).astype(np.complex64)
        return _Case(
            name=f"{_RADIAL_SPOKE_COUNT} radial spokes",
            reference=self._reference,
            methods={"default": self._create_solver(kspace, trajectory=trajectory, size=shape)},
            regularized_methods={"SigPy": partial(mri_peers.run_non_cartesian_l1_wavelet, kspace, trajectory, shape)},
        )

    def _create_spiral_case(self) -> _Case:
        """Use a third of the arms of a real spiral scan."""
        shape = _SPIRAL_IMAGE_SHAPE
        # `k` is complex, in cycles per pixel, and `w` is the density compensation. Both have shape (samples, arms).
        arrays = np.load(self._directory / "spiral_8ch.npz")
        full_trajectory = shape[0] * np.stack([arrays["k"].real, arrays["k"].imag], axis=2)
        full_kspace = arrays["data"].transpose(2, 0, 1)
        gridded_images = compute_adjoint_nufft(full_kspace * arrays["w"], full_trajectory, shape)

        trajectory = full_trajectory[:, ::_SPIRAL_ARM_STRIDE]
        kspace = full_kspace[..., ::_SPIRAL_ARM_STRIDE] / np.abs(full_kspace).max() * _SPIRAL_PEAK_MAGNITUDE
        kspace = kspace.astype(np.complex64)
        return _Case(
            name="spiral, 20 of 60 arms",
            reference=compute_root_sum_of_squares(gridded_images),
            methods={"default": self._create_solver(kspace, trajectory=trajectory, size=shape)},
            regularized_methods={
                "SigPy": partial(mri_peers.run_non_cartesian_l1_wavelet, kspace, trajectory, shape),
                "CG-SENSE": partial(mri_peers.run_cg_sense, kspace, trajectory, shape),
            },
            has_arbitrary_scale=True,
        )

    def _generate_simulated_coil_cases(self) -> Iterator[_Case]:
        """Yield held-out magnitude images with a simulated phase, coils and noise. Peers run only with 16 coils."""
        arguments = self._benchmark.arguments
        for magnitude in read_held_out_slices(arguments.slices)[: arguments.first]:
            shape = (magnitude.shape[0], magnitude.shape[1])
            for coil_count, sigma in ((16, 0.001), (8, 0.01), (32, 0.01)):
                phase = np.exp(1j * simulation.generate_smooth_field(shape, 2, self._rng))
                coil_images = simulation.generate_coil_maps(coil_count, shape, self._rng) * magnitude * phase
                full_kspace = compute_fft(coil_images) + sigma * self._draw_complex_noise(coil_images.shape)
                kspace = _undersample_kspace(full_kspace, 4)
                name = f"{coil_count} simulated coils, noise {sigma}"
                if coil_count == 16:
                    yield self._create_cartesian_case(name, magnitude, kspace)
                else:
                    yield _Case(name=name, reference=magnitude, methods={"default": self._create_solver(kspace)})


def _compute_head_psnr(x: Tensor, truth: Tensor) -> Metrics:
    """Compute the PSNR of a magnitude image (1, 1, H, W) inside the head, for a peak of 1."""
    reference = truth[0, 0].numpy()
    is_tissue = reference > _HEAD_THRESHOLD * reference.max()
    head_mask = ndimage.binary_fill_holes(ndimage.binary_closing(is_tissue, iterations=3))
    mean_squared_error = (x - truth)[0, 0, head_mask].square().mean()
    return {"PSNR": float(-10 * mean_squared_error.log10())}


def _normalize_image(case: _Case, magnitude: Array) -> Tensor:
    """Convert an image (H, W) to a tensor (1, 1, H, W) in units of the maximum of the case's reference."""
    return torch.from_numpy(magnitude / case.reference.max()).float()[None, None]


def _run_method(case: _Case, method: Method) -> tuple[Tensor, int]:
    """Run `method` and normalize its magnitude, after a least-squares fit of its scale if the case requires one."""
    magnitude = np.abs(method())
    if case.has_arbitrary_scale:
        is_tissue = case.reference > _HEAD_THRESHOLD * case.reference.max()
        scale = (magnitude * case.reference)[is_tissue].sum() / (magnitude**2)[is_tissue].sum()
        magnitude = scale * magnitude
    return _normalize_image(case, magnitude), 0


def _search_best_weight(case: _Case, method: RegularizedMethod) -> float:
    """Find a regularization weight whose PSNR is at least that of half and of twice the weight, by hill climbing."""
    truth = _normalize_image(case, case.reference)
    psnr_by_weight: dict[float, float] = {}
    best_weight = _INITIAL_WEIGHT
    while True:
        candidates = (best_weight, best_weight / 2, best_weight * 2)
        untested = [
            weight for weight in candidates if weight not in psnr_by_weight and _MIN_WEIGHT < weight < _MAX_WEIGHT
        ]
        if not untested:
            return best_weight
        for weight in untested:
            x, _ = _run_method(case, partial(method, weight))
            psnr_by_weight[weight] = _compute_head_psnr(x, truth)["PSNR"]
        best_weight = max(psnr_by_weight, key=lambda weight: psnr_by_weight[weight])


def _evaluate_case(benchmark: harness.Benchmark, case: _Case, skipped_methods: set[str]) -> None:
    """Compare the case's selected methods, except those named in `skipped_methods`."""
    methods = {name: method for name, method in case.methods.items() if name not in skipped_methods}
    for name, regularized_method in case.regularized_methods.items():
        if name not in skipped_methods and benchmark.is_selected(case.name, name):
            methods[name] = partial(regularized_method, _search_best_weight(case, regularized_method))
    runners = {name: partial(_run_method, case, method) for name, method in methods.items()}
    benchmark.compare_methods(case.name, _normalize_image(case, case.reference), runners, _compute_head_psnr)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--slices", type=Path, help="the directory of magnitude slices, for the simulated coils")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("mri", arguments)

    unavailable_methods = mri_peers.find_unavailable_methods()
    for method, reason in unavailable_methods.items():
        print(f"Skipping {method}: {reason}.", file=sys.stderr)

    generator = _CaseGenerator(benchmark)
    for case in generator.generate_cases():
        _evaluate_case(benchmark, case, set(unavailable_methods))
    if not arguments.only or "lesion" in arguments.only:
        print(f"A lesion retains {generator.measure_lesion_contrast():.0%} of its contrast.", file=sys.stderr)
    benchmark.write_results()


if __name__ == "__main__":
    main()
