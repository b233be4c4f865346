"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Add the install command to an `ImportError` of the `import` statements in a `with` block.

    Args:
        extra: The name of the package's extra that provides the imported modules.
        purpose: What needs them, as the subject of a sentence, such as "Reading DICOM".

    Raises:
        ImportError: A module is missing.
    """
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{purpose} requires an optional dependency ({error}): run `pip install 'pnp-wne[{extra}]'`.",
            name=error.name,
        ) from error
