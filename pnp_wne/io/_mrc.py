"""Read and write MRC files, the format of electron microscopy, through mrcfile."""

import gzip
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ..runtime import require_extra
from ._grid import GridRefinement
from ._page import Page
from ._stack import Stack
from ._suffixes import get_suffix
from ._units import to_spacing

_ANGSTROMS_PER_MICROMETER = 1e4
_FORMAT_VERSION = 20141
_MODES = {"int8": 0, "int16": 1, "float32": 2, "uint16": 6, "float16": 12}
# MRC has no such types. Unsigned bytes are widened, because their meaning differs between programs.
_SUBSTITUTE_DTYPES = {"uint8": "uint16", "float64": "float32"}
# The space groups of a stack of 2-D images, of a volume, and of a stack of volumes.
_IMAGE_STACK = 0
_VOLUME = 1
_VOLUME_STACK = 401
# IMOD writes its stamp at this offset of the header, and then flags whose lowest bit means that bytes are signed.
_IMOD_STAMP_OFFSET = 152
_IMOD_STAMP = 1146047817


def _import_mrcfile() -> Any:
    """Return the module `mrcfile`."""
    with require_extra("formats", "An MRC file"):
        import mrcfile
    return mrcfile


def _get_cell_axes(fields: Any) -> str:
    """Return the axes of the unit cell along the sections, rows and columns, which is usually "zyx"."""
    numbers = [int(fields[name]) for name in ("maps", "mapr", "mapc")]
    return "".join("xyz"[number - 1] for number in numbers) if sorted(numbers) == [1, 2, 3] else "zyx"


def _get_voxel_length(fields: Any, cell_axis: str) -> float:
    """Return the voxel size along "x", "y" or "z" in angstroms, or 0 if it is unspecified."""
    return float(fields["cella"][cell_axis]) / (int(fields[f"m{cell_axis}"]) or math.inf)


@dataclass(frozen=True)
class _MrcHeader:
    """The header of an MRC input.

    Attributes:
        fields: The main header, as a structured scalar array in the file's byte order.
        extension: The extended header, which holds values such as the tilt angles.
    """

    fields: NDArray[Any]
    extension: bytes

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the header that samples the same unit cell more finely."""
        fields = self.fields.copy()
        for cell_axis, start_name in zip(_get_cell_axes(fields)[1:], ("nystart", "nxstart"), strict=True):
            origin = fields["origin"]
            origin[cell_axis] = refinement.map_origin(float(origin[cell_axis]), _get_voxel_length(fields, cell_axis))
            fields[f"m{cell_axis}"] *= refinement.factor
            fields[start_name] *= refinement.factor
        return replace(self, fields=fields)


def _has_unsigned_bytes(fields: NDArray[Any]) -> bool:
    """Return whether IMOD has marked the values of mode 0 as unsigned."""
    stamp, flags = np.frombuffer(fields.tobytes(), fields.dtype["mode"], 2, _IMOD_STAMP_OFFSET)
    return bool(fields["mode"] == _MODES["int8"] and stamp == _IMOD_STAMP and not flags & 1)


@contextmanager
def open_mrc_stack(path: Path) -> Iterator[Stack]:
    """Open an image, a volume or a stack of either. Rows and columns keep the file's order.

    Raises:
        ValueError: The file is truncated, or its values are complex.
    """
    mrcfile = _import_mrcfile()
    # Many programs omit the format's identifier or its machine stamp, which is not an error in permissive mode.
    open_file = mrcfile.open if path.suffix.lower() == ".gz" else mrcfile.mmap
    with open_file(path, permissive=True) as file:
        values = file.data
        if values is None:
            raise ValueError("the file is truncated, or its mode is not supported.")
        if values.dtype.kind == "c":
            raise ValueError("the values are complex; expected an image, and not its Fourier transform.")
        fields = np.array(file.header)
        if _has_unsigned_bytes(fields):
            values = values.view(np.uint8)
        is_image_stack = values.ndim == 3 and (fields["ispg"] == _IMAGE_STACK or get_suffix(path) == ".mrcs")
        axes = "IYX" if is_image_stack else "TZYX"[-values.ndim :]
        lengths = [_get_voxel_length(fields, axis) / _ANGSTROMS_PER_MICROMETER for axis in _get_cell_axes(fields)]
        extension = b"" if file.extended_header is None else file.extended_header.tobytes()
        yield replace(Stack.from_array(values, axes), spacing=to_spacing(lengths), header=_MrcHeader(fields, extension))


def find_unsupported_mrc_feature(pages: Sequence[Page]) -> str | None:
    """Name a feature of the first `pages` of some stacks that an MRC file cannot store, if there is one."""
    page = pages[0]
    if len(pages) > 1:
        return f"{len(pages)} separate images"
    if page.pixels.ndim > 2 or page.alpha is not None:
        return "color or alpha"
    return None if page.storage_dtype.name in _MODES | _SUBSTITUTE_DTYPES else f"{page.storage_dtype.name} values"


def require_mrc_writable(stacks: Sequence[Stack]) -> None:
    """Raise unless mrcfile is installed, and the axes are those of an image, a volume or a stack of either."""
    _import_mrcfile()
    stack = stacks[0]
    axes = "".join(letter for letter, length in zip(stack.axes, stack.shape, strict=True) if length > 1)
    if len(axes) > 2 or (len(axes) == 2 and axes[1] != "Z"):
        raise ValueError(f"An MRC file cannot hold the axes {axes}YX: write a .tif.")


def _build_new_fields(stack: Stack, page_shape: tuple[int, ...]) -> NDArray[Any]:
    """Return the header, without its statistics, for a stack from another format."""
    fields = np.zeros((), _import_mrcfile().dtypes.HEADER_DTYPE)
    fields["nversion"] = _FORMAT_VERSION
    fields["mapc"], fields["mapr"], fields["maps"] = 1, 2, 3
    fields["cellb"] = (90, 90, 90)
    depth = stack.get_length("Z")
    fields["ispg"] = _IMAGE_STACK if depth == 1 else _VOLUME if depth == len(stack) else _VOLUME_STACK
    spacing = (0, 0, 0, *(stack.spacing or ()))[-3:]
    for axis, count, length in zip("zyx", (depth, *page_shape), spacing, strict=True):
        fields[f"m{axis}"] = count
        fields["cella"][axis] = count * length * _ANGSTROMS_PER_MICROMETER
    return fields


def write_mrc(file: BinaryIO, stack: Stack, *, compress: bool) -> None:
    """Write a stack page by page, with the header of an MRC input or else with its voxel size."""
    first_page = stack.read_prototype()
    page_shape = first_page.pixels.shape
    header = stack.header
    if not isinstance(header, _MrcHeader):
        header = _MrcHeader(fields=_build_new_fields(stack, page_shape), extension=b"")
    fields = header.fields.copy()
    dtype_name = _SUBSTITUTE_DTYPES.get(first_page.storage_dtype.name, first_page.storage_dtype.name)
    dtype = np.dtype(dtype_name).newbyteorder(fields.dtype["mode"].byteorder)
    fields["mode"] = _MODES[dtype_name]
    fields["nz"], fields["ny"], fields["nx"] = len(stack), *page_shape
    fields["map"] = b"MAP "
    fields["machst"] = _import_mrcfile().utils.machine_stamp_from_byte_order(dtype.byteorder)

    # The header precedes the values, so its statistics take a pass of their own.
    planes = (page.to_stored().astype(float) for page in stack)
    minima, maxima, means, variances = np.array(
        [(plane.min(), plane.max(), plane.mean(), plane.var()) for plane in planes]
    ).T
    fields["dmin"], fields["dmax"], fields["dmean"] = minima.min(), maxima.max(), means.mean()
    fields["rms"] = np.sqrt(variances.mean() + means.var())
    with gzip.GzipFile("", "wb", fileobj=file, mtime=0) if compress else nullcontext(file) as stream:
        stream.write(fields.tobytes() + header.extension)
        for page in stack:
            stream.write(page.to_stored().astype(dtype).tobytes())
