"""Restriction of spatially local operators to a region, so that a large problem can be solved in tiles."""

from collections.abc import Callable
from functools import partial

from deepinv.physics import Denoising, Inpainting, LinearPhysics
from torch import Tensor

from ..core import crop_broadcastable
from ._physics import ValidConvolution, ValidDownsampling


def can_crop_physics(physics: LinearPhysics, whole_domain: bool) -> bool:
    """Return whether `crop_physics` supports `physics`.

    Args:
        physics: The operator. Subclasses are unsupported, because they may override `A`.
        whole_domain: The result must include the unmeasured margin of a blur, which tiles do not cover.

    Returns:
        True for denoising, masks, and blurs and downsampling with an unknown boundary.
    """
    if type(physics) in (ValidConvolution, ValidDownsampling):
        return not whole_domain
    return type(physics) in (Inpainting, Denoising)


def get_kernel_extent(physics: LinearPhysics) -> int:
    """Return the larger of the height and width of a blur's kernel, or 1 for another operator."""
    return int(max(physics.filter.shape[-2:])) if isinstance(physics, ValidConvolution) else 1


def get_downsampling_factor(physics: LinearPhysics) -> int:
    """Return the ratio of the image's height and width to the measurement's, for an operator that can be cropped."""
    return physics.factor if isinstance(physics, ValidDownsampling) else 1


def build_mask_physics(mask: Tensor) -> LinearPhysics:
    """Return the operator that multiplies a batch by `mask`, of shape (B or 1, C or 1, *spatial)."""
    return Inpainting(mask.shape[1:], mask=mask, device=mask.device)


def crop_physics(physics: LinearPhysics, window: tuple[slice, ...]) -> LinearPhysics:
    """Restrict an operator to a region of an image or volume.

    Args:
        physics: An operator for which `can_crop_physics` is true.
        window: One slice for each axis of the measurement, (B, C, *spatial).

    Returns:
        The operator that produces `y[window]`.

    Raises:
        ValueError: The region has no observed voxel.
    """
    if isinstance(physics, ValidConvolution):
        return ValidConvolution(crop_broadcastable(physics.filter, (*window[:2], *[slice(None)] * len(window[2:]))))
    if isinstance(physics, ValidDownsampling) or physics.mask.numel() == 1:
        return physics
    mask = crop_broadcastable(physics.mask[(None,) * (len(window) - physics.mask.ndim)], window)
    if not mask.any():
        raise ValueError("The mask has a hole that is larger than one tile: crop the hole away.")
    return build_mask_physics(mask)


def to_physics_factory(physics: LinearPhysics) -> Callable[[], LinearPhysics]:
    """Describe an operator in a picklable form. deepinv's own objects hold lambdas, which cannot be pickled.

    Args:
        physics: An operator for which `can_crop_physics` is true.

    Returns:
        A function that builds an equivalent operator from a compact copy of its kernel or mask.
    """
    if isinstance(physics, ValidConvolution):
        return partial(ValidConvolution, physics.filter.clone())
    if isinstance(physics, ValidDownsampling):
        return partial(ValidDownsampling, physics.factor)
    if isinstance(physics, Denoising):
        return partial(Denoising, mask=physics.mask.clone())
    return partial(build_mask_physics, physics.mask.clone())


def resample_mask(physics: LinearPhysics, resample: Callable[[Tensor], Tensor]) -> LinearPhysics:
    """Rearrange the mask of an operator in the same way as its measurement.

    Args:
        physics: An operator for which `can_crop_physics` is true.
        resample: Rearranges values that broadcast against the measurement.

    Returns:
        The operator with the new mask, or `physics` itself if it is the same at every position.
    """
    if isinstance(physics, ValidConvolution | ValidDownsampling) or physics.mask.numel() == 1:
        return physics
    return build_mask_physics(resample(physics.mask))


def restrict_to_focal_plane(physics: LinearPhysics) -> LinearPhysics:
    """Return an operator that applies to non-adjacent planes of a volume.

    Args:
        physics: An operator for which `can_crop_physics` is true.

    Returns:
        For a blur, the blur by the focal plane of its PSF. Otherwise `physics` itself.
    """
    if not isinstance(physics, ValidConvolution):
        return physics
    focal_index = int(physics.filter.amax((0, 1, 3, 4)).argmax())
    plane = physics.filter[:, :, focal_index, None]
    return ValidConvolution(plane / plane.sum((3, 4), keepdim=True))


def get_planar_mask(physics: LinearPhysics) -> Tensor | None:
    """Return the (H, W) mask of an inpainting operator that has one for all images and channels, or else None."""
    if type(physics) is not Inpainting or not isinstance(physics.mask, Tensor):
        return None
    if physics.mask.ndim != 4 or physics.mask.shape[:2] != (1, 1):
        return None
    return physics.mask[0, 0]
