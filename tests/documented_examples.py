"""Extraction of the examples in a page, the input files that they name, and checks of the commands' outputs."""

import functools
import re
import shlex
from pathlib import Path

import h5py
import nibabel
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import transform

from pnp_wne import load_denoiser, operators
from pnp_wne.cli import build_parser, main
from tests.ct_data import ATTENUATION, PHOTON_COUNT, build_angles, compute_phantom_psnr, draw_counts, project_phantom
from tests.helpers import add_noise, compute_psnr, generate_mask, generate_motion_kernel, load_photo, simulate_kspace

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

PHOTO_SIZE = 64
# Blind estimation needs more edges than the small photograph has.
MOTION_PHOTO_SIZE = 128
NOISE_SIGMA = 0.05
PEAK_PHOTON_COUNT = 200
BACKGROUND_PHOTON_COUNT = 10
BRIGHTEST_POINT_INDEX = (1, 6, 7)


def read_examples(path):
    """Read a page, and shorten the training time in its examples."""
    return re.sub(r"minutes([= ])\d+", r"minutes\g<1>0.005", path.read_text("utf-8"))


def list_commands(path):
    """Return the arguments of each `pnp-wne` line of a page."""
    lines = re.findall(r"^pnp-wne (.*)$", read_examples(path), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def list_python_blocks(path):
    return re.findall(r"^```python\n(.*?)^```", read_examples(path), re.MULTILINE | re.DOTALL)


def run_python_block(source, namespace):
    """Run a block as part of a script whose global variables are `namespace`."""
    namespace.setdefault("__name__", "__main__")
    exec(compile(source, "<example>", "exec"), namespace)


@functools.cache
def get_photo(size=PHOTO_SIZE):
    return load_photo(size)[0, 0].numpy()


@functools.cache
def get_specimen():
    """Return the noiseless scene of stack.tif in photons, shape (Z, C, Y, X)."""
    points = np.zeros((4, 20, 20))
    points[BRIGHTEST_POINT_INDEX] = 1
    points[2, 13, 12] = 0.4
    scene = ndimage.gaussian_filter(points, (0.7, 1.2, 1.2))
    scene = BACKGROUND_PHOTON_COUNT + PEAK_PHOTON_COUNT * scene / scene.max()
    return np.stack([scene, scene[:, ::-1]], axis=1)


def get_kernel():
    return generate_motion_kernel(7)[0, 0].numpy()


def read_png(path):
    """Read an 8-bit image into [0, 1]."""
    return np.asarray(Image.open(path)) / 255


def write_input_files():
    """Write the files that the examples name into the working directory."""
    photo = get_photo()
    kernel = get_kernel()
    motion_blurred = ndimage.convolve(get_photo(MOTION_PHOTO_SIZE), kernel)
    images = {
        "photo.png": photo,
        "blurred.png": ndimage.convolve(photo, kernel),
        "motion.png": motion_blurred,
        "shaken.png": motion_blurred,
        "kernel.png": kernel / kernel.max(),
        "mask.png": generate_mask(PHOTO_SIZE, PHOTO_SIZE).numpy(),
        "clean_images/photo.png": photo,
    }
    for name, image in images.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray((255 * image).round().astype(np.uint8)).save(name)

    burst = np.stack([add_noise(load_photo(PHOTO_SIZE), NOISE_SIGMA, seed)[0, 0].numpy() for seed in range(5)])
    tifffile.imwrite("burst.tif", burst)
    exposure_indices = {"exposures_a": 0, "exposures_b": 1, "shots_a": 0, "shots_b": 1, "frames": 2, ".": 2}
    for directory, index in exposure_indices.items():
        Path(directory).mkdir(exist_ok=True)
        tifffile.imwrite(f"{directory}/cell.tif", burst[index])

    stack = np.random.default_rng(0).poisson(get_specimen()).astype(np.uint16)
    # Coarse voxels keep the computed PSFs, and so the margins around the stack, small.
    metadata = {"axes": "ZCYX", "spacing": 1.2, "unit": "um"}
    tifffile.imwrite("stack.tif", stack, imagej=True, resolution=(2.5, 2.5), metadata=metadata)
    tifffile.imwrite("bead.tif", 100 + 1e5 * operators.psf(sigma=(1, 1, 1)))
    np.save("kspace.npy", simulate_kspace(photo, 4, sigma=0.01))
    with h5py.File("scan.h5", "w") as file:
        counts = draw_counts(project_phantom())
        file.create_group("exchange").update(data=counts, data_white=0 * counts + PHOTON_COUNT, theta=build_angles(48))


def compute_aligned_psnr(estimate, truth, border=8):
    """Compute the PSNR at the best shift in half pixels, which blind deblurring does not determine."""
    interior = (slice(border, -border),) * 2
    offsets = np.arange(-2, 2.5, 0.5)
    shifted_images = (ndimage.shift(estimate, (row, column), order=1) for row in offsets for column in offsets)
    return max(compute_psnr(shifted[interior], truth[interior]) for shifted in shifted_images)


def assert_motion_blur_is_removed(estimate):
    truth = get_photo(MOTION_PHOTO_SIZE)
    assert compute_aligned_psnr(estimate, truth) > compute_aligned_psnr(read_png("motion.png"), truth) + 2


def assert_stack_is_deconvolved(estimate):
    stack = tifffile.imread("stack.tif")
    assert estimate.shape == stack.shape
    assert estimate.max() > 1.1 * stack.max()
    peak_index = np.unravel_index(estimate[:, 0].argmax(), estimate[:, 0].shape)
    assert np.abs(np.subtract(peak_index, BRIGHTEST_POINT_INDEX)).max() <= 1


def _check_denoising(arguments):
    if arguments.input.name == "stack.tif":
        input_error = np.std(tifffile.imread("stack.tif") - get_specimen())
        assert np.std(tifffile.imread(arguments.output) - get_specimen()) < 0.6 * input_error
        return
    output_path = Path(arguments.output, "cell.tif") if arguments.input.is_dir() else arguments.output
    input_psnr = compute_psnr(tifffile.imread("cell.tif"), get_photo())
    assert compute_psnr(tifffile.imread(output_path), get_photo()) > input_psnr + 4


def _check_deblurring(arguments):
    if arguments.input.name == "stack.tif":
        assert_stack_is_deconvolved(tifffile.imread(arguments.output))
        with tifffile.TiffFile(arguments.output) as file:
            assert file.series[0].axes == "ZCYX"
            assert file.imagej_metadata["spacing"] == 1.2
    elif arguments.input.name == "blurred.png":
        input_psnr = compute_psnr(read_png("blurred.png"), get_photo())
        assert compute_psnr(read_png(arguments.output), get_photo()) > input_psnr + 8
    else:
        assert_motion_blur_is_removed(read_png(arguments.output))
    if "save_kernel" in arguments:
        kernel = tifffile.imread(Path(arguments.output).with_suffix(".kernel.tif"))
        assert 0.5 < kernel.max() / kernel.sum() / get_kernel().max() < 2


def _check_inpainting(arguments):
    observed_mask = read_png("mask.png") == 1
    output = read_png(arguments.output)
    assert compute_psnr(output, get_photo()) > 28
    assert np.array_equal(output[observed_mask], read_png("photo.png")[observed_mask])
    if "samples" in arguments:
        std = tifffile.imread(Path(arguments.output).with_suffix(".spread.tif"))
        assert std[~observed_mask].mean() > 2 * std[observed_mask].mean()


def _check_upscaling(arguments):
    output = read_png(arguments.output)
    assert output.shape == (arguments.factor * PHOTO_SIZE,) * 2
    assert compute_psnr(transform.downscale_local_mean(output, arguments.factor), get_photo()) > 35


def _check_mri(arguments):
    magnitude = nibabel.load(arguments.output).get_fdata().squeeze()
    assert compute_psnr(magnitude, get_photo()) > 30


def _check_ct(arguments):
    assert compute_phantom_psnr(tifffile.imread(arguments.output) / ATTENUATION) > 35


def _check_training(arguments):
    record = load_denoiser(arguments.output).record
    assert record["steps"] >= 1
    # A few steps of fine-tuning leave the model close to the bundled prior.
    assert abs(record["gain_over_shipped"]) < 1
    assert arguments.output.with_suffix(".loss.png").is_file()


_OUTPUT_CHECKS = {
    "denoise": _check_denoising,
    "deblur": _check_deblurring,
    "inpaint": _check_inpainting,
    "upscale": _check_upscaling,
    "mri": _check_mri,
    "ct": _check_ct,
    "train": _check_training,
}


def run_and_check_command(command):
    """Run `pnp-wne` with the arguments `command`, and compare its output with the scene of the input files."""
    arguments = build_parser().parse_args(command)
    # The examples of a page are alternatives, and several of them write the same file.
    if "input" in arguments and Path(arguments.output).is_file():
        Path(arguments.output).unlink()
    assert main(command) == 0, command
    _OUTPUT_CHECKS[arguments.command](arguments)
    if "report" in arguments:
        assert np.asarray(Image.open(Path(arguments.output).with_suffix(".report.png"))).std() > 0
