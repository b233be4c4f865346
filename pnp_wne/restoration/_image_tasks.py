"""The operator and the task-specific steps of denoising, inpainting and upscaling. Deblurring has its own module."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from deepinv import physics
from numpy.typing import NDArray

from .. import io, operators
from ..io import Stack
from ._alpha import inpaint_alpha, upscale_alpha
from ._array_solver import ArrayOutput, ArraySolver
from ._frame_groups import stack_frames
from ._jpeg import restore_jpeg
from ._options import ImageOptions, InpaintOptions, UpscaleOptions
from ._page_group import PageGroup


class ImageTask:
    """Denoising, and the default behavior that the other image tasks override.

    Attributes:
        options: The validated options.
        solver: The solver that all files share.
        scale_factor: The ratio of the output's height and width to the input's.
        supports_time_series: `solve_group` solves all of `PageGroup.frames`, and returns images with an axis T.
    """

    supports_time_series = True

    def __init__(self, options: ImageOptions, solver: ArraySolver) -> None:
        self.options = options
        self.solver = solver
        self.scale_factor = 1
        if options.pattern not in (None, "none"):
            # This rejects an invalid pattern before any input is read.
            operators.demosaicing(options.pattern)

    def open_input(self, path: Path) -> AbstractContextManager[list[Stack]]:
        """Open the stacks of an input file."""
        return io.open_stacks(path, self.options.dataset, self.options.axes)

    def adapt_output_stack(self, stack: Stack, output_path: Path) -> Stack:
        """Return the stack to write, or raise a `ValueError` if the format of `output_path` cannot hold it."""
        return stack

    def get_mosaic(self, stack: Stack) -> str | None:
        """Return the `mosaic` argument of `solve`: from the options, or else from the file, or else "auto"."""
        pattern = self.options.pattern or stack.mosaic or "auto"
        return None if pattern == "none" else pattern

    def get_spacing(self, stack: Stack) -> tuple[float, ...] | None:
        """Return the voxel size of `stack` in micrometers, if it is known."""
        return stack.spacing

    def select_depth_axis(self, stack: Stack) -> str:
        """Return the letter of the axis whose pages are solved together, or "" to solve each page separately."""
        return "Z" if stack.get_length("Z") > 1 and not self.options.planes else ""

    def get_observed_mask(self, stack: Stack, page_indices: NDArray[np.intp]) -> NDArray[np.bool_] | None:
        """Return which pixels of some pages the operator observes, shape (pages, H, W), or None for all."""
        return None

    def build_operator(self, group: PageGroup) -> physics.LinearPhysics:
        """Return the forward operator for one page or volume."""
        return physics.Denoising()

    def require_tiling_support(self) -> None:
        """Raise a `ValueError` if the options cannot be applied to a volume tile by tile."""

    def _solve_with_operator(
        self, operator: physics.LinearPhysics, group: PageGroup, *, in_linear_light: bool = False
    ) -> ArrayOutput:
        """Reconstruct `group` with `operator`, using the hidden pixels and the noise map of its file."""
        if result := restore_jpeg(self.solver, self.options, operator, group, in_linear_light=in_linear_light):
            return result
        measurement = stack_frames(group.frames) if group.frames else group
        return self.solver.solve_array(
            operator,
            measurement.y,
            measurement.axes,
            hidden_mask=measurement.hidden_mask,
            file_sigma=measurement.sigma,
            in_linear_light=in_linear_light,
            mosaic=self.get_mosaic(group.stack),
        )

    def solve_group(self, group: PageGroup) -> ArrayOutput:
        """Reconstruct one page or volume in one step. The images of the result have the axes `group.axes`."""
        return self._solve_with_operator(self.build_operator(group), group)

    def postprocess_tile(self, result: ArrayOutput, group: PageGroup, window: tuple[slice, ...]) -> None:
        """Modify `result` in place. It covers `window` of the (pages, H, W) of `group`."""

    def transform_alpha(self, alpha: NDArray[Any], stack: Stack, page_index: int) -> NDArray[Any]:
        """Return the alpha channel of one output page, from that of the input page."""
        return alpha

    def transform_undefined_mask(
        self, is_undefined: NDArray[np.bool_], stack: Stack, page_index: int
    ) -> NDArray[np.bool_]:
        """Return which values of one output page stay undefined, from those of the input page, shape (H, W, ...)."""
        return is_undefined.repeat(self.scale_factor, axis=0).repeat(self.scale_factor, axis=1)


class InpaintTask(ImageTask):
    """Filling in the pixels that a mask marks as missing."""

    options: InpaintOptions

    def __init__(self, options: InpaintOptions, solver: ArraySolver) -> None:
        super().__init__(options, solver)
        assert options.mask is not None
        self._mask = io.read_mask(options.mask, options.invert_mask)
        # This rejects an invalid mask before any input is read.
        operators.inpainting(self._mask, "ZYX"[-self._mask.ndim :])

    def get_observed_mask(self, stack: Stack, page_indices: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Select from a mask that has one page for all pages, one for each page, or one for each depth."""
        if self._mask.ndim == 2:
            return np.broadcast_to(self._mask, (len(page_indices), *self._mask.shape))
        if len(self._mask) == len(stack):
            return self._mask[page_indices]
        if len(self._mask) == stack.get_length("Z"):
            return self._mask[[stack.get_coordinate(page_index, "Z") for page_index in page_indices]]
        raise ValueError(
            f"mask has {len(self._mask)} pages; expected one, or one for each depth or each of {len(stack)} pages."
        )

    def build_operator(self, group: PageGroup) -> physics.LinearPhysics:
        if group.frames:
            masks = np.stack([self.get_observed_mask(group.stack, frame.page_indices) for frame in group.frames])
            return operators.inpainting(masks, "TZYX") if group.is_volume else operators.inpainting(masks[:, 0], "TYX")
        mask = self.get_observed_mask(group.stack, group.page_indices)
        return operators.inpainting(mask, "ZYX") if group.is_volume else operators.inpainting(mask[0], "YX")

    def postprocess_tile(self, result: ArrayOutput, group: PageGroup, window: tuple[slice, ...]) -> None:
        """Copy the observed pixels from the input, unless they are to be denoised."""
        if self.options.denoise:
            return
        pixels = group.pixels[window]
        is_preserved = self.get_observed_mask(group.stack, group.page_indices)[:, *group.region][window]
        if pixels.ndim > is_preserved.ndim:
            is_preserved = is_preserved[..., None]
        if pixels.dtype.kind in "fc":
            is_preserved = is_preserved & np.isfinite(pixels)
        np.copyto(result.x, pixels, where=is_preserved)
        if result.std is not None:
            np.copyto(result.std, 0, where=is_preserved)

    def transform_alpha(self, alpha: NDArray[Any], stack: Stack, page_index: int) -> NDArray[Any]:
        return inpaint_alpha(alpha, self.get_observed_mask(stack, np.array([page_index]))[0])

    def transform_undefined_mask(
        self, is_undefined: NDArray[np.bool_], stack: Stack, page_index: int
    ) -> NDArray[np.bool_]:
        """Define the pixels that the mask selects for inpainting."""
        is_observed = self.get_observed_mask(stack, np.array([page_index]))[0]
        return np.asarray(is_undefined & (is_observed if is_undefined.ndim == 2 else is_observed[..., None]))


class UpscaleTask(ImageTask):
    """Super-resolution of each page by an integer factor."""

    def __init__(self, options: UpscaleOptions, solver: ArraySolver) -> None:
        super().__init__(options, solver)
        self.scale_factor = options.factor

    def select_depth_axis(self, stack: Stack) -> str:
        return ""

    def build_operator(self, group: PageGroup) -> physics.LinearPhysics:
        return operators.downsampling(self.scale_factor)

    def transform_alpha(self, alpha: NDArray[Any], stack: Stack, page_index: int) -> NDArray[Any]:
        return upscale_alpha(alpha, self.scale_factor)
