"""The peers of `tomography.py`, which runs this script with the interpreter of the `benchmarks` extra.

python benchmarks/tomography_peers.py svmbir|algotom INPUT.npz OUTPUT.npz

It does not import pnp_wne, because algotom needs numba, which supports only an older NumPy.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Arrays = Mapping[str, NDArray[Any]]

# svmbir's `sharpness`, and the `snr_db` from which the search starts, for each type of weights.
_SVMBIR_SETTINGS = {"unweighted": (0.5, 40), "transmission": (0, 33)}
_SNR_STEP = 3


def run_svmbir(scan: Arrays) -> Arrays:
    """Reconstruct each of `sinograms` with the `snr_db` that is best for the first, whose image is `first_truth`.

    The rotation axis is at index `size // 2` of the detector and the image. The times exclude the system matrix, which
    svmbir caches.
    """
    import svmbir

    # svmbir puts the axis in the middle of the array, so both get an odd length.
    sinograms = np.pad(scan["sinograms"], ((0, 0), (0, 0), (0, 1)))[:, :, None]
    size = sinograms.shape[3]
    angles = -scan["angles"] - np.pi / 2
    weight_type = str(scan["weight_type"])
    sharpness, snr_db = _SVMBIR_SETTINGS[weight_type]
    with tempfile.TemporaryDirectory() as directory:
        options = {"num_rows": size, "num_cols": size, "num_threads": 1, "verbose": 0, "svmbir_lib_path": directory}
        svmbir.recon(sinograms[0], angles, max_iterations=1, **options)

        @functools.cache
        def reconstruct_slice(index: int, snr: float) -> tuple[NDArray[Any], float]:
            start_time = time.process_time()
            image = svmbir.recon(
                sinograms[index], angles, sharpness=sharpness, snr_db=snr, weight_type=weight_type, **options
            )
            return image[0, :-1, :-1], time.process_time() - start_time

        def compute_error(snr: float) -> float:
            return float(np.linalg.norm(reconstruct_slice(0, snr)[0] - scan["first_truth"]))

        for step in (_SNR_STEP, -_SNR_STEP):
            while compute_error(snr_db + step) < compute_error(snr_db):
                snr_db += step
        images, seconds = zip(*(reconstruct_slice(index, snr_db) for index in range(len(sinograms))), strict=True)
    return {"images": np.stack(images), "seconds": np.array(seconds), "snr_db": np.array(snr_db)}


def run_algotom(scan: Arrays) -> Arrays:
    """Find the center of one `transmission` sinogram, remove its zingers and stripes, and back-project it."""
    from algotom.prep import calculation, removal
    from algotom.rec import reconstruction

    # The default filter sizes, which suit about 1280 columns, follow any binning.
    sizes = [round(size * scan["transmission"].shape[1] / 1280) | 1 for size in (51, 21)]
    start_time = time.process_time()
    center = calculation.find_center_vo(scan["transmission"], ncore=1)
    sinogram = removal.remove_all_stripe(removal.remove_zinger(scan["transmission"], 0.08), 3.0, *sizes)
    image = reconstruction.fbp_reconstruction(sinogram, center, angles=scan["angles"], gpu=False, ncore=1)
    return {"image": image, "center": np.array(center), "seconds": np.array(time.process_time() - start_time)}


def main() -> None:
    """Run the peer that the command line names."""
    name, input_path, output_path = sys.argv[1:]
    with np.load(input_path) as scan:
        results = {"svmbir": run_svmbir, "algotom": run_algotom}[name](dict(scan))
    np.savez(output_path, allow_pickle=False, **results)


if __name__ == "__main__":
    main()
