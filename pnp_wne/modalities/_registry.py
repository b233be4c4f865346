"""The list of modalities, and the choice of one for an operator."""

from typing import Any

from deepinv.physics import LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from .. import operators
from ..operators import LinearOperator
from ._deconvolution import Deconvolution
from ._denoising import Denoising
from ._generic import Generic
from ._inpainting import Inpainting
from ._jpeg import Jpeg
from ._modality import Modality
from ._mri import MRI
from ._nonlinear import Nonlinear
from ._phase_retrieval import PhaseRetrieval
from ._plain_physics import convert_plain_physics
from ._super_resolution import SuperResolution
from ._tomography import Tomography
from ._volume import VolumeDeconvolution

# The first match is used, so a special case precedes the modality that it derives from.
_MODALITIES: list[type[Modality[Any]]] = [
    Jpeg,
    Denoising,
    Inpainting,
    VolumeDeconvolution,
    Deconvolution,
    SuperResolution,
    MRI,
    PhaseRetrieval,
    Nonlinear,
    Tomography,
    Generic,
]


def register_modality[ModalityT: Modality[Any]](modality: type[ModalityT]) -> type[ModalityT]:
    """Add a modality, with precedence over all that are already registered.

    Args:
        modality: A subclass of `Modality`.

    Returns:
        The same class, so that this function can be used as a class decorator.
    """
    _MODALITIES.insert(0, modality)
    return modality


def select_modality(operator: LinearOperator) -> Modality[Any]:
    """Bind an operator to the first registered modality that accepts it.

    Args:
        operator: A unit-norm operator.

    Returns:
        The modality.

    Raises:
        TypeError: No modality accepts the operator.
    """
    for modality in _MODALITIES:
        if modality.accepts_operator(operator):
            return modality(operator)
    raise TypeError(f"No modality accepts a {type(operator).__name__}: add one with register_modality.")


def convert_physics(
    physics: LinearPhysics,
    y: Tensor | TensorList,
    like: Tensor,
    *,
    preserve_measurement_layout: bool = False,
    whole_domain: bool = True,
    start: Tensor | None = None,
) -> tuple[LinearOperator, Tensor]:
    """Convert a deepinv physics to its fastest exact `LinearOperator`.

    Args:
        physics: The caller's operator.
        y: The measurement in deepinv's layout.
        like: An empty tensor with the device and floating-point type of the solver.
        preserve_measurement_layout: Do not merge or mix entries of `y`, which is valid only for white noise.
        whole_domain: Keep the full unmeasured margin of a blurred volume.
        start: The caller's initial image, at which a nonlinear operator is linearized; or None.

    Returns:
        The operator, and `y` in its layout.
    """
    for modality in _MODALITIES:
        converted = modality.convert_physics(physics, y, like)
        if converted is not None:
            return converted
    if not isinstance(physics, LinearPhysics):
        physics_or_converted = convert_plain_physics(physics, y, like, start)
        if isinstance(physics_or_converted, tuple):
            return physics_or_converted
        physics = physics_or_converted
    return operators.convert_physics(
        physics, y, like, preserve_measurement_layout=preserve_measurement_layout, whole_domain=whole_domain
    )
