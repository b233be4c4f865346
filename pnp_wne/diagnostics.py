"""Image quality metrics, and the analyses of a denoiser from Saied and Fleuret (arXiv 2605.08193).

Images are tensors of shape (B, C, H, W) with values in [0, 1], and noise levels are in the same units. A denoiser is
any callable that `solve` accepts as one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from skimage.metrics import structural_similarity
from torch import Tensor

from .backbones import broadcast_sigma
from .io.plots import create_panels, show_image
from .priors import DenoiserAdapter, Statistics
from .training import corrupt

type Denoiser = Callable[..., Tensor]

# Number of patches in one denoiser call, which bounds the memory use.
_PATCH_BATCH_SIZE = 32
# Numbers of equally populated bins in the quality curve, and of bins in the histogram, of `plot_difficulty`.
_CURVE_BIN_COUNT = 12
_HISTOGRAM_BIN_COUNT = 30


def _apply_denoiser(denoiser: Denoiser, y: Tensor, sigma: float | None) -> Tensor:
    """Denoise `y` without normalizing it, in the denoiser's calling convention. `sigma=None` runs it blind."""
    adapter = DenoiserAdapter.from_denoiser(denoiser)
    sigma_map = None if sigma is None else broadcast_sigma(sigma, y)
    return adapter.call_denoiser(denoiser, y, sigma_map, adapter.capabilities.channels)


def _compute_image_norms(x: Tensor) -> Tensor:
    """Compute the Euclidean norm of each image in a batch, shape (B,)."""
    norms: Tensor = x.flatten(1).norm(dim=1)
    return norms


def psnr(estimate: Tensor, truth: Tensor) -> Tensor:
    """Compute the peak signal-to-noise ratio `-10 log10(mean((estimate - truth)^2))` of each image, for a peak of 1.

    Args:
        estimate: Images, shape (B, C, H, W).
        truth: Reference images of the same shape.

    Returns:
        The PSNR in dB, shape (B,).
    """
    mean_squared_error = (estimate - truth).square().flatten(1).mean(1)
    return -10 * mean_squared_error.log10()


def ssim(estimate: Tensor, truth: Tensor) -> Tensor:
    """Compute the structural similarity of each image with the Gaussian window of Wang et al., for a data range of 1.

    Args:
        estimate: Images, shape (B, C, H, W).
        truth: Reference images of the same shape.

    Returns:
        The SSIM averaged over pixels and channels, shape (B,), on the CPU.
    """
    similarities = [
        structural_similarity(
            image, reference, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
        )
        for image, reference in zip(estimate.numpy(force=True), truth.numpy(force=True), strict=True)
    ]
    return torch.tensor(similarities)


@dataclass(frozen=True)
class MismatchCurve:
    """A denoiser's metrics at each corruption level, averaged over the images.

    Attributes:
        levels: The corruption levels.
        input_psnr: PSNR of the corrupted images in dB, for each level.
        psnr: PSNR of the denoised images in dB, for each level.
        input_ssim: SSIM of the corrupted images, for each level.
        ssim: SSIM of the denoised images, for each level.
    """

    levels: list[float]
    input_psnr: list[float]
    psnr: list[float]
    input_ssim: list[float]
    ssim: list[float]


@torch.no_grad()
def mismatch_curve(
    denoiser: Denoiser,
    images: Iterable[Tensor],
    levels: Sequence[float],
    *,
    corruption: str = "gaussian",
    give_sigma: bool = False,
    seed: int = 0,
) -> MismatchCurve:
    """Evaluate a denoiser over a range of corruption levels, to measure how it generalizes beyond its training level.

    Args:
        denoiser: The denoiser to evaluate.
        images: Clean images: a batch of shape (B, C, H, W), or (C, H, W) tensors of any sizes.
        levels: Corruption levels: the noise standard deviation, or the quality for `"jpeg"`.
        corruption: `"gaussian"`, `"uniform"`, `"laplace"`, `"rayleigh"` or `"jpeg"`.
        give_sigma: Whether to pass the level to the denoiser. Otherwise it runs blind.
        seed: Seed of the noise.

    Returns:
        The mean PSNR and SSIM before and after denoising, at each level.
    """
    rng = np.random.default_rng(seed)
    clean_images = [image[None] for image in images]

    def evaluate_image(clean: Tensor, level: float) -> list[float]:
        """Compute the input PSNR, output PSNR, input SSIM and output SSIM of one image."""
        noisy = corrupt(clean, corruption, level, rng)
        denoised = _apply_denoiser(denoiser, noisy, level if give_sigma else None)
        metrics = [psnr(noisy, clean), psnr(denoised, clean), ssim(noisy, clean), ssim(denoised, clean)]
        return [float(metric) for metric in metrics]

    # Shape (levels, images, 4).
    metrics = np.array([[evaluate_image(clean, level) for clean in clean_images] for level in levels])
    input_psnr, output_psnr, input_ssim, output_ssim = metrics.mean(1).T.tolist()
    return MismatchCurve(
        levels=list(levels), input_psnr=input_psnr, psnr=output_psnr, input_ssim=input_ssim, ssim=output_ssim
    )


@torch.no_grad()
def equivariance_defect(
    denoiser: Denoiser, y: Tensor, sigma: float | None = None, trials: int = 8, seed: int = 0
) -> float:
    """Measure how far a denoiser `f` is from normalization equivariance, `f(a y + b) = a f(y) + b`.

    The defect is `|f(a y + b) - (a f(y) + b)| / |a f(y) + b|`, with `a` uniform in (0.5, 1.5) and `b` uniform in
    (-0.25, 0.25).

    Args:
        denoiser: The denoiser `f`.
        y: Noisy images, shape (B, C, H, W).
        sigma: Noise standard deviation of `y`, which is scaled by `a`. `None` runs the denoiser blind.
        trials: Number of random pairs `(a, b)`.
        seed: Seed of those pairs.

    Returns:
        The defect averaged over trials and images. For an equivariant denoiser it is the rounding error.
    """
    output = _apply_denoiser(denoiser, y, sigma)
    affine_maps = np.random.default_rng(seed).uniform([0.5, -0.25], [1.5, 0.25], (trials, 2))
    defects = []
    for scale, offset in affine_maps.tolist():
        scaled_sigma = None if sigma is None else scale * sigma
        expected = scale * output + offset
        error = _apply_denoiser(denoiser, scale * y + offset, scaled_sigma) - expected
        defects.append(_compute_image_norms(error) / (_compute_image_norms(expected) + torch.finfo(y.dtype).tiny))
    return float(torch.stack(defects).mean())


@dataclass(frozen=True)
class AdaptiveFilters:
    """The local linearization of a denoiser `f` at an image `y`, by its Jacobian `J`.

    Attributes:
        rows: One row of `J` for each requested pixel, shape (pixels, C, H, W). If `f` is normalization-equivariant,
            each row sums to 1.
        remainder: `|f(y) - J y| / |f(y)|`, the relative size of the output that the filters do not explain.
    """

    rows: Tensor
    remainder: float


@torch.enable_grad()
def adaptive_filters(denoiser: Denoiser, y: Tensor, pixels: Sequence[tuple[int, int]]) -> AdaptiveFilters:
    """Compute the weights with which a blind denoiser averages the input pixels to produce given output pixels.

    Args:
        denoiser: A differentiable denoiser, which is called without `sigma`.
        y: One noisy image, shape (1, C, H, W).
        pixels: The (row, column) of each output pixel, in channel 0.

    Returns:
        The Jacobian's rows for those pixels, and the remainder of the linearization.
    """

    def denoise_image(image: Tensor) -> Tensor:
        return _apply_denoiser(denoiser, image, None)

    y = y.detach().requires_grad_()
    output = denoise_image(y)
    jacobian_rows = []
    for row, column in pixels:
        (gradient,) = torch.autograd.grad(output[0, 0, row, column], y, retain_graph=True)
        jacobian_rows.append(gradient[0])

    _, linear_output = torch.autograd.functional.jvp(denoise_image, y, y)
    output = output.detach()
    remainder = _compute_image_norms(output - linear_output) / _compute_image_norms(output)
    return AdaptiveFilters(rows=torch.stack(jacobian_rows), remainder=float(remainder))


@dataclass(frozen=True)
class Difficulty:
    """The difficulty and the denoising quality of patches `x`, in units of `std(y)` of each noisy patch `y`.

    Attributes:
        delta: The difficulty `|y - x| / std(y)`, shape (N,).
        quality: `-20 log10(|f(y) - x| / std(y))` in dB for the denoiser `f`, shape (N,).
    """

    delta: Tensor
    quality: Tensor


@torch.no_grad()
def difficulty(denoiser: Denoiser, patches: Tensor, sigma: float, seed: int = 0) -> Difficulty:
    """Add Gaussian noise to patches, and measure the normalized size of the noise and of the denoiser's error.

    Args:
        denoiser: The denoiser, which is called without `sigma`.
        patches: Clean patches, shape (N, C, H, W).
        sigma: Noise standard deviation.
        seed: Seed of the noise.

    Returns:
        The difficulty and quality of each patch.
    """
    noisy = corrupt(patches, "gaussian", sigma, np.random.default_rng(seed))
    std = Statistics.from_images(noisy).std
    denoised = torch.cat([_apply_denoiser(denoiser, batch, None) for batch in noisy.split(_PATCH_BATCH_SIZE)])
    noise_norms = _compute_image_norms((noisy - patches) / std)
    error_norms = _compute_image_norms((denoised - patches) / std)
    return Difficulty(delta=noise_norms, quality=-20 * error_norms.log10())


def difficulty_overlap(trained: Difficulty, tested: Difficulty) -> float:
    """Measure how much of the test distribution of difficulty the training distribution covers.

    Args:
        trained: The result of `difficulty` at the training noise level.
        tested: The result of `difficulty` at the test noise level.

    Returns:
        The fraction of test patches whose difficulty lies in the central 95% interval of the training patches'.
    """
    low = trained.delta.quantile(0.025)
    high = trained.delta.quantile(0.975)
    is_covered = (tested.delta >= low) & (tested.delta <= high)
    return float(is_covered.float().mean())


def plot_mismatch(curves: Mapping[str, MismatchCurve]) -> Figure:
    """Plot output against input quality for several denoisers.

    Args:
        curves: The result of `mismatch_curve` for each legend label.

    Returns:
        A figure with one panel for PSNR and one for SSIM.
    """
    figure, (psnr_axes, ssim_axes) = create_panels(2)
    for label, curve in curves.items():
        psnr_axes.plot(curve.input_psnr, curve.psnr, marker=".", label=label)
        ssim_axes.plot(curve.input_ssim, curve.ssim, marker=".")
    psnr_axes.set(xlabel="Input PSNR (dB)", ylabel="Output PSNR (dB)")
    ssim_axes.set(xlabel="Input SSIM", ylabel="Output SSIM")
    # Matplotlib would parse a label that contains "$" as a formula.
    for text in psnr_axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def plot_filters(y: Tensor, filters: AdaptiveFilters) -> Figure:
    """Show an image and a denoiser's adaptive filters for it.

    Args:
        y: The image that was passed to `adaptive_filters`, shape (1, C, H, W).
        filters: The result of `adaptive_filters`.

    Returns:
        A figure with one panel for `y` and one for each filter, summed over its channels.
    """
    figure, (input_axes, *filter_axes) = create_panels(1 + len(filters.rows))
    show_image(input_axes, y[0].permute(1, 2, 0).numpy(force=True), "Input")
    for axes, weights in zip(filter_axes, filters.rows.sum(1).numpy(force=True), strict=True):
        limit = abs(weights).max()
        show_image(axes, weights, f"Weights, summing to {weights.sum():.3f}", (-limit, limit))
    return figure


def plot_difficulty(by_sigma: Mapping[float, Difficulty]) -> Figure:
    """Plot quality against difficulty, and the distribution of difficulty, at several noise levels.

    Args:
        by_sigma: The result of `difficulty` for each noise standard deviation.

    Returns:
        A figure with one panel for the curves and one for the histograms.
    """
    figure, (curve_axes, histogram_axes) = create_panels(2)
    for sigma, result in by_sigma.items():
        bins = result.delta.argsort().chunk(_CURVE_BIN_COUNT)
        mean_difficulty = [float(result.delta[indices].mean()) for indices in bins]
        mean_quality = [float(result.quality[indices].mean()) for indices in bins]
        curve_axes.plot(mean_difficulty, mean_quality, ".-")
        histogram_axes.hist(
            result.delta.numpy(force=True), bins=_HISTOGRAM_BIN_COUNT, histtype="step", label=f"sigma = {sigma:.3g}"
        )
    curve_axes.set(xlabel="Difficulty", ylabel="Quality (dB)")
    histogram_axes.set(xlabel="Difficulty", ylabel="Patches")
    histogram_axes.legend()
    return figure
