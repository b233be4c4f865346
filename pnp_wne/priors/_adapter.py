"""The only module that infers the capabilities of an arbitrary denoiser or backbone, and how to call it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from deepinv import models
from deepinv.models.GSPnP import GSPnP
from torch import Tensor, nn

from ..backbones import pad_to_multiple
from ..operators import crop_to_shape
from ._capabilities import DenoiserCapabilities
from ._signatures import (
    SigmaParameter,
    find_sigma_parameter,
    find_wrapped_model,
    forward_sigma_parameter,
    get_parameters,
    has_variadic_parameters,
)

# These deepinv networks ignore `sigma`, even where they accept it.
_BLIND_DEEPINV_NETWORKS = (
    models.DnCNN,
    models.MPRNet,
    models.PromptIR,
    models.Restormer,
    models.SCUNet,
    models.SwinIR,
    models.UNet,
)
# These deepinv wrappers have a `sigma` parameter, and apply the model at this attribute path to the same channels.
_DEEPINV_WRAPPER_PATHS = (
    (models.AnscombeDenoiser, "denoiser"),
    (models.MinusOneOneDenoiserWrapper, "model"),
    (GSPnP, "student_grad.model"),
)


@dataclass(frozen=True, kw_only=True)
class DenoiserAdapter:
    """The calling convention of a module or function of `(x)` or `(x, sigma)`.

    A denoiser can override what is inferred with the attributes `blind`, `channels` and `abilities`, a dictionary of
    fields of `DenoiserCapabilities`.

    Attributes:
        capabilities: The inferred or declared capabilities.
        sigma_parameter: The parameter that takes the noise level, or None if there is none.
        is_symmetrized: The call passes through deepinv's `EquivariantDenoiser`.
    """

    capabilities: DenoiserCapabilities
    sigma_parameter: SigmaParameter | None
    is_symmetrized: bool

    @property
    def needs_sigma(self) -> bool:
        """Whether the denoiser cannot be called without a noise level argument."""
        return self.sigma_parameter is not None and self.sigma_parameter.is_required

    @classmethod
    def from_denoiser(cls, denoiser: Callable[..., Tensor]) -> "DenoiserAdapter":
        """Inspect a denoiser without calling it.

        A wrapper that takes only the image and `*args` or `**kwargs` inherits the noise level parameter, blindness,
        channel count and size requirements of the model that it wraps.

        Args:
            denoiser: A module or function.

        Returns:
            Its adapter.
        """
        parameters = get_parameters(denoiser)
        sigma_parameter = find_sigma_parameter(parameters)
        is_blind = sigma_parameter is None or isinstance(denoiser, _BLIND_DEEPINV_NETWORKS)
        is_symmetrized = isinstance(denoiser, models.EquivariantDenoiser)
        capabilities = DenoiserCapabilities(
            channels=_infer_channel_count(denoiser),
            rank=_infer_rank(denoiser),
            learned=_get_first_weight(denoiser) is not None,
        )

        forwards_arguments = sigma_parameter is None and has_variadic_parameters(parameters)
        wrapped_model = find_wrapped_model(denoiser) if forwards_arguments else _get_deepinv_wrapped_model(denoiser)
        if wrapped_model is not None:
            wrapped = cls.from_denoiser(wrapped_model)
            capabilities = _inherit_input_requirements(capabilities, wrapped.capabilities)
            is_symmetrized |= wrapped.is_symmetrized
            if forwards_arguments and wrapped.sigma_parameter is not None:
                sigma_parameter = forward_sigma_parameter(wrapped.sigma_parameter, parameters)
                is_blind = sigma_parameter is None or wrapped.capabilities.sigma == "none"

        declared_blind = getattr(denoiser, "blind", None)
        if isinstance(declared_blind, bool):
            is_blind = declared_blind
        capabilities = replace(capabilities, **getattr(denoiser, "abilities", {})).apply_overrides(blind=is_blind)
        return cls(capabilities=capabilities, sigma_parameter=sigma_parameter, is_symmetrized=is_symmetrized)

    def call_denoiser(
        self, denoiser: Callable[..., Tensor], x: Tensor, sigma: Tensor | None, channels: int | None
    ) -> Tensor:
        """Apply the denoiser, in the dtype of its weights.

        Args:
            denoiser: The module or function that this adapter was built from, or a copy of it.
            x: The noisy images, (B, C, *spatial).
            sigma: The noise level, (B, 1, 1, 1) or a (B, 1, *spatial) map, or None for blind use.
            channels: The number of channels that the denoiser takes, or None for any. A denoiser for one real or one
                complex channel (1 or 2) is applied to each such group of the C channels separately.

        Returns:
            The denoised images, with the shape and dtype of `x`.

        Raises:
            ValueError: C is incompatible with `channels`, or the denoiser does not return a tensor shaped like `x`.
        """
        if channels is not None and channels != x.shape[1]:
            if channels > 2 or x.shape[1] % channels:
                raise ValueError(f"This denoiser takes {channels} channels, but the image has {x.shape[1]}.")
            group_sigma = None if sigma is None else sigma.repeat_interleave(x.shape[1] // channels, dim=0)
            return self.call_denoiser(denoiser, x.reshape(-1, channels, *x.shape[2:]), group_sigma, channels).reshape(
                x.shape
            )
        weight = None if self.capabilities.any_precision else _get_first_weight(denoiser)
        dtype = x.dtype if weight is None else weight.dtype
        images = x.to(dtype).contiguous()
        sigma = None if sigma is None else sigma.to(dtype)
        if self.is_symmetrized and x.ndim == 4:
            return self._call_symmetrized(denoiser, images, sigma).to(x.dtype)
        return self._call_and_validate(denoiser, images, sigma).to(x.dtype)

    def _call_symmetrized(self, denoiser: Callable[..., Tensor], x: Tensor, sigma: Tensor | None) -> Tensor:
        """Apply an `EquivariantDenoiser` to one image at a time, padded to a square, with a scalar `sigma`.

        It concatenates the transformed copies of the batch without repeating `sigma`, and its rotations crop an image
        that is not square.
        """
        length = max(x.shape[2:])
        outputs = []
        for index, image in enumerate(pad_to_multiple(x, length).split(1)):
            image_sigma = None
            if sigma is not None:
                is_map = sigma[index].numel() > 1
                image_sigma = pad_to_multiple(sigma[index, None], length) if is_map else sigma[index].squeeze()
            outputs.append(self._call_and_validate(denoiser, image, image_sigma))
        return crop_to_shape(torch.cat(outputs), x.shape[2:])

    def _call_and_validate(self, denoiser: Callable[..., Tensor], x: Tensor, sigma: Tensor | None) -> Tensor:
        """Pass `x` and `sigma` as the signature requires, and check the shape of the output."""
        parameter = self.sigma_parameter
        if parameter is None or (sigma is None and not parameter.is_required):
            output = denoiser(x)
        elif parameter.is_passed_by_keyword:
            output = denoiser(x, **{parameter.name: sigma})
        else:
            output = denoiser(x, sigma)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            returned = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"The denoiser returned {returned} for an input of shape {tuple(x.shape)}: "
                "it must return a tensor of the same shape."
            )
        return output


def _infer_channel_count(denoiser: Callable[..., Tensor]) -> int | None:
    """Read the image channel count from a `channels` attribute or a known deepinv network; otherwise return None."""
    declared_channels = getattr(denoiser, "channels", None)
    if isinstance(declared_channels, int):
        return declared_channels
    if isinstance(denoiser, models.FFDNet):
        # Its output is the 2 x 2 pixel-unshuffled image.
        return int(denoiser.blocks[-1].out_channels // 4)
    if isinstance(denoiser, models.DRUNet):
        # Its input has an additional channel for the noise level.
        return int(denoiser.m_tail.out_channels)
    if isinstance(denoiser, models.EPLLDenoiser):
        return int(denoiser.PatchGMM.GMM.dimension // denoiser.PatchGMM.patch_size**2)
    # The first convolution of these networks is applied to the image alone.
    if isinstance(denoiser, (*_BLIND_DEEPINV_NETWORKS, models.DiffUNet, models.DScCP)):
        for module in denoiser.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                return module.in_channels
    return None


def _infer_rank(denoiser: Callable[..., Tensor]) -> int:
    """Return the number of spatial axes: 3 for a module that contains a 3-D convolution, and otherwise 2."""
    modules = denoiser.modules() if isinstance(denoiser, nn.Module) else ()
    return 3 if any(isinstance(module, nn.Conv3d) for module in modules) else 2


def _get_first_weight(denoiser: Callable[..., Tensor]) -> Tensor | None:
    """Return the first parameter of a module, or None for a function or a module without parameters."""
    return next(denoiser.parameters(), None) if isinstance(denoiser, nn.Module) else None


def _get_deepinv_wrapped_model(denoiser: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
    """Return the model inside one of `_DEEPINV_WRAPPER_PATHS`, or None for any other denoiser."""
    for wrapper_class, path in _DEEPINV_WRAPPER_PATHS:
        if isinstance(denoiser, wrapper_class):
            model: Callable[..., Tensor] = attrgetter(path)(denoiser)
            return model
    return None


def _inherit_input_requirements(wrapper: DenoiserCapabilities, wrapped: DenoiserCapabilities) -> DenoiserCapabilities:
    """Add the wrapped model's channel count, rank, size divisor and tile halo to its wrapper's capabilities.

    Support for sigma maps and CUDA graphs is not inherited: the wrapper may rotate the image or draw random numbers.
    """
    return replace(
        wrapper,
        channels=wrapper.channels or wrapped.channels,
        rank=max(wrapper.rank, wrapped.rank),
        multiple=math.lcm(wrapper.multiple, wrapped.multiple),
        reach=max(wrapper.reach, wrapped.reach),
    )
