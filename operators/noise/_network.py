"""A small network that separates noise from texture by comparing the patches of an image with each other.

Noise has the same variance in patches of similar brightness, or of similar position. Texture does not, and its spectrum
decays. The network therefore pools patch features by attention, in several layers: over all patches, over patches of
similar brightness, and over nearby patches. `recipes/noise.py` trains it.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from ._features import PATCH_FEATURE_COUNT, PLANE_FEATURE_COUNT, NoiseFeatures

# The classes of variance model, in the order of the network's outputs.
MODEL_KINDS = ("white", "poisson", "map")
# Knots per axis of the bilinear basis over patch positions.
SPATIAL_KNOT_COUNT = 6

# Knots of the piecewise linear basis over brightness ranks.
_BRIGHTNESS_KNOT_COUNT = 8
_HIDDEN_SIZE = 64
_POOLED_SIZE = 32
_LAYER_COUNT = 3
# Attention logits are softly clipped to this magnitude, so their exponentials cannot overflow.
_MAX_ATTENTION_LOGIT = 8


class NoisePrediction(NamedTuple):
    """Output of the noise network, with one row for each plane.

    Attributes:
        log_variance: Logarithm of the noise variance in each patch, shape (planes, patches). For correlated noise, it
            is that of the white noise that the solver should assume instead.
        kind_logits: Logits of the classes in `MODEL_KINDS`, shape (planes, 3).
        correlation_logit: Logit of the probability that the noise is spatially correlated, as a camera's is. Shape
            (planes,).
        failure_logit: Logit of the probability that this estimate degrades the reconstruction, shape (planes,).
    """

    log_variance: Tensor
    kind_logits: Tensor
    correlation_logit: Tensor
    failure_logit: Tensor


def _compute_linear_basis(positions: Tensor, knot_count: int) -> Tensor:
    """Return the (..., knot_count) weights of linear interpolation at `positions` from 0 to 1."""
    knots = torch.arange(knot_count, device=positions.device)
    return (1 - (positions[..., None] * (knot_count - 1) - knots).abs()).relu()


def compute_bilinear_basis(positions: Tensor) -> Tensor:
    """Compute the weights of bilinear interpolation on a square grid of knots.

    Args:
        positions: Row and column coordinates from 0 to 1, shape (..., 2).

    Returns:
        The weights in row-major order, shape (..., SPATIAL_KNOT_COUNT**2).
    """
    row_weights, column_weights = _compute_linear_basis(positions, SPATIAL_KNOT_COUNT).unbind(-2)
    return (row_weights[..., None] * column_weights[..., None, :]).flatten(-2)


class _PoolingLayer(nn.Module):
    """A residual layer that updates each patch from attention-weighted means over similar patches and over all."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_projection = nn.Linear(_HIDDEN_SIZE, 2 * _POOLED_SIZE)
        self.patch_projection = nn.Linear(_HIDDEN_SIZE + 2 * _POOLED_SIZE, _HIDDEN_SIZE)
        self.plane_update = nn.Sequential(
            nn.Linear(_HIDDEN_SIZE + _POOLED_SIZE, _HIDDEN_SIZE), nn.SiLU(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        )
        self.plane_projection = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.patch_update = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)

    def forward(self, patch_states: Tensor, plane_state: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated (planes, patches, hidden) `patch_states` and (planes, hidden) `plane_state`.

        `basis` is (planes, patches, knots): the weight of each patch at each brightness knot, then each spatial knot.
        """
        values, logits = self.attention_projection(patch_states).chunk(2, dim=2)
        weights = (_MAX_ATTENTION_LOGIT * (logits / _MAX_ATTENTION_LOGIT).tanh()).exp()
        value_sums, weight_sums = (basis.mT @ torch.cat([weights * values, weights], dim=2)).chunk(2, dim=2)
        global_mean = value_sums.sum(1) / (weight_sums.sum(1) + 1e-6)
        plane_state = plane_state + self.plane_update(torch.cat([plane_state, global_mean], dim=1))

        knot_counts = (_BRIGHTNESS_KNOT_COUNT, SPATIAL_KNOT_COUNT**2)
        brightness_means, spatial_means = (value_sums / (weight_sums + 1e-6)).split(knot_counts, 1)
        brightness_basis, spatial_basis = basis.split(knot_counts, 2)
        context = torch.cat([patch_states, brightness_basis @ brightness_means, spatial_basis @ spatial_means], dim=2)
        hidden = self.patch_projection(context) + self.plane_projection(plane_state)[:, None]
        return patch_states + self.patch_update(functional.silu(hidden)), plane_state


class NoiseNetwork(nn.Module):
    """Predicts the noise variance of each patch, and classifies the noise of each plane."""

    weights_name = "network.safetensors"

    def __init__(self) -> None:
        """Create the layers, with random weights."""
        super().__init__()
        self.patch_embedding = nn.Linear(PATCH_FEATURE_COUNT, _HIDDEN_SIZE)
        self.plane_embedding = nn.Linear(PLANE_FEATURE_COUNT, _HIDDEN_SIZE)
        self.input_projection = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.layers = nn.ModuleList(_PoolingLayer() for _ in range(_LAYER_COUNT))
        self.variance_head = nn.Linear(_HIDDEN_SIZE, 1)
        self.classifier_head = nn.Sequential(
            nn.Linear(2 * _HIDDEN_SIZE, _HIDDEN_SIZE), nn.SiLU(), nn.Linear(_HIDDEN_SIZE, len(MODEL_KINDS) + 2)
        )

    def forward(self, features: NoiseFeatures) -> NoisePrediction:
        """Evaluate the network on each plane independently.

        Args:
            features: Output of `extract_noise_features`, or several concatenated along the plane axis.

        Returns:
            The log variance of each patch, and the logits of each plane.
        """
        valid = features.valid_mask[..., None]
        plane_state = self.plane_embedding(features.plane_features)
        embedding = self.patch_embedding(features.patch_features) + plane_state[:, None]
        patch_states = self.input_projection(functional.silu(embedding))
        brightness_basis = _compute_linear_basis(features.rank, _BRIGHTNESS_KNOT_COUNT)
        basis = torch.cat([brightness_basis, compute_bilinear_basis(features.positions)], dim=2) * valid
        for layer in self.layers:
            patch_states, plane_state = layer(patch_states, plane_state, basis)

        mean_patch_state = (patch_states * valid).sum(1) / valid.sum(1).clamp_min(1)
        logits = self.classifier_head(torch.cat([plane_state, mean_patch_state], dim=1))
        return NoisePrediction(
            log_variance=features.reference_log_variance + self.variance_head(patch_states)[..., 0],
            kind_logits=logits[:, : len(MODEL_KINDS)],
            correlation_logit=logits[:, -2],
            failure_logit=logits[:, -1],
        )


@functools.cache
def load_bundled_network(network_type: type[nn.Module], device: torch.device) -> nn.Module:
    """Load a trained network, once for each device.

    Loading does not consume the global random stream, and does not depend on the inference mode or the default dtype.

    Args:
        network_type: `NoiseNetwork` or `SpectrumNetwork`.
        device: Device for the weights.

    Returns:
        The float32 network, with gradients disabled.
    """
    with torch.inference_mode(False):
        # Initializing on the meta device instead would import SymPy, which takes 0.3 s.
        with torch.random.fork_rng(devices=[]):
            network = network_type()
        path = Path(__file__).with_name(str(network.weights_name))
        weights = {name: tensor.float() for name, tensor in load_file(path).items()}
        network.load_state_dict(weights, assign=True)
        return network.requires_grad_(False).to(device)
