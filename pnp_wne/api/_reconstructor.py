"""`solve` as a deepinv model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import deepinv
import torch
from deepinv.physics import Physics
from torch import Tensor, nn

from ..planning import SolveOptions, plan_problem
from ..priors import DenoiserLike, preload_denoiser
from ..samplers import Splitting
from ._parsing import parse_problem
from ._solve import SolveArguments, solve_with_options


class Reconstructor(deepinv.models.Reconstructor):  # type: ignore[misc]
    """A deepinv reconstructor: `model(y, physics)` returns the image on the operator's whole domain.

    With a module or function as its denoiser, and in training mode, it runs only the annealing steps and is
    differentiable with respect to `y`, the denoiser's weights, the operator's parameters and `sigma`. Call `.eval()`
    for the stopping rule and the checks of `solve`. A prior that is given by name or path is never trained.

    Args:
        denoiser: As in `solve`.
        **options: The keyword arguments of `solve`. A `sigma` that is an `nn.Parameter` becomes one of the model's
            parameters.
    """

    def __init__(self, denoiser: DenoiserLike | None = None, **options: Unpack[SolveArguments]) -> None:
        super().__init__()
        self._is_trainable = callable(denoiser)
        self.denoiser = preload_denoiser(denoiser) if isinstance(denoiser, str | Path) else denoiser
        self.options = SolveOptions(**options)
        if isinstance(self.options.sigma, nn.Parameter):
            self.register_parameter("sigma", self.options.sigma)

    def forward(
        self, y: Any, physics: Physics, x_gt: Tensor | None = None, compute_metrics: bool = False, **_: Any
    ) -> Any:
        """Reconstruct a batch.

        Args:
            y: The measurement in deepinv's layout.
            physics: The operator.
            x_gt: The ground truth, used only for the PSNR in the metrics.
            compute_metrics: Also return convergence curves, as deepinv's optimizers do. This disables gradients.
            **_: Keywords that deepinv passes to every model; they are ignored.

        Returns:
            The image, shape (B, C, *spatial). With `compute_metrics`, also a dictionary with "residual", and "psnr"
            if `x_gt` is given; each holds one list per image with one value per step.

        Raises:
            ValueError: In training mode, the method has no schedule and `max_iter` is not given.
        """
        if self.training and self._is_trainable and not compute_metrics:
            return self._run_unrolled(y, physics)
        psnr_history: list[Tensor] = []
        options = self.options
        if compute_metrics and x_gt is not None:
            options = replace(options, callback=lambda _, x: psnr_history.append(deepinv.metric.PSNR()(x, x_gt)))
        result = solve_with_options(physics, y, self.denoiser, options, whole_domain=True)
        if not compute_metrics:
            return result.x
        metrics = {"residual": result.residuals.T.tolist()}
        if psnr_history:
            metrics["psnr"] = torch.stack(psnr_history).T.tolist()
        return result.x, metrics

    def _run_unrolled(self, y: Any, physics: Physics) -> Any:
        """Run a fixed number of differentiable steps on the device of `y`."""
        problem, layout = parse_problem(physics, y, self.denoiser, self.options, whole_domain=True)
        plan, solver_layout = plan_problem(problem, is_training=True)
        if not isinstance(plan.method, Splitting) and self.options.max_iter is None:
            raise ValueError("To train through this method, give max_iter. For inference, call .eval() first.")
        return layout.export_image(solver_layout.export_image(plan.run_unrolled()))
