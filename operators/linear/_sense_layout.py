"""The axes of raw k-space with several frames or slices, and a Fourier transform with one trajectory per frame."""

from dataclasses import dataclass

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from ..core import Axes, Nufft

# The command line names the axes of k-space "hw".
_SYNONYMS = str.maketrans("HW", "YX")


@dataclass(frozen=True)
class KSpaceAxes:
    """The labeled axes of raw k-space: C for the coils, T for time, Y and X for the samples, others for slices.

    Attributes:
        letters: One upper-case letter per axis, such as "TCYX".
        shape: Length of each axis.
        sample_letters: The letters of the axes along which one coil samples one image.
    """

    letters: str
    shape: tuple[int, ...]
    sample_letters: str

    @classmethod
    def from_letters(cls, letters: str, shape: tuple[int, ...], *, is_cartesian: bool) -> "KSpaceAxes":
        """Validate the `axes` argument of `mri`.

        Args:
            letters: One letter per axis, in either case. H and W mean Y and X.
            shape: Shape of the k-space.
            is_cartesian: If False, all axes but T and C hold samples, whatever their letters.

        Returns:
            The validated axes.

        Raises:
            ValueError: `letters` does not have one distinct letter per axis, or lacks the axes of the samples.
        """
        labels = str(letters).upper().translate(_SYNONYMS)
        sample_letters = "YX" if is_cartesian else labels.replace("T", "").replace("C", "")
        is_well_formed = labels.isascii() and labels.isalpha() and len(labels) == len(set(labels)) == len(shape)
        if not is_well_formed or not sample_letters or not set(sample_letters) <= set(labels):
            raise ValueError(
                f"axes is {letters!r}, but the k-space has shape {shape}. Pass one distinct letter per axis: Y and X "
                "for the samples, C for the coils, T for time and Z for slices, as in 'TCYX'."
            )
        return cls(letters=labels, shape=shape, sample_letters=sample_letters)

    @property
    def outer(self) -> str:
        """Letters of the axes that index images, in array order."""
        return "".join(letter for letter in self.letters if letter not in f"C{self.sample_letters}")

    def get_image_axes(self, size: tuple[int, ...]) -> Axes:
        """Return the axes of the reconstruction: those of `outer`, and then Y and X with the lengths `size`."""
        # In `Axes`, Z and S would be solved jointly, so any axis but T gets a letter without a meaning.
        letters = "".join("T" if letter == "T" else chr(ord("D") + index) for index, letter in enumerate(self.outer))
        return Axes(f"{letters}YX", (*(self.shape[self.letters.index(letter)] for letter in self.outer), *size))

    def to_batch(self, values: Tensor) -> Tensor:
        """Rearrange `values`, which broadcast against `shape` and have as many axes, to (B, coils, *samples)."""
        order = [
            self.letters.index(letter) for letter in f"{self.outer}C{self.sample_letters}" if letter in self.letters
        ]
        values = values.permute(order)
        outer_count = len(self.outer)
        values = values.expand(*(self.shape[axis] for axis in order[:outer_count]), *values.shape[outer_count:])
        return values.reshape(values.shape[:outer_count].numel(), -1, *values.shape[-len(self.sample_letters) :])


def get_image_axes(physics: LinearPhysics, shape: tuple[int, ...], letters: str | None) -> Axes | None:
    """Determine the axes of the reconstruction from raw k-space.

    Args:
        physics: An MRI operator.
        shape: The shape of the k-space that was passed to `solve`.
        letters: The `axes` argument of `solve`, which may repeat that of `mri`.

    Returns:
        The axes, or None if the operator is for one slice of shape (coils, ...).

    Raises:
        ValueError: `shape` or `letters` differs from what the operator was built for.
    """
    axes: KSpaceAxes | None = getattr(physics, "kspace_axes", None)
    if axes is None:
        if letters is not None:
            raise ValueError(f"axes is {letters!r}, but y is k-space: pass its axes to operators.mri.")
        return None
    if shape != axes.shape or str(letters or axes.letters).upper().translate(_SYNONYMS) != axes.letters:
        raise ValueError(
            f"y has shape {shape} and axes is {letters!r}, but the operator was built for shape {axes.shape} and "
            f"axes {axes.letters!r}: pass the same k-space to operators.mri and solve."
        )
    return axes.get_image_axes(tuple((physics.coil_maps if hasattr(physics, "coil_maps") else physics.mask).shape[-2:]))


class BatchNufft:
    """The methods of `Nufft` for batches (B, coils, ...), with one trajectory for all images or one for each.

    Args:
        trajectory: Frequencies (M, 2) or (B, M, 2) in cycles per field of view.
        size: Image size (H, W).

    Attributes:
        trajectory: The frequencies (B or 1, M, 2), detached, in float64 on the CPU.
    """

    def __init__(self, trajectory: Tensor, size: tuple[int, ...]) -> None:
        """Prepare one transform for each trajectory."""
        self.trajectory = trajectory.detach().cpu().double().reshape(-1, *trajectory.shape[-2:])
        self._transforms = [Nufft(positions, size) for positions in self.trajectory]

    def _pair_with_transforms(self, batch: Tensor) -> "zip[tuple[Nufft, Tensor]]":
        """Pair each transform with its part of `batch`."""
        return zip(self._transforms, batch.chunk(len(self._transforms)), strict=True)

    def forward(self, images: Tensor) -> Tensor:
        """Transform complex `images` (B, coils, H, W) to samples (B, coils, M)."""
        return torch.cat([nufft.forward(part) for nufft, part in self._pair_with_transforms(images)])

    def adjoint(self, samples: Tensor) -> Tensor:
        """Apply the adjoint of `forward`."""
        return torch.cat([nufft.adjoint(part) for nufft, part in self._pair_with_transforms(samples)])

    def compute_density_weights(self) -> Tensor:
        """Compute the density compensation of each trajectory, shape (B or 1, 1, M)."""
        return torch.stack([nufft.compute_density_weights() for nufft in self._transforms])[:, None]

    def compute_toeplitz_spectrum(self, weights: Tensor) -> Tensor:
        """Compute the transfer function (B or 1, 1, 2 H, 2 W) of `A' diag(weights) A`, for (B or 1, 1, M) `weights`."""
        spectra = [nufft.compute_toeplitz_spectrum(part[0, 0]) for nufft, part in self._pair_with_transforms(weights)]
        return torch.stack(spectra)[:, None]
