"""The grammar and help text of the command line. This module must not import PyTorch.

A flag that the user omits is absent from the parsed arguments, so that the Python function's own default applies.
"""

import argparse
from argparse import ArgumentParser
from pathlib import Path
from typing import Literal

from ..restoration import (
    DEFAULT_DEMO_OUTPUT,
    CtOptions,
    DeblurOptions,
    ImageOptions,
    RestoreOptions,
    UpscaleOptions,
    get_option_choices,
)

type _InputKind = Literal["image", "kspace", "scan"]

_EXIT_STATUS_HELP = "Exit status: 0 for success, with or without warnings; 1 if any input failed; 2 for a usage error."
_DENOISER_HELP = "a model file, or the name of a bundled prior (default: selected from the data)"


def _add_runtime_arguments(parser: ArgumentParser, denoiser_help: str = _DENOISER_HELP) -> None:
    """Add the flags that every command has."""
    group = parser.add_argument_group("prior and device")
    group.add_argument("--denoiser", metavar="FILE", help=denoiser_help)
    group.add_argument("--device", help="where to compute, such as cpu or cuda:1 (default: a GPU if there is one)")
    group.add_argument(
        "--seed", type=int, metavar="N", help=f"the seed of all random draws (default: {RestoreOptions.seed})"
    )


def _add_file_arguments(parser: ArgumentParser, *, input_kind: _InputKind) -> None:
    """Add the flags that describe the input and the output of a restoration command."""
    group = parser.add_argument_group("input and output")
    group.add_argument("input", type=Path, help="a file, or a directory of files")
    # This stays a string, because `Path` would drop the trailing slash.
    group.add_argument(
        "-o",
        "--output",
        required=True,
        help="a file (.png .jpg .tif .fits .nii .npy .h5), or a directory; a trailing slash creates a directory",
    )
    group.add_argument("--dataset", metavar="NAME", help="the array to read from an HDF5 or MATLAB file")
    if input_kind == "kspace":
        group.add_argument(
            "--axes",
            help="the axes of an array, such as hwc: s (slice), c (coil), h, w, t (time), a (average), "
            "and d for the readout of a 3-D scan "
            "(default: inferred from the shape)",
        )
    elif input_kind == "image":
        group.add_argument(
            "--axes", help="the axes of the input, such as ZYX or TZCYX (default: the file's, or else separate pages)"
        )
        group.add_argument("--planes", action="store_true", help="solve each plane of a volume separately")
        group.add_argument(
            "--dtype",
            choices=get_option_choices(ImageOptions, "dtype"),
            help="the type to store (default: the input's, or float32 where rounding would lose the result)",
        )
        group.add_argument(
            "--ome-zarr-version",
            choices=get_option_choices(ImageOptions, "ome_zarr_version"),
            help="the version of a .zarr output (default: the input's, or 0.5)",
        )
        group.add_argument(
            "--pattern",
            help="the colors of the top left pixels of a raw mosaic, such as RGGB; or none for a grayscale image "
            "(default: the file's, or else recognized from the data)",
        )
    default_format = {"image": "the input's", "kspace": "h5", "scan": "tif"}[input_kind]
    group.add_argument(
        "--no-temporal", dest="temporal", action="store_false", help="solve each frame of a time series separately"
    )
    group.add_argument(
        "--format",
        metavar="SUFFIX",
        help=f"the format of the files in an output directory, such as tif (default: {default_format})",
    )
    group.add_argument(
        "--report", action="store_true", help="also plot the input, result, misfit and convergence in NAME.report.png"
    )
    group.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="compute on the workers of this Dask scheduler, which must see the same files (default: in this process)",
    )
    group.add_argument(
        "--overwrite",
        action="store_true",
        help="replace existing outputs, and recompute the finished files of a directory",
    )


def _add_noise_arguments(parser: ArgumentParser) -> None:
    """Add the mutually exclusive flags that specify the noise."""
    description = "At most one of these, in the file's units. By default the noise is estimated from the data."
    group = parser.add_argument_group("noise", description).add_mutually_exclusive_group()
    group.add_argument("--sigma", type=float, help="the standard deviation of white Gaussian noise")
    group.add_argument(
        "--sigma-map", type=Path, metavar="FILE", help="an image or array with the standard deviation at each pixel"
    )
    group.add_argument(
        "--photons",
        type=float,
        nargs=3,
        metavar=("GAIN", "READ", "OFFSET"),
        help="Poisson-Gaussian noise: the signal per photon, the standard deviation of the read noise, and the "
        "black level",
    )


def _add_solver_arguments(parser: ArgumentParser) -> None:
    """Add the flags that control the algorithm."""
    group = parser.add_argument_group("solver")
    group.add_argument(
        "--quality",
        choices=get_option_choices(RestoreOptions, "quality"),
        help="fast takes about half the time; best takes several times as long, for a slightly better image "
        f"(default: {RestoreOptions.quality})",
    )
    group.add_argument(
        "--strength",
        type=float,
        help=f"the regularization strength; larger values smooth more (default: {RestoreOptions.strength:g})",
    )
    group.add_argument(
        "--method",
        choices=get_option_choices(RestoreOptions, "method"),
        help="half-quadratic splitting, ADMM, or the Kadkhodaie-Simoncelli sampler; auto selects by the operator "
        f"(default: {RestoreOptions.method})",
    )
    group.add_argument(
        "--precision",
        choices=get_option_choices(RestoreOptions, "precision"),
        help=f"the network's precision; auto uses 16 bits where that is faster (default: {RestoreOptions.precision})",
    )
    group.add_argument("--tol", type=float, help="the convergence tolerance on the residuals (default: the method's)")
    group.add_argument(
        "--max-iter", type=int, metavar="N", help="the maximum number of denoiser calls (default: the method's)"
    )
    group.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help="write the mean of N posterior samples, and their standard deviation to NAME.spread.tif; "
        "excludes --quality, --strength, --method, --tol and --max-iter",
    )


def _add_restoration_arguments(parser: ArgumentParser, *, input_kind: _InputKind = "image") -> None:
    """Add the flags that all restoration commands share."""
    _add_file_arguments(parser, input_kind=input_kind)
    _add_noise_arguments(parser)
    _add_solver_arguments(parser)
    _add_runtime_arguments(parser)


def _add_inpaint_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `inpaint`."""
    group = parser.add_argument_group("mask")
    group.add_argument(
        "--mask",
        type=Path,
        metavar="FILE",
        required=True,
        help="an image or array that is white where pixels are observed and black where they are missing",
    )
    group.add_argument("--invert-mask", action="store_true", help="the mask is white where pixels are missing")
    group.add_argument(
        "--denoise", action="store_true", help="also denoise the observed pixels, which are otherwise copied unchanged"
    )
    _add_restoration_arguments(parser)


def _add_optics_arguments(parser: ArgumentParser) -> None:
    """Add the flags that describe a microscope."""
    group = parser.add_argument_group("optics, for --psf")
    group.add_argument("--na", type=float, help="the numerical aperture of the objective")
    group.add_argument(
        "--wavelength",
        type=float,
        nargs="+",
        metavar="NM",
        help="the emission wavelength in nanometers, or one for each channel (default: the file's)",
    )
    group.add_argument(
        "--index",
        type=float,
        help="the refractive index of the immersion medium (default: oil, water or air, according to --na)",
    )
    group.add_argument("--pinhole", type=float, help="the diameter of the confocal pinhole in Airy units (default: 1)")
    group.add_argument(
        "--spacing",
        type=float,
        nargs="+",
        metavar="UM",
        help="the voxel size Z Y X, or the pixel size Y X, in micrometers (default: the file's)",
    )


def _add_deblur_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `deblur`."""
    group = parser.add_argument_group("blur")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--kernel",
        type=Path,
        action="append",
        metavar="FILE",
        help="the point spread function, as an image, array or stack; repeat the flag to give one for each channel",
    )
    source.add_argument(
        "--psf",
        choices=get_option_choices(DeblurOptions, "psf"),
        help="compute the point spread function of this kind of microscope from its optics",
    )
    group.add_argument("--kernel-dataset", metavar="NAME", help="the kernel's name in an HDF5 or MATLAB file")
    group.add_argument("--flip-kernel", action="store_true", help="rotate the kernel by 180 degrees")
    group.add_argument(
        "--refine-kernel", action="store_true", help="use --kernel as the initial estimate for blind deblurring"
    )
    group.add_argument(
        "--kernel-size",
        type=int,
        metavar="N",
        help="the maximum height and width of an estimated kernel, in pixels (default: from the image size)",
    )
    group.add_argument("--save-kernel", action="store_true", help="also write the estimated kernel to NAME.kernel.tif")
    group.add_argument(
        "--light",
        choices=get_option_choices(DeblurOptions, "light"),
        help="deblur in linear light, after decoding sRGB, or in the stored values (default: detected)",
    )
    _add_optics_arguments(parser)
    _add_restoration_arguments(parser)


def _add_upscale_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `upscale`."""
    parser.add_argument(
        "--factor",
        type=int,
        choices=get_option_choices(UpscaleOptions, "factor"),
        help=f"the ratio of the output's height and width to the input's (default: {UpscaleOptions.factor})",
    )
    _add_restoration_arguments(parser)


def _add_demosaic_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `demosaic`."""
    parser.add_argument(
        "--sensor-colors",
        action="store_true",
        help="write the linear values of the sensor (default: a camera raw file is converted to sRGB)",
    )
    _add_restoration_arguments(parser)


def _add_mri_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `mri`."""
    group = parser.add_argument_group("acquisition")
    file_flags = {
        "--mask": "where k-space was sampled (default: where it is not zero)",
        "--maps": "the coil sensitivities (default: estimated)",
        "--calibration": "the k-space of a reference scan, from which the coil sensitivities are estimated",
        "--noise-scan": "samples of the receiver noise (default: the input's, or else the noise is estimated)",
        "--trajectory": "non-Cartesian sample positions: shape (..., 2) from -size/2 to size/2, or BART's layout",
    }
    for flag, help_text in file_flags.items():
        group.add_argument(flag, type=Path, metavar="FILE", help=help_text)
    group.add_argument(
        "--size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="the image size for a non-Cartesian scan (default: the extent of the trajectory)",
    )
    _add_restoration_arguments(parser, input_kind="kspace")


def _add_ct_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `ct`."""
    group = parser.add_argument_group("scan", "Each of these overrides what the input specifies.")
    group.add_argument(
        "--center", type=float, metavar="COLUMN", help="the detector column of the rotation axis (default: estimated)"
    )
    group.add_argument(
        "--rows", type=int, nargs=2, metavar=("START", "STOP"), help="reconstruct only the rows START to STOP - 1"
    )
    group.add_argument("--angles", type=Path, metavar="FILE", help="one angle for each projection, as text or .npy")
    group.add_argument(
        "--angle-range",
        type=float,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="the angles of the first and the last of evenly spaced projections, in degrees",
    )
    group.add_argument("--flat", type=Path, metavar="FILE", help="frames with no sample, as TIFF or .npy")
    group.add_argument("--flat-level", type=float, metavar="COUNTS", help="the value of a uniform flat field")
    group.add_argument("--dark", type=Path, metavar="FILE", help="frames with no beam, as TIFF or .npy")
    group.add_argument("--line-integrals", action="store_true", help="the projections are already -log(transmission)")
    group.add_argument(
        "--geometry",
        choices=get_option_choices(CtOptions, "geometry"),
        help="the shape of the beam; a cone beam is rejected (default: from the distances)",
    )
    length_flags = {
        "--pixel-size": "the size of a detector pixel; the output is then the attenuation per millimeter",
        "--source-distance": "from the source of a fan beam to the rotation axis",
        "--detector-distance": "from the rotation axis to the detector of a fan beam",
    }
    for flag, help_text in length_flags.items():
        group.add_argument(flag, type=float, metavar="MM", help=help_text)
    _add_restoration_arguments(parser, input_kind="scan")


def _add_train_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `train`."""
    data = parser.add_argument_group("training data", "Exactly one of --pairs, --bursts and --clean.")
    source = data.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--pairs",
        type=Path,
        nargs=2,
        metavar=("DIR_A", "DIR_B"),
        help="two directories with independent noisy exposures of the same scenes, matched by file name",
    )
    source.add_argument(
        "--bursts",
        type=Path,
        metavar="PATH",
        help="a TIFF or HDF5 stack of noisy exposures of one static scene, or a directory of such stacks",
    )
    source.add_argument("--clean", type=Path, metavar="DIR", help="clean images, to which Gaussian noise is added")
    data.add_argument("--dataset", metavar="NAME", help="the array to read from HDF5 or MATLAB files")

    group = parser.add_argument_group("training")
    group.add_argument("-o", "--output", type=Path, required=True, help="the model file, ending in .safetensors")
    group.add_argument("--overwrite", action="store_true", help="replace the model file if it exists")
    group.add_argument("--minutes", type=float, help="the training time (default: 5, unless --steps is given)")
    group.add_argument("--steps", type=int, help="the number of optimizer steps; --seed then reproduces the run")
    group.add_argument("--from-scratch", action="store_true", help="start from random weights, not a bundled prior")
    group.add_argument("--backbone", help="train this architecture from scratch, such as dncnn or swinir")
    _add_runtime_arguments(parser, "the model file or bundled prior to start from (default: selected from the data)")


def _add_demo_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `demo`."""
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        dest="output_path",
        metavar="OUTPUT",
        help=f"the image that shows the input and the result (default: {DEFAULT_DEMO_OUTPUT})",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the image if it exists")
    _add_runtime_arguments(parser)


def build_parser() -> ArgumentParser:
    """Build the parser of `pnp-wne`, with one subparser for each command.

    Returns:
        The parser. Its result has `command`, and only those other arguments that the user specified.
    """
    parser = ArgumentParser(
        prog="pnp-wne", description="Reconstruct noisy, incomplete or blurred images.", epilog=_EXIT_STATUS_HELP
    )
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, description: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=description, argument_default=argparse.SUPPRESS)

    denoise = add_command("denoise", "remove noise", "Remove noise from images, volumes and time series.")
    _add_restoration_arguments(denoise)
    inpaint = add_command("inpaint", "fill in missing pixels", "Fill in the pixels that a mask marks as missing.")
    _add_inpaint_arguments(inpaint)
    deblur = add_command(
        "deblur",
        "remove a known or unknown blur",
        "Deconvolve images and volumes. Without --kernel or --psf, the kernel is estimated from each image.",
    )
    _add_deblur_arguments(deblur)
    upscale = add_command(
        "upscale", "increase the resolution", "Enlarge images by inverting antialiased bicubic downsampling."
    )
    _add_upscale_arguments(upscale)
    demosaic = add_command(
        "demosaic",
        "reconstruct the colors of a raw mosaic",
        "Demosaic and denoise the raw data of a color sensor. Camera raw files need the extra pnp-wne[raw].",
    )
    _add_demosaic_arguments(demosaic)
    mri = add_command(
        "mri",
        "reconstruct raw MRI k-space",
        "Reconstruct single-coil or multi-coil k-space (.h5 .mrd .cfl .npy .mat), slice by slice.",
    )
    _add_mri_arguments(mri)
    ct = add_command(
        "ct",
        "reconstruct raw CT projections",
        "Reconstruct a parallel-beam or fan-beam scan: Data Exchange or NXtomo HDF5, or a directory of TIFF frames.",
    )
    _add_ct_arguments(ct)
    train = add_command("train", "train a prior on your own images", "Train a prior on noisy or clean images.")
    _add_train_arguments(train)
    demo = add_command(
        "demo", "reconstruct an example photograph", "Remove most of the pixels of a photograph, and reconstruct it."
    )
    _add_demo_arguments(demo)
    return parser
