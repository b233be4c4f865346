"""Denoisers as priors: the equivariant wrapper, denoiser capabilities, the bundled priors and model files."""

from ._adapter import DenoiserAdapter
from ._capabilities import DenoiserCapabilities
from ._cards import PRIOR_CARDS, WEIGHTS_DIRECTORY, NoiseType, PriorCard, Quality, find_prior_card
from ._container import Container, read_container, write_container
from ._ensemble import SymmetrizedDenoiser
from ._migrations import migrate_checkpoint, migrate_checkpoint_tensors
from ._mixture import blend_priors
from ._model_file import build_denoiser, describe_denoiser, save_denoiser
from ._optical_flow import shrink_images
from ._prior import SETTINGS_FILE, Prior, load_default_schedule_models, load_fitted_settings
from ._range_compression import RangeCompression
from ._registry import (
    BUNDLED_PRIOR_NAMES,
    DenoiserLike,
    get_bundled_name,
    get_default_prior_name,
    load_denoiser,
    preload_denoiser,
    resolve_prior,
)
from ._temporal_fusion import FUSION_RADIUS, WHITE_SCALE_VARIANCES, FusionSettings
from ._temporal_transform import TemporalTransform
from ._tiling import compute_tile_spans
from ._transforms import DenoiserTransforms
from ._wne import WNE, Statistics

__all__ = [
    "BUNDLED_PRIOR_NAMES",
    "FUSION_RADIUS",
    "PRIOR_CARDS",
    "SETTINGS_FILE",
    "WEIGHTS_DIRECTORY",
    "WHITE_SCALE_VARIANCES",
    "WNE",
    "Container",
    "DenoiserAdapter",
    "DenoiserCapabilities",
    "DenoiserLike",
    "DenoiserTransforms",
    "FusionSettings",
    "NoiseType",
    "Prior",
    "PriorCard",
    "Quality",
    "RangeCompression",
    "Statistics",
    "SymmetrizedDenoiser",
    "TemporalTransform",
    "blend_priors",
    "build_denoiser",
    "compute_tile_spans",
    "describe_denoiser",
    "find_prior_card",
    "get_bundled_name",
    "get_default_prior_name",
    "load_default_schedule_models",
    "load_denoiser",
    "load_fitted_settings",
    "migrate_checkpoint",
    "migrate_checkpoint_tensors",
    "preload_denoiser",
    "read_container",
    "resolve_prior",
    "save_denoiser",
    "shrink_images",
    "write_container",
]
