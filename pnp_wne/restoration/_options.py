"""The options of each restoration task, with their defaults. This module must not import PyTorch.

A field has the name of its command-line flag. Names and values enter the job digest (see `_manifest`), so renaming a
field, or changing its type or default, invalidates the outputs that users have already computed.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Literal, get_args, get_type_hints

from ._option_types import convert_option, strip_optional

type Task = Literal["denoise", "deblur", "inpaint", "upscale", "demosaic", "mri", "ct"]

DEFAULT_DEMO_OUTPUT = Path("pnp-wne-demo.png")


@dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    """The options of every task.

    Attributes:
        denoiser: A model file, or the name of a bundled prior. By default the prior is selected from the data.
        sigma: The standard deviation of white noise, in the file's units. By default the noise is estimated.
        sigma_map: An image or array file with the standard deviation at each pixel.
        photons: Poisson-Gaussian noise as (gain, read noise, offset), in the file's units.
        strength: The regularization strength. Values above 1 smooth more.
        method: The algorithm, as in `solve`.
        quality: The trade-off between speed and quality, as in `solve`.
        precision: With "float32" the network never runs in 16 bits.
        tol: The convergence tolerance on the residuals.
        max_iter: The maximum number of denoiser calls.
        samples: Write the mean of this many posterior samples, and their standard deviation to `NAME.spread.tif`.
        seed: The seed of all random draws.
        report: Also plot the input, result, residual and convergence in `NAME.report.png`.
        dataset: The array to read from an HDF5 or MATLAB file.
        axes: The input's axes: letters such as "TZCYX" for images, or such as "hwc" for k-space.
        format: The suffix of the files in an output directory. By default the input's; "h5" for MRI; "tif" for CT.
        temporal: Solve the frames along an axis T jointly.
        overwrite: Replace existing outputs. Without it, only a directory's recorded, outdated outputs are replaced.
        device: Where to compute, such as "cpu" or "cuda:1". By default it is a GPU if there is one.
        scheduler: The address of a Dask scheduler, whose workers compute the files, or the pages and tiles of a file.
        progress: Whether to show progress bars. By default they appear for a long run on a terminal.
    """

    task: ClassVar[str]

    denoiser: str | None = None
    sigma: float | None = None
    sigma_map: Path | None = None
    photons: tuple[float, float, float] | None = None
    strength: float = 1.0
    method: Literal["auto", "hqs", "admm", "ks"] = "auto"
    quality: Literal["fast", "default", "best"] = "default"
    precision: Literal["auto", "float32"] = "auto"
    tol: float | None = None
    max_iter: int | None = None
    samples: int | None = None
    seed: int = 0
    report: bool = False
    dataset: str | None = None
    axes: str | None = None
    temporal: bool = True
    format: str | None = None
    overwrite: bool = False
    device: str | None = None
    scheduler: str | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        """Convert each field to its annotated type, with None for its default, and check their combination."""
        annotations = get_type_hints(type(self))
        for field in fields(self):
            value = getattr(self, field.name)
            converted = field.default if value is None else convert_option(field.name, value, annotations[field.name])
            object.__setattr__(self, field.name, converted)
        self._validate_combination()

    def _list_specified(self, *names: str) -> list[str]:
        """Return those of the fields `names` that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(type(self), name)]

    def _require_exclusive(self, *names: str) -> None:
        """Raise a `ValueError` if more than one of the fields `names` is specified."""
        specified = self._list_specified(*names)
        if len(specified) > 1:
            raise ValueError(f"{' and '.join(specified)} are mutually exclusive: specify only one.")

    def _validate_combination(self) -> None:
        """Raise a `ValueError` for options that contradict each other."""
        self._require_exclusive("sigma", "sigma_map", "photons")
        if self.samples is not None:
            if self.samples < 2:
                raise ValueError(f"samples is {self.samples}, but a standard deviation needs at least 2.")
            if solver_options := self._list_specified("method", "quality", "strength", "tol", "max_iter"):
                raise ValueError(f"samples cannot be combined with {', '.join(solver_options)}.")


@dataclass(frozen=True, kw_only=True)
class ImageOptions(RestoreOptions):
    """The options of "denoise", which the other image tasks extend.

    Attributes:
        planes: Solve each plane of a volume separately.
        dtype: The type to store. By default it is the input's, or float32 where rounding would lose the result.
        ome_zarr_version: The version of an OME-Zarr output. By default it is the input's, or else 0.5.
        pattern: The colors of the top left pixels of a raw mosaic, such as "RGGB"; or "none" for a grayscale image.
            By default it is the file's, or else a Bayer mosaic is recognized from the data.
    """

    task: ClassVar[str] = "denoise"

    planes: bool = False
    dtype: Literal["input", "uint8", "uint16", "int16", "float32"] | None = None
    ome_zarr_version: Literal["0.4", "0.5"] | None = None
    pattern: str | None = None


@dataclass(frozen=True, kw_only=True)
class InpaintOptions(ImageOptions):
    """The options of "inpaint".

    Attributes:
        mask: Required. An image or array file that is white where pixels are observed and black where missing.
        invert_mask: The mask is white where pixels are missing.
        denoise: Also denoise the observed pixels, which are otherwise copied unchanged.
    """

    task: ClassVar[str] = "inpaint"

    mask: Path | None = None
    invert_mask: bool = False
    denoise: bool = False

    def _validate_combination(self) -> None:
        super()._validate_combination()
        if self.mask is None:
            raise TypeError("The task 'inpaint' requires the option mask.")


@dataclass(frozen=True, kw_only=True)
class DeblurOptions(ImageOptions):
    """The options of "deblur". Without `kernel` or `psf`, the kernel is estimated from each image.

    Attributes:
        kernel: A file with the point spread function (PSF), or one file for each channel.
        kernel_dataset: The kernel's name in an HDF5 or MATLAB file.
        flip_kernel: Rotate the kernel by 180 degrees.
        refine_kernel: Use `kernel` as the initial estimate for blind deblurring.
        kernel_size: The maximum height and width of an estimated kernel, in pixels.
        save_kernel: Also write the estimated kernel to `NAME.kernel.tif`.
        psf: Compute the PSF of this kind of microscope from the next five options.
        na: The numerical aperture of the objective.
        wavelength: The emission wavelength in nanometers, or one for each channel. By default it is the file's.
        index: The refractive index of the immersion medium. By default it is oil, water or air, according to `na`.
        pinhole: The diameter of the confocal pinhole in Airy units. By default it is 1.
        spacing: The voxel size in micrometers, (Z, Y, X) or (Y, X). By default it is the file's.
        light: Deblur in "linear" light, after decoding sRGB, or in the "stored" values. By default it is detected.
    """

    task: ClassVar[str] = "deblur"

    kernel: tuple[Path, ...] | None = None
    kernel_dataset: str | None = None
    flip_kernel: bool = False
    refine_kernel: bool = False
    kernel_size: int | None = None
    save_kernel: bool = False
    psf: Literal["widefield", "confocal"] | None = None
    na: float | None = None
    wavelength: tuple[float, ...] | None = None
    index: float | None = None
    pinhole: float | None = None
    spacing: tuple[float, ...] | None = None
    light: Literal["linear", "stored"] | None = None

    @property
    def is_blind(self) -> bool:
        """Whether the kernel is estimated from the image."""
        return self.refine_kernel or not (self.kernel or self.psf)

    def _validate_combination(self) -> None:
        super()._validate_combination()
        self._require_exclusive("kernel", "psf")
        if self.photons is not None and self.light == "linear":
            raise ValueError("photons means that the file is already linear, so light cannot be 'linear'.")
        if self.psf and self.na is None:
            raise ValueError(f"psf is {self.psf!r}, which requires the numerical aperture, na (--na).")
        if not self.is_blind and (self.kernel_size or self.save_kernel):
            raise ValueError("kernel_size and save_kernel apply only to a kernel that is estimated or refined.")


@dataclass(frozen=True, kw_only=True)
class UpscaleOptions(ImageOptions):
    """The options of "upscale".

    Attributes:
        factor: The ratio of the output's height and width to the input's.
    """

    task: ClassVar[str] = "upscale"

    factor: Literal[2, 3, 4] = 2


@dataclass(frozen=True, kw_only=True)
class DemosaicOptions(ImageOptions):
    """The options of "demosaic". `pattern` is required for a file that does not specify its own.

    Attributes:
        sensor_colors: Write the linear values of the sensor. By default a camera raw file is converted to sRGB.
    """

    task: ClassVar[str] = "demosaic"

    sensor_colors: bool = False


@dataclass(frozen=True, kw_only=True)
class MriOptions(RestoreOptions):
    """The options of "mri". All but `size` are files.

    Attributes:
        mask: Where k-space was sampled. By default it is where k-space is not zero.
        maps: The coil sensitivities. By default they are estimated.
        calibration: The k-space of a reference scan, from which the coil sensitivities are estimated.
        noise_scan: Samples of the receiver noise. By default they are the input's, or the noise is estimated.
        trajectory: Non-Cartesian sample positions, shape (..., 2) from -size/2 to size/2, or in BART's layout.
        size: The (H, W) of the image that is reconstructed from a trajectory.
    """

    task: ClassVar[str] = "mri"

    mask: Path | None = None
    maps: Path | None = None
    calibration: Path | None = None
    noise_scan: Path | None = None
    trajectory: Path | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class CtOptions(RestoreOptions):
    """The options of "ct". Each overrides what the scan's file specifies. Lengths are in millimeters.

    Attributes:
        center: The detector column, counted from 0, of the rotation axis. By default it is estimated.
        rows: Reconstruct only the detector rows from the first value up to, but without, the second.
        angles: A text or `.npy` file with one angle for each projection, in degrees or radians.
        angle_range: The angles of the first and the last of evenly spaced projections, in degrees.
        flat: A TIFF or `.npy` file with frames that show no sample.
        flat_level: The value of a uniform flat field.
        dark: A TIFF or `.npy` file with frames that were recorded without a beam.
        line_integrals: The projections are already `-log(transmission)`, so flats and darks are ignored.
        pixel_size: The size of a detector pixel. With it, the output is the attenuation per millimeter.
        geometry: The shape of the beam. By default it follows from the distances. "cone" is rejected.
        source_distance: The distance from the source of a fan beam to the rotation axis.
        detector_distance: The distance from the rotation axis to the detector of a fan beam.
    """

    task: ClassVar[str] = "ct"

    center: float | None = None
    rows: tuple[int, int] | None = None
    angles: Path | None = None
    angle_range: tuple[float, float] | None = None
    flat: Path | None = None
    flat_level: float | None = None
    dark: Path | None = None
    line_integrals: bool = False
    pixel_size: float | None = None
    geometry: Literal["parallel", "fan", "cone"] | None = None
    source_distance: float | None = None
    detector_distance: float | None = None

    def _validate_combination(self) -> None:
        super()._validate_combination()
        self._require_exclusive("angles", "angle_range")
        self._require_exclusive("flat", "flat_level", "line_integrals")
        self._require_exclusive("dark", "line_integrals")
        if self.axes is not None:
            raise ValueError(f"axes is {self.axes!r}, but a scan is always (angles, rows, detector): omit axes.")
        if self.geometry == "cone":
            raise ValueError(
                "geometry is 'cone', but cone-beam geometry is not supported. The central detector row is a fan beam: "
                "select it with rows (--rows), and set geometry to 'fan'."
            )
        for name in ("pixel_size", "source_distance", "flat_level"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} is {value}, but must be positive.")


_OPTION_CLASSES: dict[str, type[RestoreOptions]] = {
    option_class.task: option_class
    for option_class in (
        ImageOptions,
        DeblurOptions,
        InpaintOptions,
        UpscaleOptions,
        DemosaicOptions,
        MriOptions,
        CtOptions,
    )
}


def get_option_choices(option_class: type[RestoreOptions], name: str) -> tuple[str | int, ...]:
    """Return the permitted values of an option.

    Args:
        option_class: The options of a task.
        name: One of its fields that has a `Literal` type, such as "method".

    Returns:
        The values, without None.
    """
    return get_args(strip_optional(get_type_hints(option_class)[name]))


def _list_option_names(task: str) -> list[str]:
    """Return the names of the options that `task` accepts."""
    return [field.name for field in fields(_OPTION_CLASSES[task])]


def build_options(task: str, values: Mapping[str, object]) -> RestoreOptions:
    """Validate the keyword arguments `values` of `restore_file` for `task`.

    Raises:
        TypeError: An option is unknown, belongs to another task, is missing, or has the wrong type.
        ValueError: `task` is unknown, or a value or a combination of values is invalid.
    """
    if task not in _OPTION_CLASSES:
        raise ValueError(f"task is {task!r}; expected one of {', '.join(map(repr, _OPTION_CLASSES))}.")
    option_names = _list_option_names(task)
    for name in values:
        if name in option_names:
            continue
        if other_tasks := [other for other in _OPTION_CLASSES if name in _list_option_names(other)]:
            raise TypeError(f"The option {name} applies to {', '.join(map(repr, other_tasks))}, but task is {task!r}.")
        if similar_names := difflib.get_close_matches(name, option_names, n=1):
            raise TypeError(f"Unknown option {name}: did you mean {similar_names[0]}?")
        raise TypeError(f"Unknown option {name}. The task {task!r} accepts {', '.join(option_names)}.")
    arguments = dict(values)
    if arguments.get("device") is not None:
        # This accepts a `torch.device` without importing PyTorch.
        arguments["device"] = str(arguments["device"])
    return _OPTION_CLASSES[task](**arguments)  # type: ignore[arg-type]  # `__post_init__` checks the types.
