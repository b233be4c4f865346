"""Axis labels of NumPy arrays, in the convention of tifffile."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# A last axis of up to this length (RGBA) is a channel axis, even if the image has fewer rows or columns.
_MAX_UNAMBIGUOUS_CHANNEL_COUNT = 4


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Test whether an array without axis labels is unambiguously one 2-D image.

    Args:
        shape: Shape of the array.

    Returns:
        True for (H, W), and for (H, W, C) if C is at most 4 or is smaller than both H and W.
    """
    if len(shape) != 3:
        return len(shape) == 2
    return shape[2] <= _MAX_UNAMBIGUOUS_CHANNEL_COUNT or shape[2] < min(shape[:2])


@dataclass(frozen=True)
class FrameAxis:
    """The position of time in a batch axis, whose index is `(outer * frame_count + frame) * stride + inner`.

    Attributes:
        frame_count: Number of frames in each sequence.
        stride: Distance in the batch between consecutive frames of one sequence.
    """

    frame_count: int
    stride: int = 1

    def split_images(self, count: int) -> "FrameAxis":
        """Return the axis of the batch in which each image has become `count` consecutive ones."""
        return FrameAxis(self.frame_count, self.stride * count)

    def to_sequences(self, batch: Tensor) -> Tensor:
        """Rearrange `batch` from (B, ...) to (frames, sequences, ...)."""
        return torch.unflatten(batch, 0, (-1, self.frame_count, self.stride)).transpose(0, 1).flatten(1, 2)

    def from_sequences(self, sequences: Tensor) -> Tensor:
        """Undo `to_sequences`."""
        return torch.unflatten(sequences, 1, (-1, self.stride)).transpose(0, 1).flatten(0, 2)

    def pool_frames(self, batch: Tensor, reduce: Callable[[Tensor, int], Tensor] = torch.mean) -> Tensor:
        """Replace each frame of `batch` by the result of `reduce`, such as `torch.amax`, over its sequence."""
        sequences = self.to_sequences(batch)
        return self.from_sequences(reduce(sequences, 0).expand_as(sequences))


@dataclass(frozen=True)
class Axes:
    """The labeled axes of an array, and their mapping to a batch (B, C, *spatial).

    The spatial axes Z, Y and X are solved jointly, and so is S, the color samples of a pixel. T is time, and every
    other axis indexes independent problems. In the batch, S is the channel axis, or C if there is no S, and the
    remaining non-spatial axes, T included, are flattened into B.

    Attributes:
        letters: One upper-case letter per axis, such as "TZCYX".
        shape: Length of each axis.
    """

    letters: str
    shape: tuple[int, ...]

    @classmethod
    def from_letters(cls, letters: str | None, shape: tuple[int, ...], name: str) -> "Axes":
        """Validate the user's axis labels.

        Args:
            letters: One letter per axis, in either case. None means "YX" or "YXS".
            shape: Shape of the array.
            name: Name of the array in error messages.

        Returns:
            The validated axes.

        Raises:
            ValueError: If `letters` is None and `shape` is ambiguous, or if `letters` does not have one distinct letter
                per axis, including Y and X.
        """
        if letters is None:
            if not is_image_shape(shape):
                examples = {3: "'ZYX', 'CYX' or 'TYX'", 4: "'CZYX' or 'TZYX'"}.get(len(shape), "'TZCYX'")
                raise ValueError(
                    f"The {name} has shape {shape}, which is not unambiguously (H, W) or (H, W, C). "
                    f"Specify its axes, for example axes={examples}."
                )
            letters = "YXS"[: len(shape)]
        if not isinstance(letters, str) or not (letters.isascii() and letters.isalpha()):
            raise ValueError(f"axes is {letters!r}: pass one letter per axis, such as 'ZYX'.")
        labels = letters.upper()
        if len(labels) != len(shape) or len(set(labels)) != len(labels) or not set("YX") <= set(labels):
            raise ValueError(
                f"axes is {letters!r}, but the {name} has shape {shape}. Pass one distinct letter per axis: Y and X, "
                "Z for depth, C for independent channels, S for RGB and T for time."
            )
        return cls(letters=labels, shape=shape)

    @property
    def spatial(self) -> str:
        """Letters of the spatial axes, in batch order: "ZYX" or "YX"."""
        return "ZYX" if "Z" in self.letters else "YX"

    @property
    def channel(self) -> str:
        """Letter of the axis that becomes the channel axis of the batch: "S", "C", or "" if there is neither."""
        for letter in "SC":
            if letter in self.letters:
                return letter
        return ""

    @property
    def outer(self) -> str:
        """Letters of the axes that are flattened into the batch axis, in array order."""
        return "".join(letter for letter in self.letters if letter not in self.spatial + self.channel)

    @property
    def frame_axis(self) -> FrameAxis | None:
        """The position of T in the batch axis, or None unless there are several frames."""
        if "T" not in self.letters or self.get_lengths("T") == (1,):
            return None
        return FrameAxis(self.get_lengths("T")[0], stride=math.prod(self.get_lengths(self.outer.partition("T")[2])))

    def get_lengths(self, letters: str) -> tuple[int, ...]:
        """Look up axis lengths.

        Args:
            letters: Any of `self.letters`, in any order.

        Returns:
            One length per letter.
        """
        return tuple(self.shape[self.letters.index(letter)] for letter in letters)

    def to_batch(self, values: Tensor) -> Tensor:
        """Rearrange an array with these axes into a batch.

        Args:
            values: Array that broadcasts against `shape` and has the same number of axes.

        Returns:
            Contiguous tensor (B, C, *spatial). B is 1 if all outer axes of `values` have length 1.
        """
        batch_order = self.outer + self.channel + self.spatial
        values = values.permute([self.letters.index(letter) for letter in batch_order])
        outer_count = len(self.outer)
        if math.prod(values.shape[:outer_count]) > 1:
            values = values.expand(*self.get_lengths(self.outer), *values.shape[outer_count:])
        image_count = math.prod(values.shape[:outer_count])
        return values.reshape(image_count, -1, *values.shape[-len(self.spatial) :]).contiguous()

    def from_batch(self, x: Tensor) -> Tensor:
        """Rearrange a batch into an array with these axes; the inverse of `to_batch`.

        Args:
            x: Batch (B, C, *spatial). Its spatial size may differ from that in `shape`.

        Returns:
            The rearranged array. If `x` has several channels and these axes have no channel axis, as after
            demosaicing, the channels become an additional last axis.
        """
        channel = self.channel
        if not channel and x.shape[1] > 1:
            channel = "S"
        outer_shape = self.get_lengths(self.outer) if len(x) > 1 else (1,) * len(self.outer)
        image_shape = x.shape[1:] if channel else x.shape[2:]
        batch_order = self.outer + channel + self.spatial
        array_order = self.letters if channel in self.letters else self.letters + channel
        return x.reshape(*outer_shape, *image_shape).permute([batch_order.index(letter) for letter in array_order])
