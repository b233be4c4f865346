"""Phase retrieval: prDeep's coded diffraction protocol, and whether the doubts report the failures of random problems.

python benchmarks/phase_retrieval.py DATA/test/phase_retrieval/prdeep6.npz
python benchmarks/phase_retrieval.py DATA/test/phase_retrieval/prdeep6.npz --random 50
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import harness
import numpy as np
import torch
from deepinv.physics import PhaseRetrieval, Ptychography, RandomPhaseRetrieval, StructuredRandomPhaseRetrieval
from deepinv.physics.phase_retrieval import build_probe, generate_shifts
from torch import Tensor
from torch.nn import functional

from pnp_wne import ReconstructionWarning, solve
from pnp_wne.simulation import build_coded_diffraction, build_fourier_magnitudes, simulate_intensities

_PATTERN_COUNT = 4
_PROJECTION_STEP_COUNT = 50
_RANDOM_PROBLEM_SIZE = 32
# A result has failed if its RMS error exceeds this fraction of that of the best constant image.
_MAX_RELATIVE_ERROR = 0.5


class RandomProblem(NamedTuple):
    """A simulated problem.

    Attributes:
        description: The operator, the object and the noise.
        physics: The operator.
        x: The complex object, shape (1, 1, H, W).
        y: The noisy intensities.
    """

    description: str
    physics: PhaseRetrieval
    x: Tensor
    y: Tensor


def _run_alternating_projections(physics: PhaseRetrieval, y: Tensor) -> tuple[Tensor, int]:
    """Alternate between the measured amplitudes and the real images, from a constant, for unit-modulus masks."""
    x = y.mean().sqrt().expand(1, 1, *y.shape[2:])
    for _ in range(_PROJECTION_STEP_COUNT):
        x = physics.B_adjoint(y.sqrt() * physics.B.A(x).sgn()).real / y.shape[1]
    return x, 0


def _draw_operator(rng: np.random.Generator) -> tuple[str, PhaseRetrieval]:
    """Draw one of four kinds of operator, with between about 0.05 and 16 measurements for each pixel."""
    size = _RANDOM_PROBLEM_SIZE
    shape = (1, size, size)
    match rng.integers(4):
        case 0:
            ratio = float(np.exp(rng.uniform(np.log(0.05), np.log(8))))
            count = int(np.ceil(ratio))
            return f"{ratio:.2f} patterns", build_coded_diffraction(
                shape[1:], count, rng, measured_fraction=ratio / count
            )
        case 1:
            ratio = float(np.exp(rng.uniform(np.log(0.1), np.log(3))))
            return f"Gaussian matrix of {ratio:.2f} rows a pixel", RandomPhaseRetrieval(round(ratio * size**2), shape)
        case 2:
            layer_count = int(rng.choice([0, 1, 2, 2]))
            if layer_count == 0:
                return "Fourier magnitudes", build_fourier_magnitudes(shape[1:], (2 * size, 2 * size))
            length = int(rng.choice([16, 32, 44, 64]))
            physics = StructuredRandomPhaseRetrieval(shape, (1, length, length), layer_count)
            return f"{layer_count:g} layers to {length} px", physics
        case _:
            count = int(rng.choice([4, 9, 16]))
            radius = int(rng.choice([10, 13, 16]))
            shifts = generate_shifts(shape, n_img=count, fov=21)
            physics = Ptychography(shape, probe=build_probe(shape, probe_radius=radius), shifts=shifts)
            return f"ptychography, {count} probes of radius {radius}", physics


def draw_problem(images: Sequence[Tensor], seed: int) -> RandomProblem:
    """Draw an operator, a real, phase-only or complex object from `images` in [0, 1], and a level of shot noise."""
    rng = np.random.default_rng(seed)
    # deepinv's operators draw from the global generator.
    torch.manual_seed(seed)
    operator_name, physics = _draw_operator(rng)
    first, second = (
        functional.adaptive_avg_pool2d(images[int(index)], _RANDOM_PROBLEM_SIZE)
        for index in rng.permutation(len(images))[:2]
    )
    objects = {
        "real": first + 0j,
        "phase-only": torch.exp(1j * torch.pi * first),
        "complex": (0.2 + first) * torch.exp(1j * rng.uniform(1, 10) * second),
    }
    object_name = str(rng.choice(list(objects), p=[0.5, 0.25, 0.25]))
    intensity = physics.A(objects[object_name])
    noise_level = float(rng.choice([0, 0.03, 0.1, 0.3]))
    y = simulate_intensities(intensity, noise_level * float(intensity[intensity > 0].mean().sqrt()), rng)
    return RandomProblem(f"{operator_name}; {object_name}; noise {noise_level:g}", physics, objects[object_name], y)


def compute_relative_error(estimate: Tensor, truth: Tensor) -> float:
    """Divide the RMS error, at the best global phase, by the standard deviation of `truth`."""
    aligned = estimate * (estimate.conj() * truth).sum().sgn()
    return float((aligned - truth).norm() / (truth - truth.mean()).norm())


def run_random_problems(benchmark: harness.Benchmark, images: Sequence[Tensor], count: int) -> None:
    """Record the error of each problem, in one row for each combination of failure and doubt."""
    for seed in range(count):
        problem = draw_problem(images, seed)
        with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):
            result = solve(problem.physics, problem.y, device=benchmark.arguments.device)
        error = compute_relative_error(result.x, problem.x)
        print(f"{problem.description}: error {error:.2f}, doubts {result.doubts[0]}", flush=True)
        outcome = "failed" if error > _MAX_RELATIVE_ERROR else "succeeded"
        benchmark.record_metrics(outcome, "doubt" if result.doubts[0] else "no doubt", {"relative error": error})
    for (outcome, doubt), row in sorted(benchmark.rows.items()):
        print(f"{outcome}, {doubt}: {len(row)} of {count}")


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--alpha", type=float, nargs="+", default=[9, 27, 81], help="noise levels, in 8-bit levels")
    parser.add_argument("--random", type=int, help="solve this many random problems instead")
    arguments = parser.parse_args()
    benchmark = harness.Benchmark("phase_retrieval_doubts" if arguments.random else "phase_retrieval", arguments)
    with np.load(arguments.data) as archive:
        images = [torch.from_numpy(archive[name]).float()[None, None] / 255 for name in archive][: arguments.first]
    if arguments.random:
        run_random_problems(benchmark, images, arguments.random)
    for alpha in () if arguments.random else arguments.alpha:
        for index, x in enumerate(images):
            rng = np.random.default_rng(index)
            physics = build_coded_diffraction(x.shape[2:], _PATTERN_COUNT, rng)
            y = simulate_intensities(physics.A(x), alpha / 255, rng)
            runners: dict[str, harness.Runner] = {
                "solve, noise estimated": benchmark.create_solver(physics, y),
                "alternating projections": partial(_run_alternating_projections, physics, y),
            }
            benchmark.compare_methods(f"alpha {alpha:g}", x, runners)
    benchmark.write_results()


if __name__ == "__main__":
    main()
