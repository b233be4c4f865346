r"""Calibration of the posterior standard deviation from `sample` against the actual error of the posterior mean.

python benchmarks/uncertainty.py DATA/test/set12 --first 7 --kspace DATA/test/mri/espirit_brain_8ch_full.cfl \
    --slices DATA/train/mri --specimens DATA/test/real_noise/BPAE*mean*

The column `spread over error` is the RMS standard deviation divided by the RMS error, which is 1 if they are
calibrated. The figure plots one against the other.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import torch
from benchmark_data import add_noise, read_held_out_slices, read_image
from deepinv import physics
from deepinv.utils import MRIMixin
from scipy.stats import spearmanr
from torch import Tensor

from pnp_wne import diagnostics, io, operators, sample, simulation
from pnp_wne.io import plots

_SIGMA = 0.01
_PEAK_PHOTONS = 50
# Full width at half maximum of the Airy pattern, and maximum height and width of a specimen, in pixels.
_PSF_FWHM = 3.5
_SPECIMEN_SIZE = 256
# MRI is scored where the magnitude exceeds this fraction of its maximum.
_HEAD_THRESHOLD = 0.1
# Number of equally populated bins in the calibration plot.
_BIN_COUNT = 15


class _Case(NamedTuple):
    """A problem with its truth (1, C, H, W), and the mask of scored pixels of that shape. `sigma=None` is estimated."""

    name: str
    operator: physics.Physics
    y: Tensor
    sigma: float | None
    truth: Tensor
    scored_mask: Tensor


def _generate_photograph_cases(benchmark: harness.Benchmark, rng: np.random.Generator) -> Iterator[_Case]:
    """Yield an inpainting case, which is scored on the missing pixels, and a deblurring case for each image."""
    for index, x in enumerate(benchmark.read_images()):
        mask = torch.from_numpy(rng.random(x.shape[-2:]) < 0.2).to(x.device)
        yield _Case(
            name="inpainting, 20% kept",
            operator=operators.inpainting(mask),
            y=x * mask,
            sigma=0.0,
            truth=x,
            scored_mask=~mask.expand_as(x),
        )
        blur = operators.blur(simulation.generate_motion_kernel(19, rng)).to(x.device)
        truth = blur.crop(x)
        yield _Case(
            name="deblurring",
            operator=blur,
            y=add_noise(blur.A(x), _SIGMA, seed=index),
            sigma=_SIGMA,
            truth=truth,
            scored_mask=torch.ones_like(truth).bool(),
        )


def _simulate_fluorescence_case(path: Path, device: torch.device, rng: np.random.Generator) -> _Case:
    """Blur the specimen in `path` by an Airy pattern, and add Poisson noise."""
    x = read_image(path).mean(1, keepdim=True)[..., :_SPECIMEN_SIZE, :_SPECIMEN_SIZE].to(device)
    x = (x - x.min()) / (x.max() - x.min())
    blur = operators.blur(simulation.build_airy_kernel(_PSF_FWHM)).to(device)
    counts = rng.poisson(_PEAK_PHOTONS * blur.A(x).relu().cpu())
    y = torch.from_numpy(counts / _PEAK_PHOTONS).to(x)
    return _Case(
        name=f"deblurring, {_PEAK_PHOTONS} photons",
        operator=blur,
        y=y,
        sigma=None,
        truth=blur.crop(x),
        scored_mask=torch.ones_like(y).bool(),
    )


def _create_mri_case(name: str, measured_kspace: Tensor, reference_kspace: Tensor, coil_maps: Tensor) -> _Case:
    """Undersample `measured_kspace` (1, 2, coils, H, W) by a factor of 4.

    The truth is `reference_kspace` combined with the same `coil_maps`, since the maps determine the image's phase.
    """
    truth = operators.mri(reference_kspace, maps=coil_maps).A_adjoint(reference_kspace)
    magnitude = truth.norm(dim=1, keepdim=True)
    peak = magnitude.max()
    shape = (measured_kspace.shape[-2], measured_kspace.shape[-1])
    line_mask = torch.from_numpy(simulation.build_line_mask(shape, acceleration=4, calibration_width=24))
    y = measured_kspace * line_mask / peak
    return _Case(
        name=name,
        operator=operators.mri(y, maps=coil_maps),
        y=y,
        sigma=None,
        truth=truth / peak,
        scored_mask=(magnitude > _HEAD_THRESHOLD * peak).expand_as(truth),
    )


def _generate_simulated_mri_cases(directory: Path, rng: np.random.Generator) -> Iterator[_Case]:
    """Yield the held-out magnitude slices in `directory`, with a simulated phase, 8 coils and noise."""
    for magnitude in read_held_out_slices(directory):
        shape = (magnitude.shape[0], magnitude.shape[1])
        image = magnitude * np.exp(1j * simulation.generate_smooth_field(shape, 2, rng))
        coil_maps = torch.from_numpy(simulation.generate_coil_maps(8, shape, rng))
        x = MRIMixin.from_torch_complex(torch.from_numpy(image).to(coil_maps)[None])
        kspace = physics.MultiCoilMRI(coil_maps=coil_maps, img_size=shape).A(x)
        yield _create_mri_case("MRI, simulated", add_noise(kspace, _SIGMA, seed=0), kspace, coil_maps)


def _read_real_mri_case(path: Path) -> _Case:
    """Undersample the first slice of the fully sampled scan in `path`."""
    complex_kspace = next(io.read_kspace(path)).kspace
    kspace = MRIMixin.from_torch_complex(torch.from_numpy(complex_kspace)[None])
    coil_maps = operators.mri(kspace).coil_maps.reshape(-1, *complex_kspace.shape)[0]
    return _create_mri_case("MRI, real", kspace, kspace, coil_maps)


def _generate_cases(benchmark: harness.Benchmark) -> Iterator[_Case]:
    """Yield every case whose data the command line supplies."""
    arguments = benchmark.arguments
    rng = np.random.default_rng(0)
    yield from _generate_photograph_cases(benchmark, rng)
    for path in arguments.specimens:
        yield _simulate_fluorescence_case(path, arguments.device, rng)
    if arguments.slices is not None:
        yield from _generate_simulated_mri_cases(arguments.slices, rng)
    if arguments.kspace is not None:
        yield _read_real_mri_case(arguments.kspace)


def _evaluate_case(benchmark: harness.Benchmark, case: _Case) -> Tensor:
    """Sample and score one case. Return the standard deviation and absolute error of its scored pixels, (2, pixels)."""
    arguments = benchmark.arguments
    posterior = sample(
        case.operator,
        case.y,
        arguments.denoiser,
        n=arguments.n,
        sigma=case.sigma,
        device=arguments.device,
    )
    std = posterior.std[case.scored_mask].cpu()
    error = (posterior.mean - case.truth)[case.scored_mask].abs().cpu()
    metrics = {
        "PSNR of one": float(diagnostics.psnr(posterior.samples[0], case.truth)),
        "PSNR of the mean": float(diagnostics.psnr(posterior.mean, case.truth)),
        "rank correlation": spearmanr(std, error).statistic,
        "spread over error": float(std.norm() / error.norm()),
    }
    benchmark.record_metrics(case.name, "sample", metrics)
    return torch.stack([std, error])


def _plot_calibration(pixels_by_case: dict[str, list[Tensor]], path: Path) -> None:
    """Save a plot of RMS error against RMS standard deviation for each case, with pixels binned by the latter."""
    figure, panels = plots.create_panels(len(pixels_by_case))
    for axes, (name, image_pixels) in zip(panels, pixels_by_case.items(), strict=True):
        std, error = torch.cat(image_pixels, dim=1)
        bins = std.argsort().chunk(_BIN_COUNT)
        rms_std = [float(std[indices].square().mean().sqrt()) for indices in bins]
        rms_error = [float(error[indices].square().mean().sqrt()) for indices in bins]
        axes.plot(rms_std, rms_error, marker="o")
        axes.axline((0, 0), slope=1, color="gray", linestyle="--")
        axes.set(
            title=name, xlabel=f"RMS standard deviation, in {_BIN_COUNT} bins of pixels", ylabel="RMS error of the mean"
        )
    plots.save_figure(figure, path)


def main() -> None:
    """Run the benchmark that the command line specifies."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--kspace", type=Path, help="a fully sampled multi-coil scan")
    parser.add_argument("--slices", type=Path, help="the directory of magnitude slices, for a noiseless truth")
    parser.add_argument("--specimens", type=Path, nargs="*", default=[], help="clean fluorescence images")
    parser.add_argument("-n", type=int, default=16, help="the number of samples")
    benchmark = harness.Benchmark("uncertainty", parser.parse_args())
    pixels_by_case = defaultdict(list)
    for case in _generate_cases(benchmark):
        if benchmark.is_selected(case.name, "sample"):
            pixels_by_case[case.name].append(_evaluate_case(benchmark, case))
    benchmark.write_results()
    _plot_calibration(pixels_by_case, benchmark.get_output_path(".png"))


if __name__ == "__main__":
    main()
