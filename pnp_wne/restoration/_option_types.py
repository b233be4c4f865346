"""Convert the value of an option to the type in its annotation.

Equal options must have equal job digests however they were written, so `sigma=5` becomes 5.0, as `--sigma 5` does.
"""

import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "a string", Path: "a path"}


def strip_optional(annotation: Any) -> Any:
    """Return `T` for the annotation `T | None`, and any other annotation unchanged."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    (inner_annotation,) = (member for member in get_args(annotation) if member is not NoneType)
    return inner_annotation


def _convert_scalar(name: str, value: Any, expected_type: type) -> object:
    """Convert `value` to one of the built-in types in `_TYPE_DESCRIPTIONS`."""
    if getattr(value, "shape", None) == ():
        # A NumPy or PyTorch scalar.
        value = value.item()
    if isinstance(value, bool):
        if expected_type is bool:
            return value
    elif expected_type is int and isinstance(value, Integral):
        return int(value)
    elif expected_type is float and isinstance(value, Real):
        return float(value)
    elif expected_type in (str, Path) and isinstance(value, str | os.PathLike):
        return expected_type(os.fspath(value))
    description = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise TypeError(f"{name} is {description}; expected {_TYPE_DESCRIPTIONS[expected_type]}.")


def _convert_sequence(name: str, value: Any, element_types: tuple[Any, ...]) -> tuple[object, ...]:
    """Convert `value` to a homogeneous tuple. A single element stands for a sequence of length 1."""
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
    elements = tuple(value) if is_sequence else (value,)
    if element_types[-1] is Ellipsis:
        if not elements:
            raise ValueError(f"{name} is empty; expected at least one value.")
    elif len(elements) != len(element_types):
        raise ValueError(f"{name} is {value!r}; expected {len(element_types)} values.")
    return tuple(_convert_scalar(name, element, element_types[0]) for element in elements)


def convert_option(name: str, value: object, annotation: Any) -> object:
    """Convert an option that is not None.

    Args:
        name: The option's name, for error messages.
        value: The caller's value.
        annotation: `bool`, `int`, `float`, `str`, `Path`, a tuple of one of them or a `Literal`, optional or not.

    Returns:
        The value, with exactly the annotated type.

    Raises:
        TypeError: `value` has an incompatible type.
        ValueError: `value` is not one of the choices, or has the wrong length.
    """
    annotation = strip_optional(annotation)
    if get_origin(annotation) is tuple:
        return _convert_sequence(name, value, get_args(annotation))
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        converted = _convert_scalar(name, value, type(choices[0]))
        if converted not in choices:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
        return converted
    return _convert_scalar(name, value, annotation)
