"""Inspection of a denoiser's signature: which parameter takes the noise level, and which model a wrapper calls."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter

from torch import Tensor, nn

_NOISE_LEVEL_PREFIXES = ("sig", "noise", "std", "ths", "level", "var")
# Conditioning inputs that networks commonly take as their second argument.
_CONDITIONING_PREFIXES = (
    "physics",
    "operator",
    "mask",
    "kernel",
    "class",
    "label",
    "context",
    "cond",
    "prompt",
    "guid",
)
# The attributes in which wrappers conventionally store the wrapped model; `_orig_mod` is that of `torch.compile`.
_WRAPPED_MODEL_ATTRIBUTES = ("denoiser", "model", "module", "_orig_mod")
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, kw_only=True)
class SigmaParameter:
    """The parameter through which a denoiser takes the noise level.

    Attributes:
        name: The parameter's name.
        is_required: It has no default.
        accepts_position: It can be passed as the second positional argument.
        accepts_keyword: It can be passed by `name`.
    """

    name: str
    is_required: bool
    accepts_position: bool
    accepts_keyword: bool

    @property
    def is_passed_by_keyword(self) -> bool:
        """Whether to pass it by name, as deepinv's convention allows for `sigma`, and not by position."""
        return self.accepts_keyword and (self.name == "sigma" or not self.accepts_position)


def _has_word_with_prefix(name: str, prefixes: tuple[str, ...]) -> bool:
    """Check whether any word of a snake-case name starts with one of `prefixes`."""
    return any(word.startswith(prefixes) for word in name.lower().split("_"))


def is_noise_level_name(name: str) -> bool:
    """Check whether a parameter name, such as `noise_std` or deepinv's `ths`, denotes a noise level."""
    return _has_word_with_prefix(name, _NOISE_LEVEL_PREFIXES)


def get_parameters(denoiser: Callable[..., Tensor]) -> list[Parameter]:
    """Return the parameters of a function or of a module's `forward`; none for a built-in, which has no signature."""
    function = denoiser.forward if isinstance(denoiser, nn.Module) else denoiser
    if inspect.isbuiltin(function):
        return []
    return list(inspect.signature(function).parameters.values())


def find_sigma_parameter(parameters: list[Parameter]) -> SigmaParameter | None:
    """Identify the noise level among the named parameters of a denoiser.

    Args:
        parameters: The denoiser's parameters, of which the first is the image.

    Returns:
        The most likely parameter, or None if there is no candidate.
    """
    named = [parameter for parameter in parameters[1:] if parameter.kind not in _VARIADIC_KINDS]
    second = None
    if len(parameters) > 1 and parameters[1].kind <= Parameter.POSITIONAL_OR_KEYWORD:
        second = parameters[1]
    is_second_eligible = second is not None and not _has_word_with_prefix(second.name, _CONDITIONING_PREFIXES)

    candidates = []
    if second is not None and (is_noise_level_name(second.name) or (is_second_eligible and _is_required(second))):
        candidates.append(second)
    candidates += [parameter for parameter in named if parameter.name == "sigma"]
    candidates += [parameter for parameter in named if _is_required(parameter) and is_noise_level_name(parameter.name)]
    # A second parameter with any other default is a setting, such as a window size.
    if second is not None and is_second_eligible and second.default is None:
        candidates.append(second)
    if not candidates:
        return None
    parameter = candidates[0]
    return SigmaParameter(
        name=parameter.name,
        is_required=_is_required(parameter),
        accepts_position=parameter is second,
        accepts_keyword=parameter.kind != Parameter.POSITIONAL_ONLY,
    )


def _is_required(parameter: Parameter) -> bool:
    """Check that a parameter has no default."""
    return parameter.default is Parameter.empty


def has_variadic_parameters(parameters: list[Parameter]) -> bool:
    """Check for `*args` or `**kwargs`."""
    return any(parameter.kind in _VARIADIC_KINDS for parameter in parameters)


def forward_sigma_parameter(wrapped: SigmaParameter, parameters: list[Parameter]) -> SigmaParameter | None:
    """Determine how the noise level can reach a wrapped model through its wrapper's `*args` or `**kwargs`.

    Args:
        wrapped: The noise level parameter of the wrapped model.
        parameters: The wrapper's parameters.

    Returns:
        `wrapped`, restricted to the ways of passing it that the wrapper allows, or None if it allows neither.
    """
    kinds = [parameter.kind for parameter in parameters]
    accepts_position = wrapped.accepts_position and Parameter.VAR_POSITIONAL in kinds[:2]
    accepts_keyword = wrapped.accepts_keyword and Parameter.VAR_KEYWORD in kinds
    if not accepts_position and not accepts_keyword:
        return None
    return replace(wrapped, accepts_position=accepts_position, accepts_keyword=accepts_keyword)


def find_wrapped_model(wrapper: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
    """Find the model to which a wrapper with `*args` or `**kwargs` presumably forwards them.

    Args:
        wrapper: A module, a function, a `functools.partial` or another callable object.

    Returns:
        The model in a conventionally named attribute, or else a module's only child, or else the only callable that a
        function encloses or the only global module that it refers to. None if there is no unique candidate.
    """
    if isinstance(wrapper, functools.partial):
        binds_sigma = bool(wrapper.args) or any(map(is_noise_level_name, wrapper.keywords))
        return None if binds_sigma else wrapper.func
    for attribute in _WRAPPED_MODEL_ATTRIBUTES:
        model: Callable[..., Tensor] | None = getattr(wrapper, attribute, None)
        if callable(model):
            return model
    candidates: list[Callable[..., Tensor]] = []
    if isinstance(wrapper, nn.Module):
        candidates += wrapper.children()
    elif inspect.isfunction(wrapper):
        variables = inspect.getclosurevars(wrapper)
        candidates += [value for value in variables.nonlocals.values() if callable(value) and value is not wrapper]
        candidates += [value for value in variables.globals.values() if isinstance(value, nn.Module)]
    if len(candidates) == 1 and not isinstance(candidates[0], type):
        return candidates[0]
    return None
