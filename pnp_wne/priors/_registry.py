"""Resolution of a name, a model file, a module or a function to a `Prior`."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backbones import fuse_cpu_convolutions
from ..operators import Space, get_float64_device
from ..runtime import has_fast_bfloat16
from ._cards import PRIOR_CARDS, PriorCard, find_prior_card
from ._model_file import read_model
from ._prior import Prior
from ._wne import WNE

type DenoiserLike = Callable[..., Tensor] | str | Path
"""A module or function of `(x)` or `(x, sigma)`, the name of a bundled prior, or the path of a model file."""

BUNDLED_PRIOR_NAMES = tuple(card.name for card in PRIOR_CARDS)
"""The canonical names of the bundled priors."""

_MAX_IMAGE_RANK = 3


def _find_card_by_name(denoiser: object) -> PriorCard | None:
    """Return the row of `PRIOR_CARDS` whose name or alias `denoiser` is, or None for any other value."""
    if isinstance(denoiser, str | Path):
        for card in PRIOR_CARDS:
            if str(denoiser) in (card.name, *card.aliases):
                return card
    return None


def get_bundled_name(denoiser: object) -> str | None:
    """Canonicalize the name of a bundled prior.

    Args:
        denoiser: Any value of a `denoiser` argument.

    Returns:
        The member of `BUNDLED_PRIOR_NAMES` that `denoiser` names, possibly by an alias, or else None.
    """
    card = _find_card_by_name(denoiser)
    return None if card is None else card.name


def get_default_prior_name(space: Space) -> str:
    """Select the bundled prior for Gaussian noise by the image's channels alone.

    Args:
        space: The image space.

    Returns:
        The name of the prior for complex, RGB or, in all other cases, grey images.
    """
    if space.is_complex:
        domain = "complex"
    elif space.is_rgb:
        domain = "rgb"
    else:
        domain = "grey"
    card = find_prior_card(domain)
    assert card is not None, f"PRIOR_CARDS has no row for the domain {domain!r}."
    return card.name


def load_denoiser(name_or_path: str | Path, backbone: nn.Module | None = None) -> WNE:
    """Load a bundled prior, or a model file that `train` or `save_denoiser` wrote.

    Args:
        name_or_path: The name of a bundled prior, such as "grey", "colour" or "mri", or the path of a model file.
            `pnp_wne.priors.BUNDLED_PRIOR_NAMES` lists all names.
        backbone: The module to load the weights into. A file that was trained on a custom backbone requires it.

    Returns:
        A new, trainable denoiser in evaluation mode, on the CPU unless `backbone` is elsewhere.

    Raises:
        ValueError: There is no such prior or file, the file is invalid, or `backbone` is missing or does not match.
    """
    card = _find_card_by_name(name_or_path)
    path = Path(name_or_path) if card is None else card.path
    if not path.is_file():
        raise ValueError(
            f"There is no prior or file {str(name_or_path)!r}. The bundled priors are {', '.join(BUNDLED_PRIOR_NAMES)}."
        )
    return read_model(path, backbone)


def preload_denoiser(denoiser: str | Path) -> str | WNE:
    """Convert a name or path to a value that many solves can reuse without reading a file again.

    Args:
        denoiser: The name of a bundled prior, or the path of a model file.

    Returns:
        The canonical name of a bundled prior, which `resolve_prior` caches, or the file's denoiser with frozen weights.

    Raises:
        ValueError: There is no such prior or file, or the file cannot be loaded.
    """
    return get_bundled_name(denoiser) or load_denoiser(denoiser).requires_grad_(False)


@functools.cache
def _load_bundled_prior(card: PriorCard, device: torch.device, use_half_precision: bool) -> Prior:
    """Load a private, frozen copy of a bundled prior, optimized for inference on `device`."""
    # Tensors created in one caller's inference mode could not be used by a later caller that needs gradients.
    with torch.inference_mode(False):
        denoiser: WNE = read_model(card.path, None).requires_grad_(False).to(device)
        schedule_device = get_float64_device(device)
        denoiser.schedule_models = {key: model.to(schedule_device) for key, model in denoiser.schedule_models.items()}
        # The weights are stored as float16, whose mantissa is as long as that of a GPU's default format, TF32.
        if use_half_precision and device.type == "cuda":
            denoiser.half()
        if device.type == "cpu":
            # The first and last convolutions stay in float32, because bfloat16 would add noise to the image itself.
            if use_half_precision and has_fast_bfloat16(device):
                denoiser.get_submodule(card.bfloat16_module).bfloat16()
            fuse_cpu_convolutions(denoiser)
    return Prior(denoiser=denoiser, device=device, is_bundled=True, use_half_precision=use_half_precision)


def _is_stateful(module: nn.Module) -> bool:
    """Detect batch normalization and dropout in training mode, and deepinv's filters that keep a warm start."""
    depends_on_mode = hasattr(module, "running_mean") or "drop" in type(module).__name__.lower()
    return (module.training and depends_on_mode) or hasattr(module, "restart")


def _prepare_for_inference(module: nn.Module, device: torch.device) -> nn.Module:
    """Return `module` if it can run on `device` without being modified, and otherwise a copy in evaluation mode."""
    is_on_device = all(tensor.device == device for tensor in (*module.parameters(), *module.buffers()))
    if is_on_device and not any(map(_is_stateful, module.modules())):
        return module
    module_copy = copy.deepcopy(module).to(device).eval()
    for submodule in module_copy.modules():
        if hasattr(submodule, "restart"):
            vars(submodule)["restart"] = True
    return module_copy


def resolve_prior(
    denoiser: DenoiserLike | None,
    space: Space,
    device: torch.device,
    training: bool = False,
    use_half_precision: bool = False,
) -> Prior:
    """Convert any accepted form of a `denoiser` argument to a `Prior`, without modifying the caller's module.

    Args:
        denoiser: A name, path, module or function, or None for the default prior of `space`. A callable other than a
            `WNE` is assumed to expect images in [0, 1], as deepinv's denoisers do.
        space: The image space.
        device: The device on which the denoiser runs.
        training: Use a module itself, never a copy, so that gradients reach its weights. It disables half precision.
        use_half_precision: Run a bundled prior in 16 bits if that is faster on `device`.

    Returns:
        The prior. That of a bundled name is cached.

    Raises:
        TypeError: `denoiser` has none of these types.
        ValueError: The name or file cannot be loaded, or the denoiser does not support `space.rank` spatial axes.
    """
    if denoiser is None:
        denoiser = get_default_prior_name(space)
    card = _find_card_by_name(denoiser)
    if card is not None:
        prior = _load_bundled_prior(card, device, use_half_precision and not training)
    else:
        prior = _build_custom_prior(denoiser, device, training)
    # A 2-D denoiser is applied to the planes of a volume.
    if prior.capabilities.rank not in (2, space.rank) or space.rank > _MAX_IMAGE_RANK:
        raise ValueError(f"The image is {space.rank}-D, but the denoiser takes {prior.capabilities.rank}-D images.")
    return prior


def _build_custom_prior(denoiser: DenoiserLike, device: torch.device, training: bool) -> Prior:
    """Build the prior of a model file, module or function; the arguments are those of `resolve_prior`."""
    function = load_denoiser(denoiser).requires_grad_(False) if isinstance(denoiser, str | Path) else denoiser
    if not callable(function):
        raise TypeError(f"denoiser is a {type(denoiser).__name__}: pass a module, a function, a name or a path.")
    if isinstance(function, nn.Module) and not training:
        function = _prepare_for_inference(function, device)
    return Prior(denoiser=function if isinstance(function, WNE) else WNE.from_pretrained(function), device=device)
