"""Reconstruction of RGB images from the mosaic of a color sensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import io, operators
from ..api import detect_bayer_patterns
from ..io import ColorCalibration, Page, Stack
from ._array_solver import ArrayOutput
from ._image_tasks import ImageTask
from ._options import DemosaicOptions
from ._page_group import PageGroup
from ._srgb import SrgbCurve

# No sensor is less sensitive to one color than this fraction of another. A lower contrast is due to the scene.
_MIN_COLOR_GAIN = 0.25
# Larger differences between pixels of one color may be defects.
_CONTRAST_QUANTILE = 0.95


def _estimate_color_gains(y: NDArray[Any], tile: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the contrast of each color of an (H, W) mosaic relative to the largest; `tile` has shape (3, n, n)."""
    period = tile.shape[1]
    contrasts = np.zeros((period, period), np.float32)
    for row, column in np.ndindex(period, period):
        differences = np.abs(np.diff(y[row::period, column::period].astype(np.float32)))
        differences = differences[np.isfinite(differences)]
        if differences.size:
            contrasts[row, column] = np.quantile(differences, _CONTRAST_QUANTILE)
    gains = (tile * contrasts).sum((1, 2)) / tile.sum((1, 2))
    return (gains / gains.max()).clip(_MIN_COLOR_GAIN) if gains.any() else np.ones(3, np.float32)


class DemosaicTask(ImageTask):
    """Joint demosaicing and denoising of each page. A camera raw file is also converted to sRGB."""

    options: DemosaicOptions
    supports_time_series = False

    @contextmanager
    def open_input(self, path: Path) -> Iterator[list[Stack]]:
        """Read a DNG like other raw files, with its calibration."""
        if io.get_suffix(path) in io.CAMERA_RAW_SUFFIXES:
            yield [io.read_camera_raw(path)]
        else:
            with super().open_input(path) as stacks:
                yield stacks

    def select_depth_axis(self, stack: Stack) -> str:
        return ""

    def _select_pattern(self, group: PageGroup) -> str:
        """Return the specified pattern, or else the file's if the data does not contradict it."""
        if group.y.ndim != 2:
            raise ValueError(f"the image has {group.y.shape[2]} channels, but a mosaic has only one.")
        if self.options.pattern is not None:
            return self.options.pattern
        declared = group.stack.mosaic
        detected = detect_bayer_patterns(torch.from_numpy(group.y.astype(np.float32)))
        if declared is not None and (not detected or declared in detected or len(declared) != len(detected[0])):
            return declared
        cause = "does not specify its pattern" if declared is None else f"wrongly specifies the pattern {declared}"
        choices = " or ".join(detected or ["RGGB", "BGGR", "GRBG", "GBRG"])
        raise ValueError(f"the file {cause}: give pattern (--pattern), which is {choices}.")

    def _convert_to_srgb(self, x: NDArray[Any], calibration: ColorCalibration) -> NDArray[Any]:
        """Convert sensor colors to sRGB, in the range of the output's type."""
        dtype_name = "uint16" if self.options.dtype in (None, "input") else self.options.dtype
        curve = SrgbCurve.from_dtype(np.dtype(dtype_name))
        return curve.to_encoded(curve.white_level * calibration.to_linear_srgb(x))

    def _solve_balanced(self, group: PageGroup, pattern: str) -> ArrayOutput:
        """Solve for colors of equal contrast, as the prior expects them, and convert them back to the sensor's."""
        tile = operators.demosaicing(pattern).tile
        gains = _estimate_color_gains(group.y, tile[0].numpy())
        operator = operators.Mosaic(tile * torch.from_numpy(gains)[:, None, None])
        result = self.solver.solve_array(
            operator, group.y, group.axes, hidden_mask=group.hidden_mask, file_sigma=group.sigma
        )
        return replace(
            result.transform_images(lambda image: image * gains),
            misfit_map=None if result.misfit_map is None else result.misfit_map.sum(-1),
            notes=(*result.notes, f"{pattern.upper()} mosaic"),
        )

    def solve_group(self, group: PageGroup) -> ArrayOutput:
        pattern = self._select_pattern(group)
        calibration = group.stack.header
        if self.options.sensor_colors or not isinstance(calibration, ColorCalibration):
            return self._solve_balanced(group, pattern)
        if self.options.samples:
            raise ValueError("samples (--samples) of a camera raw file requires sensor_colors (--sensor-colors).")
        result = self._solve_balanced(group, pattern)
        x = self._convert_to_srgb(result.x, calibration)
        return replace(result, x=x, notes=(*result.notes, "converted to sRGB"))

    def transform_undefined_mask(
        self, is_undefined: NDArray[np.bool_], stack: Stack, page_index: int
    ) -> NDArray[np.bool_]:
        return is_undefined[..., None]

    def adapt_output_stack(self, stack: Stack, output_path: Path) -> Stack:
        """Remove the metadata that describes one channel. A FITS header is kept; its writer stores RGB as a cube."""
        if io.is_nifti(output_path):
            raise ValueError(f"{output_path} cannot hold color: write a .tif.")

        def read_page(page_index: int) -> Page:
            page = stack.read_page(page_index)
            return replace(page, metadata=replace(page.metadata, icc_profile=None, lookup_table=None, is_rgb=True))

        header = stack.header if io.is_fits(output_path) else None
        return replace(stack, read_page=read_page, header=header, storage_axes=None, mosaic=None)
