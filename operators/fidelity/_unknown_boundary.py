"""The proximal solver for a convolution with an unknown boundary, at close to the cost of the periodic case.

The data is extended beyond its boundary by the values that constrain the image least (Reeves, IEEE TIP 2005). The
periodic solution for the extended data is then the solution for the unknown boundary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import Space, compute_fast_length, crop_to_shape, solve_conjugate_gradient
from ..linear import Convolution
from ._prox_solver import ProxSolver

# In pixels. Data farther from the boundary than this plus two kernel lengths has a negligible effect on the extension.
_INFLUENCE_DISTANCE = 48
# Typical RMS error, in normalized units, that schedules assume at their first steps. The last applies to later steps.
_TYPICAL_ERROR_BY_STEP = (0.3, 0.2, 0.13, 0.09, 0.06, 0.04)
# The extension is accurate to about 1% after this many iterations times the cube root of gamma.
_STEPS_AT_UNIT_GAMMA = 0.7
_MIN_STEPS = 3
_MAX_STEPS = 40
# Longer runs keep all search directions conjugate, because rounding errors would otherwise grow.
_MAX_STEPS_WITHOUT_REORTHOGONALIZATION = 8


class InnerIterationLimits(NamedTuple):
    """Conjugate gradient iteration counts for the first outer steps of a method.

    Attributes:
        steps: Maximum count over the batch, for each outer step.
        limits: Count for each outer step and image, shape (len(steps), B, 1).
    """

    steps: list[int]
    limits: Tensor

    @classmethod
    def from_sigma(cls, sigma: Tensor) -> "InnerIterationLimits":
        """Derive the counts from the `gamma` that a typical schedule uses at a noise level.

        Args:
            sigma: Noise standard deviation in normalized units, one per image.

        Returns:
            The iteration counts.
        """
        errors = sigma.new_tensor(_TYPICAL_ERROR_BY_STEP).view(-1, 1, 1)
        gammas = (errors / sigma.detach().view(-1, 1)).square()
        limits = (_STEPS_AT_UNIT_GAMMA * gammas ** (1 / 3)).round().clamp(_MIN_STEPS, _MAX_STEPS)
        return cls(steps=[int(count) for count in limits.amax((1, 2)).tolist()], limits=limits)

    def get_limits(self, step: int) -> tuple[int, Tensor | None]:
        """Look up the counts of one outer step.

        Args:
            step: Index of the outer step. Steps beyond the table use its last row.

        Returns:
            The maximum count, and the count (B, 1) of each image, or None for a single image.
        """
        row = min(step, len(self.steps) - 1)
        is_batch = self.limits.shape[1] > 1
        return self.steps[row], self.limits[row] if is_batch else None


class _ReducedGrid(NamedTuple):
    """An FFT grid from which the interior of the data is removed along one axis.

    Attributes:
        space: The grid.
        gram: Spectrum of `A A'` on the grid.
        data_length: Number of data entries that remain along that axis.
    """

    space: Space
    gram: Tensor
    data_length: int


def _get_slab_index(data_size: Sequence[int], axis: int) -> tuple[slice, ...]:
    """Index the entries of a batch that lie beyond the data along spatial `axis`, but along no earlier axis."""
    return (slice(None), slice(None), *map(slice, data_size[:axis]), slice(data_size[axis], None))


def _assemble_slabs(space: Space, data_size: Sequence[int], slabs: Sequence[Tensor]) -> Tensor:
    """Write one slab per spatial axis into a batch (B, C, *space.size) that is zero in the region of the data."""
    extension = slabs[0].new_zeros(*slabs[0].shape[:2], *space.size)
    for axis, slab in enumerate(slabs):
        extension[_get_slab_index(data_size, axis)] = slab
    return extension


def _solve_extension(
    data: Tensor, space: Space, gram: Tensor, gamma: Tensor, step_count: int, limits: Tensor | None
) -> list[Tensor]:
    """Find the slabs that extend `data` to the `e` in `space` with minimal `e' (A A' + I / gamma)^-1 e`."""
    data_size = data.shape[2:]
    spectrum = gram + 1 / gamma
    inverse_spectrum = 1 / spectrum

    def filter_into_slabs(values: Tensor, response: Tensor) -> list[Tensor]:
        filtered = space.ifft(space.fft(values) * response)
        return [filtered[_get_slab_index(data_size, axis)] for axis in range(space.rank)]

    data_slabs = filter_into_slabs(data, inverse_spectrum)
    slab_shapes = [slab.shape for slab in data_slabs]

    def pack_slabs(slabs: list[Tensor]) -> Tensor:
        return torch.cat([slab.flatten(1) for slab in slabs], dim=1)

    def unpack_slabs(vector: Tensor) -> list[Tensor]:
        segments = vector.split([math.prod(shape[1:]) for shape in slab_shapes], dim=1)
        return [segment.reshape(shape) for segment, shape in zip(segments, slab_shapes, strict=True)]

    def filter_vector(vector: Tensor, response: Tensor) -> Tensor:
        return pack_slabs(filter_into_slabs(_assemble_slabs(space, data_size, unpack_slabs(vector)), response))

    solution = solve_conjugate_gradient(
        lambda vector: filter_vector(vector, inverse_spectrum),
        -pack_slabs(data_slabs),
        step_count,
        lambda vector: filter_vector(vector, spectrum),
        window=step_count if step_count > _MAX_STEPS_WITHOUT_REORTHOGONALIZATION else 1,
        limits=limits,
        is_matrix_learnable=gram.requires_grad,
    )
    return unpack_slabs(solution.x)


def _build_reduced_grids(convolution: Convolution) -> list[_ReducedGrid]:
    """Build one reduced grid per spatial axis, or none if together they would be no smaller than the full grid."""
    fft_shape = convolution.fft_shape
    kernel_length = max(convolution.kernel.shape[2:]) // convolution.factor
    margins = [total - measured for total, measured in zip(fft_shape, convolution.output_shape, strict=True)]
    lengths = [compute_fast_length(2 * (_INFLUENCE_DISTANCE + 2 * kernel_length) + margin) for margin in margins]
    if sum(length / total for length, total in zip(lengths, fft_shape, strict=True)) >= 1:
        return []
    grids = []
    for axis, (length, margin) in enumerate(zip(lengths, margins, strict=True)):
        size = (*fft_shape[:axis], length, *fft_shape[axis + 1 :])
        space = Space(convolution.space.channels, size)
        gram = convolution.compute_gram_spectrum(size)
        grids.append(_ReducedGrid(space=space, gram=gram, data_length=length - margin))
    return grids


class UnknownBoundarySolver(ProxSolver):
    """Extends the residual by conjugate gradients, then applies the periodic closed form.

    The result is exact away from the boundary. The iteration count grows with the weight of the data. For a large
    image, the extension along each axis is computed from a copy of the residual without its interior.

    Args:
        convolution: The operator.
        sigma: Noise standard deviation in normalized units, one per image. It determines the iteration counts.
    """

    def __init__(self, convolution: Convolution, sigma: Tensor) -> None:
        """Precompute the grids and the iteration counts."""
        self._convolution = convolution
        self._fft_space = Space(convolution.space.channels, tuple(convolution.fft_shape))
        self._reduced_grids = _build_reduced_grids(convolution)
        self._iteration_limits = InnerIterationLimits.from_sigma(sigma)

    def compute_correction(
        self, residual: Tensor, gamma: Tensor, step: int, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        """Compute the correction. See `ProxSolver.compute_correction`.

        There is no warm-start state, because the extensions of consecutive steps are nearly uncorrelated.
        """
        data_size = self._convolution.output_shape
        if data_size == self._convolution.fft_shape:
            return self._convolution.apply_regularized_inverse(residual, gamma), None
        extended = _assemble_slabs(self._fft_space, data_size, self._compute_slabs(residual, gamma, step))
        crop_to_shape(extended, data_size).copy_(residual)
        return self._convolution.apply_regularized_inverse(extended, gamma), None

    def _compute_slabs(self, residual: Tensor, gamma: Tensor, step: int) -> list[Tensor]:
        """Compute the extension of `residual`, as one slab per spatial axis."""
        step_count, limits = self._iteration_limits.get_limits(step)
        if not self._reduced_grids:
            return _solve_extension(residual, self._fft_space, self._convolution.gram, gamma, step_count, limits)
        slabs = []
        for axis, grid in enumerate(self._reduced_grids):
            leading_length = grid.data_length // 2
            leading, _, trailing = residual.tensor_split([leading_length, leading_length - grid.data_length], 2 + axis)
            reduced_residual = torch.cat([leading, trailing], 2 + axis)
            slabs.append(_solve_extension(reduced_residual, grid.space, grid.gram, gamma, step_count, limits)[axis])
        return slabs
