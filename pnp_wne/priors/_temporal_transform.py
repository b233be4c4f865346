"""The fusion of neighboring frames in a normalized batch, and its use as a denoiser transform."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators import FrameAxis, divide_or_zero, to_channels, to_complex
from ..samplers import Denoiser
from ._temporal_fusion import FusedFrames, FusionSettings, fuse_frames


@dataclass(frozen=True, kw_only=True)
class TemporalTransform:
    """Averages each frame of a batch with its aligned neighbors. The planes of a volume are separate sequences.

    Attributes:
        frame_axis: The position of time in the batch.
        scale: The caller's units per normalized unit of each frame, shape (B, 1, ...).
        phase: The phase map that the normalization removed from each complex frame, or None.
        settings: The assumptions about the differences between frames.
    """

    frame_axis: FrameAxis
    scale: Tensor
    phase: Tensor | None
    settings: FusionSettings

    def _to_sequences(self, x: Tensor) -> Tensor:
        """Rearrange a batch of images or volumes to (T, S, C, H, W)."""
        frames = self.frame_axis.to_sequences(x)
        return frames if x.ndim == 4 else frames.movedim(3, 2).flatten(1, 2)

    def _from_sequences(self, frames: Tensor, like: Tensor) -> Tensor:
        """Undo `_to_sequences` for a batch with the spatial shape of `like`."""
        if like.ndim == 5:
            frames = torch.unflatten(frames, 1, (-1, like.shape[2])).movedim(2, 3)
        return self.frame_axis.from_sequences(frames)

    def fuse_batch(self, x: Tensor, sigma: Tensor) -> FusedFrames:
        """Fuse the frames of a batch, each of which has its own normalization.

        Args:
            x: Images or volumes in normalized units, shape (B, C, *spatial).
            sigma: Their noise level, shape (B, 1, ...) or (B, 1, *spatial).

        Returns:
            The fused batch in the same units, and its relative noise level of shape (B, 1, *spatial).
        """
        relative_scale = divide_or_zero(self.scale, self.frame_axis.pool_frames(self.scale, torch.amax)).detach().to(x)
        unwound = x if self.phase is None else to_channels(self.phase * to_complex(x))
        frames = self._to_sequences(relative_scale * unwound)
        variance = (relative_scale * sigma).square().expand(-1, -1, *x.shape[2:-2], -1, -1)
        fused = fuse_frames(frames, self._to_sequences(variance), self.settings)
        change = divide_or_zero(self._from_sequences(fused.frames - frames, x), relative_scale)
        if self.phase is not None:
            change = to_channels(self.phase.conj() * to_complex(change))
        return FusedFrames(frames=x + change, relative_sigma=self._from_sequences(fused.relative_sigma, x))

    def wrap_denoiser(self, denoiser: Denoiser) -> Denoiser:
        """Fuse the input of a denoiser, and pass the noise that remains to it as a map.

        Args:
            denoiser: The denoiser to wrap.

        Returns:
            A denoiser of the batch, or of several concatenated copies of it, which are fused separately.
        """

        def denoise_fused(x: Tensor, sigma: Tensor) -> Tensor:
            copies = map(self.fuse_batch, x.split(len(self.scale)), sigma.split(len(self.scale)))
            fused, relative_sigma = map(torch.cat, zip(*copies, strict=True))
            return denoiser(fused, sigma * relative_sigma)

        return denoise_fused
