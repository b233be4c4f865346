"""Blind estimation of a blur kernel from one image. `solve` does not depend on this package."""

from ._estimate import estimate_kernel

__all__ = ["estimate_kernel"]
