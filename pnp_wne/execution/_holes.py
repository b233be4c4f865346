"""Partition of a large image with a few small holes into the patches that contain them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..operators import WhiteNoise, build_mask_physics, get_planar_mask
from ..planning import Problem
from ._subproblem import Partition, Subproblem

MIN_PIXEL_COUNT = 2**20

# The image is divided into square cells; a patch is one cell and its context, in pixels.
_CELL_LENGTH = 48
_CONTEXT_LENGTH = 12
_PATCH_LENGTH = _CELL_LENGTH + 2 * _CONTEXT_LENGTH
_MAX_PATCH_AREA_FRACTION = 0.3
_MIN_OBSERVED_FRACTION_PER_PATCH = 0.4


class _Patches(NamedTuple):
    """Pixel coordinates of N square patches of side L.

    Attributes:
        rows: Shape (N, L, 1).
        columns: Shape (N, 1, L).
        cell_mask: True at the pixels that belong to each patch's own cell, shape (N, L, L).
    """

    rows: Tensor
    columns: Tensor
    cell_mask: Tensor


def _locate_patches(observed_mask: Tensor) -> _Patches | None:
    """Place a patch on each cell that has a hole; None if the holes are too many or too large."""
    height, width = observed_mask.shape
    holes = functional.pad(~observed_mask, (0, -width % _CELL_LENGTH, 0, -height % _CELL_LENGTH))
    cells = holes.unflatten(0, (-1, _CELL_LENGTH)).amax(1).unflatten(1, (-1, _CELL_LENGTH)).amax(2).nonzero()
    patch_area = len(cells) * _PATCH_LENGTH**2
    if min(height, width) < _PATCH_LENGTH or not 0 < patch_area < _MAX_PATCH_AREA_FRACTION * height * width:
        return None
    last_corner = cells.new_tensor([height - _PATCH_LENGTH, width - _PATCH_LENGTH])
    corners = (cells * _CELL_LENGTH - _CONTEXT_LENGTH).clamp_min(0).minimum(last_corner)
    coordinates = corners[:, :, None] + torch.arange(_PATCH_LENGTH, device=observed_mask.device)
    rows = coordinates[:, 0, :, None]
    columns = coordinates[:, 1, None, :]
    if observed_mask[rows, columns].float().mean((1, 2)).amin() < _MIN_OBSERVED_FRACTION_PER_PATCH:
        return None
    cell_mask = (rows // _CELL_LENGTH == cells[:, :1, None]) & (columns // _CELL_LENGTH == cells[:, 1:, None])
    return _Patches(rows=rows, columns=columns, cell_mask=cell_mask)


def _has_default_settings(problem: Problem) -> bool:
    """Return whether the method, the initial image and the noise allow patches to be solved independently."""
    is_white = problem.noise_model is None or isinstance(problem.noise_model, WhiteNoise)
    return (
        is_white and problem.options.method == "auto" and problem.start is None and not problem.has_independent_channels
    )


def partition_around_holes(problem: Problem) -> Partition | None:
    """Restrict an inpainting problem to the neighborhoods of its holes.

    Args:
        problem: The problem.

    Returns:
        A partition with one subproblem, the batch of all patches. None unless the problem is one real image of at
        least `MIN_PIXEL_COUNT` pixels, under a binary mask with few and small holes.
    """
    mask = get_planar_mask(problem.physics)
    y = problem.y
    if mask is None or mask.numel() < MIN_PIXEL_COUNT or not _has_default_settings(problem):
        return None
    if not isinstance(y, Tensor) or y.is_complex() or len(y) != 1 or y.shape[2:] != mask.shape:
        return None
    mask = mask.to(y.device)
    observed_mask = mask == 1
    if not (observed_mask | (mask == 0)).all():
        return None
    patches = _locate_patches(observed_mask)
    if patches is None:
        return None

    patch_masks = observed_mask[patches.rows, patches.columns]
    patch_values = y[0][:, patches.rows, patches.columns].transpose(0, 1)
    patch_problem = replace(
        problem,
        physics=build_mask_physics(patch_masks[:, None].float()),
        y=patch_values.to(problem.image_dtype),
    )
    patch_index, patch_row, patch_column = (patches.cell_mask & ~patch_masks).nonzero(as_tuple=True)
    subproblem = Subproblem(
        problem=patch_problem,
        source=(patch_index, slice(None), patch_row, patch_column),
        destination=(
            torch.zeros_like(patch_index),
            slice(None),
            patches.rows[patch_index, patch_row, 0],
            patches.columns[patch_index, 0, patch_column],
        ),
        image_index=0,
    )
    return Partition(problem=problem, subproblems=[subproblem], noise_model=problem.noise_model)
