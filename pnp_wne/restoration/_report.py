"""The figure that the `report` option writes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._doubts import format_doubts
from ..io.plots import create_panels, encode_figure, show_image
from ._array_solver import ArrayOutput

# The display range of the whitened residual, in noise standard deviations.
_RESIDUAL_LIMITS = (-3, 3)


def _extract_sections(pages: NDArray[Any]) -> NDArray[Any]:
    """Return the middle page of (pages, H, W, ...), and for a volume its middle XZ section below a black line."""
    xy_section: NDArray[Any] = pages[len(pages) // 2]
    if len(pages) == 1:
        return xy_section
    xz_section = pages[:, len(xy_section) // 2]
    return np.concatenate([xy_section, np.zeros_like(xy_section[:2]), xz_section])


def draw_report(input_pages: NDArray[Any], result: ArrayOutput) -> bytes:
    """Return a PNG file of the input, the result and its diagnostics. All images are (pages, H, W, ...)."""
    image_panels: list[tuple[NDArray[Any], str, tuple[float, float] | None]] = [
        (_extract_sections(input_pages), "Input", None),
        (_extract_sections(result.x), "Result", None),
    ]
    if result.misfit_map is not None:
        title = "Misfit over noise: it should show no structure"
        image_panels.append((_extract_sections(result.misfit_map), title, _RESIDUAL_LIMITS))
    if result.kernel is not None:
        image_panels.append((result.kernel, "Kernel", (0, result.kernel.max())))
    figure, panels = create_panels(len(image_panels) + 1)
    for panel, (image, title, limits) in zip(panels[:-1], image_panels, strict=True):
        show_image(panel, image, title, limits)

    last_panel = panels[-1]
    if result.std is not None:
        show_image(last_panel, _extract_sections(result.std), "Standard deviation of the samples")
    if result.residuals is not None:
        last_panel.plot(np.arange(len(result.residuals)) + 1, result.residuals, marker=".")
        last_panel.set(title="Convergence", xlabel="Denoiser calls", ylabel="Residual")
        last_panel.set_yscale("log" if result.residuals.min() > 0 else "linear")
    if result.metrics.doubts:
        figure.suptitle("\n".join(format_doubts([result.metrics.doubts])), color="firebrick", fontsize="medium")
    return encode_figure(figure)
