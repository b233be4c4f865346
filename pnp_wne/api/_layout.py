"""Conversion between the caller's arrays and deepinv's layout.

Tensors follow deepinv, (B, C, H, W). NumPy arrays follow scikit-image, (H, W) or (H, W, C), or have named axes.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from .._doubts import merge_doubts
from ..execution import Result, TensorResult
from ..operators import Axes, CoilCovariance, FrameAxis, KSpaceAxes, NoiseModel, as_tensor, to_complex


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The array convention of the caller's measurement, which all other arguments and results share.

    Attributes:
        shape: The shape of the measurement; empty for a `TensorList`.
        axes: The named axes of a NumPy image, or None.
        is_tensor: The measurement is a tensor or a `TensorList`, so results are tensors.
        is_raw_kspace: The measurement is complex k-space with no batch axis, so the image is complex.
        specified_noise: The noise model as the caller gave it, or None.
        kspace_axes: The named axes of raw k-space, or None. `axes` are then those of the image.
    """

    shape: tuple[int, ...]
    axes: Axes | None
    is_tensor: bool
    is_raw_kspace: bool
    specified_noise: NoiseModel | CoilCovariance | None
    kspace_axes: KSpaceAxes | None = None

    def find_frame_axis(self, temporal: bool | None, image_count: int) -> FrameAxis | None:
        """Decide which images of the batch are the frames of a time series.

        Args:
            temporal: The argument of `solve`.
            image_count: The batch size.

        Returns:
            The position of time in the batch, or None if the images are independent.

        Raises:
            ValueError: `temporal` is not a boolean or None, or is True for a NumPy array without an axis T.
        """
        if temporal not in (None, True, False):
            raise ValueError(f"temporal is {temporal!r}: give True, False or None.")
        if self.axes is None:
            return FrameAxis(image_count) if temporal and image_count > 1 else None
        if temporal and "T" not in self.axes.letters:
            raise ValueError(
                f"temporal is True, but y has the axes {self.axes.letters}: label its time axis T in axes."
            )
        return self.axes.frame_axis if temporal is None or temporal else None

    def import_measurement_map(self, name: str, values: Tensor) -> Tensor:
        """Convert values that broadcast against the caller's measurement to deepinv's layout.

        Args:
            name: The parameter's name, for the error message.
            values: The values.

        Returns:
            Values that broadcast against the converted measurement.

        Raises:
            ValueError: They do not broadcast against the measurement.
        """
        length_pairs = zip(values.shape[::-1], self.shape[::-1], strict=False)
        if values.ndim > len(self.shape) or any(length not in (1, expected) for length, expected in length_pairs):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, which does not fit y: give one value, or {self.shape}."
            )
        values = values[(None,) * (len(self.shape) - values.ndim)]
        if self.kspace_axes is not None:
            return self.kspace_axes.to_batch(values)[:, None]
        if self.is_raw_kspace:
            return values.reshape(1, 1, -1, *values.shape[-2:])
        if self.is_tensor:
            return values
        return values[None] if self.axes is None else self.axes.to_batch(values)

    def import_spectrum(self, name: str, values: Tensor) -> Tensor:
        """Convert a power spectrum over the spatial axes of the caller's measurement to deepinv's layout.

        Args:
            name: The parameter's name, for error messages.
            values: The spectrum. Its axes are the trailing spatial axes, or it broadcasts against the measurement.

        Returns:
            Values that broadcast against the converted measurement.

        Raises:
            ValueError: The measurement is not an image or a volume, or the spectrum does not match its FFT grid.
        """
        if self.axes is not None and not self.is_raw_kspace:
            spatial_axes = [axis for axis, letter in enumerate(self.axes.letters) if letter in self.axes.spatial]
        elif len(self.shape) in (4, 5) and not self.is_raw_kspace:
            spatial_axes = list(range(2, len(self.shape)))
        else:
            raise ValueError(
                f"{name} requires y to be one array of images or volumes, and not k-space, a vector or a TensorList: "
                "give a noise level as sigma, or omit it."
            )
        given_shape = tuple(values.shape)
        shape = [1] * len(self.shape)
        axes = spatial_axes if values.ndim <= len(spatial_axes) else range(len(self.shape))
        for axis, length in zip(reversed(axes), reversed(given_shape), strict=False):
            shape[axis] = length
        length_pairs = zip(shape, self.shape, strict=True)
        if values.ndim > len(shape) or any(length not in (1, expected) for length, expected in length_pairs):
            spatial_size = tuple(self.shape[axis] for axis in spatial_axes)
            raise ValueError(
                f"{name} has shape {given_shape}, which does not fit y: give the power on the full FFT grid, with "
                f"shape {spatial_size} or {self.shape}."
            )
        return self.import_measurement_map(name, values.reshape(shape))

    def import_image(self, name: str, image: ArrayLike | Tensor) -> Tensor:
        """Convert an image in the form of `Result.x` to a batch.

        Args:
            name: The parameter's name, for error messages.
            image: The image.

        Returns:
            A tensor of shape (B or 1, C, *spatial), whose lengths have not been checked.

        Raises:
            ValueError: The image has too few axes.
        """
        x = as_tensor(image, name).detach()
        if self.axes is not None and x.ndim == len(self.axes.letters):
            return self.axes.to_batch(x)
        if x.ndim == 2 or (x.ndim == 3 and not isinstance(image, Tensor)):
            return Axes.from_letters(None, tuple(x.shape), name).to_batch(x)
        if x.ndim < 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}. It must be like the result.")
        return x

    def _remove_batch_axes(self, x: Tensor) -> Tensor:
        """Rearrange a batch to the axes of a NumPy image."""
        axes = self.axes or Axes("ZYX"[2 - x.ndim :], tuple(x.shape[2:]))
        return axes.from_batch(x)

    def export_image(self, x: Tensor) -> Any:
        """Convert a batch of images to the caller's convention: a tensor or a NumPy array."""
        if self.is_raw_kspace:
            x = self._remove_batch_axes((x if x.is_complex() else to_complex(x))[:, :1])
        elif not self.is_tensor:
            x = self._remove_batch_axes(x)
        return x.contiguous() if self.is_tensor else x.contiguous().numpy(force=True)

    def export_metric(self, values: Tensor) -> Any:
        """Convert values whose last axis is the batch. For NumPy, that axis becomes the non-image axes of `y`."""
        if self.is_tensor:
            return values
        outer_shape = () if self.axes is None else self.axes.get_lengths(self.axes.outer)
        return values.numpy(force=True).reshape((*values.shape[:-1], *outer_shape))[()]

    def export_measurement_map(self, values: Tensor) -> Any:
        """Undo `import_measurement_map`, for a measurement that is an image."""
        if self.is_tensor:
            return values
        array = self._remove_batch_axes(values).numpy(force=True)
        if values[0, 0].numel() > 1:
            return array
        # A value per channel broadcasts without its leading axes of length 1.
        return array.reshape(tuple(itertools.dropwhile(lambda length: length == 1, array.shape)))[()]

    def export_noise(self, noise_model: NoiseModel) -> NoiseModel:
        """Convert the parameters of an estimated noise model to the caller's convention."""
        return noise_model.transform(_NoiseExport(self))

    def export_result(self, result: TensorResult) -> Result[Any, Any]:
        """Convert every field of `result` to the caller's convention."""
        noise = self.specified_noise
        if noise is None:
            assert isinstance(result.noise, NoiseModel)
            noise = self.export_noise(result.noise)
        doubts: Any = result.doubts if self.is_tensor else merge_doubts(result.doubts)
        return Result(
            x=self.export_image(result.x),
            sigma=self.export_metric(result.sigma),
            iterations=self.export_metric(result.iterations),
            converged=self.export_metric(result.converged),
            misfit=self.export_metric(result.misfit),
            residuals=self.export_metric(result.residuals),
            method=result.method,
            doubts=doubts,
            noise=noise,
            bad_pixels=self.export_metric(result.bad_pixels),
            misfit_map=None if result.misfit_map is None else self.export_measurement_map(result.misfit_map),
        )


@dataclass(frozen=True)
class _NoiseExport:
    """The `ParameterTransform` from deepinv's layout to the caller's."""

    layout: Layout

    def map_image_sigma(self, name: str, values: Tensor) -> Any:
        return self.layout.export_metric(values)

    def map_sigma(self, name: str, values: Tensor) -> Any:
        return self.layout.export_measurement_map(values)

    map_value = map_sigma
    map_spectrum = map_sigma
