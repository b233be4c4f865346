"""Padding for networks that downsample their input."""

from torch import Tensor
from torch.nn import functional


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad the end of each spatial axis until `multiple` divides its length.

    Args:
        x: A batch, (B, C, *spatial).
        multiple: The required divisor.

    Returns:
        The padded batch, or `x` itself if it needs no padding.
    """
    lengths = x.shape[2:]
    pad_widths = [-length % multiple for length in lengths]
    if not any(pad_widths):
        return x
    # Replicated noise looks like an edge to a denoiser, but reflection requires an axis longer than its padding.
    can_reflect = all(width < length for width, length in zip(pad_widths, lengths, strict=True))
    padding = []
    for width in reversed(pad_widths):
        padding += [0, width]
    return functional.pad(x, padding, mode="reflect" if can_reflect else "replicate")
