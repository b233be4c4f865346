"""A small network that predicts the power spectrum of the noise in an image. `recipes/spectrum.py` trains it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._spectrum_features import SPECTRUM_SIZE, SpectrumFeatures


class SpectrumPrediction(NamedTuple):
    """Output of the spectrum network for a batch. Variances are those of the luminance, in normalized units.

    Attributes:
        log_spectrum: Log power of the sensor's noise without its line offsets, shape (B, frequencies).
        log_offset_variances: Log variance of an offset in each row, and in each column; shape (B, 2).
        log_kernel_error: Log variance of the white noise that is equivalent to the error of the blur kernel; (B,).
        benefit: Expected fall of the log squared error if the spectrum and the offsets replace the estimate of
            independent noise, shape (B,).
        stationary_logit: Logit of the probability that the variance is the same at every pixel, shape (B,).
        camera_logit: Logit of the probability that the noise is that of a color camera's JPEG, shape (B,).
    """

    log_spectrum: Tensor
    log_offset_variances: Tensor
    log_kernel_error: Tensor
    benefit: Tensor
    stationary_logit: Tensor
    camera_logit: Tensor


def _build_perceptron(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    """Return a perceptron with one hidden layer."""
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.SiLU(), nn.Linear(hidden_size, output_size))


class _MixerLayer(nn.Module):
    """A residual layer that mixes the frequencies, as in MLP-Mixer (Tolstikhin et al. 2021), and pools them."""

    def __init__(self, frequency_count: int, width: int, image_width: int) -> None:
        super().__init__()
        self.frequency_mixing = nn.Linear(frequency_count, frequency_count, bias=False)
        self.image_update = _build_perceptron(image_width + 2 * width, image_width, image_width)
        self.image_projection = nn.Linear(image_width, width)
        self.frequency_update = _build_perceptron(width, width, width)

    def forward(self, frequency_states: Tensor, image_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated (B, frequencies, width) `frequency_states` and (B, image_width) `image_state`."""
        pooled = torch.cat([image_state, frequency_states.mean(1), frequency_states.max(1).values], dim=1)
        image_state = image_state + self.image_update(pooled)
        context = (
            self.frequency_mixing(frequency_states.mT.contiguous()).mT + self.image_projection(image_state)[:, None]
        )
        return frequency_states + self.frequency_update(frequency_states + context), image_state


class SpectrumNetwork(nn.Module):
    """Separates correlated noise, line offsets and the effect of a wrong kernel from the spectrum of an image."""

    weights_name = "spectrum.safetensors"

    def __init__(self, width: int = 32, image_width: int = 96, layer_count: int = 4) -> None:
        """Create the layers with random weights, for states of the given sizes per frequency and per image."""
        super().__init__()
        frequency_count = SPECTRUM_SIZE * (SPECTRUM_SIZE // 2 + 1)
        self.frequency_embedding = _build_perceptron(15, width, width)
        self.positions = nn.Parameter(0.2 * torch.randn(frequency_count, width))
        self.line_embedding = _build_perceptron(13, width, width)
        self.image_embedding = nn.Linear(9 + 2 * width, image_width)
        self.layers = nn.ModuleList(_MixerLayer(frequency_count, width, image_width) for _ in range(layer_count))
        self.frequency_head = nn.Linear(width, 2)
        self.line_head = _build_perceptron(width + 2 * width, image_width, 1)
        self.line_projection = nn.Linear(image_width, 4 * width)
        self.image_head = _build_perceptron(image_width, image_width, 5)

    def forward(self, features: SpectrumFeatures) -> SpectrumPrediction:
        """Evaluate the network on each image independently.

        Args:
            features: Output of `extract_spectrum_features`, or several concatenated along the batch axis.

        Returns:
            The prediction.
        """
        frequency_states = self.frequency_embedding(features.frequency_features) + self.positions
        line_states = self.line_embedding(features.line_features)
        image_state = self.image_embedding(torch.cat([features.image_features, line_states.flatten(1)], dim=1))
        for layer in self.layers:
            frequency_states, image_state = layer(frequency_states, image_state)

        level, kernel_error, benefit, stationary_logit, camera_logit = self.image_head(image_state).unbind(1)
        correction, gate = self.frequency_head(frequency_states).unbind(2)
        # At each frequency, the estimate lies between a flat spectrum and the power of the smoothest patches.
        log_spectrum = correction + level[:, None].lerp(4 * features.frequency_features[..., 0], gate.sigmoid())
        line_context = self.line_projection(image_state).unflatten(1, (2, -1))
        line_corrections = self.line_head(torch.cat([line_states, line_context], dim=2))[..., 0]
        reference = features.reference_log_variance
        return SpectrumPrediction(
            log_spectrum=reference + log_spectrum,
            log_offset_variances=reference + 4 * (features.line_features[..., 4] + line_corrections),
            log_kernel_error=reference[:, 0] + 4 * kernel_error,
            benefit=functional.softplus(benefit) - 1,
            stationary_logit=stationary_logit,
            camera_logit=camera_logit,
        )
