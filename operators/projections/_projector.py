"""The Radon transform in O(size^2 log size) operations, from FFTs and 1-D interpolation on any device."""

import functools
import math
from typing import Protocol

import torch
from torch import Tensor

from ..core import compute_fast_length
from ._geometry import ScanGeometry
from ._interpolation import Interpolator, compute_kaiser_bessel_response, evaluate_cubic_spline, evaluate_kaiser_bessel

_OVERSAMPLING = 2
# Rays up to this far outside the support, in pixels, still receive the tails of its interpolation.
_SHADOW_MARGIN = 2
# In pixels.
_MAX_ALIGNMENT_ERROR = 0.01
# A fan beam is interpolated from this many parallel views per pixel of the support's radius, over 180 degrees.
# The Nyquist rate is pi.
_PARALLEL_VIEWS_PER_RADIUS = 4


class Projector(Protocol):
    """A linear map from images (B, size, size) to line integrals (B, views, detector), in pixel lengths."""

    def forward(self, images: Tensor) -> Tensor:
        """Project the images."""

    def adjoint(self, sinograms: Tensor) -> Tensor:
        """Apply the exact adjoint of `forward`."""


class _Linogram:
    """Parallel views whose rays are within 45 degrees of the image columns (Edholm and Herman, IEEE TMI 1987).

    For the rays `a u + b v = s`, the projection is `q(s / a) / |a|`, and the Fourier transform of `q` is that of the
    image on the line `(f, f b / a)`. With `f` on the FFT grid, only the second coordinate needs interpolation.

    Args:
        geometry: Supplies the image grid.
        coefficients: `a` and `b` of each view, shape (2, views), with `|a| >= |b|`.
        offsets: The offsets `s` of the rays, shape (rays,).
        like: Supplies the device and the type.
    """

    def __init__(self, geometry: ScanGeometry, coefficients: Tensor, offsets: Tensor, like: Tensor) -> None:
        column_coefficients, row_coefficients = coefficients
        slopes = row_coefficients / column_coefficients
        stretch = column_coefficients.abs().reciprocal()
        shadow_radius = geometry.compute_shadow_radius(slopes.atan()) + _SHADOW_MARGIN
        # The periodic copies of a projection must not reach its evaluated range.
        min_period = float(((shadow_radius + shadow_radius.minimum(offsets.abs().max())) * stretch).max())
        self._size = geometry.size
        self._period = 2 * compute_fast_length(math.ceil(max(min_period, self._size) / 2))
        self._frequency_count = self._period // 2
        self._middle_row = self._size // 2
        padded_row_count = compute_fast_length(_OVERSAMPLING * self._size)

        rows = torch.arange(self._size, dtype=torch.float64) - self._middle_row
        self._row_gain = compute_kaiser_bessel_response(rows / padded_row_count).reciprocal()[:, None].to(like)
        column_frequencies = torch.arange(self._frequency_count, dtype=torch.float64)[:, None] / self._period
        row_frequencies = column_frequencies * slopes
        pixel_response = (column_frequencies.sinc() * row_frequencies.sinc()) ** geometry.blur_exponent
        # The origin of the FFTs is column 0 of the middle row.
        axis_shifts = geometry.axis_position + slopes * (geometry.axis_position - self._middle_row)
        positions = offsets / column_coefficients[:, None] + axis_shifts[:, None]
        # A ray through the centers of a column of pixels is their plain sum, in any basis.
        alignment_error = (positions - positions.round()).abs().amax(1) + slopes.abs() * self._size
        pixel_response[:, alignment_error < _MAX_ALIGNMENT_ERROR] = 1
        spline_response = (column_frequencies / _OVERSAMPLING).sinc() ** 4
        self._spectrum_interpolator = Interpolator.from_positions(
            row_frequencies * padded_row_count,
            padded_row_count,
            evaluate_kaiser_bessel,
            like,
            gain=pixel_response / spline_response / self._period,
        )
        self._ray_interpolator = Interpolator.from_positions(
            _OVERSAMPLING * positions,
            _OVERSAMPLING * self._period,
            evaluate_cubic_spline,
            like,
            gain=stretch[:, None] * (offsets.abs() <= shadow_radius[:, None]),
        )

    def forward(self, images: Tensor) -> Tensor:
        rows = torch.fft.rfft(images * self._row_gain, self._period)[..., : self._frequency_count].mT
        padding = rows.new_zeros(()).expand(*rows.shape[:2], self._spectrum_interpolator.length - self._size)
        spectrum = torch.fft.fft(torch.cat([rows[..., self._middle_row :], padding, rows[..., : self._middle_row]], 2))
        lines = self._spectrum_interpolator.forward(spectrum).mT
        return self._ray_interpolator.forward(torch.fft.irfft(lines, self._ray_interpolator.length, norm="forward"))

    def adjoint(self, sinograms: Tensor) -> Tensor:
        lines = torch.fft.rfft(self._ray_interpolator.adjoint(sinograms))[..., : self._frequency_count]
        padded = torch.fft.ifft(self._spectrum_interpolator.adjoint(lines.mT.contiguous()), norm="forward").mT
        first_rows = padded[:, padded.shape[1] - self._middle_row :]
        rows = torch.cat([first_rows, padded[:, : self._size - self._middle_row]], 1)
        images: Tensor = torch.fft.irfft(rows, self._period, norm="forward")[..., : self._size] * self._row_gain
        return images


class _ParallelProjector:
    """Parallel views at any `directions`. Those closer to the image rows are linograms of the transposed image."""

    def __init__(self, geometry: ScanGeometry, directions: Tensor, offsets: Tensor, like: Tensor) -> None:
        coefficients = torch.stack([directions.cos(), -directions.sin()])
        is_transposed = coefficients[0].abs() < coefficients[1].abs()
        self._groups: list[tuple[bool, Tensor, _Linogram]] = []
        for transpose in (False, True):
            views = (is_transposed == transpose).nonzero().flatten()
            if len(views):
                selected = coefficients[:, views].flip(0) if transpose else coefficients[:, views]
                self._groups.append((transpose, views.to(like.device), _Linogram(geometry, selected, offsets, like)))
        self._view_order = torch.cat([views for _, views, _ in self._groups]).argsort()

    def forward(self, images: Tensor) -> Tensor:
        parts = [linogram.forward(images.mT if transpose else images) for transpose, _, linogram in self._groups]
        return torch.cat(parts, 1).index_select(1, self._view_order)

    def adjoint(self, sinograms: Tensor) -> Tensor:
        parts = []
        for transpose, views, linogram in self._groups:
            images = linogram.adjoint(sinograms.index_select(1, views))
            parts.append(images.mT if transpose else images)
        return functools.reduce(torch.add, parts).contiguous()


class _FanProjector:
    """Fan-beam views. A detector column has a fixed offset, so it is a 1-D interpolation of dense parallel views."""

    def __init__(self, geometry: ScanGeometry, like: Tensor) -> None:
        radius = min(geometry.support_radius, math.sqrt(2) * geometry.image_half_width)
        view_count = compute_fast_length(math.ceil(_PARALLEL_VIEWS_PER_RADIUS * radius))
        directions = torch.arange(view_count, dtype=torch.float64) * math.pi / view_count
        offsets = geometry.ray_offsets
        # The negated offsets supply the second half turn.
        self._parallel_projector = _ParallelProjector(geometry, directions, torch.cat([offsets, -offsets]), like)
        positions = (geometry.view_angles + geometry.fan_angles[:, None]) * view_count / math.pi
        self._interpolator = Interpolator.from_positions(positions, 2 * view_count, evaluate_cubic_spline, like)
        self._spline_response = (torch.fft.rfftfreq(2 * view_count).sinc() ** 4).to(like)

    def _compute_spline_coefficients(self, columns: Tensor) -> Tensor:
        """Apply the self-adjoint prefilter of the interpolation along the last axis."""
        coefficients: Tensor = torch.fft.irfft(torch.fft.rfft(columns) / self._spline_response)
        return coefficients

    def forward(self, images: Tensor) -> Tensor:
        columns = torch.cat(self._parallel_projector.forward(images).mT.chunk(2, 1), 2)
        return self._interpolator.forward(self._compute_spline_coefficients(columns)).mT

    def adjoint(self, sinograms: Tensor) -> Tensor:
        columns = self._compute_spline_coefficients(self._interpolator.adjoint(sinograms.mT))
        return self._parallel_projector.adjoint(torch.cat(columns.chunk(2, 2), 1).mT)


@functools.lru_cache(maxsize=2)
def get_projector(geometry: ScanGeometry, dtype: torch.dtype, device: torch.device) -> Projector:
    """Build the projector of a scan. The last two are cached, because the slabs of a volume share them.

    Args:
        geometry: The scan. Images must be zero outside its `support_radius`.
        dtype: The floating-point type of the images.
        device: Their device.

    Returns:
        The projector, whose relative error is about 1e-3.
    """
    # Tensors that are created in inference mode could not be used later with autograd.
    with torch.inference_mode(False):
        like = torch.empty(0, dtype=dtype, device=device)
        if geometry.is_parallel:
            return _ParallelProjector(geometry, geometry.view_angles, geometry.ray_offsets, like)
        return _FanProjector(geometry, like)
