"""The Muon optimizer (Jordan et al., 2024) for convolutional layers.

`torch.optim.Muon` accepts only matrices, processes them one at a time, and always multiplies in bfloat16, which is
very slow on a processor without hardware support for that type.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.02
_NEWTON_SCHULZ_ITERATION_COUNT = 5
# Each iteration maps a singular value s to a s + b s^3 + c s^5. These are (a, b, c).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (count, rows, columns) matrices toward 1 by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        # The Gram matrix of the transpose is smaller.
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(torch.finfo(matrices.dtype).tiny)
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates and decoupled weight decay.

    Args:
        weights: Tensors of at least two dimensions. Each is treated as a matrix with one row per first index.
        lr: The learning rate, as a scalar tensor.
        dtype: The floating-point type of the orthogonalization.
    """

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, dtype: torch.dtype) -> None:
        super().__init__([{"params": list(weights)}], {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the weights, each of which must have a gradient. Weights of equal shape are processed as a batch."""
        (group,) = self.param_groups
        directions_by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight in group["params"]:
            if not self.state[weight]:
                # Checkpoints store this key.
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            directions_by_shape[weight.shape][weight] = weight.grad.lerp(momentum, _MOMENTUM)
        decay_factor = 1 - group["lr"] * _WEIGHT_DECAY
        for shape, directions in directions_by_shape.items():
            matrices = torch.stack(list(directions.values())).flatten(2).to(self._dtype)
            step_size = group["lr"] * max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
            updates = step_size * _orthogonalize_matrices(matrices).float()
            for weight, update in zip(directions, updates, strict=True):
                weight.mul_(decay_factor).sub_(update.reshape(shape))
