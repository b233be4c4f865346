"""Interpolate between a fine-tuned prior and the model that it started from (Wortsman et al., CVPR 2022).

python recipes/blend.py grey tuned.safetensors --start-weight 0.5 -o grey.safetensors

The result retains most of the improvement of fine-tuning, and recovers most of what fine-tuning made worse.
"""

import argparse
from pathlib import Path

import torch

from pnp_wne import WNE, load_denoiser, save_denoiser


@torch.no_grad()
def blend_weights(tuned: WNE, start: WNE, start_weight: float) -> None:
    """Replace the weights and schedules of `tuned` by `(1 - start_weight) * tuned + start_weight * start`.

    Args:
        tuned: The fine-tuned model, which is modified in place.
        start: A model of the same architecture that has every schedule of `tuned`.
        start_weight: From 0, which changes nothing, to 1.
    """
    for parameter, start_parameter in zip(tuned.parameters(), start.parameters(), strict=True):
        parameter.lerp_(start_parameter, start_weight)
    for name, schedule_model in tuned.schedule_models.items():
        start_model = start.schedule_models[name]
        # Either schedule may lack the relaxation row.
        start_knots = start_model.add_relaxation_row().knots[: len(schedule_model.knots)]
        schedule_model.knots.lerp_(start_knots, start_weight)
        schedule_model.closing.lerp_(start_model.closing, start_weight)


def main() -> None:
    """Blend the two models that the command line names, and save the result in half precision."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", help="a model file or a bundled prior")
    parser.add_argument("tuned", type=Path, help="the model file that was fine-tuned from it")
    parser.add_argument("--start-weight", type=float, default=0.5, help="the weight of start, from 0 to 1")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    tuned = load_denoiser(arguments.tuned)
    blend_weights(tuned, load_denoiser(arguments.start), arguments.start_weight)
    save_denoiser(tuned, arguments.output, half_precision=True)


if __name__ == "__main__":
    main()
