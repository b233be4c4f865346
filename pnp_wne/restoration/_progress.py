"""Progress bars over files, slices and subproblems."""

from collections.abc import Iterable, Sized

from tqdm.auto import tqdm

# By default a bar appears only after this time, so that short runs show nothing.
_DELAY_SECONDS = 2


def track_progress[T](
    items: Iterable[T], progress: bool | None, unit: str, finished_count: int = 0, total: int | None = None
) -> Iterable[T]:
    """Show a progress bar with the remaining time on standard error while `items` is iterated.

    Args:
        items: The remaining work.
        progress: Whether to show the bar. With None it appears only on a terminal, after a delay.
        unit: The plural name of an item.
        finished_count: The number of items that an earlier run finished.
        total: The number of all items, including those, if `items` has no length.
    """
    tracked_items: Iterable[T] = tqdm(
        items,
        total=finished_count + len(items) if isinstance(items, Sized) else total,
        initial=finished_count,
        unit=f" {unit}",
        disable=None if progress is None else not progress,
        delay=_DELAY_SECONDS if progress is None else 0,
        leave=False,
        # Workers finish in bursts, so the remaining time follows from the mean rate, and not from the latest.
        smoothing=0,
    )
    return tracked_items
