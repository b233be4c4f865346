"""The type annotations of `Result` and `Samples`."""

from dataclasses import fields
from typing import Any, TypeVar, get_args, get_type_hints

import pytest

from pnp_wne.api import Samples
from pnp_wne.execution import Result


@pytest.mark.parametrize("result_class", [Result, Samples])
def test_no_field_has_the_type_any(result_class):
    annotations = get_type_hints(result_class)
    assert list(annotations) == [field.name for field in fields(result_class)]
    for name, annotation in annotations.items():
        for member in get_args(annotation) or [annotation]:
            assert member not in (Any, object), name
            if isinstance(member, TypeVar):
                assert member.__constraints__, name
                assert Any not in member.__constraints__, name
