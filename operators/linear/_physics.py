"""deepinv operators for real measurements, which accept images of any size."""

import copy
from typing import Any

import torch
from deepinv.physics import MRI, Blur, LinearPhysics, MultiCoilMRI
from deepinv.utils import MRIMixin
from torch import Tensor

from ..core import slice_last_axes, to_channels, to_complex
from ._sense_layout import BatchNufft


class ValidConvolution(Blur):  # type: ignore[misc]
    """A blur that assumes nothing beyond the boundary, so that its domain is larger than the measurement.

    Args:
        kernel: Tensor (B or 1, C or 1, H, W) or (B or 1, C or 1, D, H, W), which is used as it is.
        spacing: Voxel pitch of `kernel`, if it is to be resampled to the pitch of the data.
    """

    def __init__(self, kernel: Tensor, spacing: tuple[float, ...] | None = None) -> None:
        """Store `kernel` as the buffer `filter`."""
        super().__init__(kernel, padding="valid", use_fft=True, device=kernel.device)
        self.spacing = spacing

    def A(self, x: Tensor, **options: Any) -> Tensor:
        """Convolve images with the kernel, in their own precision.

        Args:
            x: Images (B, C, *size).
            **options: Parameters to update first, such as `filter`.

        Returns:
            Data that is smaller than `x` by the kernel size minus 1 along each spatial axis.
        """
        self.update_parameters(**options)
        blurred: Tensor = self.conv[self.filter.ndim - 2](x, self.filter.to(x.dtype), padding="valid")
        return blurred

    def crop(self, x: Tensor) -> Tensor:
        """Crop images to the region that corresponds to the measurement.

        Args:
            x: Images (..., *size) on the whole domain.

        Returns:
            A view with the spatial size of `A(x)`.
        """
        extent = self.filter.shape[2:]
        window = [
            slice((kernel_length - 1) // 2, length - kernel_length // 2)
            for length, kernel_length in zip(x.shape[-len(extent) :], extent, strict=True)
        ]
        return slice_last_axes(x, window)


class ValidDownsampling(LinearPhysics):  # type: ignore[misc]
    """Antialiased bicubic downsampling that assumes nothing beyond the boundary.

    The filter is Keys' cubic kernel with `a = -0.5`, stretched by `factor` and centered on each block of pixels.

    Args:
        factor: Downsampling factor along rows and columns.
    """

    def __init__(self, factor: int) -> None:
        """Build the buffer `filter`."""
        super().__init__()
        self.factor = factor
        length = 4 * factor - factor % 2
        self._margin = (length - factor) // 2
        distance = (torch.arange(length) - (length - 1) / 2).abs() / factor
        main_lobe = (1.5 * distance - 2.5) * distance**2 + 1
        negative_lobe = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
        weights = torch.where(distance <= 1, main_lobe, negative_lobe)
        self.register_buffer("filter", torch.outer(weights, weights)[None, None] / weights.sum() ** 2)

    def A(self, x: Tensor, **_: Any) -> Tensor:
        """Filter and decimate the images `x`, of shape (B, C, H, W)."""
        return torch.conv2d(x, self._expand_filter(x), stride=self.factor, groups=x.shape[1])

    def A_adjoint(self, y: Tensor, **_: Any) -> Tensor:
        """Map the data `y` to the whole domain, which has a margin around `factor` times the size of `y`."""
        return torch.conv_transpose2d(y, self._expand_filter(y), stride=self.factor, groups=y.shape[1])

    def crop(self, x: Tensor) -> Tensor:
        """Crop images to the region that corresponds to the measurement.

        Args:
            x: Images (..., H, W) on the whole domain.

        Returns:
            A view with `factor` times the spatial size of `A(x)`.
        """
        return x[..., self._margin : -self._margin, self._margin : -self._margin]

    def _expand_filter(self, like: Tensor) -> Tensor:
        """Return one copy of the filter per channel of `like`, in its dtype and on its device."""
        filters: Tensor = self.filter.to(like).expand(like.shape[1], -1, -1, -1)
        return filters


class Mosaic(LinearPhysics):  # type: ignore[misc]
    """A color filter array, from RGB images (B, 3, H, W) to raw sensor values (B, 1, H, W).

    Args:
        tile: The repeating pattern (1, 3, h, w) of zeros and ones.
    """

    def __init__(self, tile: Tensor) -> None:
        """Store `tile` as a buffer."""
        super().__init__()
        self.register_buffer("tile", tile)

    def build_mask(self, image: Tensor) -> Tensor:
        """Repeat the pattern over an image.

        Args:
            image: Tensor (..., H, W) that determines the size, dtype and device.

        Returns:
            Mask (1, 3, H, W).
        """
        height, width = image.shape[-2:]
        repeats = (-(-height // self.tile.shape[2]), -(-width // self.tile.shape[3]))
        mask: Tensor = self.tile.to(image).tile(repeats)[..., :height, :width]
        return mask

    def A(self, x: Tensor, **_: Any) -> Tensor:
        """Select one color at each pixel of the RGB images `x`."""
        return (self.build_mask(x) * x).sum(1, keepdim=True)

    def A_adjoint(self, y: Tensor, **_: Any) -> Tensor:
        """Write each raw value of `y` to its color channel, with zeros in the other two."""
        return self.build_mask(y) * y


class _MultiMapMRI(LinearPhysics):  # type: ignore[misc]
    """Parallel MRI with one complex image per set of coil maps, stored as (B, 2 sets, H, W).

    Args:
        coil_maps: Complex sensitivities (B, sets, coils, H, W).
    """

    three_d = False

    def __init__(self, coil_maps: Tensor) -> None:
        super().__init__()
        self.register_buffer("coil_maps", coil_maps)

    def A(self, x: Tensor, **_: Any) -> Tensor:
        """Map the images `x` to k-space (B, 2, coils, ...), with the real and imaginary parts along axis 1."""
        coil_images = (self.coil_maps * to_complex(x)[:, :, None]).sum(1)
        samples = self._to_kspace(coil_images)
        return torch.stack([samples.real, samples.imag], dim=1)

    def A_adjoint(self, y: Tensor, **_: Any) -> Tensor:
        """Map the k-space `y` to coil-combined images (B, 2 sets, H, W)."""
        coil_images = self._from_kspace(torch.complex(y[:, 0], y[:, 1]))
        return to_channels((self.coil_maps.conj() * coil_images[:, None]).sum(2))

    def crop(self, x: Tensor) -> Tensor:
        """Combine the images of all sets into one.

        Args:
            x: Images (B, 2 sets, H, W).

        Returns:
            Images (B, 2, H, W), with the root sum of squares over the sets and the phase of the first set.
        """
        if x.ndim < 4 or x.shape[1] == 2:
            return x
        images = to_complex(x)
        magnitude = images[:, :1].abs().hypot(images[:, 1:].abs().norm(dim=1, keepdim=True))
        return to_channels(torch.polar(magnitude, images[:, :1].angle()))

    def _to_kspace(self, coil_images: Tensor) -> Tensor:
        """Sample the Fourier transform of complex images (B, coils, H, W)."""
        raise NotImplementedError

    def _from_kspace(self, samples: Tensor) -> Tensor:
        """Apply the adjoint of `_to_kspace`."""
        raise NotImplementedError


class SoftSenseMRI(_MultiMapMRI):
    """Cartesian MRI with several sets of coil maps, for anatomy that exceeds the field of view and aliases into it.

    Images are (B, 2 sets, H, W), and the data is centered k-space (B, 2, coils, H, W).

    Args:
        mask: Centered sampling mask that broadcasts against (B, coils, H, W).
        coil_maps: Complex sensitivities (B, sets, coils, H, W).
    """

    def __init__(self, mask: Tensor, coil_maps: Tensor) -> None:
        """Store `mask` and `coil_maps` as buffers."""
        super().__init__(coil_maps)
        self.register_buffer("mask", mask)

    def _to_kspace(self, coil_images: Tensor) -> Tensor:
        samples: Tensor = self.mask * MRIMixin.fft(coil_images)
        return samples

    def _from_kspace(self, samples: Tensor) -> Tensor:
        coil_images: Tensor = MRIMixin.ifft(self.mask * samples)
        return coil_images


class NonCartesianMRI(_MultiMapMRI):
    """MRI along an arbitrary 2-D trajectory. Images are (B, 2 sets, H, W), and the data is (B, 2, coils, M).

    The transforms run on the host. They are differentiable with respect to the images, the data and the coil maps.
    A trajectory that requires a gradient raises ValueError when the operator is used in grad mode.

    Args:
        trajectory: Frequencies (M, 2) or (B, M, 2) in cycles per field of view, the row frequency first.
        coil_maps: Complex sensitivities (B, sets, coils, H, W).
    """

    def __init__(self, trajectory: Tensor, coil_maps: Tensor) -> None:
        """Store the arguments, and prepare the NUFFT."""
        super().__init__(coil_maps)
        self.trajectory = trajectory
        self._nufft = BatchNufft(trajectory, tuple(coil_maps.shape[3:]))

    def _to_kspace(self, coil_images: Tensor) -> Tensor:
        require_constant_trajectory(self.trajectory)
        return self._nufft.forward(coil_images)

    def _from_kspace(self, samples: Tensor) -> Tensor:
        require_constant_trajectory(self.trajectory)
        return self._nufft.adjoint(samples.flatten(2))


MRI_PHYSICS = (MRI, MultiCoilMRI, SoftSenseMRI, NonCartesianMRI)


def require_constant_trajectory(trajectory: Tensor) -> None:
    """Reject a learnable k-space trajectory, whose gradient would otherwise be silently missing.

    Args:
        trajectory: Frequencies (M, 2).

    Raises:
        ValueError: If `trajectory` requires a gradient and grad mode is enabled.
    """
    if trajectory.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "trajectory requires a gradient, but FINUFFT is not differentiable with respect to it. "
            "Pass trajectory.detach(), or write the transform in PyTorch as a deepinv LinearPhysics."
        )


def attach_coil_covariance(operator: LinearPhysics, covariance: Tensor | bool) -> LinearPhysics:
    """Specify the noise covariance with which `convert_physics` prewhitens the coils of an MRI operator.

    Args:
        operator: Any deepinv operator. It is not modified.
        covariance: Complex matrix (coils, coils), or False to disable prewhitening and coil compression.

    Returns:
        A shallow copy with the attribute `covariance`, or `operator` itself if it is not an MRI operator.
    """
    if not isinstance(operator, MRI_PHYSICS):
        return operator
    operator_copy = copy.copy(operator)
    # `setattr` could write to the table of buffers, which the copy shares with the original.
    operator_copy.__dict__["covariance"] = covariance
    return operator_copy


def crop_to_measurement(operator: LinearPhysics, x: Tensor) -> Tensor:
    """Reduce images from the whole domain of an operator to the form that `solve` returns.

    Args:
        operator: Any deepinv operator.
        x: Images (B, C, *size) on its whole domain.

    Returns:
        `x` without the margin that an unknown boundary adds, or with the sets of an MRI operator combined. For other
        operators, `x` itself.
    """
    if isinstance(operator, ValidConvolution | ValidDownsampling | _MultiMapMRI):
        return operator.crop(x)
    return x
