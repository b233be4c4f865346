"""MRI reconstruction by BART, SigPy and pygrappa. Each is optional, and is imported only when its method runs."""

import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from mri_transforms import Array, compute_ifft, compute_root_sum_of_squares

from pnp_wne import operators
from pnp_wne.simulation import FloatArray

_L1_WAVELET_ITERATION_COUNT = 100
_CG_SENSE_ITERATION_COUNT = 30


def find_unavailable_methods() -> dict[str, str]:
    """Find the methods whose software is not installed.

    Returns:
        For each such method's name, the reason and the remedy.
    """
    reasons = {}
    if shutil.which("bart") is None:
        reasons["BART"] = "the program bart is not on PATH"
    for method, package in (("SigPy", "sigpy"), ("CG-SENSE", "sigpy"), ("GRAPPA", "pygrappa")):
        if importlib.util.find_spec(package) is None:
            reasons[method] = f"{package} is not installed; run pip install '.[benchmarks]'"
    return reasons


def _run_bart_commands(commands: list[str], **inputs: Array) -> Array:
    """Write `inputs` to files with their names, run `commands`, and return the values of the file "image"."""
    with tempfile.TemporaryDirectory() as directory:
        for name, values in inputs.items():
            # BART's files hold complex64 in column-major order, with the coils on the fourth axis.
            Path(directory, f"{name}.hdr").write_text(f"# Dimensions\n{' '.join(map(str, values.shape))}\n")
            Path(directory, f"{name}.cfl").write_bytes(values.astype("<c8").tobytes("F"))
        for command in commands:
            subprocess.run(["bart", *command.split()], cwd=directory, check=True, capture_output=True)
        return np.fromfile(Path(directory, "image.cfl"), "<c8")


def run_bart(kspace: Array, regularization_weight: float) -> Array:
    """Reconstruct Cartesian data with BART: ESPIRiT maps (`ecalib`), then L1-wavelet regularization (`pics`).

    Args:
        kspace: Zero-filled k-space, shape (coils, H, W).
        regularization_weight: Weight of the L1 penalty.

    Returns:
        The complex image, shape (H, W).

    Raises:
        subprocess.CalledProcessError: BART failed.
    """
    commands = ["ecalib -m1 kspace maps", f"pics -S -l1 -r {regularization_weight} kspace maps image"]
    return _run_bart_commands(commands, kspace=kspace.transpose(1, 2, 0)[None]).reshape(kspace.shape[1:], order="F")


def run_bart_temporal_total_variation(kspace: Array, coil_maps: Array, regularization_weight: float) -> Array:
    """Reconstruct Cartesian frames with BART's total variation in time, and a tenth as much in space.

    Args:
        kspace: Zero-filled k-space, shape (T, coils, H, W).
        coil_maps: The sensitivities, shape (coils, H, W).
        regularization_weight: Weight of the temporal penalty.

    Returns:
        The complex frames, shape (T, H, W).

    Raises:
        subprocess.CalledProcessError: BART failed.
    """
    penalties = f"-R T:1024:0:{regularization_weight} -R T:3:0:{regularization_weight / 10}"
    values = _run_bart_commands(
        [f"pics -S -w1 -i300 -u0.05 {penalties} kspace maps image"],
        # Time is dimension 10.
        kspace=np.expand_dims(kspace.transpose(2, 3, 1, 0), (2, *range(4, 10))),
        maps=coil_maps.transpose(1, 2, 0)[:, :, None],
    )
    return np.moveaxis(values.reshape((*kspace.shape[2:], len(kspace)), order="F"), 2, 0)


def run_cartesian_l1_wavelet(kspace: Array, regularization_weight: float) -> Array:
    """Reconstruct Cartesian data with SigPy: ESPIRiT maps, then L1-wavelet regularization.

    Args:
        kspace: Zero-filled k-space in complex64, shape (coils, H, W).
        regularization_weight: Weight of the L1 penalty.

    Returns:
        The complex image, shape (H, W).
    """
    from sigpy.mri import app

    coil_maps = app.EspiritCalib(kspace, show_pbar=False).run() if len(kspace) > 1 else np.ones_like(kspace)
    return np.asarray(app.L1WaveletRecon(kspace, coil_maps, regularization_weight, show_pbar=False).run())


def _run_non_cartesian_app(
    app_class: type,
    kspace: Array,
    trajectory: FloatArray,
    image_shape: tuple[int, ...],
    *,
    regularization_weight: float,
    iteration_count: int,
) -> Array:
    """Run a SigPy reconstruction with the coil maps and density weights of `pnp_wne`.

    The comparison then does not depend on the calibration.
    """
    operator = operators.mri(kspace, trajectory=trajectory, size=image_shape)
    density_weights = operators.Nufft(operator.trajectory, image_shape).compute_density_weights()
    reconstruction = app_class(
        kspace,
        operator.coil_maps[0, 0].numpy(),
        lamda=regularization_weight,
        weights=density_weights.numpy().reshape(kspace.shape[1:]),
        coord=trajectory,
        max_iter=iteration_count,
        show_pbar=False,
    )
    return np.asarray(reconstruction.run())


def run_non_cartesian_l1_wavelet(
    kspace: Array, trajectory: FloatArray, image_shape: tuple[int, ...], regularization_weight: float
) -> Array:
    """Reconstruct non-Cartesian data with SigPy's L1-wavelet regularization, and the calibration of `pnp_wne`.

    Args:
        kspace: Samples in complex64, shape (coils, ...).
        trajectory: Their coordinates in cycles per field of view, shape (..., 2).
        image_shape: (H, W) in pixels.
        regularization_weight: Weight of the L1 penalty.

    Returns:
        The complex image, shape (H, W).
    """
    from sigpy.mri import app

    return _run_non_cartesian_app(
        app.L1WaveletRecon,
        kspace,
        trajectory,
        image_shape,
        regularization_weight=regularization_weight,
        iteration_count=_L1_WAVELET_ITERATION_COUNT,
    )


def run_cg_sense(
    kspace: Array, trajectory: FloatArray, image_shape: tuple[int, ...], regularization_weight: float
) -> Array:
    """Reconstruct non-Cartesian data with SigPy's conjugate gradient SENSE, and the calibration of `pnp_wne`.

    Args:
        kspace: Samples in complex64, shape (coils, ...).
        trajectory: Their coordinates in cycles per field of view, shape (..., 2).
        image_shape: (H, W) in pixels.
        regularization_weight: Weight of the L2 penalty.

    Returns:
        The complex image, shape (H, W).
    """
    from sigpy.mri import app

    return _run_non_cartesian_app(
        app.SenseRecon,
        kspace,
        trajectory,
        image_shape,
        regularization_weight=regularization_weight,
        iteration_count=_CG_SENSE_ITERATION_COUNT,
    )


def run_grappa(kspace: Array, calibration_width: int) -> Array:
    """Fill the missing columns of Cartesian k-space with pygrappa, and combine the coils.

    Args:
        kspace: Zero-filled k-space, shape (coils, H, W).
        calibration_width: Number of fully sampled central columns.

    Returns:
        The magnitude image, shape (H, W).
    """
    from pygrappa import grappa

    start = kspace.shape[2] // 2 - calibration_width // 2
    calibration = kspace[..., start : start + calibration_width]
    return compute_root_sum_of_squares(compute_ifft(grappa(kspace, calibration, coil_axis=0)))
