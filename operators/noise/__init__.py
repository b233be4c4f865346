"""Noise models and their estimators."""

from ._estimate import NoiseEstimate, estimate_batch_image_noise, estimate_batch_noise_floor
from ._features import NoiseFeatures, extract_noise_features
from ._kspace_noise import estimate_dynamic_kspace_noise, estimate_kspace_noise
from ._model_selection import estimate_independent_noise, estimate_noise_floor
from ._models import (
    CoilCovariance,
    CorrelatedNoise,
    ModulatedNoise,
    NoiseMap,
    NoiseModel,
    ParameterTransform,
    PoissonGaussian,
    WhiteNoise,
)
from ._network import NoiseNetwork
from ._patch_grid import PatchGrid
from ._precision import MIN_RELATIVE_SIGMA, Precision
from ._spectrum import CirculantMatrix
from ._spectrum_features import (
    SPECTRUM_SIZE,
    SpectrumFeatures,
    compute_patch_periodograms,
    extract_spectrum_features,
    to_opponent_planes,
)
from ._spectrum_network import SpectrumNetwork, SpectrumPrediction
from ._variance_fit import VarianceModelFits

__all__ = [
    "MIN_RELATIVE_SIGMA",
    "SPECTRUM_SIZE",
    "CirculantMatrix",
    "CoilCovariance",
    "CorrelatedNoise",
    "ModulatedNoise",
    "NoiseEstimate",
    "NoiseFeatures",
    "NoiseMap",
    "NoiseModel",
    "NoiseNetwork",
    "ParameterTransform",
    "PatchGrid",
    "PoissonGaussian",
    "Precision",
    "SpectrumFeatures",
    "SpectrumNetwork",
    "SpectrumPrediction",
    "VarianceModelFits",
    "WhiteNoise",
    "compute_patch_periodograms",
    "estimate_batch_image_noise",
    "estimate_batch_noise_floor",
    "estimate_dynamic_kspace_noise",
    "estimate_independent_noise",
    "estimate_kspace_noise",
    "estimate_noise_floor",
    "extract_noise_features",
    "extract_spectrum_features",
    "to_opponent_planes",
]
