import numpy as np
import pytest

from pnp_wne import training
from pnp_wne.priors import load_default_schedule_models
from pnp_wne.samplers import ScheduleModel
from tests.helpers import CPU, load_photo


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_gradients_reach_weights_and_schedules_through_every_operator(channel_count):
    denoiser = training.build_untrained_denoiser("unet", channel_count, widths=(4, 4), blocks=(1, 1))
    denoiser.schedule_models = {
        name: ScheduleModel.from_json(schedule_model.to_json())
        for name, schedule_model in load_default_schedule_models("given").items()
    }
    tables = [schedule_model.knots.requires_grad_() for schedule_model in denoiser.schedule_models.values()]
    scenes = [training.Scene.from_exposures(load_photo(64, True)[:, :channel_count].numpy())]
    for seed in range(30):
        rng = np.random.default_rng(seed)
        patches = training.draw_patches(scenes, 1, 64, rng, CPU)
        term = training.in_loop_loss(denoiser, patches, rng)
        term().backward()
    for parameter in [*denoiser.parameters(), *tables]:
        assert parameter.grad.isfinite().all()
        assert parameter.grad.any()
