"""The interface of an iterative method: immutable settings, and a pure step from one state to the next."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from ._task import Task


@dataclass(frozen=True)
class State:
    """The fields that every method's state has. A subclass may add tensors whose first axis is the batch.

    Attributes:
        x: The current estimate, (B, C, H, W).
        residuals: The R values per image that the stopping rule compares with `tol`, (B, R, 1, 1).
        done: Whether the stopping rule is met, (B, 1, 1, 1).
        settled: Whether the iteration is stationary, as it becomes with a usable prior, (B, 1, 1, 1).
        memory: The warm-start state that `Task.prox` last returned.
    """

    x: Tensor
    residuals: Tensor
    done: Tensor
    settled: Tensor
    memory: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Method[StateT: State](ABC):
    """The base class of iterative methods. A subclass implements `begin` and `step`; `run` supplies the loop.

    Attributes:
        tol: The stopping tolerance on `State.residuals`, in the units of the image.
        max_iter: The maximum number of denoiser calls.

    Raises:
        ValueError: `tol` is negative or not finite, or `max_iter` is not a positive integer.
    """

    tol: float = 0.01
    max_iter: int = 200

    def __post_init__(self) -> None:
        if not 0 <= self.tol < math.inf:
            raise ValueError(f"tol is {self.tol}: pass a finite, non-negative number.")
        if not isinstance(self.max_iter, int) or self.max_iter < 1:
            raise ValueError(f"max_iter is {self.max_iter!r}: pass an integer of at least 1.")

    @property
    def name(self) -> str:
        """The identifier that `Result.method` reports; by default, the class name."""
        return type(self).__name__

    @abstractmethod
    def begin(self, task: Task) -> StateT:
        """Initialize the iteration.

        Args:
            task: The batch of problems.

        Returns:
            The state before the first denoiser call.
        """

    @abstractmethod
    def step(self, task: Task, state: StateT, index: int) -> StateT:
        """Take one step, with one denoiser call. It must not modify `state` or read values back to the host.

        Args:
            task: The batch of problems.
            state: The state after `index` steps.
            index: The zero-based step index.

        Returns:
            The next state.
        """

    def finish(self, task: Task, state: StateT) -> Tensor:
        """Convert the last state to the reconstruction.

        Args:
            task: The batch of problems.
            state: The state after the last step.

        Returns:
            The reconstruction, (B, C, H, W); by default, `state.x`.
        """
        return state.x
