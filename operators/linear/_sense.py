"""The SENSE model of MRI, for one or several coils and for Cartesian or non-Cartesian sampling."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fft import fft, fftn, ifft, ifftn, ifftshift

from ..core import (
    Space,
    average_per_image,
    compute_peak,
    compute_power,
    divide_or_zero,
    require_broadcastable,
    require_finite,
    require_signal,
    to_channels,
    to_complex,
    zero_unobserved,
)
from ._linear_operator import LinearOperator
from ._sense_layout import BatchNufft

# Half-width in samples of the region that determines the smooth phase of an image.
_CENTER_RADIUS = 2
# Coil images of up to this many samples stay in a CPU's cache.
_MAX_CPU_SAMPLE_COUNT = 2**18
_ALL = slice(None)


def _select_rows(values: Tensor, rows: slice) -> Tensor:
    """Return `values[rows]`, or `values` itself if all images share it."""
    return values if len(values) == 1 else values[rows]


def pack_complex(values: Tensor) -> Tensor:
    """Convert a complex tensor (..., N) to a real one (..., 2 N) of alternating real and imaginary parts."""
    return torch.view_as_real(values.contiguous()).flatten(-2)


def unpack_complex(values: Tensor) -> Tensor:
    """Convert a real tensor (..., 2 N) to a complex one (..., N); the inverse of `pack_complex`."""
    return torch.view_as_complex(values.contiguous().unflatten(-1, (-1, 2)))


class SenseOperator(LinearOperator):
    """Fourier samples of each coil image, `y_c = sample(F sum_s coil_maps[s, c] x_s)`.

    There is one complex image `x_s` per set of coil maps. The data has the coils as its channels, and is real in the
    layout of `pack_complex`.

    Args:
        coil_maps: Complex sensitivities (B or 1, sets, coils, *size).
        size: Spatial size of the images.
        sampling_gain: Per-image norm of the sampled Fourier transform.

    Attributes:
        samples_center_fully: No image lacks a sample next to the center of k-space.

    Raises:
        ValueError: If `coil_maps` is not finite, or if it or `sampling_gain` is zero.
    """

    has_fast_normal_operator = True
    samples_center_fully = True

    def __init__(self, coil_maps: Tensor, size: tuple[int, ...], sampling_gain: Tensor) -> None:
        """Normalize the coil maps to a maximum root sum of squares of 1."""
        require_finite("array of coil maps", coil_maps)
        self.space = Space(2 * coil_maps.shape[1], size, is_complex=True)
        # Dividing by the peak first prevents overflow in the squares.
        peak = compute_peak(coil_maps)
        relative_power = compute_power(divide_or_zero(coil_maps, peak)).sum(2, keepdim=True)
        maps_norm = peak * compute_peak(relative_power).sqrt()
        self.operator_norm = sampling_gain * maps_norm[:, 0]
        require_signal(self.operator_norm, "the sampling mask or the coil maps are all zeros")
        self._map_sets = (coil_maps / maps_norm).unbind(1)
        self._conjugate_map_sets = [maps.conj().resolve_conj() for maps in self._map_sets]

    @property
    @abstractmethod
    def radius(self) -> Tensor:
        """Distance of each complex sample from the center of k-space, or NaN where nothing is sampled.

        It broadcasts against the unpacked data. Its unit depends on the subclass.
        """

    @abstractmethod
    def build_partial_normal(self, selection: Tensor) -> Callable[[Tensor], Tensor]:
        """Build the normal operator of a subset of the samples.

        Args:
            selection: Boolean mask with the shape of `radius`.

        Returns:
            A function that computes `A' diag(selection) A x`.
        """

    def restrict_to_support(self, x: Tensor) -> Tensor:
        """Zero the images `x` where no coil is sensitive, since only the prior determines them there."""
        support = torch.cat([(maps != 0).any(1, keepdim=True) for maps in self._map_sets], dim=1)
        return to_channels(to_complex(x) * support)

    @property
    def coil_count(self) -> int:
        """Number of coils, after any compression."""
        return self._map_sets[0].shape[1]

    @property
    def flat_field(self) -> Tensor:
        """Physical k-space of an image whose real and imaginary parts are 1."""
        ones = self.operator_norm.new_ones(len(self.operator_norm), *self.space.shape)
        return self.operator_norm * self.forward(ones)

    @property
    def dc_energy_loss(self) -> Tensor:
        """Missing fraction of k-space divided by the coil count, since coils recover some of the missing samples."""
        return (1 - self.mean_eigenvalue).relu() / self.coil_count

    def _compute_coil_images(self, x: Tensor, rows: slice = _ALL) -> Tensor:
        """Multiply `x`, the `rows` of the batch, by their maps and sum over the sets: complex (B, coils, *size)."""
        images = to_complex(x).split(1, dim=1)
        coil_images: Tensor = _select_rows(self._map_sets[0], rows) * images[0]
        for maps, image in zip(self._map_sets[1:], images[1:], strict=True):
            coil_images = coil_images + _select_rows(maps, rows) * image
        return coil_images

    def _combine_coil_images(self, coil_images: Tensor, rows: slice = _ALL) -> Tensor:
        """Apply the adjoint of `_compute_coil_images`."""
        images = [(coil_images * _select_rows(maps, rows)).sum(1, keepdim=True) for maps in self._conjugate_map_sets]
        return to_channels(torch.cat(images, dim=1))

    def _filter_each_coil(self, convolve: Callable[[Tensor, Tensor], Tensor], response: Tensor, x: Tensor) -> Tensor:
        """Combine `convolve(coil images of x, response)` over the coils. A CPU takes a few images at a time."""
        row_count = len(x)
        if x.is_cpu:
            row_count = max(1, _MAX_CPU_SAMPLE_COUNT // (self.coil_count * self.space.pixel_count))
        results = []
        for start in range(0, len(x), row_count):
            rows = slice(start, start + row_count)
            coil_images = convolve(self._compute_coil_images(x[rows], rows), _select_rows(response, rows))
            results.append(self._combine_coil_images(coil_images, rows))
        return torch.cat(results)


class CartesianSense(SenseOperator):
    """`y = mask * F(coil_maps * x)` with an orthonormal FFT. The data is in FFT order, which needs no shifts.

    Args:
        mask: Centered real sampling weights (B or 1, 1, *size).
        coil_maps: Complex sensitivities (B or 1, sets, coils, *size), or None for one uniform coil.
        shape: Shape of the complex k-space, (B, coils, *size).

    Attributes:
        mask: The sampling weights in FFT order, scaled to a maximum of 1.

    Raises:
        ValueError: If `mask` does not match `shape`, or if it or `coil_maps` is not finite or is all zeros.
    """

    def __init__(self, mask: Tensor, coil_maps: Tensor | None, shape: tuple[int, ...]) -> None:
        """Normalize the mask, and find the axes that `normal` must transform."""
        require_broadcastable("mask", mask.shape, shape)
        require_finite("mask", mask)
        self.has_closed_form = coil_maps is None
        self.is_well_conditioned = coil_maps is None
        if coil_maps is None:
            coil_maps = mask.new_ones([1] * (mask.ndim + 1), dtype=mask.dtype.to_complex())
        mask_peak = compute_peak(mask)
        super().__init__(coil_maps, shape[2:], mask_peak)
        center = [
            slice(max(0, length // 2 - _CENTER_RADIUS), length // 2 + _CENTER_RADIUS + 1) for length in mask.shape[2:]
        ]
        self.samples_center_fully = bool(mask[:, :, *center].all())
        self.mask = ifftshift(mask / mask_peak, self.space.axes)
        # Along an axis on which the mask is constant, the two transforms of A'A cancel. They do not cancel in the
        # derivative with respect to the mask.
        self._normal_fft_axes = [
            axis for axis in self.space.axes if self.mask.requires_grad or self.mask.diff(dim=axis).any()
        ] or [-1]
        self._squared_mask = self.mask.square().to(coil_maps.dtype)
        self.observed = (self.mask != 0).repeat_interleave(2, dim=-1)

    def convert_kspace(self, kspace: Tensor) -> Tensor:
        """Convert a measurement to the data layout of this operator.

        Args:
            kspace: Centered complex k-space (B, coils, *size) of an image whose origin is at its center.

        Returns:
            Real data in FFT order, which is zero where nothing is sampled.

        Raises:
            ValueError: If a sampled entry is not finite.
        """
        packed = pack_complex(ifftshift(kspace, self.space.axes))
        samples = unpack_complex(zero_unobserved(packed, self.observed))
        # A linear phase moves the origin of the image from its center to index 0.
        frequencies = self.space.compute_frequencies(samples.new_empty(0, dtype=torch.float64), half=False)
        for frequency, length in zip(frequencies, self.space.size, strict=True):
            phase_ramp = torch.polar(torch.ones_like(frequency), -2 * math.pi * (length // 2) * frequency)
            samples = samples * phase_ramp.to(samples.dtype)
        return pack_complex(samples)

    def arrange_values(self, values: Tensor) -> Tensor:
        """Shift centered `values` to FFT order, and use the value of each real part for the imaginary part too."""
        has_coil_axis = values.ndim > 2 + self.space.rank
        real_values = values[:, 0] if has_coil_axis else values[:, :1]
        shifted: Tensor = ifftshift(real_values.expand(-1, -1, *self.space.size), self.space.axes)
        return shifted.repeat_interleave(2, dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the masked k-space of each coil for the images `x`."""
        return pack_complex(fftn(self._compute_coil_images(x), dim=self.space.axes, norm="ortho") * self.mask)

    def adjoint(self, y: Tensor) -> Tensor:
        """Compute the zero-filled, coil-combined images of the data `y`."""
        return self._combine_coil_images(ifftn(unpack_complex(y) * self.mask, dim=self.space.axes, norm="ortho"))

    def normal(self, x: Tensor) -> Tensor:
        """Compute `A'A x`, with FFTs only along the axes on which the mask varies."""
        return self._filter_coil_images(self._squared_mask, self._normal_fft_axes, x)

    def build_partial_normal(self, selection: Tensor) -> Callable[[Tensor], Tensor]:
        """Build `A'A` for the samples in the boolean mask `selection`, which is in FFT order."""
        return functools.partial(self._filter_coil_images, self._squared_mask * selection, list(self.space.axes))

    def apply_regularized_inverse(self, y: Tensor, gamma: Tensor) -> Tensor:
        """Compute `(A'A + I / gamma)^-1 A' y`. The result is exact only for one uniform coil."""
        return self.adjoint(pack_complex(unpack_complex(y) / (self.mask.square() + 1 / gamma)))

    @property
    def radius(self) -> Tensor:
        """Radial frequency in cycles per pixel, with the shape of `mask`; NaN where nothing is sampled."""
        return torch.where(self.mask != 0, self.space.compute_radial_frequency(self.mask, half=False), torch.nan)

    @property
    def mean_eigenvalue(self) -> Tensor:
        """Mean square of the mask, which is exact if the root sum of squares of the maps is uniform."""
        return average_per_image(self.mask.square())

    def _filter_coil_images(self, response: Tensor, axes: list[int], x: Tensor) -> Tensor:
        """Multiply the spectrum along `axes` of each coil image of `x` by `response`, and combine the coils."""
        return self._filter_each_coil(
            lambda images, gains: ifftn(fftn(images, dim=axes).mul_(gains), dim=axes), response, x
        )


class NonCartesianSense(SenseOperator):
    """A NUFFT of each coil image, weighted by the square root of the density compensation. Data is (B, coils, 1, 2 M).

    The weights make the operator about as well conditioned as a Cartesian mask. They also reduce the noise of densely
    spaced samples below the nominal level, but only near the center of k-space, where the signal is strong.

    Args:
        trajectory: Frequencies (M, 2) or (B, M, 2) in cycles per field of view. It is treated as a constant.
        coil_maps: Complex sensitivities (B or 1, sets, coils, H, W).
    """

    runs_on_host = True

    def __init__(self, trajectory: Tensor, coil_maps: Tensor) -> None:
        """Compute the density compensation and the Toeplitz form of `A'A`."""
        size = tuple(coil_maps.shape[3:])
        like = coil_maps.real
        self._nufft = BatchNufft(trajectory, size)
        weights = self._nufft.compute_density_weights()
        radius = self._nufft.trajectory.norm(dim=2)[:, None]
        # The outer samples keep their units, so that a specified noise level applies to them.
        outer_weight = weights[radius >= radius.median()].median()
        super().__init__(coil_maps, size, sampling_gain=outer_weight.rsqrt().to(like).view(1, 1, 1, 1))
        self._sample_gains = weights.sqrt().to(like)
        self._data_gains = (weights / outer_weight).sqrt().to(like)
        self._toeplitz_spectrum = self._nufft.compute_toeplitz_spectrum(weights).to(coil_maps)
        self.observed = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=like.device)

    def convert_kspace(self, samples: Tensor) -> Tensor:
        """Convert a measurement to the data layout of this operator.

        Args:
            samples: Complex k-space (B, coils, M).

        Returns:
            Density-weighted real data (B, coils, 1, 2 M).
        """
        return pack_complex(samples * self._data_gains)[:, :, None]

    def forward(self, x: Tensor) -> Tensor:
        """Compute the density-weighted samples of each coil for the images `x`, on the host."""
        return pack_complex(self._nufft.forward(self._compute_coil_images(x)) * self._sample_gains)[:, :, None]

    def adjoint(self, y: Tensor) -> Tensor:
        """Compute the density-compensated, coil-combined images of the data `y`, on the host."""
        return self._combine_coil_images(self._nufft.adjoint(unpack_complex(y[:, :, 0]) * self._sample_gains))

    def normal(self, x: Tensor) -> Tensor:
        """Compute `A'A x` by zero-padded FFTs, on the device of `x`."""
        return self._filter_coil_images(self._toeplitz_spectrum, x)

    def build_partial_normal(self, selection: Tensor) -> Callable[[Tensor], Tensor]:
        """Build `A'A` for the samples in the boolean mask `selection`, of shape (B or 1, 1, 1, M)."""
        weights = self._sample_gains.square() * selection[: len(self._sample_gains), 0]
        spectrum = self._nufft.compute_toeplitz_spectrum(weights).to(self._toeplitz_spectrum)
        return functools.partial(self._filter_coil_images, spectrum)

    @property
    def radius(self) -> Tensor:
        """Radial frequency in cycles per field of view, shape (B or 1, 1, 1, M)."""
        radius: Tensor = self._nufft.trajectory.norm(dim=2).to(self._sample_gains)[:, None, None]
        return radius

    @property
    def mean_eigenvalue(self) -> Tensor:
        """Sum of the density weights per pixel, which is the fraction of k-space that the trajectory covers."""
        return (self._sample_gains.square().sum(2) / self.space.pixel_count).clamp_max(1).view(-1, 1, 1, 1)

    def _filter_coil_images(self, response: Tensor, x: Tensor) -> Tensor:
        """Multiply the zero-padded spectrum of each coil image of `x` by `response`, and combine the coils."""
        height, width = self.space.size

        def convolve(images: Tensor, gains: Tensor) -> Tensor:
            # Transforming one axis at a time avoids transforms of rows or columns that contain only padding.
            spectrum = fft(fft(images.mT, 2 * height).mT, 2 * width).mul_(gains)
            filtered: Tensor = ifft(ifft(spectrum)[..., :width].mT)[..., :height].mT
            return filtered

        return self._filter_each_coil(convolve, response, x)
