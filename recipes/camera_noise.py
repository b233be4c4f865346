"""A wide family of simulated cameras: shot and read noise on a Bayer mosaic, demosaicing, noise reduction and JPEG."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from batch_operations import mix_channels, to_batch_tensor
from scipy.fft import dct
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq
from torch.nn import functional

from pnp_wne import operators
from pnp_wne.simulation import FloatArray
from pnp_wne.training import Patches, draw_normal_like

_DISPLAY_GAMMA = 2.2
# In linear light. It bounds the slope of the tone curve near black, where a pure power law amplifies noise without
# limit.
_TONE_CURVE_OFFSET = 0.01
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
# The relative off-diagonal entries of a color correction matrix.
_CROSSTALK_PATTERN = np.array([[0, 1, 0.4], [0.6, 0, 1], [0.2, 1.2, 0]])
# In pixels.
_JPEG_BLOCK_SIZE = 8
_BLUR_PADDING = 4


class _Filters(NamedTuple):
    """Tensors that depend only on the patch size. Frequency responses are on the grid of `rfft2`.

    Attributes:
        squared_frequency: The squared radial frequency, in cycles per pixel.
        bayer_mask: 1 where the sensor measures a channel, shape (1, 3, size, size).
        red_blue_interpolation: The frequency response of bilinear interpolation from a quarter of the pixels.
        green_interpolation: The frequency response of bilinear interpolation from a checkerboard.
        dct_matrix: The orthonormal 8 x 8 DCT-II.
        dct_order: The sum of the row and column index of each DCT coefficient.
    """

    squared_frequency: Tensor
    bayer_mask: Tensor
    red_blue_interpolation: Tensor
    green_interpolation: Tensor
    dct_matrix: Tensor
    dct_order: Tensor


@functools.cache
def _get_filters(size: int, device: torch.device) -> _Filters:
    """Build the filters for square patches of `size` pixels, once for each size and device."""
    row_frequency = fftfreq(size)[:, None]
    column_frequency = rfftfreq(size)
    row_cosine = torch.cos(2 * torch.pi * row_frequency)
    column_cosine = torch.cos(2 * torch.pi * column_frequency)
    dct_index = torch.arange(float(_JPEG_BLOCK_SIZE))
    filters = _Filters(
        squared_frequency=row_frequency.square() + column_frequency.square(),
        bayer_mask=operators.demosaicing().build_mask(torch.empty(size, size)),
        red_blue_interpolation=(1 + row_cosine) * (1 + column_cosine),
        green_interpolation=1 + (row_cosine + column_cosine) / 2,
        dct_matrix=torch.from_numpy(dct(np.eye(_JPEG_BLOCK_SIZE, dtype=np.float32), axis=0, norm="ortho")),
        dct_order=dct_index[:, None] + dct_index,
    )
    return _Filters._make(tensor.to(device) for tensor in filters)


def _apply_filter(x: Tensor, response: Tensor) -> Tensor:
    """Convolve (B, C, H, W) patches circularly with the filter that has the frequency `response`."""
    filtered: Tensor = irfft2(rfft2(x) * response, x.shape[2:])
    return filtered


def _compute_gaussian_response(std: Tensor, filters: _Filters) -> Tensor:
    """Return the frequency response of a Gaussian blur of `std` pixels, for `std` of shape (B, 1, 1, 1)."""
    return (-2 * torch.pi**2 * std.square() * filters.squared_frequency).exp()


def _apply_gaussian_blur(x: Tensor, std: Tensor) -> Tensor:
    """Blur each patch by its `std` in pixels, with a reflected boundary."""
    padded = functional.pad(x, (_BLUR_PADDING,) * 4, "reflect")
    response = _compute_gaussian_response(std, _get_filters(padded.shape[3], x.device))
    interior = slice(_BLUR_PADDING, -_BLUR_PADDING)
    return _apply_filter(padded, response)[..., interior, interior]


def _demosaic_patches(rgb: Tensor, green_guidance: Tensor, filters: _Filters) -> Tensor:
    """Sample RGB patches on the Bayer mosaic and interpolate them.

    A `green_guidance` of 0 is bilinear interpolation. At 1, red and blue take their fine detail from green.
    """
    green = _apply_filter(rgb[:, 1:2] * filters.bayer_mask[:, 1:2], filters.green_interpolation)
    guide = green_guidance * green
    red_blue = _apply_filter((rgb - guide) * filters.bayer_mask, filters.red_blue_interpolation) + guide
    return torch.cat([red_blue[:, :1], green, red_blue[:, 2:]], dim=1)


def _draw_color_matrices(count: int, rng: np.random.Generator) -> FloatArray:
    """Draw (count, 3, 3) matrices from sensor channels to linear RGB: white balance, then color correction."""
    red_gain = rng.uniform(1.2, 2.6, count)
    blue_gain = rng.uniform(1.2, 2.8, count)
    white_balance = np.stack([red_gain, np.ones(count), blue_gain], axis=1)
    crosstalk = rng.uniform(0, 0.55, (count, 3, 3)) * _CROSSTALK_PATTERN
    # Each row sums to 1, which preserves gray.
    color_correction = np.eye(3) * (1 + crosstalk.sum(2, keepdims=True)) - crosstalk
    return np.asarray(color_correction * white_balance[:, None])


def _simulate_sensor_noise(clean: Tensor, rng: np.random.Generator, filters: _Filters) -> Tensor:
    """Return the noise in RGB patches after demosaicing, color correction and the tone curve."""
    count = len(clean)
    shot_gains = np.exp(rng.uniform(np.log(5e-5), np.log(2e-2), count))
    read_variances = shot_gains * np.exp(rng.uniform(np.log(0.002), np.log(0.15), count))
    sensor_to_rgb = _draw_color_matrices(count, rng)
    shot_gain, read_variance, green_guidance, has_mosaic = to_batch_tensor(
        [shot_gains, read_variances, rng.random(count) ** 0.5, rng.random(count) < 0.9], clean
    )

    linear = clean.pow(_DISPLAY_GAMMA)
    sensor_signal = mix_channels(np.linalg.inv(sensor_to_rgb), linear).relu()
    noise = (shot_gain * sensor_signal + read_variance).sqrt() * draw_normal_like(clean, rng)
    noise = noise.lerp(_demosaic_patches(noise, green_guidance, filters), has_mosaic)
    # The tone curve is linearized at each pixel, so that the mean of many exposures equals the clean image.
    tone_curve_slope = (linear + _TONE_CURVE_OFFSET + read_variance.sqrt()).pow(1 / _DISPLAY_GAMMA - 1) / _DISPLAY_GAMMA
    return torch.mul(mix_channels(sensor_to_rgb, noise), tone_curve_slope)


def _measure_edge_strength(rgb: Tensor) -> Tensor:
    """Return the local mean of the absolute high-pass response, shape (B, 1, H, W)."""
    gray = rgb.mean(1, keepdim=True)
    highpass = gray - functional.avg_pool2d(gray, 5, 1, 2, count_include_pad=False)
    return functional.avg_pool2d(highpass.abs(), 3, 1, 1)


def _apply_noise_reduction(noise: Tensor, clean: Tensor, rng: np.random.Generator, filters: _Filters) -> Tensor:
    """Process YCbCr noise as a camera does: smooth it except at edges of `clean`, sharpen it, and keep outliers."""
    count = len(clean)
    is_enabled = rng.random(count) < 0.8
    luma_std, chroma_std, unfiltered_fraction, sharpening, tail_exponent, edge_gain, chroma_gain = to_batch_tensor(
        [
            is_enabled * rng.uniform(0, 1.3, count),
            is_enabled * np.exp(rng.uniform(np.log(0.5), np.log(6), count)),
            rng.uniform(0, 1, count) ** 3 / 2,
            is_enabled * rng.uniform(0, 2, count) * (rng.random(count) < 0.6),
            is_enabled * rng.uniform(0, 0.7, count) ** 2,
            np.exp(rng.uniform(np.log(1), np.log(30), count)),
            rng.uniform(0.6, 1.8, count),
        ],
        clean,
    )
    smoothing = _compute_gaussian_response(luma_std, filters) * (1 - unfiltered_fraction) + unfiltered_fraction
    unsharp_mask = 1 + sharpening * (1 - _compute_gaussian_response(torch.ones_like(sharpening), filters))
    luma_response = smoothing * unsharp_mask
    chroma_response = _compute_gaussian_response(chroma_std, filters) * chroma_gain
    filtered = _apply_filter(noise, torch.cat([luma_response, chroma_response, chroma_response], dim=1))
    # Nonlinear filters leave noise with heavy tails.
    standardized = filtered / filtered.std((2, 3), keepdim=True)
    filtered = filtered * standardized.abs() ** tail_exponent * (1 - tail_exponent / 2)

    edge_weight = (edge_gain * _measure_edge_strength(clean)).clamp_max(0.7)
    luma = filtered[:, :1].lerp(noise[:, :1], edge_weight)
    chroma = filtered[:, 1:].lerp(noise[:, 1:], edge_weight / 4)
    return torch.cat([luma, chroma], dim=1)


def _quantize_dct_blocks(ycbcr: Tensor, rng: np.random.Generator, filters: _Filters) -> Tensor:
    """Approximate JPEG compression at qualities from 80 to 100, on a block grid with a random offset."""
    count = len(ycbcr)
    left, top = rng.integers(_JPEG_BLOCK_SIZE, size=2).tolist()
    coarseness = rng.uniform(0, 1, count) ** 2
    is_compressed = rng.random(count) < 0.7
    luma_scale, chroma_scale = to_batch_tensor([coarseness * is_compressed, 1.6 * coarseness * is_compressed], ycbcr)
    channel_scales = torch.cat([luma_scale, chroma_scale, chroma_scale], dim=1)[..., None, None]
    step_sizes = (channel_scales * (3 + 2.5 * filters.dct_order) + 0.1) / 255

    right = _JPEG_BLOCK_SIZE - left
    bottom = _JPEG_BLOCK_SIZE - top
    padded = functional.pad(ycbcr, (left, right, top, bottom), "reflect")
    blocks = padded.unfold(2, _JPEG_BLOCK_SIZE, _JPEG_BLOCK_SIZE).unfold(3, _JPEG_BLOCK_SIZE, _JPEG_BLOCK_SIZE)
    coefficients = filters.dct_matrix @ blocks @ filters.dct_matrix.T
    quantized = (coefficients / step_sizes).round() * step_sizes
    blocks = filters.dct_matrix.T @ quantized @ filters.dct_matrix
    return blocks.transpose(3, 4).reshape(padded.shape)[..., top:-bottom, left:-right]


def simulate_camera(patches: Patches, rng: np.random.Generator) -> tuple[Patches, Tensor]:
    """Photograph each patch with a different random camera.

    Args:
        patches: Clean RGB patches in [0, 1], whose size is a multiple of 8.
        rng: The source of the camera parameters and the noise.

    Returns:
        The target patches, which have the lens blur and the exposure of the camera and are the mean of many
        photographs; and one photograph of shape (B, 3, H, W), quantized to 8 bits in [0, 1].
    """
    (sharp,) = patches.exposures
    count = len(sharp)
    filters = _get_filters(sharp.shape[3], sharp.device)
    blur_std, exposure = to_batch_tensor(
        [rng.uniform(-0.5, 1.4, count).clip(0), rng.uniform(0.4, 1.3, count).clip(0, 1)], sharp
    )
    clean = (exposure * _apply_gaussian_blur(sharp, blur_std)).clamp(0, 1)

    to_ycbcr = np.broadcast_to(_RGB_TO_YCBCR, (count, 3, 3))
    to_rgb = np.broadcast_to(np.linalg.inv(_RGB_TO_YCBCR), (count, 3, 3))
    noise = mix_channels(to_ycbcr, _simulate_sensor_noise(clean, rng, filters))
    noise = _apply_noise_reduction(noise, clean, rng, filters)
    compressed = _quantize_dct_blocks(mix_channels(to_ycbcr, clean) + noise, rng, filters)
    photograph = (255 * mix_channels(to_rgb, compressed)).round().clamp(0, 255) / 255
    target = Patches(exposures=clean[None], mean=exposure * patches.mean, std=exposure * patches.std)
    return target, photograph
