"""A grid of small image patches, and their DCT spectra, computed from the observed pixels only."""

import functools
import math
from typing import NamedTuple, Self

import torch
from scipy.fft import dct
from torch import Tensor

# Size of a fully observed patch, in pixels per axis. It is also the number of cosines per axis in every patch.
_BASE_PATCH_SIZE = 8
# Under a sparse mask, patches grow up to this size.
_MAX_PATCH_SIZE = 48
# Frequency band of each cosine along one axis.
_BAND_OF_COSINE = (0, 1, 2, 2, 3, 3, 4, 4)
_BAND_COUNT = 5
# Scattered pixels resolve this many cosines per axis, which covers all bands but the last.
_RESOLVED_COSINE_COUNT = 6
# A partly observed patch must have this many more pixels than there are resolved cosines.
_MIN_DEGREES_OF_FREEDOM = 8
# Only the fully observed patches are used if they contain more than this fraction of the observed pixels.
_MIN_FULLY_OBSERVED_FRACTION = 0.4
# In normalized units. Data that deviates less from its patch means is constant.
_MIN_DEVIATION = 1e-6


class _CosineBasis(NamedTuple):
    """The 64 lowest orthonormal 2-D cosines of a patch, with the resolved ones first.

    Attributes:
        vectors: Shape (64, pixels).
        cell_weights: Averages the cosines into the bands of `PatchSpectra.cells`, shape (64, 24).
        ring_weights: Averages the cosines into the bands of `PatchSpectra.rings`, shape (64, 5).
    """

    vectors: Tensor
    cell_weights: Tensor
    ring_weights: Tensor


@functools.cache
def _get_cosine_basis(patch_size: int, device: torch.device) -> _CosineBasis:
    """Return the cached float64 basis for square patches of `patch_size` pixels per axis."""
    # Cached tensors must remain usable outside the caller's inference mode.
    with torch.inference_mode(False):
        cosines = torch.from_numpy(dct(torch.eye(patch_size).double().numpy(), axis=0, norm="ortho"))[:_BASE_PATCH_SIZE]
        frequencies = torch.cartesian_prod(torch.arange(_BASE_PATCH_SIZE), torch.arange(_BASE_PATCH_SIZE))
        is_unresolved = (frequencies >= _RESOLVED_COSINE_COUNT).any(1)
        order = (frequencies.square().sum(1) + 100 * is_unresolved).argsort(stable=True)
        row_band, column_band = torch.tensor(_BAND_OF_COSINE)[frequencies[order]].T

        one_hot = torch.eye(_BAND_COUNT**2).double()
        # Band 0 holds only the mean of the patch, and is omitted.
        cells = one_hot[_BAND_COUNT * row_band + column_band][:, 1:]
        square_rings = one_hot[row_band.maximum(column_band)][:, 1:_BAND_COUNT]
        is_high_diagonal = row_band.minimum(column_band) >= 3
        rings = torch.cat([square_rings, is_high_diagonal[:, None]], dim=1)
        return _CosineBasis(
            vectors=torch.kron(cosines, cosines)[order].to(device),
            cell_weights=(cells / cells.sum(0)).to(device),
            ring_weights=(rings / rings.sum(0)).to(device),
        )


def _compute_patch_offsets(length: int, max_count: int, patch_size: int) -> Tensor:
    """Return the first index of each patch along an axis of the given `length`.

    Patches overlap only in a small image, and their stride differs from that of JPEG blocks.
    """
    count = max(length // (patch_size + 1), min(15, 2 * length // patch_size - 1))
    return torch.linspace(0, length - patch_size, min(count, max_count)).round().long()


def _extract_patches(image: Tensor, rows: Tensor, columns: Tensor, patch_size: int) -> Tensor:
    """Gather the patches at all pairs of offsets from a (..., H, W) `image`, as float64 (..., patches, pixels)."""
    windows = image.unfold(-2, patch_size, 1).unfold(-2, patch_size, 1)
    return windows[..., rows[:, None], columns, :, :].flatten(-2).flatten(-3, -2).double()


class PatchSpectra(NamedTuple):
    """Mean DCT power of each patch in several bands. For white noise, each band's expected power is the variance.

    Attributes:
        cells: Power in 24 bands of row and column frequency, shape (..., patches, 24).
        rings: Power in 4 bands of frequency, and at the high diagonal frequencies, shape (..., patches, 5).
        residual: The pixels minus their fit by the resolved cosines, shape (..., patches, pixels).
    """

    cells: Tensor
    rings: Tensor
    residual: Tensor


class PatchGrid(NamedTuple):
    """A regular grid of square patches that contain about 64 observed pixels each.

    Attributes:
        rows: Index of the first row of each row of patches.
        columns: Index of the first column of each column of patches.
        patch_size: Height and width of a patch, in pixels.
        weights: Mask weight of each pixel, zero if it is unobserved. Shape (C or 1, patches, pixels).
        valid: Boolean mask of the patches that have enough observed pixels, shape (C or 1, patches).
        is_fully_observed: Whether every pixel of every valid patch has a weight of 1.
    """

    rows: Tensor
    columns: Tensor
    patch_size: int
    weights: Tensor
    valid: Tensor
    is_fully_observed: bool

    @classmethod
    def from_weights(cls, weights: Tensor, max_patch_count: int) -> Self | None:
        """Build a grid of fully observed 8 x 8 patches or, if too few exist, of larger, partly observed ones.

        Args:
            weights: Mask weight of each pixel, zero if it is unobserved. Shape (C or 1, H, W).
            max_patch_count: Approximate upper limit on the number of patches.

        Returns:
            The grid, or None if no patch has enough observed pixels.
        """
        if min(weights.shape[1:]) < _BASE_PATCH_SIZE:
            return None
        grid = cls._from_patch_size(weights, max_patch_count, _BASE_PATCH_SIZE, is_fully_observed=True)
        observed_fractions = (grid.weights != 0).double().mean(2)
        if grid.valid.sum() > _MIN_FULLY_OBSERVED_FRACTION * observed_fractions.sum(1).amax():
            return grid
        # The density is averaged over the observed pixels, so that an empty surrounding region does not lower it.
        density = float((observed_fractions.square().sum(1) / observed_fractions.sum(1)).nan_to_num(1).amin())
        patch_size = min(math.ceil(_BASE_PATCH_SIZE / density**0.5), _MAX_PATCH_SIZE, *weights.shape[1:])
        grid = cls._from_patch_size(weights, max_patch_count, patch_size, is_fully_observed=False)
        return grid if grid.valid.any() else None

    @classmethod
    def _from_patch_size(
        cls, weights: Tensor, max_patch_count: int, patch_size: int, *, is_fully_observed: bool
    ) -> Self:
        """Build the grid for one `patch_size`. Its weights have one channel if those of all channels are equal."""
        _, height, width = weights.shape
        patches_per_pixel = math.sqrt(max_patch_count / (height * width))
        rows = _compute_patch_offsets(height, max(1, round(height * patches_per_pixel)), patch_size)
        columns = _compute_patch_offsets(width, max(1, round(width * patches_per_pixel)), patch_size)
        rows, columns = torch.cat([rows, columns]).to(weights.device).split([len(rows), len(columns)])

        patch_weights = _extract_patches(weights, rows, columns, patch_size)
        if len(patch_weights) > 1 and (patch_weights == patch_weights[:1]).all():
            patch_weights = patch_weights[:1]
        if is_fully_observed:
            valid = (patch_weights == 1).all(2).all(0, keepdim=True)
        else:
            valid = (patch_weights != 0).sum(2) >= _RESOLVED_COSINE_COUNT**2 + _MIN_DEGREES_OF_FREEDOM
        return cls(
            rows=rows,
            columns=columns,
            patch_size=patch_size,
            weights=patch_weights,
            valid=valid,
            is_fully_observed=is_fully_observed,
        )

    @property
    def positions(self) -> Tensor:
        """Position of each patch, from 0 to 1 along each axis, shape (patches, 2)."""
        row_positions = self.rows / self.rows[-1].clamp_min(1)
        column_positions = self.columns / self.columns[-1].clamp_min(1)
        return torch.cartesian_prod(row_positions, column_positions)

    def extract_patches(self, image: Tensor) -> Tensor:
        """Extract the patches of an image.

        Args:
            image: Shape (..., H, W).

        Returns:
            Flattened float64 patches, shape (..., patches, pixels).
        """
        return _extract_patches(image, self.rows, self.columns, self.patch_size)

    def has_variation(self, image: Tensor) -> bool:
        """Test whether the observed pixels of any patch differ from each other.

        Args:
            image: In normalized units, shape (C, H, W).

        Returns:
            False if every patch is constant, up to rounding errors.
        """
        patches = self.extract_patches(image)
        deviations = (patches - self.compute_means(patches)[..., None]) * self.weights
        return bool(deviations.abs().amax() > _MIN_DEVIATION)

    def compute_means(self, patches: Tensor) -> Tensor:
        """Average the observed pixels of each patch.

        Args:
            patches: Shape (..., C, patches, pixels).

        Returns:
            The means, shape (..., C, patches); zero for a patch with no observed pixel.
        """
        observed = self.weights != 0
        return (patches * observed).sum(-1) / observed.sum(-1).clamp_min(1)

    def compute_spectra(self, patches: Tensor) -> PatchSpectra:
        """Compute the band powers of each patch.

        If pixels are missing, the power of a resolved cosine is the energy that it explains in a least-squares fit
        beyond all cosines of lower frequency. The unresolved cosines all get the variance of the residual.

        Args:
            patches: Float64, shape (..., C, patches, pixels).

        Returns:
            The band powers and the residual.
        """
        basis = _get_cosine_basis(self.patch_size, patches.device)
        resolved_count = _RESOLVED_COSINE_COUNT**2
        if self.is_fully_observed:
            coefficients = patches @ basis.vectors.T
            power = coefficients.square()
            residual = coefficients[..., resolved_count:] @ basis.vectors[resolved_count:]
        else:
            coefficients, residual = self._fit_cosines(patches, basis.vectors[:resolved_count])
            degrees_of_freedom = ((self.weights != 0).sum(-1, keepdim=True) - resolved_count).clamp_min(1)
            residual_variance = residual.square().sum(-1, keepdim=True) / degrees_of_freedom
            unresolved_power = residual_variance.expand(*residual.shape[:-1], len(basis.vectors) - resolved_count)
            power = torch.cat([coefficients.square(), unresolved_power], dim=-1)
        return PatchSpectra(cells=power @ basis.cell_weights, rings=power @ basis.ring_weights, residual=residual)

    def _fit_cosines(self, patches: Tensor, cosines: Tensor) -> tuple[Tensor, Tensor]:
        """Fit the weighted (K, pixels) `cosines` to each patch by least squares.

        Return the coefficients (..., patches, K) in the basis that Gram-Schmidt orthonormalization over the observed
        pixels would give, and the residual (..., patches, pixels).
        """
        products = (cosines[:, None] * cosines).flatten(0, 1)
        gram = (self.weights.square() @ products.T).unflatten(-1, (len(cosines), -1))
        identity = torch.eye(len(cosines)).to(gram)
        cholesky_factor = torch.linalg.cholesky(gram + 1e-12 * identity)
        whitening = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)
        coefficients = torch.einsum("...ij,...j->...i", whitening, (patches * self.weights) @ cosines.T)
        fit = torch.einsum("...ij,...i->...j", whitening, coefficients) @ cosines
        return coefficients, patches * (self.weights != 0) - self.weights * fit
