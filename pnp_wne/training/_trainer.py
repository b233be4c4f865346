"""The optimizers of a model, one optimization step, and their state in a checkpoint."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed, nn

from ..runtime import CudaGraphFunction, get_world_size, has_fast_bfloat16
from ._muon import Muon

type LossTerm = Callable[[], Tensor]
"""One summand of a loss, not yet evaluated.

It is a `functools.partial` of a module-level function that holds its batch as arguments, so that
`CudaGraphFunction` can capture it and replay it on another batch.
"""

# Layers with fewer input or output channels than this are optimized by Adam.
_MIN_MUON_CHANNEL_COUNT = 16
# Learning rates relative to that of Muon.
_ADAM_RATE_FACTOR = 0.2
_TABLE_RATE_FACTOR = 25
_MAX_TABLE_RATE = 0.015
_MAX_GRADIENT_NORM = 1.0
# One CUDA graph is captured for each combination of function, shapes and non-tensor arguments of a loss term.
_MAX_GRAPH_COUNT = 256


def _backpropagate_term(term: LossTerm) -> Tensor:
    """Evaluate `term`, accumulate its gradients and return its detached value."""
    value = term()
    value.backward()
    return value.detach()


def _average_gradients(gradients: Sequence[Tensor]) -> None:
    """Average `gradients` over all ranks, in place.

    `DistributedDataParallel` is not used because it expects one forward pass per step, and an unrolled solver
    makes several.
    """
    flat_sum = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat_sum)
    sums = flat_sum.split([gradient.numel() for gradient in gradients])
    for gradient, gradient_sum in zip(gradients, sums, strict=True):
        gradient.copy_(gradient_sum.view(gradient.shape) / get_world_size())


def _select_muon_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of the wide convolutional and linear layers, except those of the first and last layer."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)]
    return {layer.weight for layer in layers[1:-1] if min(layer.weight.shape[:2]) >= _MIN_MUON_CHANNEL_COUNT}


def _pad_rows(stored: Tensor, row_count: int) -> Tensor:
    """Append rows of zeros up to `row_count`, because a stored schedule table may lack the relaxation row."""
    return torch.cat([stored, stored.new_zeros(row_count - len(stored), *stored.shape[1:])])


def _select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries whose key starts with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


class Trainer:
    """Optimizes the wide hidden layers of a model with Muon, and all other parameters with Adam.

    A step never synchronizes with the host, so a GPU can replay it as a CUDA graph.

    Args:
        model: The module whose trainable parameters are optimized.
        tables: Schedule coefficients that are optimized too, at a higher learning rate.
        learning_rate: The peak learning rate of Muon.
        device: The device of `model`.

    Attributes:
        non_finite_count: Scalar tensor that counts the steps whose gradient was not finite and was set to zero.
    """

    def __init__(self, model: nn.Module, tables: Sequence[Tensor], learning_rate: float, device: torch.device) -> None:
        self._model = model
        self._tables = list(tables)
        self._device = device
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        muon_weights = _select_muon_weights(model)

        adam_rate = learning_rate * _ADAM_RATE_FACTOR
        table_rate = min(learning_rate * _TABLE_RATE_FACTOR, _MAX_TABLE_RATE)
        # In the order of the optimizers' parameter groups.
        self._peak_rates = (learning_rate, adam_rate, table_rate)
        # The learning rates are tensors, so that a captured step reads their current values.
        muon = Muon(
            [weight for weight in weights if weight in muon_weights],
            lr=torch.tensor(learning_rate, device=device),
            dtype=torch.bfloat16 if has_fast_bfloat16(device) else torch.float32,
        )
        adam_weights = [weight for weight in weights if weight not in muon_weights]
        adam_groups = [
            {"params": adam_weights, "lr": torch.tensor(adam_rate, device=device)},
            {"params": self._tables, "lr": torch.tensor(table_rate, device=device)},
        ]
        adam = torch.optim.Adam(adam_groups, betas=(0.9, 0.99), capturable=device.type == "cuda")
        # Checkpoint keys contain the index of each optimizer and of each of its parameters, so both orders are fixed.
        self._optimizers: list[torch.optim.Optimizer] = [muon, adam]

        self._clipping_groups = [group for group in (weights, self._tables) if group]
        # A CUDA graph stores the addresses of the gradients, so they are allocated once and only modified in place.
        self._gradients: list[Tensor] = []
        for parameter in weights + self._tables:
            parameter.grad = torch.zeros_like(parameter)
            self._gradients.append(parameter.grad)
        self.non_finite_count = torch.zeros((), device=device)
        self._backpropagate_in_graph = CudaGraphFunction(_backpropagate_term, _MAX_GRAPH_COUNT)
        self._update_in_graph = CudaGraphFunction(self._update_parameters, 1)

    def step(self, loss: Tensor | Sequence[LossTerm], rate_factor: float) -> Tensor:
        """Backpropagate `loss` and update the parameters.

        Args:
            loss: A scalar loss, or the terms that sum to it.
            rate_factor: The learning rate of this step, as a fraction of the peak rate.

        Returns:
            The detached value of the loss on this rank.
        """
        if isinstance(loss, Tensor):
            value = _backpropagate_term(lambda: loss)
        else:
            value = torch.stack([self._backpropagate_in_graph(self._device, term) for term in loss]).sum()
        if get_world_size() > 1:
            _average_gradients(self._gradients)
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, peak_rate in zip(groups, self._peak_rates, strict=True):
            group["lr"].fill_(peak_rate * rate_factor)
        self._update_in_graph(self._device)
        return value

    def _update_parameters(self) -> None:
        """Clip the gradients, replace their non-finite values by zero, step the optimizers and clear the gradients."""
        norms = torch.stack([nn.utils.clip_grad_norm_(group, _MAX_GRADIENT_NORM) for group in self._clipping_groups])
        self.non_finite_count += ~norms.sum().isfinite()
        for gradient in self._gradients:
            gradient.nan_to_num_(nan=0, posinf=0, neginf=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable")
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of a checkpoint.

        Returns:
            The weights as `model/NAME`, the tables as `table/INDEX`, and the optimizer state as
            `optimizerINDEX/PARAMETER_INDEX/NAME`.
        """
        tensors = {f"model/{name}": value for name, value in self._model.state_dict().items()}
        tensors |= {f"table/{index}": table for index, table in enumerate(self._tables)}
        for optimizer_index, optimizer in enumerate(self._optimizers):
            for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
                for name, value in parameter_state.items():
                    tensors[f"optimizer{optimizer_index}/{parameter_index}/{name}"] = value
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the weights, the tables and the optimizer state.

        Args:
            tensors: The result of `state_dict`. A table with fewer rows than the current one is padded with zeros.
        """
        self._model.load_state_dict(_select_by_prefix(tensors, "model/"))
        for index, table in enumerate(self._tables):
            stored = tensors[f"table/{index}"]
            table.data.copy_(_pad_rows(stored, len(table)) if stored.ndim else stored)
        for optimizer_index, optimizer in enumerate(self._optimizers):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state: dict[int, dict[str, Tensor]] = {}
            for parameter_index, parameter in enumerate(parameters):
                prefix = f"optimizer{optimizer_index}/{parameter_index}/"
                for name, stored in _select_by_prefix(tensors, prefix).items():
                    # Adam's step counter is a scalar; the other entries have the shape of the parameter.
                    value = _pad_rows(stored, len(parameter)) if stored.ndim else stored
                    state.setdefault(parameter_index, {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
