"""An inverse problem in normalized units, in which every default and tolerance is relative."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..analysis import Outliers
from ..core import divide_or_zero, to_channels, to_complex
from ..linear import LinearOperator


def apply_phase(x: Tensor, phase: Tensor | None) -> Tensor:
    """Multiply a complex image by a phase map.

    Args:
        x: Real and imaginary parts as pairs of channels, shape (B, 2 N, *spatial).
        phase: Complex values of unit modulus, shape (B, N, *spatial); or None to return `x` unchanged.

    Returns:
        The product, with the shape of `x`.
    """
    return x if phase is None else to_channels(phase * to_complex(x))


@dataclass(frozen=True, kw_only=True)
class NormalizedProblem:
    """The model `y = A(phase * x) + noise`, where `A` has unit norm and `x` has the contrast of a photograph.

    The image in the caller's units is `scale * phase * (x - center) + offset`.

    Attributes:
        operator: The unit-norm operator `A`.
        y: The normalized measurement. Missing entries hold interpolated values.
        initial_image: The first estimate of `x`, shape (B, C, *spatial).
        offset: Mean of each image in the caller's units, shape (B, 1, ...).
        scale: The caller's image units per normalized unit, shape (B, 1, ...). Zero for a constant image.
        center: Mean of `x`: `PHOTO_MEAN` for real images, and 0 for complex ones.
        phase: Smooth phase of a complex image, or None. Without it `x` is nearly real, which a prior models
            better, and the solver is equivariant to any complex factor.
        quantization_sigma: The noise that the data type of the measurement accounts for, shape (B, 1, ...).
        outliers: The missing and saturated entries, or None if there are none.
        fits_interpolated_values: The data term treats the interpolated entries of `y` as measured. Otherwise it
            ignores them.
        passthrough_image: Values in the caller's units that are copied to the result, with NaN elsewhere; or None.
        source_layer: Saturated sources that were subtracted from `y`, and are added to the result; or None.
    """

    operator: LinearOperator
    y: Tensor
    initial_image: Tensor
    offset: Tensor
    scale: Tensor
    center: float
    phase: Tensor | None
    quantization_sigma: Tensor
    outliers: Outliers | None
    fits_interpolated_values: bool
    passthrough_image: Tensor | None
    source_layer: Tensor | None = None

    @property
    def valid_mask(self) -> Tensor:
        """True at entries that are observed and not missing; broadcasts against `y`."""
        if self.outliers is None:
            return self.operator.observed
        return self.operator.observed & ~self.outliers.missing

    @property
    def unsaturated_mask(self) -> Tensor:
        """True at valid entries that are not saturated; broadcasts against `y`."""
        if self.outliers is None:
            return self.valid_mask
        return self.valid_mask & ~self.outliers.saturated

    @property
    def saturated_mask(self) -> Tensor | None:
        """True at saturated entries, with the shape of `y`; None if there are none."""
        if self.outliers is None or not self.outliers.has_saturated:
            return None
        return self.outliers.saturated

    @property
    def bad_pixel_mask(self) -> Tensor:
        """True at observed entries that are excluded and not passed through; broadcasts against `y`."""
        is_excluded = self.operator.observed & ~self.unsaturated_mask
        if self.outliers is not None:
            is_excluded = is_excluded & ~self.outliers.passthrough
        return is_excluded

    @property
    def bad_pixel_counts(self) -> Tensor:
        """Number of true entries of `bad_pixel_mask`, shape (B,)."""
        return self.bad_pixel_mask.flatten(1).sum(1).expand(len(self.y))

    @property
    def centered_y(self) -> Tensor:
        """The measurement minus that of the constant image `center`."""
        if self.operator.space.is_complex:
            return self.y
        return self.y - self.center * self.operator.constant_response

    def compute_residual(self, x: Tensor) -> Tensor:
        """Compute `y - A(phase * x)`.

        Args:
            x: Image in normalized units, shape (B, C, *spatial).

        Returns:
            The residual, with the shape of `y`. Unless `fits_interpolated_values` is set, it is zero at missing
            entries, and at saturated entries that the prediction exceeds.
        """
        residual = self.y - self.operator.forward(self.apply_phase(x))
        if self.outliers is None or self.fits_interpolated_values:
            return residual
        return residual.masked_fill(self.outliers.missing | (self.outliers.saturated & (residual < 0)), 0)

    def apply_phase(self, x: Tensor) -> Tensor:
        """Return `phase * x`, the image on which `operator` acts."""
        return apply_phase(x, self.phase)

    def remove_phase(self, image: Tensor) -> Tensor:
        """Return `conj(phase) * image`, the inverse of `apply_phase`."""
        return image if self.phase is None else apply_phase(image, self.phase.conj())

    def normalize_sigma(self, sigma: Tensor) -> Tensor:
        """Convert an amplitude, such as a standard deviation, to normalized units.

        Args:
            sigma: Amplitudes in the units of the caller's measurement; they broadcast against `y`.

        Returns:
            The amplitude in the type of `y`; zero for a constant image.
        """
        return divide_or_zero(sigma, self.scale * self.operator.operator_norm).to(self.y.dtype)

    def denormalize_sigma(self, sigma: Tensor) -> Tensor:
        """Undo `normalize_sigma`.

        Args:
            sigma: Amplitudes in normalized units.

        Returns:
            The amplitude in the units of the caller's measurement.
        """
        return sigma * (self.scale * self.operator.operator_norm)

    def normalize_value(self, value: Tensor) -> Tensor:
        """Convert a measurement value, such as a black level, to normalized units.

        Args:
            value: Values in the units of the caller's measurement; they broadcast against `y`.

        Returns:
            The value in the type of `y`.
        """
        centered = self.normalize_sigma(value - self.offset * self.operator.flat_field)
        return centered + self.center * self.operator.constant_response

    def denormalize_value(self, value: Tensor) -> Tensor:
        """Undo `normalize_value`.

        Args:
            value: Values in normalized units.

        Returns:
            The value in the units of the caller's measurement.
        """
        centered = self.denormalize_sigma(value - self.center * self.operator.constant_response)
        return centered + self.offset * self.operator.flat_field

    def denormalize_image(self, x: Tensor) -> Tensor:
        """Convert an image to the caller's units.

        Args:
            x: Image in normalized units, shape (B, C, *spatial).

        Returns:
            The image in the precision of the measurement, with the passthrough values inserted, and restricted to
            the operator's support.
        """
        if self.source_layer is not None:
            x = x + self.source_layer
        image = torch.addcmul(self.offset, self.scale, self.apply_phase(x - self.center).to(self.scale.dtype))
        if self.passthrough_image is not None:
            image = torch.where(self.passthrough_image.isnan(), image, self.passthrough_image)
        return self.operator.restrict_to_support(image)

    def exclude_covered_entries(self, covered_mask: Tensor) -> Self:
        """Treat the entries behind a saturated source as missing.

        Args:
            covered_mask: True at those entries, with the shape of `y`. Only the saturated ones count as bad pixels.

        Returns:
            The problem with the new outliers.
        """
        assert self.outliers is not None
        outliers = self.outliers._replace(
            missing=self.outliers.missing | covered_mask,
            passthrough=self.outliers.passthrough | (covered_mask & self.unsaturated_mask),
            saturated=self.outliers.saturated & ~covered_mask,
        )
        return replace(self, outliers=outliers)

    def replace_scale(self, scale: Tensor) -> Self:
        """Express the problem in the units of a larger scene, whose contrast then determines the schedule.

        Args:
            scale: The new value of `scale`.

        Returns:
            The same problem in the new units.
        """
        factor = divide_or_zero(self.scale, scale).to(self.y.dtype)
        return replace(
            self,
            y=(self.center * self.operator.constant_response).lerp(self.y, factor),
            initial_image=torch.full_like(self.initial_image, self.center).lerp(self.initial_image, factor),
            scale=scale,
            quantization_sigma=factor * self.quantization_sigma,
        )

    def replace_initial_image(self, image: Tensor) -> Self:
        """Start from a given image, without changing the normalization.

        Args:
            image: The image in the caller's units, with the shape of `initial_image`.

        Returns:
            The problem with the new `initial_image`.
        """
        centered = divide_or_zero(image.to(self.y.device) - self.offset, self.scale).to(self.y.dtype)
        return replace(self, initial_image=self.remove_phase(centered) + self.center)
