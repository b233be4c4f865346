"""The windows in which the frames of a stack are solved together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..execution import compute_frame_windows
from ..io import Stack
from ._page_group import PageGroup


class GroupWindow(NamedTuple):
    """Consecutive frames of one channel.

    Attributes:
        group_indices: The index of the page group of each frame, in time order.
        kept_frames: The positions in that list of the frames whose results are kept. The others are context.
    """

    group_indices: list[int]
    kept_frames: range


class FrameSeries(NamedTuple):
    """The arguments of the solver for several page groups. Each is that of `PageGroup`, with a leading axis T."""

    y: NDArray[Any]
    axes: str
    hidden_mask: NDArray[np.bool_] | None
    sigma: NDArray[Any] | None


def stack_frames(frames: Sequence[PageGroup]) -> FrameSeries:
    """Join page groups of one shape into a time series."""
    masks = [frame.hidden_mask for frame in frames]
    hidden_mask = None
    if any(mask is not None for mask in masks):
        hidden_mask = np.stack(np.broadcast_arrays(*(False if mask is None else mask for mask in masks)))
    sigmas = [frame.sigma for frame in frames if frame.sigma is not None]
    return FrameSeries(
        y=np.stack([frame.y for frame in frames]),
        axes=f"T{frames[0].axes}",
        hidden_mask=hidden_mask,
        sigma=np.stack(sigmas) if len(sigmas) == len(frames) else None,
    )


def plan_group_windows(stack: Stack, groups: NDArray[np.intp], frame_size: int) -> dict[int, GroupWindow]:
    """Divide each time series of a stack into windows.

    Args:
        stack: The input.
        groups: The page indices of each page or volume, as `Stack.group_pages_along` returns them.
        frame_size: The number of values in the result of one group.

    Returns:
        Each window, by the index of the last group that it keeps. Empty if the frames must be solved independently.
    """
    tiles = compute_frame_windows(stack.get_length("T"), frame_size)
    if tiles is None:
        return {}
    group_by_first_page = {page_index: index for index, page_index in enumerate(groups[:, 0].tolist())}
    windows = {}
    for page_indices in stack.group_pages_along("T").tolist():
        if page_indices[0] not in group_by_first_page:
            continue
        sequence = [group_by_first_page[page_index] for page_index in page_indices]
        for (source,), (kept,), (destination,) in tiles:
            windows[sequence[destination.stop - 1]] = GroupWindow(sequence[source], range(kept.start, kept.stop))
    return windows
