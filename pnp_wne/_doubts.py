"""Diagnostic flags: reasons why a reconstruction may be wrong."""

import sys
import warnings
from collections.abc import Sequence
from enum import Enum


class ReconstructionWarning(UserWarning):
    """A reconstruction may be wrong: the iteration did not converge, or the model does not fit the data."""


class Doubt(Enum):
    """A reason why a reconstruction may be wrong. The value of each member states the evidence and a remedy."""

    INVERTED_MASK = "the mask looks inverted: it must be zero where pixels are missing"
    SIGMA_TOO_LARGE = (
        "sigma describes far more noise than the data contains: give it in the units of y, and give a spectrum "
        "without fftshift"
    )
    FLIPPED_KERNEL = "the kernel fits better when rotated by 180 degrees: try kernel[::-1, ::-1]"
    SIGMA_TOO_SMALL = "the noise in the data is far larger than sigma: give it in the units of y, or omit it"
    NOISE_UNCLEAR = (
        "the noise estimate is unreliable, because noise and texture look alike: compare the result with the data, "
        "and give sigma if it is known"
    )
    NOT_PERIODIC = "the operator is periodic but the image does not wrap around: use operators.blur(kernel)"
    NO_CENTRE = (
        "single-coil k-space with an undersampled center cannot be unaliased: give all the coils, "
        "or sample the center fully"
    )
    COILS_DISAGREE = (
        "the coil maps do not explain the k-space: check for motion, a reference scan of another slice, "
        "a wrong trajectory, or slices that were read as coils"
    )
    LOCAL_MINIMUM = (
        "the image may be a local minimum, or one of several with the same intensities: "
        "measure more patterns, or give a start that is close to the object"
    )
    MAX_ITER = "the iteration did not converge within max_iter steps: increase max_iter or tol"
    UNSETTLED = "the iteration did not converge to a fixed point: check that the denoiser is trained and suits the data"
    MISFIT = "the image does not fit the data: check the operator, the denoiser, and that sigma is not too small"
    SHARPENED_NOISE = "the deconvolution amplified the noise: increase strength or sigma, or use another denoiser"

    def __repr__(self) -> str:
        """Return the qualified name, without the long value."""
        return f"Doubt.{self.name}"


type Doubts = tuple[Doubt, ...]
"""The doubts of one image, in the order in which `Doubt` defines them."""


def merge_doubts(doubts: Sequence[Doubts]) -> Doubts:
    """Form the union of the doubts of several images or tiles.

    Args:
        doubts: The doubts of each.

    Returns:
        Every doubt that occurs, once.
    """
    return tuple(doubt for doubt in Doubt if any(doubt in image_doubts for image_doubts in doubts))


def format_doubts(doubts: Sequence[Doubts], collection_name: str = "the batch", item_name: str = "Image") -> list[str]:
    """Write one message for each distinct doubt.

    Args:
        doubts: The doubts of each image.
        collection_name: What to call the set of images.
        item_name: What to call one image, capitalized.

    Returns:
        The messages. If there are several images, each message lists the indices of those affected.
    """
    messages = []
    for doubt in merge_doubts(doubts):
        indices = [index for index, image_doubts in enumerate(doubts) if doubt in image_doubts]
        subject = f"{item_name} {indices} of {collection_name}" if len(doubts) > 1 else "The result"
        messages.append(f"{subject} may be wrong: {doubt.value}.")
    return messages


def emit_warnings(doubts: Sequence[Doubts]) -> None:
    """Emit a `ReconstructionWarning` for each distinct doubt.

    The warning is attributed to the first caller outside this package and PyTorch, whose decorators lie in between.

    Args:
        doubts: The doubts of each image.
    """
    stack_level = 1
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").split(".")[0] in ("pnp_wne", "torch"):
        stack_level += 1
        frame = frame.f_back
    for message in format_doubts(doubts):
        warnings.warn(message, ReconstructionWarning, stacklevel=stack_level)
