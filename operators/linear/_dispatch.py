"""Conversion of a deepinv operator to its fastest equivalent `LinearOperator`."""

import functools

import torch
from deepinv.physics import Denoising, LinearPhysics, StackedPhysics
from deepinv.utils import TensorList
from torch import Tensor

from ..core import require_size
from ._buffers import ConvertedPhysics
from ._fast_paths import FAST_PATHS, convert_blur_with_margin
from ._generic import GenericOperator
from ._physics import ValidConvolution, attach_coil_covariance
from ._structure_detection import detect_masking, is_equivalent, propose_convolutions
from ._user_operator import UserOperator, flatten_measurement

# float32 cannot represent all values of these types.
_WIDE_DTYPES = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)


def to_floating_point(y: Tensor, like: Tensor) -> Tensor:
    """Convert `y` to the device and dtype of `like`, but keep wide types in float64 until the offset is subtracted."""
    return y.to(like.device, torch.float64 if y.dtype in _WIDE_DTYPES else like.dtype)


def _is_unmodified_builtin(physics: LinearPhysics) -> bool:
    """Test whether the class of `physics` has a fast path, and the instance does not override its transforms."""
    if type(physics) is Denoising:
        # `Denoising` accepts the transforms of any decomposable operator as arguments.
        names = [getattr(transform, "__qualname__", "") for transform in (physics._U, physics._V_adjoint)]
        return all(name.startswith("DecomposablePhysics.__init__") for name in names)
    return type(physics) in FAST_PATHS and not {"A", "A_adjoint"} & vars(physics).keys()


def convert_physics(
    operator: LinearPhysics,
    y: Tensor | TensorList,
    like: Tensor,
    preserve_measurement_layout: bool = False,
    whole_domain: bool = True,
) -> ConvertedPhysics:
    """Convert a deepinv operator and its measurement to the form that the solvers use.

    A built-in operator takes its fast path directly. Any other operator is probed, and takes the first equivalent of:
    the fast path of a base class, a mask, a convolution, and `GenericOperator`.

    In grad mode, the result is differentiable with respect to `y` and to the tensors of the operator, and a detected
    fast path is accepted only if its derivative is equivalent too. Discrete properties, such as the set of observed
    entries, and the coil covariance that is estimated from `y` are constants.

    Args:
        operator: The deepinv operator. It is not modified.
        y: Measurement in the operator's deepinv layout, of any numeric dtype.
        like: Tensor with the dtype and device of the computation.
        preserve_measurement_layout: Whether to forbid combining data entries, which is valid only for white noise.
        whole_domain: Whether the image space must be the operator's domain. If False, a 3-D `operators.blur` gets a
            narrower margin, and the result has an `output_window`.

    Returns:
        The unit-norm operator, and `y` in its data layout and in the user's units. Data of a 64-bit or integer 32-bit
        type is float64, and other data has the dtype of `like`.

    Raises:
        TypeError: If the type of `y` does not match the operator.
        ValueError: If the shape of `y` does not match the operator; if the operator is zero, not finite or not linear,
            or has a wrong adjoint; or if a required gradient cannot be computed.
    """
    if isinstance(y, TensorList) != isinstance(operator, StackedPhysics):
        raise TypeError(
            f"y is a {type(y).__name__} and the operator is a {type(operator).__name__}, but y must be a deepinv "
            "TensorList if and only if the operator is stacked."
        )
    batch_size = len(y) if isinstance(y, Tensor) else len(y[0])
    like = like.new_empty(batch_size, 0)
    is_real_tensor = isinstance(y, Tensor) and not y.is_complex()
    operator_without_mixing = attach_coil_covariance(operator, False)
    fast_path_operator = operator_without_mixing if preserve_measurement_layout else operator

    if is_real_tensor and _is_unmodified_builtin(operator):
        if type(operator) is ValidConvolution and y.ndim == 5 and not whole_domain:
            return convert_blur_with_margin(operator, like, to_floating_point(y, like))
        return FAST_PATHS[type(operator)](fast_path_operator, like, to_floating_point(y, like))

    flattened_y = to_floating_point(flatten_measurement(y), like)
    user_operator = UserOperator(operator, y, flattened_y.detach())
    require_size(*user_operator.space.size)
    if is_real_tensor:
        for fast_path in (FAST_PATHS[base] for base in type(operator).__mro__ if base in FAST_PATHS):
            # Coil mixing depends on the data, so a subclass is compared with its base class without it.
            if is_equivalent(functools.partial(fast_path, operator_without_mixing, like), user_operator, like):
                return fast_path(fast_path_operator, like, to_floating_point(y, like))

    generic_operator = GenericOperator(user_operator, like)
    data = user_operator.to_data_layout(flattened_y)
    if not preserve_measurement_layout and (masking := detect_masking(generic_operator, data, like)):
        return masking
    if is_real_tensor and not generic_operator.space.is_complex:
        for candidate in propose_convolutions(user_operator, like):
            if is_equivalent(candidate, user_operator, like):
                return candidate(to_floating_point(y, like))
    return generic_operator, data
