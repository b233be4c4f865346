"""The pages of a stack that are solved together."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io import Stack


@dataclass(frozen=True, kw_only=True)
class PageGroup:
    """One page, or the pages of one volume, loaded into memory.

    Attributes:
        stack: The stack that the pages belong to.
        page_indices: Their indices in `stack`, ordered by depth.
        pixels: Their values in the file's type, shape (pages, H, W) or (pages, H, W, C).
        hidden_pixels: The observed pixels that alpha hides or the file flags, shape (pages, H, W), if there are any.
        noise_map: The noise standard deviation that the file stores, shape (pages, H, W), if it is to be used.
        region: The rows and columns of each page that the arrays cover.
        frames: The time series that is solved together, of which this group is one frame; or empty.
    """

    stack: Stack
    page_indices: NDArray[np.intp]
    pixels: NDArray[Any]
    hidden_pixels: NDArray[np.bool_] | None
    noise_map: NDArray[Any] | None = None
    region: tuple[slice, slice] = (slice(None), slice(None))
    frames: tuple["PageGroup", ...] = ()

    @property
    def is_volume(self) -> bool:
        """Whether there are several pages."""
        return len(self.pixels) > 1

    @property
    def axes(self) -> str:
        """The axis letters of `y`."""
        letters = "ZYXS"[: self.pixels.ndim]
        return letters if self.is_volume else letters[1:]

    @property
    def y(self) -> NDArray[Any]:
        """The measurement for the solver: `pixels`, without the page axis for a single page."""
        return self.pixels if self.is_volume else self.pixels[0]

    @property
    def hidden_mask(self) -> NDArray[np.bool_] | None:
        """`hidden_pixels`, with the spatial shape of `y`."""
        if self.hidden_pixels is None or self.is_volume:
            return self.hidden_pixels
        return np.asarray(self.hidden_pixels[0])

    @property
    def sigma(self) -> NDArray[Any] | None:
        """`noise_map`, with the shape of `y`."""
        if self.noise_map is None or self.is_volume:
            return self.noise_map
        return np.asarray(self.noise_map[0])

    def count_hidden_values(self, window: tuple[slice, ...]) -> int:
        """Return the number of hidden values in `window` of (pages, H, W), over all channels."""
        if self.hidden_pixels is None:
            return 0
        return int(self.hidden_pixels[window].sum()) * (self.pixels.size // self.hidden_pixels.size)
