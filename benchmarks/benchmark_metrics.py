"""Quality metrics that several benchmarks share."""

from torch import Tensor

from pnp_wne import diagnostics

type Metrics = dict[str, float]
"""The value of each column of the results table, for one image."""

# Published scores on Levin's captures exclude 15 pixels at each border.
LEVIN_INTERIOR = (..., slice(15, -15), slice(15, -15))


def compute_psnr(x: Tensor, truth: Tensor) -> Metrics:
    """Score a reconstruction without clipping it.

    Args:
        x: Reconstruction, shape (B, C, H, W).
        truth: Reference of the same shape, with a peak of 1.

    Returns:
        The column `PSNR` in dB, averaged over the batch.
    """
    return {"PSNR": float(diagnostics.psnr(x, truth).mean())}


def compute_psnr_and_ssim(x: Tensor, truth: Tensor) -> Metrics:
    """Score a reconstruction after clipping it to [0, 1].

    Args:
        x: Reconstruction, shape (B, C, H, W).
        truth: Reference of the same shape, in [0, 1].

    Returns:
        The columns `PSNR` in dB and `SSIM`, averaged over the batch.
    """
    clipped = x.clamp(0, 1)
    return compute_psnr(clipped, truth) | {"SSIM": float(diagnostics.ssim(clipped, truth).mean())}


def compute_psnr_and_flux_error(x: Tensor, truth: Tensor) -> Metrics:
    """Score a reconstruction and its photometry, without clipping it.

    Args:
        x: Reconstruction, shape (1, C, H, W).
        truth: Reference of the same shape, with a peak of 1.

    Returns:
        The columns `PSNR` in dB and `flux error`, the absolute relative error of the image's sum.
    """
    flux_ratio = float(x.sum() / truth.sum())
    return compute_psnr(x, truth) | {"flux error": abs(flux_ratio - 1)}
