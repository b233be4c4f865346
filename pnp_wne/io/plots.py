"""Draw figures without a window or Matplotlib's global state."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..runtime import write_atomically

_PANEL_WIDTH_INCHES = 4.2
_PANEL_HEIGHT_INCHES = 4
_DOTS_PER_INCH = 110
# The default display range excludes outliers such as hot pixels.
_DISPLAY_PERCENTILES = (0.1, 99.9)


def create_panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of panels.

    Args:
        columns: The number of panels in each row.
        rows: The number of rows.

    Returns:
        The figure, and its panels in row-major order.
    """
    figure = Figure(figsize=(_PANEL_WIDTH_INCHES * columns, _PANEL_HEIGHT_INCHES * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def show_image(axes: Axes, image: NDArray[Any], title: str, limits: tuple[float, float] | None = None) -> None:
    """Draw an image in a panel.

    Args:
        axes: The panel.
        image: Values in any units, shape (H, W) or (H, W, C). Complex values are shown as magnitudes. Three channels
            are shown as RGB, and any other number is averaged.
        title: Plain text.
        limits: The values of black and white. By default they are the percentiles 0.1 and 99.9.
    """
    image = np.nan_to_num(np.abs(image) if np.iscomplexobj(image) else image.astype(np.float64))
    black, white = limits or np.percentile(image, _DISPLAY_PERCENTILES)
    normalized = ((image - black) / ((white - black) or 1)).clip(0, 1)
    if normalized.ndim == 3 and normalized.shape[2] != 3:
        normalized = normalized.mean(2)
    axes.imshow(normalized, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title, parse_math=False)
    axes.set_axis_off()


def encode_figure(figure: Figure) -> bytes:
    """Return the content of a PNG file that shows `figure`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, as PNG."""
    write_atomically(path, encode_figure(figure))
