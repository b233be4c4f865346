"""Coil sensitivity maps from a fully sampled region of k-space, by ESPIRiT (Uecker et al., MRM 2014).

The patches of the calibration region span a subspace. In the image domain, the projection onto that subspace is one
(coils, coils) matrix per pixel, and the sensitivities are its eigenvectors with an eigenvalue near 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..core import compute_power

# The maps are smooth, so they are computed on a grid of at most this many points per axis and then interpolated.
_COARSE_GRID_SIZE = 56
# Power iteration raises each matrix to the power 2 ** _SQUARING_COUNT.
_SQUARING_COUNT = 6
# In k-space samples per axis.
_MAX_PATCH_SIZE = 6
# A singular vector is kept if its singular value exceeds this fraction of the largest one...
_MIN_RELATIVE_SINGULAR_VALUE = 0.02
# ...and this multiple of the largest singular value of the noise.
_NOISE_MARGIN = 1.1
# The maps are zero at pixels with a smaller eigenvalue.
_MIN_EIGENVALUE = 0.8
# A pixel may hold aliased anatomy if its second eigenvalue exceeds this value.
_MIN_ALIASED_EIGENVALUE = 0.9
# Two sets of maps are used if, at such pixels, the first set leaves this fraction of the total energy unexplained.
_MIN_ALIASED_ENERGY_FRACTION = 0.0005


def _interpolate_periodic(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    """Interpolate periodic (N, h, w) `planes` linearly to `size`, with the origin of both grids at `length // 2`."""
    for axis, output_length in zip((1, 2), size, strict=True):
        input_length = planes.shape[axis]
        output_positions = (torch.arange(output_length) - output_length // 2)[:, None] * input_length / output_length
        input_positions = torch.arange(input_length) - input_length // 2
        distance = (output_positions - input_positions + input_length / 2) % input_length - input_length / 2
        weights = (1 - distance.abs()).relu().to(planes)
        planes = (planes.movedim(axis, -1) @ weights.T).movedim(-1, axis)
    return planes


def _build_inverse_dft_matrix(pixel_count: int, sample_count: int) -> Tensor:
    """Return the unnormalized (pixel_count, sample_count) matrix from centered k-space to centered pixels."""
    positions = torch.arange(pixel_count) - pixel_count // 2
    frequencies = torch.arange(sample_count) - sample_count // 2
    phases = 2 * torch.pi * torch.outer(positions, frequencies) / pixel_count
    return torch.polar(torch.ones_like(phases), phases)


def _transform_to_image(samples: Tensor, size: tuple[int, ...]) -> Tensor:
    """Evaluate the inverse DFT of centered (..., h, w) k-space on an image grid of the given `size`."""
    row_matrix = _build_inverse_dft_matrix(size[0], samples.shape[-2]).to(samples)
    column_matrix = _build_inverse_dft_matrix(size[1], samples.shape[-1]).to(samples)
    return row_matrix @ samples @ column_matrix.T


def _compute_signal_subspace(patches: Tensor, patch_sample_count: int) -> Tensor:
    """Return an orthonormal basis, as columns, for the part of the span of the rows of `patches` that exceeds noise."""
    is_wide = patches.shape[0] < patches.shape[1]
    gram = patches.conj() @ patches.T if is_wide else patches.T @ patches.conj()
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    singular_values = eigenvalues.relu().sqrt()

    # Most singular values belong to the noise, and the Marchenko-Pastur law gives the upper edge of those.
    short_length, long_length = sorted(patches.shape)
    noise_sigma = singular_values[short_length // 3] / (long_length - short_length * 0.62) ** 0.5
    noise_edge = noise_sigma * (long_length**0.5 + short_length**0.5)
    threshold = (_MIN_RELATIVE_SINGULAR_VALUE * singular_values[-1]).maximum(_NOISE_MARGIN * noise_edge)
    # A single image already needs as many basis vectors as one coil's patch has samples.
    max_threshold = singular_values[-min(short_length, patch_sample_count + 1)]
    is_signal = singular_values > threshold.minimum(max_threshold)

    basis: Tensor = eigenvectors[:, is_signal]
    if is_wide:
        basis = patches.T @ basis / singular_values[is_signal]
    return basis


def _compute_projection_kernel(region: Tensor) -> Tensor:
    """Return the (coils, coils, h, w) convolution that projects k-space onto the span of the patches of `region`."""
    patch_shape = [min(_MAX_PATCH_SIZE, length // 3 + 1) for length in region.shape[1:]]
    patch_sample_count = patch_shape[0] * patch_shape[1]
    windows = region.unfold(1, patch_shape[0], 1).unfold(2, patch_shape[1], 1)
    patches = windows.permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)
    kernels = _compute_signal_subspace(patches, patch_sample_count).T.reshape(-1, len(region), *patch_shape)
    spectra = torch.fft.fft2(kernels, [2 * length - 1 for length in patch_shape])
    cross_spectra = torch.einsum("kayx,kbyx->abyx", spectra, spectra.conj()) / patch_sample_count
    projection_kernel: Tensor = torch.fft.fftshift(torch.fft.ifft2(cross_spectra), (2, 3))
    return projection_kernel


def _align_phase(vectors: Tensor, reference: Tensor) -> Tensor:
    """Rotate each of the (..., coils) `vectors` so that its inner product with `reference` is real and non-negative."""
    return vectors * torch.sgn((vectors * reference.conj()).sum(-1, keepdim=True)).conj()


def _compute_leading_eigenpairs(matrices: Tensor, initial_vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvector (..., coils) and eigenvalue (...) of each Hermitian matrix.

    Power iteration by repeated squaring is several times faster than an eigendecomposition.
    """
    powers = matrices
    for _ in range(_SQUARING_COUNT):
        powers = powers @ powers
        trace = powers.diagonal(0, -2, -1).real.sum(-1)[..., None, None]
        powers = powers / (trace + 1e-20) + 1e-12
    eigenvectors = functional.normalize((powers @ initial_vector[:, None])[..., 0], dim=-1, eps=1e-20)
    eigenvalues = (eigenvectors.conj() * (matrices @ eigenvectors[..., None])[..., 0]).sum(-1).real
    return eigenvectors, eigenvalues


def _has_aliased_anatomy(region: Tensor, matrices: Tensor, eigenvectors: Tensor, eigenvalues: Tensor) -> bool:
    """Return whether the leading eigenvectors leave signal unexplained where a second eigenvalue is near 1."""
    window = torch.outer(*(torch.hann_window(length + 1)[1:] for length in region.shape[1:]))
    coil_images = _transform_to_image(region * window, tuple(eigenvalues.shape)).permute(1, 2, 0)
    power = compute_power(coil_images)
    residual_power = power.sum(-1) - compute_power((eigenvectors.conj() * coil_images).sum(-1))
    # The squares of all other eigenvalues sum to approximately the square of the second.
    second_eigenvalues_squared = compute_power(matrices).sum((2, 3)) - eigenvalues.square()
    has_second_eigenvalue = second_eigenvalues_squared > _MIN_ALIASED_EIGENVALUE**2
    return bool((residual_power * has_second_eigenvalue).sum() > _MIN_ALIASED_ENERGY_FRACTION * power.sum())


def _compute_two_map_sets(projection_kernel: Tensor, size: tuple[int, ...], phase_reference: Tensor) -> Tensor:
    """Return (2, coils, H, W) maps from the two leading eigenvectors at every pixel of the full grid."""
    matrices = _transform_to_image(projection_kernel, size).permute(2, 3, 0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    support = eigenvalues[..., [-1, -2], None] > _MIN_EIGENVALUE
    maps: Tensor = _align_phase(eigenvectors[..., [-1, -2]].mT, phase_reference) * support
    return maps.permute(2, 3, 0, 1)


def compute_espirit_maps(region: Tensor, size: tuple[int, ...], allow_aliasing: bool) -> Tensor:
    """Compute coil sensitivity maps from a calibration region whose noise is white.

    Args:
        region: Complex, centered, fully sampled k-space, shape (coils, h, w).
        size: Image size (H, W).
        allow_aliasing: Whether to return a second set of maps if the anatomy exceeds the field of view.

    Returns:
        Complex maps on the CPU, shape (sets, coils, H, W), with 1 or 2 sets. Their phase is relative to the principal
        component of the coils.
    """
    region = (region / region.abs().max()).to("cpu", torch.complex64)
    samples = region.flatten(1)
    principal_components = torch.linalg.eigh(samples @ samples.mH).eigenvectors.T.flip(0)
    phase_reference = _align_phase(principal_components, torch.ones_like(principal_components[0]))[0]

    projection_kernel = _compute_projection_kernel(region)
    coarse_size = tuple(min(_COARSE_GRID_SIZE, length) for length in size)
    matrices = _transform_to_image(projection_kernel, coarse_size).permute(2, 3, 0, 1).contiguous()
    eigenvectors, eigenvalues = _compute_leading_eigenpairs(matrices, phase_reference)
    if allow_aliasing and _has_aliased_anatomy(region, matrices, eigenvectors, eigenvalues):
        return _compute_two_map_sets(projection_kernel, size, phase_reference)

    coarse_maps = _align_phase(eigenvectors, phase_reference).permute(2, 0, 1)
    planes = _interpolate_periodic(torch.cat([coarse_maps.real, coarse_maps.imag, eigenvalues[None]]), size)
    components = planes[:-1]
    real, imaginary = (components * (components.square().sum(0) + 1e-20).rsqrt()).chunk(2)
    support = planes[-1] > _MIN_EIGENVALUE
    return (torch.complex(real, imaginary) * support)[None]
