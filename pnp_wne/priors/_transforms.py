"""Transforms that wrap the denoiser at each step. A `sigma` map is transformed together with its image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ..operators import divide_or_zero, dot
from ..samplers import Denoiser, draw_normal_noise
from ._margin import restrict_to_window
from ._range_compression import RangeCompression
from ._temporal_transform import TemporalTransform

# Separates these draws from those of `KadkhodaieSimoncelli`, which uses stream 0.
_INJECTION_STREAM = 1
# The size of the finite-difference perturbation that estimates the denoiser's divergence, in units of sigma.
_PERTURBATION_SCALE = 0.3
# With and without transposition, these flips generate the 8 symmetries of the square.
_FLIP_AXES = ((), (-2, -1), (-2,), (-1,))
# The spatial axes of a (B, C, D, H, W) batch.
_Z_AXIS = 2
_Y_AXIS = 3
_X_AXIS = 4
# The next two values were chosen on simulated specimens whose voxels are 1 to 6 times as deep as wide.
# How fast the weight of the XZ and YZ planes falls with the ratio of axial to lateral gradient energy.
_ANISOTROPY_EXPONENT = 1.2
# The error of the weighted mean of the planes, in units of sigma times the weight of the XZ and YZ planes.
_RESIDUAL_NOISE_RATIO = 0.75


def add_self_ensemble(denoiser: Denoiser, step: int) -> Denoiser:
    """Apply the denoiser under one of the 8 flips and rotations, in a cycle, so that its errors average out.

    This is the periodic geometric self-ensemble of Zhang et al., TPAMI 2021.

    Args:
        denoiser: The denoiser to wrap.
        step: The step index, which selects the symmetry.

    Returns:
        A denoiser that transforms its input and inverts the transform on its output.
    """
    flip_axes = _FLIP_AXES[step // 2 % len(_FLIP_AXES)]
    should_transpose = step % 2 == 1

    def flip_images(x: Tensor) -> Tensor:
        return x.flip(flip_axes) if flip_axes else x

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        if sigma.shape[2:] == x.shape[2:]:
            sigma = flip_images(sigma)
        x = flip_images(x)
        if should_transpose:
            return flip_images(denoiser(x.mT, sigma.mT).mT.contiguous())
        return flip_images(denoiser(x, sigma))

    return denoise


def apply_to_planes(denoiser: Denoiser, axis: int) -> Denoiser:
    """Extend a 2-D denoiser to volumes by applying it to each plane normal to one axis.

    Args:
        denoiser: A denoiser of (N, C, H, W) images.
        axis: The normal axis in a (B, C, D, H, W) batch: 2, 3 or 4.

    Returns:
        A denoiser of (B, C, D, H, W) volumes.
    """

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        planes = x.movedim(axis, 1)
        batch_shape = planes.shape[:2]
        sigma_size = x.shape[2:] if sigma[0].numel() > 1 else (-1, -1, -1)
        plane_sigma = sigma.expand(len(x), 1, *sigma_size).movedim(axis, 1).expand(*batch_shape, -1, -1, -1)
        denoised = denoiser(planes.flatten(0, 1), plane_sigma.flatten(0, 1))
        volume: Tensor = denoised.unflatten(0, batch_shape).movedim(1, axis).contiguous()
        return volume

    return denoise


def apply_to_orthogonal_planes(denoiser: Denoiser) -> Denoiser:
    """Extend a 2-D denoiser to volumes by combining its outputs on the XY, XZ and YZ planes, for one-step denoising.

    The weight of the XZ and YZ planes decreases as the volume's gradient energy along Z exceeds that along X and Y.
    The error of the weighted mean resembles weak noise, which a fourth call, on the XY planes, removes.

    Args:
        denoiser: A denoiser of (N, C, H, W) images.

    Returns:
        A denoiser of (B, C, D, H, W) volumes.
    """
    denoise_xy = apply_to_planes(denoiser, _Z_AXIS)
    denoise_xz = apply_to_planes(denoiser, _Y_AXIS)
    denoise_yz = apply_to_planes(denoiser, _X_AXIS)

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        lateral_estimate = denoise_xy(x, sigma)
        axial_estimate = (denoise_xz(x, sigma) + denoise_yz(x, sigma)) / 2
        mean_estimate = lateral_estimate.lerp(axial_estimate, 2 / 3)
        z_energy = _compute_gradient_energy(mean_estimate, _Z_AXIS)
        y_energy = _compute_gradient_energy(mean_estimate, _Y_AXIS)
        x_energy = _compute_gradient_energy(mean_estimate, _X_AXIS)
        anisotropy = divide_or_zero(2 * z_energy, y_energy + x_energy).clamp_min(1)
        axial_weight = 2 / (2 + anisotropy**_ANISOTROPY_EXPONENT)
        weighted_mean = lateral_estimate.lerp(axial_estimate, axial_weight)
        return denoise_xy(weighted_mean, _RESIDUAL_NOISE_RATIO * axial_weight * sigma)

    return denoise


def _compute_gradient_energy(x: Tensor, axis: int) -> Tensor:
    """Sum the squared finite differences of each image along `axis`."""
    differences = x.diff(dim=axis)
    return dot(differences, differences)


def add_noise_injection(denoiser: Denoiser, step: int, seed: int, sample_numbers: Sequence[int]) -> Denoiser:
    """Control the strength of a blind denoiser by adding noise of standard deviation `sigma` to its input.

    The draws are antithetic: each odd step subtracts the noise that the previous step added, which cancels most of its
    effect on the result.

    Args:
        denoiser: The denoiser to wrap.
        step: The step index.
        seed: The random seed.
        sample_numbers: One identifier for each image, or one for all; see `draw_normal_noise`.

    Returns:
        The wrapped denoiser.
    """

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        noise = draw_normal_noise(x, (seed, _INJECTION_STREAM, step // 2), sample_numbers)
        return denoiser(x.addcmul(sigma, noise, value=(-1) ** step), sigma)

    return denoise


def add_stein_shrinkage(
    denoiser: Denoiser, probe_noise: Tensor, weight: Tensor, region_weights: Sequence[Tensor | float] = (1.0,)
) -> Denoiser:
    """Scale the residual `x - D(x)` by the factor in [0, 1] that minimizes Stein's unbiased risk estimate.

    In a nearly clean image, a network's errors exceed the noise that it removes. The divergence in the estimate is
    computed by a second call on a perturbed image (Ramani, Blu and Unser, IEEE TIP 2008).

    Args:
        denoiser: The denoiser `D`.
        probe_noise: White noise of unit variance that broadcasts against the images.
        weight: Interpolates between no shrinkage (0) and the full factor (1), (B, 1, 1, 1).
        region_weights: Maps that sum to 1 at each pixel. A separate factor is estimated for each.

    Returns:
        The wrapped denoiser.
    """

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        perturbation = _PERTURBATION_SCALE * sigma * probe_noise
        residual = x - denoiser(x, sigma)
        perturbed = x + perturbation
        residual_change = (perturbed - denoiser(perturbed, sigma) - residual) / _PERTURBATION_SCALE**2
        factor: Tensor | float = 0
        for region in region_weights:
            scaled_divergence = dot(region * perturbation, residual_change)
            residual_energy = dot(region * residual, residual)
            factor = factor + region * divide_or_zero(scaled_divergence, residual_energy).clamp(0, 1)
        return x - (1 - weight + weight * factor) * residual

    return denoise


@dataclass(frozen=True)
class DenoiserTransforms:
    """The transforms to apply around the denoiser, as a picklable value for `Task.transform_denoiser`.

    Attributes:
        ensemble: Whether to apply the geometric self-ensemble.
        injection: The seed and sample numbers for `add_noise_injection`, or None for no injection.
        sigma_profile: A relative noise level map that multiplies `sigma`, or None for uniform noise.
        lower_bound: A lower bound on the denoised image, or None for no bound.
        shrinkage: The probe noise, weight and region weights for `add_stein_shrinkage`, or None for no shrinkage.
        planes: For a 2-D denoiser on volumes, the normal axes of the planes, one for each step in a cycle; or "all"
            for all three orientations at every step. Empty if the denoiser has the rank of the image.
        window: The region that needs the denoiser, as one slice for each spatial axis, or None for the whole image.
        compression: The range compression that keeps bright sources within the denoiser's range, or None.
        temporal: The fusion of neighboring frames, or None if the images are independent.
    """

    ensemble: bool
    injection: tuple[int, Sequence[int]] | None = None
    sigma_profile: Tensor | None = None
    lower_bound: Tensor | None = None
    shrinkage: tuple[Tensor, Tensor, Sequence[Tensor | float]] | None = None
    planes: tuple[int, ...] | Literal["all"] = ()
    window: tuple[slice, ...] | None = None
    compression: RangeCompression | None = None
    temporal: TemporalTransform | None = None

    def __call__(self, denoiser: Denoiser, step: int) -> Denoiser:
        """Wrap a denoiser in the enabled transforms.

        Args:
            denoiser: The denoiser to wrap.
            step: The zero-based step index.

        Returns:
            The denoiser for this step.
        """
        if self.ensemble:
            denoiser = add_self_ensemble(denoiser, step)
        if self.planes == "all":
            denoiser = apply_to_orthogonal_planes(denoiser)
        elif self.planes:
            denoiser = apply_to_planes(denoiser, self.planes[step % len(self.planes)])
        if self.window is not None:
            denoiser = restrict_to_window(denoiser, self.window)
        if self.compression is not None:
            denoiser = self.compression.wrap_denoiser(denoiser)
        if self.shrinkage is not None:
            denoiser = add_stein_shrinkage(denoiser, *self.shrinkage)
        if self.injection is not None:
            denoiser = add_noise_injection(denoiser, step, *self.injection)
        if self.temporal is not None:
            denoiser = self.temporal.wrap_denoiser(denoiser)

        def denoise(x: Tensor, sigma: Tensor) -> Tensor:
            output = denoiser(x, sigma if self.sigma_profile is None else sigma * self.sigma_profile)
            return output if self.lower_bound is None else output.maximum(self.lower_bound)

        return denoise
