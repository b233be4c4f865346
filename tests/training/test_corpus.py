import numpy as np
import pytest

from pnp_wne.training import Scene
from pnp_wne.training._corpus import build_corpus, split_scenes
from pnp_wne.training._sources import RawScene
from tests.training.helpers import simulate_exposure


def test_exposure_at_half_the_intensity_is_matched_to_the_first():
    first = simulate_exposure(0)
    second = simulate_exposure(1)
    (matched,) = build_corpus([RawScene(name="pair", exposures=[first, second / 2])]).scenes
    (expected,) = build_corpus([RawScene(name="pair", exposures=[first, second])]).scenes
    np.testing.assert_allclose(matched.exposures, expected.exposures, atol=0.02)


@pytest.mark.parametrize(("scene_count", "expected_row_counts"), [(2, [20, 20]), (12, [100, 100])])
def test_split_holds_out_rows_of_few_scenes_or_every_tenth_of_many(scene_count, expected_row_counts):
    values = np.arange(scene_count * 100 * 32.0).reshape(scene_count, 1, 1, 100, 32)
    training_scenes, validation_scenes = split_scenes([Scene.from_exposures(exposures) for exposures in values])
    assert [scene.exposures.shape[2] for scene in validation_scenes] == expected_row_counts
    all_values = np.concatenate([scene.exposures.ravel() for scene in training_scenes + validation_scenes])
    np.testing.assert_array_equal(np.sort(all_values), values.ravel())
