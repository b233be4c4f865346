"""A Cartesian calibration region from non-Cartesian samples, which may have gaps even near the center of k-space."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..core import Nufft, solve_conjugate_gradient
from ._calibration import MAX_CALIBRATION_SIZE, MIN_CALIBRATION_SIZE

# Height and width of the low-resolution coil images, in pixels.
_IMAGE_SIZE = 40
_CONJUGATE_GRADIENT_STEP_COUNT = 12
# Tikhonov weight of the final correction, which makes the coil images consistent with the samples.
_CORRECTION_RIDGE = 0.002
_GAUSS_NEWTON_STEP_COUNT = 11
# Each Gauss-Newton step multiplies the Tikhonov weight by this factor.
_RIDGE_DECAY = 0.5
# The back-projection is scaled to this norm, so that the Tikhonov weights do not depend on the units of the data.
_BACK_PROJECTION_NORM = 100.0
# Correlation length of the sensitivities, as a fraction of the field of view.
_CORRELATION_LENGTH = 0.15

type _NormalOperator = Callable[[Tensor], Tensor]


def _solve_regularized(apply_normal: _NormalOperator, right_hand_side: Tensor, ridge: float) -> Tensor:
    """Solve `apply_normal(x) + ridge * x = right_hand_side` for a stack of complex planes, as one linear system."""

    def apply_real_system(x: Tensor) -> Tensor:
        return torch.view_as_real(apply_normal(torch.view_as_complex(x[0])))[None] + ridge * x

    real_right_hand_side = torch.view_as_real(right_hand_side)[None]
    solution = solve_conjugate_gradient(apply_real_system, real_right_hand_side, _CONJUGATE_GRADIENT_STEP_COUNT)
    return torch.view_as_complex(solution.x[0])


def _build_smoothing_matrix() -> Tensor:
    """Return the square root of a Gaussian covariance along one axis. Unlike an FFT filter, it is not periodic."""
    positions = torch.linspace(0, 1, _IMAGE_SIZE, dtype=torch.float64) / _CORRELATION_LENGTH
    covariance = (-(positions[:, None] - positions).square() / 2).exp()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    square_root: Tensor = (eigenvectors * (eigenvalues.relu() / eigenvalues.max()).sqrt()) @ eigenvectors.T
    return square_root.to(torch.complex64)


def _solve_nonlinear_inversion(apply_normal: _NormalOperator, back_projection: Tensor) -> Tensor:
    """Fit (coils, h, w) coil images as one image times smooth sensitivities (Uecker et al., MRM 2008).

    The method is iteratively regularized Gauss-Newton. Plane 0 of the parameters is the image, and the other planes
    are the sensitivities before smoothing.
    """
    smoothing = _build_smoothing_matrix()

    def unpack_parameters(parameters: Tensor) -> tuple[Tensor, Tensor]:
        return parameters[:1], smoothing @ parameters[1:] @ smoothing

    def apply_jacobian_adjoint(image: Tensor, maps: Tensor, coil_images: Tensor) -> Tensor:
        image_gradient = (maps.conj() * coil_images).sum(0, keepdim=True)
        maps_gradient = smoothing @ (image.conj() * coil_images) @ smoothing
        return torch.cat([image_gradient, maps_gradient])

    def apply_linearized_normal(image: Tensor, maps: Tensor, update: Tensor) -> Tensor:
        image_update, maps_update = unpack_parameters(update)
        return apply_jacobian_adjoint(image, maps, apply_normal(image_update * maps + image * maps_update))

    parameters = torch.cat([torch.ones_like(back_projection[:1]), torch.zeros_like(back_projection)])
    for step in range(_GAUSS_NEWTON_STEP_COUNT):
        image, maps = unpack_parameters(parameters)
        ridge = _RIDGE_DECAY**step
        right_hand_side = apply_jacobian_adjoint(image, maps, back_projection - apply_normal(image * maps))
        if step > 0:
            right_hand_side = right_hand_side - ridge * parameters
        update = _solve_regularized(partial(apply_linearized_normal, image, maps), right_hand_side, ridge)
        parameters = parameters + update
    image, maps = unpack_parameters(parameters)
    return image * maps


def reconstruct_calibration_region(samples: Tensor, trajectory: Tensor) -> Tensor:
    """Reconstruct the center of k-space on a Cartesian grid, by way of a low-resolution image for each coil.

    A joint fit of all coils fills the gaps in the trajectory. A final correction of each coil image restores
    consistency with the samples.

    Args:
        samples: Complex k-space, shape (coils, N).
        trajectory: Coordinates in cycles per field of view, shape (N, 2), on the CPU.

    Returns:
        Centered k-space in arbitrary units, shape (coils, MAX_CALIBRATION_SIZE, MAX_CALIBRATION_SIZE).

    Raises:
        ValueError: If too few samples lie near the center of k-space.
    """
    is_central = trajectory.abs().amax(1) < _IMAGE_SIZE / 2 - 1
    central_count = int(is_central.sum())
    if central_count < MIN_CALIBRATION_SIZE**2:
        raise ValueError(
            f"The trajectory has {central_count} samples near the centre of k-space, but coil maps require "
            f"{MIN_CALIBRATION_SIZE**2}. Pass maps or a calibration scan."
        )
    nufft = Nufft(trajectory[is_central], (_IMAGE_SIZE, _IMAGE_SIZE))
    density_weights = nufft.compute_density_weights()
    toeplitz_spectrum = nufft.compute_toeplitz_spectrum(density_weights)

    def apply_normal(coil_images: Tensor) -> Tensor:
        padded: Tensor = torch.fft.ifft2(torch.fft.fft2(coil_images, toeplitz_spectrum.shape) * toeplitz_spectrum)
        return padded[:, :_IMAGE_SIZE, :_IMAGE_SIZE]

    weighted_samples = density_weights * samples.cpu()[:, is_central] / samples.abs().amax().cpu()
    back_projection = nufft.adjoint(weighted_samples).to(torch.complex64)
    back_projection = back_projection * (_BACK_PROJECTION_NORM / back_projection.norm())
    coil_images = _solve_nonlinear_inversion(apply_normal, back_projection)
    residual = back_projection - apply_normal(coil_images)
    coil_images = coil_images + _solve_regularized(apply_normal, residual, _CORRECTION_RIDGE)

    kspace: Tensor = torch.fft.fftshift(torch.fft.fft2(torch.fft.ifftshift(coil_images, (1, 2))), (1, 2))
    margin = (_IMAGE_SIZE - MAX_CALIBRATION_SIZE) // 2
    return kspace[:, margin:-margin, margin:-margin].to(samples.device)
