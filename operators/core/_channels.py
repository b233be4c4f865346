"""Splitting of channels into independent problems, each with its own normalization and noise model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ChannelSplit:
    """A mapping between a batch of multichannel images and a longer batch of single-channel images.

    Attributes:
        image_count: Batch size B before the split.
        channels: Channel count C before the split.
        distinct_channel_count: Number D of channels that are solved: C, or 1 if all channels are copies of the first.
    """

    image_count: int
    channels: int
    distinct_channel_count: int

    @classmethod
    def from_measurement(cls, raw: Tensor, is_operator_shared: bool) -> "ChannelSplit":
        """Build the split of a measurement, and detect grayscale data that was stored as RGB.

        Args:
            raw: Measurement (B, C, *size), which may contain NaN.
            is_operator_shared: Whether all channels have one operator. If not, equal channels are still distinct.

        Returns:
            The split.
        """
        image_count, channels = raw.shape[:2]
        distinct_channel_count = channels
        if is_operator_shared and ((raw == raw[:, :1]) | raw.isnan().all(1, keepdim=True)).all():
            distinct_channel_count = 1
        return cls(image_count=image_count, channels=channels, distinct_channel_count=distinct_channel_count)

    def fold(self, x: Tensor) -> Tensor:
        """Move the distinct channels into the batch axis.

        Args:
            x: Tensor (B or 1, C or 1, ...).

        Returns:
            Tensor (B * D, 1, ...), or `x` itself if it is (1, 1, ...) and therefore broadcasts already.
        """
        if x.shape[:2] == (1, 1) and self.image_count * self.distinct_channel_count > 1:
            return x
        expanded = x.expand(self.image_count, self.channels, *x.shape[2:])
        return expanded[:, : self.distinct_channel_count].reshape(-1, 1, *x.shape[2:])

    def unfold(self, x: Tensor) -> Tensor:
        """Restore the channel axis; the inverse of `fold`.

        Args:
            x: Tensor (B * D, 1, ...).

        Returns:
            Tensor (B, C, ...), in which a single distinct channel is repeated.
        """
        distinct_channels = x.reshape(self.image_count, self.distinct_channel_count, *x.shape[2:])
        return distinct_channels.expand(-1, self.channels, *x.shape[2:])
