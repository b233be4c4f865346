"""An N-dimensional array of pages that are read one at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..operators import Axes, require_size
from ._grid import GridRefinement
from ._page import Page

# The letters that tifffile gives to an axis whose meaning the file does not specify.
UNNAMED_AXES = "IQ"


class LazyArray(Protocol):
    """An array that reads only what is indexed, such as a memory map or an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""

    def __getitem__(self, index: Any, /) -> Any:
        """Read the selected elements."""


class Header(Protocol):
    """The metadata of a stack in the terms of one file format."""

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return the metadata of the same scene on a finer grid."""


def get_page_axes(ndim: int) -> str:
    """Return the axis letters of a page with `ndim` axes: "YX", or "YXS" if it has channels."""
    return "YXS"[:ndim]


@dataclass(frozen=True, kw_only=True)
class RegionReader:
    """A `Stack.read_page` that can also read a part of several pages, without the rest of them.

    Attributes:
        prototype: A page with the shape, type and metadata of all pages, whose pixels take no memory.
        read_region: Maps page indices, rows and columns to values of shape (pages, rows, columns, ...).
        is_chunked: The file stores its pages in chunks. They may then have any size, and are solved in tiles.
    """

    prototype: Page
    read_region: Callable[[NDArray[np.intp], slice, slice], NDArray[Any]]
    is_chunked: bool = False

    def __call__(self, page_index: int) -> Page:
        """Read a whole page."""
        if self.is_chunked:
            require_size(*self.prototype.pixels.shape[:2])
        return replace(self.prototype, pixels=self.read_region(np.array([page_index]), slice(None), slice(None))[0])


def _read_array_region(
    values: LazyArray, axes: str, page_indices: NDArray[np.intp], rows: slice, columns: slice
) -> NDArray[Any]:
    """Implement `RegionReader.read_region` for an array. Pages that form a box are read at once, chunk by chunk."""
    page_axes = "YXS" if "S" in axes else "YX"
    lengths = {letter: length for letter, length in zip(axes, values.shape, strict=True) if letter not in page_axes}
    coordinates = np.unravel_index(page_indices, tuple(lengths.values())) if lengths else ()
    spans = {
        letter: slice(int(line.min()), int(line.max()) + 1) for letter, line in zip(lengths, coordinates, strict=True)
    }
    box_size = math.prod(span.stop - span.start for span in spans.values())
    if box_size != len(page_indices) or (np.diff(page_indices) <= 0).any():
        return np.concatenate(
            [_read_array_region(values, axes, index, rows, columns) for index in page_indices[:, None]]
        )
    spans |= {"Y": rows, "X": columns, "S": slice(None)}
    box = np.array(values[tuple(spans[letter] for letter in axes)])
    box = box.transpose([axes.index(letter) for letter in (*lengths, *page_axes)])
    return box.reshape(box_size, *box.shape[len(lengths) :])


@dataclass(frozen=True)
class Stack:
    """Pages of one shape, numbered in C order.

    Attributes:
        axes: One letter for each axis other than those of a page, in tifffile's convention, such as "TZC".
        shape: The length of each of `axes`.
        read_page: A function that returns the page with a given index.
        storage_axes: All the axes in the file's order, if those of a page are not the last ones.
        spacing: The voxel size in micrometers, (Z, Y, X) or (Y, X), if the file specifies it.
        wavelengths: The emission wavelength of each channel in nanometers, if the file specifies them.
        header: Format-specific metadata, which a writer of the same format preserves.
        time_step: The interval along the axis T in seconds, if the file specifies it.
        is_flux: Whether the values are integrals over their pixels, so that dividing a pixel divides its value.
        read_sigma: Returns the (H, W) noise standard deviation of the page with a given index, if the file stores it.
        read_bad_pixels: Returns where that page is flagged as invalid, shape (H, W), if the file stores a mask.
        channel_names: The name of each channel, if the file specifies them.
        affine: The (4, 4) map from (row, column, depth) indices to RAS patient coordinates in millimeters, if known.
        mosaic: The pattern of the color filter array over each page, such as "RGGB", if the file specifies one.
        jpeg_path: The file, if it is a JPEG, whose quantized coefficients `read_jpeg` can read.
    """

    axes: str
    shape: tuple[int, ...]
    read_page: Callable[[int], Page]
    storage_axes: str | None = None
    spacing: tuple[float, ...] | None = None
    wavelengths: tuple[float, ...] | None = None
    header: Header | None = None
    time_step: float | None = None
    is_flux: bool = False
    read_sigma: Callable[[int], NDArray[Any]] | None = None
    read_bad_pixels: Callable[[int], NDArray[np.bool_]] | None = None
    channel_names: tuple[str, ...] | None = None
    affine: NDArray[np.float64] | None = None
    mosaic: str | None = None
    jpeg_path: Path | None = None

    @classmethod
    def from_pages(cls, pages: Sequence[Page]) -> Self:
        """Build a stack of `pages` along one unnamed axis, or with no axis for a single page."""
        return cls.from_reader(len(pages), pages.__getitem__)

    @classmethod
    def from_reader(cls, page_count: int, read_page: Callable[[int], Page]) -> Self:
        """Build a stack like `from_pages`, from a function that reads each of `page_count` pages on demand."""
        if page_count > 1:
            return cls(axes="I", shape=(page_count,), read_page=read_page)
        return cls(axes="", shape=(), read_page=read_page)

    @classmethod
    def from_array(cls, values: LazyArray, axes: str, *, is_chunked: bool = False) -> Self:
        """Build a stack whose pages are read from an array on demand.

        Args:
            values: The array.
            axes: One letter for each of its axes, in any order. Y, X and S form a page.
            is_chunked: As in `RegionReader`.

        Returns:
            A stack over the remaining axes.

        Raises:
            ValueError: A page exceeds the pixel limit.
        """
        page_axes = "YXS" if "S" in axes else "YX"
        lengths = dict(zip(axes, values.shape, strict=True))
        stack_axes = "".join(letter for letter in axes if letter not in page_axes)
        shape = tuple(lengths[letter] for letter in stack_axes)
        if not is_chunked:
            require_size(lengths["Y"], lengths["X"])
        read_page = RegionReader(
            prototype=Page(np.broadcast_to(np.zeros((), values.dtype), [lengths[letter] for letter in page_axes])),
            read_region=functools.partial(_read_array_region, values, axes),
            is_chunked=is_chunked,
        )
        return cls(
            axes=stack_axes, shape=shape, read_page=read_page, storage_axes=None if axes.endswith(page_axes) else axes
        )

    def __len__(self) -> int:
        """Return the number of pages."""
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[Page]:
        """Read the pages in order."""
        return map(self.read_page, range(len(self)))

    @property
    def has_named_axes(self) -> bool:
        """Whether the meaning of any of `axes` is known."""
        return bool(self.axes.strip(UNNAMED_AXES))

    @property
    def region_reader(self) -> RegionReader | None:
        """`read_page`, if it can read regions. Replacing `read_page` therefore leaves no stale way to read them."""
        return self.read_page if isinstance(self.read_page, RegionReader) else None

    def read_prototype(self) -> Page:
        """Return a page with the shape, type and metadata of all pages. Its values are arbitrary."""
        return self.read_page(0) if self.region_reader is None else self.region_reader.prototype

    def read_region(self, page_indices: NDArray[np.intp], rows: slice, columns: slice) -> NDArray[Any]:
        """Return a part of the pixels of some pages, shape (pages, rows, columns, ...)."""
        if self.region_reader is not None:
            return self.region_reader.read_region(page_indices, rows, columns)
        return np.stack([self.read_page(int(index)).pixels[rows, columns].copy() for index in page_indices])

    def rename_axes(self, axes: str) -> Self:
        """Return this stack with other axis letters.

        Args:
            axes: One letter for each axis, those of a page included.

        Raises:
            ValueError: `axes` does not match the shape, or does not end in the axes of a page.
        """
        page_shape = self.read_prototype().pixels.shape
        page_axes = get_page_axes(len(page_shape))
        stack_axes = Axes.from_letters(axes, (*self.shape, *page_shape), "stack").letters.removesuffix(page_axes)
        if len(stack_axes) != len(self.shape) or self.storage_axes:
            raise ValueError(f"axes is {axes!r}, but must end in {page_axes}, the axes of each page.")
        return replace(self, axes=stack_axes)

    def refine_grid(self, refinement: GridRefinement) -> Self:
        """Return this stack with all its metadata adapted to a finer grid. The caller supplies the pixels."""
        if refinement.factor == 1:
            return self

        def refine_page(page: Page) -> Page:
            return replace(page, metadata=page.metadata.refine_grid(refinement))

        def read_page(page_index: int) -> Page:
            return refine_page(self.read_page(page_index))

        reader = self.region_reader
        spacing = self.spacing
        if spacing is not None:
            spacing = (*spacing[:-2], *(refinement.map_quantity(length, -1) for length in spacing[-2:]))
        return replace(
            self,
            read_page=read_page if reader is None else replace(reader, prototype=refine_page(reader.prototype)),
            spacing=spacing,
            header=None if self.header is None else self.header.refine_grid(refinement),
            affine=None if self.affine is None else refinement.map_affine(self.affine),
            read_sigma=None,
            read_bad_pixels=None,
        )

    def group_pages_along(self, axis: str) -> NDArray[np.intp]:
        """Group the page indices along one axis.

        Args:
            axis: An axis letter. If it is empty or not in `axes`, each page forms its own group.

        Returns:
            Page indices, shape (group count, axis length). The pages of a row differ only in their `axis` coordinate.
        """
        page_indices = np.arange(len(self)).reshape(self.shape)
        if not axis or axis not in self.axes:
            return page_indices.reshape(-1, 1)
        dimension = self.axes.rindex(axis)
        return np.moveaxis(page_indices, dimension, -1).reshape(-1, self.shape[dimension])

    def get_coordinate(self, page_index: int, axis: str) -> int:
        """Return the coordinate of a page along `axis`, or 0 if the stack has no such axis."""
        if axis not in self.axes:
            return 0
        return int(np.unravel_index(page_index, self.shape)[self.axes.index(axis)])

    def get_length(self, axis: str) -> int:
        """Return the length of `axis`, or 1 if the stack has no such axis."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def assemble_array(self, planes: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Join `planes`, one array for each page, into an array whose axes are in the file's order."""
        values = np.stack(planes).reshape(*self.shape, *planes[0].shape)
        if self.storage_axes:
            values = np.einsum(f"{self.axes}{get_page_axes(planes[0].ndim)}->{self.storage_axes}", values)
        return values
