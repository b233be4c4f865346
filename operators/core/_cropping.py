"""Cropping of parameters that broadcast against a batch."""

from torch import Tensor


def crop_broadcastable(values: Tensor, window: tuple[slice, ...]) -> Tensor:
    """Crop `values` so that they broadcast against `batch[window]` as they did against `batch`.

    Args:
        values: A scalar tensor, or a tensor with one axis for each slice of `window`.
        window: One slice for each axis of the batch.

    Returns:
        A view of `values`. Axes of length 1 are not cropped.
    """
    if values.ndim < len(window):
        return values
    indices = [index if length > 1 else slice(None) for index, length in zip(window, values.shape, strict=True)]
    return values[tuple(indices)]
