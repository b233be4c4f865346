"""Augmentations that add what the training images lack: saturated colors, stains, low contrast and MRI phase."""

import numpy as np
import torch
from batch_operations import mix_channels, to_batch_tensor

from pnp_wne.training import Patches, draw_smooth_noise_like


def augment_colors(patches: Patches, rng: np.random.Generator) -> Patches:
    """Change the saturation of half of the patches, and permute the channels of 60% of those.

    Args:
        patches: Clean RGB patches in [0, 1].
        rng: The source of all random choices.

    Returns:
        RGB patches in [0, 1], with unchanged statistics.
    """
    (rgb,) = patches.exposures
    shape = (len(rgb), 1, 1)
    is_augmented = rng.random(shape) < 0.5
    saturation = np.exp(is_augmented * rng.normal(0.2, 0.4, shape))
    matrices = saturation * np.eye(3) + (1 - saturation) / 3
    is_permuted = is_augmented & (rng.random(shape) < 0.6)
    matrices = np.where(is_permuted, rng.permutation(matrices, axis=1), matrices)
    return patches._replace(exposures=mix_channels(matrices, rgb).clamp(0, 1)[None])


def compose_color_patches(grayscale: Patches, rng: np.random.Generator) -> Patches:
    """Combine every three grayscale patches into one RGB patch.

    Half of the results show three stains, each in a nearly primary color. The others show mainly the first of the
    three patches, in a random color on a colored background.

    Args:
        grayscale: 3 B clean single-channel patches.
        rng: The source of all random choices.

    Returns:
        B RGB patches, with statistics that treat the three layers as independent.
    """
    layers = grayscale.exposures[0].unflatten(0, (-1, 3))[:, :, 0]
    count = len(layers)
    is_single_layer = rng.random((count, 1, 1)) < 0.5
    random_colors = rng.uniform(0.2, 1, (count, 3, 3))
    stain_colors = rng.permutation(np.eye(3)) + 0.3 * rng.random((3, 3)) ** 3
    single_layer_weights = np.array([1, 0, 0]) + 0.2 * rng.random((count, 1, 3)) ** 3
    stain_weights = rng.uniform(0.2, 1, (count, 1, 3))
    matrices = np.where(is_single_layer, random_colors * single_layer_weights, stain_colors * stain_weights)
    background_colors = is_single_layer[..., 0] * 0.4 * rng.random((count, 3)) ** 3
    background = to_batch_tensor(background_colors, layers)[..., 0]

    layer_means = grayscale.mean.view(count, 3, 1, 1)
    layer_variances = grayscale.std.square().view(count, 3, 1, 1)
    return Patches(
        exposures=(mix_channels(matrices, layers) + background)[None],
        mean=(mix_channels(matrices, layer_means) + background).mean(1, keepdim=True),
        std=mix_channels(matrices**2, layer_variances).mean(1, keepdim=True).sqrt(),
    )


def select_low_contrast_patches(pairs: Patches, count: int) -> Patches:
    """Select a batch of which a third is unfiltered, and the rest are the patches of lowest contrast.

    WNE normalizes each patch. So at a fixed noise level, only low-contrast patches show the backbone strong noise.

    Args:
        pairs: More than `count` patches with two exposures. The contrast is measured on the first exposure.
        count: The number of patches to select.

    Returns:
        The selected patches.
    """
    contrast = pairs.exposures[0].std((1, 2, 3))
    contrast[: count // 3] = 0
    indices = contrast.argsort()[:count]
    return Patches(exposures=pairs.exposures[:, indices], mean=pairs.mean[indices], std=pairs.std[indices])


def add_mri_phase(patches: Patches, rng: np.random.Generator) -> Patches:
    """Make magnitude patches complex, with a smooth phase, a finer ripple, and a phase that depends on the tissue.

    Args:
        patches: Clean single-channel patches.
        rng: The source of all random choices.

    Returns:
        Patches whose two channels are the real and imaginary part.
    """
    (magnitude,) = patches.exposures
    count = len(magnitude)
    # All but the threshold are in radians.
    smooth_amplitude, ripple_amplitude, tissue_slope, fat_phase, fat_threshold = to_batch_tensor(
        [
            rng.uniform(0, 1, count),
            rng.uniform(0, 0.6, count) ** 2,
            rng.normal(0, 0.07, count),
            rng.normal(0, 0.8, count) * (rng.random(count) < 0.25),
            rng.uniform(0, 2.5, count),
        ],
        magnitude,
    )
    intensity = (magnitude - patches.mean) / patches.std
    phase = smooth_amplitude * draw_smooth_noise_like(magnitude, 4, rng)
    phase += ripple_amplitude * draw_smooth_noise_like(magnitude, int(rng.integers(8, 32)), rng)
    # Fat is out of phase with water, and is usually the brightest tissue.
    fat_fraction = (3 * (intensity - fat_threshold + draw_smooth_noise_like(magnitude, 6, rng))).sigmoid()
    phase += tissue_slope * intensity + fat_phase * fat_fraction
    return Patches(
        exposures=torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=1)[None],
        mean=patches.mean / 2,
        std=((patches.std.square() + patches.mean.square()) / 2).sqrt(),
    )
