"""Generate the fixtures in this directory from synthetic images, with release 0.3.0 (commit 8597908).

Run it in this directory, with a checkout of that commit on PYTHONPATH. It does not run with later versions.
"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

from pnp_wne.cli import _pictures, main

# The output directory of each case, and its command line without the output.
COMMANDS = {
    "denoise": "denoise images",
    "hdf5": "denoise images --format h5 --sigma 5 --denoiser grey --precision float32 --seed 3",
    "solver": "denoise images --method admm --strength 2 --tol 0.01 --max-iter 20 --dtype uint16 --axes YX --planes",
    "samples": "denoise images --samples 2 --sigma-map sigma.npy",
    "inpaint": "inpaint images --mask mask.npy --invert-mask --denoise --sigma 0",
    "kernel": "deblur images --kernel kernel.npy --flip-kernel --light stored --photons 1 2 0",
    "psf": "deblur large_images --psf confocal --na 1.2 --wavelength 500 --index 1.4 --pinhole 2 --spacing 0.2 0.2",
    "blind": "deblur large_images --kernel-size 5 --save-kernel",
    "upscale": "upscale images",
    "upscale_3": "upscale images --factor 3",
    "mri": "mri scans --axes hw --size 16 16",
}


def write_inputs():
    rng = np.random.default_rng(0)
    for directory, size in (("images", 16), ("large_images", 64)):
        Path(directory).mkdir()
        image = 128 + 300 * ndimage.gaussian_filter(rng.standard_normal((size, size)), 2)
        Image.fromarray(rng.normal(image, 5).clip(0, 255).astype(np.uint8)).save(f"{directory}/a.png")
    np.save("sigma.npy", np.full((16, 16), 5, np.float32))
    np.save("mask.npy", rng.random((16, 16)) < 0.2)
    np.save("kernel.npy", np.array([[0, 1, 0], [1, 4, 2], [0, 1, 0]]) / 9)
    Path("scans").mkdir()
    phantom = np.pad(np.ones((8, 8)), 4) + 0.01 * rng.standard_normal((16, 16))
    np.save("scans/a.npy", np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(phantom))).astype(np.complex64))
    tifffile.imwrite("pages.tif", rng.poisson(500, (2, 16, 16)).astype(np.uint16), metadata=None)


def interrupt_after_first_page():
    solve = _pictures.StackJob.solve

    def solve_first_page(job, run, *arguments):
        if run > 0:
            raise KeyboardInterrupt
        solve(job, run, *arguments)

    with mock.patch.object(_pictures.StackJob, "solve", solve_first_page):
        assert main(["denoise", "pages.tif", "-o", "outputs/interrupted/pages.tif"]) == 130


if __name__ == "__main__":
    write_inputs()
    for name, command in COMMANDS.items():
        assert main([*command.split(), "-o", f"outputs/{name}"]) == 0
    interrupt_after_first_page()
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=2) + "\n")
