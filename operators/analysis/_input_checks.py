"""Tests for a measurement that its operator, or its specified noise level, does not describe.

Every test returns a tensor, so none synchronizes the device with the host.
"""

import math

import torch
from torch import Tensor

from ..core import (
    Space,
    average_per_image,
    build_tukey_window,
    compute_power,
    crop_center,
    crop_to_shape,
    divide_or_zero,
    get_image_axes,
    sum_per_image,
)
from ..linear import CartesianSense

# In pixels per axis.
_PATCH_SIZE = 8
# A mask looks like brush strokes if it covers less than this fraction of the image...
_MAX_STROKE_FRACTION = 0.2
# ...and, along every axis, more than this fraction of its pixels have a masked neighbor.
_MIN_STROKE_CONNECTIVITY = 0.6
# The center of k-space, in samples per axis, and the fraction of it that must be sampled.
_CENTER_SIZE = 7
_MIN_CENTER_FRACTION = 0.6
# Weight of the Wiener filter's gradient penalty for noiseless data.
_WIENER_RIDGE = 0.15
# Exponent of the hyper-Laplacian prior on gradient magnitudes.
_GRADIENT_EXPONENT = 0.7
# In normalized units. A patch with less noise is a constant fill.
_MIN_PATCH_SIGMA = 1e-4


def _is_nonconstant(raw: Tensor, mask: Tensor) -> Tensor:
    """Return, with shape (B,), whether any channel of each image takes more than one value where `mask` is true."""
    spatial_axes = tuple(range(2, raw.ndim))
    maximum = torch.where(mask, raw, -torch.inf).amax(spatial_axes)
    minimum = torch.where(mask, raw, torch.inf).amin(spatial_axes)
    return (maximum > minimum).any(1)


def detect_inverted_mask(raw: Tensor, mask: Tensor) -> Tensor:
    """Detect a mask that marks the damaged pixels instead of the observed ones.

    Damage is usually one constant color, or brush strokes that cover a small, connected part of the image. The mask
    is reported if its observed pixels look like that, while the data varies at its unobserved pixels.

    Args:
        raw: Measurement in the user's units, before the mask is applied, shape (B, C, *spatial).
        mask: Boolean mask of the observed pixels, shape (B or 1, C or 1, *spatial).

    Returns:
        A boolean for each image, shape (B,).
    """
    image_axes = get_image_axes(mask)
    observed_count = mask.sum(image_axes)
    looks_like_strokes = observed_count < _MAX_STROKE_FRACTION * mask[0].numel()
    for axis in range(2, raw.ndim):
        adjacent_count = (mask & mask.roll(1, axis)).sum(image_axes)
        looks_like_strokes = looks_like_strokes & (adjacent_count > _MIN_STROKE_CONNECTIVITY * observed_count)

    is_finite = raw.isfinite()
    looks_like_damage = looks_like_strokes | ~_is_nonconstant(raw, mask & is_finite)
    return looks_like_damage & _is_nonconstant(raw, ~mask & is_finite)


def detect_missing_center(kspace: CartesianSense) -> Tensor:
    """Detect a sampling mask that omits much of the center of k-space.

    A position counts as sampled if its conjugate-symmetric position is, so a partial Fourier scan is not reported.

    Args:
        kspace: The operator, whose mask is in FFT order.

    Returns:
        A boolean for each mask of the batch, shape (B or 1,).
    """
    axes = kspace.space.axes
    is_sampled = kspace.mask != 0
    is_covered = is_sampled | is_sampled.flip(axes).roll([1] * len(axes), axes)
    center = crop_to_shape(is_covered.roll([_CENTER_SIZE // 2] * len(axes), axes), [_CENTER_SIZE] * len(axes))
    return average_per_image(center.to(kspace.mask)).flatten() < _MIN_CENTER_FRACTION


def _compute_centered_transfer_function(kernel: Tensor, space: Space, image: Tensor) -> Tensor:
    """Return the half spectrum of `kernel` on the grid of `image`, with the origin at its centroid.

    The centroid is rounded to half a pixel, so that filtering with the kernel and with its flipped version gives
    results that are aligned to the nearest pixel.
    """
    transfer = space.fft(kernel)
    for axis, frequency in zip(space.axes, space.compute_frequencies(image), strict=True):
        positions = torch.arange(kernel.shape[axis], device=image.device).view(-1, *frequency.shape[1:])
        twice_centroid = divide_or_zero(2 * sum_per_image(kernel * positions), sum_per_image(kernel)).round()
        transfer = transfer * torch.polar(torch.ones_like(twice_centroid), torch.pi * twice_centroid * frequency)
    return transfer


def _compute_gradient_penalty(x: Tensor) -> Tensor:
    """Return the hyper-Laplacian penalty at each pixel of (B, 1, H, W) images, with normalized gradient energy."""
    energy = (x - x.roll(1, 2)).square() + (x - x.roll(1, 3)).square()
    return (divide_or_zero(energy, average_per_image(energy)) + 0.01) ** (_GRADIENT_EXPONENT / 2)


def detect_flipped_kernel(y: Tensor, kernel: Tensor, sigma: Tensor) -> Tensor:
    """Screen for a blur kernel that is rotated by 180 degrees. `Modality.is_kernel_flipped` decides the suspects.

    The rotation changes only the phase of the transfer function, so the data residual cannot reveal it. Wiener
    filtering with either orientation gives the same power spectrum, but the wrong one smears the edges. The two
    results are compared under a hyper-Laplacian prior on gradients (Krishnan and Fergus, NeurIPS 2009).

    Args:
        y: Blurred images in normalized units, shape (B, C, H, W).
        kernel: Shape (B or 1, C or 1, h, w).
        sigma: Standard deviation of the noise in normalized units, shape (B, 1, 1, 1).

    Returns:
        A boolean for each image, shape (B,).
    """
    image = crop_center(y, kernel).mean(1, keepdim=True)
    space = Space(1, tuple(image.shape[2:]))
    transfer = _compute_centered_transfer_function(kernel.mean(1, keepdim=True), space, image)
    ridge = _WIENER_RIDGE * (1 + (sigma / 0.01).square()) * space.compute_radial_frequency(image).square() + 1e-6
    spectrum = space.fft((image - average_per_image(image)) * build_tukey_window(image))
    spectrum = spectrum * (compute_power(transfer) + ridge).reciprocal()

    specified_penalty = _compute_gradient_penalty(space.ifft(spectrum * transfer.conj()))
    flipped_penalty = _compute_gradient_penalty(space.ifft(spectrum * transfer))
    # For a symmetric kernel the differences are rounding errors, which this margin excludes.
    return (average_per_image(specified_penalty - flipped_penalty) > 1e-4).flatten()


def detect_understated_noise(y: Tensor, sigma: Tensor) -> Tensor:
    """Detect noise that is several times the specified level.

    Deconvolution would amplify such noise and still fit the data, so the residual cannot reveal it.

    Args:
        y: Images in normalized units, shape (B, C, H, W), at least 8 pixels high and wide.
        sigma: Specified standard deviation in normalized units, one value per image.

    Returns:
        A boolean for each image, shape (B,).
    """
    stride = max(_PATCH_SIZE, math.ceil(math.sqrt(y[0].numel() / 1000)))
    patches = y.unfold(2, _PATCH_SIZE, stride).unfold(3, _PATCH_SIZE, stride).flatten(1, 3)
    # Second differences along both axes remove most of the image, and multiply white noise by 6.
    patch_sigmas = patches.diff(2, 2).diff(2, 3).square().mean((2, 3)).sqrt() / 6
    # Constant fills carry no information about the noise, unless they cover most of the image.
    sorted_sigmas = torch.where(patch_sigmas > _MIN_PATCH_SIGMA, patch_sigmas, torch.inf).sort(1).values
    patch_count = sorted_sigmas.shape[1]
    noise_floor = sorted_sigmas[:, patch_count // 8]
    is_mostly_constant = sorted_sigmas[:, patch_count // 3].isinf()
    return (noise_floor > 0.8 * (4 * sigma.flatten() + 0.01)) & ~is_mostly_constant


def _detect_seam_along_axis(y: Tensor, kernel: Tensor, axis: int) -> Tensor:
    """Return, with shape (B,), whether the first and last lines along `axis` differ by an unblurred step."""
    lines = y.movedim(axis, 1)
    lines = lines[..., :: max(1, lines.shape[-1] // 256)].flatten(2)
    steps = lines - lines.roll(1, 1)
    step_energy = steps.square().sum(2)
    boundary_step = steps[:, 0]
    boundary_energy = step_energy[:, 0]
    is_largest_step = boundary_energy > 2 * step_energy[:, 1:].amax(1)

    # A periodic blur would have spread the step over the adjacent lines, in the proportions of the kernel's profile.
    profile = kernel.mean(1, keepdim=True).movedim(axis, 1).sum((2, 3))
    offset = (profile.shape[1] // 2 + 1) % lines.shape[1]
    adjacent_change = lines[:, offset] - lines[:, -1 - offset] - boundary_step
    expected_ratio = divide_or_zero(profile.sum(1), profile.amax(1)) - 1
    is_unblurred = (adjacent_change * boundary_step).sum(1) < 0.3 * expected_ratio * boundary_energy
    return (expected_ratio > 1) & is_unblurred & is_largest_step


def detect_boundary_seam(y: Tensor, kernel: Tensor) -> Tensor:
    """Detect data that contradicts a periodic blur: a step between opposite borders that is sharper than the kernel.

    Args:
        y: Blurred images, shape (B, C, H, W).
        kernel: Shape (B or 1, C or 1, h, w).

    Returns:
        A boolean for each image, shape (B,).
    """
    return _detect_seam_along_axis(y, kernel, 2) | _detect_seam_along_axis(y, kernel, 3)
