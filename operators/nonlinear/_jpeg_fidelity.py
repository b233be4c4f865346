"""The data term of JPEG: each DCT coefficient of the image, plus noise, lies in a known interval."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..core import average_per_image, divide_or_zero
from ..fidelity import DataFidelity
from ._jpeg import JpegOperator

# The variance of a coefficient that was quantized to zero is at least this fraction of that of the DC rounding error.
_MIN_RELATIVE_VARIANCE = 0.02
# In standard deviations. A more distant boundary has no effect in float32, and would overflow `erfcx`.
_MAX_BOUNDARY_DISTANCE = 6
# In standard deviations. The density is linear on a narrower interval, where the exact formula cancels.
_MIN_HALF_WIDTH = 0.01


def compute_truncated_mean(center: Tensor, half_width: Tensor, std: Tensor) -> Tensor:
    """Compute the mean of `N(0, std^2)` restricted to the interval `center +- half_width`.

    With the boundaries `a < b` in standard deviations, it is `std (pdf(a) - pdf(b)) / (cdf(b) - cdf(a))`. This
    evaluation with the scaled complementary error function stays accurate far in the tail.

    Args:
        center: Midpoint of the interval.
        half_width: Half of its length; broadcasts against `center`.
        std: Standard deviation; broadcasts against `center`. Where it or `half_width` is 0, the result is 0.

    Returns:
        The mean, with the shape of `center`.
    """
    std = std.minimum(half_width / _MIN_HALF_WIDTH)
    distance = divide_or_zero(center.abs(), std)
    radius = divide_or_zero(half_width, std).clamp_min(_MIN_HALF_WIDTH)
    near = (distance - radius).clamp_min(-_MAX_BOUNDARY_DISTANCE) / math.sqrt(2)
    far = (distance + radius) / math.sqrt(2)
    log_density_ratio = (near - far) * (near + far)
    mass = torch.special.erfcx(near) - log_density_ratio.exp() * torch.special.erfcx(far)
    mean: Tensor = math.sqrt(2 / math.pi) * -log_density_ratio.expm1() / mass
    return center.sign() * std * mean


def _smooth_last_axes(values: Tensor) -> Tensor:
    """Apply a 3 x 3 binomial filter with replicated edges to the last two axes."""
    padded = functional.pad(values.reshape(-1, 1, *values.shape[-2:]), (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, stride=1), 2, stride=1).view(values.shape)


def estimate_quantization_error(operator: JpegOperator) -> Tensor:
    """Estimate the RMS error of the decoded luma from the steps, and from which coefficients are zero.

    The error of a nonzero coefficient is uniform. A zero is usually far smaller than its step, and is assigned the
    average over the adjacent frequencies and blocks of the variance of the nonzero ones.

    Args:
        operator: The operator, which holds the quantized coefficients.

    Returns:
        The error in the caller's units, shape (B, 1, 1, 1).
    """
    uniform_variance = (operator.steps[0] / operator.peak).to(operator.operator_norm).square() / 12
    is_nonzero = operator.indices[0] != 0
    is_nonzero[..., 0, 0] = True
    neighbor_variance = _smooth_last_axes(is_nonzero * uniform_variance)
    neighbor_variance = _smooth_last_axes(neighbor_variance.permute(0, 3, 4, 1, 2)).permute(0, 3, 4, 1, 2)
    zero_variance = (neighbor_variance + _MIN_RELATIVE_VARIANCE * uniform_variance[0, 0]).minimum(uniform_variance)
    variance = average_per_image(torch.where(is_nonzero, uniform_variance, zero_variance))
    return operator.peak * variance[:, 0].sqrt()


@dataclass(frozen=True, kw_only=True)
class JpegFidelity(DataFidelity):
    """Replaces the prox by the posterior mean of `x ~ N(z, gamma sigma^2)` given the quantization intervals.

    The mean tends to the projection onto the intervals as `gamma` tends to 0, and to the decoded image as it grows.
    See Kamilov, Goyal and Rangan, IEEE TSP 2012, for this step in message-passing dequantization.

    Attributes:
        operator: The operator of `problem`.
        sigma: The level to which `gamma` refers, shape (B, 1, 1, 1).
    """

    operator: JpegOperator
    sigma: Tensor

    def _compute_intervals(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return, for each component, the centers of the intervals relative to `x`, and their half widths."""
        centers = self.operator.transform.compute_coefficients(self.problem.y - x)
        half_widths = [self.problem.normalize_sigma(steps / 2)[:, None] for steps in self.operator.steps]
        return list(zip(centers, half_widths, strict=True))

    def prox(self, z: Tensor, gamma: Tensor, step: int = 0, memory: Tensor | None = None) -> tuple[Tensor, None]:
        """See `DataFidelity.prox`."""
        transform = self.operator.transform
        noise_gains = transform.compute_noise_gains(z.shape[1])
        corrections = []
        for index, (center, half_width) in enumerate(self._compute_intervals(z)):
            std = (noise_gains[index] * gamma.sqrt() * self.sigma)[:, None]
            noise_variance = (noise_gains[index] * self.precision.rms_sigma).square()[:, None]
            # A constant image has no scale, and all variances are 0.
            total_variance = (std.square() + noise_variance).clamp_min(torch.finfo(z.dtype).tiny)
            mean = compute_truncated_mean(center, half_width, total_variance.sqrt())
            corrections.append(mean * (1 - noise_variance / total_variance))
        return z + transform.synthesize_image(corrections), None

    def compute_whitened_residual(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the change of `x` that puts each coefficient into its interval, as both residuals."""
        excesses = [center - center.clamp(-half_width, half_width) for center, half_width in self._compute_intervals(x)]
        residual = self.operator.transform.synthesize_image(excesses)
        return residual, residual

    def postprocess(self, x: Tensor) -> Tensor:
        """Clamp to the range of the values that an encoder accepts."""
        black = torch.zeros_like(self.problem.scale)
        return x.clamp(self.problem.normalize_value(black), self.problem.normalize_value(black + self.operator.peak))
